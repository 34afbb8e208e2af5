"""The ways to make a `Dataset`."""

import collections
import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from offline_rl.core import column_names
from offline_rl.core.addresses import without_secrets
from offline_rl.core.episodes import Episode
from offline_rl.core.errors import UserError, import_ray, require_choice, require_positive
from offline_rl.data import editing, file_sources, in_memory, reading, shifting
from offline_rl.data.dataset import Dataset
from offline_rl.data.options import Acting, ColumnChoices, ReadOptions, StepsHook
from offline_rl.data.source import Source
from offline_rl.data.storage import files, listing
from offline_rl.data.storage.store import PathLike
from offline_rl.data.tables import roles
from offline_rl.execution import choice, engines

if TYPE_CHECKING:
    import ray.data

FILLS = ("mean", "zero")
SUSPECT_ROWS = ("auto", "keep", "drop")
_PATHS_DESCRIBED = 3


def read(
    path: PathLike | Sequence[PathLike] | Any,
    *,
    columns: ColumnChoices | None = None,
    kinds: Mapping[str, str] | None = None,
    fill: str | None = None,
    decimal: str | None = None,
    suspect_rows: str = "auto",
    engine: str = "auto",
    episode_ids: str = "auto",
    time_limit: int | None = None,
    ends: str = "auto",
    newest_first: bool = False,
    shift: Mapping[str, str] | None = None,
    time_axis: int | None = None,
    pictures: PathLike | None = None,
    policy: str | None = None,
    split: str | None = None,
    shards: int | Iterable[int] | None = None,
    shift_rewards: bool = False,
    skip_bad: bool = False,
    to_steps: StepsHook | None = None,
    filesystem: Any = None,
    ray_options: Mapping[str, Mapping[str, Any]] | None = None,
) -> Dataset:
    """Opens a file, folder, glob or URI, or a list of them, or a pandas, Polars or Arrow table.

    Args:
        columns: Our name for a column, and the table's: `{"obs": "joint_*", "action": ["x", "y"]}`.
            `-alive` is that column's opposite, and `unused` names those that have no role.
        kinds: For a source column: `number`, `category`, `picture`, `time`, `index` or a `strptime`
            format.
        fill: `mean` or `zero` allows missing values in observations, and flags them for the model.
        decimal: `,` or `.`, where a CSV file does not show its decimal mark.
        suspect_rows: `keep` or `drop` rows that look like no real steps. `auto` drops sure ones.
        engine: `local`, `ray`, or `auto`, which reads up to 1 GiB in this process.
        episode_ids: `global` or `per_file`, where `auto` cannot tell what an id covers.
        time_limit: Episodes that end at this step are truncated, and unmarked ones are cut there.
        ends: `terminated` if episodes with no end flag ended for good, unless they reach the end of
            the log. `as_logged` says that the flags, or their absence, are right as they are.
        newest_first: The rows of each file go back in time.
        shift: `action` or `reward`, and whether it is stored a row `late` or `early`.
        time_axis: 0 or 1, for arrays that also have an axis of episodes or environments.
        pictures: The folder of the pictures that a column names, if it is not the table's own.
        policy: The one policy to read from multi-agent data.
        split: Of RLDS, LeRobot or OGBench data, or a robomimic mask.
        shards: For `rlu://`, how many shards to download, or which.
        shift_rewards: Short for `shift={"reward": "early"}`.
        skip_bad: Leaves bad records out and counts them, instead of stopping.
        to_steps: Your own function from a block of the file to a table with one row a step.
        filesystem: A pyarrow or fsspec file system that the paths are on.
        ray_options: `read_kwargs`, `map_batches_kwargs` and `iter_batches_kwargs` for ray.data.
    """
    options = _options(
        columns,
        kinds=kinds,
        fill=fill,
        decimal=decimal,
        suspect_rows=suspect_rows,
        episode_ids=episode_ids,
        time_limit=time_limit,
        ends=ends,
        newest_first=newest_first,
        shift=shift,
        time_axis=time_axis,
        pictures=pictures,
        policy=policy,
        split=split,
        shift_rewards=shift_rewards,
        skip_bad=skip_bad,
        to_steps=to_steps,
    )
    return Dataset(_open(path, options, engine, shards, filesystem, ray_options))


