"""Lays a source out for sampling: the episodes to train on, and those that are held out."""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core import memory as budgeting
from offline_rl.core.episode_arrays import EpisodeArrays, Mixture
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Array
from offline_rl.data.options import Packing
from offline_rl.data.source import Source
from offline_rl.loader import memory_plan
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.holdout import NO_HOLDOUT, Holdout
from offline_rl.loader.memory_plan import MemoryPlan
from offline_rl.loader.stores.array_builder import ArrayBuilder

_MIN_HELD_OUT_ROWS, _MAX_HELD_OUT_ROWS = 64, 20_000


def load_resident(
    source: Source, plan: BatchPlan, memory: MemoryPlan, holdout: Holdout = NO_HOLDOUT
) -> EpisodeArrays:
    """Every episode that is not held out, decoded."""
    builder = ArrayBuilder(memory.rows)
    mixture = _MixtureBuilder(source)
    for block in source.map(holdout.training_side, source.request(plan.wanted)):
        mixture.append(block)
        for part in _small_blocks(block, memory):
            arrays = plan.to_arrays(part)
            # A slice at a time, so that a long episode is not held twice.
            size = max(1, budgeting.block_bytes(memory.budget) // memory.row_bytes)
            builder.append_entries(arrays)
            for start in range(0, arrays.rows, size):
                rows = cols.take_all(arrays.columns, slice(start, start + size))
                builder.append_rows(plan.decode(arrays.replace(columns=rows)).columns)
    return builder.build().replace(mixture=mixture.build())


def load_mapped(
    source: Source,
    plan: BatchPlan,
    memory: MemoryPlan,
    holdout: Holdout = NO_HOLDOUT,
    fetch: Callable[[str], bytes] | None = None,
) -> EpisodeArrays:
    """Like `load_resident`, but wide columns stay in the prepared shards."""
    builder = ArrayBuilder(memory.rows, memory.all_on_disk)
    packing = Packing(mapped=True, fetch=fetch)
    request = dataclasses.replace(source.request(plan.wanted), packing=packing)
    mixture = _MixtureBuilder(source)
    for block in source.map(holdout.training_side, request):
        mixture.append(block)
        if plan.has_targets:
            # A target may read every frame of the episodes that it is given.
            for part in _small_blocks(block, memory):
                builder.append(plan.to_arrays(part))
        elif len(block):
            builder.append(plan.to_arrays(block))
    return builder.build().replace(mixture=mixture.build())


def load_held_out(
    source: Source, plan: BatchPlan, memory: MemoryPlan, holdout: Holdout
) -> EpisodeArrays | None:
    """The first held-out steps, as many as validation needs."""
    if not holdout.threshold:
        return None
    affordable_rows = int(memory_plan.HELD_OUT_SHARE * memory.budget) // memory.row_bytes
    wanted_rows = max(_MIN_HELD_OUT_ROWS, min(_MAX_HELD_OUT_ROWS, affordable_rows))
    chunks = []
    rows = 0
    for block in source.map(holdout.held_out_side, source.request(plan.wanted)):
        for part in _small_blocks(block, memory):
            for chunk in plan.to_arrays(part).cut(wanted_rows, plan.context):
                chunks.append(plan.decode(chunk, pack=True))
                rows += chunk.rows
                if rows >= wanted_rows:
                    return EpisodeArrays.concat(chunks)
    return EpisodeArrays.concat(chunks) if chunks else None


class _MixtureBuilder:
    """Notes the part that each episode is of, if the source is a mixture."""

    def __init__(self, source: Source) -> None:
        self._shares = source.shares
        self._parts: list[Array] = []

    def append(self, block: Episodes) -> None:
        if self._shares:
            self._parts.append(block.columns[column_names.PART][block.offsets[:-1]])

    def build(self) -> Mixture | None:
        return Mixture(np.concatenate(self._parts), self._shares) if self._shares else None


def _small_blocks(block: Episodes, memory: MemoryPlan) -> Iterator[Episodes]:
    """Splits a block into parts that are small when decoded. An episode is never split."""
    return block.in_blocks(budgeting.block_bytes(memory.budget) // memory.row_bytes)
