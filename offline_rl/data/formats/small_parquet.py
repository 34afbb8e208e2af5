"""Many small Parquet files of steps, read as one table. Alone, each would cost milliseconds."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from offline_rl.core import columns as cols
from offline_rl.core.column_names import FILE, ROW
from offline_rl.core.errors import DataError
from offline_rl.data.bad_records import skipping
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats.arrow import arrow_tables
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File

# By a file's path: its `key=value` folders.
Keys = Mapping[str, Mapping[str, Any]]
# Detects one file, and gives its slices.
OwnSlices = Callable[[File], list[FileSlice]]
# A longer file may expand a lot, and is read in blocks.
_MOST_ROWS = 2**13


def read(
    files: Sequence[File], keys: Keys, own_slices: OwnSlices, options: ReadOptions
) -> Iterator[Block]:
    """Reads neighbours with the same schema as one table, and odd or faulty files one by one."""
    loaded = ((file, _table(file, options)) for file in files)
    nbytes = 0

    def kind(pair: tuple[File, pa.Table | None]) -> tuple[Any, ...]:
        """A key for `groupby`: equal for neighbours that can be joined, until they fill a block."""
        nonlocal nbytes
        file, table = pair
        if table is None:
            return (file,)
        nbytes += table.get_total_buffer_size()
        return table.schema, list(keys[file.path]), nbytes // options.block_bytes

    for _, group in itertools.groupby(loaded, kind):
        alike, tables = zip(*group, strict=True)
        blocks = None
        if tables[0] is not None:
            with contextlib.suppress(DataError, pa.ArrowException):
                blocks = list(_as_one(alike, tables, keys, options))
        yield from _one_by_one(alike, own_slices, options) if blocks is None else blocks


def _table(file: File, options: ReadOptions) -> pa.Table | None:
    content = pa.BufferReader(file.read_as_stored())
    with contextlib.suppress(pa.ArrowException, OSError):
        opened = pq.ParquetFile(content, page_checksum_verification=True)
        metadata = opened.metadata
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        nbytes = sum(group.total_byte_size for group in groups)
        if 0 < metadata.num_rows <= _MOST_ROWS and nbytes <= options.block_bytes:
            return opened.reader.read_all(use_threads=False)
    return None


def _as_one(
    files: Sequence[File], tables: Sequence[pa.Table], keys: Keys, options: ReadOptions
) -> Iterator[Block]:
    lengths = np.array([table.num_rows for table in tables])
    file_of_row = np.repeat(np.arange(len(files), dtype=np.int32), lengths)
    row_in_file = cols.ranges(np.ones_like(lengths), lengths)
    labels = pa.array([f"{file.name}, row" for file in files])
    folder_keys = {
        key: pa.array([keys[file.path][key] for file in files]).take(file_of_row)
        for key in keys[files[0].path]
    }
    options = options.replace(skip_bad=False, folder_keys=folder_keys)
    table = pa.concat_tables(tables).combine_chunks()
    table.validate(full=True)
    layout = arrow_tables.layout_of(table.schema, "", options)
    if layout is not arrow_tables.Layout.STEPS:
        raise DataError("these files do not hold steps")
    for block in arrow_tables.read_table(table, "the files, row", 0, options):
        if isinstance(block, dict):
            rows = block[ROW]
            block[FILE] = pa.DictionaryArray.from_arrays(file_of_row[rows], labels)
            block[ROW] = row_in_file[rows]
        yield block


def _one_by_one(
    files: Sequence[File], own_slices: OwnSlices, options: ReadOptions
) -> Iterator[Block]:
    for each in itertools.chain.from_iterable(map(own_slices, files)):
        if each.format and each.whole_episodes:
            raise DataError(
                f"{each.name} holds whole episodes, among many small files of steps. Read the two "
                "kinds apart, and join them with +."
            )
        yield from skipping(each.read(options), options)
