"""CSV with one row a step."""

import collections
import functools
import io
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offline_rl.core import limits
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import BadRecordError, parsing, skip_or_raise
from offline_rl.data.blocks import Block
from offline_rl.data.containers import csv_header, lines
from offline_rl.data.containers.csv_header import Header
from offline_rl.data.formats.base import Format
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import CATEGORY, Reading
from offline_rl.data.storage.files import ZIP, File
from offline_rl.data.tables import cells, records, roles, steps

# The header is looked for in this much, and the decimal mark in this much at a time.
_FIRST_BYTES = 2**18
_ARROW_THREAD_BYTES = 2**19
# A float holds whole numbers exactly up to here.
_EXACT_FLOATS = 2**53


class CSV(Format):
    """Any text that is not JSON."""

    name = "csv"
    yields_steps = True

    def detect(self, file: File, head: bytes) -> bool:
        return b"\0" not in head and not head.startswith((b"\x80", ZIP))

    def read(self, file: File, options: ReadOptions) -> Iterator[Block]:
        with parsing(file.name, "CSV in UTF-8"):
            header = _header_of(file, options)
            if header is not None:
                yield from _Reader(file, header, options).blocks()


def _header_of(file: File, options: ReadOptions) -> Header | None:
    with file.open() as stream:
        text = stream.read(_FIRST_BYTES) + stream.readline(limits.RECORD_BYTES)
    header = csv_header.find_header(text, functools.partial(roles.holds_steps, options=options))
    if header is None or options.to_steps is not None:
        return header
    if header.is_data and not roles.holds_steps(header.names, options):
        raise roles.MissingColumnError(
            f"{file.name} has no header: line {header.line} holds numbers. Add a first line that "
            "names the columns, such as obs_0,obs_1,action,reward,done."
        )
    return header


class _Rows(NamedTuple):
    """Consecutive rows, by column, and the number of each one's line."""

    columns: dict[str, Any]
    line_numbers: Array


