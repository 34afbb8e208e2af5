"""What is allowed in a dataset, but is usually a mistake in how it was logged."""

import unicodedata

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.specs import Array
from offline_rl.data.stats import DatasetStats

_FEWEST_STEPS = 10


def suspicions(stats: DatasetStats, time_limits: bool = True) -> list[str]:
    """A message for each likely mistake. `time_limits` adds time limits logged as terminations."""
    found = [_inverted_flags(stats), *(_near_duplicates(name, stats) for name in stats.counts)]
    if stats.ordered:
        if time_limits:
            found.append(_time_limit_as_termination(stats))
        found.append(_duplicates(stats))
    return [message for message in found if message]


def _inverted_flags(stats: DatasetStats) -> str | None:
    ends = stats.total("terminated")
    if stats.steps < _FEWEST_STEPS or not 0.7 * stats.steps < ends < stats.steps:
        return None
    return (
        f"{_first_place(stats, stats.table['terminated'] > 0)}: {ends} of {stats.steps} steps end "
        "an episode, so the end flags look inverted. If the column is a discount, where 0 is the "
        "end, read it with --column discount=SOURCE."
    )


def _time_limit_as_termination(stats: DatasetStats) -> str | None:
    limit = stats.table["length"].max()
    longest = stats.table["length"] == limit
    suspects = longest & stats.table["terminated"]
    enough = 2 if stats.episodes <= 2 else 3
    if limit < _FEWEST_STEPS or suspects.sum() < enough:
        return None
    # Then the log tells a time limit from a termination itself.
    if (longest & stats.table["truncated"]).any() or 2 * suspects.sum() < longest.sum():
        return None
    return (
        f"{_first_place(stats, suspects)}: {suspects.sum()} episodes terminate after exactly "
        f"{limit} steps, and none is longer. If that is a time limit, read with "
        f"--time-limit {limit} (time_limit=), so that they count as truncated."
    )


def _duplicates(stats: DatasetStats) -> str | None:
    _, originals = np.unique(stats.table["opening"], return_index=True)
    repeated = np.ones(stats.episodes, bool)
    repeated[originals] = False
    if not repeated.any():
        return None
    return (
        f"{_first_place(stats, repeated)}: {repeated.sum()} episodes are duplicates: they repeat "
        "the id and first steps of an earlier one. All are read; leave out the files that repeat."
    )


def _near_duplicates(name: str, stats: DatasetStats) -> str | None:
    seen: dict[str, str] = {}
    for label in stats.counts[name]:
        if not isinstance(label, str):
            return None
        plain = unicodedata.normalize("NFKC", label).casefold().strip(" .")
        if seen.setdefault(plain, label) != label:
            return (
                f"'{name}' has the labels {seen[plain]!a} and {label!a}, which count as two. If "
                "they are one, spell them alike in the data."
            )
    return None


def _first_place(stats: DatasetStats, episodes: Array) -> str:
    return cols.origin_of(stats.table, int(episodes.argmax()))
