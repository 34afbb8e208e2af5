"""Records a policy's play as a dataset."""

import collections
import contextlib
import copy
import dataclasses
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from gymnasium.vector import VectorEnv
from tqdm import tqdm

from offline_rl.core import column_names, user_code
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError, require_positive, require_within
from offline_rl.core.randomness import below
from offline_rl.core.signals import process_pool
from offline_rl.data import writing
from offline_rl.data.dataset import Dataset
from offline_rl.data.opening import read
from offline_rl.data.storage.store import PathLike
from offline_rl.envs import making
from offline_rl.envs.making import EnvLike
from offline_rl.recording import vector
from offline_rl.recording.breakout_expert import BreakoutExpert
from offline_rl.recording.episode import LONGEST_EPISODE, RecordedEpisode
from offline_rl.recording.players import Player
from offline_rl.recording.pong_expert import PongExpert
from offline_rl.recording.spells import MOST_NOISE

_EXPERTS = {"pong-expert": PongExpert, "breakout-expert": BreakoutExpert}
_SHARD_STEPS = 25_000


def record(
    env: EnvLike | Callable[[], VectorEnv] | VectorEnv,
    out: PathLike,
    *,
    policy: Any = "random",
    steps: int = 10_000,
    epsilon: float = 0.0,
    greedy: bool = True,
    noise: float = MOST_NOISE,
    format: str | None = None,
    layout: str | None = None,
    seed: int = 0,
    workers: int = 1,
    overwrite: bool = False,
) -> Dataset:
    """Plays exactly `steps` steps, writes them to the new folder `out`, and opens that.

    Args:
        env: An id, or a function that makes an environment, or a Gymnasium vector environment.
        policy: `random`, `pong-expert`, `breakout-expert`, a run's folder, a `Policy`, or any
            function from one observation to an action. Its `reset()` is called before each episode.
        epsilon: The share of random actions. Discrete data gets the `action_logp` that follows
            from it, which takes a function to be deterministic.
        greedy: False samples a trained policy's actions, and logs their `action_logp`. Such play
            has the variety that the next round of training learns from.
        noise: The most noise that sampled continuous actions get, in spells, as a share of half
            their range. With 0 they come from the policy's own distribution.
        format: `parquet`, `json`, `tfrecord` or your own. The default is `tfrecord` for Atari.
        layout: `episodes` or `transitions`, for Atari in `tfrecord`.
        workers: Processes that play at once. The data does not depend on their number.
    """
    require_positive(steps=steps, workers=workers)
    require_within(0, 1, epsilon=epsilon, noise=noise)
    if policy == "random":
        epsilon = 1.0
    session = _Session(env, policy, epsilon, greedy, noise, seed)
    with contextlib.ExitStack() as cleanup:
        # An environment that the user made is theirs to close.
        if session.env is not env:
            cleanup.enter_context(contextlib.closing(session.env))
        is_atari = making.is_atari(session.env)
        default_format = "tfrecord" if is_atari or layout else "parquet"
        writing.write(
            _episodes(session, steps, workers),
            out,
            format=format or default_format,
            layout=layout,
            spaces=making.spaces_of(session.env),
            overwrite=overwrite,
            shard_steps=_SHARD_STEPS if is_atari else None,
        )
    return read(out)


