"""Temporary copies of a file as UTF-8 text, which is all that the CSV reader takes."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

from offline_rl.data.storage.files import File


@dataclasses.dataclass(frozen=True)
class _Copy(File):
    """A temporary file that keeps the original's name, for messages."""

    copy_path: str = ""

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with open(self.copy_path, "rb") as stream:
            yield stream


@contextlib.contextmanager
def with_text(file: File, text: Iterable[str]) -> Iterator[File]:
    """A file that stands for `file`, and holds this text."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as copy:
        copy.writelines(text)
        copy.flush()
        yield _Copy(**vars(file), copy_path=copy.name)
