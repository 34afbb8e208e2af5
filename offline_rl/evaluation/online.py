"""Evaluates a policy by playing whole episodes in Gymnasium environments."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.errors import UserError, require_positive, warn
from offline_rl.core.specs import Array, Space, Spaces, squeezed
from offline_rl.data.storage.store import PathLike
from offline_rl.envs import making
from offline_rl.envs.making import Env, EnvLike
from offline_rl.evaluation.players import (
    RANDOM,
    Function,
    Player,
    PolicyLike,
    as_player,
    start_episode,
)
from offline_rl.evaluation.video import Video
from offline_rl.inference.policy import Policy

_MOST_AT_ONCE = 16
# Away from the small seeds that data is usually recorded with.
_FIRST_SEED = 1_000_000
_MOST_STEPS = 100_000


@dataclasses.dataclass
class _Rollout:
    """One episode in one environment, as far as it has been played."""

    env: Env
    # What the policy reads next, by column name.
    inputs: dict[str, Any]
    rewards: list[float] = dataclasses.field(default_factory=list)
    done: bool = False


def evaluate(
    policy: PolicyLike,
    env: EnvLike | None = None,
    *,
    episodes: int = 10,
    greedy: bool = True,
    seed: int = 0,
    video: PathLike | None = None,
    max_steps: int = _MOST_STEPS,
) -> dict[str, Any]:
    """Gives `return_mean`, `return_std`, `returns` and `lengths`.

    Args:
        policy: A run, a `Policy`, a function of one observation, or `random`.
        env: An id or a factory. The default is the run's own.
        video: A `.gif` or `.mp4` file for the first episode.
        max_steps: Ends an episode that the environment does not.
    """
    require_positive(episodes=episodes, max_steps=max_steps)
    player = as_player(policy)
    if isinstance(player, Policy):
        env = env or making.saved_id(player._env)
        greedy = greedy and player._actor.noise_spec is None
    else:
        greedy = player != RANDOM
    if env is None:
        raise UserError("This policy has no environment of its own. Name one with --env (env=).")
    rewards = play(player, env, episodes, greedy, seed, video, max_steps)
    returns = [float(each.sum()) for each in rewards]
    return {
        "return_mean": float(np.mean(returns)),
        "return_std": float(np.std(returns)),
        "returns": returns,
        "lengths": list(map(len, rewards)),
        "greedy": greedy,
    }


def play(
    player: Player,
    env: EnvLike,
    episodes: int,
    greedy: bool,
    seed: int,
    video: PathLike | None = None,
    max_steps: int = _MOST_STEPS,
) -> list[Array]:
    """The rewards of each episode. A trained policy plays several at once."""
    rewards: list[list[float]] = []
    with contextlib.ExitStack() as stack:
        film = None if video is None else stack.enter_context(Video(video))
        envs = []
        for index in range(min(episodes, _MOST_AT_ONCE) if isinstance(player, Policy) else 1):
            is_filmed = film is not None and index == 0
            options = {"render_mode": "rgb_array"} if is_filmed else {}
            envs.append(stack.enter_context(making.create(env, **options)))
        if isinstance(player, Policy):
            player = player._new_player()
            _check_policy(player, envs[0])
            player.reset(seed=seed)
        for played in range(0, episodes, len(envs)):
            first_seed = _FIRST_SEED * (seed + 1) + played
            if isinstance(player, Policy):
                some = envs[: episodes - played]
                rewards += _play(player, some, first_seed, greedy, max_steps, film)
            else:
                function = _random(envs[0], first_seed) if player == RANDOM else player
                rewards.append(_play_function(function, envs[0], first_seed, max_steps, film))
            film = None
    if max(map(len, rewards)) >= max_steps:
        warn(f"Episodes were cut at {max_steps} steps. Give the environment a time limit.")
    return list(map(np.array, rewards))


def _random(env: Env, seed: int) -> Function:
    space = copy.deepcopy(env.action_space)
    # With the environment's own seed, the actions would follow its random numbers.
    space.seed(seed + _FIRST_SEED // 2)
    return lambda obs: space.sample()


def _play_function(
    function: Any, env: Env, seed: int, max_steps: int, film: Video | None
) -> list[float]:
    start_episode(function)
    obs, _ = env.reset(seed=seed)
    spaces = making.leaves("action", env.action_space)
    rewards: list[float] = []
    is_over = False
    while not is_over and len(rewards) < max_steps:
        if film is not None:
            film.add(env)
        action = _checked_action(function(obs), spaces, env)
        obs, reward, terminated, truncated, _ = env.step(action)
        rewards.append(float(reward))
        is_over = terminated or truncated
    return rewards


def _checked_action(action: Any, spaces: Spaces, env: Env) -> Any:
    """A function's action, in the shapes and types that the environment takes."""
    parts = {"action": action} if "action" in spaces else column_names.flatten("action", action)
    with contextlib.suppress(KeyError, TypeError, ValueError):
        rows = {name: np.array([parts[name]], np.float64) for name in spaces}
        converted = _env_action(rows, 0, spaces)
        are_choices = all(space.discrete for space in spaces.values())
        if converted in env.action_space or not are_choices:
            return converted
    raise UserError(
        f"The function gave {action!r:.80}, but the environment takes {env.action_space}."
    )


