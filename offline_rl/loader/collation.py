"""`Collator`: reads the samples that a sampler chose, and makes a batch of tensors of them."""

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
from offline_rl.loader.step_reader import CPU, ArrayStepReader, to_device, zero_where

# By path, such as `obs/arm`. `nested` gives the form that users and losses get.
FlatBatch = dict[str, Tensor]
Batch = dict[str, Any]

# Added to the noise keys, so that a sample's observations are each augmented on their own.
_NOISE_OFFSETS = {"next_": np.uint64(110 << 48), "last_": np.uint64(108 << 48)}


def nested(batch: FlatBatch) -> Batch:
    """Turns paths such as `obs/arm` back into dicts and tuples."""
    if not any("/" in name for name in batch):
        return batch
    roots = dict.fromkeys(map(column_names.root, batch))
    return {root: column_names.nest(root, batch) for root in roots}


class Collator:
    """Computes a plan's columns at the sampled steps, and adds next observations and masks."""

    def __init__(self, plan: BatchPlan, device: torch.device = CPU) -> None:
        self._chain = plan.chain.to(device)
        self._device = device
        self._spec = plan.sample_spec
        self._outputs = plan.outputs
        # What a network reads, and so what `next_` and `last_` repeat.
        self._network_inputs = {
            name: key
            for name, key in plan.outputs.items()
            if is_model_input(name) or name in ("state_in", "action_mask")
        }

    def __call__(
        self, arrays: EpisodeArrays, indices: SampleIndices, noise_keys: Array | None = None
    ) -> FlatBatch:
        """Builds a batch. `noise_keys` seeds each sample's augmentations. None leaves them out."""
        if self._spec.seq_len:
            return self._sequences(arrays, indices, noise_keys)
        return self._transitions(arrays, indices, noise_keys)

    def _transitions(
        self, arrays: EpisodeArrays, indices: SampleIndices, noise_keys: Array | None
    ) -> FlatBatch:
        entries, t, span = indices
        batch = self._read(arrays, entries, t, self._outputs, noise_keys)
        if self._spec.n_step is not None:
            batch |= self._outcome(arrays, entries, t + span, span, noise_keys)
            batch["n_step"] = self._tensor(span.astype(np.int64))
        if self._spec.max_n_step > 1 and "reward" in batch:
            batch["reward"] = self._discounted_rewards(arrays, indices, noise_keys)
        if self._spec.last_obs:
            last = _last_observation(entries)
            batch |= self._read(arrays, entries, last, self._network_inputs, noise_keys, "last_")
        return batch

    def _discounted_rewards(
        self, arrays: EpisodeArrays, indices: SampleIndices, noise_keys: Array | None
    ) -> Tensor:
        ahead = np.arange(self._spec.max_n_step)
        span = indices.span[:, None]
        steps = indices.t[:, None] + np.minimum(ahead, span - 1)
        keys = {"reward": self._outputs["reward"]}
        rewards = self._read(arrays, indices.entries, steps, keys, noise_keys)["reward"]
        weights = np.where(ahead < span, self._spec.gamma**ahead, 0)
        return (rewards * self._tensor(weights.astype(np.float32))).sum(1)

    def _sequences(
        self, arrays: EpisodeArrays, indices: SampleIndices, noise_keys: Array | None
    ) -> FlatBatch:
        """A batch of sequences. Each has lookback, burn-in, the steps to train on, then padding."""
        entries, first_trained, span = indices
        first_slot = np.maximum(first_trained - self._spec.burn_in, 0) - self._spec.lookback
        t = first_slot[:, None] + np.arange(self._spec.slots)
        end = (first_trained + span)[:, None]
        is_step = (t >= 0) & (t < end)
        # Padding reads the nearest real step, and is then zeroed.
        nearest = np.minimum(np.maximum(t, 0), end - 1)
        batch = self._read(arrays, entries, nearest, self._outputs, noise_keys)
        if self._spec.n_step is not None:
            batch |= self._outcome(arrays, entries, nearest + 1, np.ones_like(t), noise_keys)
        zero_where(batch.values(), ~is_step)
        batch["mask"] = self._tensor(is_step & (t >= first_trained[:, None]))
        if self._spec.last_obs:
            batch |= self._final_windows(arrays, entries, noise_keys)
        return batch

    def _final_windows(
        self, arrays: EpisodeArrays, entries: Array, noise_keys: Array | None
    ) -> FlatBatch:
        """The sequence that ends at each episode's last observation, and that one's slot in it."""
        last = _last_observation(entries)
        first = np.maximum(last - (self._spec.slots - 1), 0)
        t = np.minimum(first[:, None] + np.arange(self._spec.slots), last[:, None])
        batch = self._read(arrays, entries, t, self._network_inputs, noise_keys, "last_")
        batch["last_index"] = self._tensor((last - first).astype(np.int64))
        return batch

    def _outcome(
        self,
        arrays: EpisodeArrays,
        entries: Array,
        arrival: Array,
        span: Array,
        noise_keys: Array | None,
    ) -> FlatBatch:
        """The `next_` inputs at step `arrival`, and their `discount`."""
        per_step = entries if arrival.ndim == 1 else entries[:, None]
        is_terminal = per_step["terminated"] & (arrival == per_step["length"])
        discount = np.where(is_terminal, 0, self._spec.gamma**span)
        # Where the final observation is missing, the one before stands in for it.
        t = np.minimum(arrival, _last_observation(per_step))
        batch = self._read(arrays, entries, t, self._network_inputs, noise_keys, "next_")
        batch["discount"] = self._tensor(discount.astype(np.float32))
        if self._spec.next_action:
            last_step = per_step["length"] - 1
            actions = {
                name: self._outputs[name] for name in column_names.under("action", self._outputs)
            }
            t = np.minimum(arrival, last_step)
            batch |= self._read(arrays, entries, t, actions, noise_keys, "next_")
            batch["has_next_action"] = self._tensor(arrival <= last_step)
        return batch

    def _read(
        self,
        arrays: EpisodeArrays,
        entries: Array,
        t: Array,
        keys: dict[str, str],
        noise_keys: Array | None,
        prefix: str = "",
    ) -> FlatBatch:
        """The chain's values at steps `t`, which is `[B]` or `[B, T]`."""
        per_step = entries if t.ndim == 1 else entries[:, None]
        if noise_keys is not None and t.ndim == 2:
            noise_keys = np.repeat(noise_keys, t.shape[1])
        if noise_keys is not None and prefix:
            noise_keys = noise_keys + _NOISE_OFFSETS[prefix]
        rows = (per_step["start"] + t).ravel()
        earlier_rows = (t - per_step["earliest"]).ravel()
        reader = ArrayStepReader(self._chain, arrays, rows, earlier_rows, self._device, noise_keys)
        chunk = self._chain.chunk
        chunked = column_names.under("action", keys) if chunk else []
        batch = {}
        if chunk and chunked:
            reader.later_rows = (per_step["length"] - 1 - t).ravel()
            batch["chunk_mask"] = self._tensor(np.arange(chunk) <= reader.later_rows[:, None])
        for name, key in keys.items():
            compute = self._chain.action_chunk if name in chunked else self._chain.value
            batch[prefix + name] = compute(key, reader)
        if t.ndim == 1:
            return batch
        return {name: values.view(t.shape + values.shape[1:]) for name, values in batch.items()}

    def _tensor(self, array: Array) -> Tensor:
        return to_device(array, self._device)


def _last_observation(entries: Array) -> Array:
    """The step of each entry's last stored observation."""
    return np.where(entries["has_final"], entries["length"], entries["length"] - 1)
