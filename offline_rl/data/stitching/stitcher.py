"""`stitch`: from the index of step tables to their episodes, and what is found wrong with those."""

import dataclasses

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.specs import Array
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.options import ReadOptions
from offline_rl.data.questions import Answer, Question
from offline_rl.data.reading import Reading
from offline_rl.data.stitching import (
    checks,
    end_checks,
    flag_checks,
    linking,
    ordering,
    suspect_rows,
    unused_columns,
)
from offline_rl.data.stitching.findings import Findings
from offline_rl.data.stitching.gathering import EpisodeGatherer, TaggedSlice
from offline_rl.data.stitching.indexing import TableIndex, all_stretches
from offline_rl.data.stitching.linking import Links
from offline_rl.data.stitching.shaping import EPISODE, Shaper
from offline_rl.data.tables import roles


@dataclasses.dataclass
class Stitched:
    """The result of `stitch`: how to gather the episodes, and the questions that are open."""

    index: TableIndex
    options: ReadOptions
    reading: Reading
    # The likeliest cause comes first.
    questions: list[Question]
    warnings: list[ReadWarning]
    # For all the episodes. None if the tables have no rows.
    gatherer: EpisodeGatherer | None = None
    # Such as `30 episodes and 689 steps`.
    outcome: str = "no steps"


