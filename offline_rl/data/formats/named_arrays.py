"""Arrays under path names, as HDF5 and NPZ hold them: one table, or one for each group."""

import collections
import re
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np

from offline_rl.core import column_names, limits
from offline_rl.core.errors import MalformedError
from offline_rl.data.bad_records import parsing, skipping
from offline_rl.data.blocks import TABLE_OPTIONS, Block
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import File
from offline_rl.data.tables import axes, hints, roles, steps
from offline_rl.data.tables.axes import Arrays, Load

# `to_steps` takes a table, which these arrays are not.
OPTIONS = TABLE_OPTIONS - {"to_steps"} | {"time_axis"}
_EPISODE_GROUP = re.compile(
    r"(.*/)?(demo|demonstration|episode|ep|traj|trajectory|rollout)[_-]?\d+"
)
# d3rlpy 2: `actions_3` is of episode 3, and `observations_3_0` the first part of its observation.
_OF_NUMBERED_EPISODE = re.compile(r"(?P<name>[a-z_]+?)_(?P<episode>\d+)(_(?P<part>\d+))?")
_BOUNDS = re.compile(r"(episode|ep|traj|trajectory|path)_(ends|lengths|lens)")
# No compression stores numbers in less than this share of their size.
_BEST_COMPRESSION = 2000


def is_d3rlpy_2(names: Any) -> bool:
    return "num_episodes" in names and "columns" in names


def read(file: File, arrays: Arrays, load: Load, options: ReadOptions) -> Iterator[Block]:
    if is_d3rlpy_2(arrays) or _has_numbered_episodes(arrays):
        groups = _numbered_episodes(arrays, load)
    else:
        groups = _groups(arrays, options)
        outside = [name for name in arrays if not _is_in(name, groups)]
        yield Reading(left_out=dict.fromkeys(outside, "outside the groups of steps"))
    for path, members in groups.items():
        table = _Table(file, path, members, load, options)
        yield from skipping(table.blocks(starts_episode=len(groups) > 1), options)


def _groups(arrays: Arrays, options: ReadOptions) -> dict[str, Arrays]:
    """The outermost groups that hold steps, each with its arrays by their path within it."""
    by_group: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for name, array in arrays.items():
        parts = name.split("/")
        for depth in range(len(parts)):
            by_group["/".join(parts[:depth])]["/".join(parts[depth:])] = array
    top = by_group.pop("", {})
    if roles.holds_steps(top, options):
        return {"": top}
    found: dict[str, Arrays] = {}
    for path, members in by_group.items():
        if not _is_in(path, found) and roles.holds_steps(members, options):
            found[path] = members
    # Groups that are named like these are kept too, so that a damaged one is reported.
    patterns = {_without_numbers(path) for path in found}
    alike: dict[str, Arrays] = {
        path: by_group[path] for path in by_group if _without_numbers(path) in patterns
    }
    if alike:
        return alike
    # Nothing holds steps. Reading the likeliest group says what it lacks.
    for path, members in by_group.items():
        if _EPISODE_GROUP.fullmatch(path):
            return {path: members}
    return {"": top}


def _is_in(name: str, groups: Mapping[str, Arrays]) -> bool:
    parts = name.split("/")
    return any("/".join(parts[:depth]) in groups for depth in range(len(parts)))


def _without_numbers(path: str) -> str:
    return re.sub(r"\d+", "#", path)


def _has_numbered_episodes(arrays: Arrays) -> bool:
    """Whether `obs_0` and `actions_0` are the arrays of episode 0.

    In a table, `obs_0` would be one column of the observation, with one number a step.
    """
    numbers = collections.defaultdict(set)
    has_vectors = False
    for name, array in arrays.items():
        if match := _OF_NUMBERED_EPISODE.fullmatch(name):
            numbers[roles.role_named(match["name"])].add(match["episode"])
            has_vectors |= roles.role_named(match["name"]) == "obs" and len(array.shape) > 1
    return has_vectors and numbers["obs"] == numbers["action"]


def _numbered_episodes(arrays: Arrays, load: Load) -> dict[str, Arrays]:
    episodes: dict[int, dict[str, Any]] = collections.defaultdict(dict)
    for name, array in arrays.items():
        match = _OF_NUMBERED_EPISODE.fullmatch(name)
        if match:
            path = f"{match['name']}/{match['part']}" if match["part"] else match["name"]
            episodes[int(match["episode"])][path] = array
    if is_d3rlpy_2(arrays):
        _complete_d3rlpy(episodes, int(load(arrays["num_episodes"], ())), load)
    return {f"episode_{number}": episodes[number] for number in sorted(episodes)}


def _complete_d3rlpy(episodes: Mapping[int, dict[str, Any]], declared: int, load: Load) -> None:
    if len(episodes) != declared:
        raise MalformedError(f"expected {declared} episodes, but found {len(episodes)}")
    for members in episodes.values():
        members["truncated"] = np.array(not load(members["terminated"], ()))
        actions = members.get("actions")
        # d3rlpy gives a discrete action an axis of its own.
        if actions is not None and actions.shape[1:] == (1,) and actions.dtype.kind in "iu":
            members["actions"] = load(actions, slice(None))[:, 0]


