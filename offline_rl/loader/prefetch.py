"""Works ahead of the consumer, on threads or on a CUDA stream."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from offline_rl.core import heap
from offline_rl.execution.engines import results_in_order

T = TypeVar("T")
_END: Any = object()
THREADS = 2
# One more than there are threads, so that none of them goes to sleep between jobs.
JOBS_AHEAD = THREADS + 1


def on_threads(jobs: Iterable[Callable[[], T]]) -> Generator[T, None, None]:
    """Runs the jobs ahead on threads, and yields their results in order."""
    with heap.keeping_freed_memory:
        yield from results_in_order(_job_pool(os.getpid()), jobs, JOBS_AHEAD)


@functools.cache
def _job_pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process id, since a forked process has none of its parent's threads."""
    pool = ThreadPoolExecutor(THREADS, "offline-rl-batches")
    all_started = threading.Barrier(THREADS)
    torch_threads = torch.get_num_threads()

    def use_one_torch_thread(_: int) -> None:
        # A second team of OpenMP threads would halve the speed of the learner's. The first call
        # gives this thread its own setting.
        torch.get_num_threads()
        torch.set_num_threads(1)
        all_started.wait()

    list(pool.map(use_one_torch_thread, range(THREADS)))
    torch.set_num_threads(torch_threads)
    return pool


def in_background(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Runs a generator on a thread, one item ahead, so that at most two items exist at once."""
    pool = ThreadPoolExecutor(1, "offline-rl-feed")
    try:
        coming = pool.submit(next, items, _END)
        while (item := coming.result()) is not _END:
            coming = pool.submit(next, items, _END)
            yield item
    finally:
        with contextlib.suppress(RuntimeError):
            pool.submit(items.close)
        pool.shutdown(wait=False)


def on_side_stream(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """Builds each `BuiltBatch` on a CUDA stream of its own, while the one before trains."""
    if device.type != "cuda":
        yield from batches
        return
    side_stream = torch.cuda.Stream(device)

    def build() -> Generator[Any, None, None]:
        with torch.cuda.device(device), torch.cuda.stream(side_stream):
            for batch in batches:
                yield batch, side_stream.record_event()

    for batch, ready in in_background(build()):
        main_stream = torch.cuda.current_stream(device)
        main_stream.wait_event(ready)
        for tensor in batch.columns.values():
            tensor.record_stream(main_stream)
        yield batch
