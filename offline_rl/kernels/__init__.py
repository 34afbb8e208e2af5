"""Numba loops for the work that is done once for each frame. They release the GIL.

Numba takes a second to import, so callers import these modules only when they have many frames.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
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


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles the function on first use, and keeps the result on disk if that is possible."""
    # Without Numba's runtime a kernel cannot allocate, and pays nothing for counting references.
    compiled = numba.njit(nogil=True, _nrt=False)(function)
    # Numba raises this where it finds no folder that it can write to.
    with contextlib.suppress(RuntimeError):
        compiled._cache = _OptionalCache(function)
    return compiled
