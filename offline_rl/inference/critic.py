"""`Critic`: a run's value or Q networks, as `Policy.values` and `predict` use them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from offline_rl.models.base import ActionCritic, Network
from offline_rl.models.value_units import ValueUnits


@dataclasses.dataclass(frozen=True)
class Critic:
    """The mean of some value networks, or of some Q networks, in the units of the rewards."""

    networks: Mapping[str, Network]
    units: ValueUnits

    def values(self, outputs: Mapping[str, Any], chosen: Any, mask: Tensor | None) -> Tensor:
        """`[N, choices]` for Q networks over one discrete action, and otherwise `[N]`.

        `outputs` has each network's `from_features`, and `chosen` is the policy's action. A choice
        that `mask` forbids has the value NaN.
        """
        each = [_values(self.networks[name], outputs[name], chosen) for name in self.networks]
        values = self.units.of(torch.stack(each).mean(0))
        if values.ndim == 1 or mask is None:
            return values
        return values.masked_fill(mask == 0, torch.nan)


def _values(network: Network, output: Any, chosen: Any) -> Tensor:
    if not isinstance(network, ActionCritic):
        values: Tensor = output
        return values
    (component, *others) = network.actions.components
    if others or network.chunk or not component.space.discrete or component.space.size > 1:
        values = output(chosen)
        return values
    (own,) = network.actions.parts(chosen)
    choices = range(int(component.low), int(component.high) + 1)
    actions = [network.actions.whole([torch.full_like(own, choice)]) for choice in choices]
    return torch.stack([output(action) for action in actions], 1)
