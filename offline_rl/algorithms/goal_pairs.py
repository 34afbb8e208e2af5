"""`GoalPairs`: trains a distance on many goals for each transition, for little more than one."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import UpdateContext
from offline_rl.models.base import Batch
from offline_rl.models.distances import DistanceCritic

_SHARED_GOALS = 32
# Only a row's own goal is ever reached, so it weighs more than a shared one.
_OWN_SHARE = 0.4


class GoalPairs(NamedTuple):
    """Pairs each row with its own goal, and then with those of the batch's first rows.

    `reward` and `weight` are `[goals, B]`. For other critics than distances, that is `[1, B]`.
    """

    # What to give the critics.
    batch: Batch
    reward: Tensor
    weight: Tensor

    @staticmethod
    def of(batch: Batch, reward: Tensor, critic: nn.Module, step: UpdateContext) -> "GoalPairs":
        ones = torch.ones_like(batch["discount"])[None]
        if not isinstance(critic, DistanceCritic):
            return GoalPairs(batch, reward[None], ones)
        goals = step.first_rows(critic.goals(batch), _SHARED_GOALS)
        # A row that reaches its own goal has a discount of 0, which is wrong for the other goals.
        is_usable = (batch["reward"] == 0).expand(len(goals), *reward.shape)
        return GoalPairs(
            {**batch, "shared_goals": goals},
            torch.cat([reward[None], reward.new_zeros(is_usable.shape)]),
            torch.cat([_OWN_SHARE * ones, (1 - _OWN_SHARE) / len(goals) * is_usable]),
        )

    def own(self, values: Tensor) -> Tensor:
        """From a critic's output, each row's value for its own goal."""
        return values.reshape(self.weight.shape)[0]
