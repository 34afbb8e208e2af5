"""CSV with one row a step."""

import codecs
import collections
import contextlib
import dataclasses
import functools
import io
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from offline_rl.core import column_names, limits
from offline_rl.core.errors import DataError
from offline_rl.data.bad_records import BadRecordError, parsing, skip_or_raise
from offline_rl.data.blocks import TABLE_OPTIONS, Block
from offline_rl.data.formats.base import Format
from offline_rl.data.formats.csv import copies, csv_header
from offline_rl.data.formats.csv.csv_header import Header
from offline_rl.data.formats.csv.csv_rows import RowParser, Rows
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import CATEGORY, Reading, is_time_format
from offline_rl.data.storage.files import ZIP, File
from offline_rl.data.tables import cells, records, roles, steps
from offline_rl.data.tables.features import FeatureReader

# The header is looked for in this much, and the decimal mark in this much at a time.
_FIRST_BYTES = 2**18


class CSV(Format):
    """Claims any text file, so it is asked last."""

    name = "csv"
    yields_steps = True
    options = TABLE_OPTIONS | {"decimal"}

    def detect(self, file: File, head: bytes) -> bool:
        is_utf_16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        # A pickle starts with 0x80.
        return is_utf_16 or (b"\0" not in head and not head.startswith((b"\x80", ZIP)))

    def read(self, file: File, options: ReadOptions) -> Iterator[Block]:
        with parsing(file.name, "CSV in UTF-8"), _in_utf_8(file) as (text, start):
            header = _header_of(text, start, options)
            if header is not None:
                yield from _Reader(text, header, options).blocks(start)


@contextlib.contextmanager
def _in_utf_8(file: File) -> Iterator[tuple[File, bytes]]:
    """The file, or a UTF-8 copy of it, and its first lines. Excel saves Windows-1252 or UTF-16."""
    import ftfy

    start = _first_lines(file)
    # UTF-16 needs an even number of bytes.
    _, encoding = ftfy.guess_bytes(start + b"\0" * (len(start) % 2))
    if encoding.startswith("utf-8"):
        yield file, start
        return
    with file.open() as stream:
        text = io.TextIOWrapper(stream, encoding, newline="")
        with copies.with_text(file, iter(lambda: text.read(_FIRST_BYTES), "")) as copy:
            yield copy, _first_lines(copy)


def _first_lines(file: File) -> bytes:
    with file.open() as stream:
        return stream.read(_FIRST_BYTES) + stream.readline(limits.RECORD_BYTES)


def _header_of(file: File, start: bytes, options: ReadOptions) -> Header | None:
    header = csv_header.find_header(start, functools.partial(roles.holds_steps, options=options))
    chosen = roles.chosen_names(options)
    if chosen and all(map(str.isdigit, chosen)):
        header = csv_header.by_position(start)
    if header is None or options.to_steps is not None:
        return header
    if not header.names[0]:
        header = dataclasses.replace(header, names=[roles.INDEX, *header.names[1:]])
    if header.is_data and not roles.holds_steps(header.names, options):
        raise roles.MissingColumnError(
            f"{file.name} has no header: line {header.line} holds numbers. Name the columns by "
            "their positions from 0, as in --column obs=0,1 --column action=2, or add a first line "
            "such as obs_0,obs_1,action,reward,done."
        )
    return header


def _starts_with_decimal_commas(start: bytes, header: Header) -> bool:
    cell = rb'"-?[\d.]+,\d+"' if header.delimiter == "," else rb"\d,\d"
    return re.search(cell, start[:_FIRST_BYTES]) is not None


