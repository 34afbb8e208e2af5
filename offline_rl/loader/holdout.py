"""`Holdout`: which episodes are kept out of training. Any worker can tell from a block alone."""

import dataclasses
from collections.abc import Callable

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array
from offline_rl.data.stats import DatasetStats, content_hashes

_MIN_EPISODES = 5


@dataclasses.dataclass(frozen=True)
class Holdout:
    """Episodes whose hash is below `threshold` are held out."""

    threshold: int = 0
    # Whether the hash takes in the episode's steps, since its id and length are not unique.
    by_content: bool = False
    # How many episodes are held out.
    episodes: int = 0

    @staticmethod
    def choose(stats: DatasetStats, fraction: float, may_use_content: bool = True) -> "Holdout":
        """Holds out this share of the episodes, and at least one. Exact copies stay together."""
        hashes = _id_hashes(stats.table["id"], stats.table["length"], stats.ordered)
        by_content = may_use_content and stats.ordered and len(np.unique(hashes)) < len(hashes)
        if by_content:
            hashes = mix(hashes, stats.table["content"])
        distinct = np.unique(hashes)
        if not fraction or len(distinct) < _MIN_EPISODES:
            return NO_HOLDOUT
        count = min(len(distinct) - 1, max(1, round(fraction * len(distinct))))
        threshold = distinct[count]
        return Holdout(int(threshold), by_content, episodes=int((hashes < threshold).sum()))

    def training_side(self, block: Episodes) -> Episodes:
        if not self.threshold or not len(block):
            return block
        return _selected(block, ~self.is_held_out(block))

    def training_rows(self, table: Columns) -> Columns:
        """The rows of a `DatasetStats` table of whole episodes that are not held out."""
        is_held_out = self._is_below(table["id"], table["length"], True, lambda: table["content"])
        return cols.take_all(table, np.flatnonzero(~is_held_out))

    def held_out_side(self, block: Episodes) -> Episodes:
        return _selected(block, self.is_held_out(block))

    def is_held_out(self, block: Episodes) -> Array:
        return self._is_below(
            block.ids, block.lengths, block.ordered, lambda: content_hashes(block)
        )

    def _is_below(
        self, ids: Array, lengths: Array, ordered: bool, contents: Callable[[], Array]
    ) -> Array:
        hashes = _id_hashes(ids, lengths, ordered)
        if self.by_content:
            hashes = mix(hashes, contents())
        return hashes < np.uint64(self.threshold)


NO_HOLDOUT = Holdout()


def _id_hashes(ids: Array, lengths: Array, ordered: bool) -> Array:
    """Hashes ids and lengths. Single transitions use the id alone, to keep episodes together."""
    numbers = cols.fingerprint(ids) if ids.dtype.kind == "U" else ids
    return mix(numbers, lengths if ordered else 0)


def _selected(block: Episodes, chosen: Array) -> Episodes:
    return block if chosen.all() else block.select(np.flatnonzero(chosen))
