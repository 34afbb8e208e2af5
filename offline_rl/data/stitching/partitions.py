"""Groups slices into partitions: units of work that each give whole episodes.

Which episodes a partition has follows from the data alone, so that another run can finish what one
began to prepare. The budget and the engine decide only how a partition's rows are gathered.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core import memory
from offline_rl.core.columns import Columns
from offline_rl.core.memory import Budget
from offline_rl.core.specs import Array
from offline_rl.data import pictures
from offline_rl.data.bad_records import skipping
from offline_rl.data.blocks import Block, BlockReader, FileSlice, ReadWarning, merge_small
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.stitching.gathering import EPISODE_NUMBER, EpisodeGatherer, TaggedSlice
from offline_rl.data.stitching.indexing import TableReader
from offline_rl.data.stitching.keeping import BlockFiles, BlockKeeper
from offline_rl.data.stitching.settling import read_tables
from offline_rl.data.stitching.stitcher import Stitched
from offline_rl.execution.engines import Engine

# Rows count as scattered once reading by partition would read the data this many times.
_MOST_REREADING = 3
# Rows are held as read, as joined and as put in order.
_GATHERING_COPIES = 3
# Scattered rows are sorted into files of the larger of these sizes that the budget allows.
_SMALL_BUCKET_BYTES = 2**24
_LARGE_BUCKET_BYTES = 2**26
# Scattered rows make one partition if their files take up to `_SINGLE_PARTITION_BYTES`, and
# otherwise one for every `_PARTITION_BYTES`.
_SINGLE_PARTITION_BYTES = 2**28
_PARTITION_BYTES = 2**26


@dataclasses.dataclass
class PartitionPlan:
    readers: list[BlockReader] = dataclasses.field(default_factory=list)
    # For each reader. Those of tables have what the first pass settled.
    options: list[ReadOptions] = dataclasses.field(default_factory=list)
    # As `Contents.extents`.
    extents: list[int] = dataclasses.field(default_factory=list)
    reading: Reading = dataclasses.field(default_factory=Reading)
    warnings: list[ReadWarning] = dataclasses.field(default_factory=list)
    table_readers: list[TableReader] = dataclasses.field(default_factory=list)
    # As `Contents.counts`.
    counts: list[int | None] = dataclasses.field(default_factory=list)
    # Whether the readers use files that only this node has.
    reads_here: bool = False

    def release(self) -> None:
        """Frees the blocks that were kept from the first pass."""
        for reader in self.table_readers:
            reader.kept = None


def plan_partitions(
    slices: Sequence[FileSlice], options: ReadOptions, engine: Engine, budget: Budget
) -> PartitionPlan:
    block_bytes = memory.block_bytes(budget.nbytes)
    options = options.replace(budget=budget.nbytes, block_bytes=block_bytes)
    tables = [each for each in slices if not each.whole_episodes]
    others = [each for each in slices if each.whole_episodes]
    plan = PartitionPlan()
    if tables:
        keeper = BlockKeeper(budget, engine.in_process)
        stitched = read_tables(tables, options, engine, keeper)
        plan = _plan_tables(stitched, engine, budget)
        plan.readers = pictures.loading(plan.readers, stitched.reading, tables)
        plan.options = [stitched.options] * len(plan.readers)
        plan.counts = _counts(stitched, plan.extents)
    plan.counts += [None if _may_drop_episodes(options) else each.episodes for each in others]
    plan.options += [options] * len(others)
    plan.readers += [functools.partial(_merged_blocks, each.read) for each in others]
    plan.extents += [1] * len(others)
    plan.reading = Reading.merge([plan.reading, *(_unanswered(each, options) for each in others)])
    return plan


def _may_drop_episodes(options: ReadOptions) -> bool:
    return options.skip_bad or bool(options.shift)


def _counts(stitched: Stitched, extents: list[int]) -> list[int | None]:
    """Each partition's number of episodes, or None if shaping may still cut or drop episodes."""
    gatherer = stitched.gatherer
    if gatherer is None:
        return []
    is_as_linked = gatherer.shaper.ordered and gatherer.shaper.cut_at is None
    is_as_linked &= not gatherer.episodes["drops_first_row"].any()
    is_known = is_as_linked and not _may_drop_episodes(stitched.options)
    return [extent if is_known else None for extent in extents]


def _unanswered(whole_episodes: FileSlice, options: ReadOptions) -> Reading:
    """A slice's reading, with the questions that are still open under these options.

    Files that we wrote keep their source's questions. Only those about ends can still be answered,
    with `ends` or `time_limit`.
    """
    reading = whole_episodes.reading
    if not reading.questions:
        return reading
    questions = []
    for question in reading.questions:
        if question.doubt != "ends" or (options.ends == "auto" and options.time_limit is None):
            problem = (
                f"{question.problem}. The flags below are for that file, which this data is from"
            )
            questions.append(dataclasses.replace(question, problem=problem))
    return dataclasses.replace(reading, questions=tuple(questions))


