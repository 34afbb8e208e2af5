"""Columns whose rows stay compressed, or on disk, until a batch asks for them."""

import dataclasses
import functools
import itertools
import mmap
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array, Spec

# Where one row's bytes are: a range in one of the column's `Holders`, a buffer or a file.
CELL = np.dtype([("start", "i8"), ("size", "u4"), ("holder", "i4")])
_MIN_PACKED_ROW_BYTES = 1024
# Less is not worth waking a thread for.
_MIN_BYTES_PER_THREAD = 2**20
_PIECE_BYTES = 2**22


class OpenFile:
    """An open descriptor for `pread`, which stays readable even if the file is deleted."""

    def __init__(self, descriptor: int, name: str, lease: object = None) -> None:
        """`lease` is kept alive while the file is, such as a cache entry that must stay in use."""
        self.descriptor = descriptor
        self.name = name
        self._lease = lease
        weakref.finalize(self, os.close, descriptor)


class OwnFile(OpenFile):
    """An unnamed temporary file. It pickles as a buffer of its content."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pa.py_buffer, (mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)[:],)


class Holders:
    """The buffers and the files that a column's cells lie in."""

    def __init__(self, items: Sequence[pa.Buffer | OpenFile]) -> None:
        self.items = items
        self._addresses = np.array([getattr(item, "address", 0) for item in items], np.int64)
        self._descriptors = np.array([getattr(item, "descriptor", -1) for item in items], np.int32)

    def __reduce__(self) -> tuple[Any, ...]:
        return Holders, (self.items,)

    def gather(self, cells: Array, out: Array | None = None) -> Array:
        """The cells' bytes, end to end."""
        from offline_rl.kernels.gather import gather

        if out is None:
            out = np.empty(cells["size"].sum(dtype=np.int64), np.uint8)
        failed = gather(cells, self._addresses, self._descriptors, out)
        if failed >= 0:
            raise DataError(
                f"{self.items[failed].name} was cut short or became unreadable while it was in "
                "use. Run again, with --resume (resume=True) to go on from the last checkpoint."
            )
        return out


@dataclasses.dataclass(frozen=True, eq=False)
class FileArray:
    """An array whose rows lie one after another in a file."""

    file: Holders
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def take(self, rows: Array, axis: int = 0, out: Array | None = None) -> Array:
        if out is None:
            out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        cells = np.zeros(len(rows), CELL)
        cells["size"] = out[:1].nbytes
        cells["start"] = rows * out[:1].nbytes
        self.file.gather(cells, out.reshape(-1).view(np.uint8))
        return out


