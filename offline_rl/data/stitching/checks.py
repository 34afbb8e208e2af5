"""Tests the episodes that a reading gives against the columns that have a role."""

import math

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.specs import Array
from offline_rl.data.questions import Answer, Doubt
from offline_rl.data.reading import CATEGORY, NAME
from offline_rl.data.stitching import ordering
from offline_rl.data.stitching.findings import (
    AS_LOGGED,
    NEWEST_FIRST,
    ONE_STEP_EACH,
    Findings,
    named,
    unused,
)
from offline_rl.data.stitching.linking import Links
from offline_rl.data.stitching.ordering import same
from offline_rl.data.stitching.suspect_rows import DROP
from offline_rl.data.tables import roles, scalars

# With fewer steps or episodes, a pattern may well be chance.
_FEWEST = 10
# These may only say who served a customer, or which variant was shown.
_NAMES_OF_STAFF = ("agent", "agent_id", "policy_id")


def check_observation(links: Links, found: Findings) -> None:
    """A policy that sees the action or its reward scores well, and has learned nothing."""
    index = found.index
    by_role = index.reading.roles
    observed = {name: by_role[name] for name in column_names.under("obs", by_role)}
    for role in ("action", "reward"):
        own = [
            s.removeprefix("-") for name in column_names.under(role, by_role) for s in by_role[name]
        ]
        is_varied = role == "action" and links.rows >= _FEWEST and np.ptp(links.segments["content"])
        for name, sources in observed.items():
            copies = [s for s in sources if index.tally.rows.get(("unlike the action", s)) == 0]
            leaked = [
                source for source in sources if source in own or (is_varied and source in copies)
            ]
            if not leaked or found.options.shift.get(role) == "late" or found.options.acting:
                continue
            others = [s for each in observed.values() for s in each if s not in leaked]
            answers = [named("the policy cannot know it in time", "obs", *others)] if others else []
            meaning = f"the {role} is the value that it has in the next row"
            answers.append(Answer(meaning, {"shift": {role: "late"}}))
            problem = f"'{leaked[0]}' is part of '{name}', but it holds the step's own {role}"
            found.ask("leak", "steps", index.place(links.segments), problem, answers)


def check_spelling(links: Links, found: Findings) -> None:
    """Are two ids one name? A key such as `aB3` differs from `Ab3`, so the user has to say."""
    index = found.index
    sources = index.reading.roles.get("episode_id", ())
    if index.ids.dtype.kind != "U" or any(source in index.reading.kinds for source in sources):
        return
    _, name_of, counts = np.unique(
        scalars.as_names(index.ids), return_inverse=True, return_counts=True
    )
    alike = np.flatnonzero(name_of == counts.argmax())
    if len(alike) > 1:
        first, second = index.ids[alike[:2]].tolist()
        answers = [
            Answer("they are one", {"kinds": dict.fromkeys(sources, NAME)}),
            Answer("they are two", {"kinds": dict.fromkeys(sources, CATEGORY)}),
        ]
        place = index.place(links.segments, links.segments["id"] == alike[0])
        problem = f"the ids {first!a} and {second!a} differ only in their spelling"
        found.ask("spelling", "order", place, problem, answers)


def check_agents(links: Links, found: Findings) -> None:
    """Does each agent really have episodes of its own?"""
    index, segments = found.index, links.segments
    splits = same(segments, "id") & ~same(segments, "actor")
    opens = np.append(True, ~same(segments, "trajectory"))
    each_ends = index.has_ids and segments["ended"][np.roll(opens, -1)].mean() > 0.9
    each_counts = links.counts_steps and np.array_equal(links.joined, links.may_join)
    if not splits.any() or each_ends or links.has_chain:
        return
    if each_counts and np.ptp(segments["t"][opens]) == 0:
        return
    for role in ("agent", "policy"):
        source = index.source(role)
        is_chosen = found.is_chosen(role) or (role == "policy" and found.options.policy)
        if roles.plain(source) in _NAMES_OF_STAFF and not is_chosen:
            answers = [unused(source), named("each has episodes of its own", role, source)]
            problem = f"'{source}' changes, and nothing shows whether that parts the episodes"
            found.ask(
                role, "order", index.place(segments, np.append(False, splits)), problem, answers
            )


