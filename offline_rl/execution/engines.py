"""The local engine, which runs reading tasks in this process. `RayEngine` has the same methods."""

import collections
import dataclasses
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

# Yields items, such as the blocks of a file.
Task = Callable[[], Iterator[Any]]
# Applied to each item, such as decoding its frames.
Transform = Callable[[Any], Any]
# `read_kwargs`, `map_batches_kwargs` and `iter_batches_kwargs`, as the user gives them.
RayOptions = Mapping[str, Mapping[str, Any]]

_MAX_THREADS = 16


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _decoding_pool(threads: int, process: int) -> ThreadPoolExecutor:
    """A cached pool, since each new thread would keep freed memory in another glibc arena.

    `process` is the pid, so that a fork, which has none of its parent's threads, gets its own.
    """
    return ThreadPoolExecutor(threads, "offline-rl-decode")


def results_in_order(
    pool: ThreadPoolExecutor, jobs: Iterable[Callable[[], Any]], ahead: int
) -> Generator[Any, None, None]:
    """Each job's result, while up to `ahead` later jobs are in the pool."""
    pending: collections.deque[Future[Any]] = collections.deque()
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


@dataclasses.dataclass(frozen=True)
class Engine:
    """Runs tasks one after another, and transforms their items on threads."""

    most_threads: int = _MAX_THREADS
    # The most bytes of finished items that may wait for the consumer.
    queue_bytes: int = 2**28
    ray_options: RayOptions = dataclasses.field(default_factory=dict)
    # Whether the tasks read files that only this node has.
    reads_here: bool = False
    # Whether the transform runs a network, and so belongs on the cluster's GPUs if it has any.
    wants_gpu: bool = False

    in_process = True

    @property
    def threads(self) -> int:
        """How many items this machine would transform at once."""
        return max(1, min(_MAX_THREADS, self.most_threads, usable_cpus()))

    @property
    def transforms_elsewhere(self) -> bool:
        """Whether to transform in other processes: there are other nodes, or the user asked."""
        return False

    def start(self) -> None:
        """Starts any worker processes. Call it first if `run` is used on a thread that will end."""

    def replace(self, **changes: Any) -> "Engine":
        return dataclasses.replace(self, **changes)

    def run(
        self, tasks: Sequence[Task], transform: Transform | None = None, ordered: bool = True
    ) -> Generator[Any, None, None]:
        """Everything that the tasks yield, passed through `transform`, which runs in parallel.

        Unless they are `ordered`, the items may come in any order.
        """
        items = (item for task in tasks for item in task())
        if transform is None:
            yield from items
            return
        pool = _decoding_pool(self.threads, os.getpid())
        jobs = (functools.partial(transform, item) for item in items)
        yield from results_in_order(pool, jobs, ahead=2 * self.threads)
