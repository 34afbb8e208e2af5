import h5py
import numpy as np
from helpers import read


def test_d4rl_with_consecutive_terminals_and_no_final_observations(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        file["observations"], file["actions"] = np.arange(12.0).reshape(6, 2), np.ones((6, 1))
        file["rewards"], file["infos/goal"] = np.arange(6.0)[:, None], np.ones((6, 2))
        file["terminals"], file["timeouts"] = [0.0, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 0]
    found = [(len(e), len(e.obs), e.terminated, e.truncated) for e in read(tmp_path)]
    assert found == [
        (2, 2, True, False),
        (1, 1, True, False),
        (2, 2, False, True),
        (1, 1, False, False),
    ]
