"""Which of a table's columns are the observation, the action and so on, going by their names."""

import fnmatch
import functools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from offline_rl.core import column_names
from offline_rl.core.errors import DataError, abridged
from offline_rl.data.options import UNUSED, ColumnChoices, ReadOptions
from offline_rl.data.options import names_of as names_of

# Before Gymnasium, a time limit set `done` and left its mark in the step's info.
TIME_LIMIT_MARKS = ("timelimit.truncated", "info.timelimit.truncated", "infos.timelimit.truncated")
FLAGS = ("terminated", "truncated", "done")
# Each agent, policy and environment has episodes of its own.
ACTORS = ("agent", "policy", "env_id")
IDS = ("episode_id", *ACTORS)
# A DataFrame's index, or the first column of a CSV file if that has no name.
INDEX = "@index"

# For each role, in order of preference. Case, spaces and hyphens do not count, and `/` is `.`.
USUAL_NAMES = {
    "obs": ("obs", "observation", "observations", "state", "states", "o_t"),
    "action": ("action", "actions", "a_t", "act", "acts"),
    "reward": ("next.reward", "reward", "rewards", "r_t", "rew", "rews"),
    "next_obs": (
        "next_obs", "new_obs", "next_observation", "next_observations", "next_state",
        "next_states", "o_tp1",
    ),
    "terminated": (
        "next.terminated", "terminated", "terminateds", "terminal", "terminals", "termination",
        "terminations", "is_terminal",
    ),
    "truncated": (
        "next.truncated", "truncated", "truncateds", "timeout", "timeouts", "truncation",
        "truncations", *TIME_LIMIT_MARKS,
    ),
    "done": ("next.done", "done", "dones", "is_done", "episode_terminals", "is_last"),
    "episode_start": ("episode_start", "episode_starts", "is_first", "is_init"),
    "discount": ("d_t", "discount", "discounts"),
    "episode_id": (
        "episode_id", "eps_id", "episode", "episode_index", "episode_ids", "episodes",
        "trajectory_id", "traj_id", "traj_ids", "collector.traj_ids",
    ),
    "t": ("t", "step", "frame_index", "step_index", "timestep"),
    # It only sorts the rows, where `t` also shows gaps.
    "order_by": (),
    "env_id": ("env_id", "env_index", "env_idx"),
    "agent": ("agent_index", "agent_id", "agent"),
    "policy": ("module_id", "policy_id", "policy"),
    "action_prob": ("action_prob",),
    "action_logp": ("action_logp",),
}  # fmt: skip
# These names have other meanings too. Such a column keeps its role only if its values fit, and
# stays an extra column either way.
LOOSE_NAMES = frozenset({
    "rew", "rews", "is_terminal", "episode_terminals", "is_last", *USUAL_NAMES["episode_start"],
    "traj_ids", "collector.traj_ids", "agent", "policy", "env_index", "env_idx",
})  # fmt: skip
# Connectors write these for the model, so a stored column of that name must not reach it unasked.
_RESERVED = ("prev_action", "prev_reward", "state_in", "next_state_in", "chunk_mask")
# The roles whose value can have several columns.
NESTED = ("obs", "next_obs", "action")
# For these, `-SOURCE` is the column's opposite: a flag negated, an order reversed, a cost.
_SIGNED = (*FLAGS, "episode_start", "t", "order_by", "reward")
# A folder named `step=500` is mostly a checkpoint's, and one named `reward=dense` a variant's.
_ROLES_OF_FOLDER_KEYS = (*IDS, "action", *FLAGS)
_NEXT_OBS_PATTERNS = ("next.{}", "next_{}", "{}_next", "new_{}")
_MOST_NAMES_LISTED = 50

# Our name for a column, and the table's column, or its columns that make up one value.
Sources = dict[str, str | list[str]]


class MissingColumnError(DataError):
    """The table lacks a column that is needed."""

    # Whether it has neither an observation nor an action, and so is no log of steps at all.
    lacks_both = True


