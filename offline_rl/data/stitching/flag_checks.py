"""Checks start and end flags against the episode ids, the step index and the next observations."""

from typing import NamedTuple

import numpy as np

from offline_rl.core.specs import Array
from offline_rl.data.questions import Answer
from offline_rl.data.stitching import ordering
from offline_rl.data.stitching.findings import (
    AS_LOGGED,
    FEWEST,
    NEWEST_FIRST,
    Findings,
    named,
    unused,
)
from offline_rl.data.stitching.linking import Links
from offline_rl.data.stitching.ordering import same
from offline_rl.data.stitching.suspect_rows import DROP


class _Flag(NamedTuple):
    """A start or end flag. Its arrays are `[segments - 1]`, one entry for each adjacent pair."""

    role: str
    source: str
    # The share of all rows in which it is set.
    share: float
    # The pairs that the other columns put in one episode, and those of them that the flag splits.
    goes_on: Array
    conflicts: Array
    place: str

    @property
    def opposite(self) -> Answer:
        flipped = self.source[1:] if self.source.startswith("-") else f"-{self.source}"
        return named("it is set while an episode goes on", self.role, flipped)

    @property
    def on_first_rows(self) -> list[Answer]:
        return [NEWEST_FIRST, named("it marks an episode's start", "episode_start", self.source)]

    def __str__(self) -> str:
        return f"'{self.source}' is set in {self.share:.0%} of the rows"


def check_flags(links: Links, found: Findings) -> None:
    """Asks if a flag splits rows that the other columns put in one episode."""
    flag = _flag(links, found)
    if flag is None or not flag.conflicts.any():
        return
    index = found.index
    may_decide = found.options.ends == "auto"
    has_witness = index.has_ids or links.counts_steps or links.segments["has_next"].any()
    if may_decide and has_witness and _is_set_within_episodes(flag, links):
        problem = f"{flag}, in all but the last of each episode"
        answers = [flag.opposite, *flag.on_first_rows, unused(flag.source)]
        is_settled = flag.conflicts.sum() >= FEWEST and not found.is_chosen(flag.role)
        found.ask("flags", "order", flag.place, problem, answers, is_settled)
    elif index.has_ids:
        _check_against_ids(flag, links, found)
    elif may_decide and not has_witness and links.rows >= FEWEST:
        _check_alone(flag, links, found)


def _flag(links: Links, found: Findings) -> _Flag | None:
    index, segments = found.index, links.segments
    role = _flag_role(links, found)
    if role is None or not links.ordered:
        return None
    is_marked = segments["starts"][1:] if role == "episode_start" else segments["ended"][:-1]
    goes_on = same(segments, "trajectory") & ~segments["is_final"][1:] & ~segments["is_final"][:-1]
    goes_on &= ~links.chain_breaks
    if index.has_t:
        advance = ordering.advances(segments)
        goes_on &= advance == 1 if links.counts_steps else advance >= 0
    else:
        goes_on &= same(segments, "file")
    conflicts = goes_on & is_marked
    place = index.place(segments, np.append(False, conflicts))
    return _Flag(role, index.source(role), is_marked.sum() / links.rows, goes_on, conflicts, place)


def _flag_role(links: Links, found: Findings) -> str | None:
    """The role of the column that marks the most rows."""
    terminated = links.segments["terminated"].sum()
    counts = {
        ("terminated", "done", "discount"): terminated,
        ("truncated", "done"): links.segments["ended"].sum() - terminated,
        ("episode_start",): links.segments["starts"].sum() - 1,
    }
    by_count = sorted(counts, key=lambda names: -counts[names])
    present = found.index.reading.roles
    return next(
        (role for names in by_count for role in names if role in present and counts[names] > 0),
        None,
    )


def _is_set_within_episodes(flag: _Flag, links: Links) -> bool:
    """Whether it splits every two rows that belong together, as an inverted flag would."""
    leaves_some_joined = links.row_pairs(flag.goes_on & ~flag.conflicts)
    is_always_set = links.segments["ended"].all()
    return bool(flag.conflicts.sum() > 1 and not leaves_some_joined and not is_always_set)


def _check_against_ids(flag: _Flag, links: Links, found: Findings) -> None:
    """Asks about an id whose rows continue after the flag has ended its episode.

    An id that the user chose may be a customer's or a machine's, and have many episodes. It is
    questioned only if the step index runs on, or the flag's pattern is odd.
    """
    ended, is_one_row = links.segments["ended"], links.segments["length"] == 1
    is_on_first_rows = is_one_row[:-1][flag.conflicts].all() and not ended[-1]
    stays_set = (ended & is_one_row)[1:][flag.conflicts].all()
    is_odd = (stays_set and links.lengths.max() > 1) or (is_on_first_rows and flag.share < 0.5)
    if found.is_chosen("episode_id") and not (links.counts_steps or is_odd):
        return
    ids = found.index.reading.roles["episode_id"]
    answers = [
        *(flag.on_first_rows if is_on_first_rows else []),
        *([Answer("the rows after it only pad the episode", DROP)] if stays_set else []),
        *([flag.opposite] if flag.share > 0.5 else []),
        *found.as_ids(),
        unused(flag.source),
        named("one id has several episodes", "env_id", *ids),
    ]
    problem = f"'{','.join(ids)}' goes on after '{flag.source}' has ended its episode"
    found.ask("flags", "order", flag.place, problem, answers)


def _check_alone(flag: _Flag, links: Links, found: Findings) -> None:
    """With no other column to go by, only the flag's own pattern can look wrong."""
    ended, lengths = links.segments["ended"], links.lengths
    as_logged = Answer("it is right as it is", AS_LOGGED)
    is_mostly_set = not ended.all() and flag.share > (0.9 if ended[-1] else 0.7)
    only_first_is_short = lengths[0] == 1 and lengths[1:-1].min(initial=2) > 2
    if is_mostly_set:
        found.ask("flags", "order", flag.place, str(flag), [flag.opposite, as_logged])
    elif ended[0] and not ended[-1] and only_first_is_short:
        problem = f"'{flag.source}' is set in the first row, and not in the last"
        found.ask("flags", "order", flag.place, problem, [*flag.on_first_rows, as_logged])
