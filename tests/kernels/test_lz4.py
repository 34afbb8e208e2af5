import lz4.block
import numpy as np
import pytest

from offline_rl.kernels import lz4 as ours


def random_rows(seed):
    """Runs, repeats at every distance, and noise."""
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 12, 13, 40, 700, 7056, 70_000]))
    rows = []
    for _ in range(rng.integers(1, 6)):
        pieces = []
        while sum(map(len, pieces)) < size:
            pattern = rng.integers(0, 256, rng.choice([1, 1, 2, 7, 8, 31, 32, 84, 600]), np.uint8)
            pieces.append(np.resize(pattern, rng.choice([3, 19, 274, 600, 3000])))
        rows.append(np.concatenate(pieces)[:size])
    return np.stack([*rows, rng.integers(0, 256, size, np.uint8)])


@pytest.mark.parametrize("seed", range(60))
def test_our_blocks_and_the_library_s_are_interchangeable(seed):
    rows = random_rows(seed)
    size = rows.shape[1]
    blocks, ends = ours.compress(rows)
    for row, block in zip(rows, np.split(blocks, ends[:-1]), strict=True):
        assert len(block) <= size
        plain = block if len(block) == size else lz4.block.decompress(block, uncompressed_size=size)
        assert bytes(plain) == row.tobytes()

    theirs = [lz4.block.compress(row, store_size=False) for row in rows]
    theirs = [b if len(b) < size else row.tobytes() for b, row in zip(theirs, rows, strict=True)]
    joined = np.frombuffer(b"".join(theirs), np.uint8).copy()
    for content, sizes in [(blocks, np.diff(ends, prepend=0)), (joined, [*map(len, theirs)])]:
        out = np.zeros_like(rows)
        assert ours.decompress(content, np.array(sizes), out)
        assert (out == rows).all()


def test_a_damaged_block_never_writes_outside_its_rows():
    rng = np.random.default_rng(0)
    rows = np.repeat(rng.integers(0, 9, (2, 50), np.uint8), 20, axis=1)
    blocks, ends = ours.compress(rows)
    refused = 0
    for _ in range(2000):
        damaged = blocks.copy()
        damaged[rng.integers(len(blocks), size=2)] = rng.integers(0, 256, 2)
        out = np.full((4, 1000), 77, np.uint8)
        refused += not ours.decompress(damaged, np.diff(ends, prepend=0), out[1:3])
        assert (out[[0, 3]] == 77).all()
    assert refused > 1000
