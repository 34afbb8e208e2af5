"""Parquet files, cut into pieces at row groups."""

import functools
from collections.abc import Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from offline_rl.core import column_names, limits
from offline_rl.core.errors import DataError
from offline_rl.data.blocks import Block, FileSlice, ReadOptions, reading
from offline_rl.data.layouts import arrow_tables, native
from offline_rl.data.storage.files import File
from offline_rl.data.tables import roles

PIECE_BYTES = 128 * 2**20
_PROBED_ROWS = 32
_FORMATS = {
    "native": "offline-rl-parquet",
    "rllib-episodes": "rllib-episodes",
    "rllib-batches": "rllib-parquet",
    "transitions": "rlu-atari-transitions",
    "steps": "parquet",
}


def pieces(file: File, options: ReadOptions) -> list[FileSlice]:
    with reading(file.name, "a whole Parquet file"), file.open() as stream:
        parquet = _open(stream)
        schema, metadata = parquet.schema_arrow, parquet.metadata
        if not metadata.num_rows:
            return []
        layout = arrow_tables.layout(schema, file.name, options)
        spaces = native.spaces_of(schema, file.name) if layout == "native" else {}
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    total = sum(group.total_byte_size for group in groups)
    found, first, first_row, rows, size = [], 0, 1, 0, 0
    for index, group in enumerate(groups):
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if group.total_byte_size > limits.DECOMPRESSED_BYTES * max(1, group.num_rows):
            raise DataError(
                f"{file.name}: rows expand past the limit of {limits.DECOMPRESSED_BYTES:,} bytes. "
                "Write the data in smaller rows."
            )
        if size >= PIECE_BYTES or index + 1 == len(groups):
            read = functools.partial(_read, file, range(first, index + 1), first_row, layout)
            whole = layout in ("native", "transitions")
            share = file.size * size // max(1, total)
            found.append(FileSlice(file.name, _FORMATS[layout], share, read, whole, spaces))
            first, first_row, rows, size = index + 1, first_row + rows, 0, 0
    return found


def _open(stream: IO[bytes]) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream, buffer_size=2**18, pre_buffer=False, page_checksum_verification=True
    )


def _read(
    file: File, groups: range, row: int, layout: str, options: ReadOptions
) -> Iterator[Block]:
    with reading(file.name, "a whole Parquet file"), file.open() as stream:
        parquet = _open(stream)
        columns = _needed(parquet.schema_arrow.names, layout, file, options)
        sizes = [parquet.metadata.row_group(index) for index in groups]
        row_bytes = max(size.total_byte_size // max(1, size.num_rows) for size in sizes)
        if sum(size.num_rows for size in sizes) > _PROBED_ROWS:
            # Dictionary encoding can hide most of a row's size, so a few rows are measured.
            probe = next(parquet.iter_batches(_PROBED_ROWS, list(groups), columns))
            row_bytes = max(row_bytes, probe.nbytes // probe.num_rows)
        rows = max(1, options.block_bytes // max(1, row_bytes))
        for batch in parquet.iter_batches(rows, list(groups), columns):
            batch.validate(full=True)
            table = pa.Table.from_batches([batch])
            yield from arrow_tables.read_table(table, f"{file.name}, row", row, options)
            row += batch.num_rows


def _needed(found: list[str], layout: str, file: File, options: ReadOptions) -> list[str] | None:
    if options.wanted is None or options.to_steps or layout.startswith("rllib"):
        return None
    if layout == "native":
        return [name for name in found if name.startswith("@") or options.wants(name)]
    sources = roles.resolve(found, options.columns, file.name)
    # Besides what the job wants, these decide where episodes end and what a row is.
    structural = {*roles.USUAL_NAMES, "type", "info", "infos"}
    if layout == "transitions":
        structural.remove("next_obs")
    ours = [
        name for name in sources if column_names.root(name) in structural or options.wants(name)
    ]
    return list(dict.fromkeys(roles.used(sources, ours)))
