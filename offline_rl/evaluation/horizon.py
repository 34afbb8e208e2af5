"""`Horizon`: when the log truncates its episodes, so that estimates cover the same time span."""

import math

import numpy as np

from offline_rl.core.specs import Array
from offline_rl.evaluation.log import Log

_MOST_STAGES = 32
# With no time limit, the horizon is this many mean episode lengths, which few episodes outlast.
_MEAN_LENGTHS = 5
_DISCOUNT_SPANS = 7


class Horizon:
    """Divides an episode's time into stages, each of which has its own value function.

    A short horizon has a stage for each step. In a long one, each step moves on to the next stage
    with probability `pace`, so that the work grows with the stages and not with the steps.
    """

    def __init__(self, log: Log) -> None:
        longest = int(log.lengths.max())
        # The Kaplan-Meier estimate of the chance that an episode which would go on is cut after t.
        cut = np.bincount(log.lengths[~log.ends] - 1, minlength=longest)
        longer = log.episodes - np.cumsum(np.bincount(log.lengths - 1))
        cut_chance = cut / np.maximum(1, cut + longer)

        self.steps = longest
        if cut[-1] < 2 and longest > 1:
            cut_chance[-1] = 0
            self.steps = max(longest, round(_MEAN_LENGTHS * log.lengths.mean()))
        if log.gamma < 1:
            # Rewards further on than this are discounted to nothing.
            self.steps = min(self.steps, math.ceil(_DISCOUNT_SPANS / (1 - log.gamma)))
        self.stages = min(self.steps, _MOST_STAGES)
        self.pace = self.stages / self.steps

        hazards = np.pad(cut_chance, (1, self.steps))[: self.steps]
        stage = self.stage_at(np.arange(self.steps))
        # `[stages]`: the probability that an episode has not been truncated before each stage.
        self.followed: Array = np.bincount(stage, np.cumprod(1 - hazards)) / np.bincount(stage)

    def stage_at(self, t: Array) -> Array:
        return np.minimum(t * self.stages // self.steps, self.stages - 1)
