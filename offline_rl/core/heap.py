"""Controls when glibc gives freed memory back to the system. Other C libraries are left alone."""

import ctypes
import platform
import time

import pyarrow as pa

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
# Parameters of `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_keeping = False
_released_at = 0.0


def keep_freed_memory() -> None:
    """Makes glibc keep freed memory for reuse, for the rest of the process.

    Otherwise each update faults its large tensors' pages in again.
    """
    global _keeping
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**25)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**28)
    _keeping = True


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
    interval_seconds = 10 if _keeping else 0.5
    if time.monotonic() > _released_at + interval_seconds:
        release_freed_memory()
