import imagecodecs
import numpy as np
import pytest
from helpers import assert_same_episodes, read, write_records

import offline_rl as orl


@pytest.mark.parametrize(("separator", "actions"), [("/", [5.0, 6, 0]), (":", [0.0, 5, 6])])
def test_control_suite_and_real_world_alignment(tmp_path, separator, actions):
    rows = {
        f"observation{separator}x": [1.0, 2, 3],
        "action": actions,
        "reward": [np.nan, 7, 8],
        "discount": [np.nan if separator == "/" else 0.0, 1, 1],
        "step_type": [0.0, 1, 2],
    }
    write_records(
        tmp_path / "train-00000-of-00001", [{name: np.array(v) for name, v in rows.items()}]
    )
    expected = orl.Episode(
        obs={"x": np.array([[1], [2], [3]])},
        actions=np.array([[5], [6]]),
        rewards=np.array([7, 8]),
        truncated=True,
    )
    assert_same_episodes(read(tmp_path), [expected])


@pytest.mark.parametrize("steps", [39, 12])
def test_a_window_has_each_reward_beside_its_action_and_may_be_padded(tmp_path, steps):
    t = np.arange(40.0)
    has_ended = steps < 39
    rows = {"observation/x": t, "action": t + 0.5, "reward": t + 0.25}
    rows["discount"] = 1.0 * (t < steps - 1 if has_ended else t >= 0)
    rows["step_type"] = np.where(has_ended & (t == steps), 2.0, 1.0)
    write_records(tmp_path / "train-00000-of-00001", [rows])
    (episode,) = read(tmp_path)
    assert episode.obs["x"][:, 0].tolist() == list(range(steps + 1))
    assert episode.rewards.tolist() == (episode.actions[:, 0] - 0.25).tolist()
    assert (len(episode), episode.terminated) == (steps, has_ended)


def test_a_zero_discount_ends_a_transition_and_bc_leaves_the_next_frames_alone(tmp_path):
    frames = [imagecodecs.png_encode(np.full((8, 8), shade, np.uint8)) for shade in (1, 2, 3, 4)]
    shared = {"o_t": frames, "o_tp1": [b"never decoded"] * 4, "r_t": 1.0, "episode_id": -5}
    write_records(
        tmp_path / "shard", [shared | {"a_t": a, "d_t": d} for a, d in ((0, 1.0), (1, 0.0))]
    )
    assert [episode.terminated for episode in read(tmp_path)] == [False, True]
    chain = [orl.connectors.DecodePNG(), orl.connectors.FrameStack(4)]
    assert next(orl.batches(orl.read(tmp_path), connectors=chain))["obs"][0, :, 0, 0].tolist() == [
        1,
        2,
        3,
        4,
    ]
