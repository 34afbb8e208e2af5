import os

import numpy as np
from helpers import python

import offline_rl as orl


def test_a_cache_that_cannot_be_written_changes_nothing(tmp_path):
    frames = np.random.default_rng(0).integers(255, size=(40, 12, 12), dtype="u1")
    orl.from_arrays(frames, np.arange(40) % 2).write(tmp_path / "data", "tfrecord")
    code = """
        import resource, offline_rl as orl
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        print(sum(int(episode.obs.sum()) for episode in orl.read("data").episodes()))
    """
    # Python would leave bytecode that the limit has cut short, and fail on it the next time.
    variables = {"NUMBA_CACHE_DIR": "cache", "PYTHONDONTWRITEBYTECODE": "1"}
    result = python(code, cwd=tmp_path, env=os.environ | variables)
    assert result.stdout == f"{frames.sum()}\n", result.stderr
