"""A run's folder, on a disk or at a URI: its checkpoints, and who is writing to it."""

import contextlib
import json
import os
import posixpath
import re
import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import filelock
from fsspec.implementations.local import LocalFileSystem

from offline_rl.checkpoints import checkpoint_files
from offline_rl.checkpoints.checkpoint_files import Checkpoint, DamagedError
from offline_rl.core.errors import TrainingError, UserError, warn
from offline_rl.data.storage.files import PathLike, locate

_LOCK = ".lock"
_LEASE_SECONDS = 120


class RunFolder:
    """Reads and writes a run's checkpoints and JSON files, and keeps other runs out."""

    def __init__(self, path: PathLike) -> None:
        self.name = os.fspath(path).rstrip("/")
        self.filesystem, self.path = locate(path)
        self.is_local = isinstance(self.filesystem, LocalFileSystem)
        self._owner = uuid.uuid4().hex
        self._renewed_at = 0.0

    def checkpoint_path(self, step: int) -> str:
        return f"{self.path}/checkpoints/step-{step:08d}"

    def steps(self) -> list[int]:
        """The steps of the checkpoints that were written to the end, in rising order."""
        steps = []
        for name in self._names_in(f"{self.path}/checkpoints"):
            match = re.fullmatch(r"step-(\d+)", name)
            if match and self._has_manifest(int(match[1])):
                steps.append(int(match[1]))
        return sorted(steps)

    def _has_manifest(self, step: int) -> bool:
        return self.filesystem.exists(f"{self.checkpoint_path(step)}/{checkpoint_files.MANIFEST}")

    def is_empty(self) -> bool:
        """Whether the folder holds nothing but hidden and half-written files."""
        names = self._names_in(self.path)
        return all(name.startswith(".") or name.endswith(".new") for name in names)

    def _names_in(self, folder: str) -> list[str]:
        self.filesystem.invalidate_cache()
        if not self.filesystem.isdir(folder):
            return []
        paths = self.filesystem.ls(folder, detail=False)
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones are named, and left where they are."""
        damage = None
        for step in reversed(self.steps()):
            try:
                checkpoint = checkpoint_files.read(
                    self.filesystem, self.checkpoint_path(step), ("policy", "learner")
                )
            except DamagedError as error:
                if damage is None:
                    damage = error
                continue
            if damage:
                warn(f"{damage} Going on from the one at step {step}.")
            return checkpoint
        if damage:
            raise UserError(f"{damage} No earlier one is whole. Start a new run in another folder.")
        return None

    def save(self, checkpoint: Checkpoint) -> None:
        with self.writing():
            self.renew(now=True)
            checkpoint_files.write(
                checkpoint, self.filesystem, self.checkpoint_path(checkpoint.step)
            )

    def prune(self, up_to: int, last: int, also_keep: Iterable[int]) -> None:
        """Deletes the checkpoints up to step `up_to`, but for the `last` ones and `also_keep`."""
        steps = [step for step in self.steps() if step <= up_to]
        for step in set(steps[:-last]) - set(also_keep):
            checkpoint_files.remove(self.filesystem, self.checkpoint_path(step))

    def read_json(self, name: str) -> Any:
        """The content of a JSON file in the folder, or None if there is no such file."""
        if not self.filesystem.exists(f"{self.path}/{name}"):
            return None
        try:
            return json.loads(self.filesystem.cat_file(f"{self.path}/{name}"))
        except ValueError as error:
            raise UserError(f"{self.name}/{name} is damaged ({error}). Remove it.") from error

    def write_json(self, name: str, value: Any) -> None:
        with self.writing():
            checkpoint_files.put(
                self.filesystem, f"{self.path}/{name}", json.dumps(value, indent=1).encode()
            )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Turns a failure to write into a `TrainingError` that says how to go on."""
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"Cannot write to {self.name}: {error}. Earlier checkpoints are untouched. "
                "Make room or mend the storage, and go on with --resume (resume=True)."
            ) from error

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Claims the folder for this run.

        On a disk the claim is a file lock. Object stores have none, so there it is a lease that
        runs out unless `renew` is called.
        """
        busy = f"Another run is using {self.name}. Stop it, or choose another folder"
        lock = None
        try:
            self.filesystem.makedirs(self.path, exist_ok=True)
            if self.is_local:
                lock = filelock.FileLock(f"{self.path}/{_LOCK}").acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"{busy}.") from None
        except OSError as error:
            raise UserError(f"Cannot use {self.name} as the run's folder: {error}.") from error
        if lock is None and self._read_lease().get("until", 0) > time.time():
            raise UserError(
                f"{busy}. If that run is dead, its claim ends within {_LEASE_SECONDS} s."
            )
        with lock or self._leased():
            yield

    @contextlib.contextmanager
    def _leased(self) -> Iterator[None]:
        self._write_lease(until=time.time() + _LEASE_SECONDS)
        try:
            yield
        finally:
            with contextlib.suppress(OSError, TrainingError):
                self.renew(now=True, seconds=0)

    def renew(self, now: bool = False, seconds: int = _LEASE_SECONDS) -> None:
        """Extends the lease to `seconds` from now, if that is due or `now` is true."""
        is_due = time.time() > self._renewed_at + _LEASE_SECONDS / 4
        if self.is_local or not (now or is_due):
            return
        if self._read_lease().get("owner") != self._owner:
            raise TrainingError(f"Another run has taken over {self.name}, so this one stops.")
        self._renewed_at = time.time()
        self._write_lease(until=self._renewed_at + seconds)

    def _read_lease(self) -> dict[str, Any]:
        return self.read_json(_LOCK) or {}

    def _write_lease(self, until: float) -> None:
        self.write_json(_LOCK, {"owner": self._owner, "until": until})
