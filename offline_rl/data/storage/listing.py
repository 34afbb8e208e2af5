"""Finds the data files in a file, a folder or a glob."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Iterator
from typing import Any

from offline_rl.core import addresses
from offline_rl.core.column_names import natural_key
from offline_rl.core.errors import DataError
from offline_rl.data.storage.failures import StorageError
from offline_rl.data.storage.files import File, is_data, stamps_of
from offline_rl.data.storage.store import PathLike, Storage, locate

# A marker file, which is in a folder on an object store while its files are being replaced.
UNFINISHED = ".unfinished"
_WILDCARD = re.compile(r"[*?[]")


def find(path: PathLike, filesystem: Any = None) -> list[File]:
    """The data files at a path, in natural order."""
    text = os.fspath(path)
    try:
        storage, inner = locate(path, filesystem)
        inner = storage.at_one_commit(inner)
        if storage.exists(inner):
            found = list(_files_under(storage, inner))
        else:
            matches = [m for m in _glob(storage, inner) if is_data(posixpath.basename(m))]
            if not matches:
                raise DataError(f"{text}: no such file or folder. Check the path.")
            found = [file for match in matches for file in _files_under(storage, match)]
        stamps = stamps_of(storage, found)
    except OSError as error:
        raise DataError(f"{text}: cannot be listed ({error}). Check the path.") from error
    except StorageError as error:
        raise DataError(str(error)) from error
    if not found:
        raise DataError(f"{text}: the folder holds no data files. Check the path.")

    def name(found_path: str) -> str:
        if found_path.startswith(inner):
            return addresses.bare(text).rstrip("/") + found_path[len(inner) :]
        return addresses.bare(found_path)

    return [
        File(storage, each, name(each), stamps[each].size, stamps[each], is_in_folder=each != inner)
        for each in sorted(stamps, key=natural_key)
    ]


def _files_under(storage: Storage, path: str) -> Iterator[str]:
    if storage.is_file(path):
        yield path
        return
    for name, info in _entries(storage, path).items():
        child = info["name"].rstrip("/")
        if not is_data(name):
            continue
        if info["type"] == "file" and not info.get("islink"):
            yield child
        elif info.get("islink") and not os.path.exists(child) and storage.is_local:
            raise DataError(f"{child} is a link to a file that is missing. Fetch or remove it.")
        else:
            yield from _files_under(storage, child)


def _entries(storage: Storage, folder: str) -> dict[str, dict[str, Any]]:
    entries = storage.entries(folder)
    if UNFINISHED in entries:
        raise DataError(
            f"Writing {folder} has not finished, so it may lack some of its files. Wait for that, "
            "or write it again with --overwrite (overwrite=True)."
        )
    return entries


def _glob(storage: Storage, pattern: str) -> Iterator[str]:
    """The paths that match. fsspec's own glob would leave out any folder that it fails to list."""
    wildcard = _WILDCARD.search(pattern)
    if wildcard is not None:
        folder = pattern[: wildcard.start()].rpartition("/")[0]
        yield from _matches(storage, folder or "/", pattern[len(folder) :].strip("/").split("/"))


def _matches(storage: Storage, path: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        yield path
        return
    part, *rest = parts
    if not _WILDCARD.search(part):
        child = posixpath.join(path, part)
        if rest or storage.exists(child):
            yield from _matches(storage, child, rest)
        return
    if part == "**":
        yield from _matches(storage, path, rest or ["*"])
    for name, info in _entries(storage, path).items():
        child = info["name"].rstrip("/")
        if name.startswith(".") and not part.startswith("."):
            continue
        if part == "**":
            if rest and info["type"] == "directory" and not info.get("islink"):
                yield from _matches(storage, child, parts)
        elif fnmatch.fnmatchcase(name, part):
            yield from _matches(storage, child, rest)
