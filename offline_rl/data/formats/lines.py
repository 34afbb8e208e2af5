"""Reads text in chunks of whole lines."""

from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np

from offline_rl.core import limits
from offline_rl.core.errors import MalformedError

# Takes the bytes that a record would need once parsed, and raises if that is too much.
LengthCheck = Callable[[int], None]
_PIECE_BYTES = 2**22
# What a parsed value takes, beside its text.
_VALUE_BYTES = 16


class Chunk(NamedTuple):
    text: bytes
    # The number of its first line, from 1, and how many lines it has.
    first_line: int
    lines: int


def chunks(
    stream: IO[bytes], first_size: int, size: int, check: LengthCheck, quote: bytes | None = None
) -> Iterator[Chunk]:
    """Chunks of about `size` bytes, after one of `first_size`. None ends inside a `quote`."""
    first_line = 1
    text = whole_lines(stream, first_size, check, quote)
    while text:
        following = whole_lines(stream, size, check, quote)
        # A short tail joins the chunk before it, since a few rows are too few to infer types from.
        if len(following) < min(size, first_size) // 8:
            text += following
            following = b""
        lines = _count_lines(text)
        yield Chunk(text, first_line, lines)
        first_line += lines
        text = following


def _count_lines(text: bytes) -> int:
    breaks = _count(text, b"\n")
    return breaks if text.endswith(b"\n") else breaks + 1


def _count(text: bytes, character: bytes) -> int:
    # Several times as fast as `bytes.count`.
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(character)))


def whole_lines(
    stream: IO[bytes], size: int, check: LengthCheck, quote: bytes | None = None
) -> bytes:
    """`size` bytes, and the rest of the line that they end in."""
    parts = [stream.read(size)]
    quotes = _count(parts[0], quote) if quote and quote in parts[0] else 0
    added = values = 0
    while parts[-1] and (quotes % 2 or not parts[-1].endswith(b"\n")):
        parts.append(stream.readline(_PIECE_BYTES))
        added += len(parts[-1])
        quotes += parts[-1].count(quote) if quote else 0
        values += parts[-1].count(b",")
        _check_length(added, values, check)
    return b"".join(parts)


def rest(stream: IO[bytes], check: LengthCheck) -> bytes:
    """All that is left, as one record."""
    parts = []
    values = 0
    while part := stream.read(_PIECE_BYTES):
        parts.append(part)
        values += _count(part, b",")
        _check_length(sum(map(len, parts)), values, check)
    return b"".join(parts)


def _check_length(nbytes: int, values: int, check: LengthCheck) -> None:
    if nbytes > limits.RECORD_BYTES:
        raise MalformedError(f"a record is longer than the limit of {limits.RECORD_BYTES:,} bytes")
    check(nbytes + _VALUE_BYTES * values)
