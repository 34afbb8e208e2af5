import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from helpers import train

import offline_rl as orl
from offline_rl.connectors import FrameStack


def cartpoles(mode):
    options = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}
    return gym.make_vec("CartPole-v1", 3, **options)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_recorded_step_is_a_real_one(tmp_path, mode):
    episodes = list(orl.record(lambda: cartpoles(mode), tmp_path / "a", steps=200).episodes())
    assert sum(map(len, episodes)) == 200 and sum(each.truncated for each in episodes) <= 3
    replay = gym.make("CartPole-v1").unwrapped
    for episode in episodes:
        replay.reset(seed=0)
        assert np.abs(episode.obs[0]).max() <= 0.05 and episode.rewards.min() == 1
        for t, action in enumerate(episode.actions):
            replay.state = episode.obs[t]
            obs, _, terminated, _, _ = replay.step(int(action))
            np.testing.assert_allclose(episode.obs[t + 1], obs, atol=1e-5)
        assert terminated == episode.terminated


def test_a_policy_keeps_a_history_for_each_environment(tmp_path):
    data = orl.record("CartPole-v1", tmp_path / "a", steps=100)
    policy = train(orl.BC(), data, tmp_path / "run", connectors=[FrameStack(3)]).policy
    envs = cartpoles(AutoresetMode.NEXT_STEP)
    for episode in orl.record(envs, tmp_path / "b", policy=policy, steps=90).episodes():
        policy.reset()
        assert [policy.act(obs) for obs in episode.obs[:-1]] == episode.actions.tolist()
    assert not envs.closed
