"""`StreamReader`: the order in which a stream reads its partitions, and how it mixes them."""

import collections
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from offline_rl.core.episode_arrays import ENTRY, EpisodeArrays
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.schema import Schema
from offline_rl.data.source import Partition, ReadRequest, Source, checked_blocks
from offline_rl.execution.engines import Engine
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.holdout import NO_HOLDOUT, Holdout
from offline_rl.loader.memory_plan import MOST_OPEN_PARTITIONS, MemoryPlan, StreamSizes
from offline_rl.loader.samplers import make_sampler

_PIECES_PER_POOL = 2 * MOST_OPEN_PARTITIONS
_MIN_PIECE_ROWS = 8
_LARGEST_WHOLE_PARTITION = 2**22
# Each decoding thread has an item in hand, and two waiting.
_ITEMS_PER_WORKER = 3


class PassPosition(NamedTuple):
    """How far a pass has got: the groups of partitions that are done, and the steps of the next."""

    groups: int = 0
    steps: int = 0


class StreamItem(NamedTuple):
    """A block of steps, and the position in the pass after it."""

    progress: PassPosition
    arrays: EpisodeArrays | None


class StreamReader:
    """Gives the same items in the same order, whichever engine reads them."""

    def __init__(
        self,
        source: Source,
        plan: BatchPlan,
        memory: MemoryPlan,
        holdout: Holdout = NO_HOLDOUT,
        is_shared: bool = False,
    ) -> None:
        """`is_shared` says that the pools are passed on to other learners."""
        assert memory.stream is not None
        self.source = source
        self.plan = plan
        self.sizes: StreamSizes = memory.stream
        self.pool_rows = pool_rows = self.sizes.pool_bytes // (memory.row_bytes + ENTRY.itemsize)
        item_rows = self.sizes.item_rows
        piece_rows = max(_MIN_PIECE_ROWS, min(item_rows // 2, pool_rows // _PIECES_PER_POOL))
        request = ReadRequest(plan.wanted, self.sizes.block_bytes, memory.budget)
        self._cutter = _Cutter(plan, holdout, source.schema, request, piece_rows, item_rows)
        item_bytes = item_rows * memory.row_bytes
        workers = self.sizes.in_flight_bytes // (_ITEMS_PER_WORKER * item_bytes)
        engine = source.reading_engine
        engine.start()
        self.engine = engine.replace(queue_bytes=self.sizes.in_flight_bytes, most_threads=workers)
        # Moving decoded frames between processes costs as much as decoding them.
        needs_tasks = engine.transforms_elsewhere or not plan.decodes_without_gil(source.baked)
        self._decodes_in_tasks = needs_tasks and not engine.in_process
        # Where they have to move, they go compressed.
        self._packs = is_shared or self._decodes_in_tasks

    @property
    def group_size(self) -> int:
        """How many partitions a task interleaves. Small ones get a task each, run in parallel."""
        largest = min(_LARGEST_WHOLE_PARTITION, self.sizes.pool_bytes // _PIECES_PER_POOL)
        are_small = self.source.size / len(self.source.partitions) <= largest
        return 1 if are_small else self.sizes.open_partitions

    def layout(self, seed: int) -> list[int]:
        """The settings that must stay the same for a saved position within a pass to hold."""
        return [len(self.source.partitions), self.group_size, seed]

    def read(
        self, seed: int, pass_number: int, start: PassPosition
    ) -> Generator[StreamItem | ReadWarning, None, None]:
        """The decoded items of one pass, from `start` on."""
        partitions = self.source.partitions
        order = np.random.default_rng([seed, pass_number]).permutation(len(partitions))
        groups = np.array_split(order, -(-len(order) // self.group_size))
        tasks = []
        for number in range(start.groups, len(groups)):
            own = [partitions[index] for index in groups[number]]
            skipped = start.steps if number == start.groups else 0
            tasks.append(functools.partial(self._cutter.items, own, PassPosition(number, skipped)))
        decode = functools.partial(_decode_item, self.plan, self._packs)
        if self._decodes_in_tasks:
            yield from self.engine.run(tasks, decode)
        else:
            reading = functools.partial(self.engine.run, tasks)
            yield from Engine(self.engine.most_threads).run([reading], decode)
        if not self.engine.in_process:
            self.source.check_files()

    def count_samples(self) -> int:
        """The samples in one pass. It reads everything, and decodes nothing."""
        tasks = [functools.partial(self._cutter.count, each) for each in self.source.partitions]
        return int(sum(self.engine.run(tasks, ordered=False)))


@dataclasses.dataclass(frozen=True)
class _Cutter:
    """Cuts partitions into pieces. This is the part of a reader that each task carries."""

    plan: BatchPlan
    holdout: Holdout
    schema: Schema
    request: ReadRequest
    # The rows in a piece, kept small so that a pool mixes many pieces.
    piece_rows: int
    item_rows: int

    def count(self, partition: Partition) -> Iterator[int]:
        pieces = (each for each in self._pieces(partition) if isinstance(each, EpisodeArrays))
        yield sum(len(make_sampler(each.entries, self.plan.sample_spec, 0)) for each in pieces)

    def items(
        self, partitions: list[Partition], start: PassPosition
    ) -> Iterator[StreamItem | ReadWarning]:
        """Takes a piece from each partition in turn, and joins the pieces into items."""
        pending: list[EpisodeArrays] = []
        pending_rows = 0
        steps = 0
        for piece in _round_robin([self._pieces(partition) for partition in partitions]):
            if isinstance(piece, ReadWarning):
                yield piece
                continue
            if pending and pending_rows + piece.rows > self.item_rows:
                yield StreamItem(PassPosition(start.groups, steps), EpisodeArrays.concat(pending))
                pending = []
                pending_rows = 0
            steps += piece.steps
            if steps > start.steps:
                pending.append(piece)
                pending_rows += piece.rows
        rest = EpisodeArrays.concat(pending) if pending else None
        yield StreamItem(PassPosition(start.groups + 1), rest)

    def _pieces(self, partition: Partition) -> Iterator[EpisodeArrays | ReadWarning]:
        for block in checked_blocks(partition, self.request, self.schema):
            if isinstance(block, ReadWarning):
                yield block
                continue
            block = self.holdout.training_side(block)
            if len(block):
                yield from self.plan.to_arrays(block).cut(self.piece_rows, self.plan.context)


def _round_robin(
    streams: Sequence[Iterator[EpisodeArrays | ReadWarning]],
) -> Iterator[EpisodeArrays | ReadWarning]:
    waiting = collections.deque(streams)
    while waiting:
        stream = waiting.popleft()
        piece = next(stream, None)
        if piece is not None:
            waiting.append(stream)
            yield piece


def _decode_item(
    plan: BatchPlan, pack: bool, item: StreamItem | ReadWarning
) -> StreamItem | ReadWarning:
    if isinstance(item, ReadWarning) or item.arrays is None:
        return item
    return item._replace(arrays=plan.decode(item.arrays, pack))
