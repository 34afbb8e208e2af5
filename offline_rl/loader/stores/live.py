"""The stores over an `EpisodeBuffer`, whose contents change."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from offline_rl.core.randomness import mix
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.buffer import EpisodeBuffer
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.samplers import make_sampler
from offline_rl.loader.stores.base import Cursor, Pool, no_samples
from offline_rl.loader.stores.resident import ResidentStore

# The next `add` discards the indices that were worked out ahead, so these are few.
_BATCHES_AHEAD = 4


class LiveStore:
    """A pool for each batch, of what the buffer holds at that moment. It never ends."""

    survives_fork = True

    def __init__(self, buffer: EpisodeBuffer, spec: SampleSpec, batch_size: int) -> None:
        self._buffer = buffer
        self._spec = spec
        self._batch_size = batch_size

    def pools(self, seed: int, passes: int | None, cursor: Cursor) -> Iterator[Pool]:
        arrays = None
        noise_seed = int(mix(seed)[0])
        read_ahead = _BATCHES_AHEAD * self._batch_size
        for position in itertools.count(cursor.get("position", 0), self._batch_size):
            if arrays is not self._buffer._arrays:
                arrays = self._buffer._arrays
                sampler = make_sampler(arrays.entries, self._spec, seed, read_ahead)
            if not len(sampler):
                raise no_samples()
            yield Pool(
                arrays,
                sampler,
                start=position,
                stop=position + self._batch_size,
                noise_seed=noise_seed,
                cursor_at=lambda position: {"position": position},
                builds_ahead=False,
            )

    def samples_per_pass(self) -> int:
        return len(make_sampler(self._buffer._arrays.entries, self._spec, seed=0))

    def identity(self) -> dict[str, Any]:
        return {"store": "a live buffer"}


class SnapshotStore:
    """Copies the buffer for each epoch, since full passes and Targets need fixed episodes."""

    survives_fork = True

    def __init__(self, buffer: EpisodeBuffer, plan: BatchPlan, device: torch.device) -> None:
        self._buffer = buffer
        self._plan = plan
        self._device = device

    def pools(self, seed: int, passes: int | None, cursor: Cursor) -> Iterator[Pool]:
        arrays = self._plan.add_targets(self._buffer._copy())
        self._snapshot = ResidentStore(arrays, self._plan.sample_spec, self._device)
        return self._snapshot.pools(seed, passes, cursor)

    def samples_per_pass(self) -> int:
        return self._snapshot.samples_per_pass()

    def identity(self) -> dict[str, Any]:
        return self._snapshot.identity()