def stitch(index: TableIndex, options: ReadOptions) -> Stitched:
    warnings = [warning for part in index.parts for warning in part.warnings]
    if not index.segments:
        return Stitched(index, options, index.reading, [], warnings)
    if options.episode_ids == "auto" and all(each.self_contained for each in index.slices):
        scope = options.replace(episode_ids="per_file")
    else:
        scope = options
    found = Findings(index, scope, list(index.reading.questions))

    # Put the segments in order, and link them.
    segments = ordering.by_trajectory(index.segments, per_file=scope.episode_ids == "per_file")
    segments = suspect_rows.without_padding(segments, found)
    if index.has_ids and options.episode_ids != "per_file" and not options.acting:
        segments = ordering.without_copied_episodes(segments, found)
    in_files = segments["number"]
    if index.has_t:
        segments = ordering.by_step(segments, found)
    is_shuffled = (
        len(in_files) == len(segments["number"]) and (in_files != segments["number"]).any()
    )
    links = linking.link(segments, found)

    # Find the rows that are no steps, and check the result.
    shaper = Shaper(
        links.ordered,
        has_final_rows=links.ordered and suspect_rows.has_final_rows(links, found),
        keeps_final_rows="late" in options.shift.values(),
        keeps_final_rewards=options.suspect_rows != "drop",
    )
    episodes = np.zeros(len(links.firsts), EPISODE)
    episodes["rows"] = links.lengths
    episodes["first_step"] = _first_steps(links)
    episodes["drops_first_row"] = links.ordered and suspect_rows.across_resets(links, found)
    if options.ends == "terminated":
        episodes["goes_on"] = ~end_checks.stops_early(links, found)
    if not (shaper.has_final_rows or episodes["drops_first_row"].any()):
        shaper = dataclasses.replace(shaper, cut_at=_unmarked_limit(links, found))
    _check(links, found, shaper.cut_at)

    # Episodes are numbered as they appear in the files, or by id if the rows are shuffled.
    order = np.arange(len(episodes))
    if not is_shuffled:
        place_in_files = np.argsort(index.segments["number"])
        order = np.argsort(place_in_files[segments["number"][links.firsts]])
    episodes = episodes[order]
    pieces = -(-episodes["rows"] // (shaper.cut_at or episodes["rows"]))
    episodes["number"] = cols.offsets_of(pieces)[:-1]
    gatherer = EpisodeGatherer(_tagged_slices(index, links, np.argsort(order)), 0, episodes, shaper)

    policies = sorted(set().union(*(part.policies for part in index.parts)))
    if len(policies) > 1:
        found.decisions.append(f"all the policies {policies} are read; --policy chooses one")
    reading = dataclasses.replace(
        index.reading,
        ends=_ends(index, links, shaper.cut_at and options.time_limit),
        decisions=(*index.reading.decisions, *found.decisions),
    )
    outcome = _outcome(links, shaper, episodes, int(pieces.sum()), options)
    warnings += links.warnings
    return Stitched(index, options, reading, found.questions, warnings, gatherer, outcome)


def _check(links: Links, found: Findings, cut_at: int | None) -> None:
    """Runs the checks. A question that may be the cause of others comes before them."""
    of_linking, found.questions = found.questions, []
    checks.check_observation(links, found)
    unused_columns.check_order(links, found)
    checks.check_spelling(links, found)
    checks.check_agents(links, found)
    found.questions += of_linking
    flag_checks.check_flags(links, found)
    if cut_at is None:
        unused_columns.check_boundaries(links, found)
    if cut_at is None and links.ordered:
        checks.check_single_steps(links, found)
        checks.check_chain(links, found)
        suspect_rows.check_alignment(links, found)
        end_checks.check_time_limit(links, found)
        end_checks.check_unmarked_ends(links, found)


def _unmarked_limit(links: Links, found: Findings) -> int | None:
    """The rows that `time_limit` cuts episodes at, or None if they are not to be cut.

    They are cut if some are too long, and no ids, restarting `t` or final rows mark their ends.
    """
    index, limit = found.index, found.options.time_limit
    if limit is None or not links.ordered:
        return None
    # With a late shift, an episode's first row is no step.
    rows = limit + ("late" in found.options.shift.values())
    too_long = links.steps > rows
    if not too_long.any():
        return None
    starts = links.segments["t"][links.firsts] if index.has_t else np.arange(0)
    if index.has_ids or len(np.unique(starts)) < len(starts) or links.segments["is_final"].any():
        longest = int(links.steps.max())
        problem = f"this episode is longer than the time limit of {limit}"
        answer = Answer("the longest episode shows the limit", {"time_limit": longest})
        place = index.place(links.segments, links.marking(too_long))
        found.ask("too long", "ends", place, problem, [answer])
        return None
    return rows


def _first_steps(links: Links) -> Array | int:
    if not links.counts_steps:
        return 0
    t = links.segments["t"][links.firsts]
    t = t - (t.min() == 1)
    # An index that runs on from one episode to the next says nothing about where they start.
    runs_on = len(t) > 1 and (t == 0).sum() <= 1 and links.segments["ended"].sum() > 1
    return 0 if t.min() < 0 or runs_on else t


def _tagged_slices(index: TableIndex, links: Links, numbers: Array) -> list[TaggedSlice]:
    """The slices, with each segment's episode number and its first row's position in that episode.

    `numbers` has each linked episode's number. A segment that is left out gets episode -1.
    """
    group = cols.offsets_of(~links.joined)
    rows_before = cols.offsets_of(links.segments["length"])
    episode = np.full(len(index.segments["number"]), -1)
    episode[links.segments["number"]] = numbers[group]
    position = np.zeros(len(episode), np.int64)
    position[links.segments["number"]] = rows_before[:-1] - rows_before[links.firsts][group]
    tagged = []
    start = 0
    for file_slice, reader, part in zip(index.slices, index.readers, index.parts, strict=True):
        own = slice(start, start := start + part.segment_count)
        stretches = all_stretches(part)
        tagged.append(
            TaggedSlice(
                file_slice.name, reader, stretches, episode[own], position[own], index.schema
            )
        )
    return tagged


def _outcome(
    links: Links, shaper: Shaper, episodes: Array, count: int, options: ReadOptions
) -> str:
    has_final_row = links.segments["is_final"][links.lasts]
    has_final_row = has_final_row | shaper.has_final_rows | shaper.keeps_final_rows
    steps = links.rows - has_final_row.sum() - episodes["drops_first_row"].sum()
    if not links.ordered:
        return f"{steps:,} transitions in no order"
    terminated = links.any_in_episode("terminated") & (links.steps != options.time_limit)
    unmarked = options.ends == "terminated" and not links.segments["ended"].any()
    terminations = (~episodes["goes_on"] if unmarked else terminated).sum()
    counted = "1 episode" if count == 1 else f"{count:,} episodes"
    return f"{counted}, {terminations:,} of them terminated, and {steps:,} steps"


def _ends(index: TableIndex, links: Links, cut_at: int | None) -> tuple[str, ...]:
    """The rules by which an episode ends, in words."""
    if not links.ordered:
        return ("after each step, since the rows have no time order",)

    def named(*names: str) -> str:
        return " or ".join(f"'{index.source(name)}'" for name in names if index.source(name))

    has_chain = links.segments["has_next"].any() and not index.has_ids
    # Each rule, and whether it applies.
    rules = {
        f"where {named(*roles.FLAGS)} is set": named(*roles.FLAGS),
        f"where {named('discount')} is 0": named("discount"),
        f"before {named('episode_start')} is set": named("episode_start"),
        f"where {named('episode_id')} changes": index.has_ids,
        f"where {named('t')} restarts or has a gap": named("t"),
        "where next_obs is not the next obs": has_chain and not index.has_t,
        "at a row with no action": links.segments["is_final"].any(),
        "after every step" if cut_at == 1 else f"after {cut_at} steps": cut_at,
    }
    found = (*(rule for rule, applies in rules.items() if applies), *index.reading.ends)
    return found or ("with its file or record",)
