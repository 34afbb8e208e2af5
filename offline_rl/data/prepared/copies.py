"""This node's copy of a remote file that is read many times over, as a video is."""

import contextlib
import shutil
from collections.abc import Iterator
from typing import IO

from offline_rl.data.prepared import cache
from offline_rl.data.prepared.manifest import key_of
from offline_rl.data.storage.files import File
from offline_rl.data.storage.store import LOCAL


@contextlib.contextmanager
def opened(file: File) -> Iterator[IO[bytes]]:
    """The file's content. A remote one is downloaded once, if the cache has room for it."""
    entry = None
    # With no version, a later file of the same size could not be told from the copy.
    if not file.storage.is_local and file.stamp.version:
        with contextlib.suppress(cache.NoRoomError):
            entry = _entry_with_copy(file)
    with file.open() if entry is None else (entry.path / "content").open("rb") as stream:
        yield stream


def _entry_with_copy(file: File) -> cache.Entry:
    entry = cache.entry(f"copy-{key_of(file.name, file.stamp)}", f"a copy of {file.name}")
    copy = entry.path / "content"
    # One thread or worker downloads it while the others wait.
    with cache.exclusively(entry.path / ".copying"):
        if not copy.exists():
            cache.make_room(file.size, entry)
            with file.open() as stream, LOCAL.writing(str(copy)) as target:
                shutil.copyfileobj(stream, target)
    return entry
