"""What `torch.save` wrote, if that is plain tensors: in a dict, or in a dict for each episode."""

import functools
import operator
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats import named_arrays
from offline_rl.data.formats.base import Format, zipped
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import ZIP, File

WAY_IN_FOR_PICKLES = (
    "If you trust the file, load it yourself, and save its arrays with "
    "orl.from_arrays(obs, actions, rewards, terminated=dones).write('logs')."
)


class PyTorch(Format):
    name = "pytorch"
    options = named_arrays.OPTIONS

    def detect(self, file: File, head: bytes) -> bool:
        return head.startswith(ZIP) and any(name.endswith("/data.pkl") for name in zipped(file))

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        read = functools.partial(_read, file)
        return [FileSlice(file.name, self.name, file.size, read, self_contained=True)]


def _read(file: File, options: ReadOptions) -> Iterator[Block]:
    import torch

    options.require_room(sum(zipped(file).values()), file.name)
    with parsing(file.name, "a whole PyTorch file"):
        try:
            with file.open() as stream:
                content = torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise DataError(
                f"{file.name} holds Python objects besides plain tensors, and loading those could "
                f"run code. {WAY_IN_FOR_PICKLES}"
            ) from error
        arrays = dict(_arrays("", content))
    yield from named_arrays.read(file, arrays, operator.getitem, options)


def _arrays(path: str, content: Any) -> Iterator[tuple[str, Array]]:
    """Flattens nested dicts and lists of tensors into arrays under paths, as in HDF5."""
    import torch

    column_names.check_nesting(path)
    if isinstance(content, list | tuple) and content:
        if all(isinstance(each, Mapping) for each in content):
            content = {f"episode_{number}": each for number, each in enumerate(content)}
        elif all(torch.is_tensor(each) for each in content):
            content = torch.stack(content)
    if isinstance(content, Mapping):
        for key, part in content.items():
            yield from _arrays(f"{path}/{key}" if path else str(key), part)
    elif torch.is_tensor(content):
        # NumPy has no bfloat16.
        tensor = content.float() if content.dtype == torch.bfloat16 else content
        yield path, tensor.numpy(force=True)
    elif content is not None:
        yield path, np.asarray(content)
