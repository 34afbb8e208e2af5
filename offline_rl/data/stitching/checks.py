"""Checks the linked episodes' observations, ids and order, and asks about what looks wrong."""

import unicodedata

import numpy as np

from offline_rl.core import column_names
from offline_rl.data.questions import Answer, Doubt
from offline_rl.data.reading import CATEGORY, NAME
from offline_rl.data.stitching.findings import (
    FEWEST,
    ONE_STEP_EACH,
    Findings,
    named,
    unused,
)
from offline_rl.data.stitching.linking import Links
from offline_rl.data.stitching.ordering import same
from offline_rl.data.tables import roles, scalars

# Columns with these names may just record who served a customer or which variant was shown, and
# need not mean that each value has episodes of its own.
_NAMES_OF_STAFF = ("agent", "agent_id", "policy_id")


def check_observation(links: Links, found: Findings) -> None:
    """Asks if the observation holds the step's own action or reward.

    A policy that is trained on such a leak scores well offline, but has learned nothing.
    """
    index = found.index
    by_role = index.reading.roles
    observed = {name: by_role[name] for name in column_names.under("obs", by_role)}
    for role in ("action", "reward"):
        own = [
            s.removeprefix("-") for name in column_names.under(role, by_role) for s in by_role[name]
        ]
        is_varied = role == "action" and links.rows >= FEWEST and np.ptp(links.segments["content"])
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
    """Asks if two episode ids differ only in spelling, as `Bob` and `bob.` do.

    Keys such as `aB3` and `Ab3` are truly different, so the user has to say.
    """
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
        # An accent that is stored apart from its letter makes the same text.
        texts = {unicodedata.normalize("NFC", each) for each in index.ids.tolist()}
        found.ask("spelling", "order", place, problem, answers, len(texts) == len(counts))


def check_agents(links: Links, found: Findings) -> None:
    """Asks if an agent or policy column splits episodes, with no other evidence that it should."""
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


def check_chain(links: Links, found: Findings) -> None:
    """Asks if, within an episode, a step's `next_obs` is not the following step's `obs`."""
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
    """Asks if each row became an episode, although the rows seem to follow each other."""
    index, segments = found.index, links.segments
    if links.lengths.max() > 1 or links.rows < FEWEST or segments["ended"].all():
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