class _Request(NamedTuple):
    """All that the roles depend on, in a form that can be cached."""

    found: tuple[str, ...]
    chosen: tuple[tuple[str, str | tuple[str, ...]], ...]
    roleless: frozenset[str]
    folder_keys: tuple[str, ...]
    chooses_policy: bool
    # The roles that the table has to have. None is `obs`, `action` and all that the user chose.
    required: frozenset[str] | None


def resolve(found: Iterable[str], options: ReadOptions, place: str) -> Sources:
    """Maps our names to the table's. Columns with no role keep their own name."""
    own = tuple(found)
    chosen = tuple(
        (ours, theirs if isinstance(theirs, str) else tuple(theirs))
        for ours, theirs in options.columns.items()
    )
    keys = tuple(key for key in options.folder_keys if key not in own)
    required = options.acting.reads - {"action", "reward"} if options.acting else None
    request = _Request(own, chosen, options.roleless, keys, options.policy is not None, required)
    try:
        return dict(_resolve(request))
    except DataError as error:
        error.args = (f"{place}: {error}",)
        raise


def holds_steps(found: Iterable[str], options: ReadOptions) -> bool:
    """Whether these columns have an observation and an action among them."""
    needed = ("obs", "action")
    chosen = {
        ours: options.columns[ours] for ours in options.columns if column_names.root(ours) in needed
    }
    try:
        resolve(found, options.replace(columns=chosen), "")
    except MissingColumnError:
        return False
    except DataError:
        pass
    return True


def has_role(name: str) -> bool:
    """Whether one of our names is a role's, and not an extra column's."""
    return column_names.root(name) in USUAL_NAMES


def extra_name(name: str, sources: Sources) -> str:
    """Our name for a column that has no role: its own, unless that means something to us."""
    is_ours = has_role(name) or column_names.root(name) in _RESERVED or name[:1] == "@"
    return f"extra_{name}" if is_ours or name in sources else name


def used(sources: Sources, ours: Iterable[str]) -> list[str]:
    """The table's columns behind some of ours."""
    return [theirs for name in ours for theirs in names_of(sources[name])]


def roles_by_source(sources: Sources) -> dict[str, str]:
    """The role of each of the table's columns that has one."""
    return {
        theirs: column_names.root(ours)
        for ours in filter(has_role, sources)
        for theirs in names_of(sources[ours])
    }


def is_chosen(source: str, options: ReadOptions) -> bool:
    """Whether the user named this column."""
    return any(plain(source) == plain(name) for name in chosen_names(options))


def chosen_names(options: ReadOptions) -> list[str]:
    """The table's columns that the user named."""
    names = [name for source in options.columns.values() for name in names_of(source)]
    return [name.removeprefix("-") for name in names]


def is_opposite(role: str, sources: Sources, options: ReadOptions) -> bool:
    """Whether the user chose `-SOURCE` for this role."""
    return options.columns.get(role) == f"-{sources[role]}"


def matching(pattern: str, found: Iterable[str]) -> list[str]:
    """The names that a pattern such as `joint_*` matches, in an order that all files share."""
    wildcard = plain(pattern).replace("[", "[[]")
    names = [name for name in found if fnmatch.fnmatchcase(plain(name), wildcard)]
    return sorted(names, key=column_names.natural_key)


@functools.lru_cache(4096)
def plain(name: str) -> str:
    """A name in the form in which names are compared: `Next/Obs X` gives `next.obs_x`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower()).replace("/", ".")


def role_named(name: str) -> str | None:
    """The role that a column of this name usually has."""
    return _ROLE_BY_NAME.get(plain(name))


def listing(found: Sequence[str]) -> str:
    return (
        abridged([repr(name[:40]) for name in found if name != INDEX], _MOST_NAMES_LISTED) or "none"
    )


def canonical(chosen: Mapping[str, str | Sequence[str]]) -> ColumnChoices:
    """The user's choices under our names. They may use any of the usual ones, such as `actions`."""
    for name, source in chosen.items():
        if not isinstance(source, Iterable) or source in ([], ()):
            raise DataError(f"columns needs a name or a list for {name!r}, but has {source!r}.")
    return {
        _ROLE_BY_NAME.get(name, name): source if isinstance(source, str) else list(source)
        for name, source in chosen.items()
    }


