"""The local engine, which runs reading tasks in this process. `RayEngine` has the same methods."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# Yields items, such as the blocks of a file.
Task = Callable[[], Iterator[Any]]
# Applied to each item, such as decoding its frames.
Transform = Callable[[Any], Any]
# `read_kwargs`, `map_batches_kwargs` and `iter_batches_kwargs`, as the user gives them.
RayOptions = Mapping[str, Mapping[str, Any]]

_MOST_THREADS = 16


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _decoding_pool(threads: int, process: int) -> ThreadPoolExecutor:
    """One lasting pool: new threads would each leave freed frames in another of glibc's arenas.

    A forked process has none of its parent's threads, and so gets its own.
    """
    return ThreadPoolExecutor(threads, "offline-rl-decode")


@dataclasses.dataclass(frozen=True)
class Engine:
    """Runs tasks one after another, and transforms their items on threads."""

    cpus: float | None = None
    # The most that finished work may occupy while it waits to be taken.
    queue_bytes: int = 2**28
    ray_options: RayOptions = dataclasses.field(default_factory=dict)

    in_process = True

    @property
    def parallel_tasks(self) -> int:
        return 1

    @property
    def workers(self) -> int:
        """How many items are transformed at once."""
        return max(1, min(_MOST_THREADS, int(self.cpus or usable_cpus())))

    @property
    def decodes_elsewhere(self) -> bool:
        """Whether decoding belongs in other processes rather than on this one's threads."""
        return False

    def with_queue(self, queue_bytes: int) -> "Engine":
        return dataclasses.replace(self, queue_bytes=queue_bytes)

    def run(
        self, tasks: Sequence[Task], transform: Transform | None = None, readers: int | None = None
    ) -> Generator[Any, None, None]:
        """Everything that the tasks yield, passed through `transform`, which runs in parallel.

        `readers` limits how many tasks run at once. With more than one, items come in any order.
        """
        items = (item for task in tasks for item in task())
        if transform is None:
            yield from items
            return
        pool = _decoding_pool(self.workers, os.getpid())
        most_pending = 2 * self.workers
        pending: collections.deque[Future[Any]] = collections.deque()
        try:
            for item in items:
                pending.append(pool.submit(transform, item))
                if len(pending) > most_pending:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def group_by_key(
        self, tasks: Sequence[Task], combine: Callable[[int, list[Any]], Any]
    ) -> list[Task]:
        """Shuffles the tasks' `(key, item)` pairs. The new tasks yield `combine(key, items)`."""
        raise NotImplementedError("Only Ray can spill a shuffle to disk.")
