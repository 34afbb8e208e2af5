"""One learner on each node makes a value, and all of them map its arrays from one file."""

import contextlib
import mmap
import pickle
import tempfile
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from offline_rl.core.errors import TrainingError, UserError
from offline_rl.data.prepared import cache
from offline_rl.distributed.group import LearnerGroup
from offline_rl.loader.prefetch import in_background

T = TypeVar("T")
_ALIGNMENT = 64


class _Dump(NamedTuple):
    """A pickle, and the file that holds its arrays one after another."""

    pickled: bytes
    file: Path
    buffer_sizes: list[int]


def once_per_node(make: Callable[[], T], group: LearnerGroup) -> T:
    """Only the node's first learner calls `make`. All get its result, or its error."""

    def made() -> Generator[T, None, None]:
        yield make()

    with contextlib.closing(_shared(made(), group, lambda dumps: dumps)) as values:
        return next(values)


def each_once_per_node(
    group: LearnerGroup, values: Generator[T, None, None]
) -> Generator[T, None, None]:
    """Yields `values` on every learner, though only each node's first learner computes them.

    It computes one ahead, in the background. Every learner must take every value.
    """
    return _shared(values, group, in_background)


def _shared(
    values: Generator[T, None, None], group: LearnerGroup, feed: Callable[[Any], Any]
) -> Generator[T, None, None]:
    leader = group.rank - group.local_rank
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        dumps = feed(_dumps(values, Path(folder)))
        while True:
            own = None
            if group.rank == leader:
                try:
                    own = next(dumps, None)
                except (UserError, TrainingError) as error:
                    # So every learner ends with this message, and not with a broken connection.
                    own = error
            gathered = group.gather(own)
            for each in gathered:
                if isinstance(each, Exception):
                    raise each
            if gathered[leader] is None:
                return
            value: T = _load(gathered[leader])
            # The file must last until every learner has mapped it.
            group.gather(None)
            if group.rank == leader:
                gathered[leader].file.unlink()
            yield value


def _dumps(values: Generator[Any, None, None], folder: Path) -> Generator[_Dump, None, None]:
    with contextlib.closing(values):
        for number, value in enumerate(values):
            dump = _dump(value, folder / str(number))
            # The file has it now.
            del value
            yield dump


def _dump(value: object, file: Path) -> _Dump:
    buffers: list[pickle.PickleBuffer] = []
    pickled = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    sizes = []
    with cache.writing(file.parent), file.open("wb") as stream:
        for buffer in buffers:
            size = stream.write(buffer.raw())
            stream.write(bytes(_padding(size)))
            sizes.append(size)
        # An empty file cannot be mapped.
        stream.write(b"\0")
    return _Dump(pickled, file, sizes)


def _load(dump: _Dump) -> Any:
    with dump.file.open("rb") as stream:
        mapped = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    buffers = []
    start = 0
    for size in dump.buffer_sizes:
        buffers.append(mapped[start : start + size])
        start += size + _padding(size)
    return pickle.loads(dump.pickled, buffers=buffers)


def _padding(size: int) -> int:
    """The bytes to add after `size` bytes, so that what follows is aligned."""
    return -size % _ALIGNMENT
