"""Finds and opens files, local or remote."""

import contextlib
import dataclasses
import os
import posixpath
import re
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

import fsspec
import pyarrow.fs
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem
from isal import igzip

from offline_rl.core.column_names import natural_key
from offline_rl.core.errors import DataError, UserError
from offline_rl.data.storage.stamps import REQUESTS_AT_ONCE, Stamp, stamp_of, stamps_of

PathLike = str | os.PathLike[str]
GZIP = b"\x1f\x8b\x08"
ZIP = b"PK\x03\x04"

_NOT_DATA = re.compile(
    r"[._].*|~\$.*|(readme|licen[cs]e|notice)(\..*)?|.*\.(md|crc)|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class File:
    filesystem: fsspec.AbstractFileSystem
    path: str
    # As the user would write it, for messages.
    name: str
    size: int
    zip_member: str | None = None
    # Whether it was found in a folder, and not named by the user.
    is_in_folder: bool = False
    # As it was when it was listed.
    stamp: Stamp | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content, out of its archive and gunzipped."""
        with self._staying_the_same(), contextlib.ExitStack() as stack:
            stream = stack.enter_context(self.filesystem.open(self.path, "rb"))
            if self.zip_member is not None:
                stream = stack.enter_context(zipfile.ZipFile(stream).open(self.zip_member))
            gzipped = stream.read(len(GZIP)) == GZIP
            stream.seek(0)
            content: Any = igzip.IGzipFile(fileobj=stream) if gzipped else stream
            yield stack.enter_context(content)

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[str]:
        """A local path, for libraries that take nothing else."""
        with self._staying_the_same():
            if isinstance(self.filesystem, LocalFileSystem):
                yield self.path
                return
            with tempfile.TemporaryDirectory() as folder:
                self.filesystem.get_file(self.path, f"{folder}/copy")
                yield f"{folder}/copy"

    def check_unchanged(self) -> None:
        """Refuses a file that is gone, or is no longer what was listed. This is never skipped."""
        if self.stamp is None:
            return
        try:
            is_same = self.stamp.matches(stamp_of(self.filesystem, self.path))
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
    def _staying_the_same(self) -> Iterator[None]:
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

    def members(self) -> list["File"]:
        with self.open() as stream:
            entries = zipfile.ZipFile(stream).infolist()
        members = []
        for entry in sorted(entries, key=lambda entry: natural_key(entry.filename)):
            if not entry.is_dir() and _is_data(entry.filename):
                name = f"{self.name}/{entry.filename}"
                member = File(self.filesystem, self.path, name, entry.file_size, entry.filename)
                members.append(dataclasses.replace(member, stamp=self.stamp))
        return members


def locate(path: PathLike, filesystem: Any = None) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system that a path or URI is on, and the path there."""
    text = os.fspath(path)
    scheme, is_uri, rest = text.partition("://")
    if filesystem is None and is_uri and scheme in ("s3", "gs", "gcs", "hdfs"):
        endpoint = os.environ.get("AWS_ENDPOINT_URL")
        if scheme == "s3" and endpoint:
            # `from_uri` would ask Amazon for the bucket's region.
            filesystem = pyarrow.fs.S3FileSystem(endpoint_override=endpoint)
        else:
            filesystem, rest = pyarrow.fs.FileSystem.from_uri(text)
    if isinstance(filesystem, pyarrow.fs.FileSystem):
        return ArrowFSWrapper(filesystem), (rest if is_uri else text).rstrip("/")
    if filesystem is not None:
        return filesystem, filesystem._strip_protocol(text)
    if not is_uri:
        return LocalFileSystem(), Path(text).expanduser().absolute().as_posix()
    try:
        filesystem, inner = fsspec.core.url_to_fs(text)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {text}: {error}") from error
    return filesystem, inner


def find(path: PathLike, filesystem: Any = None) -> list[File]:
    """The data files in a file, folder or glob, in natural order."""
    text = os.fspath(path)
    try:
        filesystem, inner = locate(path, filesystem)
        if filesystem.exists(inner):
            found = _files_under(filesystem, inner)
        else:
            matches = [m for m in filesystem.glob(inner) if _is_data(posixpath.basename(m))]
            if not matches:
                raise DataError(f"{text}: no such file or folder. Check the path.")
            found = {p: n for m in matches for p, n in _files_under(filesystem, m).items()}
        stamps = stamps_of(filesystem, list(found))
    except OSError as error:
        raise DataError(f"{text}: cannot be listed ({error}). Check the path.") from error
    if not found:
        raise DataError(f"{text}: the folder holds no data files. Check the path.")

    def name(found_path: str) -> str:
        if found_path.startswith(inner):
            return text.rstrip("/") + found_path[len(inner) :]
        return found_path

    return [
        File(
            filesystem,
            each,
            name(each),
            found[each],
            is_in_folder=each != inner,
            stamp=stamps[each],
        )
        for each in sorted(found, key=natural_key)
    ]


def check_unchanged(files: Sequence[File]) -> None:
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        list(pool.map(File.check_unchanged, files))


def _files_under(filesystem: fsspec.AbstractFileSystem, path: str) -> dict[str, int]:
    if filesystem.isfile(path):
        return {path: filesystem.size(path) or 0}
    found = {}
    for entry in filesystem.ls(path, detail=True):
        child = entry["name"].rstrip("/")
        if child == path.rstrip("/") or not _is_data(posixpath.basename(child)):
            continue
        if entry["type"] == "file" and not entry.get("islink"):
            found[child] = entry["size"] or 0
        else:
            found |= _files_under(filesystem, child)
    return found


def _is_data(relative_path: str) -> bool:
    return not any(_NOT_DATA.fullmatch(part) for part in relative_path.split("/"))


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "offline-rl"
    return Path(os.environ.get("OFFLINE_RL_CACHE", default)).expanduser()


def move_folder(filesystem: fsspec.AbstractFileSystem, source: str, target: str) -> None:
    """Atomic on a local disk. Object stores move one file at a time."""
    if isinstance(filesystem, LocalFileSystem):
        os.rename(source, target)
        return
    filesystem.makedirs(target, exist_ok=True)
    for path in filesystem.find(source):
        filesystem.mv(path, f"{target}/{posixpath.basename(path)}")
    remove_folder(filesystem, source)


def remove_folder(filesystem: fsspec.AbstractFileSystem, folder: str) -> None:
    with contextlib.suppress(OSError):
        filesystem.rm(folder, recursive=True)
