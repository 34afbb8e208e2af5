"""A policy head that gives one continuous action, and no spread around it."""

import dataclasses
from typing import Any, NoReturn

from torch import Tensor, nn

from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spaces
from offline_rl.models.actions import Actions
from offline_rl.models.heads import HeadSettings


@dataclasses.dataclass(frozen=True)
class DeterministicSettings(HeadSettings):
    def build(self, features: int, spaces: Spaces, chunk: int | None) -> nn.Module:
        if chunk:
            raise UserError("A deterministic policy gives no chunks. Leave out --chunk (chunk=).")
        return DeterministicHead(features, spaces)


class DeterministicHead(nn.Module):
    """Maps features to a `PointMass`, which tanh keeps within the action's bounds."""

    noise_shape = None
    has_density = False

    def __init__(self, features: int, spaces: Spaces) -> None:
        super().__init__()
        self.actions = Actions(spaces)
        self.uniform_shape = (self.actions.size,)
        self.linear = nn.Linear(features, self.actions.size)

    def forward(self, features: Tensor, mask: None, chunk_mask: None = None) -> "PointMass":
        return PointMass(self.actions, self.linear(features).float().tanh())


@dataclasses.dataclass
class PointMass:
    """The distribution that always gives one action. `encoded` is that, scaled to [-1, 1]."""

    actions: Actions
    encoded: Tensor

    def mode(self) -> Any:
        return self.actions.decode(self.encoded)

    def sample(self, noise: Tensor) -> Any:
        return self.mode()

    def agreement(self, action: Any) -> dict[str, Tensor]:
        return {"mse": self.actions.squared_error(self.mode(), action)}

    def log_prob(self, action: Any, clip: bool = True) -> NoReturn:
        raise UserError("A deterministic policy has no density to give log_prob from.")
