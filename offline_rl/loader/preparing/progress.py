"""`PreparingProgress`: a bar on a terminal, and elsewhere a line now and then."""

import time

from tqdm import tqdm

from offline_rl.core.terminal import say

_BAR_AFTER_SECONDS, _LINE_EVERY_SECONDS = 1, 10


class PreparingProgress:
    def __init__(self, parts: int, done: int, shown: bool) -> None:
        self._parts = parts
        self._done = done
        self._steps = 0
        self._shown = shown
        self._said_at = time.monotonic()
        # With None, tqdm draws only on a terminal.
        self._bar = tqdm(
            desc="Preparing",
            total=parts,
            initial=done,
            unit="part",
            leave=False,
            delay=_BAR_AFTER_SECONDS,
            disable=None if shown else True,
        )

    def advance(self, parts: int = 0, steps: int = 0) -> None:
        self._done += parts
        self._steps += steps
        self._bar.set_postfix_str(f"{self._steps:,} steps", refresh=False)
        self._bar.update(parts)
        is_due = time.monotonic() > self._said_at + _LINE_EVERY_SECONDS
        if self._shown and self._bar.disable and is_due:
            self._said_at = time.monotonic()
            line = f"Preparing: {self._done} of {self._parts} parts, {self._steps:,} steps"
            say(line, to_stderr=True, essential=False)

    def close(self) -> None:
        self._bar.close()
