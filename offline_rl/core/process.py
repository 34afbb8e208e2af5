"""Changes to the whole process that a library call needs, and has to undo."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator


class ProcessChange:
    """A context manager that several threads may be in at once.

    It decorates a generator that makes a change, yields, and undoes it. The first to enter makes
    the change, and the last to leave undoes it.
    """

    def __init__(self, change: Callable[[], Iterator[None]]) -> None:
        self._change = contextlib.contextmanager(change)
        self._undo = contextlib.ExitStack()
        self._users = 0
        # Reentrant, since the garbage collector may close a generator that is inside.
        self._lock = threading.RLock()

    @property
    def is_active(self) -> bool:
        return self._users > 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._change())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


@ProcessChange
def importing() -> Iterator[None]:
    """Pauses the garbage collector, which takes a sixth of the time of importing torch or Numba."""
    was_enabled = gc.isenabled()
    gc.disable()
    yield
    if not gc.get_freeze_count():
        # This moves what was imported to the oldest generation, where it would end up anyway.
        gc.freeze()
        gc.unfreeze()
    if was_enabled:
        gc.enable()
