"""TFRecord files, without TensorFlow."""

import functools
import io
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import IO

import google_crc32c

from offline_rl.core import limits
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.data.bad_records import BadRecordError, parsing, refuse_system_fault, skip_or_raise
from offline_rl.data.blocks import Block, ReadWarning, with_origin
from offline_rl.data.formats.tfrecord.tf_example import Features, parse
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File

_HEADER = struct.Struct("<QI")
_READ_BYTES = 2**17


def _crc(data: bytes) -> int:
    """TensorFlow's masked CRC-32C."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_tfrecord(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _HEADER.unpack_from(head)[1] == _crc(head[:8])


def write(stream: IO[bytes] | io.BufferedIOBase, payload: bytes) -> None:
    header = _HEADER.pack(len(payload), _crc(struct.pack("<Q", len(payload))))
    stream.write(header + payload + struct.pack("<I", _crc(payload)))


def payloads(file: File, options: ReadOptions) -> Iterator[tuple[int, bytes] | ReadWarning]:
    """Each record's number and content, with both of its CRCs checked."""
    with file.open() as unbuffered:
        # Reading from gzip costs a Python call and a turn at the GIL, so it is done seldom.
        stream = io.BufferedReader(unbuffered, _READ_BYTES)  # type: ignore[type-var]
        for number in itertools.count(1):
            try:
                length = _length_in(stream.read(_HEADER.size))
                if length > options.block_bytes:
                    options.require_room(length, f"{file.name}, record {number}")
                payload, intact = _next_payload(stream, length)
            except StopIteration:
                return
            except UserError:
                raise
            except Exception as error:
                refuse_system_fault(error, f"{file.name}, record {number}")
                # Without a sound length, the next record cannot be found.
                problem = f"{file.name}, record {number}: {error}; nothing after it can be read"
                yield skip_or_raise(BadRecordError(problem), options)
                return
            if intact:
                yield number, payload
            else:
                problem = f"{file.name}, record {number}: the content does not match its CRC"
                yield skip_or_raise(BadRecordError(problem), options)


def _next_payload(stream: IO[bytes], length: int) -> tuple[bytes, bool]:
    payload, crc = stream.read(length), stream.read(4)
    if len(crc) < 4:
        raise EOFError("the file is cut off")
    return payload, int.from_bytes(crc, "little") == _crc(payload)


# Small records come in few lengths, so the cache saves most of these CRCs.
@functools.lru_cache(4096)
def _length_in(header: bytes) -> int:
    if not header:
        raise StopIteration
    if len(header) < _HEADER.size:
        raise EOFError("the file is cut off")
    length, length_crc = _HEADER.unpack(header)
    if length_crc != _crc(header[:8]):
        raise ValueError("the record's length does not match its CRC")
    if length > limits.RECORD_BYTES:
        raise ValueError(f"{length:,} bytes is past the limit of {limits.RECORD_BYTES:,} a record")
    return int(length)


def batched(
    records: Iterable[tuple[int, bytes] | ReadWarning], size: int
) -> Iterator[dict[int, bytes] | ReadWarning]:
    """Batches of records of about `size` bytes, by number, with any warnings between them."""
    pending: dict[int, bytes] = {}
    pending_bytes = 0
    for record in records:
        if not isinstance(record, ReadWarning):
            number, payload = record
            pending[number] = payload
            pending_bytes += len(payload)
        if pending and (isinstance(record, ReadWarning) or pending_bytes >= size):
            yield pending
            pending, pending_bytes = {}, 0
        if isinstance(record, ReadWarning):
            yield record
    if pending:
        yield pending


def read_episodes(
    file: File,
    records: Iterable[tuple[int, bytes] | ReadWarning],
    to_episode: Callable[[Features, int], Episodes],
    options: ReadOptions,
) -> Iterator[Block]:
    """Reads a file that has one episode a record."""
    label = f"{file.name}, record"
    for record in records:
        if isinstance(record, ReadWarning):
            yield record
            continue
        number, payload = record
        try:
            with parsing(f"{label} {number}", "an episode like the file's first"):
                episode = with_origin(to_episode(parse(payload), number), label, number)
        except BadRecordError as error:
            yield skip_or_raise(error, options)
        else:
            yield episode
