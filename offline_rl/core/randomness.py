"""Randomness as pure functions of integers, so that no generator's state has to be saved."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def mix(*keys: ArrayLike) -> NDArray[np.uint64]:
    """Hashes integers, or arrays of them that broadcast, with the SplitMix64 finaliser."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state + np.asarray(key).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def below(bound: ArrayLike, *keys: ArrayLike) -> NDArray[np.int64]:
    """Uniform integers from 0 to `bound` - 1."""
    return (mix(*keys) % np.asarray(bound).astype(np.uint64)).astype(np.int64)


def permute(positions: NDArray[np.int64], size: int, key: ArrayLike) -> NDArray[np.int64]:
    """What stands at `positions` in a random order of `range(size)`, without building that order.

    This is a Feistel network on a near-square grid. The few values that land past `size` go
    through it again.
    """
    width = int(np.ceil(np.sqrt(size)))
    height = -(-size // width)
    keys = np.broadcast_to(mix(key), positions.shape)
    result, pending = positions.copy(), np.arange(len(positions))
    while len(pending):
        row, column = np.divmod(result[pending], width)
        salt = keys[pending]
        for round_ in range(0, 4, 2):
            row = (row + below(height, salt + (column * 4 + round_).astype(np.uint64))) % height
            column = (
                column + below(width, salt + (row * 4 + round_ + 1).astype(np.uint64))
            ) % width
        result[pending] = row * width + column
        pending = pending[result[pending] >= size]
    return result


def uniform(*keys: ArrayLike) -> NDArray[np.float32]:
    """Numbers strictly between 0 and 1."""
    return ((mix(*keys) >> np.uint64(41)).astype(np.float32) + np.float32(0.5)) / np.float32(2**23)
