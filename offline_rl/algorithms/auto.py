"""`Auto`: stands in for an algorithm, which `train` then chooses. See `training/auto/`."""

import dataclasses

from offline_rl.algorithms.base import Algorithm


@dataclasses.dataclass(frozen=True, kw_only=True)
class Auto(Algorithm):
    """Tries a few algorithms, and trains the best that the evidence supports, or else BC.

    The fields that you set apply to every candidate.
    """
