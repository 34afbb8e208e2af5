"""`CameraWriter`: copies a camera's episodes into new video files, without encoding them again."""

import contextlib
import itertools
import math
from typing import Any

from offline_rl.core.errors import UserError, import_extra
from offline_rl.core.video_frames import VideoFrames
from offline_rl.data.formats.base import OpenForWriting
from offline_rl.data.formats.lerobot import video
from offline_rl.data.formats.lerobot.video import VideoFile

PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
FILES_IN_CHUNK = 1000


class CameraWriter:
    """Starts a new file for each source file, since packets need their source's codec settings.

    An episode is copied from the key frame before it, and its entry says where it starts.
    """

    def __init__(self, key: str, open_file: OpenForWriting) -> None:
        self._key = key
        self._open_file = open_file
        self._files = contextlib.ExitStack()
        self._source: VideoFile | None = None
        self._number = -1
        # The codec's name and so on, for `info.json`.
        self.info: dict[str, Any] = {}

    def add(self, episode: VideoFrames) -> dict[str, Any]:
        """Copies the frames, and gives the episode's entries for the list of episodes."""
        (source, numbers), *others = episode.runs()
        assert isinstance(source, VideoFile)
        seconds = source.index.seconds[numbers]
        if others or abs((seconds[-1] - seconds[0]) * source.fps - (len(numbers) - 1)) >= 1:
            raise UserError(f"{source.name}: an episode skips frames of it. Write parquet.")
        if source != self._source:
            self._start_file(source)
        self._copy(source.index, numbers[0], numbers[-1])
        start = (source.index.times[numbers[0]] + self._shift) * source.index.seconds_per_tick
        chunk, file = divmod(self._number, FILES_IN_CHUNK)
        place = {"chunk_index": chunk, "file_index": file, "from_timestamp": start}
        place["to_timestamp"] = start + len(numbers) / source.fps
        return {f"videos/{self._key}/{name}": value for name, value in place.items()}

    def close(self) -> None:
        self._files.close()

    def _start_file(self, source: VideoFile) -> None:
        self.close()
        self._source = source
        self._number += 1
        chunk, file = divmod(self._number, FILES_IN_CHUNK)
        path = PATH.format(video_key=self._key, chunk_index=chunk, file_index=file)
        self._input = self._files.enter_context(video.opened(source.file))
        stream = self._files.enter_context(self._open_file(path))
        self._output = self._files.enter_context(
            import_extra("av", "robots").open(stream, "w", "mp4")
        )
        template = self._input.streams.video[0]
        self._stream = self._output.add_stream_from_template(template, opaque=True)
        self._stream.time_base = template.time_base
        self.info = {
            "video.height": template.height,
            "video.width": template.width,
            "video.codec": template.codec.canonical_name,
            "video.pix_fmt": template.pix_fmt,
            "video.is_depth_map": False,
            "video.fps": source.fps,
            "video.channels": 3,
            "has_audio": False,
        }
        # The source's times of the packets that were copied since the last seek.
        self._copied: set[int] = set()
        # The ticks that are added to a source's timestamps to give those of the new file.
        self._shift = 0
        # The first presentation and decoding timestamps that the new file has not used.
        self._free_pts, self._free_dts = 0, -math.inf

    def _copy(self, index: video.FrameIndex, first: int, last: int) -> None:
        """Copies packets in the order stored, until those of all these frames are among them."""
        if self._copied.isdisjoint(index.times[max(0, first - 1) : first + 1]):
            self._go_to(index.key_time_before(first))
        lacking = set(index.times[first : last + 1]) - self._copied
        while lacking:
            packet = next(self._packets)
            lacking.discard(packet.pts)
            self._copied.add(packet.pts)
            packet.dts = _dts(packet) + self._shift
            packet.pts += self._shift
            self._free_pts = max(self._free_pts, packet.pts + (packet.duration or 1))
            self._free_dts = packet.dts + (packet.duration or 1)
            packet.stream = self._stream
            self._output.mux(packet)

    def _go_to(self, key_time: int) -> None:
        """Seeks to this key frame, and sets `_shift` so that it follows what is already written."""
        stream = self._input.streams.video[0]
        self._input.seek(key_time, stream=stream)
        packets = (each for each in self._input.demux(stream) if each.pts is not None)
        key_frame = next(each for each in packets if each.pts == key_time)
        # Frames that are shown before the key frame need packets from before it too.
        later = (each for each in packets if each.pts > key_time)
        self._packets = itertools.chain([key_frame], later)
        self._copied = set()
        self._shift = int(max(self._free_pts - key_time, self._free_dts - _dts(key_frame)))


def _dts(packet: Any) -> int:
    return int(packet.pts if packet.dts is None else packet.dts)
