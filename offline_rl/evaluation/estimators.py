"""Importance-sampling estimates of a policy's discounted return, from arrays of logged steps."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.specs import Array
from offline_rl.evaluation.intervals import Estimate

_RESAMPLES = 500
# Keeps the products finite. An estimate with such weights is flagged by its sample size.
_LARGEST_LOG_RATIO = 200


@dataclasses.dataclass(frozen=True)
class Logged:
    """Logged episodes laid end to end, and the estimates that can be made from them.

    `lengths` is `[episodes]`. `rewards` and `log_ratios` are `[steps]`.
    """

    lengths: Array
    rewards: Array
    gamma: float
    # log(policy's probability / logger's probability) of each step's action.
    log_ratios: Array | None = None

    @functools.cached_property
    def episode(self) -> Array:
        """The index of each step's episode."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @functools.cached_property
    def t(self) -> Array:
        """The position of each step in its episode."""
        return cols.ranges(np.zeros_like(self.lengths), self.lengths)

    @functools.cached_property
    def weights(self) -> Array:
        """The product of the ratios from the episode's start up to and including each step."""
        assert self.log_ratios is not None
        possible = np.isfinite(self.log_ratios)
        log_weights = self._cumsum_by_episode(np.where(possible, self.log_ratios, 0))
        weights = np.exp(np.minimum(log_weights, _LARGEST_LOG_RATIO))
        # From an action that the policy would never take, the rest of the episode has no weight.
        all_possible = self._cumsum_by_episode(~possible) == 0
        return np.where(all_possible, weights, 0.0)

    @property
    def final_weights(self) -> Array:
        """The weight of each episode's last step."""
        return np.asarray(self.weights[np.cumsum(self.lengths) - 1])

    @property
    def effective_episodes(self) -> float:
        """The effective sample size of the final weights."""
        weights = self.final_weights
        squares = weights**2
        if not squares.any():
            return 0.0
        return float(weights.sum() ** 2 / squares.sum())

    @property
    def returns(self) -> Array:
        """Each episode's discounted return."""
        return self._discounted_sums(self.rewards)

    def data_return(self) -> Estimate:
        """The discounted return of the policy that logged the data."""
        return self._mean(self.returns)

    def importance_sampling(self) -> Estimate:
        """Per-decision importance sampling, from Precup et al. 2000."""
        return self._mean(self._discounted_sums(self.weights * self.rewards))

    def weighted_importance_sampling(self) -> Estimate:
        """Weights are normalised at each time. An episode that has ended keeps its last one."""
        horizon = int(self.lengths.max())
        final_weights = self.final_weights
        discounts = self.gamma ** np.arange(horizon)

        def estimate(counts: Array) -> float:
            weights = counts[self.episode] * self.weights
            weight_by_length = np.bincount(self.lengths, counts * final_weights, horizon + 1)
            ended_weight = np.cumsum(weight_by_length)[:horizon]
            total_weight = np.bincount(self.t, weights) + ended_weight
            weighted_rewards = np.bincount(self.t, weights * self.rewards)
            mean_rewards = weighted_rewards / np.where(total_weight > 0, total_weight, 1)
            return float(discounts @ mean_rewards)

        return self._bootstrap(estimate)

    def doubly_robust(self, q: Array, v: Array) -> Estimate:
        return self._mean(self.doubly_robust_returns(q, v))

    def doubly_robust_returns(self, q: Array, v: Array) -> Array:
        """The estimator of Jiang and Li 2016, from each episode alone.

        `q` and `v` are a model's value of each logged action and of each state, both `[steps]`.
        """
        previous_weights = np.where(self.t == 0, 1, np.roll(self.weights, 1))
        return self._discounted_sums(self.weights * (self.rewards - q) + previous_weights * v)

    def _cumsum_by_episode(self, values: Array) -> Array:
        totals = np.concatenate([[0], np.cumsum(values, dtype=np.float64)])
        episode_starts = np.arange(len(values)) - self.t
        return np.asarray(totals[1:] - totals[episode_starts])

    def _discounted_sums(self, per_step: Array) -> Array:
        return np.bincount(self.episode, self.gamma**self.t * per_step)

    def _mean(self, sums: Array) -> Estimate:
        return self._bootstrap(lambda counts: counts @ sums / counts.sum())

    def _bootstrap(self, estimate: Callable[[Array], float]) -> Estimate:
        """An estimate with its 95% percentile interval, from resampling whole episodes.

        `estimate` is given how many times each episode is counted.
        """
        rng = np.random.default_rng(0)
        episodes = len(self.lengths)
        resampled = []
        for _ in range(_RESAMPLES):
            drawn = rng.integers(episodes, size=episodes)
            resampled.append(estimate(np.bincount(drawn, minlength=episodes)))
        low, high = np.percentile(resampled, [2.5, 97.5])
        return {"value": float(estimate(np.ones(episodes))), "low": float(low), "high": float(high)}
