"""`Rollout`: one episode under way, and how a policy acts in several of them at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Array
from offline_rl.envs import making
from offline_rl.envs.goals import goal_of
from offline_rl.envs.making import Env
from offline_rl.inference.policy import Policy

MOST_AT_ONCE = 16


class Rollout:
    """Resets the environment, and keeps its latest observation and `info`, and all its rewards."""

    def __init__(self, env: Env, seed: int, options: dict[str, Any] | None = None) -> None:
        self.env = env
        self.action_spaces = making.leaves("action", env.action_space)
        # The options are copied, since some environments pop keys from them.
        given = {"options": dict(options)} if options else {}
        self.obs, self.info = env.reset(seed=seed, **given)
        self.rewards: list[float] = []
        self.terminated = self.truncated = False
        self._extras: dict[str, Any] = {}

    def goes_on(self, max_steps: float) -> bool:
        return not (self.terminated or self.truncated) and len(self.rewards) < max_steps

    def step(self, action: Mapping[str, Array]) -> None:
        """`action` is by column name."""
        outcome = self.env.step(self.for_env(action))
        self.obs, reward, self.terminated, self.truncated, self.info = outcome
        self.rewards.append(float(reward))

    def for_env(self, action: Mapping[str, Array]) -> Any:
        """The action in the structure, shapes and types that the environment takes."""
        components = {}
        for name, space in self.action_spaces.items():
            value = np.reshape(action[name], space.shape).astype(space.dtype)
            # `[()]` makes a scalar of an array with no axes, and leaves others as they are.
            components[name] = value[()]
        return column_names.nest("action", components)

    def inputs_of(self, policy: Policy) -> dict[str, Any]:
        """What the policy reads at this step, by column name."""
        self._extras = extras_for(policy, self.obs, self.info, self._extras)
        reward = self.rewards[-1] if self.rewards else 0.0
        return {"reward": reward, **column_names.flatten("", {"obs": self.obs, **self._extras})}


def extras_for(
    policy: Policy, obs: Any, info: Mapping[str, Any], earlier: Mapping[str, Any]
) -> dict[str, Any]:
    """What `policy.act` takes from a step's `info`. `earlier` has those of the step before."""
    extras = {name: info[name] for name in policy._extra_names & info.keys()}
    if "goal" in policy._actor.conditions:
        extras["goal"] = goal_of(obs, info, earlier.get("goal"))
    if absent := policy._extra_names - extras.keys():
        raise UserError(
            f"The policy reads {sorted(absent)}, which the environment's info lacks. Add it there."
        )
    return extras


def act_on_all(policy: Policy, rollouts: Sequence[Rollout], greedy: bool) -> dict[str, Array]:
    """The policy's actions by column name, each `[rollouts, ...]`."""
    inputs = [rollout.inputs_of(policy) for rollout in rollouts]
    batch = {name: np.stack([row[name] for row in inputs]) for name in inputs[0]}
    arguments = {root: column_names.nest(root, batch) for root in map(column_names.root, batch)}
    return column_names.flatten("action", policy.act(greedy=greedy, **arguments))


def allowed_actions(space: Any, obs: Any, info: Mapping[str, Any]) -> Array | None:
    """The action mask as Gymnasium's `sample` takes it, or None if there is none to apply."""
    mask_in_obs = obs.get("action_mask") if isinstance(obs, dict) else None
    mask = info.get("action_mask", mask_in_obs)
    if mask is None or not isinstance(space, Discrete) or not np.any(mask):
        return None
    return np.not_equal(mask, 0).astype(np.int8)
