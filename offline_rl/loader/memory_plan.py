"""`MemoryPlan`: whether the data stays in memory, and how streaming divides the budget."""

import dataclasses
from pathlib import Path
from typing import Literal

import psutil

from offline_rl.core.episode_arrays import ENTRY
from offline_rl.core.errors import UserError, warn
from offline_rl.core.limits import format_size, parse_size
from offline_rl.data.source import ReadRequest, Source
from offline_rl.data.stats import DataSize
from offline_rl.loader.batch_plan import BatchPlan

# Shares of the budget.
_RESIDENT_SHARE, HELD_OUT_SHARE = 0.85, 0.05
# When streaming, shares of what open files and batches leave of it. There are two pools.
_POOL_SHARE, _IN_FLIGHT_SHARE = 0.31, 0.33
_LARGEST_POOL_BYTES, _LARGEST_ITEM_BYTES = 2**32, 2**24
_FEWEST_POOL_ROWS, _FEWEST_ITEM_ROWS = 64, 8
# The one in use, the next, the parts of one that spans two pools, and a freed one.
_BATCHES_HELD = 4
# Blocks of uneven sizes come and go, and the allocators keep about as much again as is in use.
_ALLOCATOR_SLACK = 2
# A reader takes turns between up to this many partitions.
OPEN_PARTITIONS = 32
# The buffers of an open file and of its gzip stream.
_FILE_BUFFER_BYTES = 2**19 + 2**17
# An entry, and the sampler's offset for it.
_INDEX_BYTES = ENTRY.itemsize + 8


def budget_bytes(budget: int | str | None) -> int:
    """The default is half of this machine's memory, or of its container's."""
    if budget is not None:
        return parse_size(budget)
    total = int(psutil.virtual_memory().total)
    cgroup_limit = Path("/sys/fs/cgroup/memory.max")
    if cgroup_limit.exists() and (text := cgroup_limit.read_text().strip()).isdigit():
        total = min(total, int(text))
    return total // 2


def block_bytes(budget: int) -> int:
    """How much of a file to parse at a time."""
    return max(2**14, min(ReadRequest.block_bytes, budget // 512))


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """How the data is held: in memory with its images decoded or encoded, or streamed."""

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
    def choose(
        plan: BatchPlan,
        source: Source,
        size: DataSize | None,
        budget: int,
        batch_size: int,
        learners: int = 1,
        copies: int = 1,
    ) -> "MemoryPlan":
        """The fastest mode that fits. Data of no known size is streamed.

        `copies` is 2 where resident data is loaded and then moved to shared memory.
        """
        row_bytes = plan.working_row_bytes + ENTRY.itemsize
        if size is not None:
            room = _RESIDENT_SHARE * budget
            index_bytes = size.entries * _INDEX_BYTES
            decoded_bytes = size.rows * plan.row_bytes + index_bytes
            if copies * decoded_bytes <= room:
                return MemoryPlan("decoded", budget, row_bytes, decoded_bytes)
            # Encoded blocks are joined into one array, so they are held twice for a moment.
            encoded_bytes = size.nbytes + index_bytes
            if plan.is_encoded and 2 * encoded_bytes <= room:
                return MemoryPlan("encoded", budget, row_bytes, encoded_bytes)
        batch_bytes = _BATCHES_HELD * plan.sample_bytes * batch_size // learners
        memory = MemoryPlan(
            "streamed",
            budget,
            row_bytes,
            learners=learners,
            fixed_bytes=_open_file_bytes(source, budget, learners) + batch_bytes,
            workers=source.engine.workers,
        )
        memory._check_streaming(plan)
        return memory

    @property
    def predicted(self) -> int:
        """The bytes that the data will take on one node."""
        if self.mode != "streamed":
            return self.resident_bytes
        item_bytes = self.item_rows(self.workers) * self.row_bytes
        in_flight = item_bytes * _items_held(self.workers)
        return self.learners * (2 * self.pool_bytes + in_flight + self.fixed_bytes)

    @property
    def pool_bytes(self) -> int:
        return min(_LARGEST_POOL_BYTES, int(_POOL_SHARE * self._bytes_for_steps))

    @property
    def in_flight_bytes(self) -> int:
        """What may be on its way from the files to a pool."""
        return int(_IN_FLIGHT_SHARE * self._bytes_for_steps)

    def item_rows(self, workers: int) -> int:
        """How many rows one worker decodes at a time."""
        item_bytes = min(_LARGEST_ITEM_BYTES, self.in_flight_bytes // _items_held(workers))
        return max(_FEWEST_ITEM_ROWS, item_bytes // self.row_bytes)

    def __str__(self) -> str:
        how = "streamed" if self.mode == "streamed" else f"in memory, {self.mode}"
        return (
            f"{how}; about {format_size(self.predicted)} of a budget of {format_size(self.budget)}"
        )

    @property
    def _bytes_for_steps(self) -> float:
        """One learner's share without its fixed costs, but never less than half of it."""
        share = self.budget / self.learners
        return max(share - self.fixed_bytes, share / 2)

    def _check_streaming(self, plan: BatchPlan) -> None:
        context = plan.context
        pool_rows = _FEWEST_POOL_ROWS + 4 * (context.before + context.after + context.ending)
        smallest_pool = pool_rows * self.row_bytes
        if self.pool_bytes < smallest_pool:
            # Half may go to the fixed costs, and the figure is rounded when it is shown.
            enough = 2.02 * smallest_pool * self.learners / _POOL_SHARE
            raise UserError(
                f"A memory budget of {format_size(self.budget)} is too small to stream this data. "
                f"Give at least {format_size(enough)}."
            )
        if self.predicted > self.budget:
            warn(
                f"Streaming takes about {format_size(self.predicted)}, more than the budget of "
                f"{format_size(self.budget)}: the open files and the batches need that much."
            )


def _open_file_bytes(source: Source, budget: int, learners: int) -> int:
    """What one learner's open partitions take."""
    # A block has at least one whole episode, and is held as read, as parsed and as joined.
    episode_bytes = source.sample.nbytes // len(source.sample)
    block = max(block_bytes(budget // learners), episode_bytes)
    open_partitions = min(OPEN_PARTITIONS, -(-len(source.partitions) // learners))
    return _ALLOCATOR_SLACK * open_partitions * (_FILE_BUFFER_BYTES + 3 * block)


def _items_held(workers: int) -> int:
    """Two wait for each worker. On Ray each has a third on its heap, and a few are on their way."""
    return 3 * workers + 4
