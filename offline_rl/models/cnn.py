"""The CNN. While training on a CPU, it computes windows that repeat in a batch only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, pad

from offline_rl.connectors.builtin.observations import channels_last
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec
from offline_rl.models import sparse
from offline_rl.models.dense import has_hooks

# Each layer is (channels, kernel, stride), with an optional padding.
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL = ((32, 3, 2, 1), (64, 3, 2, 1), (64, 3, 1, 1))
_SMALLEST_SIDE_FOR_NATURE = 36
# With more distinct windows than this, or with fewer pictures, torch's convolution is as fast.
_MOST_DISTINCT_SHARE, _FEWEST_PICTURES = 0.5, 16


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
        layers: list[Any] = list(self.layers)
        first = layers[0]
        # Scaling the first weights is the same as scaling the pixels, and they are far fewer.
        weight = first.weight / 255 if pictures.dtype == torch.uint8 else first.weight
        features, done = channels_last(pictures), 0
        if _may_share_windows(pictures):
            features, done = _convolve_distinct_windows(features, layers, weight)
        if not done:
            is_bf16 = torch.is_autocast_enabled(pictures.device.type)
            features = features.to(torch.bfloat16 if is_bf16 else torch.float32)
            features = conv2d(features, weight, first.bias, first.stride, first.padding)
            done = 1
        for layer in layers[done:]:
            features = layer(features)
        return features.permute(0, 2, 3, 1).flatten(1)


def _may_share_windows(pictures: Tensor) -> bool:
    return (
        sparse.is_enabled_for(pictures)
        and pictures.dtype in (torch.uint8, torch.float32)
        and not pictures.requires_grad
        and len(pictures) >= _FEWEST_PICTURES
    )


@torch.autocast("cpu", enabled=False)
def _convolve_distinct_windows(
    pictures: Tensor, layers: Sequence[Any], first_weight: Tensor
) -> tuple[Tensor, int]:
    """The output of as many of the first layers as repay it, and how many those are.

    Games and simulators draw on a still background, so few windows of a batch differ. A layer's
    output is then a table with a row for each of those, and a grid that names each place's row.
    Equal windows of that grid are equal windows of the output, so the next layer does the same.
    """
    from offline_rl.kernels.windows import find_distinct

    grid = pictures.permute(0, 2, 3, 1).numpy()
    table: Tensor | None = None
    done = 0
    for conv, activation in zip(layers[::2], layers[1::2], strict=False):
        if not _is_plain(conv, activation):
            break
        # In the pictures, 0 is black. In a later grid, it names a row of zeros.
        margin = conv.padding[0]
        margins = (0, 0), (margin, margin), (margin, margin), (0, 0)
        padded = np.pad(grid, margins) if margin else grid
        found = find_distinct(padded, conv.kernel_size[0], conv.stride[0], _MOST_DISTINCT_SHARE)
        if found is None:
            break

        windows = torch.from_numpy(found.distinct)
        windows = windows.float() if table is None else _look_up(table, windows).flatten(1)
        weight = first_weight if table is None else conv.weight
        outputs = linear(windows, weight.permute(0, 2, 3, 1).flatten(1), conv.bias)
        table = pad(outputs.relu_(), (0, 0, 1, 0))
        grid = found.rows[..., None] + 1
        done += 2
    if table is None:
        return pictures, 0
    return _look_up(table, torch.from_numpy(grid[..., 0])).permute(0, 3, 1, 2), done


def _look_up(table: Tensor, rows: Tensor) -> Tensor:
    """`table[rows]`, whose gradient takes several times as long."""
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _is_plain(conv: Any, activation: nn.Module) -> bool:
    """An algorithm may have changed the layers of a network that it was given."""
    if type(conv) is not nn.Conv2d or type(activation) is not nn.ReLU:
        return False
    is_square = all(len(set(pair)) == 1 for pair in (conv.kernel_size, conv.stride, conv.padding))
    is_usual = (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
    return is_square and is_usual and not has_hooks(conv) and not has_hooks(activation)
