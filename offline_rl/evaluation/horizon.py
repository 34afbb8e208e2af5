"""`Horizon`: how far a log follows its episodes, so that every estimate can stop there too."""

import numpy as np

from offline_rl.core.specs import Array


class Horizon:
    """For each time step, the chance that an episode which would go on is cut after it.

    It is the Kaplan-Meier estimate. A time limit gives 1 at its last step, and 0 before.
    """

    def __init__(self, lengths: Array, terminated: Array, gamma: float) -> None:
        self.longest = int(lengths.max())
        cut = np.bincount(lengths[~terminated] - 1, minlength=self.longest)
        longer = len(lengths) - np.cumsum(np.bincount(lengths - 1))
        self.cut_chance: Array = cut / np.maximum(1, cut + longer)
        # About how many steps of reward make up a value.
        self.steps = min(1 / max(1 - gamma, 1e-9), self.longest)
        has_limit = self.cut_chance[-1] == 1
        self.most_steps = self.steps if has_limit else 1 / max(1 - gamma, 1e-4)

    def share_lost(self) -> Array:
        """For each time step: the share of the future that lies beyond the cuts.

        A critic needs it to tell the last steps before a time limit. Elsewhere it is near 0.
        """
        decay = 1 - 1 / max(self.steps, 2)
        lost = np.zeros(self.longest + 1)
        for t in reversed(range(self.longest)):
            lost[t] = self.cut_chance[t] + (1 - self.cut_chance[t]) * decay * lost[t + 1]
        return lost[:-1]