def open_for_acting(
    path: Any,
    acting: Acting,
    given: Mapping[str, Any],
    /,
    *,
    columns: ColumnChoices | None = None,
    kinds: Mapping[str, str] | None = None,
    engine: str = "auto",
    shards: Any = None,
    filesystem: Any = None,
    ray_options: Any = None,
    **others: Any,
) -> tuple[Source, ReadOptions]:
    """As `read`, for rows that need no action. `given` has the options that the user passed."""
    if unknown := others.keys() - ReadOptions().saved().keys() - {"shift_rewards"}:
        raise UserError(f"There is no option {min(unknown)!r} for reading these rows.")
    options = _options(columns, kinds, acting=acting, **others)
    options = options.replace(
        recalled=frozenset(options.saved().keys() - given.keys()),
        recalled_kinds=frozenset(options.kinds.keys() - (given.get("kinds") or {}).keys()),
    )
    source = _open(path, options, engine, shards, filesystem, ray_options)
    if source.prepared:
        raise UserError("Prepared data has lost its rows. Give the files that it was made from.")
    return source, options


def _open(
    path: Any, options: ReadOptions, engine: str, shards: Any, filesystem: Any, ray_options: Any
) -> Source:
    choice.check_ray_options(ray_options or {})
    if not isinstance(shards, int | None):
        shards = list(shards)
    paths = [] if in_memory.is_table(path) else _as_list(path)
    if shards is not None and not any(map(_is_download, paths)):
        raise UserError("--shards is for rlu:// downloads. Choose local files with a glob.")
    ray_options = ray_options or {}
    if paths:
        description = ", ".join(map(without_secrets, paths[:_PATHS_DESCRIBED]))
        if len(paths) > _PATHS_DESCRIBED:
            description += ", ..."
        found = _find_files(paths, shards, filesystem)
        # Downloads are in this node's cache.
        is_here = any(map(_is_download, paths))

        def engine_for(size: int) -> engines.Engine:
            # Video is far larger once decoded, and threads decode it as fast as Ray's workers.
            size = min(size, sum(file.size for file in found))
            return choice.choose_engine(engine, size, ray_options).replace(reads_here=is_here)

        source = file_sources.open_files(found, options, engine_for, description)
    else:
        slices = [in_memory.table_slice(path, options)]
        description = f"a {type(path).__name__}"
        file_sources.refuse_idle_options(slices, options, description)
        chosen = choice.choose_engine(engine, 0, ray_options)
        source = Source.of_slices(slices, options, chosen, description)
        source.is_in_memory = True
    if options.to_steps is None:
        source.options = options.saved()
    if paths and options.to_steps is None and filesystem is None:
        place = {"path": list(map(_absolute, paths)), "engine": engine, "shards": shards}
        source.arguments = place | source.options
    return source


def _as_list(path: Any) -> list[PathLike]:
    is_several = isinstance(path, Iterable) and not isinstance(path, str)
    paths = list(path) if is_several else [path]
    if not paths:
        raise UserError("The list of paths is empty.")
    if isinstance(path, Mapping) or not all(isinstance(each, str | os.PathLike) for each in paths):
        raise UserError(
            f"read takes paths or a table, but got a {type(path).__name__}. For arrays use "
            "from_arrays, and for a ray.data dataset from_ray."
        )
    return paths


def _is_download(path: PathLike) -> bool:
    return str(path).startswith("rlu://")


def _absolute(path: PathLike) -> str:
    return str(path) if "://" in str(path) else os.path.abspath(os.path.expanduser(path))


def _find_files(paths: list[PathLike], shards: Any, filesystem: Any) -> list[files.File]:
    """Each file once, however many of the paths lead to it."""
    found: dict[str, files.File] = {}
    for path in paths:
        places: Sequence[PathLike] = [path]
        if _is_download(path):
            # Imported here, since an HTTP client takes a tenth of a second to load.
            from offline_rl.data.storage.download import fetch_shards

            places = fetch_shards(str(path), shards)
        for each in places:
            found |= {file.path: file for file in listing.find(each, filesystem)}
    return _with_distinct_names(found.values())


def _with_distinct_names(found: Iterable[files.File]) -> list[files.File]:
    """Adds ` (2)`, ` (3)` to repeated names, as of URLs that differ only in their query.

    Rows refer to their file by name, so names have to be unique.
    """
    seen: collections.Counter[str] = collections.Counter()
    named = []
    for file in found:
        seen[file.name] += 1
        suffix = f" ({seen[file.name]})" if seen[file.name] > 1 else ""
        named.append(dataclasses.replace(file, name=file.name + suffix))
    return named