class _Reader:
    """Gives a file's columns their types, and reads them as steps."""

    def __init__(self, file: File, header: Header, options: ReadOptions) -> None:
        self._file = file
        self._header = header
        self._options = options
        self._check_length = functools.partial(options.require_room, place=file.name)
        for name, count in collections.Counter(header.named).items():
            if count > 1:
                raise DataError(f"{file.name}: two columns are named '{name}'. Rename one.")
        self._ids: set[str] = set()
        self._actions: set[str] = set()
        self._labels: set[str] = set()
        if options.to_steps is None:
            place = f"{file.name}, with line {header.line} as its header"
            sources = roles.resolve(header.named, options, place)
            self._ids = set(roles.used(sources, sources.keys() & roles.IDS))
            self._actions = set(roles.used(sources, column_names.under("action", sources)))
            self._labels = _label_columns(sources, options)
        if options.acting and options.acting.gives_keys:
            self._labels = set(header.named)

    def blocks(self, start: bytes) -> Iterator[Block]:
        """`start` is the file's first lines."""
        header = self._header
        options = self._options
        if header.line > 1:
            yield Reading(left_out={f"line 1 to {header.line - 1}": "above the header"})
        # In a file with decimal commas, `1.234` means 1234, so Arrow must not parse the numbers.
        may_have_comma = header.delimiter == ";" or options.decimal == cells.COMMA
        if not may_have_comma and _starts_with_decimal_commas(start, header):
            may_have_comma = self._proven_marks == {cells.COMMA}
        has_comma = may_have_comma and self._decimal_mark == cells.COMMA
        as_text = set(header.named if has_comma else self._labels)
        label = f"{self._file.name}, line"
        parser = RowParser(self._file, header, as_text, self._ids, self._actions)
        for rows in parser.rows(options.block_bytes, self._check_length):
            if isinstance(rows, BadRecordError):
                yield skip_or_raise(rows, options)
                continue
            table = {
                name: self._typed(name, rows.columns[name], has_comma) for name in rows.columns
            }
            if options.to_steps is None:
                yield from steps.to_steps(table, label, rows.line_numbers, options)
            else:
                yield from records.read_through_hook(
                    pa.table(table), label, rows.line_numbers, options
                )

    def _typed(self, name: str, column: Any, has_comma: bool) -> Any:
        if column.type not in (pa.string(), pa.large_string()):
            return column
        may_be_code = name in self._ids | self._actions
        if may_be_code and name not in self._labels and not cells.has_leading_zeros(column):
            # Most are plain integers, which need none of the slower steps below.
            with contextlib.suppress(pa.ArrowInvalid):
                return column.cast(pa.int64())
        texts = cells.trimmed(column)
        if name in self._labels or (may_be_code and cells.has_leading_zeros(texts)):
            return texts
        has_marks = name not in self._ids and (has_comma or cells.has_marked_numbers(texts))
        if has_marks and self._decimal_mark is not None:
            texts = cells.with_decimal_point(texts, self._decimal_mark)
        return cells.typed(texts, is_id=name in self._ids)

    @property
    def _decimal_mark(self) -> str | None:
        if len(self._proven_marks) == 2:
            return cells.POINT if self._header.delimiter == "," else cells.COMMA
        return min(self._proven_marks, default=None)

    @functools.cached_property
    def _proven_marks(self) -> set[str]:
        """The decimal marks of the first unambiguous cells, however far into the file."""
        if self._options.decimal is not None:
            return {self._options.decimal}
        parser = RowParser(self._file, self._header, as_text=set(self._header.named))
        unclear: set[str] = set()
        for rows in parser.rows(_FIRST_BYTES, self._check_length):
            if isinstance(rows, Rows):
                columns = {name: cells.trimmed(each) for name, each in rows.columns.items()}
                if marks := cells.proven_marks(columns.values()):
                    return marks
                numeric = columns.keys() - self._ids - self._labels
                unclear |= {name for name in numeric if cells.may_be_thousands(columns[name])}
        if unclear and self._header.delimiter == ";":
            raise DataError(
                f"{self._file.name}, column '{min(unclear)}': beside whole numbers, one such as "
                "1.200 may be a thousand and more. If it is, add --decimal , and if not, "
                "--decimal . (decimal=)."
            )
        return set()


def _label_columns(sources: roles.Sources, options: ReadOptions) -> set[str]:
    """The columns known to be categories or formatted times. They stay text, even if digits."""
    settled_kind = FeatureReader(options).settled_kind
    labels = set()
    for ours in sources:
        names = roles.names_of(sources[ours])
        # The next observation's columns have the kinds of the observation's.
        role = ours.removeprefix("next_") if ours.startswith("next_obs") else ours
        counterparts = roles.names_of(sources.get(role, names))
        for name, counterpart in zip(names, counterparts, strict=False):
            kind = settled_kind(counterpart, role) or ""
            if kind == CATEGORY or is_time_format(kind):
                labels.add(name)
    return labels
