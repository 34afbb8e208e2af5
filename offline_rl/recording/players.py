"""Whatever `record` is given as a policy, in one form."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from offline_rl.core import column_names
from offline_rl.core.specs import Spaces
from offline_rl.envs import making
from offline_rl.envs.making import Env


class Player:
    """Plays a greedy policy, or with probability `epsilon` any action that is allowed."""

    def __init__(
        self, env: Env, choose: Callable[[Any, float, Mapping[str, Any]], Any], epsilon: float
    ) -> None:
        self._space, self._choose, self._epsilon = env.action_space, choose, epsilon
        self.spaces: Spaces = making.leaves("action", env.action_space)
        self._discrete = all(space.discrete for space in self.spaces.values())
        widths = [s.bounds[1] - s.bounds[0] + s.discrete for s in self.spaces.values()]
        self._uniform = math.prod(1 / width for width in np.concatenate(widths).tolist() if width)
        self._rng = np.random.default_rng()

    def reset(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._space.seed(seed + 1)

    def __call__(
        self, obs: Any, reward: float, info: Mapping[str, Any]
    ) -> tuple[dict[str, Any], float | None]:
        """The action's parts, and its log-probability where it has one."""
        chosen = None if self._epsilon == 1 else self._parts(self._choose(obs, reward, info))
        explores = chosen is None or self._rng.random() < self._epsilon
        mask = info.get("action_mask", obs.get("action_mask") if isinstance(obs, dict) else None)
        is_masked = mask is not None and isinstance(self._space, spaces.Discrete) and np.any(mask)
        allowed = np.not_equal(mask, 0).astype(np.int8) if is_masked else None
        uniform = self._uniform if allowed is None else 1 / int(allowed.sum())
        action = self._parts(self._space.sample(allowed)) if explores or chosen is None else chosen
        if not self._discrete:
            # A greedy continuous action has no density.
            return action, math.log(uniform) if chosen is None and uniform else None
        agrees = chosen is not None and all((action[name] == chosen[name]).all() for name in action)
        return action, math.log(self._epsilon * uniform + (1 - self._epsilon) * agrees)

    def _parts(self, action: Any) -> dict[str, Any]:
        parts = (
            column_names.flatten("action", action)
            if isinstance(self._space, spaces.Dict | spaces.Tuple)
            else {"action": action}
        )
        return {
            name: np.array(parts[name], s.dtype).reshape(s.shape) for name, s in self.spaces.items()
        }
