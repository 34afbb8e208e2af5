"""`BoundedValues`: a critic's values as probabilities, between the worst and the best possible.

Far from a sparse reward, values are tiny, and a squared error cannot tell them apart. Their logits
are still spread out, since they fall by about log(gamma) a step.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from offline_rl.algorithms.base import UpdateContext
from offline_rl.algorithms.scales import RewardUnits
from offline_rl.models.base import Batch
from offline_rl.models.value_units import ValueUnits

# Shares nearer than this to 0 or 1 get no further weight.
_EDGE = 1e-3


class Link(NamedTuple):
    """Turns a critic's output into a share of the way from the worst value to the best.

    An output of 0 is the log's mean value. Where rewards are dense, values use a sliver of their
    range, so `slope` is small, and `divergence` is nearly half the squared error of the output.
    """

    slope: Tensor
    offset: Tensor

    def share(self, output: Tensor) -> Tensor:
        return self._logit(output).sigmoid()

    def divergence(self, output: Tensor, target: Tensor) -> Tensor:
        """The cross-entropy to a `target` share, less the target's own entropy."""
        logit, target = self._logit(output), target.clamp(0, 1)
        entropy = torch.special.entr(target) + torch.special.entr(1 - target)
        curvature = self.slope**2 * _variance(self.offset.sigmoid())
        divergence: Tensor = (softplus(logit) - target * logit - entropy) / curvature
        return divergence.float()

    def weight(self, value: Tensor, evenly: bool) -> Tensor:
        """More for the states near a bound, where the cross-entropy's gradient fades.

        It makes up for half of that fading, on a log scale, or with `evenly` for all of it.
        """
        variance = _variance(self.share(value)) + _EDGE
        return (variance.reciprocal() if evenly else variance.rsqrt()).float()

    def _logit(self, output: Tensor) -> Tensor:
        return self.offset + self.slope * output.double()


class BoundedValues(nn.Module):
    """A value is a weighted mean of the transitions' reward / (1 - discount), which bound it."""

    lowest: Tensor
    highest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.units = RewardUnits(None)
        self.register_buffer("lowest", torch.tensor(torch.inf, dtype=torch.float64))
        self.register_buffer("highest", torch.tensor(-torch.inf, dtype=torch.float64))

    def forward(self, batch: Batch, step: UpdateContext) -> tuple[Link, Tensor]:
        """The link, and the batch's rewards in shares."""
        self.units(batch, step)
        reward, ending = batch["reward"].double(), 1 - batch["discount"].double()
        if self.training:
            for_ever = reward / ending
            self.lowest.copy_(self.lowest.minimum(-step.max(-for_ever)))
            self.highest.copy_(self.highest.maximum(step.max(for_ever)))
        return self._link(), (reward - ending * self.lowest) / self._width()

    def to_values(self, state: Mapping[str, Tensor], name: str) -> ValueUnits:
        """From a critic's output to a value, where `state` has this module under `name`."""
        self.load_state_dict({key: state[f"{name}.{key}"] for key in self.state_dict()})
        return ValueUnits(*map(float, (self._width(), self.lowest, *self._link())))

    def _width(self) -> Tensor:
        # Until a reward is seen that differs from the others, the bounds are equal.
        return (self.highest - self.lowest).maximum(self.units.size())

    def _link(self) -> Link:
        mean = ((self.units.level() - self.lowest) / self._width()).clamp(_EDGE, 1 - _EDGE)
        slope = self.units.size() / self._width() / _variance(mean)
        return Link(slope.clamp(max=1), mean.logit())


def _variance(share: Tensor) -> Tensor:
    return share * (1 - share)
