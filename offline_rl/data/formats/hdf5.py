"""HDF5: D4RL's flat arrays, d3rlpy's buffers, TorchRL's rollouts, or a group for each episode."""

import contextlib
import functools
from collections.abc import Iterator

from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.containers import hdf5
from offline_rl.data.formats.base import Format
from offline_rl.data.layouts import named_arrays, npz_families
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File
from offline_rl.data.tables import roles


class HDF5(Format):
    name = "hdf5"

    def detect(self, file: File, head: bytes) -> bool:
        return head.startswith(hdf5.MAGIC)

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        with hdf5.opened(file) as top:
            # V-D4RL aligns its rows as Dreamer does.
            arrays = hdf5.arrays(top) if "step_type" in top else {}
            if family := npz_families.family_of(arrays, file.name):
                return family.slices(file, _opened_arrays, arrays, options)
            if named_arrays.is_d3rlpy_2(top) or "episode_terminals" in top:
                layout = "d3rlpy"
            elif any(roles.role_named(key) for key in top):
                layout = "d4rl"
            else:
                layout = "hdf5"
        read = functools.partial(_read, file)
        return [FileSlice(file.name, layout, file.size, read, self_contained=True)]


@contextlib.contextmanager
def _opened_arrays(file: File, budget: int | None) -> Iterator[npz_families.Arrays]:
    with hdf5.opened(file) as top:
        yield hdf5.arrays(top, budget, file.name)


def _read(file: File, options: ReadOptions) -> Iterator[Block]:
    with _opened_arrays(file, options.budget) as arrays:
        yield from named_arrays.read(file, arrays, hdf5.load, options)
