"""Decides which segments make up each episode."""

import dataclasses
import functools
import re

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import BadRecordError, skip_or_raise
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.questions import Answer
from offline_rl.data.reading import INDEX
from offline_rl.data.stitching import ordering
from offline_rl.data.stitching.findings import NEWEST_FIRST, Findings, named
from offline_rl.data.stitching.ordering import same
from offline_rl.data.tables import hints

# Whole numbers in this range are dates such as 202401 or 20240131, which jump at each year's end.
_COMPACT_DATES = (190_000, 22_000_000)
_NAMED_AS_PART = re.compile(r"(^|[/_-])(part|chunk|shard)[_-]?\d[^/]*$")


@dataclasses.dataclass
class Links:
    """Sorted segments, and which adjacent ones are in one episode. Masks are `[segments - 1]`."""

    segments: Columns
    # Whether the ids, the flags and the step index allow the pair to be in one episode.
    may_join: Array
    # Whether the pair is in one episode, once gaps, files and `next_obs` are considered too.
    joined: Array
    # Whether `t` counts the steps one by one.
    counts_steps: bool = False
    # Whether the rows have a time order at all.
    ordered: bool = True
    # The rows that were skipped as bad.
    warnings: list[ReadWarning] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def chain_breaks(self) -> Array:
        """For each pair: whether the first has a `next_obs` that is not the second's `obs`."""
        differs = self.segments["next_obs"][:-1] != self.segments["first_obs"][1:]
        return np.asarray(self.segments["has_next"][:-1] & differs)

    @property
    def chain_holds(self) -> Array:
        return np.asarray(self.segments["has_next"][:-1] & ~self.chain_breaks)

    @property
    def rows(self) -> int:
        return int(self.segments["length"].sum(dtype=np.int64))

    def row_pairs(self, where: Array) -> int:
        """Counts the adjacent pairs of rows within segments, and the pairs that `where` marks."""
        return self.rows - len(self.segments["length"]) + int(where.sum())

    @property
    def has_chain(self) -> bool:
        """Whether the data has `next_obs`, and it is the next `obs` in over 90% of the steps."""
        breaks = (self.may_join & self.chain_breaks).sum()
        return bool(self.segments["has_next"].any() and 10 * breaks < self.row_pairs(self.may_join))

    # The arrays below have an entry for each episode, and are valid once `joined` is final.
    # `firsts` and `lasts` are the positions of each episode's first and last segment.

    @functools.cached_property
    def firsts(self) -> Array:
        return np.flatnonzero(np.append(True, ~self.joined))

    @functools.cached_property
    def lasts(self) -> Array:
        return np.flatnonzero(np.append(~self.joined, True))

    @functools.cached_property
    def lengths(self) -> Array:
        """Each episode's number of rows, including a final row that has no action."""
        return np.add.reduceat(self.segments["length"], self.firsts, dtype=np.int64)

    @property
    def steps(self) -> Array:
        return np.asarray(self.lengths - self.segments["is_final"][self.lasts])

    def any_in_episode(self, name: str) -> Array:
        return np.asarray(np.logical_or.reduceat(self.segments[name], self.firsts))

    def marking(self, episodes: Array) -> Array:
        """For each segment: whether it is the last of one of the episodes that are marked."""
        return np.isin(np.arange(len(self.joined) + 1), self.lasts[episodes])


def link(segments: Columns, found: Findings) -> Links:
    """Decides which adjacent segments are in one episode. They must already be sorted."""
    is_over = segments["ended"] | segments["is_final"]
    may_join = same(segments, "trajectory") & ~is_over[:-1] & ~segments["starts"][1:]
    links = Links(segments, may_join, may_join)
    if found.index.has_t:
        _join_by_step(links, found)
    else:
        _join_by_position(links, found)
    if not links.counts_steps:
        # A skipped record may have held steps of this episode, or its end.
        links.joined = links.joined & (same(segments, "skips") | links.chain_holds)
    if segments["is_final"].any():
        _attach_final_rows(links, found)
    return links


def _join_by_step(links: Links, found: Findings) -> None:
    """Joins segments where `t` moves forwards, and cuts episodes at gaps in a regular `t`."""
    index, segments = found.index, links.segments
    advance = ordering.advances(segments)
    is_clock = ordering.is_clock(index)
    links.may_join = joined = links.may_join & (advance >= 0 if is_clock else advance > 0)
    links.joined = joined
    source = index.source("t")
    is_named_as_clock = hints.suggested_by(source)[0] == "clock"
    are_dates = _COMPACT_DATES[0] < segments["t"].min() <= segments["t"].max() < _COMPACT_DATES[1]
    if not source or (not is_clock and ("," in source or (is_named_as_clock and are_dates))):
        return

    # Within a segment, `t` moves by one.
    pairs = links.row_pairs(joined)
    off_beat = (joined & (advance != 1)).sum()
    is_index = index.reading.kinds.get(source.removeprefix("-")) == INDEX
    links.counts_steps = is_index or (not is_clock and off_beat <= max(2, 0.2 * pairs))
    tick = 1 if links.counts_steps or 2 * off_beat <= pairs else np.median(advance[joined])
    on_beat = np.isclose(advance[joined], tick, rtol=0.01).sum() + (tick == 1) * (
        pairs - joined.sum()
    )
    gaps = joined & (advance > 1.5 * tick) & ~links.chain_holds
    if not gaps.any():
        return
    place = index.place(segments, np.append(False, gaps))
    if links.counts_steps or (tick > 0 and on_beat > 0.9 * pairs):
        links.joined = joined & ~gaps
        found.decisions.append(
            f"'{source}' has {gaps.sum():,} gaps, which cut episodes; the first is at {place}"
        )
    elif not is_clock and not is_named_as_clock:
        answers = [
            Answer("steps were left out of the log", {"kinds": {source: INDEX}}),
            Answer("it is a clock, and each row leads to the next", {"kinds": {source: "time"}}),
        ]
        found.ask("gaps", "order", place, f"the step index '{source}' moves irregularly", answers)


