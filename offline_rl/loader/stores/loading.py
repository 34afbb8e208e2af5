"""Lays a source out for sampling: the episodes to train on, and those that are held out."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core import memory as budgeting
from offline_rl.core.columns import Columns
from offline_rl.core.episode_arrays import EpisodeArrays, Mixture
from offline_rl.core.episodes import Episodes
from offline_rl.data.mixing import by_part
from offline_rl.data.options import Packing
from offline_rl.data.source import Source
from offline_rl.loader import memory_plan
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.holdout import Holdout
from offline_rl.loader.memory_plan import MemoryPlan
from offline_rl.loader.stores.array_builder import ArrayBuilder

_MIN_HELD_OUT_ROWS, _MAX_HELD_OUT_ROWS = 64, 20_000


def load(
    source: Source,
    plan: BatchPlan,
    memory: MemoryPlan,
    holdout: Holdout,
    fetch: Callable[[str], bytes] | None = None,
) -> EpisodeArrays:
    """Every episode that is not held out: decoded, or with its wide columns left in the shards."""
    is_mapped = memory.mode == "mapped"
    request = source.request(plan.wanted)
    if is_mapped:
        request = dataclasses.replace(request, packing=Packing(mapped=True, fetch=fetch))
    builder = ArrayBuilder(memory.rows, memory.all_on_disk)
    # For a mix: the dataset that each episode is from.
    parts = []
    for block in filter(len, source.map(holdout.training_side, request)):
        if source.shares:
            parts.append(block.columns[column_names.PART][block.offsets[:-1]])
        # Decoding takes memory, and a target may read every frame of the episodes that it gets.
        small_blocks = (
            [block] if is_mapped and not plan.has_targets else _small_blocks(block, memory)
        )
        for arrays in map(plan.to_arrays, small_blocks):
            builder.append_entries(arrays)
            for rows in [arrays.columns] if is_mapped else _decoded(arrays, plan, memory):
                builder.append_rows(rows)
    mixture = Mixture(np.concatenate(parts), source.shares) if source.shares else None
    return builder.build().replace(mixture=mixture)


def _decoded(arrays: EpisodeArrays, plan: BatchPlan, memory: MemoryPlan) -> Iterator[Columns]:
    """The decoded rows, a slice at a time, so that a long episode is not held twice."""
    size = max(1, budgeting.block_bytes(memory.budget) // memory.row_bytes)
    for start in range(0, arrays.rows, size):
        rows = cols.take_all(arrays.columns, slice(start, start + size))
        yield plan.decode(arrays.replace(columns=rows)).columns


def load_held_out(
    source: Source, plan: BatchPlan, memory: MemoryPlan, holdout: Holdout
) -> EpisodeArrays | None:
    """Loads the first held-out steps for validation, equally many from each dataset of a mix."""
    if not holdout.threshold:
        return None
    affordable_rows = int(memory_plan.HELD_OUT_SHARE * memory.budget) // memory.row_bytes
    wanted_rows = max(_MIN_HELD_OUT_ROWS, min(_MAX_HELD_OUT_ROWS, affordable_rows))
    rows_a_part = math.ceil(wanted_rows / max(1, len(source.shares)))
    pieces, parts = [], []
    rows = np.zeros(max(1, len(source.shares)), np.int64)
    for block in filter(len, source.map(holdout.held_out_side, source.request(plan.wanted))):
        for part, own in by_part(block):
            small_blocks = map(plan.to_arrays, _small_blocks(own, memory))
            for piece in (
                each for whole in small_blocks for each in whole.cut(rows_a_part, plan.context)
            ):
                if rows[part] >= rows_a_part:
                    break
                pieces.append(plan.decode(piece, pack=True))
                parts.append(np.full(len(piece.entries), part))
                rows[part] += piece.rows
        if rows.min() >= rows_a_part:
            break
    if not pieces:
        return None
    mixture = Mixture(np.concatenate(parts), source.shares) if source.shares else None
    return EpisodeArrays.concat(pieces).replace(mixture=mixture)


def _small_blocks(block: Episodes, memory: MemoryPlan) -> Iterator[Episodes]:
    """Splits a block into parts that are small when decoded. An episode is never split."""
    return block.in_blocks(budgeting.block_bytes(memory.budget) // memory.row_bytes)