@dataclasses.dataclass
class _Session:
    """Plays episodes. Each process makes its own environment and actor, on first use."""

    env_like: Any
    policy: Any
    epsilon: float
    greedy: bool
    noise: float
    seed: int

    @functools.cached_property
    def env(self) -> Any:
        is_made = isinstance(self.env_like, VectorEnv)
        return self.env_like if is_made else making.create(self.env_like)

    @functools.cached_property
    def actor(self) -> Any:
        """A function of the observation, a `Policy`, or `"random"`, which is never asked to act."""
        if callable(self.policy) or self.policy == "random":
            return self.policy
        if not (isinstance(self.policy, str) and self.policy in _EXPERTS):
            from offline_rl.inference.loading import as_policy

            return as_policy(self.policy)
        game = self.policy.removesuffix("-expert").title()
        if getattr(self.env.unwrapped, "_game", None) != game.lower():
            raise UserError(f"{self.policy} plays {game} only. Use --env ALE/{game}-v5.")
        return _EXPERTS[self.policy](self.env.unwrapped.ale)

    def play(self, number: int, max_steps: int) -> Episodes:
        """Plays one episode. Its seed follows from its number, so any process can play it."""
        seed = int(below(2**31 - 2, self.seed, number)[0])
        player = Player(self.env.action_space, self.actor, self.epsilon, self.greedy, self.noise)
        player.reset(seed)
        obs, info = self.env.reset(seed=seed)
        episode = RecordedEpisode(making.leaves("obs", self.env.observation_space), obs)
        reward = 0.0
        terminated = truncated = False
        while not (terminated or truncated or episode.steps == max_steps):
            decision = player(obs, reward, info)
            episode.add_decision(decision, info)
            obs, env_reward, terminated, truncated, info = self.env.step(decision.for_env())
            reward = float(env_reward)
            episode.add_outcome(obs, reward)
        return episode.finished(number, bool(terminated))

    def sub_env_player(self) -> Player:
        """A player for one environment of a vector. An actor that keeps state is copied."""
        actor = copy.deepcopy(self.actor) if hasattr(self.actor, "reset") else self.actor
        action_space = copy.deepcopy(self.env.single_action_space)
        return Player(action_space, actor, self.epsilon, self.greedy, self.noise)


def _episodes(session: _Session, steps: int, workers: int) -> Iterator[Episodes]:
    """Episodes in the order of their numbers, with exactly `steps` steps in all."""
    remaining = steps

    def max_steps() -> int:
        return min(remaining, LONGEST_EPISODE)

    played: Iterator[Episodes]
    if isinstance(session.env, VectorEnv):
        if workers > 1:
            raise UserError("A vector environment has its own workers. Leave out workers=.")
        played = vector.play(session.env, session.sub_env_player, steps, session.seed)
    elif workers == 1:
        played = (session.play(number, max_steps()) for number in itertools.count())
    else:
        played = _in_processes(session, workers, max_steps)
    with tqdm(total=steps, unit="step", desc="Recording", disable=None) as bar:
        for episode in played:
            yield _truncated(episode, remaining)
            bar.update(min(remaining, episode.steps))
            remaining -= episode.steps
            if remaining <= 0:
                return


def _truncated(episode: Episodes, steps: int) -> Episodes:
    """The episode, cut to at most `steps` steps."""
    if episode.steps <= steps:
        return episode
    columns = {}
    for name, column in episode.columns.items():
        rows = steps + 1 if column_names.root(name) == "obs" else steps
        columns[name] = column[:rows]
    return Episodes.single(columns, int(episode.ids[0]), terminated=False, truncated=True)


def _in_processes(
    session: _Session, workers: int, max_steps: Callable[[], int]
) -> Iterator[Episodes]:
    """Plays episodes in a pool of processes, without end, and yields them in order."""
    # `replace` makes a copy without the cached environment and actor, which must not be pickled.
    pickled = user_code.dumps(dataclasses.replace(session))
    pool = process_pool(workers, {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"})
    pending: collections.deque[Any] = collections.deque()
    try:
        for number in itertools.count():
            pending.append(pool.submit(_play_in_worker, pickled, number, max_steps()))
            if len(pending) > workers:
                yield pending.popleft().result()
    finally:
        pool.shutdown(kill_workers=True)


# A worker unpickles the session once, and so keeps its environment between episodes.
_load_session = functools.lru_cache(1)(pickle.loads)


def _play_in_worker(pickled_session: bytes, number: int, max_steps: int) -> Episodes:
    return _load_session(pickled_session).play(number, max_steps)
