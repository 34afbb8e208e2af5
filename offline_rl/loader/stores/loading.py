"""Reads a source into memory: the episodes to train on, and those that are held out."""

import functools

from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.episodes import Episodes
from offline_rl.data.source import ReadRequest, Source
from offline_rl.loader import memory_plan
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.holdout import NO_HOLDOUT, Holdout
from offline_rl.loader.memory_plan import MemoryPlan
from offline_rl.loader.stores.array_builder import ArrayBuilder

_FEWEST_HELD_OUT_ROWS, _MOST_HELD_OUT_ROWS = 64, 20_000
# Decoding makes a block many times larger, so encoded blocks are read this much smaller.
_DECODING_GROWTH = 8


def load_episodes(
    source: Source, plan: BatchPlan, memory: MemoryPlan, holdout: Holdout = NO_HOLDOUT
) -> EpisodeArrays:
    """Every episode that is not held out, with its images decoded if the memory plan says so."""
    decode = memory.mode == "decoded"
    block_bytes = memory_plan.block_bytes(memory.budget)
    if plan.is_encoded:
        block_bytes //= _DECODING_GROWTH
    convert = functools.partial(_training_arrays, plan, holdout, decode)
    blocks = filter(None, source.map(convert, ReadRequest(plan.wanted, block_bytes)))
    if not decode:
        return EpisodeArrays.concat(list(blocks))
    builder = ArrayBuilder(memory.predicted)
    for block in blocks:
        builder.append(block)
    return builder.build()


def load_held_out(
    source: Source, plan: BatchPlan, memory: MemoryPlan, holdout: Holdout
) -> EpisodeArrays | None:
    """The first held-out steps, as many as validation needs."""
    if not holdout.threshold:
        return None
    affordable_rows = int(memory_plan.HELD_OUT_SHARE * memory.budget) // memory.row_bytes
    wanted_rows = max(_FEWEST_HELD_OUT_ROWS, min(_MOST_HELD_OUT_ROWS, affordable_rows))
    convert = functools.partial(_held_out_arrays, plan, holdout)
    request = ReadRequest(plan.wanted, memory_plan.block_bytes(memory.budget))
    chunks = []
    rows = 0
    for block in filter(None, source.map(convert, request)):
        for chunk in block.cut(wanted_rows, plan.context):
            chunks.append(plan.decode(chunk))
            rows += chunk.rows
            if rows >= wanted_rows:
                return EpisodeArrays.concat(chunks)
    return EpisodeArrays.concat(chunks) if chunks else None


def _training_arrays(
    plan: BatchPlan, holdout: Holdout, decode: bool, block: Episodes
) -> EpisodeArrays | None:
    block = holdout.training_side(block)
    if not len(block):
        return None
    arrays = plan.to_arrays(block)
    return plan.decode(arrays) if decode else arrays


def _held_out_arrays(plan: BatchPlan, holdout: Holdout, block: Episodes) -> EpisodeArrays | None:
    block = holdout.held_out_side(block)
    return plan.to_arrays(block) if len(block) else None
