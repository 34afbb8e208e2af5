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
        """`[observations, F]`, from the policy that sees the most."""
        seen = [scores.observations["features"] for scores in self._by_policy]
        return standardised(torch.from_numpy(max(seen, key=lambda features: features.shape[1])))

    @property
    def obs_times(self) -> Array:
        """The position of each observation in its episode."""
        counts = self.lengths + self._episodes["has_final_obs"]
        return cols.ranges(np.zeros_like(counts), counts)

    @functools.cached_property
    def discounts(self) -> Array:
        """`[steps]`: zero after a termination, and NaN where a next observation is lacking."""
        discounts = self.horizon.discounts[self.obs_times[self.rows.numpy()]]
        last_steps = np.cumsum(self.lengths) - 1
        at_end = np.where(self._episodes["terminated"], 0, discounts[last_steps])
        discounts[last_steps] = np.where(
            self._episodes["has_final_obs"] | (at_end == 0), at_end, np.nan
        )
        return np.asarray(discounts)
