"""`Evaluator`: plays snapshots of the policy in the environment during a run."""

import functools
import pickle
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch

from offline_rl.core import user_code
from offline_rl.core.signals import process_pool
from offline_rl.evaluation.online import evaluate
from offline_rl.inference.policy import Policy
from offline_rl.training.settings import Settings

# Beyond this many, training waits rather than let evaluations pile up.
_MOST_PENDING = 2
_LOGGED = ("return_mean", "return_std", "success_rate")


class Evaluator:
    """Plays episodes while training waits, or in another process while it goes on."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Which step a run stops at must not depend on timing.
        self.is_parallel = settings.eval_parallel and settings.stop_return is None
        self._pool: Any = None
        # By step.
        self.pending: dict[int, Future[dict[str, Any]]] = {}

    def start(self, step: int, policy: Policy) -> None:
        settings = self._settings
        play = functools.partial(
            evaluate, policy, settings.env, episodes=settings.eval_episodes, seed=settings.seed
        )
        if self.is_parallel:
            self._pool = self._pool or process_pool(1)
            self.pending[step] = self._pool.submit(_play_in_worker, user_code.dumps(play))
        else:
            self.pending[step] = Future()
            self.pending[step].set_result(play())

    def finished(self, wait: bool = False) -> Iterator[dict[str, float]]:
        """A record for each evaluation that has ended, in the order that they were started."""
        for step, future in list(self.pending.items()):
            if not (wait or future.done() or len(self.pending) > _MOST_PENDING):
                return
            result = future.result()
            del self.pending[step]
            yield {"step": step} | {name: result[name] for name in _LOGGED if name in result}

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)


def _play_in_worker(pickled_play: bytes) -> Any:
    torch.set_num_threads(1)
    return pickle.loads(pickled_play)()
