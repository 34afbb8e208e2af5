"""Chooses among a run's checkpoints, by the metrics that were logged at them."""

import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from offline_rl.training.logs import Record

# A run is overfitted once it has lost this share of what it had gained on held-out episodes.
_LOST_SHARE = 0.6


class Choice(NamedTuple):
    step: int
    metric: str
    value: float


class Selection(NamedTuple):
    """A run's logged `records`, and the steps whose checkpoints are still `saved`."""

    records: Sequence[Record]
    saved: Container[int]
    # Whether the algorithm uses rewards. If so, matching the logged actions is no measure of it.
    improves: bool

    def best(self) -> Choice | None:
        """The checkpoint with the highest return, or with no evaluations the best held-out fit.

        For an algorithm that uses rewards, the latter is the latest one, unless that overfitted.
        """
        if self._series("return_mean"):
            return self._highest("return_mean", sign=1)
        if self.improves:
            latest = (each for each in reversed(self._series("loss")) if each.step in self.saved)
            return self.before_overfitting() or next(latest, None)
        return self._highest("val_nll", sign=-1) or self._highest("val_mse", sign=-1)

    def least_error(self) -> Choice | None:
        return self._highest(self._error_metric, sign=-1)

    def before_overfitting(self) -> Choice | None:
        """The checkpoint with the least held-out error, if the latest is much worse."""
        errors, least = self._series(self._error_metric), self.least_error()
        if least is None or least.step == errors[0].step or self._series("return_mean"):
            return None
        gained, lost = errors[0].value - least.value, errors[-1].value - least.value
        if self.improves and (in_training := self._series("error")):
            # This error also drifts as the critics learn, so only its gap to training counts.
            lost = min(lost, errors[-1].value - in_training[-1].value)
        return least if lost > _LOST_SHARE * gained else None

    @property
    def _error_metric(self) -> str:
        if self.improves:
            return "val_error"
        # A few misses can ruin the likelihood of continuous actions that are otherwise right.
        return "val_mse" if self._series("val_mse") else "val_nll"

    def _series(self, metric: str) -> list[Choice]:
        return [
            Choice(int(record["step"]), metric, record[metric])
            for record in self.records
            if math.isfinite(record.get(metric, math.nan))
        ]

    def _highest(self, metric: str, sign: int) -> Choice | None:
        """The saved checkpoint with the highest `sign * metric`. A tie goes to the later one."""
        saved = [each for each in self._series(metric) if each.step in self.saved]
        return max(saved, key=lambda each: (sign * each.value, each.step), default=None)
