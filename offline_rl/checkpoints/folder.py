"""A run's folder, on a disk or at a URI: its checkpoints, and who is writing to it."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

import filelock

from offline_rl.checkpoints import checkpoint_files, shapes
from offline_rl.checkpoints.checkpoint_files import Checkpoint, DamagedError
from offline_rl.checkpoints.lease import Lease
from offline_rl.checkpoints.upgrade import upgraded
from offline_rl.core import addresses, documents
from offline_rl.core.errors import MalformedError, TrainingError, UserError, warn
from offline_rl.data.storage.failures import StorageError
from offline_rl.data.storage.store import PathLike, locate

CONFIG = "config.json"
METRICS = "metrics.jsonl"
BEST = "best.json"
PLOT = "curves.png"
ONLINE = "online"
# What `Auto` tried and chose: as a page, and as data.
REPORT, RECORD = "report.html", "auto.json"
# In a sweep's folder, which holds runs.
SWEEP = "sweep.json"
_LOCK = ".lock"
# All that a run writes. The configurations are last, since they show that the rest is ours.
_OWN_FOLDERS = ("checkpoints", ONLINE, "pretrained", "tensorboard", "trials")
_OWN_FILES = (METRICS, BEST, PLOT, REPORT, RECORD, CONFIG)


def checkpoint_in(run: str, step: int) -> str:
    """The folder of a step's checkpoint, given the run's path or URI."""
    return addresses.joined(run, f"checkpoints/step-{step:08d}")


def run_of(checkpoint: str) -> str:
    """The inverse of `checkpoint_in`. It is empty for a folder that was moved out of its run."""
    return checkpoint.rpartition("/checkpoints/step-")[0]


def checked_config(saved: Any) -> dict[str, Any]:
    """The content of a `config.json` in today's version. Raises `MalformedError`."""
    return dict(documents.checked(shapes.RunConfig, upgraded(saved)))


class RunFolder:
    """Reads and writes a run's checkpoints and JSON files, and keeps other runs out."""

    def __init__(self, path: PathLike) -> None:
        # The address opens the folder, and the name may be printed and saved.
        self.address = os.fspath(path).rstrip("/")
        self.name = addresses.without_secrets(self.address)
        self.storage, self.path = locate(path)
        self.is_local = self.storage.is_local
        self._lease = Lease(self.storage, f"{self.path}/{_LOCK}", self.name)

    @property
    def absolute_address(self) -> str:
        """The path or the URI, as another process would have to give it."""
        return self.address if "://" in self.address else os.path.abspath(self.address)

    def checkpoint_path(self, step: int) -> str:
        return checkpoint_in(self.path, step)

    def steps(self) -> list[int]:
        """The steps of the checkpoints that were written to the end, in rising order."""
        steps = []
        for name in self.storage.entries(f"{self.path}/checkpoints"):
            match = re.fullmatch(r"step-(\d+)", name)
            if match and self._has_manifest(int(match[1])):
                steps.append(int(match[1]))
        return sorted(steps)

    def _has_manifest(self, step: int) -> bool:
        return self.storage.exists(f"{self.checkpoint_path(step)}/{checkpoint_files.MANIFEST}")

    def is_empty(self) -> bool:
        """Whether the folder holds nothing but hidden and half-written files."""
        names = self.storage.entries(self.path)
        return all(name.startswith(".") or name.endswith(".new") for name in names)

    def remove_run(self) -> None:
        """Deletes what a run has written, and leaves any other files."""
        with self.writing():
            for name in _OWN_FOLDERS:
                self.storage.discard_folder(f"{self.path}/{name}")
            for name in _OWN_FILES:
                if self.storage.exists(f"{self.path}/{name}"):
                    self.storage.remove(f"{self.path}/{name}")

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. Damaged ones are named, and left where they are."""
        damage = None
        for step in reversed(self.steps()):
            try:
                checkpoint = self._read(step)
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

    def _read(self, step: int) -> Checkpoint:
        return checkpoint_files.read(
            self.storage, self.checkpoint_path(step), ("policy", "learner")
        )

    def save(self, checkpoint: Checkpoint) -> None:
        with self.writing():
            if not self.is_local:
                self._lease.check()
            checkpoint_files.write(checkpoint, self.storage, self.checkpoint_path(checkpoint.step))

    def prune(self, up_to: int, last: int, also_keep: Iterable[int]) -> None:
        """Deletes the checkpoints up to step `up_to`, but for the `last` ones and `also_keep`."""
        steps = [step for step in self.steps() if step <= up_to]
        for step in set(steps[:-last]) - set(also_keep):
            checkpoint_files.remove(self.storage, self.checkpoint_path(step))

    def go_back_to(self, step: int) -> Checkpoint:
        """Reads this checkpoint, and removes the later ones."""
        checkpoint = self._read(step)
        for later in self.steps():
            if later > step:
                checkpoint_files.remove(self.storage, self.checkpoint_path(later))
        return checkpoint

    def read_json(self, name: str, shape: Any) -> Any:
        """The content of a JSON file in the folder, or None if there is no such file."""
        try:
            return documents.from_json(shape, self.storage.read(f"{self.path}/{name}"))
        except FileNotFoundError:
            return None
        except MalformedError as error:
            raise self._damaged(name, error) from error

    def read_config(self) -> dict[str, Any] | None:
        """The run's `config.json`, in today's version. None if there is no such file."""
        saved = self.read_json(CONFIG, Any)
        try:
            return None if saved is None else checked_config(saved)
        except MalformedError as error:
            raise self._damaged(CONFIG, error) from error

    def read_metrics(self) -> list[dict[str, float]]:
        """The run's records, in the order that they were logged."""
        path = f"{self.path}/{METRICS}"
        lines = self.storage.read(path).splitlines() if self.storage.exists(path) else []
        records = []
        for number, line in enumerate(lines, 1):
            # A kill may have cut a line short.
            if not line.rstrip().endswith(b"}"):
                continue
            try:
                stored = documents.checked(shapes.Step, documents.from_json(shapes.Metrics, line))
            except MalformedError as error:
                raise self._damaged(METRICS, f"in line {number}, {error}") from error
            records.append(
                {name: math.nan if each is None else each for name, each in stored.items()}
            )
        return records

    def _damaged(self, name: str, problem: object) -> UserError:
        file = addresses.joined(self.name, name)
        return UserError(f"{file} is damaged: {problem}. Repair the file, or remove it.")

    def write_json(self, name: str, value: Any) -> None:
        with self.writing():
            self.storage.put(f"{self.path}/{name}", json.dumps(value, indent=1).encode())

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
        except StorageError as error:
            raise TrainingError(
                f"{error} Earlier checkpoints are untouched: go on with --resume (resume=True)."
            ) from error

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Claims the folder for this run: with a file lock on a disk, and elsewhere a lease."""
        busy = f"Another run is using {self.name}. Stop it, or choose another folder"
        lock = None
        try:
            self.storage.make_folder(self.path)
            if self.is_local:
                lock = filelock.FileLock(f"{self.path}/{_LOCK}").acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(f"{busy}.") from None
        except OSError as error:
            raise UserError(f"Cannot use {self.name} as the run's folder: {error}.") from error
        if lock is None and not self._lease.is_free():
            raise UserError(f"{busy}.")
        with lock or self._lease.held():
            yield