def from_ray(
    dataset: "ray.data.Dataset",
    *,
    columns: ColumnChoices | None = None,
    kinds: Mapping[str, str] | None = None,
    fill: str | None = None,
    suspect_rows: str = "auto",
    episode_ids: str = "auto",
    time_limit: int | None = None,
    ends: str = "auto",
    newest_first: bool = False,
    shift: Mapping[str, str] | None = None,
    pictures: PathLike | None = None,
    policy: str | None = None,
    skip_bad: bool = False,
    to_steps: StepsHook | None = None,
) -> Dataset:
    """Reads a `ray.data.Dataset` whose rows are steps, batches or episodes. Options: see `read`."""
    import_ray()
    from offline_rl.data import ray_input
    from offline_rl.execution import ray_engine

    options = _options(
        columns,
        kinds=kinds,
        fill=fill,
        suspect_rows=suspect_rows,
        episode_ids=episode_ids,
        time_limit=time_limit,
        ends=ends,
        newest_first=newest_first,
        shift=shift,
        pictures=pictures,
        policy=policy,
        skip_bad=skip_bad,
        to_steps=to_steps,
    )
    slices = ray_input.slices_of(dataset, options)
    return Dataset(Source.of_slices(slices, options, ray_engine.RayEngine(), "a ray.data dataset"))


def from_episodes(episodes: Iterable[Episode], *, fill: str | None = None) -> Dataset:
    """Holds a copy of these episodes in memory. If none has an id, they are numbered."""
    require_choice("fill", fill, None, *FILLS)
    return Dataset(
        editing.of_episodes([episodes] if isinstance(episodes, Episode) else episodes, fill)
    )


def from_arrays(
    obs: Any,
    actions: Any,
    rewards: Any = None,
    *,
    terminated: Any = None,
    truncated: Any = None,
    next_obs: Any = None,
    episode_id: Any = None,
    t: Any = None,
    extras: Mapping[str, Any] | None = None,
    time_limit: int | None = None,
    kinds: Mapping[str, str] | None = None,
    fill: str | None = None,
    suspect_rows: str = "auto",
    columns: ColumnChoices | None = None,
    ends: str = "auto",
    newest_first: bool = False,
    shift: Mapping[str, str] | None = None,
    time_axis: int | None = None,
) -> Dataset:
    """Reads arrays with one row a step, or with an axis of episodes too. Options: see `read`.

    `obs` and `actions` may be dicts or tuples of arrays.
    """
    named = {
        "obs": obs,
        "action": actions,
        "reward": rewards,
        "next_obs": next_obs,
        "terminated": terminated,
        "truncated": truncated,
        "episode_id": episode_id,
        "t": t,
    }
    extras = extras or {}
    leaves = column_names.flatten("", {**extras, **named})
    arrays = {name: rows for name, rows in leaves.items() if rows is not None}
    options = _options(
        None,
        kinds=kinds,
        fill=fill,
        suspect_rows=suspect_rows,
        time_limit=time_limit,
        ends=ends,
        newest_first=newest_first,
        shift=shift,
        time_axis=time_axis,
    )
    # The arguments say what each array is, so nothing is guessed from a loose name.
    loose = frozenset(name for name in extras if roles.plain(name) in roles.LOOSE_NAMES)
    options = options.replace(roleless=loose)
    for ours, theirs in roles.resolve(arrays, options, "arrays").items():
        if ours in (*named, "done", "discount") and column_names.root(str(theirs)) in extras:
            raise UserError(
                f"The extra column {theirs!r} would be read as '{ours}'. Rename it, or give its "
                "values as one of the named arguments."
            )
    options = options.replace(columns=roles.canonical(columns or {}))
    slices = [in_memory.arrays_slice(arrays, options)]
    source = Source.of_slices(slices, options, engines.Engine(), "arrays")
    source.is_in_memory = True
    return Dataset(source)


def _options(
    columns: ColumnChoices | None,
    kinds: Mapping[str, str] | None,
    shift: Mapping[str, str] | None = None,
    shift_rewards: bool = False,
    pictures: PathLike | None = None,
    **others: Any,
) -> ReadOptions:
    options = ReadOptions(
        roles.canonical(columns or {}),
        dict(kinds or {}),
        shift=({"reward": "early"} if shift_rewards else {}) | dict(shift or {}),
        pictures=None if pictures is None else _absolute(pictures),
        **others,
    )
    require_choice("ends", options.ends, "auto", "as_logged", "terminated")
    require_choice("time_axis", options.time_axis, None, 0, 1)
    for role, when in options.shift.items():
        require_choice("What to shift", role, *shifting.MOVED)
        require_choice(f"The shift of '{role}'", when, *shifting.OFFSETS)
    require_choice("episode_ids", options.episode_ids, "auto", "global", "per_file")
    require_choice("fill", options.fill, None, *FILLS)
    require_choice("decimal", options.decimal, None, ".", ",")
    require_choice("suspect_rows", options.suspect_rows, *SUSPECT_ROWS)
    require_positive(time_limit=options.time_limit)
    for name, kind in options.kinds.items():
        if not reading.is_time_format(str(kind)):
            require_choice(f"The kind of '{name}'", kind, *reading.KINDS)
    return options
