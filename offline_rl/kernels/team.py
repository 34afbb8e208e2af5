"""Shares a list of tasks among the threads that torch's own operations run on.

A job is 64-bit numbers: how many parts are taken, how many there are, the number of tasks, and
then each task's fields. Every thread calls the job's `callback`, which claims parts until none is
left. A part is the same share of every task.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

PARTS, COUNT, TASKS = 1, 2, 3
# A second team of threads would compete with OpenMP's, which spin between operations.
_in_parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None)


def job(
    callback: Any, tasks: Sequence[tuple[int, ...]], parts: int, threads: int
) -> Callable[[], None]:
    """A function that does the tasks, each time that it is called."""
    words = (0, parts, len(tasks), *itertools.chain(*tasks))
    return functools.partial(_run, callback, (ctypes.c_int64 * len(words))(*words), threads)


def _run(callback: Any, words: Any, threads: int) -> None:
    words[0] = 0
    if threads > 1 and _in_parallel:
        _in_parallel(callback, words, threads, 0)
    else:
        callback(words)
