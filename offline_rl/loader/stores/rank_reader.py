"""One learner's way through the data: which parts it reads in each pass, and in what mix."""

import collections
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from offline_rl.core.episode_arrays import Store
from offline_rl.data.blocks import Note
from offline_rl.data.source import Demand, Form, Part, numbered
from offline_rl.execution.engines import Engine
from offline_rl.loader import memory_plan as budgeting
from offline_rl.loader.batch_plan import Recipe
from offline_rl.loader.holdout import Holdout
from offline_rl.loader.memory_plan import OPEN_PARTS, Memory

_PIECES_PER_WINDOW = 2 * OPEN_PARTS
# Decoding takes several times the work of reading.
_CPUS_PER_READER = 4
FINISHED = -1


class Item(NamedTuple):
    """Steps from one group of parts, and how far the group has got with them."""

    group: int
    steps_so_far: int
    store: Store | None


@dataclasses.dataclass(frozen=True)
class Shards:
    parts: Sequence[Part]
    form: Form
    engine: Engine
    recipe: Recipe
    memory: Memory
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

    def read(self, pass_: int, taken: dict[int, int]) -> Generator[Item | Note, None, None]:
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
        finish = functools.partial(_finish, self.recipe)
        if self.engine.decodes_elsewhere or not self.recipe.decodes_without_gil:
            return self.engine.run(tasks, finish, self.readers)
        # Sending decoded frames between processes costs as much as decoding them.
        encoded = functools.partial(self.engine.run, tasks, None, self.readers)
        return Engine(self.engine.workers).run([encoded], finish)

    def _read_group(
        self,
        group: int,
        parts: dict[int, Part],
        turn: tuple[int, int],
        skipped: int,
        item_rows: int,
    ) -> Iterator[Item | Note]:
        window_rows = self.memory.window_bytes // self.memory.row_bytes
        piece_rows = max(8, min(item_rows // 2, window_rows // _PIECES_PER_WINDOW))
        open_parts = collections.deque(
            self._pieces(n, part, turn, piece_rows) for n, part in parts.items()
        )
        pending: list[Store] = []
        steps = pending_rows = 0
        while open_parts:
            piece = next(open_parts[0], None)
            if piece is None:
                open_parts.popleft()
                continue
            open_parts.rotate(-1)
            if isinstance(piece, Note):
                yield piece
                continue
            if pending and pending_rows + piece.rows > item_rows:
                yield Item(group, steps, Store.concat(pending))
                pending, pending_rows = [], 0
            steps += piece.steps
            if steps > skipped:
                pending.append(piece)
                pending_rows += piece.rows
        yield Item(group, FINISHED, Store.concat(pending) if pending else None)

    def _pieces(
        self, number: int, part: Part, turn: tuple[int, int], rows: int
    ) -> Iterator[Store | Note]:
        demand = Demand(
            self.recipe.wanted, budgeting.block_bytes(self.memory.budget // self.memory.learners)
        )
        seen = number
        for _, block in numbered(number, part, demand, self.form):
            if isinstance(block, Note):
                yield block
                continue
            if turn[1] > 1:
                positions = np.arange(seen, seen := seen + len(block))
                block = block.select(np.flatnonzero(positions % turn[1] == turn[0]))
            if len(block) and len(block := self.holdout.side(block, held_out=False)):
                yield from self.recipe.start(block).cut(rows, self.recipe.context)


def _finish(recipe: Recipe, item: Item | Note) -> Item | Note:
    if isinstance(item, Note) or item.store is None:
        return item
    return item._replace(store=recipe.finish(item.store))
