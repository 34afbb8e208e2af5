"""`File`: a data file, local or remote, as it was when it was listed."""

import bz2
import contextlib
import dataclasses
import lzma
import os
import re
import shutil
import socket
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, NamedTuple

from fsspec.implementations.arrow import ArrowFSWrapper
from isal import igzip

from offline_rl.core import limits
from offline_rl.core.column_names import natural_key
from offline_rl.core.errors import DataError
from offline_rl.data.storage.store import Storage

GZIP = b"\x1f\x8b\x08"
ZIP = b"PK\x03\x04"

# By the pattern that such a file starts with.
_COMPRESSED: dict[bytes, Callable[[IO[bytes]], Any]] = {
    GZIP: lambda stream: igzip.IGzipFile(fileobj=stream),
    rb"BZh\d1AY&SY": bz2.BZ2File,
    b"\xfd7zXZ": lzma.LZMAFile,
}
_MAGIC_BYTES = 10
_NOT_DATA = re.compile(
    r"[._].*|~\$.*|(readme|licen[cs]e|notice)(\..*)?|.*\.(md|crc)|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
# What the file systems of fsspec call a version, or a time of writing.
_VERSION_FIELDS = (
    "ETag", "etag", "generation", "Content-MD5", "Digest", "mtime", "LastModified",
    "last_modified", "Last-Modified", "updated", "created", "blob_id",
)  # fmt: skip
REQUESTS_AT_ONCE = 16


class Stamp(NamedTuple):
    """A file's size and version, to tell whether it has changed and to make cache keys."""

    size: int
    # Empty where the file system tells nothing but the size.
    version: str
    # For a local file: the machine that saw it, and when its inode last changed. That time shows a
    # copy that kept its modification time, but it also moves with `chmod`.
    host: str = ""
    touched: int = 0

    def matches(self, other: "Stamp") -> bool:
        # Another node may have its own copy at the same path.
        is_comparable = self.host == other.host
        return self.size == other.size and (self.version == other.version or not is_comparable)


def stamp_of(storage: Storage, path: str) -> Stamp:
    if storage.is_local:
        status = os.stat(path)
        version = f"{status.st_mtime_ns} {status.st_ino}"
        return Stamp(status.st_size, version, socket.gethostname(), status.st_ctime_ns)
    filesystem = storage.filesystem
    if isinstance(filesystem, ArrowFSWrapper) and storage.kind == "s3":
        return storage.request("find", path, lambda: _stamp_on_s3(filesystem, path))
    info = storage.info(path)
    if info is None:
        raise FileNotFoundError(path)
    versions = [info[field] for field in _VERSION_FIELDS if info.get(field)]
    return Stamp(info["size"] or 0, " ".join(map(str, versions)))


def _stamp_on_s3(filesystem: ArrowFSWrapper, path: str) -> Stamp:
    """S3 gives times in whole seconds, and Arrow gives the ETag only for an open file."""
    with filesystem.fs.open_input_file(path) as opened:
        return Stamp(opened.size(), opened.metadata().get("ETag", b"").decode())


def stamps_of(storage: Storage, paths: Sequence[str]) -> dict[str, Stamp]:
    if storage.is_local:
        return {path: stamp_of(storage, path) for path in paths}
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        stamps = pool.map(lambda path: stamp_of(storage, path), paths)
        return dict(zip(paths, stamps, strict=True))


@dataclasses.dataclass(frozen=True)
class File:
    storage: Storage
    path: str = dataclasses.field(repr=False)
    # As the user would write it, but with no credentials. Messages and shards hold this one.
    name: str
    size: int
    # A member of a zip archive has the archive's stamp.
    stamp: Stamp
    zip_member: str | None = None
    # Whether it was found in a folder, and not named by the user.
    is_in_folder: bool = False

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content, out of its archive and decompressed."""
        with self._checked_unchanged(), contextlib.ExitStack() as stack:
            stream = stack.enter_context(self.storage.open(self.path, self.stamp.size))
            if self.zip_member is not None:
                stream = stack.enter_context(zipfile.ZipFile(stream).open(self.zip_member))
            start = stream.read(_MAGIC_BYTES)
            stream.seek(0)
            openers = (opener for magic, opener in _COMPRESSED.items() if re.match(magic, start))
            content = next(openers, lambda stream: stream)(stream)
            yield stack.enter_context(content)

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[str]:
        """A local path, for libraries that take nothing else."""
        with self._checked_unchanged():
            if self.storage.is_local:
                yield self.path
                return
            with tempfile.NamedTemporaryFile() as copy:
                with self.storage.open(self.path, self.stamp.size) as stream:
                    shutil.copyfileobj(stream, copy)
                copy.flush()
                yield copy.name

    def check_unchanged(self) -> None:
        """Refuses a file that is gone, or is no longer what was listed. This is never skipped."""
        try:
            is_same = self.stamp.matches(stamp_of(self.storage, self.path))
        except FileNotFoundError as error:
            raise DataError(
                f"{self.name} is gone, though it was there when the data was opened. Restore it, "
                "or read the data again. On a cluster, every node must reach it."
            ) from error
        if not is_same:
            raise DataError(
                f"{self.name} has changed since the data was opened. Read the data again, once "
                "nothing writes to it."
            )

    @contextlib.contextmanager
    def _checked_unchanged(self) -> Iterator[None]:
        self.check_unchanged()
        try:
            yield
        except Exception:
            # A file that is rewritten looks damaged.
            self.check_unchanged()
            raise
        self.check_unchanged()

    def read(self, size: int) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def read_metadata(self) -> bytes:
        """All of a file that describes a dataset. Raises `MalformedError` if it is too large."""
        content = self.read(limits.METADATA_BYTES + 1)
        limits.check_metadata(len(content))
        return content

    def read_as_stored(self) -> bytes:
        """All of a file that is not in an archive, even if it looks like gzip."""
        with self._checked_unchanged():
            return self.storage.read(self.path)

    def members(self) -> list["File"]:
        """The data files in this zip archive."""
        with self.open() as stream:
            entries = zipfile.ZipFile(stream).infolist()
        members = []
        for entry in sorted(entries, key=lambda entry: natural_key(entry.filename)):
            if not entry.is_dir() and is_data(entry.filename):
                name = f"{self.name}/{entry.filename}"
                size = entry.file_size
                members.append(
                    File(self.storage, self.path, name, size, self.stamp, entry.filename)
                )
        return members


def check_unchanged(files: Sequence[File]) -> None:
    remote = [file for file in files if not file.storage.is_local]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        list(pool.map(File.check_unchanged, remote))
    # A local check takes less time than handing it to a thread.
    for file in files:
        if file.storage.is_local:
            file.check_unchanged()


def is_data(relative_path: str) -> bool:
    # Zarr describes each array in a hidden file.
    parts = [part for part in relative_path.split("/") if part != ".zarray"]
    return not any(map(_NOT_DATA.fullmatch, parts))


def make_private_folder(path: Path) -> None:
    """Makes a folder of the cache that only its owner can open, since any data may be private."""
    path.mkdir(parents=True, exist_ok=True, mode=0o700)
    # An earlier release left it open.
    path.chmod(0o700)


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "offline-rl"
    return Path(os.environ.get("OFFLINE_RL_CACHE", default)).expanduser()
