"""What an algorithm is, and what the training loop gives its loss."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.core.errors import require_positive
from offline_rl.distributed.group import LearnerGroup
from offline_rl.models.networks import Batch, NetworkFactory

Networks = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm:
    """Settings that every algorithm has. A subclass adds its own, its networks and its loss.

    Args:
        batch_size: Samples in one update, over all learners. For a recurrent model, sequences.
        grad_clip: The largest gradient norm, for each network.
        decay_steps: The learning rate follows a cosine down to 2% over this many updates.
    """

    lr: float = 1e-3
    batch_size: int = 256
    weight_decay: float = 0.0
    grad_clip: float | None = None
    decay_steps: int | None = None

    def __post_init__(self) -> None:
        require_positive(
            lr=self.lr,
            batch_size=self.batch_size,
            grad_clip=self.grad_clip,
            decay_steps=self.decay_steps,
        )

    def needs(self) -> dict[str, Any]:
        """For its batches: `columns`, `n_step` and `gamma` as in `batches`, and `returns`."""
        return {}

    def networks(self, make: NetworkFactory) -> dict[str, nn.Module]:
        """By name. The one called `policy` acts."""
        return {"policy": make.policy()}

    def learning_rate(self, network: str) -> float:
        return self.lr

    def loss(self, nets: Networks, batch: Batch, step: "UpdateContext") -> dict[str, Tensor]:
        """Terms with a value for each step. The mean of `loss` is minimised, and all are logged."""
        raise NotImplementedError


@dataclasses.dataclass
class UpdateContext:
    """Means and noise that come out the same on any number of learners."""

    group: LearnerGroup
    # `[B]`, or `[B, T]` with a mask.
    shape: tuple[int, ...]
    mask: Tensor | None = None
    # This learner's first row in the global batch, and that batch's size.
    start: int = 0
    batch_size: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        self.batch_size = self.batch_size or self.shape[0]
        self._count = self.batch_size if self.mask is None else self.group.sum(self.mask.sum())
        self._generator: torch.Generator | None = None

    def share(self, values: Tensor) -> Tensor:
        """This learner's share of the global mean. A single number is taken as that mean."""
        if not values.ndim:
            return values / self.group.world
        if values.shape != self.shape:
            raise ValueError(
                f"expected one value for each step, {list(self.shape)}, not {list(values.shape)}"
            )
        return (
            values if self.mask is None else torch.where(self.mask, values, 0)
        ).sum() / self._count

    def mean(self, values: Tensor) -> Tensor:
        """Over the global batch, without padding. It carries no gradient."""
        return self.group.sum(self.share(values.detach()))

    def uniform(self, *shape: int) -> Tensor:
        """Numbers between 0 and 1, of shape `[B, *shape]` or `[B, T, *shape]`."""
        device = self.group.device
        self._generator = self._generator or torch.Generator(device).manual_seed(self.seed)
        whole = torch.rand(
            (self.batch_size, *self.shape[1:], *shape), generator=self._generator, device=device
        )
        return whole[self.start : self.start + self.shape[0]].clamp(1e-6, 1 - 1e-6)


class RunningMean(nn.Module):
    """An exponential moving average, corrected for its start as Adam's moments are."""

    total: Tensor
    weight: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("total", torch.zeros((), dtype=torch.float64))
        self.register_buffer("weight", torch.zeros((), dtype=torch.float64))

    def forward(self, value: Tensor | None = None) -> Tensor:
        if value is not None:
            self.total.lerp_(value.double(), self.rate)
            self.weight.mul_(1 - self.rate).add_(self.rate)
        return (self.total / self.weight.clamp(min=self.rate)).float()
