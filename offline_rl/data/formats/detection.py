"""Finds the format of each file or folder, and has it cut into slices.

Side files, which lie beside the data as `config.json` does, are left out.
"""

import collections
import dataclasses
import functools
import posixpath
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from offline_rl.core import addresses
from offline_rl.core.errors import DataError, UserError, abridged
from offline_rl.data.bad_records import BadRecordError, parsing, skip_or_raise
from offline_rl.data.blocks import Block, BlockReader, FileSlice, ReadWarning
from offline_rl.data.formats import bundles, registry, small_parquet
from offline_rl.data.formats.base import HEAD_BYTES, Format
from offline_rl.data.formats.pytorch import WAY_IN_FOR_PICKLES
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import ZIP, File
from offline_rl.data.tables.records import NoStepsError
from offline_rl.data.tables.roles import MissingColumnError

_FILES_AT_ONCE = 8
_TRIAL_BYTES = 2**16
_SIDE_FILES_NAMED = 3
_USUAL_NAMES = re.compile(
    r"(.*[_.-])?(config|cfg|params|hparams|args|settings|meta|metadata|info|stats|statistics"
    r"|summary|manifest|schema|progress|result|results|metrics|monitor)",
    re.IGNORECASE,
)
_PICTURE_ENDINGS = frozenset({".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".webp"})
# Files with these endings are seldom logs of steps.
_OTHER_ENDINGS = _PICTURE_ENDINGS | {
    ".yaml", ".yml", ".toml", ".ini", ".cfg", ".log", ".txt", ".py", ".ipynb", ".sh", ".html",
    ".pdf", ".svg", ".mp4", ".pt", ".pth", ".ckpt", ".onnx", ".safetensors",
}  # fmt: skip
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_FOLDER = re.compile(r"(?:^|/)([^/=]+)=([^/=]*)(?=/)")
_NULL = "__HIVE_DEFAULT_PARTITION__"
# A value with a leading zero stays text, so that `07` and `7` remain distinct.
_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


def slices_of(files: Sequence[File], options: ReadOptions) -> list[FileSlice]:
    """Cuts the files into slices: first the folder formats, then each remaining file."""
    formats = registry.formats()
    slices, loose_files = _folder_slices(files, formats, options)
    for format in formats:
        format.check_loose_files(loose_files)
    suspects = _possible_side_files(files)
    keys = _hive_keys(loose_files)

    def of_run(run: list[File]) -> tuple[list[FileSlice], list[File]]:
        """The slices of these files, and the side files among them."""
        own_keys = {file.path: keys[file.path] for file in run}
        sides = [
            file
            for file in run
            if file.name in suspects
            and _is_side_file(file, formats, options.replace(folder_keys=keys[file.path]))
        ]
        data = [file for file in run if file not in sides] if sides else run
        own_slices = functools.partial(_own_slices, formats, options, own_keys)
        found = own_slices(data[0]) if data else []
        if len(data) < 2:
            return found, sides
        if [each.format for each in found] == ["parquet"] and options.to_steps is None:
            read = functools.partial(small_parquet.read, data, own_keys, own_slices)
            size, by_name = sum(file.size for file in data), {file.name: file for file in data}
            return [dataclasses.replace(found[0], size=size, read=read, files=by_name)], sides
        return bundles.joined(found + [s for file in data[1:] for s in own_slices(file)]), sides

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        found = list(pool.map(of_run, bundles.runs_of_files(loose_files)))
    slices += [each for own, _ in found for each in own]
    side_files = [file for _, sides in found for file in sides]
    return slices + ([_side_files_slice(side_files)] if side_files else [])


def _own_slices(
    formats: Sequence[Format], options: ReadOptions, keys: small_parquet.Keys, file: File
) -> list[FileSlice]:
    slices = _slices_or_warning(file, formats, options.replace(folder_keys=keys[file.path]))
    return [
        dataclasses.replace(
            each,
            read=functools.partial(_read_with_keys, each.read, keys[file.path]),
            files={each.name: dataclasses.replace(file, name=each.name)},
        )
        for each in slices
    ]


def _folder_slices(
    files: Sequence[File], formats: Sequence[Format], options: ReadOptions
) -> tuple[list[FileSlice], list[File]]:
    """The slices of the folders that a format claims, and the files that are in none of them."""
    slices = []
    loose = {file.path: file for file in files}
    for marker in files:
        for format in formats:
            is_marker = format.folder_marker and marker.path.endswith(f"/{format.folder_marker}")
            if not is_marker or marker.path not in loose:
                continue
            prefix = marker.path.removesuffix(format.folder_marker or "")
            inside = {path: file for path, file in loose.items() if path.startswith(prefix)}
            by_name = {path.removeprefix(prefix): file for path, file in inside.items()}
            claimed = format.folder_slices(by_name, options)
            if claimed is not None:
                slices += _with_options(claimed, format)
                loose = {path: file for path, file in loose.items() if path not in inside}
    for format in formats:
        for group in format.groups(list(loose.values())):
            slices += _with_options(format.folder_slices(group, options) or [], format)
            for file in group.values():
                del loose[file.path]
    return slices, list(loose.values())


def _with_options(slices: list[FileSlice], format: Format) -> list[FileSlice]:
    """Gives each slice the options that its format declares, unless it has its own."""
    return [
        dataclasses.replace(each, options=format.options) if each.options is None else each
        for each in slices
    ]


def _read_with_keys(
    read: BlockReader, keys: Mapping[str, Any], options: ReadOptions
) -> Iterator[Block]:
    return read(options.replace(folder_keys=keys))


def _is_side_file(file: File, formats: Sequence[Format], options: ReadOptions) -> bool:
    """Tries to read the file's first block, and judges by the error, if there is one."""
    if _ending(file) in _PICTURE_ENDINGS:
        return True
    trial = options.replace(skip_bad=False, block_bytes=_TRIAL_BYTES)
    try:
        for each in _file_slices(file, formats, trial)[:1]:
            next((block for block in each.read(trial) if not isinstance(block, Reading)), None)
    except DataError as error:
        return _shows_side_file(file, error)
    return False


def _side_files_slice(files: list[File]) -> FileSlice:
    """An empty slice whose `Reading` lists all the side files as left out, in one line."""
    names = abridged([file.name for file in files], _SIDE_FILES_NAMED)
    reading = Reading(left_out={names: "no observations and actions"})
    return FileSlice(files[0].name, "", 0, _nothing, whole_episodes=True, reading=reading)


def _nothing(options: ReadOptions) -> Iterator[Block]:
    yield from ()


def _slices_or_warning(
    file: File, formats: Sequence[Format], options: ReadOptions
) -> list[FileSlice]:
    try:
        return _file_slices(file, formats, options)
    except BadRecordError as error:
        read = functools.partial(_yield_warning, skip_or_raise(error, options))
        return [FileSlice(file.name, "", 0, read, whole_episodes=True)]


def _yield_warning(warning: ReadWarning, options: ReadOptions) -> Iterator[Block]:
    yield warning


def _file_slices(file: File, formats: Sequence[Format], options: ReadOptions) -> list[FileSlice]:
    with parsing(file.name, "a whole, readable file"):
        head = file.read(HEAD_BYTES)
    for format in formats:
        if _detects(format, file, head):
            return _with_options(format.slices(file, head, options), format)
    if head.startswith(ZIP) and file.zip_member is None:
        return _zip_slices(file, formats, options)
    if _PICKLE.match(head):
        raise DataError(
            f"{file.name} is a pickle, and loading one could run code. {WAY_IN_FOR_PICKLES}"
        )
    raise BadRecordError(
        f"{file.name}: expected JSON, CSV, Parquet, Arrow, TFRecord, HDF5, NPZ, .pt or .xlsx, but "
        f"the file starts with {head[:12]!r}, which is none of them",
        "If it is sound, load it with its own library, as in table = pandas.read_stata(path), and "
        "save it with orl.read(table).write('logs'). A format of your own needs --code FILE or "
        "register_format. If it is damaged, replace it, or leave it out with --skip-bad.",
    )


def _detects(format: Format, file: File, head: bytes) -> bool:
    try:
        return format.detect(file, head)
    except UserError:
        raise
    except Exception as error:
        raise UserError(
            f"{type(format).__name__}.detect failed on {file.name}: {error!r}. It is asked about "
            "every file, and must return False for those of other formats."
        ) from error


def _zip_slices(file: File, formats: Sequence[Format], options: ReadOptions) -> list[FileSlice]:
    with parsing(file.name, "a whole zip archive"):
        members = file.members()
    for format in formats:
        format.check_loose_files(members)
    suspects = _possible_side_files(members)
    sides = [m for m in members if m.name in suspects and _is_side_file(m, formats, options)]
    data = [member for member in members if member not in sides]
    slices = [each for member in data for each in _slices_or_warning(member, formats, options)]
    return slices + ([_side_files_slice(sides)] if sides else [])


def _possible_side_files(files: Sequence[File]) -> set[str]:
    """The names of the files that may be side files: in a folder, and named unlike the data."""
    listed = [file for file in files if file.is_in_folder or file.zip_member]
    sizes: collections.Counter[str] = collections.Counter()
    for file in files:
        if not _is_named_as_side_file(file):
            sizes[_ending(file)] += file.size
    if not sizes:
        # The data itself has an ending such as `.pt` or `.txt`.
        has_data = not all(map(_has_usual_name, files))
        return {file.name for file in listed if has_data and _has_usual_name(file)}
    usual_ending, _ = sizes.most_common(1)[0]
    return {f.name for f in listed if _is_named_as_side_file(f) or _ending(f) != usual_ending}


def _shows_side_file(file: File, error: DataError) -> bool:
    """Whether this error from reading the file shows a side file, rather than damaged data."""
    has_no_steps = isinstance(error, MissingColumnError) and error.lacks_both
    is_other_json = isinstance(error.__cause__, NoStepsError) and _is_named_as_side_file(file)
    return has_no_steps or is_other_json or _ending(file) in _OTHER_ENDINGS


def _is_named_as_side_file(file: File) -> bool:
    return _ending(file) in _OTHER_ENDINGS or _has_usual_name(file)


def _has_usual_name(file: File) -> bool:
    stem, _ = posixpath.splitext(posixpath.basename(file.zip_member or file.path))
    return bool(_USUAL_NAMES.fullmatch(stem))


def _ending(file: File) -> str:
    name = re.sub(r"\.(gz|bz2|xz)$", "", file.zip_member or file.path)
    return posixpath.splitext(name)[1].lower()


def _hive_keys(files: Sequence[File]) -> dict[str, dict[str, Any]]:
    """By each file's path, its `key=value` folders, which are columns of its table.

    A key's values are integers if they all can be.
    """
    written = {file.path: dict(_FOLDER.findall(addresses.bare(file.path))) for file in files}
    text_keys = {
        key
        for keys in written.values()
        for key, value in keys.items()
        if value != _NULL and not _INTEGER.fullmatch(value)
    }
    return {
        path: {key: _parsed(value, is_text=key in text_keys) for key, value in keys.items()}
        for path, keys in written.items()
    }


def _parsed(value: str, is_text: bool) -> str | int | None:
    if value == _NULL:
        return None
    return urllib.parse.unquote(value) if is_text else int(value)
