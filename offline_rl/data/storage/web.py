"""Files on a web server. fsspec's own client reports any failure as a missing file."""

import functools
import html
import io
import os
import re
import shutil
import tempfile
import threading
from http import HTTPStatus
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import requests
from fsspec import AbstractFileSystem
from requests.adapters import HTTPAdapter, Retry

_TIMEOUT_SECONDS = 30
_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)["']""", re.IGNORECASE)
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class _Copy(NamedTuple):
    """Where a downloaded file lies within a temporary one."""

    descriptor: int
    start: int
    size: int


# Copies of the files whose servers ignore range requests, by URL and version.
_whole_copies: dict[tuple[str, ...], _Copy] = {}
_copying = threading.Lock()


@functools.cache
def _session(process: int) -> requests.Session:
    """One session for each process id, since a fork must not share connections."""
    session = requests.Session()
    # This only waits as long as a busy server asks. `retried` does the rest.
    retry = Retry(total=1, connect=0, read=False, status_forcelist=_BUSY, raise_on_status=False)
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(pool_maxsize=16, max_retries=retry))
    return session


def get(url: str, byte_range: str | None = None, encoding: str = "identity") -> requests.Response:
    """Starts a GET request. The type of a failure tells `retried` whether to try again."""
    headers = {"Accept-Encoding": encoding}
    if byte_range:
        headers["Range"] = f"bytes={byte_range}"
    session = _session(os.getpid())
    try:
        response = session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
    except requests.RequestException as error:
        kind = ValueError if isinstance(error, ValueError) else ConnectionError
        # Its text may quote the address's signature.
        raise kind(re.sub(r"\?\S*", "", str(error))) from None
    status = response.status_code
    if response.ok or status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
        return response
    response.close()
    problem = f"HTTP {status} {response.reason}"
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        raise FileNotFoundError(problem)
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        raise PermissionError(problem)
    may_pass = status >= 500 or status in (*_BUSY, HTTPStatus.REQUEST_TIMEOUT)
    raise ConnectionError(problem) if may_pass else ValueError(problem)


class WebFileSystem(AbstractFileSystem):
    """Read-only. A folder is an index page, whose address ends with a slash."""

    protocol = ("http", "https")

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return path

    def info(self, path: str, **unused: Any) -> dict[str, Any]:
        # Not HEAD, which a signed URL does not allow.
        with get(path, "0-0") as response:
            headers = response.headers
            is_page = "html" in headers.get("Content-Type", "")
            if is_page and urlsplit(response.url).path.endswith("/"):
                return {"name": path, "type": "directory", "size": 0}
            versions = {name: headers.get(name, "") for name in ("ETag", "Last-Modified")}
            info = {"name": path, "type": "file", **versions}
            total = headers.get("Content-Range", "").rpartition("/")[2]
            if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return info | {"size": 0}
            if total.isdigit():
                return info | {"size": int(total)}
        copy = _whole_copy(path, *versions.values(), headers.get("Content-Length", ""))
        return info | {"size": copy.size, "copy": copy}

    def ls(self, path: str, detail: bool = True, **unused: Any) -> list[dict[str, Any]]:
        path = path.rstrip("/")
        with get(path + "/") as response:
            folder = response.url
            links = [urljoin(folder, html.unescape(link)) for link in _LINK.findall(response.text)]
        entries = {}
        for link in links:
            name = link.removeprefix(folder).rstrip("/")
            if link.startswith(folder) and name and "/" not in name:
                # Formats know a folder's files by their names, so names are unquoted where safe.
                name = name if re.search("[%?#/]", unquote(name)) else unquote(name)
                kind = "directory" if link.endswith("/") else "file"
                entries[name] = {"name": f"{path}/{name}", "type": kind, "size": None}
        return list(entries.values())

    def cat_file(self, path: str, **unused: Any) -> bytes:
        with get(path) as response:
            return response.content

    def open(self, path: str, mode: str = "rb", **unused: Any) -> Any:
        if mode != "rb":
            raise NotImplementedError("a web address can only be read")
        return _Ranges(path, self.info(path).get("copy"))

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        raise NotImplementedError("a web address can only be read")


@functools.cache
def _file_of_copies(process: int) -> IO[bytes]:
    """One file holds them all, since a process may have only about a thousand open."""
    return tempfile.TemporaryFile()


def _whole_copy(url: str, *version: str) -> _Copy:
    with _copying:
        if (url, *version) not in _whole_copies:
            file = _file_of_copies(os.getpid())
            start = file.tell()
            with get(url) as response:
                shutil.copyfileobj(response.raw, file)
            file.flush()
            _whole_copies[url, *version] = _Copy(file.fileno(), start, file.tell() - start)
        return _whole_copies[url, *version]


class _Ranges(io.RawIOBase):
    """Each read is one request, unless there is a local copy."""

    def __init__(self, url: str, copy: _Copy | None) -> None:
        self._url = url
        self._copy = copy
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        if self._copy:
            size = max(0, min(size, self._copy.size - self._position))
            return os.pread(self._copy.descriptor, size, self._copy.start + self._position)
        with get(self._url, f"{self._position}-{self._position + size - 1}") as response:
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                raise ConnectionError("the server did not give the part that was asked for")
            return response.raw.read()
