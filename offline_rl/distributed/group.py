"""The learners of one run. A group of one needs no process group."""

import dataclasses
import datetime
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# The others wait while one learner prepares the data.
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
    # A gloo group for `gather`, which another thread may call while the gradients are summed.
    side_group: Any = None

    @staticmethod
    def joined(device: torch.device, on_node: int, local_rank: int) -> "LearnerGroup":
        """For a process whose default process group is up. Every learner has to call it."""
        side_group = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
        rank = dist.get_rank()
        world = dist.get_world_size()
        group = LearnerGroup(device, rank, world, on_node, local_rank, 1, True, side_group)
        place = rank - local_rank, str(device)
        return dataclasses.replace(group, on_device=group.gather(place).count(place))

    def sum(self, values: Tensor) -> Tensor:
        if self.connected:
            values = values.clone()
            dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        if not self.connected:
            return flag
        return bool(self.sum(torch.tensor(int(flag), device=self.device)))

    def gather(self, value: Any) -> list[Any]:
        """Every learner's value, in the order of their ranks."""
        values = [value] * self.world
        if self.connected:
            dist.all_gather_object(values, value, self.side_group)
        return values

    def share_cpus(self, cpus: int) -> None:
        """Limits torch's threads to this learner's share of the node's `cpus`."""
        torch.set_num_threads(max(1, cpus // self.on_node))
