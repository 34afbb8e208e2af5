import dataclasses
import json

import gymnasium as gym
import numpy as np
import pytest
from helpers import dataset, random_episodes, step_rows, train, write_parquet

import offline_rl as orl


def test_a_probability_above_one_is_refused(policy):
    data = orl.from_arrays(np.zeros((2, 2)), [0, 1], [0, 0], extras={"action_prob": [0.5, 50]})
    with pytest.raises(orl.DataError, match=r"index 1 .* at most 1"):
        orl.evaluate_offline(policy, data)


GAMMA = 0.9


class Chain(gym.Env):
    """Three steps. Action 1 earns t + 1 half of the time. Action 0 earns 0.2, and may end it."""

    observation_space, action_space = gym.spaces.Box(0, 3, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t, luck = self.t + 1, self.np_random.random() < 0.5
        reward, ends = (self.t * luck, False) if action else (0.2, luck)
        return np.float32([self.t]), reward, ends or self.t == 3, False, {}


def true_value(p):
    """Of the policy that takes action 1 with these probabilities at the three steps."""
    value = 0
    for t in (2, 1, 0):
        value = p[t] * ((t + 1) / 2 + GAMMA * value) + (1 - p[t]) * (0.2 + GAMMA * value / 2)
    return value


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    good = orl.record(Chain, folder / "good", policy=lambda obs: 1, epsilon=0.4, steps=1000)
    train(orl.BC(lr=0.01), good, folder / "run", steps=100)
    orl.record(Chain, folder / "logs", steps=8000, seed=1)
    return folder


@pytest.mark.parametrize("greedy", [True, False])
def test_every_estimator_comes_close_to_a_known_value(chain, greedy):
    policy = orl.load_policy(chain / "run")
    taken = policy.act(np.tile([[0], [1], [2]], (5000, 1)), greedy=greedy).reshape(-1, 3).mean(0)
    result = orl.evaluate_offline(
        policy, orl.read(chain / "logs"), gamma=GAMMA, greedy=greedy, fqe_updates=600
    )
    assert result["policy"] == ("greedy" if greedy else "stochastic") and not result["warnings"]
    assert result["data_return"]["value"] == pytest.approx(true_value([0.5] * 3), rel=0.05)
    assert list(result["estimates"]) == ["is", "wis", "dr", "fqe"]
    for estimate in result["estimates"].values():
        assert estimate["value"] == pytest.approx(true_value(taken), rel=0.08)
        assert estimate["low"] < estimate["value"] < estimate["high"]


def test_step_rows_give_the_same_estimates_and_a_missing_column_is_named(chain, tmp_path, cli):
    episodes = list(orl.read(chain / "logs").episodes())[:200]
    orl.read(chain / "logs").filter(lambda episode: episode.id < 200).write(tmp_path / "episodes")
    rows = list(np.random.default_rng(0).permutation(step_rows(episodes)))
    write_parquet(tmp_path / "rows", [row | {"action_prob": 0.5} for row in rows])
    write_parquet(tmp_path / "bare", rows)
    results = [
        json.loads(
            cli(
                "evaluate", chain / "run", "--data", tmp_path / name, "--json", "--fqe-updates", 20
            )[1]
        )
        for name in ("episodes", "rows", "bare")
    ]
    for name, estimate in results[0]["estimates"].items():
        assert results[1]["estimates"][name] == pytest.approx(estimate)
    assert (
        list(results[2]["estimates"]) == ["fqe"] and "'action_logp'" in results[2]["left_out"]["is"]
    )
    assert results[2]["nll"] == pytest.approx(results[0]["nll"])


def test_a_density_is_in_the_data_s_units_whatever_the_chain(tmp_path):
    rng = np.random.default_rng(0)
    data = orl.from_arrays(np.zeros((2000, 1)), rng.normal(50, 4, (2000, 1)))
    for name, chain in {"plain": [], "scaled": [orl.connectors.ScaleActions()]}.items():
        policy = train(
            orl.BC(lr=0.02, decay_steps=150), data, tmp_path / name, connectors=chain, steps=150
        ).policy
        assert orl.evaluate_offline(policy, data)["nll"] == pytest.approx(
            np.log(4 * np.sqrt(2 * np.pi * np.e)), abs=0.03
        )


def test_pictures_and_memory_can_be_judged(pong, tmp_path):
    model = orl.Model(convs=((4, 8, 8),), hidden=(8,), memory="gru", memory_size=4)
    policy = train(
        orl.BC(batch_size=2), orl.read(pong / "episodes"), tmp_path, model=model, steps=1
    ).policy
    result = orl.evaluate_offline(policy, orl.read(pong / "episodes"), fqe_updates=5)
    (episode,) = orl.read(pong / "episodes").episodes()
    assert result["accuracy"] == pytest.approx(
        np.mean([policy.act(obs) for obs in episode.obs] == episode.actions)
    )


def test_every_estimate_stops_where_the_log_does():
    """A reward of 1 a step, for ever. The log stops after two steps, or in half after four."""
    lengths = np.tile([2, 4], 100)
    ids, steps = np.repeat(np.arange(200), lengths), lengths.sum()
    obs, actions = np.zeros((steps, 1)), np.random.default_rng(0).integers(2, size=steps)
    extras = {"action_prob": np.full(steps, 0.5)}
    data = orl.from_arrays(
        obs, actions, np.ones(steps), next_obs=obs, episode_id=ids, extras=extras
    )
    result = orl.evaluate_offline("random", data, gamma=GAMMA)
    expected = 1 + GAMMA + (GAMMA**2 + GAMMA**3) / 2
    assert result["data_return"]["value"] == pytest.approx(expected)
    for estimate in result["estimates"].values():
        assert estimate["value"] == pytest.approx(expected, rel=0.05)
    assert len(result["estimates"]) == 4


def test_a_behaviour_model_stands_in_for_probabilities(chain):
    episodes = [dataclasses.replace(e, extras={}) for e in orl.read(chain / "logs").episodes()]
    result = orl.evaluate_offline(
        chain / "run", dataset(episodes), gamma=GAMMA, fqe_updates=0, fit_behaviour=True
    )
    assert result["estimates"]["is"]["value"] == pytest.approx(true_value([1] * 3), rel=0.08)


def test_memory_is_carried_through_an_episode_of_many_batches(tmp_path, monkeypatch):
    data = dataset(random_episodes(0, count=5, longest=30))
    policy = train(orl.BC(), data, tmp_path, model="lstm").policy
    whole = orl.evaluate_offline(policy, data, fqe_updates=0)
    monkeypatch.setattr("offline_rl.inference.runner._ROWS_AT_ONCE", 7)
    assert orl.evaluate_offline(policy, data, fqe_updates=0)["nll"] == pytest.approx(whole["nll"])


def test_data_beyond_the_budget_is_sampled_by_whole_episodes(chain, monkeypatch):
    monkeypatch.setattr("offline_rl.core.memory._SMALLEST_WORKSPACE", 0)
    data = orl.read(chain / "logs")
    with pytest.warns(orl.OfflineRLWarning, match="the estimates use a random"):
        result = orl.evaluate_offline(
            chain / "run", data, gamma=GAMMA, fqe_updates=200, memory_budget="12MB"
        )
    assert result["steps"] == 8000 and 500 < result["episodes"] < 2000
    assert result["estimates"]["dr"]["value"] == pytest.approx(true_value([1] * 3), rel=0.15)


@pytest.mark.parametrize(("algorithm", "chunk"), [(orl.Flow(lr=0.01), 2), (orl.BC(lr=0.01), 2)])
def test_flows_and_chunks_are_judged_by_what_they_would_play(algorithm, chunk, tmp_path):
    """The reward is the action, which the demonstrations keep near 0.5."""
    rng = np.random.default_rng(0)
    obs, ids = rng.normal(size=(2, 2000, 1)), np.arange(2000) // 4
    shown = orl.from_arrays(obs[0], rng.normal(0.5, 0.1, (2000, 1)), episode_id=ids)
    policy = train(algorithm, shown, tmp_path, chunk=chunk, steps=150).policy
    actions = rng.normal(size=(2000, 1))
    result = orl.evaluate_offline(
        policy, orl.from_arrays(obs[1], actions, actions[:, 0], episode_id=ids)
    )
    assert result["value"] == pytest.approx(4 * 0.5, abs=0.3)
    assert result["over_logged"]["verdict"] == "better"
