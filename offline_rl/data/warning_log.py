"""`WarningLog`: what reading a dataset has found so far."""

from collections.abc import Iterator

from offline_rl.core.errors import warn
from offline_rl.data.blocks import ReadWarning


class WarningLog:
    """Tells the user of each finding once, however often the data is read."""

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
        """Every finding, with all the skipped records in one line."""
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
