"""Records a policy's play as a dataset."""

import collections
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
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError, require_positive, require_within
from offline_rl.core.randomness import below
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
        format: `parquet`, `json` or `tfrecord`. The default is `tfrecord` for Atari.
        layout: `episodes` or `transitions`, for Atari in `tfrecord`.
        workers: Processes that play at once. The data does not depend on their number.
    """
    require_positive(steps=steps, workers=workers)
    require_within(0, 1, epsilon=epsilon)
    session = _Session(env, policy, 1.0 if policy == "random" else epsilon, seed)
    with session.env:
        is_atari = hasattr(session.env.unwrapped, "ale")
        writing.write(
            _episodes(session, steps, workers),
            out,
            format=format or ("tfrecord" if is_atari or layout else "parquet"),
            layout=layout,
            spaces=making.spaces_of(session.env),
            overwrite=overwrite,
            shard_steps=_SHARD_STEPS if is_atari else None,
        )
    return read(out)


@dataclasses.dataclass
class _Session:
    env_like: EnvLike
    policy: Any
    epsilon: float
    seed: int

    @functools.cached_property
    def env(self) -> Env:
        return making.create(self.env_like)

    @functools.cached_property
    def actor(self) -> Any:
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
        return self.actor.act(
            obs,
            reward=reward,
            **{n: v for n, v in info.items() if n not in ("obs", "reward", "greedy")},
        )

    def play(self, number: int, most_steps: int) -> Episodes:
        """Each episode has a seed of its own, so any process can play it."""
        seed = int(below(2**31 - 2, self.seed, number)[0])
        player = Player(self.env, self._choose, self.epsilon)
        player.reset(seed)
        getattr(self.actor, "reset", lambda: None)()
        observed = making.leaves("obs", self.env.observation_space)
        rows: dict[str, list[Any]] = collections.defaultdict(list)

        def keep(obs: Any) -> None:
            for name, value in column_names.flatten("obs", obs).items():
                if name in observed:
                    array = np.array(value, observed[name].dtype)
                    rows[name].append(
                        imagecodecs.png_encode(array) if _is_picture(array) else array
                    )

        (obs, info), reward, terminated, truncated = self.env.reset(seed=seed), 0.0, False, False
        keep(obs)
        while not (terminated or truncated):
            action, log_prob = player(obs, reward, info)
            extras = {"action_logp": log_prob, "action_mask": info.get("action_mask")}
            obs, gain, terminated, truncated, info = self.env.step(
                column_names.nest("action", {n: a.copy()[()] for n, a in action.items()})
            )
            reward = float(gain)
            keep(obs)
            for name, value in {**action, "reward": reward, **extras}.items():
                if value is not None:
                    rows[name].append(np.array(value))
            truncated = truncated or len(rows["reward"]) == most_steps
        columns = {
            n: pa.array(v, pa.large_binary()) if isinstance(v[0], bytes) else np.array(v)
            for n, v in rows.items()
        }
        return Episodes.single(columns, number, bool(terminated), bool(truncated))


def _is_picture(array: np.ndarray) -> bool:
    return (
        array.dtype == np.uint8
        and array.shape[2:] in ((), (3,))
        and array.ndim > 1
        and min(array.shape[:2]) >= 32
    )


def _episodes(session: _Session, steps: int, workers: int) -> Iterator[Episodes]:
    played: Iterator[Episodes]
    with tqdm(total=steps, unit="step", desc="Recording", disable=None) as bar:
        left = steps
        if workers == 1:
            played = (
                session.play(number, min(left, _LONGEST_EPISODE)) for number in itertools.count()
            )
        else:
            played = _in_processes(session, workers, lambda: min(left, _LONGEST_EPISODE))
        for episode in played:
            yield _cut(episode, left)
            bar.update(min(left, episode.steps))
            if (left := left - episode.steps) <= 0:
                return


def _cut(episode: Episodes, steps: int) -> Episodes:
    if episode.steps <= steps:
        return episode
    columns = {n: c[: steps + (column_names.root(n) == "obs")] for n, c in episode.columns.items()}
    return Episodes.single(columns, int(episode.ids[0]), terminated=False, truncated=True)


def _in_processes(
    session: _Session, workers: int, most_steps: Callable[[], int]
) -> Iterator[Episodes]:
    import loky

    packed = user_code.dumps(dataclasses.replace(session))
    pool = loky.ProcessPoolExecutor(
        workers,
        initializer=user_code.ignore_interrupts,
        env={"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
    pending: collections.deque[Any] = collections.deque()
    try:
        for number in itertools.count():
            pending.append(pool.submit(_play_elsewhere, packed, number, most_steps()))
            if len(pending) > workers:
                yield pending.popleft().result()
    finally:
        pool.shutdown(kill_workers=True)


_unpacked = functools.lru_cache(1)(pickle.loads)


def _play_elsewhere(session: bytes, number: int, most_steps: int) -> Episodes:
    return _unpacked(session).play(number, most_steps)
