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
        steps_left = -cols.ranges(-self._counted(entries), lengths)
        return torch.from_numpy(self._per_step(rewards, steps_left, entries).astype(np.float32))

    def _counted(self, entries: Array) -> Array:
        return entries["length"]

    def _per_step(self, rewards: Array, steps_left: Array, entries: Array) -> Array:
        return discounted_sums(np.where(steps_left > 0, rewards, 0), steps_left, self.gamma)


@dataclasses.dataclass(frozen=True)
class ReturnsToLastObs(ReturnsToGo):
    """Stops at the last stored observation of an episode that did not terminate."""

    def _counted(self, entries: Array) -> Array:
        return np.asarray(entries["length"] - ~(entries["terminated"] | entries["has_final"]))


@dataclasses.dataclass(frozen=True)
class DiscountToLastObs(ReturnsToLastObs):
    """What the value of that observation counts for. It is zero after a termination."""

    @property
    def writes(self) -> str:
        return "last_discount"

    def _per_step(self, rewards: Array, steps_left: Array, entries: Array) -> Array:
        return np.asarray(
            self.gamma**steps_left * np.repeat(~entries["terminated"], entries["length"])
        )


def discounted_sums(values: Array, steps_left: Array, gamma: float) -> Array:
    """Each round doubles the number of steps summed, so there is no loop over steps."""
    sums, span = values.astype(np.float64), 1
    while span < steps_left.max(initial=0):
        sums[:-span] += np.where(steps_left[:-span] > span, gamma**span * sums[span:], 0)
        span *= 2
    return sums
