"""`AtariEvaluation`: the few random actions with which Atari agents are scored."""

from typing import Any

import gymnasium as gym
import numpy as np

# Dopamine's evaluation epsilon, which published offline scores use (Agarwal et al. 2020).
_EPSILON = 0.001
# After this many steps with no new frame the game counts as stuck, and epsilon is raised.
_STUCK_STEPS, _STUCK_EPSILON = 100, 0.1


class AtariEvaluation(gym.Wrapper[Any, Any, Any, Any]):
    """Replaces one action in a thousand by a random one, and more while the game is stuck.

    Breakout waits for FIRE. At the usual rate, a policy that never presses it would idle for 4,000
    steps a life.
    """

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._rng = np.random.default_rng(seed)
        self._seen: set[int] = set()
        self._steps_stuck = 0
        self.action_space.seed(seed)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        epsilon = _STUCK_EPSILON if self._steps_stuck >= _STUCK_STEPS else _EPSILON
        if self._rng.random() < epsilon:
            action = self.action_space.sample()
        outcome = self.env.step(action)
        frame = hash(np.asarray(outcome[0]).tobytes())
        self._steps_stuck = self._steps_stuck + 1 if frame in self._seen else 0
        self._seen.add(frame)
        return outcome
