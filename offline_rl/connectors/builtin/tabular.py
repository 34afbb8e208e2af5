"""Connectors for a table's labels and missing values. They are added first in the chain."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from offline_rl.connectors.base import Connector, Fitted, Stats
from offline_rl.core import column_names
from offline_rl.core.specs import Spec


@dataclasses.dataclass(frozen=True)
class OneHotLabels(Connector):
    """One feature for each of `count` labels. The code of an unknown label gives all zeros."""

    count: int

    def __call__(self, codes: Tensor) -> Tensor:
        return (codes[:, None] == torch.arange(self.count, device=codes.device)).float()


@dataclasses.dataclass(frozen=True)
class FillMissing(Fitted):
    """Replaces NaN by the feature's `mean`, or by `zero`.

    For each feature that is ever missing in the data, it adds a flag that says when.
    """

    value: str = "mean"

    def summarise(self, obs: Tensor) -> Stats:
        obs = _with_feature_axis(obs)
        is_missing = obs.isnan()
        return {
            "total": obs.double().nansum(0),
            "present": (~is_missing).sum(0),
            "missing": is_missing.sum(0),
        }

    def finish(self, summary: Stats) -> Stats:
        mean = (summary["total"] / summary["present"].clamp(min=1)).float()
        is_ever_missing = summary["missing"].reshape(len(mean), -1).any(1)
        return {
            "fill": mean if self.value == "mean" else torch.zeros_like(mean),
            "flagged": is_ever_missing.nonzero()[:, 0],
        }

    def __call__(self, obs: Tensor, *, fill: Tensor, flagged: Tensor) -> Tensor:
        obs = _with_feature_axis(obs).float()
        is_missing = obs.isnan()
        filled = torch.where(is_missing, fill, obs)
        if not len(flagged):
            return filled
        return torch.cat([filled, is_missing.float()[:, flagged]], 1)


def _with_feature_axis(obs: Tensor) -> Tensor:
    return obs[:, None] if obs.ndim == 1 else obs


def with_fills(
    chain: Sequence[Connector], specs: Mapping[str, Spec], fill: str | None
) -> list[Connector]:
    """Puts `FillMissing` first for each observation that can hold a NaN."""
    if fill is None or _has(chain, FillMissing):
        return list(chain)
    floats = [name for name in column_names.under("obs", specs) if specs[name].is_float]
    return [*(FillMissing(fill, column=name) for name in floats), *chain]


def with_one_hot_labels(chain: Sequence[Connector], counts: Mapping[str, int]) -> list[Connector]:
    """Puts `OneHotLabels` first for each of these observations."""
    if _has(chain, OneHotLabels):
        return list(chain)
    return [*(OneHotLabels(count, column=name) for name, count in counts.items()), *chain]


def _has(chain: Sequence[Connector], connector_class: type) -> bool:
    """Whether the chain has such a connector already, as a resumed run's does."""
    return any(isinstance(connector, connector_class) for connector in chain)
