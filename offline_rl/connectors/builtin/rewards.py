"""Connectors on rewards: clipping, and the scaling of the IQL paper."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from offline_rl.connectors.base import Connector, Fitted, Stats, Target, merge_ranges
from offline_rl.core.errors import UserError, require_positive
from offline_rl.core.specs import Spec

_RETURN = "episode_return"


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
class ScaleRewards(Connector):
    """Multiplies rewards so that the best and the worst episode's returns are `spread` apart."""

    spread: float = 1000.0
    column: str = dataclasses.field(default="reward", kw_only=True)

    def __post_init__(self) -> None:
        require_positive(spread=self.spread)

    def _expand(self, specs: Mapping[str, Spec]) -> list[Connector]:
        return [
            _EpisodeReturn(column=self.column),
            _ByRangeOfReturns(self.spread, column=self.column),
        ]


@dataclasses.dataclass(frozen=True)
class _EpisodeReturn(Target):
    """Gives each step the undiscounted return of its whole episode."""

    @property
    def writes(self) -> str:
        return _RETURN

    def __call__(self, reward: Tensor, *, terminated: bool) -> Tensor:
        return reward.double().sum().float().expand(len(reward))


@dataclasses.dataclass(frozen=True)
class _ByRangeOfReturns(Fitted):
    """Multiplies rewards by `spread` over the range of the episode returns."""

    spread: float

    @property
    def reads(self) -> dict[str, int]:
        return {self.column: 0, _RETURN: 0}

    def summarise(self, reward: Tensor, episode_return: Tensor) -> Stats:
        return {"low": episode_return.min(), "high": episode_return.max()}

    def merge(self, left: Stats, right: Stats) -> Stats:
        return merge_ranges(left, right)

    def finish(self, summary: Stats) -> Stats:
        # Equal returns give no scale, and the rewards then stay as they are.
        found = summary["high"] - summary["low"]
        return {"scale": torch.where(found > 0, self.spread / found, 1)}

    def __call__(self, reward: Tensor, episode_return: Tensor, *, scale: Tensor) -> Tensor:
        return reward * scale


def fitted_scale(stages: Iterable[Any]) -> float:
    """The total factor by which the `ScaleRewards` stages multiply rewards, or 1 with none."""
    scaling = [stage for stage in stages if isinstance(stage.connector, _ByRangeOfReturns)]
    return math.prod(float(stage.stats["scale"]) for stage in scaling)
