"""Data that fits in memory: loading it, and batches from a true global shuffle."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.core.randomness import mix
from offline_rl.data.source import ReadRequest, Source
from offline_rl.loader import memory_plan as budgeting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.buffer import EpisodeBuffer
from offline_rl.loader.collation import Collator, FlatBatch
from offline_rl.loader.holdout import Holdout
from offline_rl.loader.memory_plan import MemoryPlan
from offline_rl.loader.samplers import Sampler
from offline_rl.loader.step_reader import CPU, on_device

# Where a feed stands, as JSON.
Cursor = dict[str, Any]
_HELD_OUT_STEPS = 20_000
_GPU_SHARE = 0.6
_GROUP_BYTES = 2**19


def load(
    source: Source,
    batch_plan: BatchPlan,
    memory: MemoryPlan,
    holdout: Holdout = Holdout(),  # noqa: B008
) -> EpisodeArrays:
    decode = memory.mode == "decoded"
    # Decoding makes a block many times larger.
    block = budgeting.block_bytes(memory.budget) // (8 if batch_plan.is_encoded else 1)
    prepare = functools.partial(_prepare, batch_plan, holdout, False, decode)
    stores = filter(None, source.map(prepare, ReadRequest(batch_plan.wanted, block)))
    if not decode:
        return EpisodeArrays.concat(list(stores))
    buffer = EpisodeBuffer(bytes=memory.predicted)
    for arrays in stores:
        buffer._extend(arrays)
    return buffer._store.replace(
        columns={n: c[: buffer._rows] for n, c in buffer._store.columns.items()}
    )


def load_held_out(
    source: Source, batch_plan: BatchPlan, memory: MemoryPlan, holdout: Holdout
) -> EpisodeArrays | None:
    """The first held-out steps, as many as validation needs."""
    room = max(
        64, min(_HELD_OUT_STEPS, int(budgeting.HELD_OUT * memory.budget) // memory.row_bytes)
    )
    prepare = functools.partial(_prepare, batch_plan, holdout, True, False)
    request = ReadRequest(batch_plan.wanted, budgeting.block_bytes(memory.budget))
    pieces = []
    for arrays in filter(None, source.map(prepare, request) if holdout.threshold else ()):
        for piece in arrays.cut(room, batch_plan.context):
            pieces.append(batch_plan.finish(piece))
            if sum(piece.rows for piece in pieces) >= room:
                return EpisodeArrays.concat(pieces)
    return EpisodeArrays.concat(pieces) if pieces else None


def _prepare(
    batch_plan: BatchPlan, holdout: Holdout, held_out: bool, finish: bool, block: Episodes
) -> EpisodeArrays | None:
    block = holdout.side(block, held_out)
    if not len(block):
        return None
    return batch_plan.finish(batch_plan.start(block)) if finish else batch_plan.start(block)


def share_of(size: int, rank: int, world: int) -> tuple[int, int]:
    """The rows of a global batch that one learner takes."""
    return size * rank // world, size * (rank + 1) // world


def no_samples() -> UserError:
    return UserError(
        "The data gives no samples. If they are transitions, each needs a next observation or a "
        "termination: name the column with --column next_obs=SOURCE, or log longer episodes."
    )


def batches(
    arrays: EpisodeArrays,
    batch_plan: BatchPlan,
    batch_size: int,
    seed: int,
    *,
    passes: int | None = None,
    cursor: Cursor | None = None,
    rank: int = 0,
    world: int = 1,
    device: torch.device = CPU,
    augment: bool = True,
) -> Iterator[tuple[FlatBatch, Cursor]]:
    """This learner's rows of each global batch, and the cursor after it."""
    sampler, assemble = Sampler(arrays, batch_plan.sample_spec, seed), Collator(batch_plan, device)
    if not len(sampler):
        raise no_samples()
    is_arrays = all(isinstance(column, np.ndarray) for column in arrays.columns.values())
    if is_arrays and (
        device.type != "cuda"
        or arrays.nbytes < _GPU_SHARE * torch.cuda.mem_get_info(device)[0] / world
    ):
        arrays = on_device(arrays, device)
    resumed = (cursor or {}).get("position", 0)
    end = np.inf if passes is None else passes * len(sampler)
    salt = mix(seed) if augment and batch_plan.augments else None
    together = _built_together(batch_plan, batch_size) if world == 1 else 1
    # A resumed run builds the same groups, so that it rounds the same way.
    position = resumed - resumed // batch_size % together * batch_size
    while position < end:
        size = int(min(together * batch_size, end - position))
        start, stop = share_of(size, rank, world)
        noise = None if salt is None else salt + np.uint64(position + np.arange(start, stop))
        group = assemble(arrays, sampler.pick(position, size).between(start, stop), noise)
        for columns in zip(*(values.split(batch_size) for values in group.values()), strict=True):
            position = int(min(position + batch_size, end))
            if position > resumed:
                yield dict(zip(group, columns, strict=True)), {"position": position}


def _built_together(batch_plan: BatchPlan, batch_size: int) -> int:
    """Small batches are built several at a time, since each call costs more than its copying."""
    return max(1, min(16, _GROUP_BYTES // (batch_plan.sample_bytes * batch_size)))
