"""One checkpoint on disk: a JSON manifest, and safetensors files that it has checksums of."""

import dataclasses
import hashlib
import json
import os
import posixpath
from typing import Any

import safetensors.torch
from torch import Tensor

from offline_rl.checkpoints import shapes
from offline_rl.checkpoints.shapes import VERSION
from offline_rl.checkpoints.upgrade import upgraded
from offline_rl.core import documents
from offline_rl.core.documents import Versioned
from offline_rl.core.errors import MalformedError, UserError
from offline_rl.data.storage.store import Storage

MANIFEST = "checkpoint.json"
_FORMAT = "offline-rl-checkpoint"
# What reading a missing, cut or altered file can raise.
_SIGNS_OF_DAMAGE = (
    FileNotFoundError,
    ValueError,
    KeyError,
    safetensors.SafetensorError,
)


class DamagedError(UserError):
    """A checkpoint that is not as it was written."""


@dataclasses.dataclass
class Checkpoint:
    """A checkpoint in memory: its manifest, and its tensors by part and name."""

    manifest: dict[str, Any]
    # `policy` is all that acting needs. `learner` is the rest.
    tensors: dict[str, dict[str, Tensor]]

    @property
    def step(self) -> int:
        return int(self.manifest["step"])


def write(checkpoint: Checkpoint, storage: Storage, folder: str) -> None:
    """Writes a checkpoint. Its manifest, which makes it count as one, appears last and whole."""
    contents = _file_contents(checkpoint)
    # On a disk, the folder is written under a hidden name and then renamed.
    target = folder
    if storage.is_local:
        parent, name = posixpath.split(folder)
        target = f"{parent}/.{name}.new"
    try:
        storage.discard_folder(target)
        storage.make_folder(target)
        for file, content in contents.items():
            storage.put(f"{target}/{file}", content)
        if target != folder:
            remove(storage, folder)
            os.rename(target, folder)
    except OSError:
        storage.discard_folder(target)
        raise


def _file_contents(checkpoint: Checkpoint) -> dict[str, bytes]:
    """The checkpoint's files by name, with the manifest last."""
    contents = {
        f"{part}.safetensors": safetensors.torch.save(tensors)
        for part, tensors in checkpoint.tensors.items()
    }
    checksums = {name: _sha256(content) for name, content in contents.items()}
    manifest = {"format": _FORMAT, "version": VERSION, **checkpoint.manifest, "files": checksums}
    manifest["sha256"] = _manifest_checksum(manifest)
    contents[MANIFEST] = json.dumps(manifest, indent=1).encode()
    return contents


def remove(storage: Storage, folder: str) -> None:
    """Deletes the manifest first, so that a half-deleted folder does not count as a checkpoint."""
    storage.remove(f"{folder}/{MANIFEST}")
    storage.discard_folder(folder)


def read(storage: Storage, folder: str, parts: tuple[str, ...]) -> Checkpoint:
    """Reads the manifest and the tensors of `parts`. Raises `DamagedError` if any is not whole."""
    try:
        manifest = _read_manifest(storage, folder)
        tensors = {}
        for part in parts:
            file = f"{part}.safetensors"
            content = storage.read(f"{folder}/{file}")
            if _sha256(content) != manifest["files"][file]:
                raise ValueError(f"{file} does not match its checksum")
            tensors[part] = safetensors.torch.load(content)
    except MalformedError as error:
        raise DamagedError(f"The checkpoint {folder} is damaged: {error}.") from error
    except UserError:
        raise
    except _SIGNS_OF_DAMAGE as error:
        raise DamagedError(f"The checkpoint {folder} is damaged ({error}).") from error
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error}. Mend that, and try again.") from error
    return Checkpoint(manifest, tensors)


def _read_manifest(storage: Storage, folder: str) -> dict[str, Any]:
    manifest = documents.parsed(storage.read(f"{folder}/{MANIFEST}"))
    if documents.checked(Versioned, manifest)["version"] > VERSION:
        raise UserError(
            f"{folder} has checkpoint format version {manifest['version']}, and this release "
            f"reads up to version {VERSION}. Upgrade offline-rl."
        )
    saved_checksum = manifest.pop("sha256")
    if saved_checksum != _manifest_checksum(manifest):
        raise ValueError(f"{MANIFEST} does not match its checksum")
    return dict(documents.checked(shapes.CheckpointManifest, upgraded(manifest)))


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    return _sha256(json.dumps(manifest).encode())


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
