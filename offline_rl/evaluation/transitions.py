"""Scored episodes, laid end to end for the estimators and for the models that they fit."""

import functools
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
from offline_rl.evaluation.scoring import Scores, observation_rows

_COMPARED_ROWS = 2048


class Choices(NamedTuple):
    """Actions as one policy's networks encode them."""

    # `[steps, width]`. An action that the policy does not have is all zeros.
    logged: Tensor
    # `[observations, draws, width]`: the policy's own.
    drawn: Tensor

    @staticmethod
    def of(scores: Scores) -> "Choices":
        logged, drawn = scores.steps["action"], scores.observations["drawn"]
        return Choices(torch.from_numpy(logged), torch.from_numpy(drawn))


class Transitions:
    """What is the same for all the policies that have scored these episodes."""

    def __init__(self, by_policy: Sequence[Scores], gamma: float) -> None:
        self._by_policy = by_policy
        self._episodes = by_policy[0].episodes
        self.gamma = gamma
        self.lengths: Array = self._episodes["length"]
        self.rewards: Array = by_policy[0].steps["reward"]
        # `[steps]`: the index of each step's observation.
        self.rows = torch.from_numpy(
            observation_rows(self.lengths, self._episodes["has_final_obs"])
        )
        self.horizon = Horizon(self.lengths, self._episodes["terminated"], gamma)
        self.halves = Halves(self.lengths)

    def logged(self, log_ratios: Array | None = None) -> Logged:
        return Logged(self.lengths, self.rewards, self.gamma, log_ratios)

    @functools.cached_property
    def features(self) -> Tensor:
        """`[observations, F]`: all that any of the policies sees."""
        seen = [torch.from_numpy(scores.observations["features"]) for scores in self._by_policy]
        return _without_copies(standardised(torch.cat(seen, 1)))

    @property
    def obs_times(self) -> Array:
        """The position of each observation in its episode."""
        counts = self.lengths + self._episodes["has_final_obs"]
        return cols.ranges(np.zeros_like(counts), counts)

    @property
    def discounts(self) -> Array:
        """`[steps]`: zero at each episode's last, so that values stop where the log does."""
        discounts = np.full(len(self.rows), self.gamma, np.float64)
        discounts[np.cumsum(self.lengths) - 1] = 0
        return discounts


def _without_copies(features: Tensor) -> Tensor:
    """Of standardised columns that are alike, the first."""
    sample = features[:: -(-len(features) // _COMPARED_ROWS)]
    distances = torch.cdist(sample.T.double(), sample.T.double())
    # A rare label may be absent from the sample, and is then no copy of another.
    is_copy = (distances < 1e-2).tril(-1).any(1) & (sample.amax(0) > sample.amin(0))
    return features[:, ~is_copy]
