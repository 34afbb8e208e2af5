"""Formats that store each episode as arrays under keys, as those of robot demonstrations do."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import BadRowError, DataError, MalformedError
from offline_rl.core.specs import Spec
from offline_rl.data.bad_records import parsing, skipping
from offline_rl.data.blocks import EPISODE_OPTIONS, Block, with_origin
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.schema import CORE_COLUMNS
from offline_rl.data.tables import roles, scalars, values

# The key of the task's instruction, which is text.
TASK = "task"
Place = TypeVar("Place")
OPTIONS = EPISODE_OPTIONS | {"columns"}


class StoredEpisode(NamedTuple):
    """An episode that a format has found, and not yet read."""

    # Gives the rows of a key, for the role that it has, such as `obs`.
    load: Callable[[str, str], Any]
    # What the wanted keys will take in memory, as far as that is known.
    nbytes: int = 0
    terminated: bool = False
    truncated: bool = True


@dataclasses.dataclass(frozen=True)
class KeyChoice:
    """Which of a dataset's keys are read, and under which of our names."""

    sources: roles.Sources
    # Keys that are not read, and why.
    left_out: Mapping[str, str]

    @staticmethod
    def of(
        keys: Collection[str],
        usual: Mapping[str, str | list[str]],
        cameras: Collection[str],
        options: ReadOptions,
        place: str,
    ) -> "KeyChoice":
        """Chooses keys from the format's defaults, `usual`, and the user's `options.columns`.

        The user's choice replaces the default role by role. A camera with no role is left out, and
        any other key with no role becomes an extra column.
        """
        chosen: roles.Sources = {}
        for ours, theirs in options.columns.items():
            chosen |= _chosen(ours, theirs, keys, cameras, place)
        overruled = {column_names.root(ours) for ours in chosen}
        kept = {
            ours: key for ours, key in usual.items() if column_names.root(ours) not in overruled
        }
        sources: roles.Sources = {**kept, **chosen}
        for role in ("obs", "action"):
            if not column_names.under(role, sources):
                raise DataError(
                    f"{place}: expected a key for '{role}'. The keys are: "
                    f"{roles.listing(list(keys))}. Name it with --column {role}=KEY (columns=)."
                )
        unused = [key for key in keys if key not in roles.used(sources, sources)]
        sources |= {roles.extra_name(key, sources): key for key in unused if key not in cameras}
        return KeyChoice(sources, {key: "not chosen" for key in unused if key in cameras})

    def keys_for(self, options: ReadOptions) -> list[str]:
        """The dataset's keys that this pass has to read."""
        return list(dict.fromkeys(roles.used(self.sources, self._needed(options))))

    def reading(self, ends: str, left_out: Mapping[str, str] | None = None) -> Reading:
        core = [ours for ours in self.sources if column_names.root(ours) in CORE_COLUMNS]
        extras = roles.used(self.sources, [ours for ours in self.sources if ours not in core])
        return Reading(
            roles={ours: tuple(roles.names_of(self.sources[ours])) for ours in core},
            extras=tuple(extras),
            left_out={**self.left_out, **(left_out or {})},
            ends=(ends,),
        )

    def read(
        self,
        prefix: str,
        expected: str,
        places: Iterable[tuple[int, Place]],
        find: Callable[[Place], StoredEpisode],
        options: ReadOptions,
    ) -> Iterator[Block]:
        """Reads each of these episodes, or skips a damaged one if the options allow it.

        `places` has each one's number, and what `find` needs for it. An error names it by `prefix`
        and its number, and says that `expected` was not found.
        """

        def read_one(number: int, place: Place) -> Iterator[Block]:
            with parsing(f"{prefix}{number}", expected):
                stored = find(place)
                options.require_room(stored.nbytes, f"{prefix}{number}")
                columns = self._columns(stored.load, options)
                episode = Episodes.single(columns, number, stored.terminated, stored.truncated)
            yield with_origin(episode, prefix.rstrip(" _"), number)

        for number, place in places:
            yield from skipping(read_one(number, place), options)

    def _columns(self, load: Callable[[str, str], Any], options: ReadOptions) -> Columns:
        columns: Columns = {}
        for ours in self._needed(options):
            role = column_names.root(ours)
            keys = roles.names_of(self.sources[ours])
            may_lack = role not in CORE_COLUMNS or (role == "obs" and options.fill is not None)
            try:
                parts = [
                    values.to_columns(ours, load(k, role), keep_missing=may_lack) for k in keys
                ]
                columns |= parts[0] if len(parts) == 1 else {ours: _joined(ours, parts)}
                if ours == "reward":
                    columns[ours] = scalars.to_scalars(columns[ours])
            except BadRowError as error:
                # Nothing depends on an extra column, so one that cannot be read is left out.
                if role in CORE_COLUMNS:
                    raise MalformedError(
                        f"step {error.row} of {roles.listing(keys)}: {error}"
                    ) from error
        return columns

    def _needed(self, options: ReadOptions) -> list[str]:
        return [
            ours
            for ours in self.sources
            if column_names.root(ours) in CORE_COLUMNS or options.wants(ours)
        ]


def observation_names(keys: Mapping[str, str]) -> dict[str, str]:
    """Renames `{short name: key}` to `{our name: key}`. A single key is the whole observation."""
    if len(keys) == 1:
        return {"obs": next(iter(keys.values()))}
    return {f"obs/{name}": key for name, key in keys.items()}


def is_camera(array: Any) -> bool:
    """Whether its rows are pictures of at most four channels, and not a stack of feature maps."""
    rows = Spec(array.shape[1:], "float32")
    return rows.is_picture and min(rows.shape) <= 4


def _chosen(
    ours: str, theirs: Any, keys: Collection[str], cameras: Collection[str], place: str
) -> roles.Sources:
    """Resolves a user's choice. Several keys make one vector, or a Dict with a camera or task."""
    if roles.has_role(ours) and column_names.root(ours) not in CORE_COLUMNS:
        raise DataError(
            f"{place}: this format says itself what '{ours}' is. Leave that column out."
        )
    found = [key for name in roles.names_of(theirs) for key in _keys_named(name, keys, ours, place)]
    if len(found) == 1:
        return {ours: found[0]}
    if any(key in (*cameras, TASK) for key in found):
        return {f"{ours}/{short_name(key)}": key for key in found}
    return {ours: found}


def short_name(key: str) -> str:
    return key.removeprefix("observation.").removeprefix("obs/")


def _keys_named(name: str, keys: Collection[str], ours: str, place: str) -> list[str]:
    matches = [name] if name in keys else [key for key in keys if short_name(key) == name]
    matches = matches[:1] or roles.matching(name, keys)
    if not matches:
        raise DataError(
            f"{place}: there is no key {name!r} to read '{ours}' from. The keys are: "
            f"{roles.listing(list(keys))}."
        )
    return matches


def _joined(name: str, parts: list[Columns]) -> Any:
    arrays = [array for part in parts for array in part.values()]
    if not all(isinstance(array, np.ndarray) for array in arrays):
        raise BadRowError(0, f"expected numbers to join into the vector '{name}'")
    if len({len(array) for array in arrays}) > 1:
        raise BadRowError(0, f"expected equally many rows, not {[len(each) for each in arrays]}")
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], 1)
