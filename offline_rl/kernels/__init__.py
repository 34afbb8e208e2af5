"""Numba loops for the work that is done once for each frame. They release the GIL.

Numba takes a second to import, so callers import these modules only when they have many frames.
"""

import os
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

# Without Numba's runtime a kernel cannot allocate, and pays nothing for counting references.
kernel: Any = numba.njit(
    nogil=True, _nrt=False, cache=os.access(os.path.dirname(__file__), os.W_OK)
)
# An index. Numba checks signed ones for being negative, at every use.
at = np.uint64