_ROLE_BY_NAME = {name: role for role, names in USUAL_NAMES.items() for name in names}


# Cached, since a file with one batch a line makes the same request for every line.
@functools.lru_cache(256)
def _resolve(request: _Request) -> Sources:
    found = [*request.found, *request.folder_keys]
    sources = _chosen_sources(request, found)
    chosen = set(used(sources, sources))

    for role in USUAL_NAMES:
        if not column_names.under(role, sources) and not (role == "t" and "order_by" in sources):
            sources |= _by_name(role, sources, request)
    needed = ["obs", "action"]
    if request.required:
        needed = [role for role in needed if role in request.required]
    absent = [role for role in needed if not column_names.under(role, sources)]
    if absent:
        role = absent[0]
        example = next(
            (f"{name}_*" for name in USUAL_NAMES[role] if matching(f"{name}_*", found)), ""
        )
        advice = f", such as {shlex.quote(f'{role}={example}')}" if example else ""
        error = MissingColumnError(
            f"expected a column for '{role}', named {' or '.join(USUAL_NAMES[role][:3])}. "
            f"The columns are: {listing(found)}. Name it with --column {role}=SOURCE "
            f"(columns={{'{role}': SOURCE}}){advice}."
        )
        error.lacks_both = absent == needed
        raise error

    taken = {INDEX, *used(sources, sources)}
    for name in found:
        if name not in taken or (plain(name) in LOOSE_NAMES and name not in chosen):
            sources[extra_name(name, sources)] = name
    return sources


def _chosen_sources(request: _Request, found: Sequence[str]) -> Sources:
    """The sources that the user chose with `columns`.

    A column that is also listed as unused loses its role, unless in the observation or the action.
    """
    choices = {ours: theirs for ours, theirs in request.chosen if ours != UNUSED}
    named = {plain(name.removeprefix("-")) for each in choices.values() for name in names_of(each)}
    sources: Sources = {}
    for ours, theirs in choices.items():
        # A wildcard takes no column that has another role.
        is_free = {name: role_named(name) in (None, ours) for name in found}
        free = [name for name in _not_unused(found, request) if is_free[name]]
        free = [name for name in free if plain(name) not in named and name != INDEX]
        try:
            sources |= _chosen(ours, theirs, found, free)
        except MissingColumnError:
            if request.required is None or column_names.root(ours) in request.required:
                raise
    if "env_id" in sources and sources["env_id"] == sources.get("episode_id"):
        del sources["episode_id"]
    return {
        ours: theirs
        for ours, theirs in sources.items()
        if column_names.root(ours) in ("obs", "action") or _not_unused(names_of(theirs), request)
    }


def _not_unused(names: Iterable[str], request: _Request) -> list[str]:
    patterns = names_of(dict(request.chosen).get(UNUSED, ()))
    unused = {name for pattern in patterns for name in matching(pattern, request.found)}
    return [name for name in names if name not in unused]


def _chosen(
    ours: str, theirs: str | tuple[str, ...], found: Sequence[str], free: Sequence[str]
) -> Sources:
    """`free` are the columns that a wildcard may match."""
    if isinstance(theirs, str):
        is_opposite = ours in _SIGNED and theirs not in found
        if matched := _match(ours, theirs.removeprefix("-") if is_opposite else theirs, found):
            return matched
    names = []
    for name in names_of(theirs):
        same = _same_name(name, found, ours)
        matches = [same] if same else matching(name, free)
        if not matches:
            raise _no_such_column(ours, name, found)
        names += matches
    return {ours: names}


def _no_such_column(ours: str, theirs: str, found: Sequence[str]) -> DataError:
    return MissingColumnError(
        f"there is no column {theirs!r} to read '{ours}' from. The columns are: {listing(found)}."
    )


