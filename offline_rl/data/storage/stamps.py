"""Stamps: what shows, without reading a file, that it has changed."""

import os
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

# What the file systems of fsspec call a version, or a time of writing.
_VERSION_FIELDS = (
    "ETag", "etag", "generation", "Content-MD5", "Digest", "mtime", "LastModified",
    "last_modified", "Last-Modified", "updated", "created",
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


def stamp_of(filesystem: fsspec.AbstractFileSystem, path: str) -> Stamp:
    if isinstance(filesystem, LocalFileSystem):
        status = os.stat(path)
        version = f"{status.st_mtime_ns} {status.st_ino}"
        return Stamp(status.st_size, version, socket.gethostname(), status.st_ctime_ns)
    filesystem.invalidate_cache(path)
    info = filesystem.info(path)
    versions = [info[field] for field in _VERSION_FIELDS if info.get(field)]
    if isinstance(filesystem, ArrowFSWrapper) and filesystem.fs.type_name == "s3":
        # S3 gives times in whole seconds, and Arrow gives the ETag only for an open file.
        with filesystem.fs.open_input_file(path) as opened:
            versions.append(opened.metadata().get("ETag"))
    return Stamp(info["size"] or 0, " ".join(map(str, versions)))


def stamps_of(filesystem: fsspec.AbstractFileSystem, paths: Sequence[str]) -> dict[str, Stamp]:
    if isinstance(filesystem, LocalFileSystem):
        return {path: stamp_of(filesystem, path) for path in paths}
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        stamps = pool.map(lambda path: stamp_of(filesystem, path), paths)
        return dict(zip(paths, stamps, strict=True))
