"""When glibc gives freed memory back to the system. With other C libraries, nothing is done."""

import ctypes
import platform
import time

import pyarrow as pa

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_keeping, _released = False, 0.0


def keep_freed_memory() -> None:
    """Else each update faults its large tensors' pages in again. It lasts for the process."""
    global _keeping
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**25)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**28)
    _keeping = True


def release_freed_memory() -> None:
    global _released
    pa.default_memory_pool().release_unused()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
    _released = time.monotonic()


def release_now_and_then() -> None:
    """Batches leave holes between long-lived objects, which add up over a long stream."""
    if time.monotonic() > _released + (10 if _keeping else 0.5):
        release_freed_memory()
