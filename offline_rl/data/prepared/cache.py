"""The cache of prepared data: one folder an entry, under a size limit, shared by processes."""

import contextlib
import fcntl
import json
import os
import shutil
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from offline_rl.core.errors import UserError
from offline_rl.core.limits import format_size, parse_size
from offline_rl.data.storage.files import cache_folder, make_private_folder

LIMIT_VARIABLE = "OFFLINE_RL_CACHE_LIMIT"
# Whoever uses an entry holds a shared lock on this file, whose time is that of the last use.
_IN_USE = ".in-use"
_ABOUT = ".about"
# Prefixes of entries that have no key. They are removed once they are out of use.
_TEMPORARY = "temporary-"
_TRASH = "trash-"
# Left free for checkpoints and for everyone else.
_SPARE_DISK_BYTES = 2**28


class NoRoomError(UserError):
    """Prepared data does not fit on the disk, or under the cache's limit."""


class EntryInfo(NamedTuple):
    path: Path
    description: str
    nbytes: int
    last_used: float


class Entry:
    """A folder of the cache. Nobody removes it while this object, or a copy of it, is alive."""

    def __init__(self, path: Path, description: str | None = None) -> None:
        """With a description, makes the folder. Without, it may be absent, as on another node."""
        self.path = path
        descriptor = _lock_shared(path, creates=description is not None)
        if descriptor is not None:
            weakref.finalize(self, _unlock, descriptor, path)
        if description is not None:
            (path / _ABOUT).write_text(json.dumps(description))

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, (self.path,)


def root() -> Path:
    return (cache_folder() / "prepared").absolute()


def entry(key: str | None, description: str) -> Entry:
    """The entry for this key, which may be empty. With no key, a new temporary one."""
    with writing():
        make_private_folder(root())
        return Entry(root() / (key or _TEMPORARY + uuid.uuid4().hex), description)


def _lock_shared(path: Path, creates: bool) -> int | None:
    """Marks an entry as in use. Gives the lock's descriptor, or None if there is no such entry."""
    while True:
        if creates:
            path.mkdir(parents=True, exist_ok=True)
        try:
            descriptor = os.open(path / _IN_USE, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            if creates:
                continue
            return None
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        # It may have been removed while we waited.
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path / _IN_USE)):
                os.utime(descriptor)
                return descriptor
        os.close(descriptor)


def _unlock(descriptor: int, path: Path) -> None:
    os.close(descriptor)
    if path.name.startswith(_TEMPORARY):
        remove(path)


def remove(path: Path) -> bool:
    """Removes an entry, unless it is in use."""
    trash = path.with_name(_TRASH + uuid.uuid4().hex)
    try:
        with (path / _IN_USE).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Renaming first means that no other process sees a half-deleted entry.
            path.rename(trash)
    except OSError:
        return False
    shutil.rmtree(trash, ignore_errors=True)
    return True


@contextlib.contextmanager
def exclusively(lock_file: Path) -> Iterator[None]:
    """Holds an exclusive lock on the file, which the system frees if the process is killed."""
    with writing(lock_file.parent):
        lock = lock_file.open("a")
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def writing(place: object = None) -> Iterator[None]:
    """Turns a full or read-only disk into one clear error. The default place is the cache."""
    try:
        yield
    except OSError as error:
        advice = "" if place else ", or set OFFLINE_RL_CACHE to a folder on another disk"
        raise NoRoomError(
            f"Cannot write to {place or root()}: {error}. Mend that{advice}, and run again."
        ) from error


def entries() -> list[EntryInfo]:
    """All entries, with the least recently used first."""
    found = []
    for path in root().glob("*/"):
        # Another run may be removing it, or renaming a file in it.
        with contextlib.suppress(OSError):
            found.append(EntryInfo(path, _description(path), size_of(path), _last_used(path)))
    return sorted(found, key=lambda info: info.last_used)


def _description(path: Path) -> str:
    try:
        return str(json.loads((path / _ABOUT).read_text()))
    except (OSError, ValueError):
        return ""


def _last_used(path: Path) -> float:
    lock = path / _IN_USE
    return (lock if lock.exists() else path).stat().st_mtime


def size_of(folder: Path) -> int:
    total = 0
    for file in os.scandir(folder):
        with contextlib.suppress(OSError):
            total += size_of(Path(file)) if file.is_dir() else file.stat().st_size
    return total


def limit() -> int:
    """The most bytes that the cache may hold. The default is half of the disk that it is on."""
    if os.environ.get(LIMIT_VARIABLE):
        return parse_size(os.environ[LIMIT_VARIABLE])
    existing = next(path for path in (root(), *root().parents) if path.exists())
    return shutil.disk_usage(existing).total // 2


def free_disk(path: Path) -> int:
    return max(0, shutil.disk_usage(path).free - _SPARE_DISK_BYTES)


def make_room(nbytes: float, own: Entry) -> int:
    """Removes the least recently used entries until `nbytes` more fit. Gives the bytes free."""
    for info in entries():
        if info.path.name.startswith((_TEMPORARY, _TRASH)):
            remove(info.path)
    present = entries()
    room = min(free_disk(own.path), limit() - sum(info.nbytes for info in present))
    others = [info for info in present if info.path != own.path]
    # Nothing is removed for data that would not fit even then.
    if nbytes <= room + sum(info.nbytes for info in others):
        for info in others:
            if nbytes > room and remove(info.path):
                room += info.nbytes
    if nbytes > room:
        raise NoRoomError(
            f"The prepared data needs about {format_size(nbytes)} more in {root()}, where the disk "
            f"has {format_size(free_disk(own.path))} to spare and the cache's limit is "
            f"{format_size(limit())}. Free some space, raise {LIMIT_VARIABLE}, or set "
            "OFFLINE_RL_CACHE to a folder on another disk."
        )
    return room
