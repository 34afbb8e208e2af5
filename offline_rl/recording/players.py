"""Epsilon-greedy play, with the log-probability of each action taken."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from offline_rl.core import column_names
from offline_rl.core.specs import Array, Spaces
from offline_rl.envs import making


class Decision(NamedTuple):
    """An action by column name, and its log-probability where it has one."""

    action: dict[str, Array]
    log_prob: float | None

    def for_env(self) -> Any:
        """A copy of the action, nested as the environment takes it."""
        # `[()]` makes a scalar of an array with no axes, and leaves others as they are.
        parts = {name: value.copy()[()] for name, value in self.action.items()}
        return column_names.nest("action", parts)


class Player:
    """Plays a greedy policy, or with probability `epsilon` any action that is allowed."""

    def __init__(self, action_space: spaces.Space[Any], actor: Any, epsilon: float) -> None:
        """`actor` is a function of the observation, or a `Policy`. At epsilon 1 it is not asked."""
        self._action_space = action_space
        self._actor = actor
        self._epsilon = epsilon
        self._spaces = making.leaves("action", action_space)
        self._discrete = all(space.discrete for space in self._spaces.values())
        self._uniform_prob = _uniform_prob(self._spaces)
        self._rng = np.random.default_rng()

    def reset(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._action_space.seed(seed + 1)
        if hasattr(self._actor, "reset"):
            self._actor.reset()

    def any_action(self) -> Any:
        """A valid action, for an environment that ignores it because it is resetting."""
        near_zero = {
            name: np.zeros(space.size).clip(*space.bounds) for name, space in self._spaces.items()
        }
        return Decision(self._as_columns(column_names.nest("action", near_zero)), None).for_env()

    def __call__(self, obs: Any, reward: float, info: Mapping[str, Any]) -> Decision:
        greedy = None
        if self._epsilon != 1:
            greedy = self._as_columns(self._choose(obs, reward, info))
        allowed = self._allowed_actions(obs, info)
        if greedy is None or self._rng.random() < self._epsilon:
            action = self._as_columns(self._action_space.sample(allowed))
        else:
            action = greedy
        return Decision(action, self._log_prob(action, greedy, allowed))

    def _choose(self, obs: Any, reward: float, info: Mapping[str, Any]) -> Any:
        if callable(self._actor):
            return self._actor(obs)
        extras = {name: info[name] for name in self._actor._extra_names if name in info}
        return self._actor.act(obs, reward=reward, **extras)

    def _log_prob(
        self, action: dict[str, Array], greedy: dict[str, Array] | None, allowed: Array | None
    ) -> float | None:
        uniform_prob = self._uniform_prob if allowed is None else 1 / int(allowed.sum())
        if not self._discrete:
            # A greedy continuous action has no density, nor has a random one with no bounds.
            has_density = greedy is None and uniform_prob != 0
            return math.log(uniform_prob) if has_density else None
        prob = self._epsilon * uniform_prob
        if greedy is not None and all((action[name] == greedy[name]).all() for name in action):
            prob += 1 - self._epsilon
        return math.log(prob)

    def _allowed_actions(self, obs: Any, info: Mapping[str, Any]) -> Array | None:
        """The action mask as Gymnasium's `sample` takes it, or None if there is none to apply."""
        mask_in_obs = obs.get("action_mask") if isinstance(obs, dict) else None
        mask = info.get("action_mask", mask_in_obs)
        if mask is None or not isinstance(self._action_space, spaces.Discrete) or not np.any(mask):
            return None
        return np.not_equal(mask, 0).astype(np.int8)

    def _as_columns(self, action: Any) -> dict[str, Array]:
        if isinstance(self._action_space, spaces.Dict | spaces.Tuple):
            components = column_names.flatten("action", action)
        else:
            components = {"action": action}
        return {
            name: np.array(components[name], space.dtype).reshape(space.shape)
            for name, space in self._spaces.items()
        }


def _uniform_prob(action_spaces: Spaces) -> float:
    """The probability, or the density, of an action drawn uniformly from these spaces."""
    widths = []
    for space in action_spaces.values():
        low, high = space.bounds
        widths.append(high - low + 1 if space.discrete else high - low)
    return math.prod(1 / width for width in np.concatenate(widths).tolist() if width)
