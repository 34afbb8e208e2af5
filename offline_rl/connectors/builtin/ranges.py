"""Built-in connectors that scale by the range of the data."""

import dataclasses

import torch
from torch import Tensor

from offline_rl.connectors.base import Fitted, Stats, merge_ranges
from offline_rl.core.specs import Spec


@dataclasses.dataclass(frozen=True)
class ScaleObs(Fitted):
    """Maps the range of each feature in the data to [-1, 1]. A constant feature becomes 0."""

    def summarise(self, values: Tensor) -> Stats:
        return {"low": values.amin(0).float(), "high": values.amax(0).float()}

    def merge(self, left: Stats, right: Stats) -> Stats:
        return merge_ranges(left, right)

    def finish(self, summary: Stats) -> Stats:
        radius = (summary["high"] - summary["low"]) / 2
        return {"centre": summary["low"] + radius, "radius": torch.where(radius > 0, radius, 1)}

    def __call__(self, values: Tensor, *, centre: Tensor, radius: Tensor) -> Tensor:
        return (values.float() - centre) / radius

    def _suits(self, name: str, spec: Spec) -> bool:
        return not spec.is_image and super()._suits(name, spec)


@dataclasses.dataclass(frozen=True)
class ScaleActions(ScaleObs):
    """Maps the range of the data's actions to [-1, 1] for training, and back for acting."""

    column: str = dataclasses.field(default="action", kw_only=True)

    def summarise(self, action: Tensor) -> Stats:
        if not action.is_floating_point():
            raise ValueError("it needs continuous actions")
        return super().summarise(action)

    def inverse(self, action: Tensor, *, centre: Tensor, radius: Tensor) -> Tensor:
        return action * radius + centre

    def _suits(self, name: str, spec: Spec) -> bool:
        return spec.is_float
