"""LZ4's block format, one block a row. A row that would hardly shrink is stored as it is.

A block is a series of sequences. Each has a token with two lengths, some literal bytes, and a
match: how far back to copy from. The last sequence has only literals.
"""

import numpy as np

from offline_rl.kernels import Array, at, kernel
from offline_rl.kernels.wide import copy_thirty_two, set_word, trailing_zeros, word

_SHORTEST_MATCH = 4
_FURTHEST_BACK = 2**16 - 1
# The format ends each block with literals: no match starts, or reaches, this near to the end.
_NO_START, _NO_REACH = 12, 5
# A length of this much or more goes on in further bytes.
_LONG = 15
_HASH_BITS = 12
_EACH_BYTE = 0x0101010101010101
_WIDE = 32


def compress(rows: Array) -> tuple[Array, Array]:
    """The blocks of `[N, size]` bytes end to end, and where each of them ends."""
    count, size = rows.shape
    # A row that grows is noticed only once it is written.
    out = np.empty((count + 1) * size + 64, np.uint8)
    ends = np.empty(count, np.int64)
    seen = np.full(2**_HASH_BITS, -1, np.int64)
    total = _compress_rows(np.ascontiguousarray(rows).reshape(-1), size, out, ends, seen)
    return out[:total].copy(), ends


def decompress(blocks: Array, sizes: Array, rows: Array) -> bool:
    """Fills `[N, size]` bytes from blocks that lie end to end. False if one of them is damaged."""
    return bool(_decompress_rows(blocks, sizes, rows.reshape(-1), rows.shape[1]))


@kernel
def _compress_rows(data: Array, size: int, out: Array, ends: Array, seen: Array) -> int:
    written = 0
    for row in range(len(ends)):
        start = row * size
        end = _compress_row(data, start, start + size, out, written, seen)
        if 8 * (end - written) >= 7 * size:
            _copy_bytes(out, written, data, start, size)
            end = written + size
        ends[row] = end
        written = end
    return written


@kernel
def _compress_row(data: Array, start: int, stop: int, out: Array, written: int, seen: Array) -> int:
    """`seen` has the last position of each hash of four bytes. Gives the new end of `out`."""
    literals_from = start
    position = start + 1
    while position < stop - _NO_START:
        ahead = word(data, position)
        slot = at((ahead & 0xFFFFFFFF) * 2654435761 >> (32 - _HASH_BITS) & (2**_HASH_BITS - 1))
        earlier = seen[slot]
        seen[slot] = position
        if ahead == word(data, position - 1):
            # A run of one colour, which is the fastest to unpack.
            earlier = position - 1
        is_near = earlier >= start and position - earlier <= _FURTHEST_BACK
        if not is_near or (word(data, earlier) ^ ahead) & 0xFFFFFFFF:
            # Noise is passed over in growing strides.
            position += 1 + ((position - literals_from) >> 5)
            continue
        length = _common_length(data, earlier, position, stop - _NO_REACH)
        extra = length - _SHORTEST_MATCH
        written = _put_literals(out, written, data, literals_from, position, min(extra, _LONG))
        out[at(written)] = (position - earlier) & 0xFF
        out[at(written + 1)] = (position - earlier) >> 8
        written = _put_rest_of_length(out, written + 2, extra)
        position += length
        literals_from = position
    return int(_put_literals(out, written, data, literals_from, stop, 0))


@kernel
def _common_length(data: Array, earlier: int, position: int, stop: int) -> int:
    length = _SHORTEST_MATCH
    while position + length + 8 <= stop:
        difference = word(data, earlier + length) ^ word(data, position + length)
        if difference:
            return int(length + (trailing_zeros(difference) >> 3))
        length += 8
    while position + length < stop and data[at(earlier + length)] == data[at(position + length)]:
        length += 1
    return length


@kernel
def _put_literals(out: Array, written: int, data: Array, start: int, stop: int, match: int) -> int:
    count = stop - start
    out[at(written)] = min(count, _LONG) << 4 | match
    written = _put_rest_of_length(out, written + 1, count)
    _copy_bytes(out, written, data, start, count)
    return written + count


@kernel
def _put_rest_of_length(out: Array, written: int, length: int) -> int:
    rest = length - _LONG
    while rest >= 0:
        out[at(written)] = min(rest, 255)
        written += 1
        rest -= 255
    return written


@kernel
def _decompress_rows(blocks: Array, sizes: Array, out: Array, size: int) -> bool:
    start = 0
    for row in range(len(sizes)):
        stop = start + sizes[row]
        if stop < start or stop > len(blocks):
            return False
        if sizes[row] == size:
            _copy_bytes(out, row * size, blocks, start, size)
        elif not _decompress_row(blocks, start, stop, out, row * size, (row + 1) * size):
            return False
        start = stop
    return True


@kernel
def _decompress_row(blocks: Array, read: int, stop: int, out: Array, first: int, end: int) -> bool:
    """Wide copies may spill into the next row of `out`, which is written after this one."""
    written = first
    while read < stop:
        token = np.int64(blocks[at(read)])
        count, read = _get_length(blocks, read + 1, stop, token >> 4)
        if read + count > stop or written + count > end:
            return False
        if count <= _WIDE and read + _WIDE <= len(blocks) and written + _WIDE <= len(out):
            copy_thirty_two(out, written, blocks, read)
        else:
            _copy_bytes(out, written, blocks, read, count)
        read += count
        written += count
        if read + 2 > stop:
            break
        back = np.int64(blocks[at(read)]) | np.int64(blocks[at(read + 1)]) << 8
        length, read = _get_length(blocks, read + 2, stop, token & _LONG)
        length += _SHORTEST_MATCH
        if back == 0 or back > written - first or written + length > end:
            return False
        _repeat(out, written, back, length)
        written += length
    return read == stop and written == end


@kernel
def _get_length(blocks: Array, read: int, stop: int, length: int) -> tuple[int, int]:
    goes_on = length == _LONG
    while goes_on and read < stop:
        length += blocks[at(read)]
        goes_on = blocks[at(read)] == 255
        read += 1
    return length, read


@kernel
def _repeat(out: Array, start: int, back: int, length: int) -> None:
    """Copies from `back` bytes earlier, which may be bytes that this very copy writes."""
    stop = start + length
    has_room = stop + _WIDE <= len(out)
    if has_room and back == 1:
        run = np.int64(out[at(start - 1)]) * _EACH_BYTE
        while start < stop:
            for offset in range(0, _WIDE, 8):
                set_word(out, start + offset, run)
            start += _WIDE
    elif has_room and back >= _WIDE:
        while start < stop:
            copy_thirty_two(out, start, out, start - back)
            start += _WIDE
    elif has_room and back >= 8:
        while start < stop:
            set_word(out, start, word(out, start - back))
            start += 8
    else:
        for position in range(start, stop):
            out[at(position)] = out[at(position - back)]


@kernel
def _copy_bytes(out: Array, written: int, source: Array, start: int, count: int) -> None:
    for index in range(count):
        out[at(written + index)] = source[at(start + index)]
