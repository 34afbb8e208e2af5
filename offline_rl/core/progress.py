"""`Progress` of a slow task: a bar on a terminal, and elsewhere a line now and then."""

import time
from typing import Self

from tqdm import tqdm

from offline_rl.core.terminal import say

_BAR_AFTER_SECONDS, _LINE_EVERY_SECONDS = 1, 10


class Progress:
    """Counts units, such as parts, of a known or unknown `total`, and any steps of data in them."""

    def __init__(self, task: str, unit: str, total: int | None, shown: bool, done: int = 0) -> None:
        self._task = task
        self._of_total = f" {unit}s" if total is None else f" of {total:,} {unit}s"
        self._done = done
        self._steps = 0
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
        self._done += units
        self._steps += steps
        steps_read = f", {self._steps:,} steps" if self._steps else ""
        self._bar.set_postfix_str(steps_read.removeprefix(", "), refresh=False)
        self._bar.update(units)
        is_due = time.monotonic() > self._said_at + _LINE_EVERY_SECONDS
        if self._shown and self._bar.disable and is_due:
            self._said_at = time.monotonic()
            line = f"{self._task}: {self._done:,}{self._of_total}{steps_read}"
            say(line, to_stderr=True, essential=False)

    def close(self) -> None:
        self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
