"""Frames of a video file by their number, decoded in order with PyAV."""

import bisect
import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from offline_rl.core import limits
from offline_rl.core.errors import MalformedError, import_extra
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import parsing
from offline_rl.data.prepared import copies
from offline_rl.data.storage.files import File

# Others, such as playlists, make FFmpeg open more files or addresses.
_CONTAINERS = "mov,mp4,matroska,webm,avi"


@dataclasses.dataclass(frozen=True)
class FrameIndex:
    """The times of a video's frames, in the order shown. B-frames are stored out of order."""

    # Presentation timestamps, in ticks.
    times: list[int]
    key_frame_times: list[int]
    seconds_per_tick: float
    shape: tuple[int, int, int]

    def __len__(self) -> int:
        return len(self.times)

    @functools.cached_property
    def seconds(self) -> Array:
        return (np.array(self.times) - self.times[0]) * self.seconds_per_tick

    def key_time_before(self, number: int) -> int:
        """The time of the key frame from which this frame can be decoded."""
        later = bisect.bisect_right(self.key_frame_times, self.times[number])
        return self.key_frame_times[max(0, later - 1)]

    def nearest(self, seconds: Array) -> Array:
        """The number of the frame that is nearest to each of these times."""
        later = np.searchsorted(self.seconds, seconds).clip(max=len(self) - 1)
        earlier = np.maximum(later - 1, 0)
        is_nearer = seconds - self.seconds[earlier] < self.seconds[later] - seconds
        return np.where(is_nearer, earlier, later)


@dataclasses.dataclass(frozen=True)
class VideoFile:
    file: File
    # The rate at which the dataset's rows take its frames.
    fps: float

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def index(self) -> FrameIndex:
        return _index_of(self.file)

    def frames(self, numbers: Sequence[int]) -> Iterator[Array]:
        """Decodes these frames in turn, to RGB. It seeks only where that saves decoding."""
        converter = import_extra("av.video.reformatter", "robots").VideoReformatter()
        with parsing(self.name, "a whole video"), opened(self.file) as container:
            index = self.index
            stream = container.streams.video[0]
            # Files are read side by side, and more threads for one only cost CPU time.
            stream.thread_count = 1
            frame = None
            for number in numbers:
                time = index.times[number]
                key_time = index.key_time_before(number)
                follows_on = frame is not None and number and frame.pts == index.times[number - 1]
                if not follows_on and (frame is None or not key_time <= frame.pts <= time):
                    container.seek(key_time, stream=stream)
                    decoded = container.decode(stream)
                if frame is None or frame.pts != time:
                    frame = next((each for each in decoded if each.pts >= time), None)
                if frame is None or frame.pts != time or frame.is_corrupt:
                    raise MalformedError(f"its frame {number} cannot be decoded")
                yield converter.reformat(frame, format="rgb24", threads=1).to_ndarray()


@contextlib.contextmanager
def opened(file: File) -> Iterator[Any]:
    """The video as a PyAV container."""
    av = import_extra("av", "robots")
    options = {"format_whitelist": _CONTAINERS}
    with (
        copies.opened(file) as stream,
        av.open(stream, "r", container_options=options) as container,
    ):
        yield container


# Slices of one long video share its index.
@functools.lru_cache(16)
def _index_of(file: File) -> FrameIndex:
    with opened(file) as container:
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