def _by_name(role: str, sources: Sources, request: _Request) -> Sources:
    """The columns that have one of the role's usual names, and no role yet."""
    taken = {*used(sources, sources), *request.roleless}
    free = [name for name in _not_unused(request.found, request) if name not in taken]
    if role == "next_obs" and (counterparts := _next_obs_like_obs(sources, free)):
        return counterparts
    names = USUAL_NAMES[role]
    if role in FLAGS and any(plain(name) == "next.terminated" for name in request.found):
        # TorchRL's flags outside `next` describe the observation before the step.
        names = names[:1]
    if role == "policy" and not request.chooses_policy:
        # In an A/B test it may change with every step, and must not cut the episodes.
        names = tuple(name for name in names if name not in LOOSE_NAMES)

    candidates = [free]
    # A folder named `done=1` says nothing of the steps of a table that has end flags of its own.
    has_own_flags = role in FLAGS and any(role_named(name) in FLAGS for name in request.found)
    if role in _ROLES_OF_FOLDER_KEYS and not has_own_flags:
        candidates.append([key for key in request.folder_keys if key not in taken])
    matches = (_match(role, name, columns) for columns in candidates for name in names)
    return next(filter(None, matches), {})


def _next_obs_like_obs(sources: Sources, free: Sequence[str]) -> Sources:
    """For every column of the observation, one named like it: `next/pixels`, `obs_next.cash`."""
    by_plain_name = {plain(name): name for name in free}
    has_several = len(used(sources, column_names.under("obs", sources))) > 1
    counterparts: Sources = {}
    for ours in column_names.under("obs", sources):
        names = []
        for source in names_of(sources[ours]):
            patterns = [*names_after(plain(source)), *[f"next_{plain(source)}"] * has_several]
            matches = [name for name in patterns if name in by_plain_name]
            if not matches:
                return {}
            names.append(by_plain_name[matches[0]])
        counterparts[f"next_{ours}"] = names[0] if isinstance(sources[ours], str) else names
    return counterparts


def names_after(source: str) -> list[str]:
    """The names that the `next_obs` counterpart of an observation column may have."""
    stem = re.match(rf"(?:{'|'.join(USUAL_NAMES['obs'])})(?![a-z])", source)
    if stem is None:
        # `next_price` is not matched to `price`, since it could be a forecast.
        return [f"next.{source}"]
    return [pattern.format(stem[0]) + source[stem.end() :] for pattern in _NEXT_OBS_PATTERNS]


def _same_name(wanted: str, found: Sequence[str], ours: str) -> str | None:
    if wanted in found:
        return wanted
    same = [name for name in found if plain(name) == plain(wanted)]
    if len(same) > 1:
        raise DataError(f"{listing(same)} could each be '{ours}'. Choose with --column.")
    return same[0] if same else None


def _match(ours: str, wanted: str, found: Sequence[str]) -> Sources:
    """A column of that name, numbered ones (`obs_0`, `obs[1]`), or named parts (`obs.arm`)."""
    same = _same_name(wanted, found, ours)
    if same is not None:
        return {ours: same}
    if has_role(ours) and column_names.root(ours) not in NESTED:
        return {}
    numbered = _numbered(ours, wanted, found)
    if numbered:
        return {ours: numbered}
    prefix = plain(wanted) + "."
    parts = [name for name in found if plain(name).startswith(prefix) and plain(name) != prefix]
    return {f"{ours}/{name.strip()[len(wanted) + 1 :]}": name for name in parts}


def _numbered(ours: str, wanted: str, found: Sequence[str]) -> list[str]:
    """In the order of their numbers, which start at 0 or 1. `obs/0` is a Tuple's part instead."""
    pattern = re.compile(re.escape(plain(wanted)) + r"[_.\[]?([0-9]{1,6})\]?")
    by_number = {}
    for name in found:
        match = pattern.fullmatch(plain(name))
        if match and not name.endswith(f"/{match[1]}"):
            by_number[int(match[1])] = name
    if not by_number:
        return []
    absent = sorted(set(range(min(*by_number, 1), max(by_number))) - set(by_number))
    if absent:
        raise DataError(
            f"the numbered columns of '{ours}' lack number {absent[0]}. "
            f"Add it, or list the ones to use with --column {ours}=A,B,C."
        )
    return [by_number[number] for number in sorted(by_number)]