def _check_policy(policy: Policy, env: Env) -> None:
    vocabulary = policy._features.labels.get("action")
    if vocabulary is None:
        check_actions(policy._actor.env_spec.actions, making.leaves("action", env.action_space))
        return
    if vocabulary.shape:
        fits = vocabulary.shape == env.action_space.shape
    else:
        fits = all(label in env.action_space for label in vocabulary.labels)
    if not fits:
        raise UserError(
            f"The policy gives {vocabulary}, but the environment takes {env.action_space}. "
            "Check --env."
        )


def check_actions(ours: Spaces, theirs: Spaces) -> None:
    """Raises unless the policy's actions, `ours`, fit the environment's, `theirs`."""
    if set(ours) != set(theirs) or not all(_fits(ours[name], theirs[name]) for name in ours):
        raise UserError(
            f"The policy gives {_describe(ours)}, but the environment takes {_describe(theirs)}. "
            "Check --env."
        )


def _fits(policy_space: Space, env_space: Space) -> bool:
    if policy_space.discrete != env_space.discrete:
        return False
    if squeezed(policy_space.shape) != squeezed(env_space.shape):
        return False
    if not policy_space.discrete:
        return True
    _, policy_high = policy_space.bounds
    _, env_high = env_space.bounds
    return not (policy_high > env_high).any()


def _describe(spaces: Spaces) -> str:
    return "; ".join(f"{name}: {space}" for name, space in spaces.items())


def _play(
    policy: Policy,
    envs: Sequence[Env],
    first_seed: int,
    greedy: bool,
    max_steps: int,
    film: Video | None,
) -> list[list[float]]:
    """Plays one episode in each environment, with one batched call to the policy a step."""
    policy.reset()
    rollouts = []
    for index, env in enumerate(envs):
        obs, info = env.reset(seed=first_seed + index)
        rollouts.append(_Rollout(env, _policy_inputs(policy, obs, info, 0.0)))
    spaces = making.leaves("action", envs[0].action_space)
    while not all(rollout.done for rollout in rollouts):
        if film is not None and not rollouts[0].done:
            film.add(envs[0])
        # Finished episodes stay in the batch, so that each keeps its row of the policy's state.
        actions = _act(policy, [rollout.inputs for rollout in rollouts], greedy)
        for index, rollout in enumerate(rollouts):
            if rollout.done:
                continue
            action = _env_action(actions, index, spaces)
            obs, reward, terminated, truncated, info = rollout.env.step(action)
            rollout.rewards.append(float(reward))
            if terminated or truncated or len(rollout.rewards) >= max_steps:
                rollout.done = True
            else:
                rollout.inputs = _policy_inputs(policy, obs, info, float(reward))
    return [rollout.rewards for rollout in rollouts]


def _act(policy: Policy, inputs: Sequence[Mapping[str, Any]], greedy: bool) -> dict[str, Array]:
    """The actions for several environments' inputs, by column name, each `[environments, ...]`."""
    batch = {name: np.stack([row[name] for row in inputs]) for name in inputs[0]}
    arguments = {root: column_names.nest(root, batch) for root in map(column_names.root, batch)}
    return column_names.flatten("action", policy.act(greedy=greedy, **arguments))


def _env_action(actions: Mapping[str, Array], index: int, spaces: Spaces) -> Any:
    """One row of `actions`, in the structure, shapes and types that the environment takes."""
    components = {}
    for name, space in spaces.items():
        value = actions[name][index].reshape(space.shape).astype(space.dtype)
        # `[()]` makes a scalar of an array with no axes, and leaves others as they are.
        components[name] = value[()]
    return column_names.nest("action", components)


def _policy_inputs(
    policy: Policy, obs: Any, info: Mapping[str, Any], reward: float
) -> dict[str, Any]:
    nested = {"obs": obs, **_extras_from_info(policy, info)}
    return {"reward": reward, **column_names.flatten("", nested)}


def _extras_from_info(policy: Policy, info: Mapping[str, Any]) -> dict[str, Any]:
    """The columns that the policy reads besides the observation and the reward."""
    needed = policy._extra_names
    if absent := needed - set(info):
        raise UserError(
            f"The policy reads {sorted(absent)}, which the environment's info lacks. Add it there."
        )
    return {name: info[name] for name in needed}
