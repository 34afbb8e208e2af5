"""Stamps: what shows, without reading a file, that it has changed."""

import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fsspec.implementations.arrow import ArrowFSWrapper

from offline_rl.data.storage.store import Storage

# What the file systems of fsspec call a version, or a time of writing.
_VERSION_FIELDS = (
    "ETag", "etag", "generation", "Content-MD5", "Digest", "mtime", "LastModified",
    "last_modified", "Last-Modified", "updated", "created", "blob_id",
)  # fmt: skip
REQUESTS_AT_ONCE = 16


class Stamp(NamedTuple):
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
