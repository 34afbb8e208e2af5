"""`RunProgress`: a run's progress bar, or a line now and then where there is no terminal."""

import math

from tqdm import tqdm

from offline_rl.core.terminal import say
from offline_rl.training.logs import Record
from offline_rl.training.settings import Settings

_FORMATS = {
    "loss": ".3g",
    "val_accuracy": ".3f",
    "val_mse": ".3g",
    "return_mean": ".1f",
    "samples_per_s": ",.0f",
    "data_wait_share": ".0%",
}


class RunProgress:
    """Shows the latest value of the main metrics."""

    def __init__(self, settings: Settings, first_step: int, shown: bool) -> None:
        self._shown = shown
        self._line_every = settings.checkpoint_every
        self._latest: Record = {}
        total = None if math.isinf(settings.last_step) else settings.last_step
        # With None, tqdm draws only on a terminal.
        disable = None if shown else True
        self._bar = tqdm(total=total, initial=first_step, unit="update", disable=disable)

    def advance_to(self, step: int) -> None:
        self._bar.update(step - self._bar.n)

    def show(self, record: Record) -> None:
        if not self._shown:
            return
        self._latest |= record
        metrics = ", ".join(
            f"{name} {self._latest[name]:{number_format}}"
            for name, number_format in _FORMATS.items()
            if name in self._latest
        )
        self._bar.set_postfix_str(metrics, refresh=False)
        is_milestone = record["step"] % self._line_every == 0 or "return_mean" in record
        if self._bar.disable and is_milestone:
            say(f"step {record['step']}: {metrics}", essential=False)

    def close(self) -> None:
        self._bar.close()
