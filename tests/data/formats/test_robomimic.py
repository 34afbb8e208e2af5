import json

import h5py
import numpy as np
import pytest
from helpers import read

import offline_rl as orl

LENGTHS = {0: 6, 2: 4, 10: 5}


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as top:
        for number, steps in LENGTHS.items():
            demo = top.create_group(f"data/demo_{number}")
            demo.attrs["num_samples"] = steps
            t = np.arange(steps + 1) + 10 * number
            observed = {
                "pos": np.c_[t, -t] * 1.0,
                "camera": np.ones((8, 8, 3), "u1") * t[:, None, None, None].astype("u1"),
            }
            for key, rows in observed.items():
                demo[f"obs/{key}"], demo[f"next_obs/{key}"] = rows[:-1], rows[1:]
            demo["actions"], demo["states"] = t[:-1, None] / 4, np.zeros((steps, 5))
            demo["rewards"] = (np.arange(steps) > steps - 4) * float(number != 2)
            demo["dones"] = np.arange(steps) > steps - 4
        top["mask/valid"] = np.array([b"demo_10", b"demo_0"])
        top["mask/train"] = np.array([b"demo_2", b"demo_7"])
    return tmp_path / "demos.hdf5"


def test_each_demo_is_an_episode_with_its_final_observation(file):
    episodes = read(file)
    assert {episode.id: len(episode) for episode in episodes} == LENGTHS
    assert [episode.terminated for episode in episodes] == [True, False, True]
    for episode in episodes:
        t = np.arange(len(episode) + 1) + 10 * episode.id
        assert (
            episode.obs["pos"][:, 0].tolist()
            == episode.obs["camera"][:, 0, 0, 0].tolist()
            == list(t)
        )
        assert (4 * episode.actions[:, 0]).tolist() == list(t[:-1])
        assert set(episode.extras) == {"states", "dones"}


def test_masks_are_splits(file):
    assert [episode.id for episode in read(file, split="valid")] == [0, 10]
    with pytest.warns(orl.OfflineRLWarning, match="only 1 of the 2 demos"):
        assert [episode.id for episode in read(file, split="train")] == [2]
    with pytest.raises(orl.DataError, match=r"no split 'best'. Its masks are \['train', 'valid'\]"):
        orl.read(file, split="best")


def test_keys_are_chosen(file):
    first = read(file, columns={"obs": ["pos", "states"]})[0]
    # `states` has no next row.
    assert first.obs.shape == (6, 7) and "extra_obs/camera" not in first.extras
    assert read(file, columns={"obs/image": "camera"})[0].obs["image"].shape == (7, 8, 8, 3)


def test_a_mismatch_names_the_demo(file):
    with h5py.File(file, "a") as top:
        del top["data/demo_2/obs/pos"]
        top["data/demo_2/obs/pos"] = np.zeros((5, 2))
    with pytest.raises(orl.DataError, match=r"demo_2: .*'obs/pos': expected 4 rows, but found 5"):
        read(file)
    with pytest.warns(orl.OfflineRLWarning):
        assert [episode.id for episode in read(file, skip_bad=True)] == [0, 10]


def test_the_simulator_s_states_are_not_taken_for_observations(file):
    with h5py.File(file, "a") as top:
        top["data"].attrs["env_args"] = "{}"
        for demo in top["data"].values():
            del demo["obs"], demo["next_obs"]
    with pytest.raises(orl.DataError, match="--column obs=states"):
        orl.read(file)
    assert read(file, columns={"obs": "states"})[0].obs.shape == (6, 5)


@pytest.fixture
def libero(tmp_path):
    """Action `t + 0.5` is taken in state `t`. The row's observation is the one that it led to."""
    t = np.arange(5.0)[:, None]
    for width, task in enumerate(["open the drawer", "turn on the stove"], 1):
        with h5py.File(tmp_path / f"{width}_demo.hdf5", "w") as top:
            demo = top.create_group("data/demo_0")
            top["data"].attrs["problem_info"] = json.dumps({"language_instruction": task})
            demo["obs/ee_pos"], demo["robot_states"] = t + 1, t + 1
            demo["actions"], demo["states"] = t + 0.5, t.repeat(width, 1)
            demo["rewards"] = demo["dones"] = (t[:, 0] == 4).astype("u1")
    return tmp_path


def test_libero_s_actions_are_taken_from_the_row_before(libero):
    for episode in read(libero):
        assert episode.obs["ee_pos"].ravel().tolist() == [1, 2, 3, 4, 5]
        assert episode.actions.ravel().tolist() == [1.5, 2.5, 3.5, 4.5]
        assert episode.extras["robot_states"].ravel().tolist() == [1, 2, 3, 4]
        assert episode.rewards.tolist() == [0, 0, 0, 1] and episode.terminated
    (episode,) = read(libero / "1_demo.hdf5", columns={"obs": ["ee_pos", "states"]})
    assert episode.obs.tolist() == [[1, 1], [2, 2], [3, 3], [4, 4]]


def test_a_libero_suite_is_one_dataset_with_its_tasks(libero):
    assert orl.inspect(orl.read(libero))["steps"] == 8
    first, second = read(libero, columns={"obs": ["ee_pos", "task"]})
    assert list(first.obs["task"]) == ["open the drawer"] * 5
    assert set(second.obs["task"]) == set(read(libero)[1].extras["task"]) == {"turn on the stove"}
