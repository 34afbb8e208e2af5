"""Groups slices into partitions: units of work that each give whole episodes."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import skipping
from offline_rl.data.blocks import Block, BlockReader, FileSlice, ReadWarning, merge_small
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.stitching.gathering import EPISODE_NUMBER, EpisodeGatherer, TaggedSlice
from offline_rl.data.stitching.indexing import TableReader
from offline_rl.data.stitching.stitcher import stitch
from offline_rl.execution.engines import Engine, Task

# Rows count as scattered once reading by partition would read the data this many times.
_MOST_REREADING = 3
_SHUFFLE_BUCKET_BYTES = 64 * 2**20


@dataclasses.dataclass
class PartitionPlan:
    readers: list[BlockReader] = dataclasses.field(default_factory=list)
    reading: Reading = dataclasses.field(default_factory=Reading)
    warnings: list[ReadWarning] = dataclasses.field(default_factory=list)
    table_readers: list[TableReader] = dataclasses.field(default_factory=list)

    def release(self) -> None:
        """Frees the blocks that were kept from the first pass."""
        for reader in self.table_readers:
            reader.kept = None


def plan_partitions(
    slices: Sequence[FileSlice], options: ReadOptions, engine: Engine
) -> PartitionPlan:
    tables = [each for each in slices if not each.whole_episodes]
    others = [each for each in slices if each.whole_episodes]
    plan = _plan_tables(tables, options, engine) if tables else PartitionPlan()
    plan.readers += [functools.partial(_merged_blocks, each.read) for each in others]
    plan.reading = Reading.merge([plan.reading, *(each.reading for each in others)])
    return plan


def _merged_blocks(read: BlockReader, options: ReadOptions) -> Iterator[Block]:
    return merge_small(skipping(read(options), options), options.block_bytes)


def _plan_tables(slices: list[FileSlice], options: ReadOptions, engine: Engine) -> PartitionPlan:
    stitched = stitch(slices, options, engine)
    index = stitched.index
    plan = PartitionPlan([], stitched.reading, index.evidence.warnings, index.readers)
    everything = stitched.gatherer
    if everything is None:
        return plan
    plan.readers = _by_first_slice(everything)
    if not plan.readers and engine.in_process:
        plan.readers = [everything]
    elif not plan.readers:
        buckets = -(-sum(each.nbytes for each in index.indices) // _SHUFFLE_BUCKET_BYTES)
        plan.readers = _shuffled(everything, buckets, options, engine)
    return plan


def _by_first_slice(everything: EpisodeGatherer) -> list[BlockReader]:
    """A partition for the episodes that start in each slice, or none if the rows are scattered."""
    slices = everything.slices
    episodes_in = [np.unique(each.episode[each.episode >= 0]) for each in slices]
    first_slice = np.zeros(len(everything.episodes), np.int64)
    for number in reversed(range(len(slices))):
        first_slice[episodes_in[number]] = number
    starts = np.flatnonzero(np.diff(first_slice, prepend=-1))
    if len(starts) > len(slices):
        return []

    needed: list[list[TaggedSlice]] = [[] for _ in starts]
    for tagged, episodes in zip(slices, episodes_in, strict=True):
        for partition in np.unique(np.searchsorted(starts, episodes, "right") - 1):
            needed[partition].append(tagged)
    rows_read = sum(tagged.rows for partition in needed for tagged in partition)
    if rows_read > _MOST_REREADING * sum(tagged.rows for tagged in slices):
        return []
    stops = [*starts[1:], len(first_slice)]
    return [
        EpisodeGatherer(own, int(start), everything.episodes[start:stop], everything.shaper)
        for own, start, stop in zip(needed, starts, stops, strict=True)
    ]


def _shuffled(
    everything: EpisodeGatherer, buckets: int, options: ReadOptions, engine: Engine
) -> list[BlockReader]:
    """Sends each row to its episode's bucket."""
    rows_before = cols.offsets_of(everything.episodes["rows"])
    bucket_of = rows_before[:-1] * buckets // rows_before[-1]
    starts = np.append(np.flatnonzero(np.diff(bucket_of, prepend=-1)), len(bucket_of))
    scatter = [functools.partial(_scatter, each, starts, options) for each in everything.slices]
    without_slices = dataclasses.replace(everything, slices=())

    def gather(bucket: int, blocks: list[Columns]) -> Block:
        return without_slices.finish(cols.concat_all(blocks), starts[bucket], starts[bucket + 1])

    return [functools.partial(_fetch, task) for task in engine.group_by_key(scatter, gather)]


def _scatter(
    tagged: TaggedSlice, starts: Array, options: ReadOptions
) -> Iterator[tuple[int, Columns]]:
    for steps in tagged.read(options):
        bucket = np.asarray(np.searchsorted(starts, steps[EPISODE_NUMBER], "right")) - 1
        order = np.argsort(bucket, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(bucket[order])) + 1):
            # Rows that are left out have episode -1.
            if bucket[rows[0]] >= 0:
                yield int(bucket[rows[0]]), cols.take_all(steps, rows)


def _fetch(task: Task, options: ReadOptions) -> Iterator[Block]:
    return task()
