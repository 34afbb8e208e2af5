"""Aggregates the scores of several seeds on several tasks (Agarwal et al. 2021)."""

import math
from collections.abc import Sequence

import numpy as np

from offline_rl.core.specs import Array

_RESAMPLES = 5000


def summary(scores: Sequence[Sequence[float]]) -> dict[str, dict[str, float | None]]:
    """The `median` and the `iqm` of `scores[task][seed]`, with 95% intervals from `low` to `high`.

    The intervals are from a stratified bootstrap, which resamples each task's seeds. If any task
    has only one seed, `low` and `high` are None.
    """
    rng = np.random.default_rng(0)
    drawn = [rng.choice(seeds, (_RESAMPLES, len(seeds))) for seeds in scores]
    result = {}
    for name, statistic in (("median", _median), ("iqm", _interquartile_mean)):
        (value,) = statistic([np.array([seeds], float) for seeds in scores]).tolist()
        low, high = np.quantile(statistic(drawn), [0.025, 0.975]).tolist()
        if min(map(len, scores)) == 1:
            low = high = None
        result[name] = {"value": value, "low": low, "high": high}
    return result


def _median(tasks: Sequence[Array]) -> Array:
    """`[resamples]`: the median of the tasks' mean scores. Each task is `[resamples, seeds]`."""
    return np.asarray(np.median([seeds.mean(1) for seeds in tasks], 0))


def _interquartile_mean(tasks: Sequence[Array]) -> Array:
    """The mean of all runs but the lowest and the highest quarter."""
    runs = np.sort(np.concatenate(tasks, 1))
    quarter = math.floor(runs.shape[1] / 4)
    return np.asarray(runs[:, quarter : runs.shape[1] - quarter].mean(1))
