"""The OpenMP threads that torch computes on: running our kernels there, and how they wait.

Between operations they busy-wait, which is fastest while each has a core. Beside another busy
process, that takes CPU time from the threads that have work. Nothing here changes any result.
"""

import contextlib
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

_CHECK_EVERY_SECONDS = 0.25
# The threads stop spinning once they are short of more than this many cores.
_TOLERATED_SHORTAGE = 0.3
# With fewer cores available than this, our kernels run on one thread.
_MIN_CORES_FOR_TEAM = 1.5

_works_alone = False


@functools.cache
def _library() -> ctypes.CDLL | None:
    """The runtime that torch has loaded. On macOS it is private to torch."""
    process = ctypes.CDLL(None)
    return process if hasattr(process, "GOMP_parallel") else None


def on_team(function: Callable[[Any], None], argument: Any, threads: int) -> None:
    """Calls a C function on each of torch's threads. A second pool would compete with those."""
    library = _library()
    if library and threads > 1 and not _works_alone:
        library.GOMP_parallel(function, argument, threads, 0)
    else:
        function(argument)


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """Keeps torch's work on the calling thread. `torch.set_num_threads` would empty its caches."""
    library = _library()
    if library is None:
        yield
        return
    threads = library.omp_get_max_threads()
    library.omp_set_num_threads(1)
    try:
        yield
    finally:
        library.omp_set_num_threads(threads)


class SpinControl:
    """Has the threads sleep between operations, for as long as other processes want their cores."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self.applies = threads > 1 and _library() is not None and hasattr(os, "sched_getaffinity")
        self._cpus = os.sched_getaffinity(0) if self.applies else set()
        self._checked_at = time.monotonic()
        self._available = self._available_seconds()
        # While the threads sleep: setting this makes them spin again.
        self._resume_spinning: threading.Event | None = None

    def adapt(self) -> None:
        """Adapts the threads to the cores that are free. Most calls return at once."""
        now = time.monotonic()
        if not self.applies or now < self._checked_at + _CHECK_EVERY_SECONDS:
            return
        available = self._available_seconds()
        self._set_for(cores=(available - self._available) / (now - self._checked_at))
        self._checked_at, self._available = now, available

    def close(self) -> None:
        self._set_for(cores=float("inf"))

    def _available_seconds(self) -> float:
        """This process's CPU time so far, plus the idle time of the cores that it may use."""
        times = psutil.cpu_times(percpu=True) if self.applies else []
        idle = sum(each.idle + each.iowait for cpu, each in enumerate(times) if cpu in self._cpus)
        return time.process_time() + float(idle)

    def _set_for(self, cores: float) -> None:
        global _works_alone
        _works_alone = cores < _MIN_CORES_FOR_TEAM
        is_crowded = cores < self._threads - _TOLERATED_SHORTAGE
        if is_crowded and not self._resume_spinning:
            self._resume_spinning = threading.Event()
            size = max(2, len(self._cpus) - self._threads + 2)
            arguments = size, self._resume_spinning
            threading.Thread(target=_hold_idle_team, args=arguments, daemon=True).start()
        elif not is_crowded and self._resume_spinning:
            self._resume_spinning.set()
            self._resume_spinning = None


def _hold_idle_team(size: int, release: threading.Event) -> None:
    """Keeps `size` idle OpenMP threads alive until `release` is set.

    GNU OpenMP hardly spins while it has more threads than CPUs (see its `GOMP_SPINCOUNT`), and
    its settings cannot be changed once torch is imported. A team lasts as long as its leader.
    """
    library = _library()
    assert library is not None
    library.GOMP_parallel(library.getpid, None, size, 0)
    release.wait()
