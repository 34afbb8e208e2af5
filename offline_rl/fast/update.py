"""`speed_up`: chooses the fast paths that suit a run, and wraps its update in them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import nn

from offline_rl.algorithms.base import UpdateContext
from offline_rl.core import heap
from offline_rl.distributed.group import LearnerGroup
from offline_rl.fast import frozen, mlp, modules, openmp, windows
from offline_rl.fast.graphs import GraphReplayer
from offline_rl.fast.modules import Forwards
from offline_rl.fast.replay import Backward, Replayer, Terms
from offline_rl.loader.collation import Batch
from offline_rl.models.cnn import CNN

# A recording keeps all its tensors in memory, and on larger batches Python's overhead is slight.
_LARGEST_REPLAYED_BATCH = 4096
# Up to this size, waking other threads takes longer than the optimiser's work on a weight.
_SMALL_WEIGHT = 2**16


class Update(NamedTuple):
    """The two halves of an update. Gradients are summed over the learners between them."""

    backward: Backward
    optimise: Callable[[], None]
    # The names of the fast paths that it uses. One that fails is taken out.
    fast_paths: Sequence[str] = ()


class Workload(NamedTuple):
    """What decides which fast paths suit a run."""

    networks: nn.Module
    group: LearnerGroup
    batch_size: int
    has_sequences: bool
    bf16: bool
    # Whether the loss or a network has a user's code, which may do anything in Python.
    has_user_code: bool
    cuda_graphs: bool = False


@contextlib.contextmanager
def speed_up(update: Update, workload: Workload) -> Iterator[Update]:
    """Gives a faster `update`. Whatever it changes in the process is undone after the block."""
    networks = workload.networks
    is_cpu = workload.group.device.type == "cpu"
    by_path = {
        "frozen encoder once": frozen.forwards(networks),
        "sparse products": mlp.forwards(networks) if is_cpu and not workload.bf16 else {},
        "distinct windows": windows.forwards(networks) if is_cpu else {},
    }
    names = [name for name, found in by_path.items() if found]
    forwards = {module: each for found in by_path.values() for module, each in found.items()}
    backward: Backward = functools.partial(_backward_with, forwards, update.backward)
    if not is_cpu:
        if workload.cuda_graphs and _is_always_the_same(workload):
            backward = GraphReplayer(backward, networks, lambda: names.remove("CUDA graphs"))
            names.append("CUDA graphs")
        yield Update(backward, update.optimise, names)
        return

    if _can_replay(workload):
        backward = Replayer(backward, networks, on_giving_up=lambda: names.remove("replay"))
        names.append("replay")
    spin_control = openmp.SpinControl(torch.get_num_threads())
    if spin_control.applies:
        names.append("yielding threads")
    trained = [weight for weight in networks.parameters() if weight.requires_grad]
    is_small = all(weight.numel() <= _SMALL_WEIGHT for weight in trained)

    def optimise() -> None:
        with openmp.one_thread() if is_small else contextlib.nullcontext():
            update.optimise()
        spin_control.adapt()

    with contextlib.closing(spin_control), heap.keeping_freed_memory:
        yield Update(backward, optimise, names)


def _backward_with(
    forwards: Forwards, backward: Backward, batch: Batch, step: UpdateContext
) -> Terms:
    with modules.using(forwards), frozen.remembering():
        return backward(batch, step)


def _is_always_the_same(workload: Workload) -> bool:
    """Whether every update has the same operations and shapes, so that Python can be skipped."""
    return not (workload.has_user_code or workload.has_sequences or workload.group.connected)


def _can_replay(workload: Workload) -> bool:
    has_cnn = any(isinstance(module, CNN) for module in workload.networks.modules())
    is_small = workload.batch_size <= _LARGEST_REPLAYED_BATCH and not has_cnn
    return _is_always_the_same(workload) and is_small and not workload.bf16
