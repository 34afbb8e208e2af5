"""The default discount of MARWIL and ReBRAC, which has to see a costly end coming.

IQL and FlowQ keep the usual one: their critics are hopeful, and that adds up over a long horizon.
"""

import math
from typing import NamedTuple

import numpy as np

from offline_rl.data.stats import DatasetStats

# In steps, 1 / (1 - gamma). A longer horizon makes values harder to learn.
USUAL_HORIZON, _LONGEST_HORIZON = 100, 1000
# Of an episode's length and its return. Where other things matter as much, as in landing a
# spacecraft, a long horizon costs more than it gains.
_LEAST_CORRELATION = 0.9
# A reward is carried over the whole horizon by at most this many TD backups.
_MOST_BACKUPS = 200


class Discounting(NamedTuple):
    """What an algorithm takes for a `gamma` or an `n_step` that the user leaves out."""

    gamma: float = 0.99
    n_step: int = 1

    @staticmethod
    def of(horizon: int, has_sequences: bool) -> "Discounting":
        # A recurrent model's TD targets are always of one step.
        n_step = 1 if has_sequences else math.ceil(horizon / _MOST_BACKUPS)
        return Discounting(round(1 - 1 / horizon, 4), n_step)


def horizon_for(stats: DatasetStats) -> int:
    """Twice the mean episode if lasting longer is what earns more, and otherwise the usual one.

    A robot that is paid for its speed, and looks only a hundred steps ahead, sprints and falls.
    """
    lengths, returns = stats.table["length"], stats.table["return"]
    if not stats.table["terminated"].any():
        return USUAL_HORIZON
    # Equal lengths, equal returns and infinite ones give NaN.
    with np.errstate(all="ignore"):
        is_about_lasting = (
            np.ptp(lengths) and np.corrcoef(lengths, returns)[0, 1] > _LEAST_CORRELATION
        )
    if not is_about_lasting:
        return USUAL_HORIZON
    return int(np.clip(round(2 * lengths.mean(), -2), USUAL_HORIZON, _LONGEST_HORIZON))
