"""Plays whole episodes in Gymnasium environments."""

import contextlib
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.errors import UserError, require_positive, warn
from offline_rl.core.specs import Spaces, squeezed
from offline_rl.data.storage.files import PathLike
from offline_rl.envs import making
from offline_rl.envs.making import Env, EnvLike
from offline_rl.evaluation.video import Video
from offline_rl.inference.loading import as_policy
from offline_rl.inference.policy import Policy

_MOST_AT_ONCE = 16
# Away from the small seeds that data is usually recorded with.
_FIRST_SEED = 1_000_000


def evaluate(
    policy: Policy | PathLike,
    env: EnvLike | None = None,
    *,
    episodes: int = 10,
    greedy: bool = True,
    seed: int = 0,
    video: PathLike | None = None,
    max_steps: int = 100_000,
) -> dict[str, Any]:
    """Gives `return_mean`, `return_std`, `returns` and `lengths`.

    Args:
        env: An id or a factory. The default is the run's own.
        video: A `.gif` or `.mp4` file for the first episode.
        max_steps: Ends an episode that the environment does not.
    """
    require_positive(episodes=episodes, max_steps=max_steps)
    player = copy.deepcopy(as_policy(policy))
    env = env or making.saved_id(player._env)
    if env is None:
        raise UserError("This run has no environment of its own. Name one with --env (env=).")
    returns: list[float] = []
    lengths: list[int] = []
    with contextlib.ExitStack() as stack:
        film = None if video is None else stack.enter_context(Video(video))
        options = [
            {"render_mode": "rgb_array"} if film and not n else {}
            for n in range(min(episodes, _MOST_AT_ONCE))
        ]
        envs = [stack.enter_context(making.create(env, **kwargs)) for kwargs in options]
        check_actions(player._actor.env_spec.actions, making.leaves("action", envs[0].action_space))
        player.reset(seed=seed)
        for first in range(0, episodes, len(envs)):
            first_seed = _FIRST_SEED * (seed + 1) + first
            totals, steps = _play(
                player,
                envs[: episodes - first],
                first_seed,
                greedy,
                max_steps,
                None if first else film,
            )
            returns, lengths = returns + totals, lengths + steps
    if max(lengths) >= max_steps:
        warn(f"Episodes were cut at {max_steps} steps. Give the environment a time limit.")
    mean, std = float(np.mean(returns)), float(np.std(returns))
    return {
        "return_mean": mean,
        "return_std": std,
        "returns": returns,
        "lengths": lengths,
        "greedy": greedy,
    }


def check_actions(ours: Spaces, theirs: Spaces) -> None:
    def fits(name: str) -> bool:
        own, other = ours[name], theirs[name]
        same = own.discrete == other.discrete and squeezed(own.shape) == squeezed(other.shape)
        return same and not (own.discrete and (own.bounds[1] > other.bounds[1]).any())

    if set(ours) != set(theirs) or not all(map(fits, ours)):
        given, taken = ("; ".join(f"{n}: {s}" for n, s in each.items()) for each in (ours, theirs))
        raise UserError(
            f"The policy gives {given}, but the environment takes {taken}. Check --env."
        )


def _play(
    policy: Policy, envs: Sequence[Env], seed: int, greedy: bool, max_steps: int, film: Video | None
) -> tuple[list[float], list[int]]:
    """One episode in each environment, in step, with one batched call to the policy a step."""
    policy.reset()
    seen = [_inputs(policy, *env.reset(seed=seed + n), 0.0) for n, env in enumerate(envs)]
    totals, steps, playing = [0.0] * len(envs), [0] * len(envs), set(range(len(envs)))
    spaces = making.leaves("action", envs[0].action_space)
    while playing:
        if film and 0 in playing:
            film.add(envs[0])
        batch = {name: np.stack([each[name] for each in seen]) for name in seen[0]}
        named = {root: column_names.nest(root, batch) for root in map(column_names.root, batch)}
        actions = column_names.flatten("action", policy.act(greedy=greedy, **named))
        for n in sorted(playing):
            action = {
                name: actions[name][n].reshape(s.shape).astype(s.dtype)[()]
                for name, s in spaces.items()
            }
            obs, reward, terminated, truncated, info = envs[n].step(
                column_names.nest("action", action)
            )
            totals[n], steps[n] = totals[n] + float(reward), steps[n] + 1
            if terminated or truncated or steps[n] >= max_steps:
                playing.remove(n)
            else:
                seen[n] = _inputs(policy, obs, info, float(reward))
    return totals, steps


def _inputs(policy: Policy, obs: Any, info: Mapping[str, Any], reward: float) -> dict[str, Any]:
    return {"reward": reward, **column_names.flatten("", {"obs": obs, **extras_for(policy, info)})}


def extras_for(policy: Policy, info: Mapping[str, Any]) -> dict[str, Any]:
    """The extra columns that a policy reads come from the environment's `info`."""
    needed = {column_names.root(name) for name in policy._inputs} - {"obs", "reward"}
    if absent := needed - set(info):
        raise UserError(
            f"The policy reads {sorted(absent)}, which the environment's info lacks. Add it there."
        )
    return {name: info[name] for name in needed}
