"""The default discount, which has to see an episode's end coming where that is what costs most."""

import numpy as np

from offline_rl.data.stats import DatasetStats

# In steps, 1 / (1 - gamma). A longer horizon makes values harder to learn.
USUAL_HORIZON, _LONGEST_HORIZON = 100, 1000
# Of an episode's length and its return. Where other things matter as much, as in landing a
# spacecraft, a long horizon costs more than it gains.
_LEAST_CORRELATION = 0.9


def horizon_for(stats: DatasetStats) -> int:
    """Twice the mean episode if lasting longer is what earns more, and otherwise the usual one.

    A robot that is paid for its speed, and looks only a hundred steps ahead, sprints and falls.
    """
    lengths, returns = stats.table["length"], stats.table["return"]
    if not stats.table["terminated"].any() or not np.ptp(lengths) or not np.ptp(returns):
        return USUAL_HORIZON
    if not np.corrcoef(lengths, returns)[0, 1] > _LEAST_CORRELATION:
        return USUAL_HORIZON
    return int(np.clip(round(2 * lengths.mean(), -2), USUAL_HORIZON, _LONGEST_HORIZON))


def gamma_for(horizon: int) -> float:
    return round(1 - 1 / horizon, 4)
