"""JSON with one record a line, or one document."""

import codecs
import contextlib
import functools
import json
from collections.abc import Iterator
from typing import IO, Any

import jiter
import pyarrow as pa
import pyarrow.json

from offline_rl.core.errors import MalformedError
from offline_rl.data.bad_records import BadRecordError, parsing, skip_or_raise
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats import lines
from offline_rl.data.formats.arrow import arrow_tables
from offline_rl.data.formats.base import HEAD_BYTES, Format, Shard
from offline_rl.data.formats.json import rllib_batches
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File
from offline_rl.data.tables import records

# Python's objects take about this many times the bytes of the text that they are parsed from.
_PARSING_GROWTH = 4
# The first chunk is small: Python parses it, to learn the column types for Arrow.
_FIRST_BYTES = 2**16
_ARROW_THREAD_BYTES = 2**19


class JSON(Format):
    """Reads records of any layout, and writes RLlib's SampleBatches."""

    name = "json"

    def detect(self, file: File, head: bytes) -> bool:
        text = head.removeprefix(codecs.BOM_UTF8).lstrip()
        if b"\0" in text or text.startswith(b"\x80"):
            return False
        _, _, after_first_line = text.partition(b"\n")
        return not text or text.startswith((b"{", b"[")) or after_first_line.startswith(b'{"')

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        if not head.removeprefix(codecs.BOM_UTF8).strip() and len(head) < HEAD_BYTES:
            return []
        is_rllib = b'"SampleBatch"' in head or b'"MultiAgentBatch"' in head
        read = functools.partial(_read, file)
        return [FileSlice(file.name, "rllib-json" if is_rllib else "json", file.size, read)]

    def write(self, stream: IO[bytes], episodes: Shard) -> None:
        for first_number, block in episodes.blocks:
            for batch in rllib_batches.sample_batches(block, first_number):
                stream.write(json.dumps(batch, separators=(",", ":")).encode() + b"\n")


def _read(file: File, options: ReadOptions) -> Iterator[Block]:
    check_length = functools.partial(options.require_room, place=file.name)
    with parsing(file.name, "a JSON document, or one JSON object a line"), file.open() as stream:
        is_document = _is_document(stream, check_length)
        stream.seek(0)
        if is_document:
            yield from _read_document(file, _parse(lines.rest(stream, check_length)), options)
            return
        reader = _LineReader(f"{file.name}, line", options)
        for chunk in lines.chunks(stream, _FIRST_BYTES, options.block_bytes, check_length):
            yield from reader.read(chunk)


def _is_document(stream: IO[bytes], check: lines.LengthCheck) -> bool:
    """Whether it is one document, judged by the first two lines, which may be damaged records."""
    first = _next_line(stream, check).removeprefix(codecs.BOM_UTF8).strip()
    second = _next_line(stream, check)
    if first.startswith(b"["):
        return not second or not _is_valid_json(first)
    if first == b"{":
        return True
    if not second:
        return False
    return not _is_valid_json(first) and not (second.startswith(b"{") and _is_valid_json(second))


def _next_line(stream: IO[bytes], check: lines.LengthCheck) -> bytes:
    """The next line that is not blank."""
    while line := lines.whole_lines(stream, 1, check):
        if line.removeprefix(codecs.BOM_UTF8).strip():
            break
    return line


def _is_valid_json(line: bytes) -> bool:
    try:
        jiter.from_json(line)
    except ValueError:
        return False
    return True


def _parse(text: bytes) -> Any:
    value = jiter.from_json(text.removeprefix(codecs.BOM_UTF8), catch_duplicate_keys=True)
    if not isinstance(value, dict | list):
        raise MalformedError(f"expected a JSON object, but found a {type(value).__name__}")
    return value


def _read_document(file: File, document: Any, options: ReadOptions) -> Iterator[Block]:
    found = document if isinstance(document, list) else [document]
    if found:
        yield from records.read_records(enumerate(found, 1), f"{file.name}, record", options)


class _LineReader:
    """Arrow parses the chunks whose lines are steps like the earlier ones, and Python the rest."""

    def __init__(self, label: str, options: ReadOptions) -> None:
        self._label = label
        self._options = options
        self._schema: pa.Schema | None = None

    def read(self, chunk: lines.Chunk) -> Iterator[Block]:
        table = self._parse_with_arrow(chunk)
        if table is not None:
            yield from arrow_tables.read_steps(table, self._label, chunk.first_line, self._options)
            return
        pending: list[records.Numbered] = []
        pending_bytes = 0
        # A last line may hold only a final observation, which does not say what the columns are.
        near_end = chunk.first_line + chunk.lines - 1
        for number, line in enumerate(chunk.text.split(b"\n"), chunk.first_line):
            if not line.removeprefix(codecs.BOM_UTF8).strip():
                continue
            if pending_bytes * _PARSING_GROWTH > self._options.block_bytes and number < near_end:
                yield from self._read_records(pending)
                pending = []
                pending_bytes = 0
            try:
                with parsing(f"{self._label} {number}", "a whole JSON object"):
                    pending.append((number, _parse(line)))
                pending_bytes += len(line)
            except BadRecordError as error:
                yield from self._read_records(pending)
                pending = []
                yield skip_or_raise(error, self._options)
        yield from self._read_records(pending)

    def _read_records(self, numbered: list[records.Numbered]) -> Iterator[Block]:
        if numbered:
            yield from records.read_records(numbered, self._label, self._options)
            self._schema = self._schema_of([record for _, record in numbered])

    def _schema_of(self, rows: list[Any]) -> pa.Schema | None:
        """The schema for later chunks, or None unless each row is a step that Arrow can type."""
        classify = records.Classifier(self._options)
        if self._options.to_steps or any(classify(row) is not records.Content.STEP for row in rows):
            return None
        with contextlib.suppress(pa.ArrowException, OverflowError):
            schema = pa.schema(pa.infer_type(rows))
            # With no scalar reward or index, the schema cannot tell one step from a batch of steps.
            if classify.has_scalar_marker(rows[0]):
                earlier = [self._schema] if self._schema else []
                return pa.unify_schemas([*earlier, schema], promote_options="permissive")
        return None

    def _parse_with_arrow(self, chunk: lines.Chunk) -> pa.Table | None:
        if self._schema is None:
            return None
        # Given the types, Arrow guesses none, and stops at anything that is nested deeper.
        parse = pyarrow.json.ParseOptions(self._schema, unexpected_field_behavior="error")
        read = pyarrow.json.ReadOptions(block_size=_ARROW_THREAD_BYTES)
        try:
            table = pyarrow.json.read_json(pa.BufferReader(chunk.text), read, parse)
            table.validate(full=not chunk.text.isascii())
        except pa.ArrowException:
            return None
        # Otherwise some line is blank or holds two records, and rows would get wrong numbers.
        return table if table.num_rows == chunk.lines else None
