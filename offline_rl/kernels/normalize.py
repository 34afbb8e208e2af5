"""Sums 8-bit frames, and normalises stacks of four, each in one pass."""

import numpy as np

from offline_rl.kernels import Array, at, kernel

CHANNELS = 4


def total(frames: Array) -> Array:
    """The sum over the first axis, which has under 2**24 rows."""
    out = np.zeros(frames.shape[1:], np.uint32)
    _add_rows(np.ascontiguousarray(frames).reshape(len(frames), -1), out.reshape(-1))
    return out


@kernel
def _add_rows(rows: Array, out: Array) -> None:
    for row in range(len(rows)):
        for pixel in range(len(out)):
            out[pixel] += rows[row, pixel]


def channels_last(stacks: Array, mean: Array, std: float, out: Array) -> None:
    """Sets `out`, `[N, H, W, 4]`, to `(stacks - mean) / std`. The others have channels first."""
    count = len(stacks)
    planes = np.ascontiguousarray(stacks).reshape(count, CHANNELS, -1)
    mean = np.ascontiguousarray(mean).reshape(CHANNELS, -1)
    _normalize(planes, mean, np.float32(1 / std), out.reshape(count, -1))


@kernel
def _normalize(planes: Array, mean: Array, scale: float, out: Array) -> None:
    for row in range(len(planes)):
        stack, target = planes[row], out[row]
        for pixel in range(planes.shape[2]):
            # With a fixed number of channels, this loop is unrolled and the outer one vectorised.
            for channel in range(CHANNELS):
                centred = np.float32(stack[channel, pixel]) - mean[channel, pixel]
                target[at(CHANNELS * pixel + channel)] = centred * scale
