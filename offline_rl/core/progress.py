"""`Progress` of a slow task: a bar on a terminal, and elsewhere a line now and then."""

import time
from typing import Self

from tqdm import tqdm

from offline_rl.core.terminal import say

_BAR_AFTER_SECONDS, _LINE_EVERY_SECONDS = 1, 10


class Progress:
    """Counts units, such as parts or updates, of a known or unknown `total`."""

    def __init__(self, task: str, unit: str, total: int | None, shown: bool, done: int = 0) -> None:
        self._task = task
        self._of_total = f" {unit}s" if total is None else f" of {total:,} {unit}s"
        self.done = done
        self._steps = 0
        self._note = ""
        self._shown = shown
        self._said_at = time.monotonic()
        # With None, tqdm draws only on a terminal.
        self._bar = tqdm(
            desc=task,
            total=total,
            initial=done,
            unit=unit,
            leave=False,
            delay=_BAR_AFTER_SECONDS,
            disable=None if shown else True,
        )

    def advance(self, units: int = 0, steps: int = 0) -> None:
        """`steps` is the number of steps of data that were read."""
        self.done += units
        if steps:
            self._steps += steps
            self.note(f"{self._steps:,} steps")
        self._bar.update(units)
        is_due = time.monotonic() > self._said_at + _LINE_EVERY_SECONDS
        if self._shown and self._bar.disable and is_due:
            self._said_at = time.monotonic()
            note = self._note and f", {self._note}"
            say(
                f"{self._task}: {self.done:,}{self._of_total}{note}",
                to_stderr=True,
                essential=False,
            )

    def note(self, text: str) -> None:
        """Shows this text beside the count from now on."""
        self._note = text
        self._bar.set_postfix_str(text, refresh=False)

    def say(self, line: str) -> None:
        """Prints a line that stays, above the bar."""
        if self._shown:
            self._said_at = time.monotonic()
            self._bar.clear()
            say(line, essential=False)

    def close(self) -> None:
        self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
