"""Numba loops for the work that is done once for each frame or update. They release the GIL.

Numba takes a second to import, so callers import these modules only when they have much work.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.ccallback import CFunc
from numpy.typing import NDArray

Array = NDArray[Any]
# An index. Numba checks signed ones for being negative, at every use.
at = np.uint64


class _OptionalCache(FunctionCache):
    """Numba's own cache lets a full disk or a damaged file fail the call that it serves."""

    def load_overload(self, *arguments: Any) -> Any:
        with contextlib.suppress(Exception):
            return super().load_overload(*arguments)

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(*arguments)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compiles the function on first use, and keeps the result on disk if that is possible."""
    # Without Numba's runtime a kernel cannot allocate, and pays nothing for counting references.
    compiled = numba.njit(nogil=True, _nrt=False, **options)(function)
    # Numba raises this where it finds no folder that it can write to.
    with contextlib.suppress(RuntimeError):
        compiled._cache = _OptionalCache(function)
    return compiled


def summing_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` that may sum floats in another order, which lets it add several at once."""
    return kernel(function, fastmath={"reassoc", "contract"})


def callback(function: Callable[[Any], None]) -> Any:
    """As `kernel`, but compiled at once, to a C function that takes a pointer to 64-bit numbers."""
    signature = (numba.types.CPointer(numba.int64),), numba.void
    compiled = CFunc(function, signature, locals={}, options={"_nrt": False})
    with contextlib.suppress(RuntimeError):
        compiled._cache = _OptionalCache(function)
    compiled.compile()
    # The machine code lives as long as this object does.
    pointer = compiled.ctypes
    pointer.compiled = compiled
    return pointer
