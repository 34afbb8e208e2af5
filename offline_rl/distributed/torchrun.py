"""Joins learners that `torchrun` started."""

import atexit
import contextlib
import mmap
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from offline_rl.distributed.group import LearnerGroup

T = TypeVar("T")
_ALIGNMENT = 64


class _Dump(NamedTuple):
    """A pickle, and the file that holds its arrays one after another."""

    pickled: bytes
    file: Path
    buffer_sizes: list[int]


def is_active() -> bool:
    """Whether `torchrun` started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


@contextlib.contextmanager
def joined(use_gpus: bool) -> Iterator[LearnerGroup]:
    """Joins the process group. It stays open until exit, so that a script can train again."""
    on_node = int(os.environ["LOCAL_WORLD_SIZE"])
    local_rank = int(os.environ["LOCAL_RANK"])
    gpus = torch.cuda.device_count() if use_gpus else 0
    if gpus:
        device = torch.device("cuda", local_rank % gpus)
        torch.cuda.set_device(device)
    else:
        device = torch.device("cpu")
    if not dist.is_initialized():
        # NCCL cannot put two ranks on one GPU.
        dist.init_process_group("nccl" if gpus >= on_node else "gloo")
        atexit.register(_leave_process_group)
    yield LearnerGroup(device, dist.get_rank(), dist.get_world_size(), on_node, connected=True)
    dist.barrier()


def _leave_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def once_per_node(make: Callable[[], T], group: LearnerGroup) -> T:
    """One learner on each node makes the value, and all of them map its arrays from a file."""
    leader = group.rank - int(os.environ["LOCAL_RANK"])
    with tempfile.TemporaryDirectory() as folder:
        dump = None
        if group.rank == leader:
            dump = _dump(make(), Path(folder, "arrays"))
        leader_dump: _Dump = group.gather(dump)[leader]
        with leader_dump.file.open("rb") as stream:
            mapped = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        # The leader's folder must last until every learner has mapped the file.
        dist.barrier()
    buffers = []
    start = 0
    for size in leader_dump.buffer_sizes:
        buffers.append(mapped[start : start + size])
        start += size + _padding(size)
    return pickle.loads(leader_dump.pickled, buffers=buffers)


def _dump(value: object, file: Path) -> _Dump:
    buffers: list[pickle.PickleBuffer] = []
    pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    sizes = []
    with file.open("wb") as stream:
        for buffer in buffers:
            size = stream.write(buffer.raw())
            stream.write(bytes(_padding(size)))
            sizes.append(size)
        # An empty file cannot be mapped.
        stream.write(b"\0")
    return _Dump(pickled, file, sizes)


def _padding(size: int) -> int:
    """The bytes to add after `size` bytes, so that what follows is aligned."""
    return -size % _ALIGNMENT
