"""`MemoryPlan`: whether the data is held in memory, mapped from shards, or streamed."""

import dataclasses
from typing import Literal

from offline_rl.core import memory
from offline_rl.core.episode_arrays import ENTRY
from offline_rl.core.errors import UserError, warn
from offline_rl.core.limits import format_size
from offline_rl.data.source import Source
from offline_rl.data.stats import DataSize
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.prefetch import JOBS_AHEAD

# Shares of the budget.
_INDEX_SHARE, HELD_OUT_SHARE = 0.6, 0.05
# For a stream: shares of the budget that is left after open files and batches. There are two pools.
_POOL_SHARE, _IN_FLIGHT_SHARE = 0.31, 0.33
_LARGEST_POOL_BYTES, _LARGEST_ITEM_BYTES = 2**32, 2**24
_MIN_POOL_ROWS, _MIN_ITEM_ROWS = 64, 8
_ITEMS_IN_FLIGHT = 16
# The batches in memory at once: the one in use, those built ahead, and one just freed.
_BATCHES_HELD = JOBS_AHEAD + 2
# Blocks of uneven sizes come and go, and the allocators keep about as much again as is in use.
_ALLOCATOR_SLACK = 2
# A stream takes turns between up to this many partitions.
MOST_OPEN_PARTITIONS = 32
# The buffers of an open file and of its gzip stream.
_FILE_BUFFER_BYTES = 2**19 + 2**17
# In smaller blocks, the Python overhead for each column would dominate.
_MIN_BLOCK_ROWS = 256
# An entry, and the sampler's offset for it.
_ENTRY_BYTES = ENTRY.itemsize + 8
_MAX_LEARNERS_PER_NODE = 8


def resident_bytes(plan: BatchPlan, source: Source, size: DataSize) -> int:
    return size.rows * plan.row_bytes(source.baked) + size.entries * _ENTRY_BYTES