class _Reader:
    """Arrow parses the chunks that are regular. Python parses the rest, and finds their faults."""

    def __init__(self, file: File, header: Header, options: ReadOptions) -> None:
        self._file = file
        self._header = header
        self._options = options
        self._names = [name for name in header.names if name]
        for name, count in collections.Counter(self._names).items():
            if count > 1:
                raise DataError(f"{file.name}: two columns are named '{name}'. Rename one.")
        # Columns that must not be taken for numbers, and those that Arrow must not give a type.
        self._ids: set[str] = set()
        self._labels: set[str] = set()
        if options.to_steps is None:
            self._learn_roles()
        self._as_text = set(self._labels)

    def _learn_roles(self) -> None:
        place = f"{self._file.name}, line {self._header.line}, which has to be the header"
        sources = roles.resolve(self._names, self._options, place)
        self._ids = set(roles.used(sources, sources.keys() & roles.IDS))
        kinds = {roles.plain(name): kind for name, kind in self._options.kinds.items()}
        for ours in sources:
            for name in roles.names_of(sources[ours]):
                kind = kinds.get(
                    roles.plain(name), kinds.get(roles.plain(ours.removeprefix("next_")))
                )
                if kind == CATEGORY or "%" in (kind or ""):
                    self._labels.add(name)

    def blocks(self) -> Iterator[Block]:
        if self._header.line > 1:
            yield Reading(left_out={f"line 1 to {self._header.line - 1}": "above the header"})
        # Beside a decimal comma, `1.234` is a thousand and more, which Arrow would misread.
        may_have_comma = self._header.delimiter == ";" or self._options.decimal == cells.COMMA
        if may_have_comma and self._decimal_mark == cells.COMMA:
            self._as_text = set(self._names)
        label = f"{self._file.name}, line"
        for rows in self._rows(self._options.block_bytes, self._as_text):
            if isinstance(rows, BadRecordError):
                yield skip_or_raise(rows, self._options)
                continue
            table = {name: self._typed(name, column) for name, column in rows.columns.items()}
            if self._options.to_steps is None:
                yield from steps.to_steps(table, label, rows.line_numbers, self._options)
            else:
                table = pa.table(table)
                yield from records.read_through_hook(table, label, rows.line_numbers, self._options)

    def _typed(self, name: str, column: Any) -> Any:
        if column.type not in (pa.string(), pa.large_string()):
            return column
        texts = cells.trimmed(column)
        if name in self._labels:
            return texts
        has_marks = len(self._as_text) == len(self._names) or cells.has_marked_numbers(texts)
        if name not in self._ids and has_marks and self._decimal_mark is not None:
            texts = cells.with_decimal_point(texts, self._decimal_mark)
        return cells.typed(texts, name in self._ids)

    @functools.cached_property
    def _decimal_mark(self) -> str | None:
        """From the first cells that prove one, however far into the file. None if none does."""
        if self._options.decimal is not None:
            return self._options.decimal
        for rows in self._rows(_FIRST_BYTES, set(self._names)):
            if isinstance(rows, _Rows):
                marks = cells.proven_marks(map(cells.trimmed, rows.columns.values()))
                if len(marks) == 2:
                    return cells.POINT if self._header.delimiter == "," else cells.COMMA
                if marks:
                    return marks.pop()
        return None

    def _rows(self, size: int, as_text: set[str]) -> Iterator[_Rows | BadRecordError]:
        with self._file.open() as stream:
            stream.seek(self._header.bytes_taken)
            for chunk in lines.chunks(stream, size, size, quote=b'"'):
                chunk = chunk._replace(first_line=chunk.first_line + self._header.lines_taken)
                rows = self._parse_with_arrow(chunk, as_text)
                if rows is None:
                    yield from self._parse_with_python(chunk)
                elif len(rows.line_numbers):
                    yield rows

    def _parse_with_arrow(self, chunk: lines.Chunk, as_text: set[str]) -> _Rows | None:
        """None if the chunk is irregular. Adds to `as_text` the columns that Arrow types badly."""
        header = self._header
        has_quotes = b'"' in chunk.text
        if has_quotes and (
            chunk.text.count(b'"') % 2 or f'{header.delimiter} "'.encode() in chunk.text
        ):
            return None
        names = [name or f" {index}" for index, name in enumerate(header.names)]
        read = pyarrow.csv.ReadOptions(column_names=names, block_size=_ARROW_THREAD_BYTES)
        parse = pyarrow.csv.ParseOptions(delimiter=header.delimiter)
        convert = pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(as_text, pa.string()),
            include_columns=self._names,
            null_values=[""],
            strings_can_be_null=True,
        )
        try:
            table = pyarrow.csv.read_csv(pa.BufferReader(chunk.text), read, parse, convert)
        except pa.ArrowInvalid:
            return None
        # Otherwise a line is blank or a value spans lines, and rows would get wrong numbers.
        if table.num_rows != chunk.lines:
            return None
        mistyped = [name for name in self._names if self._is_mistyped(name, table[name])]
        if mistyped:
            as_text.update(mistyped)
            return self._parse_with_arrow(chunk, as_text)
        line_numbers = chunk.first_line + np.arange(table.num_rows)
        if all(column.null_count for column in table.columns):
            # A spreadsheet writes an empty row as its delimiters.
            is_filled = functools.reduce(pc.or_, map(pc.is_valid, table.columns))
            table = table.filter(is_filled)
            line_numbers = line_numbers[np.asarray(is_filled)]
        return _Rows(dict(zip(self._names, table.columns, strict=True)), line_numbers)

    def _is_mistyped(self, name: str, column: pa.ChunkedArray) -> bool:
        if pa.types.is_floating(column.type):
            first = next((value.as_py() for value in column[:8] if value.is_valid), 0)
            return name in self._ids or _EXACT_FLOATS <= abs(first) < math.inf
        return pa.types.is_temporal(column.type) or pa.types.is_binary(column.type)

    def _parse_with_python(self, chunk: lines.Chunk) -> Iterator[_Rows | BadRecordError]:
        width = len(self._header.names)
        reader = csv_header.reader(
            io.StringIO(chunk.text.decode(), newline=""), self._header.delimiter
        )
        pending: dict[int, list[str]] = {}
        for row in reader:
            number = chunk.first_line + reader.line_num - 1
            if not any(cell.strip() for cell in row):
                continue
            if len(row) >= width and not any(row[width:]):
                pending[number] = row
            elif not row[0].startswith("#"):
                yield from self._by_column(pending)
                pending = {}
                yield BadRecordError(
                    f"{self._file.name}, line {number}: expected {width} values, as in the "
                    f"header, but found {len(row)}{self._cause(row)}"
                )
        yield from self._by_column(pending)

    def _cause(self, row: list[str]) -> str:
        is_split_at_commas = self._header.delimiter == "," and not any("." in cell for cell in row)
        if is_split_at_commas and len(row) > len(self._header.names):
            return " (a decimal comma needs quotes, or ; between the values)"
        return ""

    def _by_column(self, rows: dict[int, list[str]]) -> Iterator[_Rows]:
        if rows:
            by_name = zip(self._header.names, zip(*rows.values(), strict=False), strict=False)
            columns = {name: pa.array(texts, pa.large_string()) for name, texts in by_name if name}
            yield _Rows(columns, np.array(list(rows)))
