"""Controls when glibc gives freed memory back to the system. Other C libraries are left alone."""

import ctypes
import platform
import time
from collections.abc import Iterator

import pyarrow as pa

from offline_rl.core.process import ProcessChange

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# Parameters of `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_MMAP_THRESHOLD = 2**25
_KEPT_BYTES = 2**28

_released_at = 0.0


@ProcessChange
def keeping_freed_memory() -> Iterator[None]:
    """Has glibc keep freed memory for reuse. Otherwise each batch faults its pages in again."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
    yield
    if _GLIBC:
        # The old thresholds cannot be read back. These are the highest that glibc would choose.
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_MMAP_THRESHOLD)


def release_freed_memory() -> None:
    """Gives the memory that Arrow and glibc hold unused back to the system."""
    global _released_at
    pa.default_memory_pool().release_unused()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    _released_at = time.monotonic()


def release_now_and_then() -> None:
    """Releases freed memory, unless that was done a moment ago.

    Batches leave holes between long-lived objects, which add up over a long stream.
    """
    interval_seconds = 10 if keeping_freed_memory.is_active else 0.5
    if time.monotonic() > _released_at + interval_seconds:
        release_freed_memory()
