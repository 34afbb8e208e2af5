"""Tests the episodes that a reading gives against the columns that have no role.

Such a column counts only if both its name and its values speak for a role. Otherwise it is just a
column.
"""

import numpy as np

from offline_rl.core.specs import Array
from offline_rl.data.reading import NUMBER
from offline_rl.data.stitching.findings import (
    NEWEST_FIRST,
    ONE_STEP_EACH,
    Findings,
    as_order,
    named,
    unused,
)
from offline_rl.data.stitching.linking import Links
from offline_rl.data.stitching.ordering import same
from offline_rl.data.stitching.segments import Trend
from offline_rl.data.tables import roles
from offline_rl.data.tables.hints import Hint

# A plain number has to fall this often, for that to be more than chance.
_FEWEST_FALLS = 5


def check_order(links: Links, found: Findings) -> None:
    """Asks if an unused clock or counter shows rows that are repeated, reversed or shuffled."""
    index = found.index
    trends = {hint: _trend(hint, links, found) for hint in found.hints("clock", "t")}
    for hint, trend in trends.items() if index.has_ids and not index.has_t else ():
        # If every row with the time of the row before also repeats that row, they are copies.
        # Reading this column as the order then drops them.
        ties = trend.pairs - trend.changes
        if not trend.falls and index.tally.rows["repeats", hint] >= max(1, ties):
            problem = f"some rows repeat the one before, '{hint.name}' and all"
            found.ask(
                "copies", "steps", index.place(links.segments), problem, [as_order(hint)], True
            )
    if index.has_t or found.options.time_limit == 1 or _order_is_borne_out(trends, links, found):
        return
    # Dates whose day and month are ambiguous count as in order if either reading is.
    in_order = {hint.sources for hint, trend in trends.items() if not trend.falls}
    for hint, trend in trends.items():
        is_date = hint.kind != NUMBER
        if hint.sources in in_order or (not is_date and trend.falls < _FEWEST_FALLS):
            continue
        is_sure = hint.is_plain and is_date and sum(each.name == hint.name for each in trends) == 1
        answers = [as_order(each) for each in trends if each.sources == hint.sources]
        answers.append(unused(*hint.sources))
        if not index.has_ids and not links.segments["ended"].any():
            answers.append(ONE_STEP_EACH)
        place = _place(hint, links, found)
        problem = f"'{hint.name}' goes back in {trend.falls:,} of {trend.pairs:,} steps"
        is_mixed = 4 * trend.falls >= trend.changes
        if trend.falls > 2 * trend.rises:
            # With no ids, a counter starts again between episodes.
            is_settled = (is_date or hint.is_plain) and (not trend.rises or not index.has_ids)
            is_settled = is_settled and not (is_sure and trend.rises)
            found.ask("time", "order", place, problem, [NEWEST_FIRST, *answers], is_settled)
        elif is_date and (is_mixed or hint.is_plain):
            found.ask(
                "time", "order", place, problem, answers, is_sure and is_mixed and index.has_ids
            )
        elif is_mixed and _may_count_steps(hint, trend, links):
            found.ask("time", "order", place, problem, answers)


def _order_is_borne_out(trends: dict[Hint, Trend], links: Links, found: Findings) -> bool:
    """Whether `next_obs`, a rising clock, or end flags on each id's last row confirm the order."""
    if links.has_chain:
        return True
    if any(h.is_plain and 2 * t.rises > t.pairs and not t.falls for h, t in trends.items()):
        return True
    ended = links.segments["ended"]
    ends_inside = ended[:-1] & same(links.segments, "trajectory") & ~links.segments["is_final"][1:]
    long_ends = (ended[links.lasts] & (links.lengths > 2)).sum()
    return bool(found.index.has_ids and long_ends >= _FEWEST_FALLS and not ends_inside.any())


def _may_count_steps(hint: Hint, trend: Trend, links: Links) -> bool:
    """Whether the column may be a shuffled step counter: whole numbers that change in every row.

    A column named `time` does not count, since it could be a duration.
    """
    name = roles.plain(hint.name)
    is_named_so = (hint.is_plain and name != "time") or "index" in name or "unnamed" in name
    is_whole = (links.segments[hint.key] % 1 == 0).all()
    return bool(is_named_so and is_whole and trend.changes == trend.pairs)


def check_boundaries(links: Links, found: Findings) -> None:
    """Asks if an unused id, counter or flag marks episode ends that the reading has missed."""
    for hint in found.hints("episode_id", "env_id"):
        _check_id(hint, links, found)
    for hint in found.hints("t"):
        _check_counter(hint, links, found)
    for hint in found.hints("done", "not done", "truncated"):
        _check_flag(hint, links, found)


