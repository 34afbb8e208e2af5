"""Epsilon-greedy play, with the log-probability of each action taken."""

import math
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Array, Spaces
from offline_rl.envs import making
from offline_rl.evaluation.rollouts import allowed_actions, extras_for
from offline_rl.recording.spells import MOST_NOISE, Spells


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
    """Plays a policy, or with probability `epsilon` any action that is allowed."""

    def __init__(
        self,
        action_space: spaces.Space[Any],
        actor: Any,
        epsilon: float,
        greedy: bool = True,
        noise: float = MOST_NOISE,
    ) -> None:
        """`actor` is a function of the observation, or a `Policy`. At epsilon 1 it is not asked.

        `noise` is the most that is added to sampled continuous actions.
        """
        self._action_space = action_space
        self._actor = actor
        self._epsilon = epsilon
        self._is_trained = not (callable(actor) or isinstance(actor, str))
        if not (greedy or self._is_trained or epsilon == 1):
            raise UserError(
                "Only a trained policy can be sampled. Leave out --sampled (greedy=False)."
            )
        self._greedy = greedy
        self._noise = noise
        self._spaces = making.leaves("action", action_space)
        self._discrete = all(space.discrete for space in self._spaces.values())
        self._uniform_prob = _uniform_prob(self._spaces)
        self._rng = np.random.default_rng()
        self._spells = Spells(1, self._rng)
        self._extras: dict[str, Any] = {}

    def reset(self, seed: int) -> None:
        # The environment's generator has this seed, and exploring must not follow its draws.
        self._rng = np.random.default_rng([seed, 1])
        self._spells = Spells(1, np.random.default_rng([seed, 2]))
        self._action_space.seed(seed + 1)
        self._extras = {}
        if self._is_trained:
            self._actor.reset(seed=seed + 2)
        elif hasattr(self._actor, "reset"):
            self._actor.reset()

    def any_action(self) -> Any:
        """A valid action, for an environment that ignores it because it is resetting."""
        near_zero = {
            name: np.zeros(space.size).clip(*space.bounds) for name, space in self._spaces.items()
        }
        return Decision(self._as_columns(column_names.nest("action", near_zero)), None).for_env()

    def __call__(self, obs: Any, reward: float, info: Mapping[str, Any]) -> Decision:
        own, distribution = (None, None) if self._epsilon == 1 else self._choose(obs, reward, info)
        allowed = allowed_actions(self._action_space, obs, info)
        if own is None or self._rng.random() < self._epsilon:
            action = self._as_columns(self._action_space.sample(allowed))
            if own is not None and self._is_trained:
                self._actor._was_played({name: value[None] for name, value in action.items()})
        else:
            action = own
        uniform_prob = self._uniform_prob if allowed is None else 1 / int(allowed.sum())
        own_prob = 0 if own is None else self._own_prob(action, own, distribution)
        # A random continuous action with no bounds has no density.
        if own_prob is None or (self._epsilon and not uniform_prob):
            return Decision(action, None)
        prob = self._epsilon * uniform_prob + (1 - self._epsilon) * own_prob
        return Decision(action, math.log(max(prob, sys.float_info.min)))

    def _choose(self, obs: Any, reward: float, info: Mapping[str, Any]) -> tuple[Any, Any]:
        """The actor's action by column name, and any distribution that it was drawn from."""
        if not self._is_trained:
            return self._as_columns(self._actor(obs)), None
        policy = self._actor
        extras = self._extras = extras_for(policy, obs, info, self._extras)
        if self._greedy or not policy._actor.has_env_probabilities:
            action = policy.act(obs, reward=reward, greedy=self._greedy, **extras)
            return self._as_columns(action), None
        noise = self._noise * self._spells.boldness.item()
        self._spells.advance()
        action, distribution = policy._sample(obs, reward, extras, added_noise=noise)
        return self._as_columns(action), distribution

    def _own_prob(
        self, action: dict[str, Array], own: dict[str, Array], distribution: Any
    ) -> float | None:
        """The probability, or the density, that the actor gives `action`. None if it is unknown."""
        if distribution is not None:
            return math.exp(self._actor._log_prob(distribution, action))
        is_fixed = self._greedy and not (self._is_trained and self._actor._actor.noise_spec)
        if not (is_fixed and self._discrete):
            return None
        return float(all((action[name] == own[name]).all() for name in action))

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
