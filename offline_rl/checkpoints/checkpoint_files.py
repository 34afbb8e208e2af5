"""One checkpoint on disk: a JSON manifest, and safetensors files that it has checksums of."""

import dataclasses
import hashlib
import json
import os
import posixpath
from typing import Any

import safetensors.torch
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem
from torch import Tensor

from offline_rl.core.errors import UserError
from offline_rl.data.storage import files

VERSION = 1
MANIFEST = "checkpoint.json"
_FORMAT = "offline-rl-checkpoint"


class DamagedError(UserError):
    """A checkpoint that is not as it was written."""


@dataclasses.dataclass
class Checkpoint:
    manifest: dict[str, Any]
    # `policy` is all that acting needs. `learner` is the rest.
    tensors: dict[str, dict[str, Tensor]]

    @property
    def step(self) -> int:
        return int(self.manifest["step"])


def write(checkpoint: Checkpoint, filesystem: AbstractFileSystem, folder: str) -> None:
    """The manifest is what makes a checkpoint exist, and it appears last, in one step."""
    contents = {
        f"{n}.safetensors": safetensors.torch.save(t) for n, t in checkpoint.tensors.items()
    }
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()}
    manifest = {"format": _FORMAT, "version": VERSION, **checkpoint.manifest, "files": sums}
    manifest["sha256"] = _checksum(manifest)
    contents[MANIFEST] = json.dumps(manifest, indent=1).encode()
    parent, name = posixpath.split(folder)
    target = f"{parent}/.{name}.new" if isinstance(filesystem, LocalFileSystem) else folder
    try:
        files.remove_folder(filesystem, target)
        filesystem.makedirs(target, exist_ok=True)
        for file, content in contents.items():
            put(filesystem, f"{target}/{file}", content)
        if target != folder:
            remove(filesystem, folder)
            os.rename(target, folder)
    except OSError:
        files.remove_folder(filesystem, target)
        raise


def put(filesystem: AbstractFileSystem, path: str, content: bytes) -> None:
    """Replaces a file in one step, as object stores do by themselves."""
    if not isinstance(filesystem, LocalFileSystem):
        filesystem.pipe_file(path, content)
        return
    with open(f"{path}.new", "wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())
    os.replace(f"{path}.new", path)


def remove(filesystem: AbstractFileSystem, folder: str) -> None:
    if filesystem.exists(f"{folder}/{MANIFEST}"):
        filesystem.rm_file(f"{folder}/{MANIFEST}")
    files.remove_folder(filesystem, folder)


def read(filesystem: AbstractFileSystem, folder: str, parts: tuple[str, ...]) -> Checkpoint:
    try:
        manifest = json.loads(filesystem.cat_file(f"{folder}/{MANIFEST}"))
        if manifest["format"] == _FORMAT and manifest["version"] > VERSION:
            raise UserError(
                f"{folder} has checkpoint format version {manifest['version']}, and this release "
                f"reads version {VERSION}. Upgrade offline-rl."
            )
        if manifest.pop("sha256") != _checksum(manifest):
            raise ValueError(f"{MANIFEST} does not match its checksum")
        tensors = {}
        for part in parts:
            content = filesystem.cat_file(f"{folder}/{part}.safetensors")
            if hashlib.sha256(content).hexdigest() != manifest["files"][f"{part}.safetensors"]:
                raise ValueError(f"{part}.safetensors does not match its checksum")
            tensors[part] = safetensors.torch.load(content)
    except UserError:
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        RecursionError,
        safetensors.SafetensorError,
    ) as error:
        raise DamagedError(f"The checkpoint {folder} is damaged ({error}).") from error
    return Checkpoint(manifest, tensors)


def _checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()
