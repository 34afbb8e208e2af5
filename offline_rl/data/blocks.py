"""What formats hand on: slices of files, which are read as blocks of steps or of episodes."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column, Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.packed_rows import PackedRows
from offline_rl.core.specs import Array, Spaces
from offline_rl.core.video_frames import VideoFrames
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import File


@dataclasses.dataclass(frozen=True)
class ReadWarning:
    """A message for the user. `skipped` is the number of records that were left out for it."""

    message: str
    skipped: int = 0


# A block of steps is a dict of columns with one row a step, under our own names.
Block = Columns | Episodes | ReadWarning | Reading
BlockReader = Callable[[ReadOptions], Iterator[Block]]

# Columns that only blocks of steps have.
# Whether a row's `next_obs` is known. If not, the row repeats its `obs`.
HAS_NEXT = "@has_next"
# A row with no action, which can only be an episode's final observation.
IS_FINAL = "@is_final"

# The options of `read` that only some formats take. Giving one to another format is refused.
EPISODE_OPTIONS = frozenset({"shift"})
TABLE_OPTIONS = EPISODE_OPTIONS | {
    "columns", "kinds", "newest_first", "pictures", "policy", "to_steps"
}  # fmt: skip
FORMAT_OPTIONS = TABLE_OPTIONS | {"decimal", "split", "time_axis"}


@dataclasses.dataclass(frozen=True)
class FileSlice:
    """A file, or as much of one as can be read on its own."""

    name: str
    format: str
    size: int
    read: BlockReader
    # Whether it yields `Episodes`. If not, it yields steps, which have to be stitched into
    # episodes.
    whole_episodes: bool = False
    spaces: Spaces = dataclasses.field(default_factory=dict)
    # Whether every episode in it is known to end within its file.
    self_contained: bool = False
    # Only for whole episodes. Each block of steps comes with a `Reading` of its own.
    reading: Reading = dataclasses.field(default_factory=Reading)
    # The options of `read` that it takes, if they are not the usual ones for steps or episodes.
    options: Collection[str] | None = None
    # How many episodes it gives, if its metadata says.
    episodes: int | None = None
    # The standalone files that it reads, by name: one, or a bundle of many small ones.
    files: Mapping[str, File] = dataclasses.field(default_factory=dict)

    def file_of(self, label: str) -> File | None:
        """The file that a row label such as `a.json, line` names, or None if it is not here."""
        while label and label not in self.files:
            label = label.rpartition(", ")[0]
        return self.files.get(label)

    def takes(self, option: str) -> bool:
        usual = EPISODE_OPTIONS if self.whole_episodes else TABLE_OPTIONS
        return option in (usual if self.options is None else self.options)


def origin(label: str, rows: Array) -> Columns:
    """The columns that record each step's file and row number. `label` is like `a.json, line`."""
    files = pa.DictionaryArray.from_arrays(np.zeros(len(rows), np.int32), [label], safe=False)
    return {column_names.FILE: files, column_names.ROW: rows.astype(np.int64, copy=False)}


def with_origin(episodes: Episodes, label: str, record: int) -> Episodes:
    columns = episodes.columns | origin(label, np.full(episodes.steps, record))
    return episodes.replace(columns=columns)


def row_type(column: Column) -> str:
    """The shape or type of a column's rows, as text. Only columns of one type can be joined."""
    if isinstance(column, PackedRows | VideoFrames):
        return f"{type(column).__name__} {column.spec}"
    if isinstance(column, np.ndarray):
        return f"shape {list(column.shape[1:])}"
    return str(column.type).replace("large_", "")


def merge_small(blocks: Iterable[Block], block_bytes: int) -> Iterator[Block]:
    """Joins small neighbouring blocks that have the same columns, so that later work is batched."""
    pending: list[Any] = []
    pending_bytes = 0
    pending_types = None

    def flush() -> Iterator[Block]:
        nonlocal pending_bytes
        if pending:
            is_episodes = isinstance(pending[0], Episodes)
            joined = Episodes.concat(pending) if is_episodes else cols.concat_all(pending)
            pending.clear()
            pending_bytes = 0
            yield joined

    for block in blocks:
        if isinstance(block, Episodes):
            columns = block.columns
        elif isinstance(block, dict):
            columns = block
        else:
            # Stitching has to know between which rows a record was skipped.
            if isinstance(block, ReadWarning) and block.skipped:
                yield from flush()
            yield block
            continue
        types = {name: row_type(column) for name, column in columns.items()}
        if types != pending_types:
            yield from flush()
        pending.append(block)
        pending_types = types
        pending_bytes += cols.nbytes(columns)
        if 2 * pending_bytes >= block_bytes:
            yield from flush()
    yield from flush()
