"""`Lease`: keeps other runs out of a folder on an object store, which has no locks."""

import contextlib
import json
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from offline_rl.checkpoints import shapes
from offline_rl.core import documents
from offline_rl.core.errors import MalformedError, TrainingError, warn
from offline_rl.data.storage.failures import StorageError
from offline_rl.data.storage.store import Storage

_LASTS_SECONDS, _RENEWED_EVERY_SECONDS = 30.0, 5.0


class Lease:
    """A file with an owner and an expiry time, which a thread renews while the run lives."""

    def __init__(self, storage: Storage, path: str, folder_name: str) -> None:
        self._storage = storage
        self._path = path
        self._folder_name = folder_name
        self._owner = uuid.uuid4().hex

    def is_free(self) -> bool:
        """Whether no live run holds the lease. Waits until it either expires or is renewed."""
        first = self._read()
        # The wait is capped, since the two machines' clocks may differ.
        remaining = min(first.get("until", 0) - time.time(), 4 * _LASTS_SECONDS)
        if remaining > 0:
            warn(f"Waiting up to {remaining:.0f} s to see if another run uses {self._folder_name}.")
        deadline = time.monotonic() + remaining
        while time.monotonic() < deadline:
            time.sleep(_RENEWED_EVERY_SECONDS / 5)
            if (latest := self._read()) != first:
                return bool(latest.get("until", 0) <= time.time())
        return True

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._write(_LASTS_SECONDS)
        done = threading.Event()
        renewing = threading.Thread(target=self._renew_until, args=(done,), daemon=True)
        renewing.start()
        try:
            yield
        finally:
            done.set()
            renewing.join()
            self._extend(0)

    def check(self) -> None:
        """Raises if another run has taken the lease."""
        if self._read().get("owner") != self._owner:
            raise TrainingError(
                f"Another run has taken over {self._folder_name}, so this one stops."
            )

    def _renew_until(self, done: threading.Event) -> None:
        while not done.wait(_RENEWED_EVERY_SECONDS):
            self._extend(_LASTS_SECONDS)

    def _extend(self, seconds: float) -> None:
        # A lease that is lost meanwhile is noticed before the next checkpoint.
        with contextlib.suppress(OSError, StorageError, TrainingError):
            self.check()
            self._write(seconds)

    def _read(self) -> dict[str, Any]:
        try:
            return dict(documents.from_json(shapes.Claim, self._storage.read(self._path)))
        except (FileNotFoundError, MalformedError):
            return {}

    def _write(self, seconds: float) -> None:
        claim = {"owner": self._owner, "until": time.time() + seconds}
        self._storage.put(self._path, json.dumps(claim).encode())
