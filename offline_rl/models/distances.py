"""Critics for reaching a goal, whose value falls with a learned distance.

An MLP on the pair learns each goal apart, and takes its own errors for short cuts through walls.
A distance obeys the triangle inequality, so what is learned for one goal holds for the others
(Wang et al. 2023, "Optimal Goal-Reaching Reinforcement Learning via Quasimetric Learning").

Observations and goals are embedded apart, so further goals cost little. If a batch has
`shared_goals`, `[G, width]`, a critic gives `[1 + G, B]`: each row's own goal, and then those.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spaces, Spec
from offline_rl.models.actions import Actions
from offline_rl.models.base import ActionCritic, Batch, Network, in_fp32
from offline_rl.models.config import Model
from offline_rl.models.mlp import mlp
from offline_rl.models.trunk import Trunk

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


class DistanceCritic(Network):
    """The embedding, which the observation and the goal share, and the distance in it."""

    def __init__(self, model: Model, inputs: Mapping[str, Spec], actions: Spaces) -> None:
        super().__init__()
        if not suits_distances(model, inputs):
            raise UserError(
                "A distance needs goals that are whole observations of vectors, and a model "
                "with no memory or encoder of your own. Use make.value() or make.q()."
            )
        self.trunk = Trunk(model, inputs, actions, layers=False)
        self._width = self.trunk.width // 3
        self.embed = mlp(self._width, self.trunk.hidden, _EMBEDDING)
        self.peak = nn.Parameter(torch.tensor(_FIRST_PEAK))

    def goals(self, batch: Batch) -> Tensor:
        """The batch's goals, in the form that `shared_goals` takes."""
        return self._pair(self.trunk(batch))[1]

    def _pair(self, features: Tensor) -> tuple[Tensor, Tensor]:
        obs, goal, _their_difference = features.split(self._width, -1)
        return obs, goal

    def _points(self, features: Tensor, shared_goals: Tensor | None) -> tuple[Tensor, Tensor]:
        """Where the observations and the goals are in the embedding."""
        obs, goal = self._pair(features)
        rows = [obs, goal] if shared_goals is None else [obs, goal, shared_goals]
        start, end, *shared = in_fp32(self.embed, torch.cat(rows)).split([r.shape[0] for r in rows])
        if shared:
            end = torch.cat([end[None], shared[0][:, None].expand(-1, *end.shape)])
        return start, end

    def _value(self, start: Tensor, end: Tensor) -> Tensor:
        # Only the coordinates that must rise count, so the way back may be longer than the way out.
        return self.peak - _DISTANCE_SCALE * (end - start).relu().sum(-1)


class DistanceValue(DistanceCritic):
    """V(s, g), called as a `ValueNetwork` is."""

    def __init__(self, model: Model, inputs: Mapping[str, Spec], actions: Spaces) -> None:
        super().__init__(model, inputs, actions)
        self.recipe = {"kind": "distance_value"}

    def forward(self, batch: Batch, at: str = "") -> Tensor:
        return self._value(*self._points(self.trunk(batch, at), batch.get("shared_goals")))

    def from_features(self, features: Tensor, mask: Tensor | None = None) -> Tensor:
        return self._value(*self._points(features, None))


class DistanceQ(DistanceCritic, ActionCritic):
    """Q(s, a, g), called as a `QNetwork` is. An action moves the observation's point."""

    def __init__(
        self, model: Model, inputs: Mapping[str, Spec], actions: Spaces, chunk: int | None
    ) -> None:
        super().__init__(model, inputs, actions)
        self.recipe = {"kind": "distance_q"}
        self.actions = Actions(actions)
        self.chunk = chunk
        self.move = mlp(self._width + self._action_width, self.trunk.hidden, _EMBEDDING)

    def forward(self, batch: Batch, action: Any, at: str = "") -> Tensor:
        return self._of_actions(self.trunk(batch, at), batch.get("shared_goals"))(action)

    def from_features(
        self, features: Tensor, mask: Tensor | None = None
    ) -> Callable[[Any], Tensor]:
        return self._of_actions(features, None)

    def _of_actions(self, features: Tensor, shared_goals: Tensor | None) -> Callable[[Any], Tensor]:
        obs, _ = self._pair(features)
        start, end = self._points(features, shared_goals)

        def q(action: Any) -> Tensor:
            inputs = self._with_action(obs, self.actions.encode(action))
            return self._value(start + in_fp32(self.move, inputs), end)

        return q
