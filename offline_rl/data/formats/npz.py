"""NumPy's archives: plain arrays, or those of OGBench, Dreamer, ExORL and imitation."""

import functools
import operator
import posixpath
from collections.abc import Iterator

from offline_rl.core.errors import DataError, require_choice
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.containers import npz
from offline_rl.data.formats.base import Format
from offline_rl.data.layouts import named_arrays, npz_families
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import ZIP, File


class NPZ(Format):
    name = "npz"

    def detect(self, file: File, head: bytes) -> bool:
        return head.startswith(npz.NPY_MAGIC) or (head.startswith(ZIP) and npz.is_npz(file))

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        if head.startswith(npz.NPY_MAGIC):
            raise DataError(
                f"{file.name} is a single NumPy array, which does not say what its columns are. "
                "Load your arrays and use from_arrays, or save them together with "
                "numpy.savez(path, observations=..., actions=..., rewards=..., dones=...)."
            )
        with npz.opened(file) as arrays:
            family = npz_families.family_of(arrays, posixpath.basename(file.name))
            if family and family.name == "ogbench" and not _is_in_split(file, options.split):
                reading = Reading(left_out={file.name: "another split"})
                return [
                    FileSlice(
                        file.name, family.name, 0, _nothing, whole_episodes=True, reading=reading
                    )
                ]
            if family:
                return family.slices(file, npz.opened, arrays, options)
        read = functools.partial(_read, file)
        return [FileSlice(file.name, self.name, file.size, read, self_contained=True)]


def _is_in_split(file: File, split: str | None) -> bool:
    """OGBench keeps `NAME-val.npz` beside `NAME.npz`. A file that the user named is read."""
    require_choice("split", split, None, "train", "val")
    if split is None and not file.is_in_folder:
        return True
    return file.name.endswith("-val.npz") == (split == "val")


def _nothing(options: ReadOptions) -> Iterator[Block]:
    yield from ()


def _read(file: File, options: ReadOptions) -> Iterator[Block]:
    with npz.opened(file, options.budget) as arrays:
        yield from named_arrays.read(file, arrays, operator.getitem, options)
