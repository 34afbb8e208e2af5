"""NumPy's archives and folders of arrays: plain, or OGBench's, Dreamer's, ExORL's, imitation's."""

import collections
import contextlib
import dataclasses
import functools
import math
import operator
import os
import posixpath
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from offline_rl.core import limits, memory
from offline_rl.core.errors import DataError, MalformedError, require_choice
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats import array_families, named_arrays
from offline_rl.data.formats.base import Format, zipped
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import ZIP, File

NPY_MAGIC = b"\x93NUMPY"
# NumPy parses a header with `ast`, which in Python 3.11 can fail if two threads use it at once.
_parsing_header = threading.Lock()


class NPZ(Format):
    name = "npz"
    options = named_arrays.OPTIONS

    def detect(self, file: File, head: bytes) -> bool:
        return head.startswith(NPY_MAGIC) or (head.startswith(ZIP) and is_npz(file))

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        if head.startswith(NPY_MAGIC):
            raise DataError(
                f"{file.name} is a single NumPy array, which does not say what its columns are. "
                "Name a folder that holds observations.npy, actions.npy and the others, or load "
                "your arrays and use from_arrays."
            )
        with opened(file) as arrays:
            family = array_families.family_of(arrays, posixpath.basename(file.name))
            if family and "split" in family.options and not _is_in_split(file, options.split):
                reading = Reading(left_out={file.name: "another split"})
                left_out = FileSlice(file.name, family.name, 0, _nothing, whole_episodes=True)
                return [dataclasses.replace(left_out, reading=reading, options=family.options)]
            if family:
                return family.slices(file, opened, arrays, options)
        read = functools.partial(_read, file)
        return [FileSlice(file.name, self.name, file.size, read, self_contained=True)]

    def groups(self, files: Sequence[File]) -> list[dict[str, File]]:
        """The `.npy` files of a folder are one archive."""
        by_folder: dict[str, dict[str, File]] = collections.defaultdict(dict)
        for file in files:
            folder, name = posixpath.split(file.path)
            if name.endswith(".npy"):
                by_folder[folder][name] = file
        return [group for group in by_folder.values() if len(group) > 1]

    def folder_slices(self, files: Mapping[str, File], options: ReadOptions) -> list[FileSlice]:
        first = next(iter(files.values()))
        size = sum(file.size for file in files.values())
        folder = dataclasses.replace(first, name=posixpath.dirname(first.name) or ".", size=size)
        read = functools.partial(_read_folder, folder, files)
        return [FileSlice(folder.name, "npy", size, read, self_contained=True)]


def _is_in_split(file: File, split: str | None) -> bool:
    """OGBench keeps `NAME-val.npz` beside `NAME.npz`. A file that the user named is read."""
    require_choice("split", split, None, "train", "val")
    if split is None and not file.is_in_folder:
        return True
    return file.name.endswith("-val.npz") == (split == "val")


def _nothing(options: ReadOptions) -> Iterator[Block]:
    yield from ()


def _read(file: File, options: ReadOptions) -> Iterator[Block]:
    with opened(file, options.budget) as arrays:
        yield from named_arrays.read(file, arrays, operator.getitem, options)


def _read_folder(folder: File, files: Mapping[str, File], options: ReadOptions) -> Iterator[Block]:
    with contextlib.ExitStack() as stack:
        arrays = {}
        for name, file in files.items():
            with parsing(file.name, "a whole NumPy array"):
                array = _stored(name, stack.enter_context(file.open()), options.budget, stack)
            arrays[array.name] = array
        yield from named_arrays.read(folder, arrays, operator.getitem, options)


@dataclasses.dataclass
class StoredArray:
    """An array that is read when it is sliced. Reading forwards is fast, even if compressed."""

    name: str
    stream: IO[bytes]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_fortran: bool
    data_offset: int
    # An array in Fortran order is held whole up to this size, and else copied to `spill`'s file.
    most_held: int
    spill: Callable[[], IO[bytes]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_pickled(self) -> bool:
        return self.dtype.hasobject

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        limits.check_picture(self.name, self.shape[1:])
        if not self.shape or (self.is_fortran and self.nbytes <= self.most_held):
            return self._whole[rows]
        start, stop, _ = rows.indices(len(self))
        row_size = math.prod(self.shape[1:])
        if self.is_fortran:
            return self._fortran_rows(start, stop - start)
        flat = self._read(start * row_size, (stop - start) * row_size)
        return flat.reshape(stop - start, *self.shape[1:])

    @functools.cached_property
    def _whole(self) -> Array:
        return self._read(0, math.prod(self.shape)).reshape(self.shape, order="F")

    @functools.cached_property
    def _unpacked(self) -> IO[bytes]:
        """The array's bytes in a plain file, since seeking in a zip means reading it again."""
        file = self.spill()
        self.stream.seek(self.data_offset)
        shutil.copyfileobj(self.stream, file)
        file.flush()
        return file

    def _fortran_rows(self, start: int, count: int) -> Array:
        """Reads `[count, ...]` from a Fortran array, where each component is contiguous in time."""
        runs = np.empty((math.prod(self.shape[1:]), count), self.dtype)
        for number, run in enumerate(runs):
            offset = (number * len(self) + start) * self.dtype.itemsize
            if os.preadv(self._unpacked.fileno(), [run], offset) != run.nbytes:
                raise MalformedError(f"'{self.name}' is cut short")
        return np.ascontiguousarray(runs.reshape(*self.shape[:0:-1], count).T)

    def _read(self, start: int, count: int) -> Array:
        nbytes = count * self.dtype.itemsize
        limits.check_decompressed(self.name, nbytes)
        self.stream.seek(self.data_offset + start * self.dtype.itemsize)
        return np.frombuffer(self.stream.read(nbytes), self.dtype, count).copy()


@contextlib.contextmanager
def opened(file: File, budget: int | None = None) -> Iterator[dict[str, StoredArray]]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(parsing(file.name, "a whole NumPy archive"))
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(file.open())))
        arrays = [
            _stored(member, stack.enter_context(archive.open(member)), budget, stack)
            for member in archive.namelist()
        ]
        yield {array.name: array for array in arrays}


def _stored(
    file_name: str, stream: IO[bytes], budget: int | None, stack: contextlib.ExitStack
) -> StoredArray:
    """The `.npy` stream as a lazy array. `stack` closes any temporary file that it needs."""

    def spill() -> IO[bytes]:
        return stack.enter_context(tempfile.TemporaryFile())

    most_held = limits.DECOMPRESSED_BYTES if budget is None else memory.workspace(budget) // 16
    shape, is_fortran, dtype = _header(stream)
    name = file_name.removesuffix(".npy")
    return StoredArray(name, stream, shape, dtype, is_fortran, stream.tell(), most_held, spill)


def is_npz(file: File) -> bool:
    names = zipped(file)
    return bool(names) and all(name.endswith(".npy") for name in names)


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    is_first_version = np.lib.format.read_magic(stream) == (1, 0)
    with _parsing_header:
        if is_first_version:
            return np.lib.format.read_array_header_1_0(stream)
        return np.lib.format.read_array_header_2_0(stream)
