"""Action rules: how a policy turns the outputs of its networks into one action."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from offline_rl.core.errors import require_positive

# Above 1, since critics trained on the same data disagree by less than their real error.
USUAL_CAUTION = 2.0


@dataclasses.dataclass(frozen=True)
class ActionRule:
    """The usual rule: the mode of the network `policy`, or a sample from it.

    A rule is saved by its class and field names. The networks that it names are saved with the
    policy, and exported with it.
    """

    @property
    def networks(self) -> tuple[str, ...]:
        return ("policy",)

    def noise_shape(self, head: Any) -> tuple[int, ...] | None:
        """If it always samples: the shape of the standard normal noise for one action."""
        shape: tuple[int, ...] | None = head.noise_shape
        return shape

    def choose(self, outputs: Mapping[str, Any], head: Any, noise: Tensor | None) -> Any:
        """The action for N observations. `outputs` has each network's `from_features`."""
        distribution = outputs["policy"]
        return distribution.mode() if noise is None else distribution.sample(noise)


@dataclasses.dataclass(frozen=True)
class BestOf(ActionRule):
    """Draws `samples` actions or chunks, and takes the one whose mean Q value is highest.

    The highest of many values is often only the largest error. So temperature * log(n) is
    subtracted from the n-th sample's value, which is close to sampling from softmax(Q /
    temperature). The temperature is `caution` times the critics' disagreement, so where they
    disagree the rule tends to take the first sample, as plain cloning would.
    """

    samples: int
    # The names of Q networks.
    critics: tuple[str, ...]
    caution: float = USUAL_CAUTION

    def __post_init__(self) -> None:
        require_positive(samples=self.samples, critics=len(self.critics))

    @property
    def networks(self) -> tuple[str, ...]:
        return ("policy", *self.critics)

    def noise_shape(self, head: Any) -> tuple[int, ...]:
        return (self.samples, *(head.noise_shape or head.uniform_shape))

    def choose(self, outputs: Mapping[str, Any], head: Any, noise: Tensor | None) -> Any:
        assert noise is not None
        # With the samples first, `[samples, N, ...]`, they broadcast over the observations.
        noise = noise.movedim(1, 0)
        if head.noise_shape is None:
            uniform = (1 + torch.erf(noise / math.sqrt(2))) / 2
            noise = uniform.clamp(1e-6, 1 - 1e-6)
        proposals = outputs["policy"].sample(noise)
        q_values = torch.stack([outputs[name](proposals) for name in self.critics])
        order = torch.arange(1, self.samples + 1, device=noise.device).unsqueeze(-1)
        temperature = self.caution * _disagreement(q_values)
        best = (q_values.mean(0) - temperature * order.log()).argmax(0)
        return head.actions.whole([_take(part, best) for part in head.actions.parts(proposals)])


def _disagreement(q_values: Tensor) -> Tensor:
    """`[critics, samples, N]` to `[N]`: the RMS over samples of the critics' gap in advantage."""
    advantages = q_values - q_values.mean(1, keepdim=True)
    return (advantages.amax(0) - advantages.amin(0)).square().mean(0).sqrt()


def _take(proposals: Tensor, best: Tensor) -> Tensor:
    """From `[samples, N, ...]` to `[N, ...]`: for each observation, its `best` sample."""
    other_axes = [1] * (proposals.ndim - 2)
    index = best.reshape(1, -1, *other_axes).expand(1, -1, *proposals.shape[2:])
    return proposals.gather(0, index)[0]
