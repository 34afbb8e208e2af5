"""Records a policy's play as a dataset."""

import collections
import copy
import dataclasses
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import imagecodecs
import numpy as np
import pyarrow as pa
from tqdm import tqdm

from offline_rl.core import column_names, user_code
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError, require_positive, require_within
from offline_rl.core.randomness import below
from offline_rl.core.signals import process_pool
from offline_rl.core.specs import Spaces
from offline_rl.data import writing
from offline_rl.data.dataset import Dataset
from offline_rl.data.opening import read
from offline_rl.data.storage.files import PathLike
from offline_rl.envs import making
from offline_rl.envs.making import Env, EnvLike
from offline_rl.recording.players import Player
from offline_rl.recording.pong_expert import PongExpert

_SHARD_STEPS = 25_000
# An endless episode is cut here, so that memory stays bounded.
_LONGEST_EPISODE = 100_000


def record(
    env: EnvLike,
    out: PathLike,
    *,
    policy: Any = "random",
    steps: int = 10_000,
    epsilon: float = 0.0,
    format: str | None = None,
    layout: str | None = None,
    seed: int = 0,
    workers: int = 1,
    overwrite: bool = False,
) -> Dataset:
    """Plays exactly `steps` steps, writes them to the new folder `out`, and opens that.

    Args:
        policy: `random`, `pong-expert`, a run's folder, a `Policy`, or any function from an
            observation to an action. A `reset()` method is called before each episode.
        epsilon: The share of random actions. Discrete data gets the `action_logp` that follows
            from it, which takes the policy itself to be deterministic.
        format: `parquet`, `json`, `tfrecord` or your own. The default is `tfrecord` for Atari.
        layout: `episodes` or `transitions`, for Atari in `tfrecord`.
        workers: Processes that play at once. The data does not depend on their number.
    """
    require_positive(steps=steps, workers=workers)
    require_within(0, 1, epsilon=epsilon)
    if policy == "random":
        epsilon = 1.0
    session = _Session(env, policy, epsilon, seed)
    with session.env:
        is_atari = hasattr(session.env.unwrapped, "ale")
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

    env_like: EnvLike
    policy: Any
    epsilon: float
    seed: int

    @functools.cached_property
    def env(self) -> Env:
        return making.create(self.env_like)

    @functools.cached_property
    def actor(self) -> Any:
        """A function of the observation, a `Policy`, or `"random"`, which is never asked to act."""
        if callable(self.policy) or self.policy == "random":
            return self.policy
        if self.policy != "pong-expert":
            from offline_rl.inference.loading import as_policy

            return as_policy(self.policy)
        if getattr(self.env.unwrapped, "_game", None) != "pong":
            raise UserError("pong-expert plays Pong only. Use --env ALE/Pong-v5.")
        return PongExpert(self.env.unwrapped.ale)  # type: ignore[attr-defined]

    def _choose(self, obs: Any, reward: float, info: Mapping[str, Any]) -> Any:
        if callable(self.actor):
            return self.actor(obs)
        extras = {name: info[name] for name in self.actor._extra_names if name in info}
        return self.actor.act(obs, reward=reward, **extras)

    def play(self, number: int, max_steps: int) -> Episodes:
        """Plays one episode. Its seed follows from its number, so any process can play it."""
        seed = int(below(2**31 - 2, self.seed, number)[0])
        player = Player(self.env, self._choose, self.epsilon)
        player.reset(seed)
        if hasattr(self.actor, "reset"):
            self.actor.reset()
        buffer = _EpisodeBuffer(making.leaves("obs", self.env.observation_space))

        obs, info = self.env.reset(seed=seed)
        buffer.add_observation(obs)
        reward = 0.0
        terminated = truncated = False
        while not (terminated or truncated):
            action, log_prob = player(obs, reward, info)
            # A copy, since an environment may change its mask in place.
            extras = {"action_logp": log_prob, "action_mask": copy.copy(info.get("action_mask"))}
            obs, env_reward, terminated, truncated, info = self.env.step(_env_action(action))
            reward = float(env_reward)
            buffer.add_observation(obs)
            buffer.add_step({**action, "reward": reward, **extras})
            if buffer.steps == max_steps:
                truncated = True
        return Episodes.single(buffer.columns(), number, bool(terminated), bool(truncated))


class _EpisodeBuffer:
    """Collects copies of one episode's rows, with pictures encoded as PNG."""

    def __init__(self, observation_spaces: Spaces) -> None:
        self.steps = 0
        self._spaces = observation_spaces
        self._rows: dict[str, list[Any]] = collections.defaultdict(list)

    def add_observation(self, obs: Any) -> None:
        for name, value in column_names.flatten("obs", obs).items():
            if name in self._spaces:
                array = np.array(value, self._spaces[name].dtype)
                row = imagecodecs.png_encode(array) if _is_picture(array) else array
                self._rows[name].append(row)

    def add_step(self, values: Mapping[str, Any]) -> None:
        """Adds a row to each column whose value is not None."""
        for name, value in values.items():
            if value is not None:
                self._rows[name].append(np.array(value))
        self.steps += 1

    def columns(self) -> Columns:
        columns: Columns = {}
        for name, rows in self._rows.items():
            if isinstance(rows[0], bytes):
                columns[name] = pa.array(rows, pa.large_binary())
            else:
                columns[name] = np.array(rows)
        return columns


def _env_action(action: Mapping[str, np.ndarray]) -> Any:
    """A copy of the action, nested as the environment takes it."""
    # `[()]` makes a scalar of an array with no axes, and leaves others as they are.
    return column_names.nest("action", {name: value.copy()[()] for name, value in action.items()})


def _is_picture(array: np.ndarray) -> bool:
    is_grey = array.ndim == 2
    is_rgb = array.ndim == 3 and array.shape[2] == 3
    return array.dtype == np.uint8 and (is_grey or is_rgb) and min(array.shape[:2]) >= 32


def _episodes(session: _Session, steps: int, workers: int) -> Iterator[Episodes]:
    """Episodes in the order of their numbers, with exactly `steps` steps in all."""
    remaining = steps

    def max_steps() -> int:
        return min(remaining, _LONGEST_EPISODE)

    played: Iterator[Episodes]
    if workers == 1:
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
    # A fresh copy leaves this process's environment and actor behind.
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
