"""The `Algorithm` base class, and the helpers that losses use."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from offline_rl.algorithms.discounting import Discounting
from offline_rl.core.errors import require_positive
from offline_rl.core.serialization import Configurable
from offline_rl.distributed.group import LearnerGroup
from offline_rl.models.action_rules import ActionRule
from offline_rl.models.base import Batch
from offline_rl.models.networks import NetworkFactory
from offline_rl.models.value_units import ValueUnits

Networks = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Algorithm(Configurable):
    """Settings that every algorithm has. A subclass adds its own, its networks and its loss.

    Args:
        batch_size: Samples in one update, over all learners. For a recurrent model, sequences.
        grad_clip: The largest gradient norm, for each network.
        decay_steps: The learning rate follows a cosine down to 2% over this many updates. The
            default is the whole run if its length is left to the data, and otherwise no decay.
    """

    lr: float = 1e-3
    batch_size: int = 256
    weight_decay: float = 0.0
    grad_clip: float | None = None
    decay_steps: int | None = None
    # The fields whose default of None follows the data. A resumed run keeps its own.
    _from_data: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        require_positive(
            lr=self.lr,
            batch_size=self.batch_size,
            grad_clip=self.grad_clip,
            decay_steps=self.decay_steps,
        )

    def _discounted(self, usual: Discounting) -> Self:
        """A copy with the data's `usual` values for those fields that are None."""
        return self

    def _filled_in(self, **defaults: Any) -> Self:
        # Not `dataclasses.replace`, since a subclass may have an `__init__` of its own.
        filled = copy.copy(self)
        vars(filled).update({n: each for n, each in defaults.items() if getattr(self, n) is None})
        return filled

    def needs(self) -> dict[str, Any]:
        """What its batches must hold besides `obs` and `action`. Each key is optional.

        columns: Further columns of the data, such as `["reward"]`.
        n_step, gamma: Add `next_obs` n steps on, the discounted `reward` up to there, and
            `discount`, which is gamma^n, or 0 at a termination. With chunks, `n_step` is "chunk".
        returns: Adds `returns`, the discounted sum of the rewards to the episode's end.
        next_action: Adds `next_action`, the one logged at `next_obs`, and `has_next_action`.
        views: A list of `View`s, each of which adds its `NAME_obs`.
        """
        return {}

    @property
    def _improves(self) -> bool:
        """Whether it uses rewards, so that being like the log is not its aim."""
        return "reward" in self.needs().get("columns", ())

    def networks(self, make: NetworkFactory) -> dict[str, nn.Module]:
        """Creates the networks, by name. One must be called `policy`."""
        return {"policy": make.policy()}

    def action_rule(self, make: NetworkFactory) -> ActionRule:
        """How the policy acts, and through which of the networks."""
        return ActionRule()

    def critics(self) -> tuple[str, ...]:
        """The names of the value networks, or of the Q networks, whose mean is `Policy.values`."""
        return ()

    def value_units(self, state: Mapping[str, Tensor]) -> ValueUnits:
        """Turns those networks' outputs into sums of rewards. `state` is their `state_dict`."""
        return ValueUnits(1 / getattr(self, "reward_scale", 1), 0)

    def learning_rate(self, network: str) -> float:
        """The learning rate for the network of this name."""
        return self.lr

    def loss(self, nets: Networks, batch: Batch, step: "UpdateContext") -> dict[str, Tensor]:
        """Returns named terms, each `[B]`, or `[B, T]` for sequences.

        The mean of the term `loss` is minimised, and all terms are logged. `step` stands for this
        update, and gives batch means and random numbers.
        """
        raise NotImplementedError


@dataclasses.dataclass
class UpdateContext:
    """The `step` argument of a loss.

    It gives means and random numbers that come out the same on any number of learners.
    """

    group: LearnerGroup
    # This learner's steps: `[B]`, or `[B, T]` with a mask that is false for padding.
    shape: tuple[int, ...]
    mask: Tensor | None = None
    # This learner's first row in the global batch, and that batch's size.
    start: int = 0
    batch_size: int = 0
    # The source of `uniform`. The learner seeds it anew for each update.
    generator: torch.Generator = dataclasses.field(default_factory=torch.Generator)
    # Which update this is. The first is 1.
    number: int = 1

    def __post_init__(self) -> None:
        self.batch_size = self.batch_size or self.shape[0]
        self._global_steps = (
            self.batch_size if self.mask is None else self.group.sum(self.mask.sum())
        )

    def every(self, period: int) -> bool:
        """True at every `period`-th update. It is for delayed updates, as in TD3."""
        return self.number % period == 0

    def share(self, values: Tensor) -> Tensor:
        """This learner's part of the global mean: its masked sum over the global count of steps.

        `values` is `[B]` or `[B, T]`. A scalar is taken to be that mean already.
        """
        if not values.ndim:
            return values / self.group.world
        if values.shape != self.shape:
            raise ValueError(
                f"expected one value for each step, {list(self.shape)}, not {list(values.shape)}"
            )
        if self.mask is not None:
            values = torch.where(self.mask, values, 0)
        return values.sum() / self._global_steps

    def mean(self, values: Tensor) -> Tensor:
        """The mean over the global batch, without padding. It carries no gradient."""
        return self.group.sum(self.share(values.detach()))

    def max(self, values: Tensor) -> Tensor:
        """The largest over the global batch, without padding. It carries no gradient."""
        if self.mask is not None:
            values = torch.where(self.mask, values, -torch.inf)
        return self.group.max(values.detach().amax())

    def first_rows(self, values: Tensor, count: int) -> Tensor:
        """Up to `count` rows from the start of the global batch. They carry no gradient."""
        rows = values.new_zeros((min(count, self.batch_size), *values.shape[1:]))
        own = values.detach()[: max(0, len(rows) - self.start)]
        rows[self.start : self.start + len(own)] = own
        return self.group.sum(rows)

    def uniform(self, *shape: int) -> Tensor:
        """Random numbers between 0 and 1, of shape `[B, *shape]` or `[B, T, *shape]`."""
        # Every learner draws for the global batch and keeps its own rows.
        global_shape = (self.batch_size, *self.shape[1:], *shape)
        noise = torch.rand(global_shape, generator=self.generator, device=self.group.device)
        local_rows = slice(self.start, self.start + self.shape[0])
        return noise[local_rows].clamp(1e-6, 1 - 1e-6)


class RunningMean(nn.Module):
    """An exponential moving average, with the same bias correction as Adam's."""

    total: Tensor
    weight: Tensor

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.register_buffer("total", torch.zeros((), dtype=torch.float64))
        self.register_buffer("weight", torch.zeros((), dtype=torch.float64))

    def forward(self, value: Tensor | None = None) -> Tensor:
        """Returns the average. In training mode, a `value` updates it first."""
        if value is not None and self.training:
            self.total.lerp_(value.double(), self.rate)
            self.weight.mul_(1 - self.rate).add_(self.rate)
        return (self.total / self.weight.clamp(min=self.rate)).float()
