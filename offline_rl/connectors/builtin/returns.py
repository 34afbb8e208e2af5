"""Discounted returns over whole episodes."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.base import Target
from offline_rl.core import columns as cols
from offline_rl.core.specs import Array


@dataclasses.dataclass(frozen=True)
class ReturnsToGo(Target):
    """Adds `returns`: the discounted sum of the rewards from each step to the episode's end."""

    gamma: float = 0.99

    @property
    def writes(self) -> str:
        return "returns"

    def _over_episodes(self, inputs: Sequence[Tensor], entries: Array) -> Tensor:
        lengths = entries["length"]
        starts = cols.offsets_of(lengths + entries["has_final"])[:-1]
        rewards = inputs[0].numpy()[cols.ranges(starts, lengths)]
        # Counts down from each episode's length to 1.
        steps_left = -cols.ranges(-lengths, lengths)
        values = self._per_step(rewards, steps_left, entries)
        return torch.from_numpy(values.astype(np.float32))

    def _per_step(self, rewards: Array, steps_left: Array, entries: Array) -> Array:
        """The column's value at each step of all the episodes."""
        return discounted_sums(rewards, steps_left, self.gamma)


@dataclasses.dataclass(frozen=True)
class DiscountToLastObs(ReturnsToGo):
    """Adds `last_discount`: gamma^(T - t), the weight of a bootstrap value. 0 if terminated."""

    @property
    def writes(self) -> str:
        return "last_discount"

    def _per_step(self, rewards: Array, steps_left: Array, entries: Array) -> Array:
        bootstraps = np.repeat(~entries["terminated"], entries["length"])
        return np.where(bootstraps, self.gamma**steps_left, 0)


@dataclasses.dataclass(frozen=True)
class EpisodeMeanReturn(ReturnsToGo):
    """Adds `mean_return`: the mean of `returns` over the step's whole episode."""

    @property
    def writes(self) -> str:
        return "mean_return"

    def _per_step(self, rewards: Array, steps_left: Array, entries: Array) -> Array:
        lengths = entries["length"]
        returns = super()._per_step(rewards, steps_left, entries)
        totals = np.add.reduceat(returns, cols.offsets_of(lengths)[:-1])
        return np.repeat(totals / lengths, lengths)


@dataclasses.dataclass(frozen=True)
class ShareBeyondHorizon(ReturnsToGo):
    """Adds `beyond_horizon`: the share of the episode that lies past 1 / (1 - gamma) steps."""

    @property
    def writes(self) -> str:
        return "beyond_horizon"

    def _per_step(self, rewards: Array, steps_left: Array, entries: Array) -> Array:
        horizons = entries["length"] * (1 - self.gamma)
        return np.repeat(1 - 1 / np.maximum(horizons, 1), entries["length"])


def discounted_sums(values: Array, steps_left: Array, gamma: float) -> Array:
    """For each step, the discounted sum of `steps_left` values, starting with its own.

    Each round doubles the number of steps summed, so there is no loop over steps.
    """
    sums = values.astype(np.float64)
    span = 1
    while span < steps_left.max(initial=0):
        sums[:-span] += np.where(steps_left[:-span] > span, gamma**span * sums[span:], 0)
        span *= 2
    return sums
