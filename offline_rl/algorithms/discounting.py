"""The default discount, which has to see a costly end coming."""

import math
from typing import NamedTuple

import numpy as np

from offline_rl.data.stats import DatasetStats

# In steps, 1 / (1 - gamma). A longer horizon makes values harder to learn.
USUAL_HORIZON, _LONGEST_HORIZON = 100, 1000
# Of an episode's length and its return. Where other things matter as much, as in landing a
# spacecraft, a long horizon costs more than it gains.
_LEAST_CORRELATION = 0.9
# Fewer episodes would show such a correlation by chance.
_FEWEST_TERMINATED = 8
# A reward is carried over the whole horizon by at most this many TD backups.
_MOST_BACKUPS = 200


class Discounting(NamedTuple):
    """What an algorithm takes for a `gamma`, `n_step` or `expectile` that the user leaves out."""

    gamma: float = 0.99
    n_step: int = 1
    expectile: float = 0.8

    @staticmethod
    def of(horizon: int, has_sequences: bool) -> "Discounting":
        # A recurrent model's TD targets are always of one step.
        n_step = 1 if has_sequences else math.ceil(horizon / _MOST_BACKUPS)
        # Above 0.5, each backup takes some luck for skill, and that adds up over the horizon.
        expectile = 0.5 + (Discounting().expectile - 0.5) * USUAL_HORIZON / horizon
        return Discounting(round(1 - 1 / horizon, 4), n_step, round(expectile, 2))


def horizon_for(stats: DatasetStats) -> int:
    """Twice the mean episode if lasting longer is what earns more, and otherwise the usual one.

    A robot that is paid for its speed, and looks only a hundred steps ahead, sprints and falls.
    """
    lengths, terminated = stats.table["length"], stats.table["terminated"].astype(bool)
    if terminated.sum() < _FEWEST_TERMINATED:
        return USUAL_HORIZON
    # Episodes that reach a time limit are equally long, and say nothing of what an end costs.
    lives, returns = lengths[terminated], stats.table["return"][terminated]
    # Equal lengths, equal returns and infinite ones give NaN.
    with np.errstate(all="ignore"):
        is_about_lasting = np.ptp(lives) and np.corrcoef(lives, returns)[0, 1] > _LEAST_CORRELATION
    if not is_about_lasting:
        return USUAL_HORIZON
    return int(np.clip(round(2 * lengths.mean(), -2), USUAL_HORIZON, _LONGEST_HORIZON))
