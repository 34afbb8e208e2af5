"""`Collator`: reads the samples that a sampler chose, and makes a batch of tensors of them."""

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.core import column_names
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.specs import Array
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.samplers import SampleIndices
from offline_rl.loader.step_reader import CPU, ArrayStepReader, to_device, zero_where
from offline_rl.loader.views import Samples, View

# By path, such as `obs/arm`. `nested` gives the form that users and losses get.
FlatBatch = dict[str, Tensor]
Batch = dict[str, Any]


def nested(batch: FlatBatch) -> Batch:
    """Turns paths such as `obs/arm` back into dicts and tuples."""
    if not any("/" in name for name in batch):
        return batch
    roots = dict.fromkeys(map(column_names.root, batch))
    return {root: column_names.nest(root, batch) for root in roots}


class Collator:
    """Computes a plan's columns at the sampled steps, and at the steps that its views pick."""

    def __init__(self, plan: BatchPlan, device: torch.device = CPU, augment: bool = False) -> None:
        self._chain = plan.chain.to(device)
        self._device = device
        self._augments = augment and plan.augments
        self._spec = plan.sample_spec
        self._outputs = plan.outputs
        self._outputs_by_view = {view: plan.outputs_of(view) for view in self._spec.views}

    def __call__(self, arrays: EpisodeArrays, indices: SampleIndices, seeds: Array) -> FlatBatch:
        """Builds a batch. `seeds` has a number for each sample, for its random choices."""
        if self._spec.seq_len:
            return self._sequences(arrays, indices, seeds)
        return self._transitions(arrays, Samples(*indices, seeds, arrays.entries))

    def _transitions(self, arrays: EpisodeArrays, samples: Samples) -> FlatBatch:
        batch = self._read(arrays, samples, self._outputs)
        batch |= self._read_views(arrays, samples, self._spec.views)
        if self._spec.n_step is not None:
            batch["n_step"] = self._tensor(samples.span.astype(np.int64))
        if self._spec.max_n_step > 1 and "reward" in self._outputs:
            batch["reward"] = self._discounted_rewards(arrays, samples)
        return batch

    def _discounted_rewards(self, arrays: EpisodeArrays, samples: Samples) -> Tensor:
        """The sum of gamma^k * reward[t + k] over each transition's span, `[B]`."""
        ahead = np.arange(self._spec.max_n_step)
        span = samples.span[:, None]
        steps = samples._replace(
            entries=samples.entries[:, None],
            t=samples.t[:, None] + np.minimum(ahead, span - 1),
            seeds=samples.seeds[:, None],
        )
        rewards = self._read(arrays, steps, {"reward": self._outputs["reward"]})["reward"]
        weights = np.where(ahead < span, self._spec.gamma**ahead, 0)
        return (rewards * self._tensor(weights.astype(np.float32))).sum(1)

    def _sequences(self, arrays: EpisodeArrays, indices: SampleIndices, seeds: Array) -> FlatBatch:
        """A batch of sequences. Each has lookback, burn-in, the steps to train on, then padding."""
        entries, first_trained, span = indices
        first_slot = np.maximum(first_trained - self._spec.burn_in, 0) - self._spec.lookback
        t = first_slot[:, None] + np.arange(self._spec.slots)
        end = (first_trained + span)[:, None]
        is_step = (t >= 0) & (t < end)
        # Padding reads the nearest real step, and is then zeroed.
        nearest = np.minimum(np.maximum(t, 0), end - 1)
        samples = Samples(
            entries[:, None], nearest, np.ones_like(t), seeds[:, None], arrays.entries
        )
        views = self._spec.views
        batch = self._read(arrays, samples, self._outputs)
        batch |= self._read_views(arrays, samples, (view for view in views if view.is_per_step))
        zero_where(batch.values(), ~is_step)
        batch["mask"] = self._tensor(is_step & (t >= first_trained[:, None]))
        batch |= self._read_views(arrays, samples, (view for view in views if not view.is_per_step))
        return batch

    def _read_views(
        self, arrays: EpisodeArrays, samples: Samples, views: Iterable[View]
    ) -> FlatBatch:
        batch: FlatBatch = {}
        for view in views:
            entries, t, columns = view.pick(samples)
            # Other seeds, so that each view's observation is augmented on its own.
            seeds = samples.seeds + np.uint64(zlib.crc32(view.name.encode()) << 32)
            picked = samples._replace(entries=entries, t=t, seeds=seeds)
            # `act` gets a condition with no steps before it, so training must not see any either.
            values = self._read(arrays, picked, self._outputs_by_view[view], not view.is_condition)
            batch |= {f"{view.name}_{name}": each for name, each in values.items()}
            batch |= {name: self._tensor(each) for name, each in columns.items()}
        return batch

    def _read(
        self,
        arrays: EpisodeArrays,
        steps: Samples,
        outputs: dict[str, str],
        has_history: bool = True,
    ) -> FlatBatch:
        """Computes `outputs`, which maps columns to chain keys, as `[*steps.t.shape, ...]`."""
        entries, t = steps.entries, steps.t
        rows = (entries["start"] + t).ravel()
        earlier_rows = (t - entries["earliest"]).ravel() if has_history else np.zeros_like(rows)
        seeds = np.broadcast_to(steps.seeds, t.shape).ravel() if self._augments else None
        reader = ArrayStepReader(self._chain, arrays, rows, earlier_rows, self._device, seeds)
        chunk = self._chain.chunk
        chunked = column_names.under("action", outputs) if chunk else []
        batch = {}
        if chunk and chunked:
            reader.later_rows = (entries["length"] - 1 - t).ravel()
            batch["chunk_mask"] = self._tensor(np.arange(chunk) <= reader.later_rows[:, None])
        for name, key in outputs.items():
            compute = self._chain.action_chunk if name in chunked else self._chain.value
            batch[name] = compute(key, reader)
        if t.ndim == 1:
            return batch
        return {name: values.view(t.shape + values.shape[1:]) for name, values in batch.items()}

    def _tensor(self, array: Array) -> Tensor:
        return to_device(array, self._device)
