"""The known formats: ours, those of installed packages, and those that the user registers."""

import functools
import importlib.metadata
import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from offline_rl.core.errors import UserError, require_choice, warn
from offline_rl.data.blocks import FORMAT_OPTIONS
from offline_rl.data.formats import (
    csv,
    excel,
    hdf5,
    ipc,
    json,
    lerobot,
    minari,
    npz,
    parquet,
    prepared,
    pytorch,
    rlds,
    robomimic,
    tfrecord,
    zarr,
)
from offline_rl.data.formats.base import Format

ENTRY_POINT_GROUP = "offline_rl.formats"

# In the order of detection: one that is a special case of another comes before it.
_BUILT_IN: tuple[Format, ...] = (
    prepared.Prepared(),
    rlds.RLDS(),
    minari.Minari(),
    lerobot.LeRobot(),
    zarr.Zarr(),
    robomimic.Robomimic(),
    parquet.Parquet(),
    ipc.ArrowIPC(),
    tfrecord.TFRecord(),
    hdf5.HDF5(),
    npz.NPZ(),
    pytorch.PyTorch(),
    excel.Excel(),
    json.JSON(),
    csv.CSV(),
)
_registered: dict[str, Format] = {}


def register_format(format: Format) -> None:
    """Makes `read`, `write`, `record` and every command know your `Format`.

    Its `detect` is asked before those of the built-in formats. It replaces an earlier format of
    yours that has its name.
    """
    _check(format)
    _registered[format.name] = format


def formats() -> list[Format]:
    """Every format, in the order of detection."""
    added = _installed() | _registered
    return [*reversed(added.values()), *_BUILT_IN]


def added_names() -> list[str]:
    """The names of the formats that are not built in."""
    return list(_installed() | _registered)


def registered_names() -> list[str]:
    """The names of the formats that `register_format` was given."""
    return list(_registered)


def writer(name: str) -> Format:
    writers = {each.name: each for each in _writers()}
    require_choice("format", name, *writers)
    return writers[name]


def are_written_names(names: Collection[str]) -> bool:
    """Whether `write` could have made all these files, so that overwriting may delete them."""
    shard_names = {_without_numbers(each.shard_name(0, 1)) for each in _writers()}
    # A pattern may be as wide as `*.npy`, so it counts only in a folder of its own format.
    owners = [
        each for each in _writers() if each.folder_marker in names and each._may_replace(names)
    ]
    patterns = [pattern for each in owners for pattern in each.folder_files]
    return all(
        _without_numbers(name) in shard_names or any(_matches(name, each) for each in patterns)
        for name in names
    )


def _matches(path: str, pattern: str) -> bool:
    """As in a shell, `*` does not match a slash."""
    return path.count("/") == pattern.count("/") and fnmatchcase(path, pattern)


def _without_numbers(name: str) -> str:
    return re.sub(r"\d{5,}", "#", name)


def _writers() -> list[Format]:
    return [each for each in formats() if type(each).write is not Format.write or each.folder_files]


@functools.cache
def _installed() -> dict[str, Format]:
    """The formats of entry points. Each names a `Format`, or a subclass with no arguments."""
    found = {}
    for entry_point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            loaded = entry_point.load()
            format = loaded() if isinstance(loaded, type) else loaded
            _check(format)
        except Exception as error:
            warn(f"The installed format {entry_point.value} cannot be loaded: {error}")
        else:
            found[format.name] = format
    return found


def _check(format: object) -> None:
    if not isinstance(format, Format):
        raise UserError(f"Expected an instance of a subclass of Format, but found {format!r}.")
    name = getattr(format, "name", None)
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
        raise UserError(f"{type(format).__name__} needs a name, of letters and digits.")
    if unknown := set(format.options or ()) - FORMAT_OPTIONS:
        raise UserError(
            f"{name} has the options {sorted(unknown)}. Choose among {sorted(FORMAT_OPTIONS)}."
        )
    if type(format).write_folder is not Format.write_folder and not (
        format.folder_marker and format.folder_files
    ):
        raise UserError(f"{name} has write_folder, so it needs folder_marker and folder_files.")
    if name in (each.name for each in _BUILT_IN):
        raise UserError(f"'{name}' is the name of a built-in format. Choose another.")
