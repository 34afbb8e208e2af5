"""Scored episodes, laid end to end for the estimators and for the models that they fit."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from offline_rl.core import columns as cols
from offline_rl.core.specs import Array
from offline_rl.evaluation.ensemble import Halves, standardised
from offline_rl.evaluation.estimators import Logged
from offline_rl.evaluation.horizon import Horizon
from offline_rl.evaluation.scoring import Scores

_COMPARED_ROWS = 2048


class Choices(NamedTuple):
    """Actions as one policy's networks encode them."""

    # `[steps, width]`. An action that the policy does not have is all zeros.
    logged: Tensor
    # `[steps, draws, width]`: the policy's own.
    drawn: Tensor

    @staticmethod
    def of(scores: Scores) -> "Choices":
        logged, drawn = scores.steps["action"], scores.steps["drawn"]
        return Choices(torch.from_numpy(logged), torch.from_numpy(drawn))


class Transitions:
    """What is the same for all the policies that have scored these episodes."""

    def __init__(self, by_policy: Sequence[Scores], gamma: float) -> None:
        self._by_policy = by_policy
        self._episodes = by_policy[0].episodes
        self.gamma = gamma
        self.lengths: Array = self._episodes["length"]
        self.rewards: Array = by_policy[0].steps["reward"]
        self.steps = len(self.rewards)
        self.horizon = Horizon(self.lengths, self._episodes["terminated"], gamma)
        self.halves = Halves(self.lengths)

    def logged(self, log_ratios: Array | None = None) -> Logged:
        return Logged(self.lengths, self.rewards, self.gamma, log_ratios)

    @functools.cached_property
    def features(self) -> Tensor:
        """`[steps, F]`: all that any of the policies sees."""
        seen = [torch.from_numpy(scores.steps["features"]) for scores in self._by_policy]
        return _without_copies(standardised(torch.cat(seen, 1)))

    @property
    def t(self) -> Array:
        """The position of each step in its episode."""
        return cols.ranges(np.zeros_like(self.lengths), self.lengths)

    @property
    def discounts(self) -> Array:
        """`[steps]`: zero at each episode's last, so that values stop where the log does."""
        discounts = np.full(self.steps, self.gamma, np.float64)
        discounts[np.cumsum(self.lengths) - 1] = 0
        return discounts


def _without_copies(features: Tensor) -> Tensor:
    """Drops each standardised column that repeats another, judging by a sample of the rows."""
    stride = math.ceil(len(features) / _COMPARED_ROWS)
    columns = features[::stride].T.double()
    # In the order of a random projection, copies are neighbours.
    direction = torch.from_numpy(np.random.default_rng(0).normal(size=columns.shape[1]))
    order = (columns @ direction).argsort(stable=True)
    is_copy = torch.zeros(len(columns), dtype=torch.bool)
    is_copy[order[1:]] = columns[order].diff(dim=0).norm(dim=1) < 1e-2
    # A rare label may be absent from the sample, and is then no copy of another.
    is_copy &= columns.amax(1) > columns.amin(1)
    return features[:, ~is_copy]
