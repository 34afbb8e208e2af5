"""Damaged records: saying where they are, and skipping them when the user allows it."""

import contextlib
from collections.abc import Iterable, Iterator

from offline_rl.core.errors import (
    DataError,
    MalformedError,
    UserError,
    is_system_fault,
    safe_to_show,
    warn,
)
from offline_rl.data.blocks import Block, ReadWarning
from offline_rl.data.options import ReadOptions

_LONGEST_CAUSE = 300
_USUAL_ADVICE = (
    "Repair or replace the file, or leave bad records out with --skip-bad (skip_bad=True)."
)


class BadRecordError(DataError):
    """Damage at a known place, which `skip_bad` may leave out."""

    def __init__(self, problem: str, advice: str | None = None) -> None:
        super().__init__(problem, advice)
        self.problem = problem
        self.advice = advice or _USUAL_ADVICE

    def __str__(self) -> str:
        return safe_to_show(f"{self.problem}. {self.advice}")


@contextlib.contextmanager
def parsing(place: str, expected: str) -> Iterator[None]:
    """Turns a parser's error into a `BadRecordError` at `place`.

    Parsers raise all kinds of exceptions on damaged input, so every type is caught.
    """
    try:
        yield
    except MalformedError as error:
        raise BadRecordError(f"{place}: {error}") from error
    except UserError:
        raise
    except Exception as error:
        refuse_system_fault(error, place)
        raise BadRecordError(f"{place}: expected {expected} ({_cause(error)})") from error


def refuse_system_fault(error: Exception, place: str) -> None:
    """A full disk or a missing library says nothing about a record, so it is never skipped."""
    if is_system_fault(error):
        raise UserError(
            f"{place}: cannot be read here ({type(error).__name__}: {_cause(error)}). The data "
            "may well be sound. Mend that, and try again."
        ) from error


def skipping(blocks: Iterable[Block], options: ReadOptions) -> Iterator[Block]:
    """Yields blocks until a bad record, and stops. `skip_bad` turns the error into a warning."""
    try:
        yield from blocks
    except BadRecordError as error:
        yield skip_or_raise(error, options)


def skip_or_raise(error: BadRecordError, options: ReadOptions) -> ReadWarning:
    if not options.skip_bad:
        raise error
    return ReadWarning(error.problem, skipped=1)


def _cause(error: Exception) -> str:
    text = f"no {error}" if isinstance(error, KeyError) else str(error) or type(error).__name__
    return " ".join(text.split())[:_LONGEST_CAUSE].rstrip(".")


class WarningLog:
    """Shows each warning once, however often the data is read."""

    def __init__(self, *sources: "WarningLog") -> None:
        """`sources` are the logs of the datasets that this one is joined from."""
        self._sources = sources
        self._own: dict[str, ReadWarning] = {}
        self._skips_reported = 0

    def __iter__(self) -> Iterator[ReadWarning]:
        inherited = [warning for source in self._sources for warning in source]
        return iter(dict.fromkeys([*inherited, *self._own.values()]))

    def __contains__(self, warning: ReadWarning) -> bool:
        return warning.message in self._own or any(warning in log for log in self._sources)

    @property
    def skipped(self) -> int:
        return sum(warning.skipped for warning in self)

    @property
    def messages(self) -> list[str]:
        """Every warning, with all the skipped records summed up in one line."""
        others = [warning.message for warning in self if not warning.skipped]
        return [self._skipped_message(), *others] if self.skipped else others

    def record(self, warning: ReadWarning) -> None:
        if warning in self:
            return
        self._own[warning.message] = warning
        if not warning.skipped:
            warn(warning.message)

    def report_skipped(self) -> None:
        """Warns of the number of skipped records, if it has grown. Call it after each pass."""
        if self.skipped > self._skips_reported:
            self._skips_reported = self.skipped
            warn(self._skipped_message())

    def _skipped_message(self) -> str:
        first = next(warning.message for warning in self if warning.skipped)
        return f"Skipped {self.skipped} bad records. The first: {first}."