class _Table:
    """The arrays of one group, as a table with one row a step."""

    def __init__(
        self, file: File, path: str, arrays: Arrays, load: Load, options: ReadOptions
    ) -> None:
        self._file = file
        self._place = f"{file.name}, {path}" if path else file.name
        self._is_one_episode = bool(_EPISODE_GROUP.fullmatch(path))
        self._arrays = arrays
        self._load = load
        self._options = options

    def blocks(self, starts_episode: bool) -> Iterator[Block]:
        with parsing(self._place, "arrays with one row a step"):
            sources = roles.resolve(self._arrays, self._options, self._place)
            if shape := axes.leading_shape(self._arrays, sources, self._options):
                self._require_stored(*self._arrays)
                yield from axes.read(self._arrays, self._load, shape, self._place, self._options)
                return
            role_of = roles.roles_by_source(sources)
            actions = roles.used(sources, column_names.under("action", sources))
            count = len(self._arrays[actions[0]])
            arrays: dict[str, Any] = {}
            left_out = {}
            for name in self._arrays:
                why_not = self._why_left_out(name, role_of, count)
                if why_not is None:
                    arrays[name] = self._arrays[name]
                else:
                    left_out[name] = why_not
            if "episode_start" not in sources:
                arrays |= self._starts_from_bounds(left_out, count)
            unread = self._unread(arrays, sources)
            arrays = {name: arrays[name] for name in arrays if name not in unread.values()}
            yield Reading(extras=(*unread.values(),), left_out=left_out, unread=frozenset(unread))
            for name in [name for name in arrays if role_of.get(name) in roles.FLAGS]:
                arrays[name] = yield from self._end_flags(name, count)
            yield from self._read_rows(arrays, count, starts_episode)

    def _why_left_out(self, name: str, role_of: Mapping[str, str], count: int) -> str | None:
        """Why an array is left out, or None. Raises if one with a role, such as `obs`, is unfit."""
        array = self._arrays[name]
        role = role_of.get(name)
        may_have_final_obs = role == "obs" and "next_obs" not in role_of.values()
        lengths = (count, count + 1) if may_have_final_obs else (count,)
        problem = None
        if getattr(array, "is_pickled", False):
            problem = "pickled Python objects, which could run code; save plain arrays"
        elif not array.shape:
            problem = None if role in (*roles.FLAGS, *roles.IDS) else "a single value"
        elif len(array) not in lengths:
            problem = f"{len(array)} rows"
        else:
            self._require_stored(name)
        if problem is None and role is None and column_names.root(name) == "metadata":
            return "metadata"
        if problem and role and roles.plain(name) not in roles.LOOSE_NAMES:
            raise MalformedError(f"expected {count} rows of '{name}', but found {problem}")
        return problem

    def _require_stored(self, *names: str) -> None:
        """Refuses an array too large for the file to hold. HDF5 reads absent chunks as zeros."""
        for name in names:
            nbytes = self._arrays[name].nbytes
            if nbytes > max(limits.DECOMPRESSED_BYTES, _BEST_COMPRESSION * self._file.size):
                raise MalformedError(f"'{name}' claims {nbytes:,} bytes, more than is stored")

    def _unread(self, arrays: Arrays, sources: roles.Sources) -> dict[str, str]:
        """The extra arrays that this pass leaves on the disk, by our names for them."""
        extras = {ours: name for ours, name in sources.items() if ours == name and name in arrays}
        return {
            ours: name
            for ours, name in extras.items()
            if len(arrays[name].shape) > 1 and not hints.is_needed(ours, self._options)
        }

    def _starts_from_bounds(self, left_out: dict[str, str], count: int) -> dict[str, Any]:
        """Start flags, from an array with each episode's end or length. It is then not left out."""
        for name in filter(_BOUNDS.fullmatch, left_out):
            if len(self._arrays[name].shape) != 1 or self._arrays[name].dtype.kind not in "iu":
                continue
            bounds = self._rows(self._arrays[name], slice(None))
            ends = bounds if name.endswith("ends") else np.cumsum(bounds)
            if not len(ends) or ends[-1] != count:
                raise MalformedError(
                    f"expected '{name}' to cover all {count} rows, but it does not"
                )
            del left_out[name]
            return {"episode_start": np.isin(np.arange(count), [0, *ends])}
        return {}

    def _end_flags(self, name: str, count: int) -> Generator[Reading, None, Any]:
        """An end flag for each step. In a group that is an episode, only the last can be set."""
        array = self._arrays[name]
        if array.shape and (not self._is_one_episode or roles.is_chosen(name, self._options)):
            return array
        is_last = np.arange(count) == count - 1
        if not array.shape:
            return is_last & bool(self._rows(array, ()))
        flags = self._rows(array, slice(None))
        if not flags[:-1].any():
            return flags
        choice = f"--column {roles.role_named(name)}={name}"
        decision = f"each group is one episode, though '{name}' is set earlier; {choice} cuts there"
        yield Reading(decisions=(decision,))
        return flags.reshape(count) * is_last

    def _read_rows(self, arrays: Arrays, count: int, starts_episode: bool) -> Iterator[Block]:
        nbytes = sum(array.nbytes for array in arrays.values())
        block_rows = max(1, self._options.block_bytes * count // max(1, nbytes))
        for start in range(0, count, block_rows):
            stop = min(count, start + block_rows)
            table = {}
            for name, array in arrays.items():
                if not array.shape:
                    table[name] = np.repeat(self._rows(array, ()), stop - start)
                elif len(array) == count:
                    table[name] = self._rows(array, slice(start, stop))
                else:
                    with_final = self._rows(array, slice(start, stop + 1))
                    table[name] = with_final[:-1]
                    table[f"next.{name}"] = with_final[1:]
            rows = np.arange(start, stop) + 1
            label = f"{self._place}, row"
            is_episode_start = starts_episode and start == 0
            yield from steps.to_steps(table, label, rows, self._options, is_episode_start)

    def _rows(self, array: Any, rows: Any) -> Any:
        return array[rows] if isinstance(array, np.ndarray) else self._load(array, rows)
