"""`Spells`: how boldly a trained policy explores at each step, online and in `record`."""

import numpy as np

from offline_rl.core.specs import Array

# A policy trained on near-deterministic data samples too narrowly to find better actions. So
# continuous actions, whose range counts as -1 to 1, get up to this much noise.
MOST_NOISE = 0.9
# The noise comes in spells of about this many steps, and this share of the spells have none. Some
# rewards need a steady hand, and an episode that is noisy throughout never earns them.
_SPELL_STEPS, _CALM_SHARE = 30, 0.5


class Spells:
    """For each of `count` environments, `boldness` is its present share of the most noise."""

    def __init__(self, count: int, rng: np.random.Generator) -> None:
        self._count = count
        self._rng = rng
        self.boldness = self._new_boldness()

    def advance(self, has_ended: Array | bool = False) -> None:
        """Moves on by a step. A new episode starts a new spell."""
        is_over = has_ended | (self._rng.random(self._count) < 1 / _SPELL_STEPS)
        self.boldness = np.where(is_over, self._new_boldness(), self.boldness)

    def _new_boldness(self) -> Array:
        return self._rng.random(self._count) * (self._rng.random(self._count) > _CALM_SHARE)
