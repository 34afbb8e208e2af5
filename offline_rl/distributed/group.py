"""The learners of one run. A group of one needs no process group."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class LearnerGroup:
    """One learner's place among the others, and the collective operations between them."""

    device: torch.device
    rank: int = 0
    world: int = 1
    # How many of the learners are on this node.
    on_node: int = 1
    # Whether a `torch.distributed` process group joins them.
    connected: bool = False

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
            dist.all_gather_object(values, value)
        return values

    def share_cpus(self, cpus: int) -> None:
        """Limits torch's threads to this learner's share of the node's `cpus`."""
        torch.set_num_threads(max(1, cpus // self.on_node))