def check_flags(links: Links, found: Findings) -> None:
    """Do the ids, the index and the next observations agree with the end flags?"""
    index, segments = found.index, links.segments
    ended = segments["ended"]
    role = _flag_role(links, found)
    if role is None or not links.ordered:
        return
    source = index.source(role)
    is_marked = segments["starts"][1:] if role == "episode_start" else ended[:-1]
    goes_on = same(segments, "trajectory") & ~segments["is_final"][1:] & ~segments["is_final"][:-1]
    goes_on &= ~links.chain_breaks
    if index.has_t:
        advance = ordering.advances(segments)
        goes_on &= advance == 1 if links.counts_steps else advance >= 0
    else:
        goes_on &= same(segments, "file")
    conflicts = goes_on & is_marked
    if not conflicts.any():
        return

    place = index.place(segments, np.append(False, conflicts))
    flipped = source[1:] if source.startswith("-") else f"-{source}"
    opposite = named("it is set while an episode goes on", role, flipped)
    share = is_marked.sum() / links.rows
    problem = f"'{source}' is set in {share:.0%} of the rows"
    has_witness = index.has_ids or links.counts_steps or segments["has_next"].any()
    is_on_first_rows = (segments["length"][:-1] == 1)[conflicts].all() and not ended[-1]
    on_first_rows = [NEWEST_FIRST, named("it marks an episode's start", "episode_start", source)]
    if has_witness and not links.row_pairs(goes_on & ~is_marked) and not ended.all():
        problem += ", in all but the last of each episode"
        answers = [opposite, *on_first_rows, unused(source)]
        is_settled = conflicts.sum() >= _FEWEST and not found.is_chosen(role)
        if conflicts.sum() > 1 and found.options.ends == "auto":
            found.ask("flags", "order", place, problem, answers, is_settled)
            return
    if index.has_ids:
        # A customer or a machine may have many episodes, but not an episode's own id.
        is_sticky = ended[1:][conflicts].all() and (segments["length"][1:] == 1)[conflicts].all()
        is_odd = (is_sticky and links.lengths.max() > 1) or (is_on_first_rows and share < 0.5)
        if links.counts_steps or is_odd or not found.is_chosen("episode_id"):
            ids = index.reading.roles["episode_id"]
            answers = [
                *(on_first_rows if is_on_first_rows else []),
                *([Answer("the rows after it only pad the episode", DROP)] if is_sticky else []),
                *([opposite] if share > 0.5 else []),
                *found.as_ids(),
                unused(source),
                named("one id has several episodes", "env_id", *ids),
            ]
            problem = f"'{','.join(ids)}' goes on after '{source}' has ended its episode"
            found.ask("flags", "order", place, problem, answers)
    elif found.options.ends == "auto" and links.rows >= _FEWEST and not has_witness:
        as_logged = Answer("it is right as it is", AS_LOGGED)
        if not ended.all() and share > (0.9 if ended[-1] else 0.7):
            found.ask("flags", "order", place, problem, [opposite, as_logged])
        elif (
            ended[0]
            and not ended[-1]
            and links.lengths[0] == 1 < links.lengths[1:-1].min(initial=2) - 1
        ):
            problem = f"'{source}' is set in the first row, and not in the last"
            found.ask("flags", "order", place, problem, [*on_first_rows, as_logged])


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


def check_chain(links: Links, found: Findings) -> None:
    """Does each step lead to the next?"""
    index = found.index
    breaks = links.joined & links.chain_breaks & ~links.segments["is_final"][1:]
    if not breaks.any():
        return
    answers = [found.without_next_obs()]
    if not index.has_t:
        ids = index.reading.roles["episode_id"]
        answers += [*found.as_ids(), *found.as_orders()]
        answers.append(named("steps are missing there", "env_id", *ids))
    doubt: Doubt = "ends" if index.has_t or found.hints("t") else "order"
    place = index.place(links.segments, np.append(False, breaks))
    problem = f"the next_obs of the step before is not this obs, in {breaks.sum():,} places"
    found.ask("chain", doubt, place, problem, answers)


def check_single_steps(links: Links, found: Findings) -> None:
    """If every episode is one step, does something show that the rows follow each other?"""
    index, segments = found.index, links.segments
    if links.lengths.max() > 1 or links.rows < _FEWEST or segments["ended"].all():
        return
    place = index.place(segments)
    if index.has_t and same(segments, "trajectory").any() and np.ptp(segments["t"]) == 0:
        source = index.source("t")
        if found.options.time_limit != 1:
            answers = [*found.as_orders(), unused(source), ONE_STEP_EACH]
            problem = f"the step index '{source}' never moves, so each row is read as an episode"
            found.ask("single steps", "order", place, problem, answers)
    elif index.has_ids and not same(segments, "id").any():
        counts_up = index.has_t and 1 < len(np.unique(segments["t"])) <= links.rows / 2
        counts_up = counts_up and (np.diff(segments["t"]) == 1).mean() > 0.5
        if counts_up or links.chain_holds.mean() > 0.5:
            ids = index.reading.roles["episode_id"]
            problem = f"each row has another '{','.join(ids)}', although the rows follow each other"
            found.ask("single steps", "order", place, problem, [unused(*ids)])


def check_time_limit(links: Links, found: Findings) -> None:
    """Is a flag that may mean either a termination, or a time limit?"""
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
    # Gymnasium's own word, and the user's, are taken at face value.
    is_plain = roles.plain(source).endswith(("terminated", "terminateds", "terminations"))
    if is_plain or found.is_chosen("terminated") or options.time_limit == limit:
        return
    if limit >= _FEWEST and _piles_up(steps[terminated], limit):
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
    """The episodes whose rows stop for good before the log does, or else before the longest one."""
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
    """With no end flag, does an episode that stops early still go on?"""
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
    if is_early.sum() < max(_FEWEST, 0.05 * len(is_early)) or paid <= len(is_early):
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
    """It may as well be many decisions that have nothing to do with each other."""
    index = found.index
    is_marked = index.has_ids or index.has_t or links.has_chain or links.segments["is_final"].any()
    is_confirmed = index.options.episode_ids != "auto" or index.slices[0].format == "arrays"
    if links.rows >= 10 * _FEWEST and not (is_marked or is_confirmed):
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
