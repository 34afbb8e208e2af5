"""A column whose pictures stay in their video files until they are asked for."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from offline_rl.core import memory
from offline_rl.core.specs import Array, Spec

# Which of the column's videos a row is in, and which frame of that.
FRAME = np.dtype([("video", "i4"), ("number", "i4")])


class Video(Protocol):
    @property
    def name(self) -> str: ...

    def frames(self, numbers: Sequence[int]) -> Iterator[Array]:
        """Decodes these frames in turn, each to `[H, W, 3]`."""


@dataclasses.dataclass(frozen=True, eq=False)
class VideoFrames:
    """A column of (video, frame number) pairs. Indexing and concatenating it decode nothing."""

    videos: tuple[Video, ...]
    # An array of `FRAME`.
    cells: Array
    spec: Spec
    # The most bytes that `unpack` may decode at once.
    budget: int | None = None

    @staticmethod
    def of(video: Video, numbers: Array, spec: Spec, budget: int | None) -> "VideoFrames":
        cells = np.zeros(len(numbers), FRAME)
        cells["number"] = numbers
        return VideoFrames((video,), cells, spec, budget)

    @staticmethod
    def concat(parts: Sequence["VideoFrames"]) -> "VideoFrames":
        videos = list(dict.fromkeys(video for part in parts for video in part.videos))
        cells = np.concatenate([part.cells for part in parts])
        renumbered = [np.take([*map(videos.index, p.videos)], p.cells["video"]) for p in parts]
        cells["video"] = np.concatenate(renumbered)
        return dataclasses.replace(parts[0], videos=tuple(videos), cells=cells)

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, rows: slice) -> "VideoFrames":
        return dataclasses.replace(self, cells=self.cells[rows])

    def take(self, rows: Array) -> "VideoFrames":
        return dataclasses.replace(self, cells=self.cells.take(rows))

    def astype(self, dtype: str, copy: bool = False) -> "VideoFrames | Array":
        return self if dtype == self.spec.dtype else self.unpack().astype(dtype)

    @property
    def nbytes(self) -> int:
        """The size in bytes once decoded."""
        return len(self) * self.spec.nbytes

    def runs(self) -> Iterator[tuple[Video, list[int]]]:
        """Yields a video and its frame numbers, for each run of consecutive rows in one video."""
        for video, cells in itertools.groupby(self.cells.tolist(), lambda cell: cell[0]):
            yield self.videos[video], [number for _, number in cells]

    def unpack(self, out: Array | None = None, threads: int = 1) -> Array:
        """All the frames, as `[N, H, W, 3]`."""
        what = f"{self.videos[0].name}: holding {len(self):,} of its frames at full size"
        memory.require(self.nbytes, self.budget, what, ", or prepare the data with Resize")
        return self._filled(self._frames(), len(self), out)

    def in_slices(self, size: int) -> Iterator[Array]:
        """Decodes `size` frames at a time, with no seek between one slice and the next."""
        frames = self._frames()
        for start in range(0, len(self), size):
            yield self._filled(frames, min(size, len(self) - start))

    def _frames(self) -> Iterator[Array]:
        return (frame for video, numbers in self.runs() for frame in video.frames(numbers))

    def _filled(self, frames: Iterator[Array], count: int, out: Array | None = None) -> Array:
        pixels = np.empty((count, *self.spec.shape), np.uint8) if out is None else out
        for row in range(count):
            pixels[row] = next(frames)
        return pixels
