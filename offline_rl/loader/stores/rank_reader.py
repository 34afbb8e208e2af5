"""`RankReader`: which partitions one learner streams in each pass, and how it mixes them."""

import collections
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.schema import Schema
from offline_rl.data.source import Partition, ReadRequest, checked_blocks
from offline_rl.execution.engines import Engine
from offline_rl.loader import memory_plan
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.holdout import NO_HOLDOUT, Holdout
from offline_rl.loader.memory_plan import OPEN_PARTITIONS, MemoryPlan
from offline_rl.loader.samplers import make_sampler

_CHUNKS_PER_POOL = 2 * OPEN_PARTITIONS
_FEWEST_CHUNK_ROWS = 8
# Decoding takes several times the work of reading.
_CPUS_PER_READER = 4
# The progress of a group that has given all its steps.
FINISHED = -1


class StreamItem(NamedTuple):
    """Steps from one group of partitions, and how far the group has got with them."""

    group: int
    steps_so_far: int
    arrays: EpisodeArrays | None


class _EpisodeShare(NamedTuple):
    """Every `stride`-th episode of a partition, for learners that all read it."""

    offset: int = 0
    stride: int = 1


@dataclasses.dataclass(frozen=True)
class RankReader:
    """Reads and decodes one learner's episodes. In a pass, each episode goes to one learner."""

    partitions: Sequence[Partition]
    schema: Schema
    engine: Engine
    plan: BatchPlan
    memory: MemoryPlan
    holdout: Holdout = NO_HOLDOUT
    rank: int = 0
    world_size: int = 1
    # Keeps to one reading task, so that the items come in the same order in every process.
    in_order: bool = False

    @property
    def readers(self) -> int:
        """The tasks that read at once. With more than one, the items' order depends on timing."""
        if self.in_order:
            return 1
        by_cpus = self.engine.parallel_tasks // _CPUS_PER_READER
        by_partitions = len(self.partitions) // self.world_size // (OPEN_PARTITIONS // 2)
        return max(1, min(by_cpus, by_partitions))

    @property
    def item_rows(self) -> int:
        return self.memory.item_rows(self.engine.workers)

    def layout(self, seed: int) -> list[int]:
        """A saved position within a pass holds as long as these stay the same."""
        return [len(self.partitions), self.world_size, self.readers, seed]

    def read(
        self, seed: int, pass_number: int, taken: dict[int, int]
    ) -> Generator[StreamItem | ReadWarning, None, None]:
        """The decoded items of one pass, without the steps that each group has already given."""
        order = np.random.default_rng([seed, pass_number]).permutation(len(self.partitions))
        if len(self.partitions) >= 2 * self.world_size:
            order = order[self.rank :: self.world_size]
            share = _EpisodeShare()
        else:
            share = _EpisodeShare((self.rank + pass_number) % self.world_size, self.world_size)

        group_count = max(self.readers, -(-len(order) // OPEN_PARTITIONS))
        # A task is sent to another process, so it takes along only its own partitions.
        bare = dataclasses.replace(self, partitions=())
        tasks = []
        for group, numbers in enumerate(np.array_split(order, group_count)):
            skipped = taken.get(group, 0)
            if skipped != FINISHED:
                partitions = {int(number): self.partitions[number] for number in numbers}
                tasks.append(
                    functools.partial(
                        bare._read_group, group, partitions, share, skipped, self.item_rows
                    )
                )

        decode = functools.partial(_decode_item, self.plan)
        if self.engine.decodes_elsewhere or not self.plan.decodes_without_gil:
            return self.engine.run(tasks, decode, self.readers)
        # Sending decoded frames between processes costs as much as decoding them.
        encoded_items = functools.partial(self.engine.run, tasks, None, self.readers)
        return Engine(self.engine.workers).run([encoded_items], decode)

    def count_samples(self) -> int:
        """The samples in one pass, over all learners. It reads everything, and decodes nothing."""
        bare = dataclasses.replace(self, partitions=())
        tasks = [
            functools.partial(bare._count_partition, partition, self.item_rows)
            for partition in self.partitions
        ]
        return int(sum(self.engine.run(tasks)))

    def _count_partition(self, partition: Partition, item_rows: int) -> Iterator[int]:
        for chunk in self._chunks(0, partition, _EpisodeShare(), item_rows):
            if isinstance(chunk, EpisodeArrays):
                yield len(make_sampler(chunk.entries, self.plan.sample_spec, seed=0))

    def _read_group(
        self,
        group: int,
        partitions: dict[int, Partition],
        share: _EpisodeShare,
        skipped: int,
        item_rows: int,
    ) -> Iterator[StreamItem | ReadWarning]:
        """Takes a chunk from each partition in turn, and joins the chunks into items."""
        streams = [
            self._chunks(number, partition, share, item_rows)
            for number, partition in partitions.items()
        ]
        pending: list[EpisodeArrays] = []
        pending_rows = 0
        steps = 0
        for chunk in _round_robin(streams):
            if isinstance(chunk, ReadWarning):
                yield chunk
                continue
            if pending and pending_rows + chunk.rows > item_rows:
                yield StreamItem(group, steps, EpisodeArrays.concat(pending))
                pending = []
                pending_rows = 0
            steps += chunk.steps
            if steps > skipped:
                pending.append(chunk)
                pending_rows += chunk.rows
        yield StreamItem(group, FINISHED, EpisodeArrays.concat(pending) if pending else None)

    def _chunks(
        self, number: int, partition: Partition, share: _EpisodeShare, item_rows: int
    ) -> Iterator[EpisodeArrays | ReadWarning]:
        """A partition's training episodes, in chunks so small that a pool mixes many."""
        pool_rows = self.memory.pool_bytes // self.memory.row_bytes
        chunk_rows = max(_FEWEST_CHUNK_ROWS, min(item_rows // 2, pool_rows // _CHUNKS_PER_POOL))
        block_bytes = memory_plan.block_bytes(self.memory.budget // self.memory.learners)
        request = ReadRequest(self.plan.wanted, block_bytes)
        # Counting from the partition's number spreads partitions of one episode over the learners.
        episodes_seen = number
        for block in checked_blocks(partition, request, self.schema):
            if isinstance(block, ReadWarning):
                yield block
                continue
            if share.stride > 1:
                positions = episodes_seen + np.arange(len(block))
                episodes_seen += len(block)
                block = block.select(np.flatnonzero(positions % share.stride == share.offset))
            block = self.holdout.training_side(block)
            if len(block):
                yield from self.plan.to_arrays(block).cut(chunk_rows, self.plan.context)


def _round_robin(
    streams: Sequence[Iterator[EpisodeArrays | ReadWarning]],
) -> Iterator[EpisodeArrays | ReadWarning]:
    waiting = collections.deque(streams)
    while waiting:
        stream = waiting.popleft()
        chunk = next(stream, None)
        if chunk is not None:
            waiting.append(stream)
            yield chunk


def _decode_item(plan: BatchPlan, item: StreamItem | ReadWarning) -> StreamItem | ReadWarning:
    if isinstance(item, ReadWarning) or item.arrays is None:
        return item
    return item._replace(arrays=plan.decode(item.arrays))
