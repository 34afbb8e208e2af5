"""The last part of a policy network, which turns features into a distribution."""

import dataclasses
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spaces
from offline_rl.models.actions import Actions
from offline_rl.models.distributions import Categorical, ChunkDistribution, Distribution, Gaussian


@dataclasses.dataclass(frozen=True)
class HeadSettings:
    """Describes a policy head to use in place of `ActionHead`. Saved by class and field names."""

    def build(self, features: int, spaces: Spaces, chunk: int | None) -> nn.Module:
        """A module with the attributes and the `forward` of an `ActionHead`."""
        raise NotImplementedError


class ActionHead(nn.Module):
    """Maps features to a `Distribution`, with one linear layer for all logits and means."""

    # For a head that always samples, such as a flow: the shape of one action's normal noise.
    noise_shape: tuple[int, ...] | None = None
    has_density = True

    def __init__(
        self, features: int, spaces: Spaces, squashed: bool, chunk: int | None = None
    ) -> None:
        super().__init__()
        self.actions = Actions(spaces)
        self.squashed = squashed
        self.chunk = chunk
        outputs = (chunk or 1) * self.actions.width
        self.linear = nn.Linear(features, outputs)
        # The shape of the uniform noise that one action is sampled from.
        self.uniform_shape = (chunk, self.actions.size) if chunk else (self.actions.size,)
        # Only a squashed policy's log std depends on the state. In cloning, that would let the
        # policy widen its distribution on hard states instead of fitting them.
        self.spread = nn.Linear(features, outputs) if squashed else None
        has_continuous = not all(space.discrete for space in spaces.values())
        self.log_std: nn.Parameter | None = None
        if has_continuous and not squashed:
            self.log_std = nn.Parameter(torch.full((outputs,), -1.0))

    def forward(
        self, features: Tensor, mask: Tensor | None, chunk_mask: Tensor | None = None
    ) -> Distribution | ChunkDistribution:
        """`mask` is nonzero for the allowed choices of the discrete components, end to end."""
        log_std = self.spread(features).float() if self.spread else self.log_std
        outputs = self.linear(features).float()
        if not self.chunk:
            return self._distribution(outputs, log_std, mask)
        outputs = outputs.unflatten(-1, (self.chunk, -1))
        log_std = None if log_std is None else log_std.unflatten(-1, (self.chunk, -1))
        return ChunkDistribution(self._distribution(outputs, log_std, mask), chunk_mask)

    def _distribution(
        self, outputs: Tensor, log_std: Tensor | None, mask: Tensor | None
    ) -> Distribution:
        parts: list[Categorical | Gaussian] = []
        output_start = 0
        mask_start = 0
        for component in self.actions.components:
            output_slice = slice(output_start, output_start + component.width)
            mask_slice = slice(mask_start, mask_start + component.mask_width)
            part_outputs = outputs[..., output_slice]
            if component.space.discrete:
                part_mask = None if mask is None else mask[..., mask_slice]
                parts.append(Categorical(component, part_outputs, part_mask))
            else:
                assert log_std is not None
                part_log_std = log_std[..., output_slice]
                parts.append(Gaussian(component, part_outputs, part_log_std, self.squashed))
            output_start = output_slice.stop
            mask_start = mask_slice.stop
        return Distribution(self.actions, parts)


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
