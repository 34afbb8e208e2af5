"""The store for data in memory or in mapped shards, which gets a true global shuffle."""

import math
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.samplers import MixtureSampler, Sampler, make_sampler
from offline_rl.loader.step_reader import CPU
from offline_rl.loader.stores.base import Cursor, Pool, no_samples

# The share of a GPU's free memory that the data may take.
_GPU_SHARE = 0.6
_WIDE_ROW_BYTES = 1024


class ResidentStore:
    """One pool that holds everything. Its cursor counts the samples given so far."""

    survives_fork = True

    def __init__(
        self, arrays: EpisodeArrays, spec: SampleSpec, device: torch.device = CPU, sharers: int = 1
    ) -> None:
        """`sharers` is the number of learners on this device."""
        self._spec = spec
        self._arrays = _on_device(arrays, device) if _fits(arrays, device, sharers) else arrays

    def pools(self, seed: int, passes: int | None, cursor: Cursor) -> Iterator[Pool]:
        sampler = self._sampler(seed)
        if not len(sampler):
            raise no_samples()
        # A run that was streamed until now has no position, and goes on at its next pass.
        next_pass = cursor.get("pass", -1) + 1
        yield Pool(
            self._arrays,
            sampler,
            start=cursor.get("position", next_pass * len(sampler)),
            stop=math.inf if passes is None else passes * len(sampler),
            noise_seed=int(mix(seed)[0]),
            cursor_at=lambda position: {"position": position},
        )

    def samples_per_pass(self) -> int:
        return len(self._sampler(seed=0))

    def identity(self) -> dict[str, Any]:
        mixture = self._arrays.mixture
        lengths = np.ascontiguousarray(self._arrays.entries["count"])
        return {
            "store": "in memory",
            "steps": self._arrays.steps,
            "checksum of episode lengths": zlib.crc32(lengths.data),
            "shares of the mix": mixture.shares if mixture else None,
        }

    def _sampler(self, seed: int) -> Sampler:
        if self._arrays.mixture:
            return MixtureSampler(self._arrays.entries, self._arrays.mixture, self._spec, seed)
        return make_sampler(self._arrays.entries, self._spec, seed)


def _fits(arrays: EpisodeArrays, device: torch.device, sharers: int) -> bool:
    if not all(isinstance(column, np.ndarray) for column in arrays.columns.values()):
        return False
    if device.type != "cuda":
        return True
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return arrays.nbytes < _GPU_SHARE * free_bytes / sharers


def _on_device(arrays: EpisodeArrays, device: torch.device) -> EpisodeArrays:
    """On a CPU only wide rows become tensors, since torch gathers those on all its threads."""
    columns = dict(arrays.columns)
    for name, column in columns.items():
        if device.type != "cpu" or column[:1].nbytes >= _WIDE_ROW_BYTES:
            columns[name] = torch.from_numpy(_marked_writable(column)).to(device)
    return arrays.replace(columns=columns)


def _marked_writable(column: Array) -> Array:
    """A view that torch takes without a warning, even of shared memory. It is only ever read."""
    interface = column.__array_interface__ | {"data": (column.ctypes.data, False)}
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=column))
