"""One learner's way through the data: which parts it reads in each pass, and in what mix."""

import collections
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.source import Partition, ReadRequest, Schema, numbered
from offline_rl.execution.engines import Engine
from offline_rl.loader import memory_plan as budgeting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.holdout import Holdout
from offline_rl.loader.memory_plan import OPEN_PARTS, MemoryPlan

_PIECES_PER_WINDOW = 2 * OPEN_PARTS
# Decoding takes several times the work of reading.
_CPUS_PER_READER = 4
FINISHED = -1


class Item(NamedTuple):
    """Steps from one group of parts, and how far the group has got with them."""

    group: int
    steps_so_far: int
    arrays: EpisodeArrays | None


@dataclasses.dataclass(frozen=True)
class RankReader:
    parts: Sequence[Partition]
    schema: Schema
    engine: Engine
    batch_plan: BatchPlan
    memory: MemoryPlan
    seed: int
    holdout: Holdout = Holdout()  # noqa: RUF009
    rank: int = 0
    world: int = 1

    @property
    def readers(self) -> int:
        """With more than one, the order of the items depends on timing."""
        most = self.engine.parallel_tasks // _CPUS_PER_READER
        return max(1, min(most, len(self.parts) // self.world // (OPEN_PARTS // 2)))

    @property
    def layout(self) -> list[int]:
        """A saved position within a pass holds as long as these stay the same."""
        return [len(self.parts), self.world, self.readers, self.seed]

    def read(self, pass_: int, taken: dict[int, int]) -> Generator[Item | ReadWarning, None, None]:
        """The finished items of one pass, without those that each group has already given."""
        order = np.random.default_rng([self.seed, pass_]).permutation(len(self.parts))
        # With few parts, every learner reads them all and keeps every n-th episode.
        by_part = len(self.parts) >= 2 * self.world
        mine = order[self.rank :: self.world] if by_part else order
        groups = np.array_split(mine, max(self.readers, -(-len(mine) // OPEN_PARTS)))
        turn = (0, 1) if by_part else ((self.rank + pass_) % self.world, self.world)
        bare = dataclasses.replace(self, parts=())
        item_rows = self.memory.item_rows(self.engine.workers)
        tasks = [
            functools.partial(
                bare._read_group,
                number,
                {int(p): self.parts[p] for p in group},
                turn,
                taken.get(number, 0),
                item_rows,
            )
            for number, group in enumerate(groups)
            if taken.get(number) != FINISHED
        ]
        finish = functools.partial(_finish, self.batch_plan)
        if self.engine.decodes_elsewhere or not self.batch_plan.decodes_without_gil:
            return self.engine.run(tasks, finish, self.readers)
        # Sending decoded frames between processes costs as much as decoding them.
        encoded = functools.partial(self.engine.run, tasks, None, self.readers)
        return Engine(self.engine.workers).run([encoded], finish)

    def _read_group(
        self,
        group: int,
        parts: dict[int, Partition],
        turn: tuple[int, int],
        skipped: int,
        item_rows: int,
    ) -> Iterator[Item | ReadWarning]:
        window_rows = self.memory.window_bytes // self.memory.row_bytes
        piece_rows = max(8, min(item_rows // 2, window_rows // _PIECES_PER_WINDOW))
        open_parts = collections.deque(
            self._pieces(n, part, turn, piece_rows) for n, part in parts.items()
        )
        pending: list[EpisodeArrays] = []
        steps = pending_rows = 0
        while open_parts:
            piece = next(open_parts[0], None)
            if piece is None:
                open_parts.popleft()
                continue
            open_parts.rotate(-1)
            if isinstance(piece, ReadWarning):
                yield piece
                continue
            if pending and pending_rows + piece.rows > item_rows:
                yield Item(group, steps, EpisodeArrays.concat(pending))
                pending, pending_rows = [], 0
            steps += piece.steps
            if steps > skipped:
                pending.append(piece)
                pending_rows += piece.rows
        yield Item(group, FINISHED, EpisodeArrays.concat(pending) if pending else None)

    def _pieces(
        self, number: int, part: Partition, turn: tuple[int, int], rows: int
    ) -> Iterator[EpisodeArrays | ReadWarning]:
        request = ReadRequest(
            self.batch_plan.wanted,
            budgeting.block_bytes(self.memory.budget // self.memory.learners),
        )
        seen = number
        for _, block in numbered(number, part, request, self.schema):
            if isinstance(block, ReadWarning):
                yield block
                continue
            if turn[1] > 1:
                positions = np.arange(seen, seen := seen + len(block))
                block = block.select(np.flatnonzero(positions % turn[1] == turn[0]))
            if len(block) and len(block := self.holdout.side(block, held_out=False)):
                yield from self.batch_plan.start(block).cut(rows, self.batch_plan.context)


def _finish(batch_plan: BatchPlan, item: Item | ReadWarning) -> Item | ReadWarning:
    if isinstance(item, ReadWarning) or item.arrays is None:
        return item
    return item._replace(arrays=batch_plan.finish(item.arrays))
