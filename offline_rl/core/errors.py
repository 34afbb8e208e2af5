"""The errors and warnings that reach users."""

import contextlib
import contextvars
import errno
import importlib.util
import math
import warnings
from collections.abc import Iterator, Sequence
from types import ModuleType

from offline_rl.core.addresses import without_secrets
from offline_rl.core.terminal import Lines, lines

# A damaged offset in a file makes the system refuse a seek or a size with one of these.
_ERRNOS_OF_DAMAGE = (None, errno.EINVAL, errno.EOVERFLOW)
_is_muted = contextvars.ContextVar("is_muted", default=False)


def safe_to_show(*messages: object) -> Lines:
    """A line for each message, with no secret of an address and no control character."""
    return lines(without_secrets(str(message)) for message in messages)


class UserError(ValueError):
    """A mistake that the user can fix. The message says what is wrong and what to do.

    Each argument is one line of it.
    """

    def __str__(self) -> str:
        return safe_to_show(*self.args)


class DataError(UserError):
    """Data that cannot be read as it is. The message names the place."""


class MalformedError(DataError):
    """A fault found by code that does not know the place. Its caller adds place and advice."""


class BadRowError(MalformedError):
    """A fault in one row of a column. Whoever knows where the row came from adds the place."""

    def __init__(self, row: int, problem: str, advice: str | None = None) -> None:
        super().__init__(row, problem, advice)
        self.row = row
        self.problem = problem
        # None where repairing or skipping the row is all that can be done.
        self.advice = advice

    def __str__(self) -> str:
        return self.problem

    def at(self, place: str, column: str) -> DataError:
        return DataError(
            f"{place}, column '{column}': {self.problem}. "
            "Repair the file, or leave such episodes out with --skip-bad (skip_bad=True)."
        )


class TrainingError(RuntimeError):
    """A run that could not go on. Its last good checkpoint is left in place."""

    def __str__(self) -> str:
        return safe_to_show(*self.args)


class WorkerLostError(TrainingError):
    """A process died. Starting again may well work."""


class OfflineRLWarning(UserWarning):
    """Something that works, but may not be what the user meant."""


def warn(message: str) -> None:
    if not _is_muted.get():
        warnings.warn(safe_to_show(message), OfflineRLWarning, stacklevel=3)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drops this thread's calls of `warn`. `warnings.catch_warnings` would affect every thread."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def abridged(names: Sequence[str], most: int) -> str:
    """A list for a message, such as `a, b and 3 more`."""
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def is_system_fault(error: BaseException) -> bool:
    """Whether the machine is at fault, with its disk, memory or libraries, and not the data."""
    if isinstance(error, OSError):
        return error.errno not in _ERRNOS_OF_DAMAGE
    return isinstance(error, MemoryError | ImportError)


def require_positive(**settings: float | None) -> None:
    for name, value in settings.items():
        if value is not None and not value > 0:
            raise UserError(f"{name} must be above 0, but is {value!r}.")


def require_within(low: float, high: float, **settings: float) -> None:
    for name, value in settings.items():
        if not low <= value <= high:
            bounds = f"from {low} to {high}" if math.isfinite(high) else f"{low} or more"
            raise UserError(f"{name} must be {bounds}, but is {value!r}.")


def require_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}.")


def require_local(path: object) -> None:
    """For a file that is written with `pathlib`, which would take a URI for a folder's name."""
    if "://" in str(path):
        raise UserError(f"Cannot write to {path}. Name a file on this machine, and copy it there.")


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"This needs the '{extra}' extra ({error}). "
            f'In a clone of offline-rl, run: pip install ".[{extra}]"'
        ) from error


def import_ray() -> None:
    if importlib.util.find_spec("ray") is None:
        raise UserError(
            'This needs Ray, which is not installed. Run: pip install "ray[data,train]"'
        )
