"""Arrays in version 2 of Zarr. Only the codecs listed here are run, whatever a file names."""

import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NotRequired

import imagecodecs
import numpy as np
from typing_extensions import TypedDict

from offline_rl.core import documents, limits
from offline_rl.core.documents import Positive
from offline_rl.core.errors import MalformedError
from offline_rl.core.specs import Array, Shape

# Gives the content of a file in the store, by its path there, or None if there is none.
Fetch = Callable[[str], bytes | None]

NO_NUMBERS = "it holds no rows of numbers"
# Each codec decodes into a buffer of the expected size, so a bad chunk cannot fill the memory.
_BYTE_CODECS: dict[str, Any] = {
    "blosc": imagecodecs.blosc_decode,
    "zstd": imagecodecs.zstd_decode,
    "zlib": imagecodecs.zlib_decode,
    "gzip": imagecodecs.gzip_decode,
    "bz2": imagecodecs.bz2_decode,
    "lz4": lambda content, out: imagecodecs.lz4_decode(content, header=True, out=out),
}
_IMAGE_CODECS: dict[str, Any] = {
    "imagecodecs_jpegxl": imagecodecs.jpegxl_decode,
    "imagecodecs_jpeg2k": imagecodecs.jpeg2k_decode,
    "imagecodecs_png": imagecodecs.png_decode,
    "imagecodecs_jpeg": imagecodecs.jpeg8_decode,
}


class _Codec(TypedDict):
    id: str


class _HeaderJson(TypedDict):
    shape: Shape
    chunks: list[Positive]
    # A list describes records.
    dtype: str | list[Any]
    order: Literal["C", "F"]
    compressor: _Codec | None
    fill_value: float | str | None
    dimension_separator: NotRequired[Literal[".", "/"] | None]


@dataclasses.dataclass(frozen=True)
class Header:
    """What an array's `.zarray` says."""

    path: str
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: str
    order: Any
    separator: str
    codec: str | None
    has_filters: bool
    fill_value: Any
    # Zarr takes a missing chunk as `fill_value`, which would hide a copy that was cut short.
    may_lack_chunks: bool = False

    @staticmethod
    def of(path: str, content: bytes) -> "Header":
        try:
            fields = documents.from_json(_HeaderJson, content)
            if len(fields["shape"]) != len(fields["chunks"]):
                raise MalformedError("'shape' and 'chunks' differ in their number of axes")
        except MalformedError as error:
            raise MalformedError(f"in {path}/.zarray, {error}") from error
        return Header(
            path,
            tuple(fields["shape"]),
            tuple(fields["chunks"]),
            str(fields["dtype"]),
            fields["order"],
            fields.get("dimension_separator") or ".",
            (fields["compressor"] or {}).get("id"),
            bool(fields.get("filters")),
            fields["fill_value"],
        )

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @property
    def why_unreadable(self) -> str | None:
        if not re.fullmatch(r"[<>|](b1|[iu][1248]|f[248])", self.dtype) or not self.shape:
            return NO_NUMBERS
        if self.has_filters or self.codec not in (None, *_BYTE_CODECS, *_IMAGE_CODECS):
            return f"its codec, {'a filter' if self.has_filters else repr(self.codec)}, is not read"
        chunk_bytes = math.prod(self.chunks) * np.dtype(self.dtype).itemsize
        if not 0 < chunk_bytes <= limits.DECOMPRESSED_BYTES:
            return f"its chunks are past the limit of {limits.DECOMPRESSED_BYTES:,} bytes"
        return None

    @property
    def band_bytes(self) -> int:
        """The decoded size of all the chunks that one row touches, which are held together."""
        return math.prod([*self.chunks, *self.chunk_counts[1:]]) * np.dtype(self.dtype).itemsize

    @property
    def chunk_counts(self) -> list[int]:
        return [-(-size // chunk) for size, chunk in zip(self.shape, self.chunks, strict=True)]

    def chunk_paths(self) -> Iterator[str]:
        return map(self.chunk_path, itertools.product(*map(range, self.chunk_counts)))

    def chunk_path(self, position: tuple[int, ...]) -> str:
        return f"{self.path}/{self.separator.join(map(str, position))}"


class ZarrArray:
    """Reads rows of one array. Reading forwards decodes each chunk once."""

    def __init__(self, header: Header, fetch: Fetch) -> None:
        self._header = header
        self._fetch = fetch
        self._last_read: Mapping[tuple[int, ...], Array] = {}

    def rows(self, start: int, stop: int) -> Array:
        header = self._header
        rows = np.empty((stop - start, *header.shape[1:]), header.dtype)
        bounds = [(start, stop), *((0, size) for size in header.shape[1:])]
        pieces = [_pieces(*each, size) for each, size in zip(bounds, header.chunks, strict=True)]
        last_band = (stop - 1) // header.chunks[0]
        kept = {}
        for piece in itertools.product(*pieces):
            position, source, target = zip(*piece, strict=True)
            chunk = self._last_read.get(position)
            if chunk is None:
                chunk = self._chunk(position)
            rows[target] = chunk[source]
            if position[0] == last_band:
                kept[position] = chunk
        self._last_read = kept
        return rows

    def _chunk(self, position: tuple[int, ...]) -> Array:
        header = self._header
        content = self._fetch(header.chunk_path(position))
        if content is None and header.may_lack_chunks:
            return np.full(header.chunks, header.fill_value or 0, header.dtype)
        if content is None:
            raise MalformedError(
                f"its chunk {header.chunk_path(position)} is missing. If it was left out for "
                "holding only zeros, save the store again with write_empty_chunks=True"
            )
        chunk = np.empty(math.prod(header.chunks), header.dtype)
        if header.codec in _IMAGE_CODECS:
            picture = chunk.reshape(header.chunks).squeeze()
            return np.reshape(_IMAGE_CODECS[header.codec](content, out=picture), header.chunks)
        if header.codec is not None:
            content = _BYTE_CODECS[header.codec](content, out=chunk.view(np.uint8))
        return np.frombuffer(content, header.dtype).reshape(header.chunks, order=header.order)


def _pieces(start: int, stop: int, size: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: each chunk's number, the part of it that is wanted, and where that goes."""
    pieces = []
    for number in range(start // size, -(-stop // size)):
        offset = number * size
        first, last = max(start, offset), min(stop, offset + size)
        source = slice(first - offset, last - offset)
        target = slice(first - start, last - start)
        pieces.append((number, source, target))
    return pieces
