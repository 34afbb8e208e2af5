"""Which episodes are kept out of training. Each block can tell by itself, on any worker."""

import dataclasses

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episodes
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array
from offline_rl.data.stats import DatasetStats

FEWEST_EPISODES = 5


@dataclasses.dataclass(frozen=True)
class Holdout:
    """Episodes whose hash is below `threshold` are held out."""

    threshold: int = 0

    @staticmethod
    def of(dataset_stats: DatasetStats, fraction: float) -> "Holdout":
        hashes = np.unique(
            _hashes(dataset_stats.table["id"], dataset_stats.table["length"], dataset_stats.ordered)
        )
        if not fraction or len(hashes) < FEWEST_EPISODES:
            return Holdout()
        return Holdout(int(hashes[min(len(hashes) - 1, max(1, round(fraction * len(hashes))))]))

    def marks(self, ids: Array, lengths: Array, ordered: bool) -> Array:
        return _hashes(ids, lengths, ordered) < np.uint64(self.threshold)

    def side(self, block: Episodes, held_out: bool) -> Episodes:
        chosen = self.marks(block.ids, block.lengths, block.ordered) == held_out
        return block if chosen.all() else block.select(np.flatnonzero(chosen))


def _hashes(ids: Array, lengths: Array, ordered: bool) -> Array:
    # The length tells apart most episodes that share an id because ids restart in each file.
    return mix(cols.fingerprint(ids) if ids.dtype.kind == "U" else ids, lengths if ordered else 0)
