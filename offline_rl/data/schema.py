"""`Schema`: the columns that all of a dataset's episodes have."""

import dataclasses
from collections.abc import Mapping
from typing import NoReturn

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Spec

# Every episode must agree on these. Other columns are extras.
CORE_COLUMNS = ("obs", "action", "reward")


@dataclasses.dataclass(frozen=True)
class Schema:
    """Each column's spec, and the `history` and `ordered` of `Episodes`."""

    specs: Mapping[str, Spec]
    history: int = 0
    ordered: bool = True

    @staticmethod
    def of(episodes: Episodes) -> "Schema":
        return Schema(episodes.specs, episodes.history, episodes.ordered)

    def check(self, block: Episodes, wanted: frozenset[str] | None) -> None:
        """Refuses a block that differs in one of the `wanted` columns. None means all."""
        if (block.history, block.ordered) != (self.history, self.ordered):
            layout = "whole episodes" if self.ordered else "single transitions"
            _refuse(block, f"expected {layout}")
        for name in {**self.specs, **block.specs}:
            root = column_names.root(name)
            if name in block.baked or (wanted is not None and root not in wanted):
                continue
            expected = self.specs.get(name)
            found = block.specs.get(name)
            if expected is None or found is None:
                fits = root not in CORE_COLUMNS
            else:
                fits = _can_hold(expected, found)
            if not fits:
                problem = (
                    f"'{name}' is {found or 'absent'}; expected {expected or 'it to be absent'}"
                )
                _refuse(block, problem)


def _can_hold(expected: Spec, found: Spec) -> bool:
    if (expected.shape, expected.encoding) != (found.shape, found.encoding):
        return False
    return expected.is_float or np.can_cast(found.dtype, expected.dtype)


def _refuse(block: Episodes, problem: str) -> NoReturn:
    raise DataError(
        f"{block.place('action', 0)}: {problem}, as in the first episode. "
        "Read unlike data separately."
    )
