"""JSON with one record a line, or one document that is a record or a list of them."""

import codecs
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jiter

from offline_rl.core import limits
from offline_rl.core.errors import MalformedError
from offline_rl.data.blocks import (
    BadRecordError,
    Block,
    FileSlice,
    ReadOptions,
    reading,
    skip_or_raise,
)
from offline_rl.data.storage.files import File
from offline_rl.data.tables import records


def pieces(file: File, head: bytes) -> list[FileSlice]:
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    first_line, _, rest = text.partition(b"\n")
    is_document = text.startswith(b"[") or first_line.strip() == b"{"
    is_document |= first_line.rstrip().endswith((b",", b"[", b"{")) and rest[:1] != b"{"
    is_rllib = b'"SampleBatch"' in head or b'"MultiAgentBatch"' in head
    read = functools.partial(_read_document if is_document else _read_lines, file)
    return [FileSlice(file.name, "rllib-json" if is_rllib else "json", file.size, read)]


def _parse(text: bytes) -> Any:
    if len(text) > limits.RECORD_BYTES:
        raise MalformedError(
            f"the record is longer than the limit of {limits.RECORD_BYTES:,} bytes"
        )
    return jiter.from_json(text.removeprefix(codecs.BOM_UTF8), catch_duplicate_keys=True)


def _as_record(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise MalformedError(f"expected a JSON object, but found a {type(value).__name__}")
    return value


def _read_lines(file: File, options: ReadOptions) -> Iterator[Block]:
    label = f"{file.name}, line"
    pending: list[records.Numbered] = []
    pending_bytes = 0
    with file.open() as stream:
        for number in itertools.count(1):
            line, damage = b"", None
            try:
                with reading(f"{label} {number}", "a whole JSON object"):
                    line = stream.readline(limits.RECORD_BYTES + 1)
                    if line.removeprefix(codecs.BOM_UTF8).strip():
                        pending.append((number, _as_record(_parse(line))))
            except BadRecordError as error:
                damage = error
            pending_bytes += len(line)
            # Parsed JSON takes several times the memory of its text.
            if pending and (damage or not line or pending_bytes * 4 > options.block_bytes):
                yield from records.read_records(pending, label, options)
                pending, pending_bytes = [], 0
            if damage:
                yield skip_or_raise(damage, options)
            if not line or len(line) > limits.RECORD_BYTES:
                return


def _read_document(file: File, options: ReadOptions) -> Iterator[Block]:
    with reading(file.name, "a JSON document, or one JSON object a line"):
        document = _parse(file.read(limits.RECORD_BYTES + 1))
        found = [_as_record(r) for r in (document if isinstance(document, list) else [document])]
    if found:
        yield from records.read_records(enumerate(found, 1), f"{file.name}, record", options)
