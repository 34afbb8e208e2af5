"""`DistanceHead`: a value for reaching a goal, which falls with a learned distance.

An MLP on the pair learns each goal apart, and takes its own errors for short cuts through walls.
A distance obeys the triangle inequality, so what is learned for one goal holds for the others
(Wang et al. 2023, "Optimal Goal-Reaching Reinforcement Learning via Quasimetric Learning").
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec
from offline_rl.models.config import Model
from offline_rl.models.mlp import mlp

_EMBEDDING = 64
# At first, distances are small and the value at the goal is well above the mean value of 0.
_DISTANCE_SCALE, _FIRST_PEAK = 0.5, 3.0


def suits_distances(model: Model, inputs: Mapping[str, Spec]) -> bool:
    """Whether the inputs are an observation and then a goal with the same vectors, and no more."""
    observed = column_names.under("obs", inputs)
    return (
        list(inputs) == [*observed, *(f"goal_{name}" for name in observed)]
        and model.encoder in ("auto", "mlp")
        and not model.memory
        and not any(spec.is_image for spec in inputs.values())
    )


class DistanceHead(nn.Module):
    """Maps an encoder's features, followed by `action_width` numbers of actions, to `[..., 1]`.

    The observation and the goal share one embedding. Actions move the observation's point in it.
    """

    def __init__(
        self, model: Model, inputs: Mapping[str, Spec], hidden: Sequence[int], action_width: int = 0
    ) -> None:
        super().__init__()
        if not suits_distances(model, inputs):
            raise UserError(
                "distance=True needs goals that are whole observations of vectors, and a model "
                "with no memory or encoder of your own. Leave it out."
            )
        self._width = sum(math.prod(spec.shape) for spec in inputs.values()) // 2
        self._action_width = action_width
        self.embed = mlp(self._width, hidden, _EMBEDDING)
        self.move = mlp(self._width + action_width, hidden, _EMBEDDING) if action_width else None
        self.peak = nn.Parameter(torch.tensor(_FIRST_PEAK))

    def forward(self, features: Tensor) -> Tensor:
        obs, goal = features[..., : self._width], features[..., self._width : 2 * self._width]
        start, end = self.embed(torch.stack([obs, goal]))
        if self.move is not None:
            start = start + self.move(torch.cat([obs, features[..., -self._action_width :]], -1))
        # Only the coordinates that must rise count, so the way back may be longer than the way out.
        distance: Tensor = _DISTANCE_SCALE * (end - start).relu().sum(-1, keepdim=True)
        return self.peak - distance