def _join_by_position(links: Links, found: Findings) -> None:
    """With no `t`, joins segments in the order of their rows, as far as `next_obs` agrees.

    If `next_obs` mostly disagrees, the rows are taken as transitions in no order.
    """
    index, segments = found.index, links.segments
    breaks = links.may_join & links.chain_breaks
    if breaks.sum() > max(7, links.row_pairs(links.may_join | links.chain_holds) / 2):
        leads_to_previous = segments["next_obs"][1:] == segments["first_obs"][:-1]
        if 2 * (breaks & leads_to_previous).sum() > breaks.sum():
            problem = "each row's next_obs is the obs of the row before"
            found.ask("chain", "order", index.place(segments), problem, [NEWEST_FIRST], True)
        elif index.has_ids and (np.diff(segments["number"]) == 1)[links.may_join].mean() > 0.9:
            problem = "an episode's rows come together, but next_obs is seldom the next row's obs"
            shuffled = named("the rows have no order", "env_id", *index.reading.roles["episode_id"])
            found.ask(
                "chain",
                "order",
                index.place(segments),
                problem,
                [found.without_next_obs(), shuffled],
            )
        links.ordered = False
        links.joined = np.zeros_like(breaks)
        return
    crosses_files = ~same(segments, "file")
    if not index.has_ids:
        links.joined = links.joined & ~breaks
    if found.options.episode_ids == "auto":
        links.joined = links.joined & ~(breaks & crosses_files)
        unproven = links.joined & crosses_files & ~segments["has_next"][:-1]
        if unproven.any() and not _goes_on_across_files(links, unproven, found):
            links.joined = links.joined & ~unproven


def _goes_on_across_files(links: Links, unproven: Array, found: Findings) -> bool:
    """Whether episodes that a file leaves unfinished go on in the next."""
    index, segments = found.index, links.segments
    crosses_files = ~same(segments, "file")
    is_over = segments["ended"] | segments["is_final"]
    if not index.has_ids:
        goes_on_in_file = ~crosses_files & same(segments, "trajectory") & ~segments["is_final"][1:]
        has_inner_ends = (goes_on_in_file & (is_over[:-1] | segments["starts"][1:])).any()
        are_parts = has_inner_ends or _NAMED_AS_PART.search(index.labels[0])
        if not are_parts:
            found.decisions.append("no file has an end inside it, so each is one episode")
            return False
        # Separate logs would each stop in mid-episode, and so would the last of them.
        if is_over[-1]:
            found.decisions.append(
                "the files are parts of one log, whose episodes go on in the next"
            )
            return True
        problem = "the file ends in the middle of an episode, and no column has episode ids"
    else:
        comes_back = same(segments, "trajectory") & crosses_files & ~segments["is_final"][1:]
        if (comes_back & ~links.may_join).any():
            found.decisions.append("ids start again in each file")
            return False
        are_neighbours = np.diff(segments["number"])[unproven] == 1
        if is_over.any() or (are_neighbours.all() and segments["id"].any()):
            return True
        problem = "this episode has no end flag, and its id comes back in another file"
    answers = [
        Answer("episodes go on from one file to the next", {"episode_ids": "global"}),
        Answer("each file has episodes of its own", {"episode_ids": "per_file"}),
    ]
    found.ask("files", "order", index.place(segments, unproven), problem, answers)
    return False


def _attach_final_rows(links: Links, found: Findings) -> None:
    """A row with no action joins the episode before it, and must be that episode's last."""
    index, segments = found.index, links.segments
    is_final, ended = segments["is_final"], segments["ended"]
    goes_on = same(segments, "trajectory") & ~segments["starts"][1:]
    if index.has_t:
        advance = ordering.advances(segments)
        goes_on &= advance == 1 if links.counts_steps else advance > 0
    attached = goes_on & is_final[1:] & ~is_final[:-1] & links.ordered
    links.joined = (links.joined & ~is_final[1:]) | attached

    opens = np.append(True, ~same(segments, "trajectory"))
    if is_final[opens].all() and not is_final.all():
        problem = "each episode's first row has no action"
        is_paid = segments["first_is_paid"][opens].any() or "reward" not in index.schema
        answers = [late_answer("action") if is_paid else late_answer("action", "reward")]
        answers.append(NEWEST_FIRST)
        found.ask("no action", "steps", index.place(segments), problem, answers, is_settled=True)
        return
    is_flagged = ended | np.append(False, attached & ended[:-1])
    is_inside = np.append(goes_on & same(segments, "file"), False) & ~is_flagged
    # Where nothing else marks the episodes, these rows do.
    is_inside &= bool(index.has_ids or index.has_t or ended.any())
    is_bad = is_final & (is_inside | ~np.append(False, attached))
    for number in np.flatnonzero(is_bad):
        place = index.place(cols.take_all(segments, slice(number, number + 1)))
        fault = BadRecordError(
            f"{place}, column 'action': expected a value, but it is empty (only an episode's last "
            "row may have none)"
        )
        links.warnings.append(skip_or_raise(fault, found.options))


def late_answer(*roles: str) -> Answer:
    meaning = f"each row has the {' and '.join(roles)} that led to it"
    return Answer(meaning, {"shift": dict.fromkeys(roles, "late")})
