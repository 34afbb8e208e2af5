"""The rows of a CSV file. Arrow parses the regular chunks, and Python the rest."""

import dataclasses
import functools
import io
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offline_rl.core.specs import Array
from offline_rl.data.bad_records import BadRecordError
from offline_rl.data.formats import lines
from offline_rl.data.formats.csv import csv_header
from offline_rl.data.formats.csv.csv_header import Header
from offline_rl.data.storage.files import File
from offline_rl.data.tables import roles

_ARROW_THREAD_BYTES = 2**19
# A float holds whole numbers exactly up to here.
_EXACT_FLOATS = 2**53


class Rows(NamedTuple):
    """Consecutive rows, by column, and the number of each one's line."""

    columns: dict[str, Any]
    line_numbers: Array


@dataclasses.dataclass
class RowParser:
    """Parses the rows below the header into columns of numbers, booleans or text."""

    file: File
    header: Header
    # The columns to leave as text. Any that Arrow gives a lossy type are added while parsing.
    as_text: set[str]
    # The id columns, which must not become floats or lose leading zeros.
    ids: set[str] = dataclasses.field(default_factory=set)
    # The action columns, which must not lose leading zeros.
    actions: set[str] = dataclasses.field(default_factory=set)

    def rows(self, chunk_bytes: int, check: lines.LengthCheck) -> Iterator[Rows | BadRecordError]:
        with self.file.open() as stream:
            stream.seek(self.header.bytes_taken)
            for chunk in lines.chunks(stream, chunk_bytes, chunk_bytes, check, quote=b'"'):
                first_line = chunk.first_line + self.header.lines_taken
                table = self._parse_with_arrow(chunk)
                if table is None:
                    yield from self._parse_with_python(chunk.text, first_line)
                else:
                    yield from _filled_rows(table, first_line)

    def _parse_with_arrow(self, chunk: lines.Chunk) -> pa.Table | None:
        """The chunk as a table, or None if it is irregular."""
        header = self.header
        if b'"' in chunk.text:
            is_unclosed = chunk.text.count(b'"') % 2
            if is_unclosed or f'{header.delimiter} "'.encode() in chunk.text:
                return None
        names = [name or f" {index}" for index, name in enumerate(header.names)]
        read = pyarrow.csv.ReadOptions(column_names=names, block_size=_ARROW_THREAD_BYTES)
        parse = pyarrow.csv.ParseOptions(delimiter=header.delimiter)
        convert = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(self.as_text, pa.string()),
            include_columns=header.named,
            null_values=[""],
            strings_can_be_null=True,
        )
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(chunk.text), read, parse, convert)
        except pa.ArrowInvalid:
            return None
        # With a blank line, or a value that spans lines, rows would get wrong line numbers.
        if table.num_rows != chunk.lines or _may_repeat_header(table):
            return None
        mistyped = [name for name in header.named if self._is_mistyped(name, table[name])]
        if mistyped:
            self.as_text.update(mistyped)
            return self._parse_with_arrow(chunk)
        return table

    def _is_mistyped(self, name: str, column: pa.ChunkedArray) -> bool:
        if pa.types.is_floating(column.type):
            first = next((value.as_py() for value in column[:8] if value.is_valid), 0)
            return name in self.ids or _EXACT_FLOATS <= abs(first) < math.inf
        if pa.types.is_integer(column.type):
            return name in self.ids or name in self.actions
        return pa.types.is_temporal(column.type) or pa.types.is_binary(column.type)

    def _parse_with_python(self, text: bytes, first_line: int) -> Iterator[Rows | BadRecordError]:
        width = len(self.header.names)
        reader = csv_header.reader(io.StringIO(text.decode(), newline=""), self.header.delimiter)
        pending: dict[int, list[str]] = {}
        for row in reader:
            number = first_line + reader.line_num - 1
            # Files that were joined with `cat` repeat their header.
            if not any(cell.strip() for cell in row) or self._is_header(row):
                continue
            if len(row) >= width and not any(row[width:]):
                pending[number] = row
            elif not row[0].startswith("# "):
                yield from self._by_column(pending)
                pending = {}
                yield self._wrong_width(row, number)
        yield from self._by_column(pending)

    def _is_header(self, row: list[str]) -> bool:
        return [row[0] or roles.INDEX, *row[1:]] == self.header.names or row == self.header.names

    def _wrong_width(self, row: list[str], number: int) -> BadRecordError:
        width = len(self.header.names)
        problem = f"expected {width} values, as in the header, but found {len(row)}"
        has_no_point = not any("." in cell for cell in row)
        if self.header.delimiter == "," and has_no_point and len(row) > width:
            problem += " (a decimal comma needs quotes, or ; between the values)"
        return BadRecordError(f"{self.file.name}, line {number}: {problem}")

    def _by_column(self, rows: dict[int, list[str]]) -> Iterator[Rows]:
        if rows:
            # A row may have empty cells beyond the header's.
            by_name = zip(self.header.names, zip(*rows.values(), strict=False), strict=False)
            columns = {name: pa.array(texts, pa.large_string()) for name, texts in by_name if name}
            yield Rows(columns, np.array(list(rows)))


def _may_repeat_header(table: pa.Table) -> bool:
    position = int(table.column_names[0] == roles.INDEX)
    first = table.column(position)
    is_text = pa.types.is_string(first.type)
    return bool(is_text and pc.index(first, table.column_names[position]).as_py() >= 0)


def _filled_rows(table: pa.Table, first_line: int) -> Iterator[Rows]:
    """The rows that have a value. A spreadsheet writes an empty row as its delimiters."""
    line_numbers = first_line + np.arange(table.num_rows)
    if all(column.null_count for column in table.columns):
        is_filled = functools.reduce(pc.or_, map(pc.is_valid, table.columns))
        table = table.filter(is_filled)
        line_numbers = line_numbers[np.asarray(is_filled)]
    if table.num_rows:
        yield Rows(dict(zip(table.column_names, table.columns, strict=True)), line_numbers)