def _merged_blocks(read: BlockReader, options: ReadOptions) -> Iterator[Block]:
    return merge_small(skipping(read(options), options), options.block_bytes)


def _plan_tables(stitched: Stitched, engine: Engine, budget: Budget) -> PartitionPlan:
    index, options, slices = stitched.index, stitched.options, stitched.index.slices
    plan = PartitionPlan([], [], [], stitched.reading, stitched.warnings, index.readers)
    plan.reads_here = index.has_spilled
    everything = stitched.gatherer
    if everything is None:
        return plan
    nbytes = index.nbytes
    bytes_a_row = _GATHERING_COPIES * nbytes / sum(each.rows for each in everything.slices)
    number = everything.episodes["rows"].argmax()
    longest = int(everything.episodes["rows"][number])
    name = next(each.name for each in everything.slices if number in each.episode)
    memory.require(
        longest * bytes_a_row,
        budget.nbytes,
        f"{name}: an episode of {longest:,} rows",
        ", or cut the episodes with --time-limit if they are unmarked",
    )
    gatherers = _by_first_slice(everything)
    starts = np.array([each.first for each in gatherers])
    if not gatherers:
        size = sum(each.size for each in slices)
        count = 1 if size <= _SINGLE_PARTITION_BYTES else math.ceil(size / _PARTITION_BYTES)
        starts = _even_starts(everything, count)
        gatherers = [everything] if count == 1 and engine.in_process else []
    plan.extents = np.diff(starts, append=len(everything.episodes)).tolist()

    room = memory.workspace(budget.nbytes)
    if gatherers and _most_rows_waiting(everything) * bytes_a_row <= room:
        plan.readers = list(gatherers)
        return plan
    is_roomy = room > 4 * _GATHERING_COPIES * _LARGE_BUCKET_BYTES
    buckets = math.ceil(nbytes / (_LARGE_BUCKET_BYTES if is_roomy else _SMALL_BUCKET_BYTES))
    reading_engine = engine.replace(reads_here=engine.reads_here or plan.reads_here)
    plan.readers = _sorted_on_disk(everything, starts, buckets, options, reading_engine)
    plan.reads_here = True
    return plan


def _even_starts(everything: EpisodeGatherer, count: int) -> Array:
    """The first episode of each of up to `count` groups with about equally many rows."""
    rows_before = cols.offsets_of(everything.episodes["rows"])
    group = rows_before[:-1] * count // rows_before[-1]
    return np.flatnonzero(np.diff(group, prepend=-1))


def _most_rows_waiting(everything: EpisodeGatherer) -> int:
    """The most rows held at once, waiting for their episode or an earlier one to be complete."""
    # One more, for the rows that are left out.
    ends = np.zeros(len(everything.episodes) + 1, np.int64)
    rows_read = 0
    for tagged in everything.slices:
        stops = rows_read + np.cumsum(tagged.stretches["length"], dtype=np.int64)
        np.maximum.at(ends, tagged.episode[tagged.stretches["segment"]], stops)
        rows_read += tagged.rows
    rows_given = cols.offsets_of(everything.episodes["rows"])[:-1]
    return int((np.maximum.accumulate(ends[:-1]) - rows_given).max())


def _by_first_slice(everything: EpisodeGatherer) -> list[EpisodeGatherer]:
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


def _sorted_on_disk(
    everything: EpisodeGatherer,
    partition_starts: Array,
    buckets: int,
    options: ReadOptions,
    engine: Engine,
) -> list[BlockReader]:
    """Writes each row to the file of its episode's bucket. A partition reads its own in turn."""
    starts = np.union1d(partition_starts, _even_starts(everything, buckets))
    starts = np.append(starts, len(everything.episodes))
    scatter = [functools.partial(_scatter, each, starts, options) for each in everything.slices]
    files = BlockFiles("rows sorted by episode")
    for bucket, steps in engine.run(scatter, ordered=False):
        files.append(bucket, steps)
    by_partition: list[dict[int, EpisodeGatherer]] = [{} for _ in partition_starts]
    for bucket, (start, stop) in enumerate(itertools.pairwise(starts.tolist())):
        gatherer = EpisodeGatherer((), start, everything.episodes[start:stop], everything.shaper)
        by_partition[np.searchsorted(partition_starts, start, "right") - 1][bucket] = gatherer
    return [functools.partial(_read_buckets, files, gatherers) for gatherers in by_partition]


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


def _read_buckets(
    files: BlockFiles, gatherers: dict[int, EpisodeGatherer], options: ReadOptions
) -> Iterator[Block]:
    for bucket, gatherer in gatherers.items():
        yield gatherer.finish(cols.concat_all(list(files.read(bucket))), 0, len(gatherer.episodes))
