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
    """Uniform integers from 0 to `bound` - 1, determined by `keys`."""
    return (mix(*keys) % np.asarray(bound).astype(np.uint64)).astype(np.int64)


def permute(positions: NDArray[np.int64], size: int, key: ArrayLike) -> NDArray[np.int64]:
    """The values at `positions` in a random permutation of `range(size)`, which is never built.

    This is a Feistel network on a near-square grid. The few values that land past `size` go
    through it again.
    """
    width = int(np.ceil(np.sqrt(size)))
    height = -(-size // width)
    keys = np.broadcast_to(mix(key), positions.shape)
    result = positions.copy()
    pending = np.arange(len(positions))
    while len(pending):
        row, column = np.divmod(result[pending], width)
        salt = keys[pending]
        for round_ in range(0, 4, 2):
            row_key = salt + (column * 4 + round_).astype(np.uint64)
            row = (row + below(height, row_key)) % height
            column_key = salt + (row * 4 + round_ + 1).astype(np.uint64)
            column = (column + below(width, column_key)) % width
        result[pending] = row * width + column
        pending = pending[result[pending] >= size]
    return result


def uniform(*keys: ArrayLike) -> NDArray[np.float32]:
    """Uniform numbers strictly between 0 and 1, determined by `keys`."""
    top_23_bits = (mix(*keys) >> np.uint64(41)).astype(np.float32)
    return (top_23_bits + np.float32(0.5)) / np.float32(2**23)
