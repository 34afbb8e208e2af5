"""Rows that store a stack of frames as one tall PNG: decode it, then shrink the frames to 64x64."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

import offline_rl as orl
from offline_rl.connectors import Decoder, Resize


@dataclass(frozen=True)
class DecodeStack(Decoder):
    """Gives `[H, W, frames]`, as an environment with a frame-stacking wrapper does."""

    frames: int = 4

    def __call__(self, rows: list[bytes]) -> np.ndarray:
        tall = np.stack([np.asarray(Image.open(io.BytesIO(row))) for row in rows])
        return np.stack(np.split(tall, self.frames, axis=1), axis=-1)


CONNECTORS = [DecodeStack(), Resize(64)]


def sample_data() -> orl.Dataset:
    files = [io.BytesIO() for _ in range(8)]
    for shade, file in enumerate(files):
        Image.fromarray(
            np.repeat(shade + np.arange(4, dtype=np.uint8), 84 * 84).reshape(-1, 84)
        ).save(file, "PNG")
    return orl.from_arrays([file.getvalue() for file in files], np.arange(8) % 2)


if __name__ == "__main__":
    print(orl.batches(sample_data(), connectors=CONNECTORS))
