"""Turns a sampler's picks into a batch of tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.graph.stage import is_model_input
from offline_rl.core import column_names
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.specs import Array
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.samplers import SampleIndices
from offline_rl.loader.step_reader import CPU, ArrayStepReader, to_device, zero

# By path, such as `obs/arm`. `nested` gives the form that users and losses get.
FlatBatch = dict[str, Tensor]
Batch = dict[str, Any]


def nested(batch: FlatBatch) -> Batch:
    if not any("/" in name for name in batch):
        return batch
    return {
        root: column_names.nest(root, batch)
        for root in dict.fromkeys(map(column_names.root, batch))
    }


class Collator:
    def __init__(self, batch_plan: BatchPlan, device: torch.device = CPU) -> None:
        self._chain, self._device = batch_plan.chain.to(device), device
        self._sample_spec, self._outputs = batch_plan.sample_spec, batch_plan.outputs
        self._inputs = {
            name: key
            for name, key in self._outputs.items()
            if is_model_input(name) or name in ("state_in", "action_mask")
        }

    def __call__(
        self, arrays: EpisodeArrays, picks: SampleIndices, noise_keys: Array | None = None
    ) -> FlatBatch:
        """`noise_keys` has a number for each sample. Without it, nothing is augmented."""
        assemble = self._sequences if self._sample_spec.seq_len else self._transitions
        return assemble(arrays, picks, noise_keys)

    def _transitions(
        self, arrays: EpisodeArrays, picks: SampleIndices, noise: Array | None
    ) -> FlatBatch:
        entries, t, span = picks
        batch = self._read(arrays, entries, t, self._outputs, noise)
        if self._sample_spec.n_step is not None:
            batch |= self._following(arrays, entries, t + span, span, noise)
            batch["n_step"] = self._tensor(span.astype(np.int64))
        if self._sample_spec.n_steps[1] > 1 and "reward" in batch:
            ahead = np.arange(self._sample_spec.n_steps[1])
            steps = t[:, None] + np.minimum(ahead, span[:, None] - 1)
            rewards = self._read(arrays, entries, steps, {"reward": self._outputs["reward"]}, noise)
            weights = np.where(ahead < span[:, None], self._sample_spec.gamma**ahead, 0)
            batch["reward"] = (rewards["reward"] * self._tensor(weights.astype(np.float32))).sum(1)
        if self._sample_spec.last_obs:
            batch |= self._read(arrays, entries, _last_obs(entries), self._inputs, noise, "last_")
        return batch

    def _sequences(
        self, arrays: EpisodeArrays, picks: SampleIndices, noise: Array | None
    ) -> FlatBatch:
        """The slots are, in order: lookback, burn-in, the steps to train on, and padding."""
        entries, first, span = picks
        sample_spec, slots = self._sample_spec, np.arange(self._sample_spec.width)
        t = (np.maximum(first - sample_spec.burn_in, 0) - sample_spec.lookback)[:, None] + slots
        end = (first + span)[:, None]
        real = (t >= 0) & (t < end)
        inside = np.minimum(np.maximum(t, 0), end - 1)
        batch = self._read(arrays, entries, inside, self._outputs, noise)
        if sample_spec.n_step is not None:
            batch |= self._following(arrays, entries, inside + 1, np.ones_like(t), noise)
        for values in batch.values():
            zero(values, ~real)
        batch["mask"] = self._tensor(real & (t >= first[:, None]))
        if sample_spec.last_obs:
            last = _last_obs(entries)
            begin = np.maximum(last - slots[-1], 0)
            window = np.minimum(begin[:, None] + slots, last[:, None])
            batch |= self._read(arrays, entries, window, self._inputs, noise, "last_")
            batch["last_index"] = self._tensor((last - begin).astype(np.int64))
        return batch

    def _following(
        self, arrays: EpisodeArrays, entries: Array, t: Array, span: Array, noise: Array | None
    ) -> FlatBatch:
        own = entries if t.ndim == 1 else entries[:, None]
        discount = self._sample_spec.gamma**span * ~(own["terminated"] & (t == own["length"]))
        # A terminal step may lack its final observation. Its discount is zero, so any row serves.
        batch = self._read(
            arrays, entries, np.minimum(t, _last_obs(own)), self._inputs, noise, "next_"
        )
        return batch | {"discount": self._tensor(discount.astype(np.float32))}

    def _read(
        self,
        arrays: EpisodeArrays,
        entries: Array,
        t: Array,
        keys: dict[str, str],
        noise: Array | None,
        prefix: str = "",
    ) -> FlatBatch:
        start, earliest = entries["start"], entries["earliest"]
        if t.ndim == 2:
            start, earliest = start[:, None], earliest[:, None]
            noise = None if noise is None else np.repeat(noise, t.shape[1])
        if noise is not None and prefix:
            noise = noise + np.uint64(ord(prefix[0]) << 48)
        reader = ArrayStepReader(
            self._chain, arrays, (start + t).ravel(), (t - earliest).ravel(), self._device, noise
        )
        values = {prefix + name: self._chain.value(key, reader) for name, key in keys.items()}
        return (
            values if t.ndim == 1 else {n: v.view(t.shape + v.shape[1:]) for n, v in values.items()}
        )

    def _tensor(self, array: Array) -> Tensor:
        return to_device(array, self._device)


def _last_obs(entries: Array) -> Array:
    return np.asarray(entries["length"] - ~entries["has_final"])
