"""The learners of one run. A group of one needs no process group."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclasses.dataclass(frozen=True)
class LearnerGroup:
    device: torch.device
    rank: int = 0
    world: int = 1
    # How many of the learners are on this node.
    on_node: int = 1
    connected: bool = False

    def sum(self, values: Tensor) -> Tensor:
        if self.connected:
            values = values.clone()
            dist.all_reduce(values)
        return values

    def any(self, flag: bool) -> bool:
        return (
            bool(self.sum(torch.tensor(int(flag), device=self.device))) if self.connected else flag
        )

    def gather(self, value: Any) -> list[Any]:
        values = [value] * self.world
        if self.connected:
            dist.all_gather_object(values, value)
        return values

    def share_cpus(self, cpus: int) -> None:
        torch.set_num_threads(max(1, cpus // self.on_node))
