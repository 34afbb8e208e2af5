"""Where reading runs: in this process, or on ray.data. Both run the same functions."""

import collections
import dataclasses
import functools
import importlib.util
import os
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from offline_rl.core.errors import UserError, import_ray, require_choice
from offline_rl.data.blocks import Block, ReadOptions
from offline_rl.data.stitching.gathering import Assembly

Task = Callable[[], Iterator[Any]]
Then = Callable[[Any], Any] | None
# Starting Ray takes about as long as reading this much in-process.
_SMALL_INPUT_BYTES = 2**30


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@functools.cache
def _decoding_pool(threads: int, process: int) -> ThreadPoolExecutor:
    """It lasts: new threads would each leave freed frames in another of glibc's arenas.

    A forked process has none of its parent's threads, and so gets its own.
    """
    return ThreadPoolExecutor(threads, "offline-rl-decode")


@dataclasses.dataclass(frozen=True)
class Engine:
    """Runs tasks in this process. The Ray engine overrides both methods."""

    cpus: float | None = None
    # The most that finished work may occupy while it waits to be taken.
    queue_bytes: int = 2**28
    # For those who tune: `read_kwargs`, `map_batches_kwargs` and `iter_batches_kwargs`.
    ray_options: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    in_process = True

    @property
    def parallel_tasks(self) -> int:
        return 1

    @property
    def workers(self) -> int:
        """How many items are decoded at once."""
        return max(1, min(16, int(self.cpus or usable_cpus())))

    @property
    def decodes_elsewhere(self) -> bool:
        """Whether there are CPUs that this process's threads cannot reach, or the user says so."""
        return False

    def within(self, queue_bytes: int) -> "Engine":
        return dataclasses.replace(self, queue_bytes=queue_bytes)

    def run(
        self, tasks: Sequence[Task], then: Then = None, readers: int | None = None
    ) -> Generator[Any, None, None]:
        """Everything that the tasks yield, passed through `then`, which runs in parallel.

        `readers` limits how many tasks run at once. With more than one, items come in any order.
        """
        items = (item for task in tasks for item in task())
        if then is None:
            yield from items
            return
        threads = self.workers
        pending: collections.deque[Future[Any]] = collections.deque()
        pool = _decoding_pool(threads, os.getpid())
        try:
            for item in items:
                pending.append(pool.submit(then, item))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def shuffle(
        self, everything: Assembly, buckets: int, options: ReadOptions
    ) -> list[Callable[[ReadOptions], Iterator[Block]]]:
        """Parts for episodes whose rows are scattered. Here the rows wait in memory."""
        return [everything]


def check_ray_options(options: Mapping[str, Mapping[str, Any]]) -> None:
    groups = ("read_kwargs", "map_batches_kwargs", "iter_batches_kwargs")
    for group, settings in options.items():
        require_choice("A key of ray_options", group, *groups)
        for name in {"batch_format", "local_shuffle_buffer_size", "drop_last"} & set(settings):
            raise UserError(
                f"ray_options cannot set {name}: every block has to arrive as it was read, and "
                "the shuffling comes later. Leave it out."
            )


def choose(name: str, size: int, ray_options: Mapping[str, Mapping[str, Any]]) -> Engine:
    require_choice("engine", name, "auto", "local", "ray")
    if name == "auto":
        large = size > _SMALL_INPUT_BYTES or ray_options
        name = "ray" if large and importlib.util.find_spec("ray") else "local"
    if name == "local":
        return Engine()
    import_ray()
    from offline_rl.execution.ray_engine import RayEngine

    return RayEngine(ray_options=ray_options)
