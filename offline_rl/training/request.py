"""A run as the user describes it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from offline_rl.algorithms.base import Algorithm
from offline_rl.data.source import Source
from offline_rl.models.config import Model
from offline_rl.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class RunRequest:
    algorithm: Algorithm
    source: Source
    # None is the usual chain for the data.
    connectors: Sequence[Any] | None
    model: Model
    settings: Settings
