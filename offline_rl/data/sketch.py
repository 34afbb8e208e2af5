"""`EpisodeSketch`: hashes of a run's training episodes, to recognise them in other data."""

import base64
import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array

_MOST_HASHES = 2**18
_RARE_COPIES = 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeSketch:
    """A bottom-k sketch: it keeps the smallest hashes, so other data can be sampled the same way.

    Its tables have the `id`, `length` and `content` of each episode, as in `DatasetStats`.
    """

    hashes: Array
    # Whether the hashes include the episodes' ids. In a small environment, different episodes have
    # equal contents by chance, and only their ids tell them apart.
    by_id: bool
    # Whether no hash was dropped. If one was, nothing is known of hashes above the largest kept.
    is_whole: bool

    @staticmethod
    def of(table: Columns, earlier: "EpisodeSketch | None" = None) -> "EpisodeSketch":
        """The sketch of these episodes, and of the `earlier` ones."""
        contents = _hashes(table, by_id=False)
        by_id = len(np.unique(contents)) < (1 - _RARE_COPIES) * len(contents)
        earlier = earlier or EpisodeSketch(contents[:0], by_id, is_whole=True)
        joined = np.union1d(earlier.hashes, _hashes(table, earlier.by_id))
        kept = joined[earlier._is_known(joined)][:_MOST_HASHES]
        return EpisodeSketch(kept, earlier.by_id, earlier.is_whole and len(kept) == len(joined))

    def may_hold(self, table: Columns) -> Array:
        """A mask of the episodes in `table` that may be in the sketch.

        It is all false if there are no more matches than chance would give.
        """
        hashes = _hashes(table, self.by_id)
        is_match, is_known = np.isin(hashes, self.hashes), self._is_known(hashes)
        known = max(1, is_known.sum())
        if self.by_id:
            # Count the matches when each episode has its neighbour's id. All are by chance.
            shuffled = _hashes({**table, "id": np.roll(table["id"], 1)}, by_id=True)
            by_chance = np.isin(shuffled, self.hashes).sum() + 2.5 * np.sqrt(known)
        else:
            # Other data may match about twice as often as the sketched episodes match each other.
            by_chance = 3 * _RARE_COPIES * known
            if self.is_whole:
                copies = len(hashes) - len(np.unique(hashes))
                # Short episodes that are alike within this data may be like sketched ones too.
                by_chance = min(by_chance, 4 * copies * len(self.hashes) / len(hashes))
        if is_match.sum() <= by_chance:
            return np.zeros(len(hashes), bool)
        return np.asarray(is_match | ~is_known)

    def _is_known(self, hashes: Array) -> Array:
        return np.asarray(self.is_whole | (hashes <= self.hashes.max(initial=0)))

    def to_json(self) -> dict[str, Any]:
        packed = base64.b64encode(self.hashes.astype("<u8").tobytes())
        return {"hashes": packed.decode(), "by_id": self.by_id, "is_whole": self.is_whole}

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "EpisodeSketch":
        hashes = np.frombuffer(base64.b64decode(fields["hashes"]), "<u8")
        return EpisodeSketch(hashes, fields["by_id"], fields["is_whole"])


def _hashes(table: Columns, by_id: bool) -> Array:
    hashes = mix(table["content"], table["length"])
    if not by_id:
        return hashes
    ids = table["id"]
    return mix(hashes, cols.fingerprint(ids) if ids.dtype.kind == "U" else ids)
