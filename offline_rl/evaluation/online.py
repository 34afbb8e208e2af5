"""Evaluates a policy by playing whole episodes in Gymnasium environments."""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.errors import UserError, require_positive, warn
from offline_rl.core.specs import Array, Space, Spaces, squeezed
from offline_rl.data.storage.store import PathLike
from offline_rl.envs import making
from offline_rl.envs.atari_evaluation import AtariEvaluation
from offline_rl.envs.goals import success_of
from offline_rl.envs.making import Env, EnvLike
from offline_rl.evaluation.players import (
    RANDOM,
    Function,
    Player,
    PolicyLike,
    as_player,
    start_episode,
)
from offline_rl.evaluation.rollouts import MOST_AT_ONCE, Rollout, act_on_all, allowed_actions
from offline_rl.evaluation.video import Video
from offline_rl.inference.policy import Policy

# Away from the small seeds that data is usually recorded with.
_FIRST_SEED = 1_000_000
_MOST_STEPS = 100_000
ResetOptions = dict[str, Any] | Sequence[dict[str, Any]] | None


def evaluate(
    policy: PolicyLike,
    env: EnvLike | None = None,
    *,
    episodes: int = 10,
    greedy: bool = True,
    seed: int = 0,
    video: PathLike | None = None,
    max_steps: int = _MOST_STEPS,
    options: ResetOptions = None,
) -> dict[str, Any]:
    """Gives `return_mean`, `return_std`, `returns` and `lengths`.

    Where the environment's `info` has `success` or `is_success`, it adds `successes`, from each
    episode's last step, and their share, `success_rate`. In an Atari game, one action in a thousand
    is random, as in published scores.

    Args:
        policy: A run, a `Policy`, a function of one observation, or `random`.
        env: An id or a factory. The default is the run's own.
        video: A `.gif` or `.mp4` file for the first episode.
        max_steps: Ends an episode that the environment does not.
        options: For the environment's `reset`. The episodes take a list of them in turn.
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
    played = play(player, env, episodes, greedy, seed, video, max_steps, options)
    returns = [float(np.sum(each.rewards)) for each in played]
    result: dict[str, Any] = {
        "return_mean": float(np.mean(returns)),
        "return_std": float(np.std(returns)),
        "returns": returns,
        "lengths": [len(each.rewards) for each in played],
        "greedy": greedy,
    }
    successes = [success_of(each.info) for each in played]
    if any(each is not None for each in successes):
        result["successes"] = list(map(bool, successes))
        result["success_rate"] = float(np.mean(result["successes"]))
    return result


def play(
    player: Player,
    env: EnvLike,
    episodes: int,
    greedy: bool,
    seed: int,
    video: PathLike | None = None,
    max_steps: int = _MOST_STEPS,
    options: ResetOptions = None,
) -> list[Rollout]:
    """Plays whole episodes. A trained policy plays several at once."""
    in_turn = [options] if isinstance(options, dict) else list(options or [{}])
    played: list[Rollout] = []
    with contextlib.ExitStack() as stack:
        film = None if video is None else stack.enter_context(Video(video))
        envs = []
        for index in range(min(episodes, MOST_AT_ONCE) if isinstance(player, Policy) else 1):
            is_filmed = film is not None and index == 0
            rendering = {"render_mode": "rgb_array"} if is_filmed else {}
            made = stack.enter_context(making.create(env, **rendering))
            envs.append(AtariEvaluation(made) if making.is_atari(made) else made)
        if isinstance(player, Policy):
            player = player._new_player()
            _check_policy(player, envs[0])
            player.reset(seed=seed)
        first_seed = _FIRST_SEED * (seed + 1)
        while len(played) < episodes:
            rollouts = [
                Rollout(each, first_seed + number, in_turn[number % len(in_turn)])
                for number, each in zip(range(len(played), episodes), envs, strict=False)
            ]
            if isinstance(player, Policy):
                _play_policy(player, rollouts, greedy, max_steps, film)
            else:
                function = (
                    _random(rollouts[0], first_seed + len(played)) if player == RANDOM else player
                )
                _play_function(function, rollouts[0], max_steps, film)
            played += rollouts
            film = None
    if max(len(each.rewards) for each in played) >= max_steps:
        warn(f"Episodes were cut at {max_steps} steps. Give the environment a time limit.")
    return played


def _random(rollout: Rollout, seed: int) -> Function:
    space = copy.deepcopy(rollout.env.action_space)
    # With the environment's own seed, the actions would be correlated with its random numbers.
    space.seed(seed + _FIRST_SEED // 2)
    return lambda obs: space.sample(allowed_actions(space, obs, rollout.info))


def _play_function(function: Any, rollout: Rollout, max_steps: int, film: Video | None) -> None:
    start_episode(function)
    while rollout.goes_on(max_steps):
        if film is not None:
            film.add(rollout.env)
        rollout.step(_checked_action(function(rollout.obs), rollout))


def _checked_action(action: Any, rollout: Rollout) -> dict[str, Array]:
    """A function's action by column name, if the environment takes it."""
    spaces, action_space = rollout.action_spaces, rollout.env.action_space
    parts = {"action": action} if "action" in spaces else column_names.flatten("action", action)
    with contextlib.suppress(KeyError, TypeError, ValueError):
        columns = {name: np.array(parts[name], np.float64) for name in spaces}
        are_choices = all(space.discrete for space in spaces.values())
        are_numbers = all(np.isfinite(values).all() for values in columns.values())
        are_whole = not any((columns[n] % 1).any() for n in spaces if spaces[n].discrete)
        if (
            are_numbers
            and are_whole
            and (rollout.for_env(columns) in action_space or not are_choices)
        ):
            return columns
    raise UserError(f"The function gave {action!r:.80}, but the environment takes {action_space}.")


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


def _play_policy(
    policy: Policy, rollouts: Sequence[Rollout], greedy: bool, max_steps: int, film: Video | None
) -> None:
    """Plays the episodes to their ends, with one batched call to the policy a step."""
    policy.reset()
    while playing := [i for i, each in enumerate(rollouts) if each.goes_on(max_steps)]:
        if film is not None and playing[0] == 0:
            film.add(rollouts[0].env)
        # Finished episodes stay in the batch, so that each keeps its row of the policy's state.
        actions = act_on_all(policy, rollouts, greedy)
        for index in playing:
            rollouts[index].step({name: rows[index] for name, rows in actions.items()})
