"""Built-in augmentations of pictures."""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.base import Augmentation
from offline_rl.core.errors import require_positive
from offline_rl.core.specs import Spec


@dataclasses.dataclass(frozen=True)
class RandomShift(Augmentation):
    """Moves each training picture by up to `pixels` each way, repeating its edge.

    That is a random crop of the padded picture (Kostrikov et al. 2020). Stacked frames move
    together, and each camera on its own.
    """

    pixels: int = 4
    draws = 2

    def __post_init__(self) -> None:
        require_positive(pixels=self.pixels)

    def __call__(self, pictures: Tensor, random: Tensor) -> Tensor:
        if pictures.ndim != 4:
            raise ValueError("it needs pictures, [C, H, W]")
        corners = (random * (2 * self.pixels + 1)).long().clamp(max=2 * self.pixels)
        count, _, height, width = pictures.shape
        padded = torch.nn.functional.pad(pictures, [self.pixels] * 4, mode="replicate")
        crops = padded.unfold(2, height, 1).unfold(3, width, 1)
        if pictures.is_cpu:
            # NumPy copies whole rows of pixels, where torch would look each one up.
            tops, lefts = corners.numpy().T
            return torch.from_numpy(crops.numpy()[np.arange(count), :, tops, lefts])
        return crops[torch.arange(count, device=crops.device), :, corners[:, 0], corners[:, 1]]

    def _suits(self, name: str, spec: Spec) -> bool:
        return spec.is_image
