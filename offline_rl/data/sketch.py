"""`EpisodeSketch`: hashes of some of a run's training episodes, by which to know them again."""

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array

_MOST_HASHES = 4096
_RARE_COPIES = 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeSketch:
    """A bottom-k sketch: it keeps the smallest hashes, so other data can be sampled the same way.

    Its tables have the `id`, `length` and `content` of each episode, as in `DatasetStats`.
    """

    hashes: Array
    # In a small problem, episodes are alike by chance, and only their ids tell them apart.
    by_id: bool

    @staticmethod
    def of(table: Columns) -> "EpisodeSketch":
        contents = _hashes(table, by_id=False)
        by_id = len(np.unique(contents)) < (1 - _RARE_COPIES) * len(contents)
        return EpisodeSketch(np.unique(_hashes(table, by_id))[:_MOST_HASHES], by_id)

    def share_of(self, table: Columns) -> float:
        """About what share of these episodes are the sketched ones. 0 if chance may explain it."""
        share, count = self._matches(table)
        if not self.by_id or not count:
            # Other data may match about twice as often as the sketched episodes match each other.
            return share if share > 3 * _RARE_COPIES else 0.0
        by_chance, _ = self._matches({**table, "id": np.roll(table["id"], 1)})
        return share if share > by_chance + 2.5 / np.sqrt(count) else 0.0

    def _matches(self, table: Columns) -> tuple[float, int]:
        hashes = _hashes(table, self.by_id)
        if len(self.hashes) == _MOST_HASHES:
            hashes = hashes[hashes <= self.hashes[-1]]
        return float(np.isin(hashes, self.hashes).sum() / max(1, len(hashes))), len(hashes)

    def to_json(self) -> dict[str, Any]:
        packed = base64.b64encode(self.hashes.astype("<u8").tobytes())
        return {"hashes": packed.decode(), "by_id": self.by_id}

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "EpisodeSketch":
        return EpisodeSketch(
            np.frombuffer(base64.b64decode(fields["hashes"]), "<u8"), fields["by_id"]
        )


def _hashes(table: Columns, by_id: bool) -> Array:
    hashes = mix(table["content"], table["length"])
    if not by_id:
        return hashes
    ids = table["id"]
    return mix(hashes, cols.fingerprint(ids) if ids.dtype.kind == "U" else ids)
