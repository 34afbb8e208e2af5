"""The learners of one run. A group of one needs no process group."""

import dataclasses
import datetime
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from offline_rl.core.errors import TrainingError, UserError

T = TypeVar("T")
# The others wait while one learner prepares the data, evaluates or uploads.
_LONGEST_WAIT = datetime.timedelta(days=7)


@dataclasses.dataclass(frozen=True)
class LearnerGroup:
    """One learner's place among the others, and the collective operations between them."""

    device: torch.device
    rank: int = 0
    world: int = 1
    # How many of the learners are on this node.
    on_node: int = 1
    local_rank: int = 0
    # How many of them are on this learner's GPU.
    on_device: int = 1
    # Whether a `torch.distributed` process group joins them.
    connected: bool = False
    # A gloo group for flags and Python objects. Long waits happen here, clear of NCCL's timeout.
    host_group: Any = None
    # A second such group, for the thread that feeds the data.
    feeding_group: Any = None

    @staticmethod
    def joined(device: torch.device, on_node: int, local_rank: int) -> "LearnerGroup":
        """Makes the group, once the default process group is up. Every learner has to call it."""
        group = LearnerGroup(
            device,
            dist.get_rank(),
            dist.get_world_size(),
            on_node,
            local_rank,
            connected=True,
            host_group=dist.new_group(backend="gloo", timeout=_LONGEST_WAIT),
            feeding_group=dist.new_group(backend="gloo", timeout=_LONGEST_WAIT),
        )
        # A node is known by the rank of its first learner.
        place = (group.rank - local_rank, str(device))
        return dataclasses.replace(group, on_device=group.gather(place).count(place))

    def for_feeding(self) -> "LearnerGroup":
        return dataclasses.replace(self, host_group=self.feeding_group)

    def sum(self, values: Tensor) -> Tensor:
        return self._reduced(values, dist.ReduceOp.SUM)

    def max(self, values: Tensor) -> Tensor:
        return self._reduced(values, dist.ReduceOp.MAX)

    def _reduced(self, values: Tensor, operation: Any) -> Tensor:
        if self.connected:
            values = values.clone()
            dist.all_reduce(values, operation)
        return values

    def sum_gradients(self, weights: Sequence[Tensor]) -> None:
        """Sums the gradients over the learners. A weight that none of them used keeps no gradient.

        Unlike DDP, this lets each update use other weights.
        """
        if not self.connected:
            return
        is_used = self.largest([weight.grad is not None for weight in weights])
        used = [weight for weight, flag in zip(weights, is_used, strict=True) if flag]
        if not used:
            return
        own = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in used]
        total = torch.cat([gradient.reshape(-1) for gradient in own])
        dist.all_reduce(total)
        parts = total.split([weight.numel() for weight in used])
        for weight, gradient, part in zip(used, own, parts, strict=True):
            weight.grad = gradient.copy_(part.view(weight.shape))

    @torch.no_grad()
    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if not self.connected:
            return
        for tensor in tensors:
            first = tensor.contiguous()
            dist.broadcast(first, 0)
            tensor.copy_(first)

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """The maximum of each number over the learners. It does not wait for the device."""
        if not self.connected:
            return list(numbers)
        values = torch.tensor(numbers, dtype=torch.int32)
        dist.all_reduce(values, dist.ReduceOp.MAX, self.host_group)
        return values.tolist()

    def wait_for_all(self) -> None:
        self.largest([0])

    def from_first(self, make: Callable[[], T]) -> T:
        """Only the first learner calls `make`. All get its result, or its error."""
        if not self.connected:
            return make()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [make()]
            except (UserError, TrainingError) as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, 0, self.host_group)
        result: T = outcome[0]
        if isinstance(result, Exception):
            raise result
        return result

    def gather(self, value: Any) -> list[Any]:
        """Every learner's value, in the order of their ranks."""
        values = [value] * self.world
        if self.connected:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def share_cpus(self, cpus: int) -> None:
        """Limits torch's threads to this learner's share of the node's `cpus`."""
        torch.set_num_threads(max(1, cpus // self.on_node))
