"""Flow matching (Lipman et al. 2023), as a policy over actions or chunks of them."""

import dataclasses
import itertools
import math
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm, Networks, UpdateContext
from offline_rl.core.errors import UserError, require_positive
from offline_rl.core.specs import Spaces
from offline_rl.models.actions import Actions
from offline_rl.models.base import Batch
from offline_rl.models.distributions import chunk_mean
from offline_rl.models.heads import HeadSettings
from offline_rl.models.mlp import ResidualMLP
from offline_rl.models.networks import NetworkFactory

_TIME_FREQUENCIES = 8
# Most actions use a small part of their range. Stretched by this, they are as wide as the noise.
ACTION_SCALE = 4
# Near time 1, a small error in the guessed action would be a huge one in the velocity.
_LATEST_TIME = 0.9


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flow(Algorithm):
    """Clones behaviour by learning to move noise to the logged actions along straight lines.

    Where people do one of several things, it does one of them, and not their average.

    Args:
        width: Of the residual MLP that gives the flow.
        blocks: Its depth.
        euler_steps: How many steps turn noise into an action, when acting.
        draws: Noises to train on for each sample. More make better use of a costly encoder.
    """

    width: int = 256
    blocks: int = 3
    euler_steps: int = 10
    draws: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(
            width=self.width, blocks=self.blocks, euler_steps=self.euler_steps, draws=self.draws
        )

    def networks(self, make: NetworkFactory) -> dict[str, nn.Module]:
        make.require_continuous("Flow", instead="BC")
        return {"policy": make.policy(head=self._head())}

    def _head(self) -> HeadSettings:
        return FlowSettings(self.width, self.blocks, self.euler_steps)

    def loss(self, nets: Networks, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        field = nets["policy"](batch)
        action = field.encode(batch["action"])
        # The draws lead, so that they broadcast over the batch: `[draws, B, chunk, size]`.
        noise = torch.special.ndtri(step.uniform(self.draws, *action.shape[-2:])).movedim(-3, 0)
        time = _LATEST_TIME * step.uniform(self.draws, 1, 1).movedim(-3, 0)
        velocity = field.velocity(noise + time * (action - noise), time)
        error = (velocity - (action - noise)).square().mean((0, -1))
        return {"loss": chunk_mean(error, batch.get("chunk_mask"))}


@dataclasses.dataclass(frozen=True)
class FlowSettings(HeadSettings):
    width: int
    blocks: int
    euler_steps: int

    def build(self, features: int, spaces: Spaces, chunk: int | None) -> nn.Module:
        return FlowHead(self, features, spaces, chunk)


class VelocityHead(nn.Module):
    """What a `VelocityField` and the policy need of a head. A subclass maps features to a field."""

    has_density = False

    def __init__(self, spaces: Spaces, chunk: int | None, euler_steps: int) -> None:
        super().__init__()
        self.actions = Actions(spaces)
        self.chunk = chunk
        self.euler_steps = euler_steps
        self.noise_shape = (chunk or 1, self.actions.size)


class FlowHead(VelocityHead):
    """Maps features to a `LearnedField`."""

    def __init__(
        self, settings: FlowSettings, features: int, spaces: Spaces, chunk: int | None
    ) -> None:
        super().__init__(spaces, chunk, settings.euler_steps)
        size = math.prod(self.noise_shape)
        self.from_features = nn.Linear(features, settings.width)
        self.from_point = nn.Linear(size + 2 * _TIME_FREQUENCIES, settings.width)
        self.mlp = ResidualMLP(settings.width, settings.blocks, size)
        frequencies = torch.pi * 1.5 ** torch.arange(_TIME_FREQUENCIES)
        self.register_buffer("frequencies", frequencies, persistent=False)

    def forward(
        self, features: Tensor, mask: None, chunk_mask: Tensor | None = None
    ) -> "VelocityField":
        return LearnedField(self, self.from_features(features))


@dataclasses.dataclass
class VelocityField:
    """The flow for some observations. Its points are `[..., chunk, size]`."""

    head: Any

    def guess(self, point: Tensor, time: Tensor) -> Tensor:
        """The mean of the actions whose straight lines from noise pass `point` at `time`."""
        raise NotImplementedError

    def encode(self, action: Any) -> Tensor:
        point: Tensor = ACTION_SCALE * self.head.actions.encode(action)
        return point if self.head.chunk else point.unsqueeze(-2)

    def velocity(self, point: Tensor, time: Tensor) -> Tensor:
        return (self.guess(point, time) - point) / (1 - time)

    def sample(self, noise: Tensor) -> Any:
        """Follows the flow from standard normal noise, at time 0, to an action, at time 1."""
        point = noise
        times = np.linspace(0, _LATEST_TIME, self.head.euler_steps).tolist()
        for now, then in itertools.pairwise([*times, 1]):
            time = torch.full_like(point[..., :1, :1], now)
            point = point + (then - now) * self.velocity(point, time)
        unit = point / ACTION_SCALE
        return self.head.actions.decode(unit if self.head.chunk else unit.squeeze(-2))

    def log_prob(self, action: Any, clip: bool = True) -> NoReturn:
        raise UserError("A Flow policy gives samples, and has no density to give log_prob from.")


@dataclasses.dataclass
class LearnedField(VelocityField):
    """A network guesses the action, which is easier to learn than the velocity."""

    condition: Tensor

    def guess(self, point: Tensor, time: Tensor) -> Tensor:
        angles = time.squeeze(-1) * self.head.frequencies
        inputs = torch.cat([point.flatten(-2), angles.sin(), angles.cos()], -1)
        guess: Tensor = self.head.mlp(self.condition + self.head.from_point(inputs))
        return guess.float().reshape(point.shape)
