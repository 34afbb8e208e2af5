"""An episode's pictures: a strip of a few, or a video of all."""

import io
from collections.abc import Iterator

import imagecodecs
import numpy as np
from PIL import Image, ImageDraw

from offline_rl.core import column_names, images, page
from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episodes
from offline_rl.core.page import Html, tag
from offline_rl.core.specs import Array

_FRAMES_IN_STRIP = 8
# A longer episode shows every second frame, or fewer, so that the page stays a few megabytes.
_MOST_FRAMES = 600
_WIDTH = 384
_USUAL_FPS = 15
_BAR_HEIGHT = 18


def names_in(episode: Episodes) -> list[str]:
    """The observations that are 8-bit pictures."""
    specs = {name: episode.specs[name] for name in column_names.under("obs", episode.specs)}
    return [name for name, spec in specs.items() if spec.dtype == "uint8" and spec.is_picture]


def strip(episode: Episodes, name: str) -> Html:
    rows = np.unique(np.linspace(0, len(episode.columns[name]) - 1, _FRAMES_IN_STRIP).astype(int))
    frames = _frames(episode, name, rows)
    # A large picture is shown at an eighth of the page's width anyway.
    shrunk = [frame[:: 1 + len(frame) // 240, :: 1 + len(frame) // 240] for frame in frames]
    encoded = map(imagecodecs.png_encode, map(np.ascontiguousarray, shrunk))
    return tag("div", *(page.image(each, name) for each in encoded), class_="frames")


def video(episode: Episodes, name: str) -> Html:
    """An animated WebP, which plays with no script. Each frame has its step, as the plots do."""
    count = len(episode.columns[name])
    stride = -(-count // _MOST_FRAMES)
    rows = np.arange(0, count, stride)
    pictures = zip(_frames(episode, name, rows), rows.tolist(), strict=True)
    frames = [_captioned(frame, row, count) for frame, row in pictures]
    stream = io.BytesIO()
    milliseconds = max(20, round(1000 * stride * _seconds_a_step(episode)))
    options = {"duration": milliseconds, "loop": 0, "quality": 70, "method": 0}
    frames[0].save(stream, "WEBP", save_all=True, append_images=frames[1:], **options)
    picture = page.image(stream.getvalue(), f"A video of {name}", "webp")
    return tag("figure", picture, tag("figcaption", name))


def _frames(episode: Episodes, name: str, rows: Array) -> Iterator[Array]:
    spec = episode.specs[name]
    for stored in cols.in_slices(cols.take(episode.columns[name], rows)):
        yield from map(_as_shown, images.decode(stored, spec) if spec.encoding else stored)


def _as_shown(frame: Array) -> Array:
    """`[H, W]` or `[H, W, 3]`. Of a stack of grey frames, the last one is kept."""
    if frame.ndim == 2:
        return frame
    frame = np.moveaxis(frame, 0, -1) if frame.shape[2] > 4 else frame
    is_opaque = frame.shape[2] == 4 and (frame[..., 3] == 255).all()
    return frame[..., :3] if frame.shape[2] == 3 or is_opaque else frame[..., -1]


def _captioned(frame: Array, step: int, count: int) -> Image.Image:
    picture = Image.fromarray(frame).convert("RGB")
    height = min(2 * _WIDTH, max(1, round(picture.height * _WIDTH / picture.width)))
    method = Image.Resampling.NEAREST if picture.width < _WIDTH else Image.Resampling.BILINEAR
    canvas = Image.new("RGB", (_WIDTH, height + _BAR_HEIGHT), "#e8e8e8")
    canvas.paste(picture.resize((_WIDTH, height), method))
    draw = ImageDraw.Draw(canvas)
    draw.rectangle((0, height, _WIDTH * (step + 1) / count, canvas.height), "#a6c8e6")
    draw.text((4, height + 1), f"step {step}", "black", font_size=13)
    return canvas


def _seconds_a_step(episode: Episodes) -> float:
    times = episode.columns.get("timestamp")
    if isinstance(times, np.ndarray) and times.dtype.kind == "f" and len(times) > 1:
        seconds = float(np.median(np.diff(times.ravel())))
        if 0 < seconds <= 1:
            return seconds
    return 1 / _USUAL_FPS
