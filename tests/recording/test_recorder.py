import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_episodes, cartpole_expert, python, train

import offline_rl as orl
from offline_rl.connectors import PrevActionReward
from offline_rl.core.randomness import below
from offline_rl.recording.players import Player
from offline_rl.recording.pong_expert import PongExpert


def test_recorded_pong_replays_in_the_emulator_with_rewards_on_their_actions(tmp_path):
    (episode,) = orl.record("ALE/Pong-v5", tmp_path / "data", steps=200).episodes()
    env = orl.make_env("ALE/Pong-v5")
    obs, _ = env.reset(seed=int(below(2**31 - 2, 0, 0)[0]))
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == 0.25 and episode.rewards.any()
    for t, action in enumerate(episode.actions):
        np.testing.assert_array_equal(obs, episode.obs[t])
        obs, reward, *_ = env.step(action)
        assert reward == episode.rewards[t]


def test_the_pong_expert_wins():
    env = orl.make_env("ALE/Pong-v5")
    expert, score, done = PongExpert(env.unwrapped.ale), 0, False
    obs, _ = env.reset(seed=0)
    while not done:
        obs, reward, done, *_ = env.step(expert(obs))
        score += reward
    assert score >= 10


def test_logged_probabilities_follow_from_epsilon(cartpole):
    for episode in orl.read(cartpole).episodes():
        agrees = episode.actions == [cartpole_expert(obs) for obs in episode.obs[:-1]]
        np.testing.assert_allclose(
            np.exp(episode.extras["action_logp"]), np.where(agrees, 0.85, 0.15)
        )


def test_neither_format_nor_workers_change_the_play(cartpole, tmp_path, cli):
    train(orl.BC(), orl.read(cartpole), tmp_path / "run")
    command = (
        "record",
        "--env",
        "CartPole-v1",
        "--policy",
        tmp_path / "run",
        "--epsilon",
        0.2,
        "--steps",
        100,
    )
    cli(*command, "--out", tmp_path / "a")
    cli(*command, "--out", tmp_path / "b", "--format", "json", "--workers", 2)
    assert_same_episodes(orl.read(tmp_path / "b").episodes(), orl.read(tmp_path / "a").episodes())
    assert orl.inspect(orl.read(tmp_path / "a"))["steps"] == 100


def test_the_pong_expert_plays_only_pong(tmp_path):
    with pytest.raises(orl.UserError, match="Pong only"):
        orl.record("CartPole-v1", tmp_path / "data", policy="pong-expert")


def test_reading_needs_no_torch_and_training_needs_no_ray(cartpole, tmp_path):
    code = """
        import sys
        sys.modules["ray"] = None
        import offline_rl as orl
        orl.inspect(orl.read(sys.argv[1]))
        assert not {"torch", "tensorflow_datasets"} & set(sys.modules)
        orl.train(orl.BC(), orl.read(sys.argv[1]), out=sys.argv[2], steps=1)
    """
    result = python(code, cartpole, tmp_path)
    assert result.returncode == 0, result.stderr


def test_random_play_keeps_to_the_action_mask(tmp_path):
    for episode in orl.record("Taxi", tmp_path / "taxi", steps=300).episodes():
        mask = episode.extras["action_mask"]
        assert mask[np.arange(len(episode)), episode.actions].all()
        np.testing.assert_allclose(np.exp(episode.extras["action_logp"]), 1 / mask.sum(1))


def test_the_breakout_expert_keeps_the_ball_in_play(tmp_path):
    """Random play loses its five lives in about 180 steps, for a score of 1 or 2."""
    (episode,) = orl.record("ALE/Breakout-v5", tmp_path / "a", policy="breakout-expert", steps=800)
    assert episode.rewards.sum() >= 15
    with pytest.raises(orl.UserError, match="breakout-expert plays Breakout only"):
        orl.record("ALE/Pong-v5", tmp_path / "b", policy="breakout-expert")


class OneDraw(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.np_random.random()]), {}

    def step(self, action):
        return np.float32([0]), 0.0, True, False, {}


def test_exploring_does_not_follow_the_environment_s_random_numbers(tmp_path):
    data = orl.record(OneDraw, tmp_path / "log", policy=lambda obs: 0, epsilon=0.5, steps=600)
    obs, actions = np.array([(each.obs[0, 0], each.actions[0]) for each in data]).T
    assert [actions[obs < 0.5].mean(), actions[obs > 0.5].mean()] == pytest.approx(
        [0.25] * 2, abs=0.1
    )


def test_a_policy_remembers_the_action_that_exploring_played(cartpole, tmp_path):
    policy = train(orl.BC(), orl.read(cartpole), tmp_path, connectors=[PrevActionReward()]).policy
    player = Player(gym.spaces.Discrete(2), policy, epsilon=0.9)
    player.reset(0)
    for _ in range(20):
        played = player(np.zeros(4, np.float32), 0.0, {}).action["action"]
        assert policy._state["history/action"][0, -1] == played
