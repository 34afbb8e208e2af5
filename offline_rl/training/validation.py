"""Judges snapshots of a policy: on held-out episodes, and in the environment."""

import collections
import functools
import itertools
import pickle
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import torch

from offline_rl.core import user_code
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.evaluation.online import evaluate
from offline_rl.inference.policy import Policy
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.collation import nested
from offline_rl.loader.samplers import Sampler
from offline_rl.loader.stores import resident
from offline_rl.training.settings import Settings

_VALIDATED_STEPS, _STEPS_AT_ONCE = 4096, 256


@torch.no_grad()
def validate(policy: Policy, arrays: EpisodeArrays, batch_plan: BatchPlan) -> dict[str, float]:
    """On the same steps every time, with no augmentation."""
    if not len(Sampler(arrays, batch_plan.sample_spec, 0)):
        return {}
    size = max(1, _STEPS_AT_ONCE // (batch_plan.sample_spec.seq_len or 1))
    terms = collections.defaultdict(list)
    batches = resident.batches(arrays, batch_plan, size, seed=0, passes=1, augment=False)
    for flat, _ in itertools.islice(batches, _VALIDATED_STEPS // _STEPS_AT_ONCE):
        batch = nested(flat)
        distribution = policy._actor.network(batch)
        found = {
            "nll": -distribution.log_prob(batch["action"]),
            **distribution.agreement(batch["action"]),
        }
        for name, values in found.items():
            terms[f"val_{name}"].append(
                values[batch["mask"]] if batch_plan.sample_spec.seq_len else values
            )
    return {name: float(torch.cat(values).mean()) for name, values in terms.items()}


class Evaluator:
    """Plays episodes at once, or in another process while training goes on."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Which step a run stops at must not depend on timing.
        self._parallel = settings.eval_parallel and settings.stop_return is None
        self._pool: Any = None
        self.pending: dict[int, Future[dict[str, Any]]] = {}

    def start(self, step: int, policy: Policy) -> None:
        play = functools.partial(
            evaluate,
            policy,
            self._settings.env,
            episodes=self._settings.eval_episodes,
            seed=self._settings.seed,
        )
        if not self._parallel:
            self.pending[step] = Future()
            self.pending[step].set_result(play())
            return
        import loky

        self._pool = self._pool or loky.ProcessPoolExecutor(
            1, initializer=user_code.ignore_interrupts
        )
        self.pending[step] = self._pool.submit(_play_elsewhere, user_code.dumps(play))

    def finished(self, wait: bool = False) -> Iterator[dict[str, float]]:
        for step, future in list(self.pending.items()):
            # Training waits rather than let evaluations pile up.
            if not (wait or future.done() or len(self.pending) > 2):
                return
            result = future.result()
            del self.pending[step]
            yield {
                "step": step,
                "return_mean": result["return_mean"],
                "return_std": result["return_std"],
            }

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(kill_workers=True)


def _play_elsewhere(play: bytes) -> Any:
    torch.set_num_threads(1)
    return pickle.loads(play)()
