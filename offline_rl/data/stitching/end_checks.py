"""Tests how episodes end: for good, at a time limit, or only where the log stops."""

import math

import numpy as np

from offline_rl.core.specs import Array
from offline_rl.data.questions import Answer
from offline_rl.data.stitching.findings import (
    AS_LOGGED,
    FEWEST,
    ONE_STEP_EACH,
    Findings,
    named,
)
from offline_rl.data.stitching.linking import Links
from offline_rl.data.tables import roles


def check_time_limit(links: Links, found: Findings) -> None:
    """Asks if a flag that is read as a termination seems to mark a time limit."""
    index, options = found.index, found.options
    terminated, ended = links.any_in_episode("terminated"), links.any_in_episode("ended")
    steps = links.steps
    limit = int(steps.max())
    at_limit = steps == limit
    source = index.source("terminated", "done")
    if options.ends != "auto" or not source or (ended & ~terminated & at_limit).any():
        return
    place = index.place(links.segments, links.marking(terminated & at_limit))
    has_two_flags = {"terminated", "done"} <= index.reading.roles.keys()
    if (
        has_two_flags
        and terminated.sum() > 1
        and at_limit[terminated].all()
        and (ended != terminated).any()
    ):
        answers = [named("it marks the time limit", "truncated", source)]
        answers.append(Answer("those are true ends", AS_LOGGED))
        problem = f"'{source}' is set only after {limit} steps, and never at an earlier end"
        found.ask("limit", "ends", place, problem, answers, is_settled=options.time_limit == limit)
        return
    # A column with Gymnasium's name, or one that the user chose as `terminated`, is trusted.
    is_plain = roles.plain(source).endswith(("terminated", "terminateds", "terminations"))
    if is_plain or found.is_chosen("terminated") or options.time_limit == limit:
        return
    if limit >= FEWEST and _piles_up(steps[terminated], limit):
        answers = [
            Answer(f"{limit} steps are a time limit", {"time_limit": limit}),
            Answer("those are true ends", AS_LOGGED),
        ]
        count = (terminated & at_limit).sum()
        problem = (
            f"'{source}' ends {count:,} episodes after exactly {limit} steps, and none is longer"
        )
        # RLlib's `dones` are Gym's, which a time limit sets too.
        is_rllib = (source, index.source("episode_id")) == ("dones", "eps_id")
        found.ask("limit", "ends", place, problem, answers, is_settled=is_rllib)


def _piles_up(lengths: Array, limit: int) -> bool:
    """Whether more episodes have this length than the lengths just below it can explain."""
    window = limit // 4
    rate = (((lengths < limit) & (lengths >= limit - window)).sum() + 1) / window
    count = int((lengths == limit).sum())
    # Some length is the longest, so one episode there is no surprise. This is the Poisson
    # probability of the others.
    log_chance = (count - 1) * math.log(rate) - rate - math.lgamma(max(1, count))
    return count >= 3 and count > 2 * rate and log_chance < math.log(1e-3)


def stops_early(links: Links, found: Findings) -> Array:
    """`[episodes]`: whether each one stops before the log does, with no later rows to continue it.

    Time is the step index or a clock column. With neither, its length is compared with the longest
    episode's.
    """
    segments = links.segments
    is_last_of_id = np.append(~links.may_join, True)[links.lasts]
    clocks = [hint for hint in found.hints("clock") if hint.is_plain]
    if found.index.has_t:
        starts = segments["t"][links.firsts]
        ends = (segments["t"] + segments["length"] - 1)[links.lasts]
    elif clocks:
        starts, ends = (
            segments[clocks[0].key][links.firsts, 0],
            segments[clocks[0].key][links.lasts, 1],
        )
    else:
        starts, ends = np.ones(len(links.lasts)), links.lengths
    is_long = links.lengths > 1
    if not is_long.any():
        return np.asarray(is_last_of_id)
    spacing = np.quantile((ends - starts)[is_long] / (links.lengths[is_long] - 1), 0.95)
    return np.asarray(is_last_of_id & (ends.max() - ends > 0.9 * spacing))


def check_unmarked_ends(links: Links, found: Findings) -> None:
    """With no end flags, asks whether episodes that stop early terminated or were only cut off."""
    index = found.index
    has_flags = index.source(*roles.FLAGS, "discount")
    if has_flags or "reward" not in index.schema or found.options.ends != "auto":
        return
    if len(links.firsts) == 1:
        _check_one_long_episode(links, found)
    # A length that nearly all episodes have is a limit, though a few may overrun it.
    usual = np.quantile(links.lengths, 0.97, method="lower")
    is_early = stops_early(links, found) & (links.lengths < usual)
    # Rewards that come only at an episode's end are its outcome, whatever the flags.
    paid = links.steps.sum() - index.tally.rows["no reward"]
    if is_early.sum() < max(FEWEST, 0.05 * len(is_early)) or paid <= len(is_early):
        return
    answers = [
        *(
            named(f"'{name}' marks the true ends", "terminated", name)
            for name in _end_marks(links, found)
        ),
        Answer("they ended for good, as when a customer leaves", {"ends": "terminated"}),
        Answer("they go on, and only their log stops", AS_LOGGED),
    ]
    problem = f"{is_early.sum():,} episodes stop before the log does, and no column says why"
    found.ask(
        "unmarked", "ends", index.place(links.segments, links.marking(is_early)), problem, answers
    )


def _check_one_long_episode(links: Links, found: Findings) -> None:
    """Asks if nothing marks any episode, since the rows may be independent one-step decisions."""
    index = found.index
    is_marked = index.has_ids or index.has_t or links.has_chain or links.segments["is_final"].any()
    is_confirmed = index.options.episode_ids != "auto" or index.slices[0].format == "arrays"
    if links.rows >= 10 * FEWEST and not (is_marked or is_confirmed):
        answers = [ONE_STEP_EACH, *found.as_ids(), Answer("each row leads to the next", AS_LOGGED)]
        problem = "no id, index or end flag marks the episodes, so all the rows are read as one"
        found.ask("unmarked", "ends", index.place(links.segments), problem, answers)


def _end_marks(links: Links, found: Findings) -> list[str]:
    """The columns of zeros and ones that are set only on the last rows of episodes."""
    marks = []
    for hint in found.hints("flag"):
        last_values = links.segments[hint.key][:, 1]
        inside = found.index.tally.trends[hint].sets + last_values[:-1][links.joined].sum()
        if not inside and last_values.any():
            marks.append(hint.name)
    return marks
