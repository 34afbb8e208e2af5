"""`BatchBuilder`: cuts a store's pools into batches, and gives each rank its rows of them."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from offline_rl.core.packed_rows import PackedRows
from offline_rl.loader import prefetch
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.collation import Collator, FlatBatch
from offline_rl.loader.stores.base import Cursor, Pool

# Small batches are built several at a time, since each call costs more than its copying.
_GROUP_BYTES, _MAX_GROUP_SIZE = 2**19, 16
# Large ones are built on threads if their frames have to be unpacked, which releases the GIL.
_THREADED_BYTES = 2**21


class BuiltBatch(NamedTuple):
    """A batch, and the store's cursor after it."""

    columns: FlatBatch
    cursor: Cursor


def rank_rows(batch_size: int, rank: int, world_size: int) -> range:
    """The rows of a global batch that one rank takes."""
    return range(batch_size * rank // world_size, batch_size * (rank + 1) // world_size)


class BatchBuilder:
    """Builds one rank's batches from a series of pools.

    Every batch is full but the very last: one that a pool cannot fill goes on in the next pool.
    """

    def __init__(
        self,
        plan: BatchPlan,
        batch_size: int,
        rank: int,
        world_size: int,
        device: torch.device,
        augment: bool,
    ) -> None:
        self._collate = Collator(plan, device, augment)
        self._batch_size = batch_size
        self._rank = rank
        self._world_size = world_size
        fitting_in_group = _GROUP_BYTES // (plan.sample_bytes * batch_size)
        self._group_size = max(1, min(_MAX_GROUP_SIZE, fitting_in_group))
        is_large = plan.sample_bytes * batch_size // world_size >= _THREADED_BYTES
        # A user's stage may draw from torch's global generator, which the learner seeds.
        self._may_use_threads = is_large and plan.is_built_in and device.type == "cpu"

    def batches(self, pools: Iterable[Pool]) -> Generator[BuiltBatch, None, None]:
        size = self._batch_size
        # The parts so far of a global batch that spans several pools.
        parts: list[FlatBatch] = []
        missing = size
        for pool in pools:
            position = pool.start
            while position < pool.stop:
                if not parts and position + size <= pool.stop:
                    for batch in self._whole_batches(pool, position):
                        position += size
                        yield BuiltBatch(batch, pool.cursor_at(position))
                    continue
                count = int(min(missing, pool.stop - position))
                parts.append(self._job(pool, position, count)())
                position += count
                missing -= count
                cursor = pool.cursor_at(position)
                if not missing:
                    yield BuiltBatch(self._own_rows(parts), cursor)
                    parts = []
                    missing = size
        if parts:
            yield BuiltBatch(self._own_rows(parts), cursor)

    def _whole_batches(self, pool: Pool, position: int) -> Iterator[FlatBatch]:
        """The batch at `position`, and any later ones that are collated in the same call."""
        size = self._batch_size
        rows = rank_rows(size, self._rank, self._world_size)
        if self._uses_threads(pool):
            starts = itertools.count(position, size)
            whole = itertools.takewhile(lambda start: start + size <= pool.stop, starts)
            jobs = (self._job(pool, start + rows.start, len(rows)) for start in whole)
            yield from prefetch.on_threads(jobs)
            return
        if self._world_size > 1 or self._group_size == 1 or not pool.builds_ahead:
            yield self._job(pool, position + rows.start, len(rows))()
            return
        # A resumed run builds the same groups, so that it rounds the same way.
        already_given = position // size % self._group_size
        first = position - already_given * size
        count = int(min(self._group_size * size, pool.stop - first)) // size
        group = self._job(pool, first, count * size)()
        splits = [values.split(size)[already_given:] for values in group.values()]
        for columns in zip(*splits, strict=True):
            yield dict(zip(group, columns, strict=True))

    def _uses_threads(self, pool: Pool) -> bool:
        if not (self._may_use_threads and pool.builds_ahead and torch.get_num_threads() > 1):
            return False
        return any(isinstance(column, PackedRows) for column in pool.arrays.columns.values())

    def _job(self, pool: Pool, position: int, count: int) -> Callable[[], FlatBatch]:
        """Draws the indices of `count` samples, and returns a function that collates them."""
        seeds = np.uint64(pool.noise_seed) + np.arange(position, position + count, dtype=np.uint64)
        indices = pool.sampler.indices(position, count)
        return functools.partial(self._collate, pool.arrays, indices, seeds)

    def _own_rows(self, parts: list[FlatBatch]) -> FlatBatch:
        """Joins the parts of a global batch, and returns this rank's rows."""
        batch = {name: _concat([part[name] for part in parts]) for name in parts[0]}
        size = len(next(iter(batch.values())))
        rows = rank_rows(size, self._rank, self._world_size)
        return {name: values[rows.start : rows.stop] for name, values in batch.items()}


def _concat(tensors: list[torch.Tensor]) -> torch.Tensor:
    if len(tensors) == 1:
        return tensors[0]
    if tensors[0].is_cpu:
        # In NumPy, since torch would wake its threads, which then spin while we decode.
        return torch.from_numpy(np.concatenate(tensors))
    return torch.cat(tensors)
