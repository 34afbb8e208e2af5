"""A stage with history: each frame, and how it differs from the one before."""

from dataclasses import dataclass

import numpy as np
import torch

import offline_rl as orl
from offline_rl.connectors import Connector, DecodePNG


@dataclass(frozen=True)
class FrameDifference(Connector):
    offsets = (-1, 0)

    def __call__(self, frames: torch.Tensor) -> torch.Tensor:
        before, now = (frames / 255).unbind(1)
        return torch.cat([now, now - before], dim=1)

    def output_shape(self, *shapes: tuple[int, ...]) -> tuple[int, ...]:
        channels, height, width = shapes[0]
        return 2 * channels, height, width


CONNECTORS = [DecodePNG(), FrameDifference()]


def sample_data() -> orl.Dataset:
    frames = np.random.default_rng(0).integers(256, size=(20, 40, 40), dtype=np.uint8)
    return orl.from_arrays(frames, np.arange(20) % 2)


if __name__ == "__main__":
    print(orl.batches(sample_data(), connectors=CONNECTORS))
