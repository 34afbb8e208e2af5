"""Parquet: any table, sliced at its row groups. It is written in our own layout."""

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import IO, NamedTuple

import pyarrow.parquet as pq

from offline_rl.core import limits, memory
from offline_rl.core.errors import DataError
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats.arrow import arrow_tables, native
from offline_rl.data.formats.arrow.arrow_tables import Layout
from offline_rl.data.formats.base import Format, Shard
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import File

_SLICE_BYTES = 128 * 2**20
_PROBED_ROWS = 32
# What one row of long texts may take, with the copies that reading makes.
_LONG_TEXT_BYTES = 2**19
_FORMAT_NAMES = {
    Layout.NATIVE: "offline-rl-parquet",
    Layout.RLLIB_EPISODES: "rllib-episodes",
    Layout.RLLIB_BATCHES: "rllib-parquet",
    Layout.TRANSITIONS: "rlu-atari-transitions",
    Layout.NESTED: "parquet",
    Layout.STEPS: "parquet",
}


class _RowGroups(NamedTuple):
    """Consecutive row groups, the number of their first row, their rows and uncompressed size."""

    numbers: list[int]
    first_row: int
    rows: int
    nbytes: int


class Parquet(Format):
    """The schema tells the layout, and only the columns that a pass needs are read."""

    name = "parquet"

    def detect(self, file: File, head: bytes) -> bool:
        return head.startswith(b"PAR1")

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        with parsing(file.name, "a whole Parquet file"), file.open() as stream:
            parquet = open_parquet(stream)
            if not parquet.metadata.num_rows:
                return []
            layout = arrow_tables.layout_of(parquet.schema_arrow, file.name, options)
            header = native.Header({}, Reading())
            if layout is Layout.NATIVE:
                header = native.header_of(parquet.schema_arrow, file.name)
            groups = list(_group_rows(file, parquet.metadata))
        total_bytes = max(1, sum(group.nbytes for group in groups))
        return [
            FileSlice(
                file.name,
                _FORMAT_NAMES[layout],
                file.size * group.nbytes // total_bytes,
                functools.partial(_read_groups, file, group, layout),
                layout.has_whole_episodes,
                header.spaces,
                reading=header.reading,
                episodes=group.rows if layout is Layout.NATIVE else None,
            )
            for group in groups
        ]

    def write(self, stream: IO[bytes], episodes: Shard) -> None:
        header = native.Header(episodes.spaces, episodes.reading)
        tables = (native.to_table(block.episodes, header) for block in episodes.blocks)
        first = next(tables)
        with pq.ParquetWriter(
            stream, first.schema, compression="zstd", write_page_checksum=True
        ) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)


def open_parquet(stream: IO[bytes]) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream, buffer_size=2**18, pre_buffer=False, page_checksum_verification=True
    )


def _group_rows(file: File, metadata: pq.FileMetaData) -> Iterator[_RowGroups]:
    numbers = []
    first_row = 1
    rows = 0
    nbytes = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        if group.total_byte_size > limits.DECOMPRESSED_BYTES * max(1, group.num_rows):
            raise DataError(
                f"{file.name}: rows expand past the limit of {limits.DECOMPRESSED_BYTES:,} bytes. "
                "Write the data in smaller rows."
            )
        numbers.append(number)
        rows += group.num_rows
        nbytes += group.total_byte_size
        if nbytes >= _SLICE_BYTES or number + 1 == metadata.num_row_groups:
            yield _RowGroups(numbers, first_row, rows, nbytes)
            first_row += rows
            numbers, rows, nbytes = [], 0, 0


def _read_groups(
    file: File, groups: _RowGroups, layout: Layout, options: ReadOptions
) -> Iterator[Block]:
    with parsing(file.name, "a whole Parquet file"), file.open() as stream:
        parquet = open_parquet(stream)
        schema = parquet.schema_arrow
        unread = arrow_tables.unread_columns(schema, layout, file.name, options)
        columns = [name for name in schema.names if name not in unread] if unread else None
        if options.is_indexing:
            yield Reading(extras=tuple(unread), unread=frozenset(unread.values()))
        row_bytes = _row_bytes(parquet, groups.numbers, columns, options.block_bytes)
        options.require_room(row_bytes, file.name)
        block_rows = max(1, options.block_bytes // row_bytes)
        row = groups.first_row
        rows_at_once = min(block_rows, _safe_rows(parquet, options.budget))
        batches = parquet.iter_batches(rows_at_once, groups.numbers, columns)
        for table in arrow_tables.joined(batches, block_rows, options.block_bytes):
            yield from arrow_tables.read_table(table, f"{file.name}, row", row, options)
            row += table.num_rows


def _safe_rows(parquet: pq.ParquetFile, budget: int | None) -> int:
    """How many rows to decode at once. The footer understates the size of repeated long texts."""
    has_text = any(column.physical_type == "BYTE_ARRAY" for column in parquet.schema)
    if budget and has_text:
        return memory.workspace(budget) // _LONG_TEXT_BYTES
    return sys.maxsize


def _row_bytes(
    parquet: pq.ParquetFile, numbers: list[int], columns: list[str] | None, block_bytes: int
) -> int:
    groups = [parquet.metadata.row_group(number) for number in numbers]
    row_bytes = max(group.total_byte_size // max(1, group.num_rows) for group in groups)
    has_many_rows = sum(group.num_rows for group in groups) > _PROBED_ROWS
    if has_many_rows and _PROBED_ROWS * row_bytes < block_bytes:
        # Dictionary encoding can hide most of a row's size, so a few rows are measured.
        probe = next(parquet.iter_batches(_PROBED_ROWS, numbers, columns))
        row_bytes = max(row_bytes, probe.nbytes // probe.num_rows)
    return max(1, int(row_bytes))
