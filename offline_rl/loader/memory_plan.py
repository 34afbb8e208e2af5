"""Divides the memory budget, and decides whether the data stays in memory."""

import dataclasses
from pathlib import Path
from typing import Literal

import psutil

from offline_rl.core.episode_arrays import ENTRY
from offline_rl.core.errors import UserError, warn
from offline_rl.core.limits import format_size, parse_size
from offline_rl.data.source import ReadRequest, Source
from offline_rl.data.stats import Size
from offline_rl.loader.batch_plan import BatchPlan

# Shares of the budget, or when streaming, of what open files and batches leave of it.
_RESIDENT, _WINDOW, _IN_FLIGHT, HELD_OUT = 0.85, 0.31, 0.33, 0.05
_LARGEST_WINDOW, _LARGEST_ITEM = 2**32, 2**24
_FEWEST_WINDOW_ROWS = 64
# The one in use, the next, the parts of one that spans two buffers, and a freed one.
_BATCHES_HELD = 4
# Blocks of uneven sizes come and go, and the allocators keep about as much again as is in use.
_ALLOCATOR_SLACK = 2
# A reader takes turns between up to this many parts. Each has buffers for its file and for gzip.
OPEN_PARTS, _FILE_BUFFER_BYTES = 32, 2**19 + 2**17


def budget_bytes(budget: int | str | None) -> int:
    """The default is half of this machine's memory, or of its container's."""
    if budget is not None:
        return parse_size(budget)
    limit = Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    total = psutil.virtual_memory().total
    return int(min(total, int(text) if text.isdigit() else total) // 2)


def block_bytes(budget: int) -> int:
    """How much of a file to parse at a time."""
    return max(2**14, min(ReadRequest.block_bytes, budget // 512))


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    mode: Literal["decoded", "encoded", "streamed"]
    # For one node.
    budget: int
    row_bytes: int
    resident_bytes: int = 0
    # Learners on a node share resident data, and divide the budget when they stream.
    learners: int = 1
    # For each learner: what its open files and batches take, and how many items it decodes at once.
    fixed_bytes: int = 0
    workers: int = 1

    @staticmethod
    def plan(
        batch_plan: BatchPlan,
        source: Source,
        size: Size | None,
        budget: int,
        batch_size: int,
        learners: int = 1,
        copies: int = 1,
    ) -> "MemoryPlan":
        """Data of no known size is streamed.

        `copies` is 2 where resident data is loaded and then moved to shared memory.
        """
        row_bytes = batch_plan.working_row_bytes + ENTRY.itemsize
        if size is not None:
            entries = size.entries * (ENTRY.itemsize + 8)
            decoded = size.rows * batch_plan.row_bytes + entries
            if copies * decoded <= _RESIDENT * budget:
                return MemoryPlan("decoded", budget, row_bytes, decoded)
            # Encoded blocks are joined into one array, so they are held twice for a moment.
            if batch_plan.is_encoded and 2 * (size.nbytes + entries) <= _RESIDENT * budget:
                return MemoryPlan("encoded", budget, row_bytes, size.nbytes + entries)
        # A block has at least one whole episode, and is held as read, as parsed and as joined.
        block = max(block_bytes(budget // learners), source.sample.nbytes // len(source.sample))
        open_parts = min(OPEN_PARTS, -(-len(source.parts) // learners))
        reading = _ALLOCATOR_SLACK * open_parts * (_FILE_BUFFER_BYTES + 3 * block)
        fixed = reading + _BATCHES_HELD * batch_plan.sample_bytes * batch_size // learners
        memory = MemoryPlan(
            "streamed", budget, row_bytes, 0, learners, fixed, source.engine.workers
        )
        context = batch_plan.context
        needed = _FEWEST_WINDOW_ROWS + 4 * (context.before + context.after + context.ending)
        if memory.window_bytes < needed * row_bytes:
            raise UserError(
                f"A memory budget of {format_size(budget)} is too small to stream this data. "
                f"Give at least {format_size(2.02 * needed * row_bytes * learners / _WINDOW)}."
            )
        if memory.predicted > budget:
            warn(
                f"Streaming takes about {format_size(memory.predicted)}, more than the budget of "
                f"{format_size(budget)}: the open files and the batches need that much."
            )
        return memory

    @property
    def predicted(self) -> int:
        if self.mode != "streamed":
            return self.resident_bytes
        in_flight = self.item_rows(self.workers) * self.row_bytes * _items_held(self.workers)
        return self.learners * (2 * self.window_bytes + in_flight + self.fixed_bytes)

    @property
    def _for_steps(self) -> float:
        """A budget that would go mostly to the fixed costs is overrun, with a warning."""
        share = self.budget / self.learners
        return max(share - self.fixed_bytes, share / 2)

    @property
    def window_bytes(self) -> int:
        return min(_LARGEST_WINDOW, int(_WINDOW * self._for_steps))

    @property
    def in_flight_bytes(self) -> int:
        return int(_IN_FLIGHT * self._for_steps)

    def item_rows(self, workers: int) -> int:
        """How many rows one worker decodes at a time."""
        item_bytes = min(_LARGEST_ITEM, self.in_flight_bytes // _items_held(workers))
        return max(8, item_bytes // self.row_bytes)

    def __str__(self) -> str:
        how = "streamed" if self.mode == "streamed" else f"in memory, {self.mode}"
        return (
            f"{how}; about {format_size(self.predicted)} of a budget of {format_size(self.budget)}"
        )


def _items_held(workers: int) -> int:
    """Two wait for each worker. On Ray each has a third on its heap, and a few are on their way."""
    return 3 * workers + 4
