"""JSON with one record a line, or one document that is a record or a list of them."""

import codecs
import functools
import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

import jiter

from offline_rl.core import limits
from offline_rl.core.errors import MalformedError
from offline_rl.data.bad_records import BadRecordError, parsing, skip_or_raise
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats.base import Format, Shard
from offline_rl.data.layouts import rllib_batches
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File
from offline_rl.data.tables import records


class JSON(Format):
    """Any records are read. RLlib's SampleBatches are written."""

    name = "json"

    def detect(self, file: File, head: bytes) -> bool:
        text = head.removeprefix(codecs.BOM_UTF8).lstrip()
        if b"\0" in text or text.startswith(b"\x80"):
            return False
        return not text or text.startswith((b"{", b"[")) or text.partition(b"\n")[2][:2] == b'{"'

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        if not head.removeprefix(codecs.BOM_UTF8).strip() and len(head) < 2**14:
            return []
        text = head.removeprefix(codecs.BOM_UTF8).lstrip()
        first_line, _, rest = text.partition(b"\n")
        is_document = text.startswith(b"[") or first_line.strip() == b"{"
        is_document |= first_line.rstrip().endswith((b",", b"[", b"{")) and rest[:1] != b"{"
        is_rllib = b'"SampleBatch"' in head or b'"MultiAgentBatch"' in head
        read = functools.partial(_read_document if is_document else _read_lines, file)
        return [FileSlice(file.name, "rllib-json" if is_rllib else "json", file.size, read)]

    def write(self, stream: IO[bytes], episodes: Shard) -> None:
        for first_number, block in episodes.blocks:
            for batch in rllib_batches.sample_batches(block, first_number):
                stream.write(json.dumps(batch, separators=(",", ":")).encode() + b"\n")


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
                with parsing(f"{label} {number}", "a whole JSON object"):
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
    with parsing(file.name, "a JSON document, or one JSON object a line"):
        document = _parse(file.read(limits.RECORD_BYTES + 1))
        found = [_as_record(r) for r in (document if isinstance(document, list) else [document])]
    if found:
        yield from records.read_records(enumerate(found, 1), f"{file.name}, record", options)
