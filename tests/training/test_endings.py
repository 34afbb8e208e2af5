"""An episode's last reward counts, whatever ended the episode."""

import numpy as np
import pytest
from helpers import train

import offline_rl as orl

MODEL = orl.Model(hidden=(32, 32))
DISCRETE = [
    orl.MARWIL(),
    orl.MARWIL(advantage="td"),
    orl.MARWIL(advantage="td_on_returns"),
    orl.IQL(),
    orl.CQL(),
]
CONTINUOUS = [orl.TD3BC(), orl.ReBRAC()]


def paid_at_the_end(length, is_discrete, cost=0.0):
    """The last action earns 1 if it is positive, as a third are. No episode is terminated."""
    rng = np.random.default_rng(0)
    t = np.tile(np.arange(length), 300)
    is_last = t == length - 1
    is_good = rng.random(len(t)) < (0.35 if is_discrete else 0.5)
    actions = is_good * 1 if is_discrete else (is_good * 2 - 1) * rng.random(len(t))
    rewards = np.where(is_last, is_good, -cost)
    return orl.from_arrays(t + 0.5, actions, rewards, truncated=is_last)


@pytest.mark.parametrize(("length", "cost"), [(1, 0), (3, 0), (3, 0.1)])
@pytest.mark.parametrize("algorithm", DISCRETE + CONTINUOUS, ids=range(7))
def test_every_algorithm_learns_from_it(algorithm, length, cost, tmp_path):
    data = paid_at_the_end(length, algorithm in DISCRETE, cost)
    policy = train(algorithm, data, tmp_path, steps=300, model=MODEL).policy
    assert policy.act(length - 0.5) > 0.05


@pytest.mark.parametrize(("cost", "value"), [(0, 1), (0.1, 2)])
def test_an_outcome_ends_its_episode_and_other_cuts_bootstrap(cost, value, tmp_path):
    rewards = np.tile([-cost, 1], 50)
    data = orl.from_arrays(
        np.tile([0.5, 1.5], 50), np.arange(100) // 2 % 2, rewards, truncated=rewards > 0
    )
    algorithm = orl.IQL(beta=3, gamma=0.5, lr=0.003, target_rate=0.2)
    mean_q = train(algorithm, data, tmp_path, steps=300, model=MODEL).metrics["q"]
    assert mean_q == pytest.approx((value + 0.5 * value - cost) / 2, abs=0.05)


@pytest.mark.parametrize("length", [1, 3])
def test_every_estimator_counts_it(length):
    is_last = np.arange(200 * length) % length == length - 1
    rng = np.random.default_rng(0)
    obs = np.arange(len(is_last)) % length + 0.5
    extras = {"action_logp": np.full(len(obs), np.log(0.5))}
    data = orl.from_arrays(
        obs, rng.integers(2, size=len(obs)), is_last * 1.0, truncated=is_last, extras=extras
    )
    result = orl.evaluate_offline("random", data)
    values = {name: each["value"] for name, each in result["estimates"].items()}
    assert values == pytest.approx(dict.fromkeys(["is", "wis", "dr", "fqe"], 1), abs=0.1)
    assert result["data_return"]["value"] == 1