def _check_id(hint: Hint, links: Links, found: Findings) -> None:
    index, segments = found.index, links.segments
    trend = _trend(hint, links, found)
    answers = [found.as_id(hint), unused(hint.name)]
    if not trend.changes:
        cuts = links.may_join & ~links.joined & links.chain_breaks
        ends = _trend(hint, links, found, segments["ended"][:-1], within=False)
        if cuts.any() and links.ordered and not index.has_ids and ends.changes == ends.pairs > 0:
            problem = f"'{hint.name}' goes on, but the next_obs of the step before is not this obs"
            found.ask(hint.name, "order", index.place(segments, cuts), problem, answers)
        return
    is_in_runs = 2 * trend.changes <= trend.pairs
    if _goes_on(links):
        return
    if index.has_ids:
        is_likely = hint.is_plain and (is_in_runs or hint.role == "env_id")
    else:
        is_likely = hint.is_plain or (is_in_runs and not _is_marked(links))
    if is_likely and (links.ordered or hint.role == "env_id"):
        if not index.has_ids and not _is_marked(links):
            answers.append(ONE_STEP_EACH)
        problem = f"'{hint.name}' changes within an episode, as the rows are read"
        found.ask(hint.name, "order", _place(hint, links, found), problem, answers)


def _check_counter(hint: Hint, links: Links, found: Findings) -> None:
    """Asks if an unused counter mostly rises, but starts again within an episode."""
    trend = _trend(hint, links, found)
    counts = trend.changes == trend.pairs and 0 < 2 * trend.falls <= trend.rises
    is_whole = (links.segments[hint.key] % 1 == 0).all()
    if counts and is_whole and not (found.index.has_t or links.has_chain):
        answers = [named("it counts each episode's steps", "t", hint.name), unused(hint.name)]
        problem = f"'{hint.name}' starts again within an episode, as the rows are read"
        found.ask(hint.name, "order", _place(hint, links, found), problem, answers)


def _check_flag(hint: Hint, links: Links, found: Findings) -> None:
    index = found.index
    role = "truncated" if hint.role == "truncated" else "done"
    if index.source(role) or (role == "done" and index.source("terminated", "discount")):
        return
    trend = _trend(hint, links, found, links.joined)
    at_ends = links.segments[hint.key][links.lasts, 1]
    is_opposite = hint.role == "not done"
    inside = trend.pairs - trend.sets if is_opposite else trend.sets
    source = f"-{hint.name}" if is_opposite else hint.name
    answers = [named(f"'{hint.name}' marks where episodes end", role, source), unused(hint.name)]
    place = index.place(links.segments)
    if not inside and (at_ends != is_opposite).any():
        problem = f"'{hint.name}' marks only the last rows of episodes"
        found.ask(hint.name, "ends", place, problem, answers, is_settled=True)
    elif inside and 2 * inside < trend.pairs and not (index.has_ids or _goes_on(links)):
        problem = f"'{hint.name}' marks rows within an episode, as the rows are read"
        found.ask(hint.name, "order", place, problem, answers, not _is_marked(links))


def _goes_on(links: Links) -> bool:
    """Whether `next_obs`, or a step index that restarts, confirms the episodes as they are read."""
    if links.has_chain:
        return True
    starts = links.segments["t"][links.firsts] if links.counts_steps else ()
    return len(np.unique(starts)) < len(starts)


def _trend(
    hint: Hint, links: Links, found: Findings, pairs: Array | None = None, within: bool = True
) -> Trend:
    """How the hint changes between the adjacent segments that `pairs` marks.

    By default those are the pairs in one episode. `within` adds the changes inside segments.
    """
    if pairs is None:
        pairs = links.may_join & (links.joined | same(links.segments, "file"))
    values = links.segments[hint.key]
    between = Trend.of(values[:-1, 1][pairs], values[1:, 0][pairs])
    return between.plus(found.index.tally.trends[hint]) if within else between


def _place(hint: Hint, links: Links, found: Findings) -> str:
    """The first segment in which the column changes, or goes back if it is a clock."""
    first, last = links.segments[hint.key].T
    changes = last < first if hint.role == "clock" else last != first
    return found.index.place(links.segments, changes)


def _is_marked(links: Links) -> bool:
    """Whether something ends an episode within a file."""
    return bool((~links.may_join & same(links.segments, "file")).any())
