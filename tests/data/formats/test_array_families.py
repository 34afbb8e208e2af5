"""In each of these, action `t + 0.5` is taken from observation `t`, and earns `t + 0.25`."""

import h5py
import numpy as np
import pytest
from helpers import read

import offline_rl as orl

# Two episodes of three and of two steps, each with its final observation.
T = np.array([0.0, 1, 2, 3, 10, 11, 12])
IS_FIRST, IS_LAST = np.isin(T, [0, 10]), np.isin(T, [3, 12])
DREAMER = {
    "action": np.where(IS_FIRST, 0, T - 0.5)[:, None],
    "reward": np.where(IS_FIRST, 0, T - 0.75),
}


def saved(path, **arrays):
    np.savez_compressed(path, **arrays)
    return path


def assert_aligned(episodes, terminated):
    assert [episode.obs.ravel().tolist() for episode in episodes] == [[0, 1, 2, 3], [10, 11, 12]]
    assert [episode.terminated for episode in episodes] == terminated
    for episode in episodes:
        assert episode.truncated != episode.terminated
        np.testing.assert_array_equal(episode.actions, episode.obs[:-1] + 0.5)
        if episode.rewards is not None:
            np.testing.assert_array_equal(episode.rewards, episode.obs[:-1, 0] + 0.25)


@pytest.mark.parametrize(
    ("name", "more"),
    [("a.npz", {"qpos": T}), ("maze-play-v0.npz", {}), ("scene-play-v0.npz", {"solved": T > 1})],
)
def test_ogbench(tmp_path, name, more):
    arrays = {"observations": T[:, None], "actions": T[:, None] + 0.5, "terminals": IS_LAST}
    assert_aligned(read(saved(tmp_path / name, **arrays, **more)), [False, False])
    saved(
        tmp_path / name.replace(".npz", "-val.npz"),
        **{k: v[:4] for k, v in (arrays | more).items()},
    )
    assert [len(read(tmp_path, split=split)) for split in (None, "train", "val")] == [2, 2, 1]


def test_a_plain_table_with_ogbench_s_keys_keeps_all_its_steps(tmp_path):
    file = saved(tmp_path / "CartPole-v1.npz", observations=T, actions=T, terminals=IS_LAST)
    assert [len(episode) for episode in read(file)] == [4, 3]


def test_dreamer(tmp_path):
    flags = {"is_first": IS_FIRST, "is_last": IS_LAST, "is_terminal": T == 3}
    for number, rows in enumerate([slice(4), slice(4, None)]):
        arrays = {"position": T[:, None], **DREAMER, **flags}
        saved(tmp_path / f"{number}.npz", **{key: arrays[key][rows] for key in arrays})
    assert_aligned(read(tmp_path), [True, False])


def test_dreamer_3_has_only_its_rewards_late(tmp_path):
    flags = {"is_first": IS_FIRST, "is_last": IS_LAST, "is_terminal": T == 3}
    arrays = {"position": T[:, None], "action": np.where(IS_LAST, 0, T + 0.5)[:, None], **flags}
    arrays |= {"reward": DREAMER["reward"], "stepid": np.zeros((7, 20), "u1"), "dyn/deter": T}
    assert_aligned(read(saved(tmp_path / "chunk.npz", **arrays)), [True, False])


def test_exorl(tmp_path):
    arrays = {"observation": T[:, None], "physics": T, "discount": (T != 12)[:, None] * 1.0}
    arrays |= {"action": DREAMER["action"], "reward": DREAMER["reward"][:, None]}
    for number, rows in enumerate([slice(4), slice(4, None)]):
        saved(tmp_path / f"episode_{number}_3.npz", **{key: arrays[key][rows] for key in arrays})
    assert_aligned(read(tmp_path), [False, True])
    assert read(tmp_path)[1].extras["physics"].tolist() == [10, 11]


def test_v_d4rl(tmp_path):
    with h5py.File(tmp_path / "shard.hdf5", "w") as top:
        top.update(
            observation=T[:, None], discount=np.ones(7), step_type=1 - IS_FIRST + IS_LAST, **DREAMER
        )
    assert_aligned(read(tmp_path / "shard.hdf5"), [False, False])


def test_a_table_that_happens_to_start_with_zeros_is_not_shifted(tmp_path):
    file = saved(tmp_path / "log.npz", observation=T, action=T, reward=T, discount=np.ones(7))
    (episode,) = read(file)
    assert episode.actions.tolist() == episode.obs.tolist() == list(T)


def test_imitation(tmp_path):
    steps = T[~IS_LAST]
    arrays = {"obs": T[:, None], "acts": steps[:, None] + 0.5, "rews": steps + 0.25, "indices": [3]}
    arrays |= {"terminal": [False, True], "infos": np.array([{}] * 5)}
    assert_aligned(read(saved(tmp_path / "a.npz", **arrays)), [False, True])
    with pytest.raises(orl.DataError, match="expected 7 rows of 'obs', but found 6"):
        read(saved(tmp_path / "b.npz", **arrays | {"obs": T[1:]}))


def test_imitation_s_episodes_of_the_longest_length_met_a_time_limit(tmp_path):
    arrays = {
        "obs": np.zeros((10, 1)),
        "acts": np.zeros(7),
        "indices": [3, 4],
        "terminal": [True] * 3,
    }
    assert [each.terminated for each in read(saved(tmp_path / "a.npz", **arrays))] == [
        False,
        True,
        False,
    ]


def test_stable_baselines_marks_starts(tmp_path):
    arrays = {"obs": T[:, None], "actions": np.ones((7, 1), int), "rewards": T}
    file = saved(tmp_path / "a.npz", **arrays, episode_starts=IS_FIRST, episode_returns=[6.0, 33.0])
    assert [episode.rewards.sum() for episode in read(file)] == [6, 33]


def test_rlds_s_flags_with_a_robot_at_rest_are_not_dreamer_s(tmp_path):
    flags = {"is_first": IS_FIRST, "is_terminal": IS_LAST}
    for episode in read(saved(tmp_path / "a.npz", obs=T, action=T, reward=T, **flags)):
        assert episode.actions.tolist() == episode.obs[: len(episode)].tolist()


def test_dreamer_s_own_file_name_tells_it_with_integer_actions_too(tmp_path):
    arrays = {"obs": T[:4], "action": [0, 1, 2, 3], "reward": T[:4]}
    flags = {"is_first": IS_FIRST[:4], "is_terminal": IS_LAST[:4]}
    (episode,) = read(saved(tmp_path / "20220101T000000-abc-4.npz", **arrays, **flags))
    assert episode.actions.tolist() == [1, 2, 3] and episode.terminated
