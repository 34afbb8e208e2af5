"""Compares players in an environment, on the same seeds, and with a log's own returns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.core.progress import Progress
from offline_rl.core.specs import Array
from offline_rl.data.source import Source
from offline_rl.envs import making
from offline_rl.envs.making import EnvLike
from offline_rl.evaluation.intervals import Estimate
from offline_rl.evaluation.online import play
from offline_rl.evaluation.players import Player
from offline_rl.evaluation.verdicts import Comparison
from offline_rl.inference.policy import Policy

# Rewards whose sizes are all this many times larger, or smaller, are in other units.
_OTHER_UNITS = 5


class _Logged(NamedTuple):
    """A row for each logged episode. The last two are its least and greatest nonzero |reward|."""

    returns: Array
    lengths: Array
    terminated: Array
    smallest: Array
    largest: Array


def own_env(players: Sequence[Player]) -> str:
    envs = {making.saved_id(each._env) for each in players if isinstance(each, Policy)}
    env = envs.pop() if len(envs) == 1 else None
    if env is None:
        raise UserError(
            "These runs share no environment. Give held-out episodes with --data (data=), or name "
            "an environment with --env (env=)."
        )
    return env


def played(
    players: Sequence[Player],
    env: EnvLike,
    source: Source | None,
    episodes: int,
    seed: int,
    greedy: bool,
    progress: bool,
) -> tuple[Comparison, dict[str, Any]]:
    """The comparison, and the other keys of `compare`'s result."""
    rewards = []
    with Progress("Playing", "episode", episodes * len(players), progress) as bar:
        for player in players:
            rollouts = play(player, env, episodes, greedy, seed)
            rewards.append([np.array(each.rewards) for each in rollouts])
            bar.advance(episodes)

    outcome, notes = "total reward per episode", []
    logged = _logged(source) if source else None
    if source and logged is None:
        notes.append("The data has no whole episodes with rewards, so there is no logged baseline.")
    if logged is not None and _is_clipped_atari(logged, env):
        outcome = "total clipped reward per episode"
        notes.append(
            "The log's rewards are clipped to -1, 0 or 1, so the played ones are too. For the "
            "game's own scores, leave out --data."
        )
        rewards = [[np.clip(each, -1, 1) for each in own] for own in rewards]
    if logged is not None and (mismatch := _mismatch(logged, rewards)):
        notes.append(f"There is no logged baseline: {mismatch}.")
        logged = None

    # The log's episodes come after the played ones, so that they pair with none of them.
    is_played = np.arange(episodes + (len(logged.returns) if logged else 0)) < episodes
    returns = [np.array([each.sum() for each in own]) for own in rewards]
    comparison = Comparison(
        estimates=[Estimate.mean_of(own).among(is_played) for own in returns],
        entries=[{} for _ in players],
        logged=logged and Estimate.mean_of(logged.returns).among(~is_played),
    )
    where = env if isinstance(env, str) else "the environment"
    return comparison, {
        "outcome": outcome,
        "method": "played",
        "measure": f"The {outcome}, on the same {episodes:,} seeds in {where}, with 95% intervals.",
        "episodes": episodes,
        "notes": notes,
        "warnings": [],
    }


def _logged(source: Source) -> _Logged | None:
    if "reward" not in source.schema.specs or not source.schema.ordered:
        return None
    return _Logged(*np.concatenate(list(source.map(_of_block)), 1))


def _of_block(block: Episodes) -> Array:
    sizes, starts = np.abs(block.columns["reward"]), block.offsets[:-1]
    smallest = np.minimum.reduceat(np.where(sizes > 0, sizes, np.inf), starts)
    largest = np.maximum.reduceat(sizes, starts)
    return np.stack([block.returns, block.lengths, block.terminated, smallest, largest])


def _is_clipped_atari(logged: _Logged, env: EnvLike) -> bool:
    """RL Unplugged and most Atari loggers keep only the sign of a reward."""
    if logged.largest.max() > 1 or logged.smallest.min() < 1:
        return False
    with making.create(env) as made:
        is_atari = making.is_atari(made)
    return is_atari


def _mismatch(logged: _Logged, rewards: Sequence[Sequence[Array]]) -> str | None:
    """Why the log's returns are not comparable with played ones, or None if they are."""
    episodes = [each for own in rewards for each in own]
    sizes = np.abs(np.concatenate(episodes))
    sizes = sizes[sizes > 0]
    smallest, largest = logged.smallest.min(), logged.largest.max()
    both_pay = len(sizes) and largest
    if both_pay and max(sizes.min() / largest, smallest / sizes.max()) > _OTHER_UNITS:
        return (
            f"its rewards reach {largest:.3g} and the environment's {sizes.max():.3g}, so they are "
            "in other units"
        )
    limit = logged.lengths.max()
    has_limit = ((logged.lengths == limit) & (logged.terminated == 0)).sum() > 1
    longest = max(map(len, episodes))
    # A log with no final observations may have dropped each episode's last step.
    if has_limit and longest > limit + 1:
        return f"its episodes are cut at {limit:,.0f} steps, and played ones last up to {longest:,}"
    return None
