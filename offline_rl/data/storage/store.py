"""`Storage`: all reading and writing of files. A failed request never counts as a missing file."""

import contextlib
import dataclasses
import functools
import io
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.parse import parse_qsl, quote, urlencode

import fsspec
import pyarrow.fs
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

from offline_rl.core import addresses
from offline_rl.core.errors import UserError, import_extra
from offline_rl.data.storage.block_stream import BLOCK_BYTES, BlockStream
from offline_rl.data.storage.failures import StorageError, retried

T = TypeVar("T")
PathLike = str | os.PathLike[str]
# As fsspec gives it: a `name`, a `type`, a `size`, and whatever else the store knows.
Info = dict[str, Any]

_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "az", "abfs"}
_BUFFER_BYTES = 2**16
# Google's client would try a failed request again for 15 minutes, and say nothing.
_GCS_RETRY_SECONDS = 1
_NO_GCS_CREDENTIALS = "Could not create a OAuth2 access token"


@dataclasses.dataclass(frozen=True)
class Storage:
    """A file system, local or remote, whose remote requests are retried.

    A remote request raises `StorageError` once it has failed for good, a local one `OSError`.
    `FileNotFoundError` means that the file is absent.
    """

    filesystem: fsspec.AbstractFileSystem = dataclasses.field(default_factory=LocalFileSystem)

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    @property
    def kind(self) -> str:
        """The protocol, such as `s3`."""
        if isinstance(self.filesystem, ArrowFSWrapper):
            return str(self.filesystem.fs.type_name)
        protocol = self.filesystem.protocol
        return protocol if isinstance(protocol, str) else str(protocol[0])

    def request(self, verb: str, path: str, request: Callable[[], T]) -> T:
        return request() if self.is_local else retried(request, f"{verb} {path}")

    def info(self, path: str) -> Info | None:
        """What the file system knows of a path, or None if there is no such file or folder."""
        self._forget_listings(path)

        def look() -> Info | None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return dict(self.filesystem.info(path))
            return None

        return self.request("find", path, look)

    def exists(self, path: str) -> bool:
        return self.info(path) is not None

    def is_file(self, path: str) -> bool:
        info = self.info(path)
        return info is not None and info["type"] == "file"

    def entries(self, folder: str) -> dict[str, Info]:
        """A folder's files and subfolders, by name. Empty if there is no such folder."""
        self._forget_listings(folder)

        def look() -> list[Info]:
            if self.kind == "gcs" and isinstance(self.filesystem, ArrowFSWrapper):
                return _gcs_entries(self.filesystem.fs, folder)
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return list(self.filesystem.ls(folder, detail=True))
            return []

        by_path = {info["name"].rstrip("/"): info for info in self.request("list", folder, look)}
        by_path.pop(folder.rstrip("/"), None)
        return {posixpath.basename(path): info for path, info in by_path.items()}

    def _forget_listings(self, path: str) -> None:
        # The Hub limits how often it may be asked, and we read a repository at one commit.
        if not self._is_hub_repository(path):
            self.filesystem.invalidate_cache()

    def _is_hub_repository(self, path: str) -> bool:
        # The Hub's buckets have no commits.
        return self.kind == "hf" and not path.startswith("buckets/")

    def at_one_commit(self, path: str) -> str:
        """On the Hugging Face Hub, the path in the commit that its branch is at now."""
        if not self._is_hub_repository(path):
            return path
        hub: Any = self.filesystem
        place = self.request("find", path, lambda: hub.resolve_path(path))
        options = {"revision": place.revision, "repo_type": place.repo_type}
        repo = self.request("find", path, lambda: hub._api.repo_info(place.repo_id, **options))
        prefix = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        return f"{prefix}{place.repo_id}@{repo.sha}/{place.path_in_repo}".rstrip("/")

    def read(self, path: str) -> bytes:
        if self.is_local:
            with open(path, "rb") as stream:
                return stream.read()
        return bytes(self.request("read", path, lambda: self.filesystem.cat_file(path)))

    @contextlib.contextmanager
    def open(self, path: str, size: int) -> Iterator[IO[bytes]]:
        """Opens a file for reading. A remote one comes in large blocks, each with retries."""
        if self.is_local:
            with self.filesystem.open(path, "rb") as stream:
                yield stream
            return
        with contextlib.closing(_RemoteFile(self.filesystem, path)) as remote:

            def fetch(start: int, count: int) -> bytes:
                return self.request("read", path, functools.partial(remote.read, start, count))

            yield io.BufferedReader(BlockStream(fetch, size), _BUFFER_BYTES)

    def put(self, path: str, content: Any, durable: bool = True) -> None:
        """Replaces a file in one step. Unless `durable`, a power cut may leave it damaged."""
        if not self.is_local:
            self.request("write", path, lambda: self.filesystem.pipe_file(path, bytes(content)))
            return
        with self.writing(path) as stream:
            stream.write(content)
            stream.flush()
            if durable:
                os.fsync(stream.fileno())

    @contextlib.contextmanager
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        """Opens a file for writing. It takes the place of any earlier one only once it is whole."""
        if self.is_local:
            partial = Path(path).with_name(f".{uuid.uuid4().hex}.partial")
            try:
                with partial.open("wb") as stream:
                    yield stream
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            return
        # It goes to the disk first, so that its upload can be tried again.
        with tempfile.TemporaryFile() as copy:
            # A writer may close what it is given.
            with open(copy.fileno(), "wb", closefd=False) as stream:
                yield stream

            def upload() -> None:
                copy.seek(0)
                with self.filesystem.open(path, "wb") as remote:
                    shutil.copyfileobj(copy, remote, BLOCK_BYTES)

            self.request("write", path, upload)

    def copy(self, source: str, target: str) -> None:
        filesystem = self.filesystem
        # Arrow copies within the store, which its wrapper does not.
        is_arrow = isinstance(filesystem, ArrowFSWrapper)
        copy = filesystem.fs.copy_file if is_arrow else filesystem.cp_file
        self.request("write", target, lambda: copy(source, target))

    def make_folder(self, path: str) -> None:
        # Object stores need no folders, and making the parents would take wider rights.
        if self.kind not in _OBJECT_STORES:
            self.request("make", path, lambda: self.filesystem.makedirs(path, exist_ok=True))

    def remove(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.request("remove", path, lambda: self.filesystem.rm_file(path))

    def discard_folder(self, folder: str) -> None:
        """Removes a folder that nobody will read, and ignores any failure."""
        with contextlib.suppress(OSError, StorageError):
            self.request("remove", folder, lambda: self.filesystem.rm(folder, recursive=True))


LOCAL = Storage()


def _gcs_entries(filesystem: pyarrow.fs.FileSystem, folder: str) -> list[Info]:
    """Lists at every depth, since Arrow leaves out a subfolder that has no marker object."""
    prefix = folder.rstrip("/") + "/"
    selector = pyarrow.fs.FileSelector(folder, allow_not_found=True, recursive=True)
    entries = {}
    for found in filesystem.get_file_info(selector):
        name, is_deeper, _ = found.path.removeprefix(prefix).partition("/")
        if is_deeper or not found.is_file:
            entries[name] = {"name": prefix + name, "type": "directory", "size": 0}
        else:
            entries[name] = {"name": found.path, "type": "file", "size": found.size}
    return list(entries.values())


class _RemoteFile:
    """Stays open between reads, and is opened anew after a failure."""

    def __init__(self, filesystem: fsspec.AbstractFileSystem, path: str) -> None:
        self._open = functools.partial(filesystem.open, path, "rb")
        self._stream: Any = None

    def read(self, start: int, count: int) -> bytes:
        stream = self._stream or self._open()
        # It is kept only if this read succeeds.
        self._stream = None
        stream.seek(start)
        content = bytes(stream.read(count))
        if len(content) != count:
            raise ConnectionError(f"got {len(content):,} of {count:,} bytes")
        self._stream = stream
        return content

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close()


def locate(path: PathLike, filesystem: Any = None) -> tuple[Storage, str]:
    """The storage that a path or URI is on, and the path there."""
    text = os.fspath(path)
    if addresses.has_lost_secrets(text):
        raise UserError(
            f"{text} lacks its credentials, which are never saved. Give the whole address again: "
            "with --data (data=) for a run's data, or --warm-start (warm_start=) for its start."
        )
    scheme, is_uri, rest = text.partition("://")
    if filesystem is None and is_uri and scheme in ("s3", "gs", "gcs", "hdfs"):
        filesystem, rest = _arrow_filesystem(scheme, rest)
    if isinstance(filesystem, pyarrow.fs.FileSystem):
        return Storage(ArrowFSWrapper(filesystem)), (rest if is_uri else text).rstrip("/")
    if filesystem is not None:
        return Storage(filesystem), filesystem._strip_protocol(text)
    if not is_uri:
        return LOCAL, Path(text).expanduser().absolute().as_posix()
    if scheme in ("http", "https"):
        from offline_rl.data.storage.web import WebFileSystem

        return Storage(WebFileSystem()), text if "?" in text else text.rstrip("/")
    if scheme == "hf":
        import_extra("huggingface_hub", "robots")
    try:
        filesystem, inner = fsspec.core.url_to_fs(text)
    except (ImportError, OSError, ValueError) as error:
        raise UserError(f"Cannot open {text}: {error}") from None
    return Storage(filesystem), inner


def _arrow_filesystem(scheme: str, rest: str) -> tuple[pyarrow.fs.FileSystem, str]:
    address, query = addresses.split_query(f"{scheme}://{rest}")
    options = dict(parse_qsl(query.removeprefix("?")))
    if scheme == "s3" and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):
        # With no endpoint in the address, `from_uri` would ask Amazon for the bucket's region.
        options.setdefault("endpoint_override", endpoint)
    if scheme in ("gs", "gcs"):
        options.setdefault("retry_limit_seconds", str(_GCS_RETRY_SECONDS))
    place = quote(address.partition("://")[2], safe="/%:@=+")

    def opened(user: str = "") -> tuple[pyarrow.fs.FileSystem, str]:
        uri = f"{scheme}://{user}{place}?{urlencode(options)}".removesuffix("?")
        return retried(lambda: pyarrow.fs.FileSystem.from_uri(uri), f"open {address}")

    filesystem, inner = opened()
    names_user = "@" in place.partition("/")[0]
    if scheme in ("gs", "gcs") and not names_user and _lacks_credentials(filesystem, inner):
        # Amazon's client does this by itself, so that a public bucket can be read.
        return opened("anonymous@")
    return filesystem, inner


def _lacks_credentials(gcs: pyarrow.fs.FileSystem, path: str) -> bool:
    try:
        gcs.get_file_info(path)
    except OSError as error:
        # Any other failure comes again with the next request, which is retried.
        return _NO_GCS_CREDENTIALS in str(error)
    return False
