"""The store for data that is not kept on disk: one pool is sampled while a second one fills."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator
from typing import Any

from offline_rl.core import heap
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.randomness import mix
from offline_rl.data.blocks import ReadWarning
from offline_rl.loader.prefetch import in_background
from offline_rl.loader.samplers import make_sampler
from offline_rl.loader.stores.array_builder import ArrayBuilder
from offline_rl.loader.stores.base import Cursor, Pool, no_samples
from offline_rl.loader.stores.stream_reader import PassPosition, StreamReader

# Runs a generator ahead of its consumer: on a thread, or on one learner for all of its node.
Feeder = Callable[[Generator[Any, None, None]], Generator[Any, None, None]]


@dataclasses.dataclass(frozen=True)
class _PoolStart:
    """Where in the stream a pool began to fill."""

    layout: list[int]
    pass_number: int
    progress: PassPosition
    pool_number: int

    def cursor(self, used: int) -> Cursor:
        """`used` counts the samples that were drawn from the pool."""
        return {
            "order": self.layout,
            "pass": self.pass_number,
            "progress": list(self.progress),
            "window": self.pool_number,
            "used": used,
        }

    def following(self, pass_number: int, progress: PassPosition) -> "_PoolStart":
        return _PoolStart(self.layout, pass_number, progress, self.pool_number + 1)


class StreamingStore:
    """Pools of a bounded size. Each step is sampled `reuse` times before its pool is dropped."""

    def __init__(self, reader: StreamReader, reuse: int = 1, feed: Feeder = in_background) -> None:
        self._reader = reader
        self._reuse = reuse
        self._feed = feed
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
        return {
            "store": "streamed",
            "partitions": len(self._reader.source.partitions),
            "bytes in a pool": self._reader.sizes.pool_bytes,
            "rows decoded at once": self._reader.sizes.item_rows,
        }

    def pools(self, seed: int, passes: int | None, cursor: Cursor) -> Iterator[Pool]:
        self._has_threads = True
        first, used = self._resume(seed, cursor)
        with contextlib.closing(self._feed(self._fill(seed, passes, first))) as filled:
            for arrays, start in filled:
                heap.release_now_and_then()
                pool_seed = int(mix(seed, start.pool_number)[0])
                sampler = make_sampler(arrays.entries, self._reader.plan.sample_spec, pool_seed)
                stop = self._reuse * len(sampler)
                yield Pool(arrays, sampler, used, stop, pool_seed, start.cursor)
                used = 0

    def _resume(self, seed: int, cursor: Cursor) -> tuple[_PoolStart, int]:
        """The pool to begin with, and how many of its samples are already used."""
        layout = self._reader.layout(seed)
        if cursor.get("order") != layout:
            # The cursor is empty, or was saved with another layout, so start the next pass.
            next_pass = cursor.get("pass", -1) + 1
            return _PoolStart(layout, next_pass, PassPosition(), cursor.get("window", -1) + 1), 0
        progress = PassPosition(*cursor["progress"])
        return _PoolStart(layout, cursor["pass"], progress, cursor["window"]), cursor["used"]

    def _fill(
        self, seed: int, passes: int | None, start: _PoolStart
    ) -> Generator[tuple[EpisodeArrays, _PoolStart], None, None]:
        """Fills two builders in turn, and gives each when it is full."""
        reader = self._reader
        warnings = reader.source.warnings
        builders = itertools.cycle([ArrayBuilder(reader.pool_rows), ArrayBuilder(reader.pool_rows)])
        pool = next(builders)
        progress = start.progress
        numbers = itertools.count() if passes is None else range(passes)
        for pass_number in itertools.islice(numbers, start.pass_number, None):
            # A pass that is resumed part way may have no samples left, which is no error.
            has_samples = progress != PassPosition()
            # Reading is the slowest thread, so it does not also copy into the pool.
            for item in in_background(reader.read(seed, pass_number, progress)):
                if isinstance(item, ReadWarning):
                    warnings.record(item)
                    continue
                if item.arrays is not None:
                    if pool.rows and pool.rows + item.arrays.rows > reader.pool_rows:
                        yield pool.build(), start
                        start = start.following(pass_number, progress)
                        pool = next(builders).cleared()
                    pool.append(item.arrays)
                    has_samples = has_samples or self._has_samples(item.arrays)
                progress = item.progress
            progress = PassPosition()
            warnings.report_skipped()
            if not has_samples:
                raise no_samples()

            # Yield a pool that spans a whole pass, or small data would fill it many times over.
            holds_whole_pass = pass_number > start.pass_number or start.progress == PassPosition()
            if pool.rows and holds_whole_pass:
                yield pool.build(), start
                start = start.following(pass_number + 1, progress)
                pool = next(builders).cleared()
        if pool.rows:
            yield pool.build(), start

    def _has_samples(self, arrays: EpisodeArrays) -> bool:
        return len(make_sampler(arrays.entries, self._reader.plan.sample_spec, seed=0)) > 0
