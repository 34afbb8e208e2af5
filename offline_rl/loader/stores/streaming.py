"""The store for data larger than memory: one pool is sampled while a second one fills."""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from offline_rl.core import heap
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.errors import warn
from offline_rl.core.randomness import mix
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.warning_log import WarningLog
from offline_rl.loader.prefetch import in_background
from offline_rl.loader.samplers import make_sampler
from offline_rl.loader.stores.array_builder import ArrayBuilder
from offline_rl.loader.stores.base import Cursor, Pool, no_samples
from offline_rl.loader.stores.rank_reader import RankReader

# A learner's share of a small dataset may be empty in one pass, but not in this many on end.
_MOST_EMPTY_PASSES = 8


@dataclasses.dataclass(frozen=True)
class _PoolStart:
    """Where in the stream a pool began to fill."""

    layout: list[int]
    pass_number: int
    # For each group of partitions, the steps of this pass that earlier pools took.
    taken: dict[int, int]
    pool_number: int

    def cursor(self, used: int) -> Cursor:
        """`used` counts the samples that were drawn from the pool."""
        return {
            "layout": self.layout,
            "pass": self.pass_number,
            "taken": [list(pair) for pair in self.taken.items()],
            "window": self.pool_number,
            "used": used,
        }

    def following(self, pass_number: int, taken: dict[int, int]) -> "_PoolStart":
        return _PoolStart(self.layout, pass_number, dict(taken), self.pool_number + 1)


class StreamingStore:
    """Pools of a bounded size. Each step is sampled `reuse` times before its pool is dropped."""

    def __init__(
        self, reader: RankReader, reuse: int = 1, warning_log: WarningLog | None = None
    ) -> None:
        self._reader = reader
        self._reuse = reuse
        self._warning_log = warning_log
        self._has_threads = False
        self._samples_per_pass: int | None = None

    @property
    def survives_fork(self) -> bool:
        return self._reader.engine.in_process and not self._has_threads

    def samples_per_pass(self) -> int:
        if self._samples_per_pass is None:
            self._samples_per_pass = self._reuse * self._reader.count_samples()
        return self._samples_per_pass

    def identity(self) -> dict[str, Any]:
        if self._reader.readers > 1:
            warn(
                f"{self._reader.readers} tasks read this stream, in no fixed order. It resumes at "
                "the start of the pool that it is in: some samples come again, and none is lost."
            )
        return {
            "store": "streamed",
            "partitions": len(self._reader.partitions),
            "readers": self._reader.readers,
            "bytes in a pool": self._reader.memory.pool_bytes,
            "rows decoded at once": self._reader.item_rows,
        }

    def pools(self, seed: int, passes: int | None, cursor: Cursor) -> Iterator[Pool]:
        self._has_threads = True
        reader = self._reader
        first, used = self._resume(seed, cursor)
        with contextlib.closing(in_background(self._fill(seed, passes, first))) as filled:
            for arrays, start in filled:
                heap.release_now_and_then()
                pool_seed = int(mix(seed, reader.rank, start.pool_number)[0])
                sampler = make_sampler(arrays.entries, reader.plan.sample_spec, pool_seed)
                stop = self._reuse * len(sampler)
                yield Pool(arrays, sampler, used, stop, pool_seed, start.cursor)
                used = 0

    def _resume(self, seed: int, cursor: Cursor) -> tuple[_PoolStart, int]:
        """The pool to begin with, and how many of its samples are already used."""
        layout = self._reader.layout(seed)
        if cursor.get("layout") != layout:
            # The partitions are shared out differently now, so the next pass begins.
            return _PoolStart(
                layout, cursor.get("pass", -1) + 1, {}, cursor.get("window", -1) + 1
            ), 0
        start = _PoolStart(layout, cursor["pass"], dict(cursor["taken"]), cursor["window"])
        fills_the_same_way = self._reader.readers == 1
        return start, cursor["used"] if fills_the_same_way else 0

    def _fill(
        self, seed: int, passes: int | None, start: _PoolStart
    ) -> Generator[tuple[EpisodeArrays, _PoolStart], None, None]:
        """Fills two builders in turn, and gives each when it is full."""
        reader = self._reader
        capacity = reader.memory.pool_bytes
        builders = itertools.cycle([ArrayBuilder(capacity), ArrayBuilder(capacity)])
        builder = next(builders)
        taken = dict(start.taken)
        empty_passes = 0
        first_pass = start.pass_number
        for pass_number in (
            itertools.count(first_pass) if passes is None else range(first_pass, passes)
        ):
            empty_passes += 1
            # Reading is the slowest thread, so it does not also copy into the pool.
            for item in in_background(reader.read(seed, pass_number, dict(taken))):
                if isinstance(item, ReadWarning):
                    self._record(item)
                    continue
                if item.arrays is not None:
                    if builder.rows and builder.nbytes + item.arrays.nbytes > capacity:
                        yield builder.build(), start
                        start = start.following(pass_number, taken)
                        builder = next(builders)
                        builder.clear()
                    builder.append(item.arrays)
                    if empty_passes and self._has_samples(item.arrays):
                        empty_passes = 0
                taken[item.group] = item.steps_so_far
            taken = {}
            if self._warning_log is not None:
                self._warning_log.report_skipped()
            if empty_passes > _MOST_EMPTY_PASSES * reader.world_size:
                raise no_samples()

            # Data that is smaller than a pool is not held in it many times over.
            holds_whole_pass = pass_number > start.pass_number or not start.taken
            if builder.rows and holds_whole_pass:
                yield builder.build(), start
                start = start.following(pass_number + 1, {})
                builder = next(builders)
                builder.clear()
        if builder.rows:
            yield builder.build(), start

    def _has_samples(self, arrays: EpisodeArrays) -> bool:
        return len(make_sampler(arrays.entries, self._reader.plan.sample_spec, seed=0)) > 0

    def _record(self, warning: ReadWarning) -> None:
        if self._warning_log is not None:
            self._warning_log.record(warning)
