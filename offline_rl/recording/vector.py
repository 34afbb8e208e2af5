"""Plays a Gymnasium vector environment, in any of its autoreset modes."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, utils

from offline_rl.core.episodes import Episodes
from offline_rl.core.randomness import below
from offline_rl.envs import making
from offline_rl.recording.episode import LONGEST_EPISODE, RecordedEpisode
from offline_rl.recording.players import Player


@dataclasses.dataclass
class _SubEnv:
    """The state of one environment of the vector. `episode` is None between two episodes."""

    player: Player
    episode: RecordedEpisode | None = None
    last_reward: float = 0.0


def play(
    envs: VectorEnv, new_player: Callable[[], Player], steps: int, seed: int
) -> Iterator[Episodes]:
    """Yields episodes as they end, `steps` steps in all. Steps that only reset do not count."""
    mode = AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
    spaces = making.leaves("obs", envs.single_observation_space)
    sub_envs = [_SubEnv(new_player()) for _ in range(envs.num_envs)]
    started = itertools.count(1)
    ended = itertools.count()
    batch, infos = envs.reset(seed=int(below(2**31 - 2 - envs.num_envs, seed, 0)[0]))
    observations = list(utils.iterate(envs.observation_space, batch))
    # In the default mode, the step after an episode's last one only resets its environment.
    is_resetting = np.zeros(envs.num_envs, bool)

    while steps:
        playing = np.flatnonzero(~is_resetting)[:steps]
        steps -= len(playing)
        actions = [sub_env.player.any_action() for sub_env in sub_envs]
        for index in playing:
            sub_env = sub_envs[index]
            if sub_env.episode is None:
                sub_env.episode = RecordedEpisode(spaces, observations[index])
                sub_env.player.reset(int(below(2**31 - 2, seed, next(started))[0]))
                sub_env.last_reward = 0.0
            info = _info_of(infos, index)
            decision = sub_env.player(observations[index], sub_env.last_reward, info)
            sub_env.episode.add_decision(decision, info)
            actions[index] = decision.for_env()

        batch, rewards, terminated, truncated, infos = envs.step(_batched(envs, actions))
        observations = list(utils.iterate(envs.observation_space, batch))
        is_over = np.logical_or(terminated, truncated)
        for index in playing:
            sub_env = sub_envs[index]
            assert sub_env.episode is not None
            was_reset = is_over[index] and mode is AutoresetMode.SAME_STEP
            obs = infos["final_obs"][index] if was_reset else observations[index]
            sub_env.last_reward = float(rewards[index])
            sub_env.episode.add_outcome(obs, sub_env.last_reward)
            if is_over[index] or sub_env.episode.steps == LONGEST_EPISODE:
                yield sub_env.episode.finished(next(ended), bool(terminated[index]))
                sub_env.episode = None
        if mode is AutoresetMode.NEXT_STEP:
            is_resetting = is_over
        elif mode is AutoresetMode.DISABLED and is_over.any():
            batch, reset_infos = envs.reset(options={"reset_mask": is_over})
            observations = list(utils.iterate(envs.observation_space, batch))
            infos = _merged(infos, reset_infos, is_over)

    for sub_env in sub_envs:
        if sub_env.episode is not None:
            yield sub_env.episode.finished(next(ended), terminated=False)


def _batched(envs: VectorEnv, actions: list[Any]) -> Any:
    space = envs.single_action_space
    batch: Any = utils.create_empty_array(space, envs.num_envs)
    return utils.concatenate(space, actions, batch)


def _info_of(infos: Mapping[str, Any], index: int) -> dict[str, Any]:
    """One environment's values. Beside each `name`, `_name` says which environments have one."""
    info = {}
    for name, values in infos.items():
        has_one = infos.get(f"_{name}")
        if isinstance(values, np.ndarray) and (has_one is None or has_one[index]):
            info[name] = values[index]
    return info


def _merged(infos: dict[str, Any], reset_infos: dict[str, Any], was_reset: Any) -> dict[str, Any]:
    """The reset's values for the environments that were reset, and the step's for the others."""
    merged = dict(infos)
    for name in infos.keys() & reset_infos.keys():
        if isinstance(infos[name], np.ndarray):
            merged[name] = infos[name].copy()
            merged[name][was_reset] = reset_infos[name][was_reset]
    return merged
