"""The estimators' array code, against numbers worked out by hand and slow loops."""

import numpy as np
import pytest

from offline_rl.evaluation.horizon import Horizon
from offline_rl.evaluation.importance import Weighted
from offline_rl.evaluation.intervals import Estimate
from offline_rl.evaluation.log import Actions, Log
from offline_rl.kernels.traces import accumulate


def log_of(lengths, rewards, gamma=1.0, terminated=None):
    steps = len(rewards)
    return Log(
        lengths=np.array(lengths),
        terminated=np.ones(len(lengths), bool) if terminated is None else np.array(terminated),
        states=np.zeros((steps, 1), np.float32),
        actions=Actions(np.zeros(steps, int), np.zeros((steps, 0), np.float32)),
        choices=1,
        rewards=np.array(rewards, float),
        gamma=gamma,
    )


def random_log(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 12, 9)
    rewards = rng.normal(size=lengths.sum())
    return log_of(lengths, rewards, rng.choice([1, 0.9]), rng.random(9) < 0.5)


def by_episode(log, per_step):
    return np.split(per_step, np.cumsum(log.lengths)[:-1])


def test_estimators_on_numbers_worked_out_by_hand():
    weighted = Weighted(log_of([2, 1], [1, 2, 4], gamma=0.5), np.array([2, 1.5, 0.5]))
    assert weighted.importance_sampling().value == pytest.approx((2 + 0.5 * 3 * 2 + 0.5 * 4) / 2)
    assert weighted.weighted_importance_sampling().value == pytest.approx(4 / 2.5 + 0.5 * 6 / 3.5)
    doubly_robust = weighted.doubly_robust(np.array([1, 2]), td_errors=np.array([0.5, 1, 1]))
    assert doubly_robust.value == pytest.approx((1 + 2 * 0.5 + 0.5 * 3 * 1 + 2 + 0.5 * 1) / 2)
    assert weighted.effective_episodes == pytest.approx(3.5**2 / 9.25)


@pytest.mark.parametrize("seed", range(10))
def test_weights_and_sums_to_go_are_those_of_a_loop(seed):
    log, rng = random_log(seed), np.random.default_rng(seed)
    ratios = rng.choice([0, 0.5, 1, 3], log.steps, p=[0.1, 0.3, 0.3, 0.3])
    products = np.concatenate([np.cumprod(each) for each in by_episode(log, ratios)])
    np.testing.assert_allclose(Weighted(log, ratios).weights, products)
    discounts = np.array([0, 0.7, 1])
    sums = [
        [sum(discount**k * reward for k, reward in enumerate(own[t:])) for discount in discounts]
        for own in by_episode(log, log.rewards)
        for t in range(len(own))
    ]
    np.testing.assert_allclose(log.to_go(log.rewards, discounts), sums)


@pytest.mark.parametrize("seed", range(10))
def test_the_bounds_hold_every_logged_return(seed):
    log = random_log(seed)
    assert log.bounds[0] <= log.returns.min() and log.returns.max() <= log.bounds[1]


def test_a_reward_that_only_ends_give_is_earned_once():
    assert log_of([3, 1, 2], [0, 0, 1, 0, 0, 1]).bounds == (0, 1)


def test_traces_are_those_of_a_loop():
    rng = np.random.default_rng(0)
    rows, decays = rng.normal(size=(20, 3)), rng.random(20) * (rng.random(20) < 0.8)
    expected = [
        sum(rows[j] * np.prod(decays[j + 1 : i + 1]) for j in range(i + 1)) for i in range(20)
    ]
    accumulate(rows, decays)
    np.testing.assert_allclose(rows, expected)


def test_the_horizon_follows_episodes_as_far_as_the_log_does():
    """Of four episodes that get past step 1, one is cut after step 2."""
    lengths, terminated = [1, 2, 4, 4, 4], [True, False, False, False, False]
    horizon = Horizon(log_of(lengths, np.ones(15), terminated=terminated))
    assert horizon.followed.tolist() == [1, 1, 0.75, 0.75]


def test_intervals_of_paired_and_unpaired_means():
    first, second = (Estimate.mean_of(np.array([1.0, 2, 3, 4, 5, 9]) - gap) for gap in (0, 1))
    # Student's t at 97.5% with five degrees of freedom is 2.5706.
    assert first.margin == pytest.approx(2.5706 * np.sqrt(8 / 6), rel=2e-3)
    assert (first - second).within() == {"value": 1, "low": 1, "high": 1}
    is_first = np.arange(12) < 6
    apart = first.among(is_first) - second.among(~is_first)
    assert apart.low == pytest.approx(1 - 2**0.5 * first.margin)


def test_weighted_estimates_cover_the_truth():
    """Action 1 earns t + 1 half of the time. Action 0 earns 0.2, and half of the time ends it."""
    truth = 0
    for t in (2, 1, 0):
        truth = 0.8 * ((t + 1) / 2 + truth) + 0.2 * (0.2 + truth / 2)
    covered = []
    for trial in range(200):
        actions, luck = np.random.default_rng(trial).random((2, 200, 3)) < 0.5
        rewards = np.where(actions, luck * np.arange(1, 4), 0.2)
        lengths = np.where((~actions & luck)[:, :2].any(1), (~actions & luck).argmax(1) + 1, 3)
        played = np.arange(3) < lengths[:, None]
        weighted = Weighted(log_of(lengths, rewards[played]), np.where(actions, 1.6, 0.4)[played])
        estimates = weighted.importance_sampling(), weighted.weighted_importance_sampling()
        covered.append([each.low <= truth <= each.high for each in estimates])
    assert (np.mean(covered, 0) >= 0.88).all()
