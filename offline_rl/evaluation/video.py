"""Films an episode as a GIF or an MP4, with no display."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from offline_rl.core.errors import UserError, import_extra, require_local
from offline_rl.core.process import ProcessChange
from offline_rl.core.specs import Array
from offline_rl.data.storage.store import PathLike
from offline_rl.envs.making import Env

# A GIF is built in memory, so a longer episode keeps every second frame, and then every fourth.
_MOST_GIF_FRAMES = 1000


@ProcessChange
def _without_a_screen() -> Iterator[None]:
    """Lets pygame draw where there is no screen or sound card."""
    unset = [name for name in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER") if name not in os.environ]
    os.environ.update(dict.fromkeys(unset, "dummy"))
    yield
    for name in unset:
        os.environ.pop(name, None)


class Video:
    """A context manager that collects an environment's frames, and completes the file on exit."""

    def __init__(self, path: PathLike) -> None:
        require_local(path)
        self._path = Path(path)
        suffix = self._path.suffix.lower()
        if suffix not in (".gif", ".mp4"):
            raise UserError(f"The video {path} must end in .gif or .mp4.")
        self._ffmpeg: Any = import_extra("imageio_ffmpeg", "video") if suffix == ".mp4" else None
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._encoder: Generator[None, Any, None] | None = None
        self._frames: list[Image.Image] = []
        self._steps = 0
        self._stride = 1
        self._fps = 30

    def __enter__(self) -> "Video":
        _without_a_screen.__enter__()
        return self

    def add(self, env: Env) -> None:
        """Renders the environment's current state as the next frame."""
        if env.render_mode != "rgb_array":
            raise UserError("A video needs an environment made with render_mode='rgb_array'.")
        self._fps = env.metadata.get("render_fps", 30)
        is_skipped = self._steps % self._stride != 0
        self._steps += 1
        if is_skipped:
            return
        frame = np.ascontiguousarray(env.render())
        if self._ffmpeg is None:
            self._add_to_gif(frame)
        else:
            self._add_to_mp4(frame)

    def _add_to_gif(self, frame: Array) -> None:
        self._frames.append(Image.fromarray(frame).quantize(64, Image.Quantize.FASTOCTREE))
        if len(self._frames) > _MOST_GIF_FRAMES:
            self._frames = self._frames[::2]
            self._stride *= 2

    def _add_to_mp4(self, frame: Array) -> None:
        if self._encoder is None:
            height, width = frame.shape[:2]
            self._encoder = self._ffmpeg.write_frames(
                str(self._path), (width, height), fps=self._fps, macro_block_size=2
            )
            next(self._encoder)
        self._encoder.send(frame)

    def __exit__(self, *error: object) -> None:
        _without_a_screen.__exit__()
        if self._encoder is not None:
            self._encoder.close()
        elif self._frames:
            milliseconds = max(20, min(100, 1000 * self._stride // self._fps))
            self._frames[0].save(
                self._path,
                save_all=True,
                append_images=self._frames[1:],
                duration=milliseconds,
                loop=0,
            )
