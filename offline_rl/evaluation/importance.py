"""Importance sampling: logged rewards, weighted by how much likelier the policy makes them."""

import numpy as np

from offline_rl.core.specs import Array
from offline_rl.evaluation.intervals import Estimate, effective_count
from offline_rl.evaluation.log import Log

# Keeps the products finite. Such weights leave too few effective episodes to be used.
_LARGEST_LOG_WEIGHT = 200


class Weighted:
    """A log with each step's `ratios`: the policy's probability of its action over the logger's."""

    def __init__(self, log: Log, ratios: Array) -> None:
        self.log = log
        is_possible = ratios > 0
        log_weights = self._so_far(np.log(np.where(is_possible, ratios, 1)))
        # From an action that the policy would never take, the rest of the episode has no weight.
        all_possible = self._so_far(~is_possible) == 0
        # The product of the ratios from the episode's start up to and including each step.
        self.weights: Array = np.exp(np.minimum(log_weights, _LARGEST_LOG_WEIGHT)) * all_possible
        self._discounted = log.gamma**log.t * self.weights

    def by_time(self, power: int = 1) -> tuple[Array, Array]:
        """For each t, the sum of `weights**power`: over the running episodes, and over all.

        An episode that has ended keeps its last weight.
        """
        log, weights = self.log, self.weights**power
        running = np.bincount(log.t, weights)
        ended = np.cumsum(np.bincount(log.lengths, weights[log.is_last]))[:-1]
        return running, running + ended

    @property
    def effective_episodes(self) -> float:
        """The effective sample size of the weights, at the step where it is smallest."""
        sums, squares = self.by_time()[1], self.by_time(2)[1]
        return float(np.min(sums**2 / np.maximum(squares, 1e-300)))

    def importance_sampling(self) -> Estimate:
        """Per-decision importance sampling (Precup et al. 2000)."""
        return self._of(Estimate.mean_of(self.log.sums(self._discounted * self.log.rewards)))

    def weighted_importance_sampling(self) -> Estimate:
        """The same, with the weights normalised at each time."""
        log = self.log
        totals = np.maximum(self.by_time()[1], 1e-300)
        means = np.bincount(log.t, self.weights * log.rewards) / totals
        discounts = log.gamma ** np.arange(len(means))
        influence = log.sums(self._discounted * (log.rewards - means[log.t]) / totals[log.t])
        # After its end, an episode earns 0 where the others earn the mean.
        later_means = np.append(np.cumsum((discounts * means / totals)[::-1])[::-1], 0)
        influence -= self.weights[log.is_last] * later_means[log.lengths]
        return self._of(Estimate(float(discounts @ means), influence, log.episodes))

    def doubly_robust(self, first_values: Array, td_errors: Array) -> Estimate:
        """A critic's values, corrected by its weighted errors (Jiang and Li 2016)."""
        corrections = self.log.sums(self._discounted * td_errors)
        return self._of(Estimate.mean_of(first_values + corrections))

    def _of(self, estimate: Estimate) -> Estimate:
        return estimate.replace(episodes=effective_count(self.log.sums(self.weights)))

    def _so_far(self, per_step: Array) -> Array:
        """The cumulative sum within each episode."""
        totals = np.concatenate([[0], np.cumsum(per_step, dtype=np.float64)])
        return np.asarray(totals[1:] - totals[np.arange(self.log.steps) - self.log.t])
