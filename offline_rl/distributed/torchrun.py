"""Joins learners that `torchrun` started."""

import atexit
import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from offline_rl.core.errors import TrainingError
from offline_rl.distributed import heartbeat, joining
from offline_rl.distributed.group import LearnerGroup
from offline_rl.execution.engines import usable_cpus


def is_active() -> bool:
    """Whether `torchrun` started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


@contextlib.contextmanager
def joined(use_gpus: bool) -> Iterator[LearnerGroup]:
    """Joins the process group. It stays open until exit, so that a script can train again."""
    on_node = int(os.environ["LOCAL_WORLD_SIZE"])
    local_rank = int(os.environ["LOCAL_RANK"])
    gpus = torch.cuda.device_count() if use_gpus else 0
    device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
    world, first_host = int(os.environ.get("WORLD_SIZE", on_node)), os.environ.get("MASTER_ADDR")

    def start() -> None:
        if not dist.is_initialized():
            # NCCL cannot put two ranks on one GPU.
            dist.init_process_group("nccl" if gpus >= on_node else "gloo")
            atexit.register(_leave_process_group)

    try:
        with joining.joined(start, device, world, on_node, local_rank, first_host) as group:
            # torchrun sets this when the user has not, which would leave most cores idle.
            if os.environ.get("OMP_NUM_THREADS", "1") == "1":
                group.share_cpus(usable_cpus())
            yield group
    except RuntimeError as error:
        if heartbeat.is_lost_peer(error):
            raise TrainingError(heartbeat.LOST_HOST) from error
        raise


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
