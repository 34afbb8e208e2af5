"""Joins learners that `torchrun` started."""

import atexit
import contextlib
import mmap
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from offline_rl.distributed.group import LearnerGroup

T = TypeVar("T")
_ALIGNMENT = 64


def is_active() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@contextlib.contextmanager
def joined(use_gpus: bool) -> Iterator[LearnerGroup]:
    """The process group stays open until exit, so that a script can train more than once."""
    on_node, local_rank = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["LOCAL_RANK"])
    gpus = torch.cuda.device_count() * use_gpus
    device = torch.device("cuda", local_rank % gpus) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        # NCCL cannot put two ranks on one GPU.
        dist.init_process_group("nccl" if gpus >= on_node else "gloo")
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    yield LearnerGroup(device, dist.get_rank(), dist.get_world_size(), on_node, connected=True)
    dist.barrier()


def once_per_node(make: Callable[[], T], group: LearnerGroup) -> T:
    """One learner on each node makes the value, and all of them map its arrays from a file."""
    leader = group.rank - int(os.environ["LOCAL_RANK"])
    with tempfile.TemporaryDirectory() as folder:
        head, sizes = _dump(make(), Path(folder, "arrays")) if group.rank == leader else (b"", [])
        head, sizes, folder_of_leader = group.gather((head, sizes, folder))[leader]
        with Path(folder_of_leader, "arrays").open("rb") as stream:
            mapped = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        dist.barrier()
    buffers, start = [], 0
    for size in sizes:
        buffers.append(mapped[start : start + size])
        start += size + -size % _ALIGNMENT
    return pickle.loads(head, buffers=buffers)


def _dump(value: object, file: Path) -> tuple[bytes, list[int]]:
    buffers: list[pickle.PickleBuffer] = []
    head = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    with file.open("wb") as stream:
        for buffer in buffers:
            stream.write(bytes(-stream.write(buffer.raw()) % _ALIGNMENT))
        stream.write(b"\0")
    return head, [buffer.raw().nbytes for buffer in buffers]
