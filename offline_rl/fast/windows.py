"""Convolves each distinct window of a batch of pictures only once, on a CPU.

Games and simulators draw on a still background, so few windows of a batch differ.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

from offline_rl.connectors.builtin.observations import channels_last
from offline_rl.fast.modules import Forwards, has_hooks, is_readable
from offline_rl.models.cnn import CNN

# With more distinct windows than this, or with fewer pictures, torch's convolution is as fast.
_MOST_DISTINCT_SHARE, _FEWEST_PICTURES = 0.5, 16


def forwards(networks: nn.Module) -> Forwards:
    """A faster `forward` for each CNN."""
    return {cnn: functools.partial(_run, cnn) for cnn in networks.modules() if type(cnn) is CNN}


def _run(cnn: CNN, pictures: Tensor) -> Tensor:
    if not _suits_kernel(pictures):
        return CNN.forward(cnn, pictures)
    layers = list(cnn.layers)
    first_weight = cnn.first_weight(pictures.dtype)
    features, done = _convolve_distinct_windows(channels_last(pictures), layers, first_weight)
    return cnn.from_layer(done, features) if done else CNN.forward(cnn, features)


def _suits_kernel(pictures: Tensor) -> bool:
    return (
        is_readable(pictures)
        and pictures.dtype in (torch.uint8, torch.float32)
        and not pictures.requires_grad
        and len(pictures) >= _FEWEST_PICTURES
    )


@torch.autocast("cpu", enabled=False)
def _convolve_distinct_windows(
    pictures: Tensor, layers: Sequence[Any], first_weight: Tensor
) -> tuple[Tensor, int]:
    """Runs the leading layers whose windows mostly repeat. Returns `[N, C, H, W]`, and their count.

    A layer's output is kept as a `table`, `[distinct windows, C]`, and a `grid`, `[N, H, W, 1]`,
    which gives each place's row in the table. Equal windows of the grid are equal windows of the
    output, so the next layer can search the grid in the same way.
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
    """The same as `table[rows]`, but with a backward pass that is several times faster."""
    return table.index_select(0, rows.flatten()).unflatten(0, rows.shape)


def _is_plain(conv: Any, activation: nn.Module) -> bool:
    """An algorithm may have changed the layers of a network that it was given."""
    if type(conv) is not nn.Conv2d or type(activation) is not nn.ReLU:
        return False
    is_square = all(len(set(pair)) == 1 for pair in (conv.kernel_size, conv.stride, conv.padding))
    is_usual = (conv.groups, conv.dilation, conv.padding_mode) == (1, (1, 1), "zeros")
    return is_square and is_usual and not has_hooks(conv) and not has_hooks(activation)
