"""Plays a trained policy with exploration, in several environments at once, for online training."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from offline_rl.core.episodes import Episodes
from offline_rl.core.randomness import below
from offline_rl.core.specs import Array
from offline_rl.envs import making
from offline_rl.envs.making import Env
from offline_rl.evaluation.rollouts import Rollout, act_on_all
from offline_rl.inference.policy import Policy
from offline_rl.recording.episode import RecordedEpisode
from offline_rl.recording.players import Decision
from offline_rl.recording.spells import MOST_NOISE, Spells

# In the boldest spells, this share of discrete actions is random.
_MOST_RANDOM = 0.15


def explore(
    policy: Policy,
    envs: Sequence[Env],
    steps: range,
    longest: float,
    seed: int,
    first_number: int,
) -> Iterator[Episodes]:
    """Yields episodes as they end, numbered from `first_number`, and cut at `longest` steps.

    It starts new ones until `steps.start` steps are played, and cuts all that are under way at
    `steps.stop`.
    """
    numbers = itertools.count(first_number)
    observation_spaces = making.leaves("obs", envs[0].observation_space)
    rng = np.random.default_rng([seed, first_number])

    def start(env: Env) -> tuple[Rollout, RecordedEpisode]:
        rollout = Rollout(env, int(rng.integers(2**31 - 1)))
        return rollout, RecordedEpisode(observation_spaces, rollout.obs)

    policy.reset(seed=int(below(2**62, seed, first_number)[0]))
    rollouts, episodes = map(list, zip(*map(start, envs), strict=True))
    playing = list(range(len(envs)))
    spells = Spells(len(envs), rng)
    played = 0
    while playing and played < steps.stop:
        actions = _exploring_actions(policy, rollouts, spells.boldness, rng)
        has_ended = np.zeros(len(envs), bool)
        for index in playing[: steps.stop - played]:
            rollout, episode = rollouts[index], episodes[index]
            _step(rollout, episode, {name: rows[index] for name, rows in actions.items()})
            played += 1
            has_ended[index] = not rollout.goes_on(longest)
        for index in np.flatnonzero(has_ended).tolist():
            yield episodes[index].finished(next(numbers), bool(rollouts[index].terminated))
            if played < steps.start:
                rollouts[index], episodes[index] = start(envs[index])
            else:
                playing.remove(index)
        policy.reset(has_ended)
        spells.advance(has_ended)
    for index in playing:
        if episodes[index].steps:
            yield episodes[index].finished(next(numbers), terminated=False)


def _step(rollout: Rollout, episode: RecordedEpisode, action: dict[str, Array]) -> None:
    episode.add_decision(Decision(action, None), rollout.info)
    rollout.step(action)
    episode.add_outcome(rollout.obs, rollout.rewards[-1])


def _exploring_actions(
    policy: Policy, rollouts: Sequence[Rollout], boldness: Array, rng: np.random.Generator
) -> dict[str, Array]:
    actor = policy._actor
    spaces = actor.env_spec.actions
    has_choices = any(space.discrete for space in spaces.values())
    actions = act_on_all(policy, rollouts, greedy=not has_choices)
    # No noise is added to a flow, which samples anyway, or with a mask, which it could violate.
    if actor.noise_spec or "action_mask" in actor.keys:
        return actions
    for name, rows in actions.items():
        low, high = (np.reshape(each, rows.shape[1:]) for each in spaces[name].bounds)
        share = boldness.reshape(-1, *[1] * (rows.ndim - 1))
        if spaces[name].discrete:
            random = rng.integers(low, high, rows.shape, endpoint=True)
            changed = np.where(rng.random(rows.shape) < _MOST_RANDOM * share, random, rows)
        else:
            radius = np.where(np.isfinite(high - low), (high - low) / 2, 1)
            noise = MOST_NOISE * share * radius * rng.normal(size=rows.shape)
            changed = (rows + noise).clip(low, high)
        actions[name] = changed.astype(rows.dtype)
    policy._was_played(actions)
    return actions
