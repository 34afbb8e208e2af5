"""The ways to make a `Dataset`."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.errors import DataError, UserError, require_choice, require_positive
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.dataset import Dataset
from offline_rl.data.formats import detection
from offline_rl.data.options import ColumnChoices, ReadOptions, StepsHook
from offline_rl.data.source import Source
from offline_rl.data.storage import download, files
from offline_rl.data.storage.files import PathLike
from offline_rl.data.tables import roles, steps
from offline_rl.execution import choice, engines

if TYPE_CHECKING:
    import ray.data


def read(
    path: PathLike | Sequence[PathLike],
    *,
    columns: ColumnChoices | None = None,
    engine: str = "auto",
    episode_ids: str = "auto",
    time_limit: int | None = None,
    policy: str | None = None,
    split: str | None = None,
    shards: int | Iterable[int] | None = None,
    shift_rewards: bool = False,
    skip_bad: bool = False,
    to_steps: StepsHook | None = None,
    filesystem: Any = None,
    ray_options: Mapping[str, Mapping[str, Any]] | None = None,
) -> Dataset:
    """Opens a file, folder, glob or URI, or a list of them. The content tells the format.

    Args:
        columns: Our name for a column, and the table's: `{"obs": "o", "action": ["x", "y"]}`.
        engine: `local`, `ray`, or `auto`, which reads up to 1 GiB in this process.
        episode_ids: `global` or `per_file`, where `auto` cannot tell what an id covers.
        time_limit: Episodes that end after this many steps count as truncated.
        policy: The one policy to read from multi-agent data.
        split: The split of an RLDS folder. The default is `train`, or else all of them.
        shards: For `rlu://`, how many shards to download, or which.
        shift_rewards: Moves rewards one step later, which corrects RL Unplugged's Atari episodes.
        skip_bad: Leaves bad records out and counts them, instead of stopping.
        to_steps: Your own function from a block of the file to a table with one row a step.
        filesystem: A pyarrow or fsspec file system that the paths are on.
        ray_options: `read_kwargs`, `map_batches_kwargs` and `iter_batches_kwargs` for ray.data.
    """
    options = _options(
        columns,
        episode_ids,
        time_limit,
        policy,
        skip_bad,
        to_steps,
        split=split,
        shift_rewards=shift_rewards,
    )
    choice.check_ray_options(ray_options or {})
    if hasattr(path, "columns"):
        raise UserError(
            f"read takes paths, not a {type(path).__name__}. Save it as Parquet, or use "
            "from_arrays or from_ray."
        )
    listed = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not listed:
        raise UserError("The list of paths is empty.")
    if shards is not None and not any(str(item).startswith(download.SCHEME) for item in listed):
        raise UserError("--shards is for rlu:// downloads. Choose local files with a glob.")
    shards = shards if isinstance(shards, int | None) else list(shards)
    found: dict[str, files.File] = {}
    for item in listed:
        is_download = str(item).startswith(download.SCHEME)
        for each in download.fetch_shards(str(item), shards) if is_download else [item]:
            found |= {file.path: file for file in files.find(each, filesystem)}
    pieces = detection.slices_of(list(found.values()), options)
    description = ", ".join(map(str, listed[:3])) + (", ..." if len(listed) > 3 else "")
    _refuse_idle_options(pieces, options, description)
    chosen = choice.choose_engine(engine, sum(piece.size for piece in pieces), ray_options or {})
    result = Source.of_slices(pieces, options, chosen, description)
    result.automatic = engine == "auto"
    if to_steps is None and filesystem is None:
        result.arguments = {
            "path": [
                str(p) if "://" in str(p) else os.path.abspath(os.path.expanduser(p))
                for p in listed
            ],
            "columns": {
                n: s if isinstance(s, str) else list(s) for n, s in (columns or {}).items()
            },
            "engine": engine,
            "episode_ids": episode_ids,
            "time_limit": time_limit,
            "policy": policy,
            "split": split,
            "shards": shards,
            "shift_rewards": shift_rewards,
            "skip_bad": skip_bad,
        }
    return Dataset(result)


def _refuse_idle_options(pieces: list[FileSlice], options: ReadOptions, description: str) -> None:
    """An option that changed nothing would pass for one that had worked."""
    found = {piece.format for piece in pieces} - {""}
    tables = {piece.format for piece in pieces if not piece.whole_episodes}
    idle = {
        "split": "rlds" not in found,
        "policy": not tables,
        "columns": not tables and "rlds" not in found,
        "to_steps": not tables - {"d4rl"},
    }
    for name, is_idle in idle.items():
        if found and is_idle and getattr(options, name):
            raise UserError(
                f"The option '{name}' does not apply to {description}, whose format is "
                f"{' and '.join(sorted(found))}. Leave it out."
            )


def from_ray(
    dataset: "ray.data.Dataset",
    *,
    columns: ColumnChoices | None = None,
    episode_ids: str = "auto",
    time_limit: int | None = None,
    policy: str | None = None,
    skip_bad: bool = False,
    to_steps: StepsHook | None = None,
) -> Dataset:
    """Reads a `ray.data.Dataset` whose rows are steps, batches or episodes. Options: see `read`."""
    from offline_rl.data import ray_input
    from offline_rl.execution import ray_engine

    options = _options(columns, episode_ids, time_limit, policy, skip_bad, to_steps)
    pieces = ray_input.slices_of(dataset, options)
    return Dataset(Source.of_slices(pieces, options, ray_engine.RayEngine(), "a ray.data dataset"))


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
) -> Dataset:
    """Reads arrays with one row a step. `obs` and `actions` may be dicts or tuples of arrays."""
    named = {"obs": obs, "action": actions, "reward": rewards, "next_obs": next_obs}
    named |= {"terminated": terminated, "truncated": truncated, "episode_id": episode_id, "t": t}
    leaves = column_names.flatten("", {**(extras or {}), **named}).items()
    table = {n: v if isinstance(v, list) else np.asarray(v) for n, v in leaves if v is not None}
    lengths = {name: len(v) if isinstance(v, list) or v.ndim else 0 for name, v in table.items()}
    if len(set(lengths.values())) != 1:
        raise DataError(
            f"Every array needs one row a step, but their lengths are {lengths}. "
            "Give final observations as next_obs."
        )
    for ours, theirs in roles.resolve(list(table), {}, "arrays").items():
        if ours in (*named, "done", "discount") and column_names.root(str(theirs)) in (
            extras or {}
        ):
            raise UserError(
                f"The extra column {theirs!r} would be read as '{ours}'. Rename it, or give its "
                "values as one of the named arguments."
            )
    size = cols.nbytes({name: v for name, v in table.items() if not isinstance(v, list)})
    piece = FileSlice("arrays", "arrays", size, functools.partial(_read_arrays, table, size))
    options = _options(None, "auto", time_limit, None, False, None)
    return Dataset(Source.of_slices([piece], options, engines.Engine(), "arrays"))


def _read_arrays(table: dict[str, Any], size: int, options: ReadOptions) -> Iterator[Block]:
    count = len(next(iter(table.values())))
    block = max(1, options.block_bytes * count // max(1, size))
    for start in range(0, count, block):
        part = {name: values[start : start + block] for name, values in table.items()}
        rows = np.arange(start, min(count, start + block))
        yield from steps.to_steps(part, "arrays, index", rows, options)


def _options(
    columns: ColumnChoices | None,
    episode_ids: str,
    time_limit: int | None,
    policy: str | None,
    skip_bad: bool,
    to_steps: StepsHook | None,
    **others: Any,
) -> ReadOptions:
    require_choice("episode_ids", episode_ids, "auto", "global", "per_file")
    require_positive(time_limit=time_limit)
    return ReadOptions(
        roles.canonical(columns or {}),
        episode_ids,
        time_limit,
        policy,
        skip_bad=skip_bad,
        to_steps=to_steps,
        **others,
    )
