"""`Holdout`: which episodes are kept out of training. Any worker can tell from a block alone."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array
from offline_rl.data.labels import MOST_LABELS, Labels, Vocabulary
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats, content_hashes

_MIN_EPISODES = 5
# Observation features that are constant within an episode are taken to identify its task, unless
# they have more distinct combinations than this.
_MOST_TASKS = 256


@dataclasses.dataclass(frozen=True)
class Holdout:
    """Episodes whose hash is below `threshold` are held out, except the `spared` ones."""

    threshold: int = 0
    # Whether to hash the episode's content too, which is needed if ids and lengths are not unique.
    by_content: bool = False
    # How many episodes are held out.
    episodes: int = 0
    # The hashes of episodes without which a task, a label or an action would not be trained on.
    spared: tuple[int, ...] = ()

    @staticmethod
    def choose(
        source: Source,
        stats: DatasetStats,
        labels: Labels,
        fraction: float,
    ) -> "Holdout":
        """Holds out this share of the episodes, and at least one if any can be spared.

        Identical episodes end up on the same side of the split.
        """
        hashes = _id_hashes(stats.table["id"], stats.table["length"], stats.ordered)
        by_content = stats.ordered and len(np.unique(hashes)) < len(hashes)
        if by_content:
            hashes = mix(hashes, stats.table["content"])
        distinct = np.unique(hashes)
        if not fraction or len(distinct) < _MIN_EPISODES:
            return NO_HOLDOUT
        count = min(len(distinct) - 1, max(1, round(fraction * len(distinct))))

        # A value that is in more rows than could be held out is always trained on, so only rarer
        # ones need a pass over the data.
        lengths = np.bincount(np.searchsorted(distinct, hashes), stats.table["length"] + 1)
        most_rows = np.sort(lengths)[-count:].sum()
        cases = _cases(source, stats, labels, most_rows)
        for_tasks = _needed_by_tasks(stats.table["task"], hashes)
        most_spared = len(for_tasks) + sum(len(each.labels) for each in cases.values())
        never_reached = distinct[min(count + most_spared, len(distinct) - 1)]
        for_cases = _needed_hashes(source, cases, Holdout(by_content=by_content), never_reached)
        needed = np.union1d(for_cases, for_tasks)

        chosen = np.setdiff1d(distinct, needed, assume_unique=True)[:count]
        if not len(chosen):
            return NO_HOLDOUT
        threshold = int(chosen[-1]) + 1
        spared = tuple(needed[needed < threshold].tolist())
        return Holdout(threshold, by_content, int(np.isin(hashes, chosen).sum()), spared)

    def training_side(self, block: Episodes) -> Episodes:
        if not self.threshold or not len(block):
            return block
        return _selected(block, ~self.is_held_out(block))

    def training_rows(self, table: Columns) -> Columns:
        """The rows of a `DatasetStats` table of whole episodes that are not held out."""
        hashes = self._hashes(table["id"], table["length"], True, lambda: table["content"])
        is_held_out = self._holds_out(hashes)
        return cols.take_all(table, np.flatnonzero(~is_held_out))

    def held_out_side(self, block: Episodes) -> Episodes:
        return _selected(block, self.is_held_out(block))

    def is_held_out(self, block: Episodes) -> Array:
        return self._holds_out(self.hashes_of(block))

    def hashes_of(self, block: Episodes) -> Array:
        return self._hashes(block.ids, block.lengths, block.ordered, lambda: content_hashes(block))

    def _hashes(
        self, ids: Array, lengths: Array, ordered: bool, contents: Callable[[], Array]
    ) -> Array:
        hashes = _id_hashes(ids, lengths, ordered)
        return mix(hashes, contents()) if self.by_content else hashes

    def _holds_out(self, hashes: Array) -> Array:
        is_spared = np.isin(hashes, np.array(self.spared, np.uint64))
        return np.asarray((hashes < np.uint64(self.threshold)) & ~is_spared)


NO_HOLDOUT = Holdout()


def _cases(source: Source, stats: DatasetStats, labels: Labels, most_rows: float) -> Labels:
    """By column, the values ("cases") that must each stay in at least one training episode.

    Those are labels, rare Discrete values, and the datasets of a mix.
    """
    cases = {name: each for name, each in labels.items() if each.is_one_hot}
    for name, counts in stats.counts.items():
        spec = source.schema.specs[name]
        if name in labels:
            vocabulary = labels[name]
        elif name in stats.ranges and stats.ranges[name].is_whole and len(counts) <= MOST_LABELS:
            vocabulary = Vocabulary(tuple(sorted(counts)), spec.shape, spec.dtype)
        else:
            continue
        # A value that occurs only once is not worth protecting.
        at_risk = tuple(each for each in vocabulary.labels if 1 < counts[each] <= most_rows)
        if at_risk:
            cases[name] = dataclasses.replace(vocabulary, labels=at_risk)
    if source.shares:
        cases[column_names.PART] = Vocabulary(tuple(range(len(source.shares))), (), "int32")
    return cases


def _needed_hashes(source: Source, cases: Labels, holdout: Holdout, never_reached: int) -> Array:
    """For each case, the highest hash among its episodes, which is the last to be held out.

    `never_reached` is an upper bound on the hashes that get held out. Reading stops once every
    case has been seen in an episode with a higher hash.
    """
    if not cases:
        return np.zeros(0, np.uint64)
    of_block = functools.partial(_highest_hashes, cases, holdout)
    by_block = source.map(of_block, source.request(frozenset(["obs", "action"])))
    for highest in itertools.accumulate(by_block, np.maximum):
        if highest.min() > never_reached:
            break
    return np.unique(highest)


def _needed_by_tasks(tasks: Array, hashes: Array) -> Array:
    """As `_needed_hashes`, for tasks that are numbers inside an observation vector."""
    distinct, task = np.unique(tasks, return_inverse=True)
    if len(distinct) > _MOST_TASKS:
        return hashes[:0]
    highest = np.zeros(len(distinct), np.uint64)
    np.maximum.at(highest, task, hashes)
    return highest


def _highest_hashes(cases: Labels, holdout: Holdout, block: Episodes) -> Array:
    step_hashes = np.repeat(holdout.hashes_of(block), block.lengths)
    parts = []
    for name, vocabulary in cases.items():
        codes = vocabulary.encode(cols.unpacked(block.columns[name]))
        if column_names.root(name) == "obs":
            codes = codes[block.obs_rows]
        # One more, at the end, for `UNKNOWN`.
        highest = np.zeros(len(vocabulary.labels) + 1, np.uint64)
        np.maximum.at(highest, codes, step_hashes)
        parts.append(highest[:-1])
    return np.concatenate(parts)


def _id_hashes(ids: Array, lengths: Array, ordered: bool) -> Array:
    """Hashes ids and lengths. Single transitions use the id alone, to keep episodes together."""
    numbers = cols.fingerprint(ids) if ids.dtype.kind == "U" else ids
    return mix(numbers, lengths if ordered else 0)


def _selected(block: Episodes, chosen: Array) -> Episodes:
    return block if chosen.all() else block.select(np.flatnonzero(chosen))
