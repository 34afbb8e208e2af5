"""What every format provides: pieces of files that read as blocks."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, MalformedError, UserError
from offline_rl.core.specs import Array, Spaces


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The user's options, as `read` documents them, and what the job at hand needs."""

    columns: Mapping[str, str | Sequence[str]] = dataclasses.field(default_factory=dict)
    episode_ids: str = "auto"
    time_limit: int | None = None
    policy: str | None = None
    split: str | None = None
    shift_rewards: bool = False
    skip_bad: bool = False
    to_steps: Callable[[pa.Table], Any] | None = None
    # The top-level columns that will be used, `next_obs` among them. None is all.
    wanted: frozenset[str] | None = None
    block_bytes: int = 8 * 2**20

    def wants(self, name: str) -> bool:
        return self.wanted is None or column_names.root(name) in self.wanted


@dataclasses.dataclass(frozen=True)
class ReadWarning:
    """A finding to pass on to the user. `skipped` counts the records that it cost."""

    message: str
    skipped: int = 0


# A block of steps is a dict of columns with one row a step, under our own names.
Block = Columns | Episodes | ReadWarning
# In such a block, whether a row's `next_obs` is known. Where it is not, the row repeats its `obs`.
HAS_NEXT = "@has_next"


@dataclasses.dataclass(frozen=True)
class FileSlice:
    """A file, or as much of one as can be read on its own."""

    name: str
    format: str
    size: int
    read: Callable[[ReadOptions], Iterator[Block]]
    # Otherwise it gives steps, which have to be joined into episodes.
    whole_episodes: bool = False
    spaces: Spaces = dataclasses.field(default_factory=dict)
    # No episode goes on into another file.
    self_contained: bool = False


class BadRecordError(DataError):
    """Damage at a known place, which `skip_bad` may leave out."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}. Repair or replace the file, "
            "or leave bad records out with --skip-bad (skip_bad=True)."
        )


@contextlib.contextmanager
def reading(place: str, expected: str) -> Iterator[None]:
    """Gives a place to whatever goes wrong. Parsers raise every kind of error on damaged input."""
    try:
        yield
    except MalformedError as error:
        raise BadRecordError(f"{place}: {error}") from error
    except UserError:
        raise
    except Exception as error:
        cause = f"no {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
        cause = " ".join(cause.split())[:300].rstrip(".")
        raise BadRecordError(f"{place}: expected {expected} ({cause})") from error


def skipping(blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
    """The blocks up to a bad record. Under `skip_bad` that gives a note instead of an error."""
    try:
        yield from blocks
    except BadRecordError as error:
        yield skip_or_raise(error, options)


def skip_or_raise(error: BadRecordError, options: ReadOptions) -> ReadWarning:
    if not options.skip_bad:
        raise error
    return ReadWarning(error.args[0], skipped=1)


def origin(label: str, rows: Array) -> Columns:
    """The columns that say where steps were read. `label` is like `a.json, line`."""
    files = pa.DictionaryArray.from_arrays(np.zeros(len(rows), np.int32), [label], safe=False)
    return {column_names.FILE: files, column_names.ROW: rows.astype(np.int64, copy=False)}


def with_origin(episodes: Episodes, label: str, record: int) -> Episodes:
    columns = episodes.columns | origin(label, np.full(episodes.steps, record))
    return episodes.replace(columns=columns)