@dataclasses.dataclass(frozen=True, eq=False)
class PackedRows:
    """A column as an index: for each row, a `CELL` that says where its LZ4 or raw bytes lie.

    If `spec` has an encoding, the cells are a file's own PNG, JPEG or other bytes.
    """

    holders: Holders
    # An array of `CELL`, or a `FileArray` of them.
    cells: Any
    spec: Spec
    # The type that rows are given in, if it is not the stored one.
    cast: str | None = None

    @staticmethod
    def suits(spec: Spec) -> bool:
        """Whether such rows are worth compressing: frames are, and floats are not."""
        is_large = spec.nbytes >= _MIN_PACKED_ROW_BYTES
        return is_large and spec.dtype == "uint8" and len(spec.shape) > 1 and not spec.encoding

    @staticmethod
    def compress(rows: Array) -> "PackedRows":
        from offline_rl.kernels import lz4

        blocks, ends = lz4.compress(rows.reshape(len(rows), -1))
        spec = Spec(rows.shape[1:], rows.dtype.name)
        return PackedRows.within(pa.py_buffer(blocks), np.append(0, ends), spec)

    @staticmethod
    def within(holder: pa.Buffer | OpenFile, bounds: Array, spec: Spec) -> "PackedRows":
        """A column whose row i is the bytes `bounds[i]:bounds[i + 1]` of `holder`."""
        cells = np.zeros(len(bounds) - 1, CELL)
        cells["start"] = bounds[:-1]
        cells["size"] = np.diff(bounds)
        return PackedRows(Holders([holder]), cells, spec)

    @staticmethod
    def concat(parts: Sequence["PackedRows"]) -> "PackedRows":
        holders: list[pa.Buffer | OpenFile] = []
        cells = np.concatenate([part.cells_after(holders) for part in parts])
        return dataclasses.replace(parts[0], holders=Holders(holders), cells=cells)

    def cells_after(self, holders: list[pa.Buffer | OpenFile]) -> Array:
        """Appends this column's holders to the list, and returns its cells renumbered to match."""
        own = self.holders.items
        is_listed = len(own) == 1 and bool(holders) and holders[-1] is own[0]
        if not is_listed:
            holders.extend(own)
        cells: Array = self.cells.copy()
        cells["holder"] += len(holders) - len(own)
        return cells

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, rows: slice) -> "PackedRows":
        return dataclasses.replace(self, cells=self.cells[rows])

    def take(self, rows: Array) -> "PackedRows":
        return dataclasses.replace(self, cells=self.cells.take(rows, axis=0))

    def astype(self, dtype: str, copy: bool = False) -> "PackedRows":
        return dataclasses.replace(self, cast=None if dtype == self.spec.dtype else dtype)

    @property
    def nbytes(self) -> int:
        """The size as stored, not as unpacked."""
        return int(self.cells["size"].sum(dtype=np.int64) + self.cells.nbytes)

    def to_arrow(self) -> pa.Array:
        """The cells' bytes as they are stored, copied into one binary array."""
        cells = self.cells.reshape(-1)
        bounds = np.append(0, np.cumsum(cells["size"], dtype=np.int64))
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(self.holders.gather(cells))]
        binary = pa.Array.from_buffers(pa.large_binary(), len(cells), buffers)
        if self.cells.ndim == 1:
            return binary
        return pa.FixedSizeListArray.from_arrays(binary, self.cells.shape[1])

    def stored_bytes(self) -> Iterator[memoryview]:
        """The cells' bytes as they are stored, a few megabytes at a time."""
        size = max(1, _PIECE_BYTES // self.spec.nbytes)
        for start in range(0, len(self), size):
            yield self.holders.gather(self.cells[start : start + size].reshape(-1)).data

    def compacted(self) -> "PackedRows":
        """A copy in a buffer of its own, so that the larger buffers it came from can be freed."""
        _, bounds, content = self.to_arrow().buffers()
        compact = PackedRows.within(content, np.frombuffer(bounds, np.int64), self.spec)
        return dataclasses.replace(compact, cast=self.cast)

    def unpack(self, out: Array | None = None, threads: int = 1) -> Any:
        """The rows as an array, which is `out` if that is given. Encoded ones stay encoded."""
        if self.spec.encoding:
            return self.to_arrow()
        shape = (len(self), *self.spec.shape)
        rows = np.empty(shape, self.spec.dtype) if out is None or self.cast else out
        as_bytes = rows.reshape(-1).view(np.uint8).reshape(len(self), self.spec.nbytes)
        shares = max(1, min(threads, rows.nbytes // _MIN_BYTES_PER_THREAD))
        bounds = [len(self) * share // shares for share in range(shares + 1)]
        own, *others = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
        pending = [
            _unpacking_pool(os.getpid()).submit(self._unpack, self.cells[part], as_bytes[part])
            for part in others
        ]
        self._unpack(self.cells[own], as_bytes[own])
        for future in pending:
            future.result()
        if self.cast and out is not None:
            out[...] = rows
            return out
        return rows.astype(self.cast) if self.cast else rows

    def _unpack(self, cells: Array, rows: Array) -> None:
        from offline_rl.kernels import lz4

        sizes = cells["size"].astype(np.int64)
        if (sizes == self.spec.nbytes).all():
            self.holders.gather(cells, rows.reshape(-1))
        elif not lz4.decompress(self.holders.gather(cells), sizes, rows):
            raise DataError("A prepared shard was overwritten while it was in use. Run again.")


@functools.cache
def _unpacking_pool(process: int) -> ThreadPoolExecutor:
    """One pool for each process id, since a forked process has none of its parent's threads."""
    return ThreadPoolExecutor(thread_name_prefix="offline-rl-unpack")
