"""A flow that ends at one of a few modes, which a network predicts from the observation.

A freely learned flow needs very long training before its samples stop falling between the logged
ways of acting, and a critic cannot tell those blends from the real ones. A mode is the mean of one
way of acting, which is plain regression. The velocity towards the modes is known in closed form.
"""

import dataclasses
import math
from typing import Any

from torch import Tensor, nn

from offline_rl.algorithms.base import UpdateContext
from offline_rl.algorithms.flow import ACTION_SCALE, VelocityField, VelocityHead
from offline_rl.core.specs import Spaces
from offline_rl.models.heads import HeadSettings

# A mode splits in two where one direction has this share of the usual squared error. Lesser
# differences between the logged chunks count as noise, and are averaged away.
_SPLITTING_SHARE = 1 / 8
# Otherwise a log with no noise would have a mode for each small region of states, and a wrong
# choice of mode there gives an action that was never trained. It is 0.35 on a scale of -1 to 1.
_LEAST_VARIANCE = (0.35 * ACTION_SCALE) ** 2
# Between the logits of the likeliest mode and any other.
_WIDEST_GAP = 30


@dataclasses.dataclass(frozen=True)
class ModeSettings(HeadSettings):
    modes: int
    euler_steps: int

    def build(self, features: int, spaces: Spaces, chunk: int | None) -> nn.Module:
        return ModeHead(self, features, spaces, chunk)


class ModeHead(VelocityHead):
    """Maps features to a `ModeField`."""

    def __init__(
        self, settings: ModeSettings, features: int, spaces: Spaces, chunk: int | None
    ) -> None:
        super().__init__(spaces, chunk, settings.euler_steps)
        # Each mode has a logit and a chunk.
        self._shape = (settings.modes, 1 + math.prod(self.noise_shape))
        self.linear = nn.Linear(features, math.prod(self._shape))

    def forward(
        self, features: Tensor, mask: None, chunk_mask: Tensor | None = None
    ) -> "ModeField":
        outputs = self.linear(features).float().unflatten(-1, self._shape)
        return ModeField(self, outputs[..., 0].log_softmax(-1), ACTION_SCALE * outputs[..., 1:])


@dataclasses.dataclass
class ModeField(VelocityField):
    """`log_probs` is `[..., modes]`, and `modes` is `[..., modes, chunk * size]`."""

    log_probs: Tensor
    modes: Tensor

    def guess(self, point: Tensor, time: Tensor) -> Tensor:
        # On its way to a mode, a point is normal around time * mode, with a spread of 1 - time.
        gaps = (point.flatten(-2).unsqueeze(-2) - time * self.modes) / (1 - time)
        weights = (self.log_probs - gaps.square().sum(-1) / 2).softmax(-1)
        return (weights.unsqueeze(-1) * self.modes).sum(-2).reshape(point.shape)

    def fit(self, action: Any, step: UpdateContext) -> tuple[Tensor, Tensor]:
        """The loss of a Gaussian mixture around the modes, and the nearest one's squared error."""
        errors = (self.modes - self.encode(action).flatten(-2).unsqueeze(-2)).square().sum(-1)
        nearest = errors.detach().amin(-1)
        variance = (_SPLITTING_SHARE * step.mean(nearest)).clamp(min=_LEAST_VARIANCE)
        loss = -_floored(self.log_probs - errors / (2 * variance)).logsumexp(-1)
        return loss, nearest / self.modes.shape[-1]


def _floored(logits: Tensor) -> Tensor:
    """Far below the highest, a logit's gradient would be subnormal, which slows Intel CPUs."""
    return logits.clamp(min=logits.detach().amax(-1, keepdim=True) - _WIDEST_GAP)
