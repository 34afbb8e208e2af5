"""Importance-sampling estimates of a policy's discounted return, from arrays of logged steps."""

import dataclasses
import functools
from collections.abc import Callable

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.specs import Array

_RESAMPLES = 500
# Keeps the products finite. An estimate with such weights is flagged by its sample size.
_LARGEST_LOG_RATIO = 200
Estimate = dict[str, float]


@dataclasses.dataclass(frozen=True)
class Logged:
    """Episodes end to end. Each estimator takes how often each episode is counted."""

    lengths: Array
    rewards: Array
    gamma: float
    # log(policy's probability / logger's probability) of each step's action.
    log_ratios: Array | None = None

    @functools.cached_property
    def episode(self) -> Array:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @functools.cached_property
    def t(self) -> Array:
        return cols.ranges(np.zeros_like(self.lengths), self.lengths)

    @functools.cached_property
    def weights(self) -> Array:
        """The product of the ratios from the episode's start up to and including each step."""
        assert self.log_ratios is not None
        possible = np.isfinite(self.log_ratios)
        logs = self._running(np.where(possible, self.log_ratios, 0))
        return np.asarray(
            np.exp(np.minimum(logs, _LARGEST_LOG_RATIO)) * (self._running(~possible) == 0)
        )

    @property
    def final_weights(self) -> Array:
        return np.asarray(self.weights[np.cumsum(self.lengths) - 1])

    @property
    def effective_episodes(self) -> float:
        weights = self.final_weights
        return float(weights.sum() ** 2 / (weights**2).sum()) if (weights**2).any() else 0.0

    def _running(self, values: Array) -> Array:
        totals = np.concatenate([[0], np.cumsum(values, dtype=np.float64)])
        return np.asarray(totals[1:] - totals[np.arange(len(values)) - self.t])

    def _mean_of_sums(self, per_step: Array) -> Estimate:
        sums = np.bincount(self.episode, self.gamma**self.t * per_step)
        return self._bootstrap(lambda counts: counts @ sums / counts.sum())

    def own_return(self) -> Estimate:
        return self._mean_of_sums(self.rewards)

    def importance_sampling(self) -> Estimate:
        """Per-decision, from Precup et al. 2000."""
        return self._mean_of_sums(self.weights * self.rewards)

    def weighted_importance_sampling(self) -> Estimate:
        """Weights are normalised at each time. An episode that has ended keeps its last one."""
        horizon, final = int(self.lengths.max()), self.final_weights
        discounts = self.gamma ** np.arange(horizon)

        def estimate(counts: Array) -> float:
            weights = counts[self.episode] * self.weights
            ended = np.cumsum(np.bincount(self.lengths, counts * final, horizon + 1))[:horizon]
            total = np.bincount(self.t, weights) + ended
            return float(
                discounts
                @ (np.bincount(self.t, weights * self.rewards) / np.where(total > 0, total, 1))
            )

        return self._bootstrap(estimate)

    def doubly_robust(self, q: Array, v: Array) -> Estimate:
        """From Jiang and Li 2016, with a model's value of each logged action and state."""
        earlier = np.where(self.t == 0, 1, np.roll(self.weights, 1))
        return self._mean_of_sums(self.weights * (self.rewards - q) + earlier * v)

    def _bootstrap(self, estimate: Callable[[Array], float]) -> Estimate:
        """A 95% percentile interval, from resampling whole episodes."""
        rng, count = np.random.default_rng(0), len(self.lengths)
        resamples = (
            np.bincount(rng.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES)
        )
        low, high = np.percentile([estimate(counts) for counts in resamples], [2.5, 97.5])
        return {"value": float(estimate(np.ones(count))), "low": float(low), "high": float(high)}
