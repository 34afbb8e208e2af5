"""Frames of a video file by their number, decoded in order with PyAV."""

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core import limits
from offline_rl.core.errors import MalformedError, import_extra
from offline_rl.core.specs import Array
from offline_rl.data.storage.files import File

# Others, such as playlists, make FFmpeg open more files or addresses.
_CONTAINERS = "mov,mp4,matroska,webm,avi"


@dataclasses.dataclass(frozen=True)
class FrameIndex:
    """The times of a video's frames, in the order shown. B-frames are stored out of order."""

    times: list[int]
    key_frame_times: list[int]
    seconds_per_tick: float
    shape: tuple[int, int, int]

    def __len__(self) -> int:
        return len(self.times)

    @functools.cached_property
    def seconds(self) -> Array:
        return (np.array(self.times) - self.times[0]) * self.seconds_per_tick

    def nearest(self, seconds: Array) -> Array:
        """The number of the frame that is nearest to each of these times."""
        later = np.searchsorted(self.seconds, seconds).clip(max=len(self) - 1)
        earlier = np.maximum(later - 1, 0)
        is_nearer = seconds - self.seconds[earlier] < self.seconds[later] - seconds
        return np.where(is_nearer, earlier, later)


class VideoReader:
    """Reads runs of frames. A read that starts where the last one ended needs no seek."""

    def __init__(self, file: File, container: Any) -> None:
        self._container = container
        self._stream = container.streams.video[0]
        self._converter = import_extra("av.video.reformatter", "robots").VideoReformatter()
        self._frames: Iterator[Any] = iter(())
        self._next_frame: int | None = None
        self.index = _index_of(file)

    def read(self, frames: list[int]) -> Array:
        """`[frames, H, W, 3]`, in RGB. The frames' numbers must rise."""
        if frames[0] != self._next_frame:
            self._seek(frames[0])
        self._next_frame = None
        pixels = np.empty((len(frames), *self.index.shape), np.uint8)
        for row, number in enumerate(frames):
            time = self.index.times[number]
            frame = next((each for each in self._frames if each.pts >= time), None)
            if frame is None or frame.pts != time or frame.is_corrupt:
                raise MalformedError(f"frame {number} of its video cannot be decoded")
            pixels[row] = self._converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        self._next_frame = frames[-1] + 1
        return pixels

    def _seek(self, frame: int) -> None:
        time = self.index.times[frame]
        key_times = self.index.key_frame_times
        key_time = key_times[max(0, bisect.bisect_right(key_times, time) - 1)]
        self._container.seek(key_time, stream=self._stream)
        self._frames = self._container.decode(self._stream)


@contextlib.contextmanager
def opened(file: File) -> Iterator[VideoReader]:
    with _container(file) as container:
        # Files are read side by side, and more threads for one only cost CPU time.
        container.streams.video[0].thread_count = 1
        yield VideoReader(file, container)


@contextlib.contextmanager
def _container(file: File) -> Iterator[Any]:
    av = import_extra("av", "robots")
    options = {"format_whitelist": _CONTAINERS}
    with file.open() as stream, av.open(stream, "r", container_options=options) as container:
        yield container


# Slices of one long video share its index.
@functools.lru_cache(16)
def _index_of(file: File) -> FrameIndex:
    with _container(file) as container:
        stream = container.streams.video[0]
        if stream.width * stream.height > limits.IMAGE_PIXELS:
            raise MalformedError(f"its frames are past the limit of {limits.IMAGE_PIXELS:,} pixels")
        times = []
        key_frame_times = []
        for packet in container.demux(stream):
            if packet.pts is not None and packet.is_keyframe:
                key_frame_times.append(packet.pts)
            # A video that was cut keeps earlier frames only to decode the first ones from.
            if packet.pts is not None and not packet.is_discard:
                times.append(packet.pts)
        shape = (stream.height, stream.width, 3)
        return FrameIndex(sorted(times), sorted(key_frame_times), float(stream.time_base), shape)
