"""The convolutional encoder for pictures."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from offline_rl.connectors.builtin.observations import channels_last
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec

# Each layer is (channels, kernel, stride), with an optional padding.
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL = ((32, 3, 2, 1), (64, 3, 2, 1), (64, 3, 1, 1))
_SMALLEST_SIDE_FOR_NATURE = 36


class CNN(nn.Module):
    """Convolutions with ReLUs, from `[N, C, H, W]` pictures to `[N, F]` features."""

    def __init__(self, spec: Spec, convs: Sequence[Sequence[int]] | None) -> None:
        super().__init__()
        channels, *sides = spec.shape
        default_convs = _NATURE if min(sides) >= _SMALLEST_SIDE_FOR_NATURE else _SMALL
        self.layers = nn.Sequential()
        for out_channels, kernel, stride, *optional in convs or default_convs:
            padding = optional[0] if optional else 0
            self.layers.append(nn.Conv2d(channels, out_channels, kernel, stride, padding))
            self.layers.append(nn.ReLU(inplace=True))
            channels = out_channels
            sides = [(side + 2 * padding - kernel) // stride + 1 for side in sides]
            if min(sides) < 1:
                raise UserError(f"Pictures of {spec} are too small for the convs {convs}.")
        self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pictures: Tensor) -> Tensor:
        first: Any = self.layers[0]
        is_bf16 = torch.is_autocast_enabled(pictures.device.type)
        features = channels_last(pictures).to(torch.bfloat16 if is_bf16 else torch.float32)
        weight = self.first_weight(pictures.dtype)
        return self.from_layer(1, conv2d(features, weight, first.bias, first.stride, first.padding))

    def first_weight(self, pixel_type: torch.dtype) -> Tensor:
        """The first layer's weight. For uint8 it is divided by 255, to save scaling the pixels."""
        weight = self.layers[0].weight
        assert isinstance(weight, Tensor)
        return weight / 255 if pixel_type == torch.uint8 else weight

    def from_layer(self, start: int, features: Tensor) -> Tensor:
        """Runs the layers from number `start` on, and flattens the result to `[N, F]`."""
        for layer in list(self.layers)[start:]:
            features = layer(features)
        return features.permute(0, 2, 3, 1).flatten(1)
