"""Which of a table's columns are the observation, the action and so on."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from offline_rl.core import column_names
from offline_rl.core.errors import DataError

# Before Gymnasium, a time limit set `done` and left its mark in the step's info.
TIME_LIMIT_MARKS = tuple(
    f"{info}timelimit.truncated" for info in ("", "info.", "infos.", "info/", "infos/")
)
# Extra columns that tell apart the environments of a vectorised logger.
ENVIRONMENT = ("env_id", "env_index", "env_idx")
# In order of preference. Case, spaces and hyphens do not count.
USUAL_NAMES = {
    "obs": ("obs", "observation", "observations", "state", "states", "o_t"),
    "action": ("action", "actions", "a_t"),
    "reward": ("reward", "rewards", "r_t", "next.reward"),
    "next_obs": (
        *("next_obs", "new_obs", "next_observation", "next_observations"),
        *("next_state", "next_states", "o_tp1"),
    ),
    "terminated": (
        *("terminated", "terminateds", "terminal", "terminals", "termination", "terminations"),
    ),
    "truncated": (
        *("truncated", "truncateds", "timeout", "timeouts", "truncation", "truncations"),
        *("next.truncated", *TIME_LIMIT_MARKS),
    ),
    "done": ("done", "dones", "next.done", "is_done"),
    "discount": ("d_t", "discount", "discounts"),
    "episode_id": (
        *("episode_id", "eps_id", "episode", "episode_index", "episode_ids", "episodes"),
        *("trajectory_id", "traj_id"),
    ),
    "t": ("t", "step", "frame_index", "step_index", "timestep"),
    "agent": ("agent_index", "agent_id"),
    "policy": ("module_id", "policy_id"),
    "action_prob": ("action_prob",),
    "action_logp": ("action_logp",),
}
# Connectors write these for the model, so a stored column of that name must not reach it unasked.
_RESERVED = ("prev_action", "prev_reward", "state_in", "next_state_in")
_NESTED = ("obs", "next_obs", "action")

# Our name for a column, and the table's column, or its columns that make up one vector.
Sources = dict[str, str | list[str]]


def resolve(found: Sequence[str], chosen: Mapping[str, str | Sequence[str]], file: str) -> Sources:
    """Maps our names to the table's. Columns with no known role keep their own name."""
    choices = tuple((n, s if isinstance(s, str) else tuple(s)) for n, s in chosen.items())
    try:
        return dict(_resolve(tuple(found), choices))
    except DataError as error:
        raise DataError(f"{file}: {error}") from None


# A file with one batch a line asks the same question for every line.
@functools.lru_cache(256)
def _resolve(found: Sequence[str], chosen: Iterable[tuple[str, str | Sequence[str]]]) -> Sources:
    sources: Sources = {}
    for ours, theirs in chosen:
        if isinstance(theirs, str):
            sources |= _match(ours, theirs, found) or _refuse(ours, theirs, found)
        else:
            parts = {name: _match("", name, found).get("") for name in theirs}
            for name in (name for name, part in parts.items() if not isinstance(part, str)):
                _refuse(ours, name, found)
            sources[ours] = [str(parts[name]) for name in theirs]
    for ours, usual in USUAL_NAMES.items():
        if not column_names.under(ours, sources):
            free = _unused(found, sources)
            candidates = (_match(ours, name, free) for name in usual)
            sources |= next(filter(None, candidates), {})
    for ours in ("obs", "action"):
        if not column_names.under(ours, sources):
            raise DataError(
                f"expected a column for '{ours}', named "
                f"{' or '.join(USUAL_NAMES[ours][:3])}. The columns are: {listing(found)}. Name "
                f"it with --column {ours}=SOURCE (columns={{'{ours}': SOURCE}})."
            )
    for name in _unused(found, sources):
        clashes = (
            column_names.root(name) in (*USUAL_NAMES, *_RESERVED)
            or name in sources
            or name.startswith("@")
        )
        sources[f"extra_{name}" if clashes else name] = name
    return sources


def _refuse(ours: str, theirs: str, found: Sequence[str]) -> NoReturn:
    raise DataError(
        f"there is no column {theirs!r} to read '{ours}' from. The columns are: {listing(found)}."
    )


def used(sources: Sources, ours: Iterable[str]) -> list[str]:
    """The table's columns behind some of ours."""
    theirs = (sources[name] for name in ours)
    return [name for source in theirs for name in ([source] if isinstance(source, str) else source)]


@functools.lru_cache(4096)
def plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def listing(found: Sequence[str]) -> str:
    shown = ", ".join(repr(name[:40]) for name in found[:50])
    return shown + (f" and {len(found) - 50} more" if len(found) > 50 else "") or "none"


def canonical(chosen: Mapping[str, str | Sequence[str]]) -> dict[str, str | Sequence[str]]:
    """The user's choices under our names. They may use any of the usual ones, such as `actions`."""
    meaning = {usual: name for name, all_usual in USUAL_NAMES.items() for usual in all_usual}
    return {meaning.get(name, name): source for name, source in chosen.items()}


def _unused(found: Sequence[str], sources: Sources) -> list[str]:
    taken = set(used(sources, sources))
    return [name for name in found if name not in taken]


def _match(ours: str, wanted: str, found: Sequence[str]) -> Sources:
    """A column of that name, numbered ones (`obs_0`, `obs[1]`), or named parts (`obs.arm`)."""
    if wanted in found:
        return {ours: wanted}
    stem = re.escape(plain(wanted))
    same = [name for name in found if plain(name) == plain(wanted)]
    if len(same) > 1:
        raise DataError(f"{listing(same)} could each be '{ours}'. Choose with --column.")
    if same:
        return {ours: same[0]}
    if column_names.root(ours) in USUAL_NAMES and column_names.root(ours) not in _NESTED:
        return {}
    numbered = {
        int(hit[1]): name
        for name in found
        if (hit := re.fullmatch(stem + r"[_.\[]?([0-9]{1,6})\]?", plain(name)))
    }
    if numbered:
        first = min(*numbered, 1)
        absent = sorted(set(range(first, max(numbered))) - set(numbered))
        if absent:
            raise DataError(
                f"the numbered columns of '{ours}' lack number {absent[0]}. "
                f"Add it, or list the ones to use with --column {ours}=A,B,C."
            )
        return {ours: [numbered[number] for number in sorted(numbered)]}
    parts = [name for name in found if re.fullmatch(stem + r"[./].+", plain(name))]
    return {f"{ours}/{name.strip()[len(wanted) + 1 :]}": name for name in parts}
