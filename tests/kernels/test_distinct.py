import numpy as np
import pytest

from offline_rl.kernels.windows import find_distinct


@pytest.mark.parametrize("seed", range(30))
def test_each_window_is_found_and_none_is_kept_twice(seed):
    rng = np.random.default_rng(seed)
    dtype = rng.choice(["uint8", "float32", "int64"])
    size, stride = int(rng.integers(3, 6)), int(rng.integers(1, 7))
    shape = (rng.integers(1, 6), *rng.integers(size, 14, 2), rng.integers(3, 5))
    pictures = (rng.random(shape) < 0.02).astype(dtype)
    found = find_distinct(pictures, size, stride, most_share=1)
    assert found.rows.shape == (shape[0], *((side - size) // stride + 1 for side in shape[1:3]))
    seen = set()
    for (picture, y, x), row in np.ndenumerate(found.rows):
        top, left = y * stride, x * stride
        window = pictures[picture, top : top + size, left : left + size].ravel()
        assert found.distinct[row].tolist() == window.tolist()
        seen.add(window.tobytes())
    assert len(found.distinct) == len(seen)


def test_it_gives_up_on_noise_and_on_lines_shorter_than_a_word():
    noise = np.random.default_rng(0).integers(0, 256, (20, 9, 9, 4), dtype=np.uint8)
    assert find_distinct(noise, 3, 1, most_share=0.5) is None
    assert find_distinct(np.zeros((20, 9, 9, 1), np.uint8), 3, 1, most_share=0.5) is None
