"""An augmentation: moves each training picture by a few pixels (Kostrikov et al. 2020)."""

from dataclasses import dataclass

import numpy as np
import torch

import offline_rl as orl
from offline_rl.connectors import Augmentation, DecodePNG, FrameStack


@dataclass(frozen=True)
class RandomShift(Augmentation):
    pixels: int = 4
    draws = 2

    def __call__(self, pictures: torch.Tensor, random: torch.Tensor) -> torch.Tensor:
        shifts = (random * (2 * self.pixels + 1)).long() - self.pixels
        for axis, shift in zip((2, 3), shifts.T, strict=True):
            size = pictures.shape[axis]
            source = (torch.arange(size, device=shift.device) + shift[:, None]).clamp(0, size - 1)
            index = source[:, None, :, None] if axis == 2 else source[:, None, None, :]
            pictures = pictures.gather(axis, index.expand_as(pictures))
        return pictures


CONNECTORS = [DecodePNG(), FrameStack(4), RandomShift()]


def sample_data() -> orl.Dataset:
    frames = np.random.default_rng(0).integers(256, size=(20, 40, 40), dtype=np.uint8)
    return orl.from_arrays(frames, np.arange(20) % 2)


if __name__ == "__main__":
    print(orl.batches(sample_data(), connectors=CONNECTORS))