@dataclasses.dataclass(frozen=True)
class StreamSizes:
    """How a stream divides the budget. It does not depend on the number of learners or CPUs."""

    open_partitions: int
    # How much of a file is parsed at a time.
    block_bytes: int
    # The bytes that the open files and the batches take.
    fixed_bytes: int
    # One pool, counting its frames as decoded even if they are held compressed.
    pool_bytes: int
    # The bytes that may be read but not yet in a pool, and how many rows are decoded at once.
    in_flight_bytes: int
    item_rows: int

    @staticmethod
    def of(plan: BatchPlan, source: Source, budget: int, batch_size: int) -> "StreamSizes":
        row_bytes = plan.row_bytes(source.baked) + ENTRY.itemsize
        wanted_open = min(MOST_OPEN_PARTITIONS, len(source.partitions))
        sample = source.sample
        useful_block = min(budget // 16, _MIN_BLOCK_ROWS * sample.nbytes // sample.steps)
        # `memory.block_bytes` takes a fortieth of what it is given, within its bounds.
        block_bytes = memory.block_bytes(40 * max(budget // (16 * wanted_open), useful_block))
        # A block has at least one whole episode, and is held as read, as parsed and as joined.
        block = max(block_bytes, sample.nbytes // len(sample))
        partition_bytes = _ALLOCATOR_SLACK * (_FILE_BUFFER_BYTES + 3 * block)
        affordable = memory.workspace(budget) // 2 // partition_bytes
        open_partitions = max(1, min(wanted_open, affordable))

        fixed_bytes = open_partitions * partition_bytes + _batch_bytes(plan, batch_size)
        for_steps = max(budget - fixed_bytes, budget / 2)
        in_flight_bytes = int(_IN_FLIGHT_SHARE * for_steps)
        item_bytes = min(_LARGEST_ITEM_BYTES, in_flight_bytes // _ITEMS_IN_FLIGHT)
        return StreamSizes(
            open_partitions,
            block_bytes,
            fixed_bytes,
            pool_bytes=min(_LARGEST_POOL_BYTES, int(_POOL_SHARE * for_steps)),
            in_flight_bytes=in_flight_bytes,
            item_rows=max(_MIN_ITEM_ROWS, item_bytes // row_bytes),
        )


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    """How the data is held, and about how much that takes on one node."""

    mode: Literal["resident", "mapped", "streamed"]
    budget: int
    predicted: int
    # The size of one decoded row.
    row_bytes: int
    # 0 for a stream, whose length is unknown.
    rows: int = 0
    # For mapped data: whether even its narrow columns are read from the disk.
    all_on_disk: bool = False
    stream: StreamSizes | None = None

    @staticmethod
    def choose(
        plan: BatchPlan, source: Source, size: DataSize | None, batch_size: int
    ) -> "MemoryPlan":
        """The fastest mode that fits. Data of no known size is streamed."""
        budget = source.budget
        if size is None:
            return MemoryPlan._streamed(plan, source, budget.nbytes, batch_size)
        row_bytes = plan.row_bytes(source.baked)
        resident = resident_bytes(plan, source, size)
        # Data with a size and no shards was found to fit while it was read.
        if budget.holds(resident) or not source.prepared:
            return MemoryPlan("resident", budget.nbytes, resident, row_bytes, size.rows)

        # Each learner has an index of its own. The shards are in the system's file cache.
        learners = min(budget.learners, _MAX_LEARNERS_PER_NODE)
        entry_bytes = learners * size.entries * _ENTRY_BYTES
        if 2 * entry_bytes > memory.workspace(budget.nbytes):
            return MemoryPlan._streamed(plan, source, budget.nbytes, batch_size)
        index_bytes = entry_bytes + learners * size.rows * plan.mapped_row_bytes(source.baked)
        all_on_disk = index_bytes > _INDEX_SHARE * budget.nbytes
        predicted = (entry_bytes if all_on_disk else index_bytes) + _batch_bytes(plan, batch_size)
        mapped = MemoryPlan("mapped", budget.nbytes, predicted, row_bytes, size.rows, all_on_disk)
        mapped._warn_of_overrun("the batches need")
        return mapped

    @staticmethod
    def _streamed(plan: BatchPlan, source: Source, budget: int, batch_size: int) -> "MemoryPlan":
        if source.shares:
            raise UserError(
                "A mix cannot be streamed, and this one fits neither the memory nor the cache. "
                "Make room there, or raise --memory-budget (memory_budget=)."
            )
        sizes = StreamSizes.of(plan, source, budget, batch_size)
        row_bytes = plan.row_bytes(source.baked)
        context = plan.context
        pool_rows = _MIN_POOL_ROWS + 4 * (context.before + context.after + context.ending)
        smallest_pool = pool_rows * (row_bytes + ENTRY.itemsize)
        if sizes.pool_bytes < smallest_pool:
            # Half may go to the fixed costs, and the figure is rounded when it is shown.
            enough = 2.02 * smallest_pool / _POOL_SHARE
            raise UserError(
                f"A memory budget of {format_size(budget)} is too small to stream this data. "
                f"Give at least {format_size(enough)}."
            )
        in_flight = min(sizes.in_flight_bytes, _ITEMS_IN_FLIGHT * _LARGEST_ITEM_BYTES)
        predicted = 2 * sizes.pool_bytes + in_flight + sizes.fixed_bytes
        streamed = MemoryPlan("streamed", budget, predicted, row_bytes, stream=sizes)
        streamed._warn_of_overrun("the open files and the batches need")
        return streamed

    def __str__(self) -> str:
        how = {"resident": "in memory, decoded", "mapped": "mapped from prepared shards"}
        return (
            f"{how.get(self.mode, self.mode)}; about {format_size(self.predicted)} of a budget of "
            f"{format_size(self.budget)}"
        )

    def _warn_of_overrun(self, cause: str) -> None:
        if self.predicted > self.budget:
            warn(
                f"The data takes about {format_size(self.predicted)}, more than the budget of "
                f"{format_size(self.budget)}: {cause} that much."
            )


def _batch_bytes(plan: BatchPlan, batch_size: int) -> int:
    return _BATCHES_HELD * plan.sample_bytes * batch_size
