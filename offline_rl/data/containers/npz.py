"""The arrays of a NumPy archive, read a few rows at a time. Nothing is unpickled."""

import contextlib
import dataclasses
import functools
import math
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from offline_rl.core import limits
from offline_rl.core.errors import MalformedError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import parsing
from offline_rl.data.storage.files import File

NPY_MAGIC = b"\x93NUMPY"


@dataclasses.dataclass
class StoredArray:
    """An array that is read when it is sliced. Reading forwards is fast, even if compressed."""

    name: str
    stream: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool
    data_offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        if self.is_fortran or not self.shape:
            return self._whole[rows]
        start, stop, _ = rows.indices(len(self))
        row_size = math.prod(self.shape[1:])
        flat = self._read(start * row_size, (stop - start) * row_size)
        return flat.reshape(stop - start, *self.shape[1:])

    @functools.cached_property
    def _whole(self) -> Array:
        return self._read(0, math.prod(self.shape)).reshape(self.shape, order="F")

    def _read(self, start: int, count: int) -> Array:
        nbytes = count * self.dtype.itemsize
        if nbytes > limits.DECOMPRESSED_BYTES:
            raise MalformedError(
                f"'{self.name}' is past the limit of {limits.DECOMPRESSED_BYTES:,} bytes"
            )
        self.stream.seek(self.data_offset + start * self.dtype.itemsize)
        return np.frombuffer(self.stream.read(nbytes), self.dtype, count).copy()


@contextlib.contextmanager
def opened(file: File) -> Iterator[dict[str, StoredArray]]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(parsing(file.name, "a whole NumPy archive"))
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(file.open())))
        arrays = {}
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            arrays[name] = _stored_array(name, stack.enter_context(archive.open(member)))
        yield arrays


def is_npz(file: File) -> bool:
    with parsing(file.name, "a whole zip archive"), file.open() as stream:
        names = zipfile.ZipFile(stream).namelist()
    return bool(names) and all(name.endswith(".npy") for name in names)


def _stored_array(name: str, stream: IO[bytes]) -> StoredArray:
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    return StoredArray(name, stream, shape, dtype, is_fortran, stream.tell())
