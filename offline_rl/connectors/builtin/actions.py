"""Built-in connectors for actions and rewards."""

import dataclasses

import torch
from torch import Tensor

from offline_rl.connectors.base import Connector, Fitted, Stats
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec


@dataclasses.dataclass(frozen=True)
class ClipReward(Connector):
    """Clips rewards to `[low, high]`."""

    low: float = -1.0
    high: float = 1.0
    column: str = dataclasses.field(default="reward", kw_only=True)

    def __post_init__(self) -> None:
        if self.low > self.high:
            raise UserError(f"ClipReward needs low <= high, but has {self.low} and {self.high}.")

    def __call__(self, reward: Tensor) -> Tensor:
        return reward.clamp(self.low, self.high)


@dataclasses.dataclass(frozen=True)
class ScaleActions(Fitted):
    """Maps the range of the data's actions to [-1, 1] for training, and back for acting."""

    column: str = dataclasses.field(default="action", kw_only=True)

    def summarise(self, action: Tensor) -> Stats:
        if not action.is_floating_point():
            raise ValueError("it needs continuous actions")
        return {"low": action.amin(0), "high": action.amax(0)}

    def merge(self, left: Stats, right: Stats) -> Stats:
        return {
            "low": left["low"].minimum(right["low"]),
            "high": left["high"].maximum(right["high"]),
        }

    def finish(self, summary: Stats) -> Stats:
        radius = (summary["high"] - summary["low"]) / 2
        return {"centre": summary["low"] + radius, "radius": torch.where(radius > 0, radius, 1)}

    def __call__(self, action: Tensor, *, centre: Tensor, radius: Tensor) -> Tensor:
        return (action - centre) / radius

    def inverse(self, action: Tensor, *, centre: Tensor, radius: Tensor) -> Tensor:
        return action * radius + centre

    def _suits(self, name: str, spec: Spec) -> bool:
        return spec.is_float


@dataclasses.dataclass(frozen=True)
class ActionMask(Connector):
    """Names the column or observation key that is nonzero for the actions that are allowed."""

    column: str = "obs/action_mask"

    @property
    def writes(self) -> str:
        return "action_mask"

    def __call__(self, mask: Tensor) -> Tensor:
        return mask != 0
