"""`batches`: the pipeline without the learner, for a user's own loop."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from offline_rl.connectors.builtin.observations import DecodePNG
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.errors import UserError, require_positive
from offline_rl.core.randomness import mix
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.source import ReadRequest, Schema
from offline_rl.data.stats import Size
from offline_rl.loader import fitting
from offline_rl.loader import memory_plan as budgeting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.buffer import EpisodeBuffer
from offline_rl.loader.collation import Batch, Collator, FlatBatch, nested
from offline_rl.loader.memory_plan import MemoryPlan
from offline_rl.loader.prefetch import on_side_stream
from offline_rl.loader.samplers import Sampler, SampleSpec
from offline_rl.loader.stores import resident, streaming
from offline_rl.loader.stores.rank_reader import RankReader


class Batches:
    """An iterator of batches. Printing it shows the shape after each stage of the chain."""

    def __init__(
        self,
        batches: Iterator[tuple[FlatBatch, Any]],
        chain: Chain,
        memory: MemoryPlan | None = None,
    ) -> None:
        self._batches, self._chain, self._memory = batches, chain, memory

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Batch:
        return nested(next(self._batches)[0])

    def __repr__(self) -> str:
        held = f" ({self._memory})" if self._memory else ""
        return f"Batches{held} through this chain:\n{self._chain}"


def batches(
    data: Dataset | EpisodeBuffer,
    *,
    connectors: Sequence[Any] | None = None,
    batch_size: int = 256,
    seed: int = 0,
    epochs: int | None = None,
    steps: int | None = None,
    columns: Sequence[str] = (),
    n_step: int | tuple[int, int] | None = None,
    gamma: float = 0.99,
    seq_len: int | None = None,
    burn_in: int = 0,
    lookback: int = 0,
    device: str | torch.device = "cpu",
    memory_budget: int | str | None = None,
    stream: bool = False,
) -> Batches:
    """Shuffled batches, as dicts of tensors: one pass, unless `epochs` or `steps` says more.

    A batch has `obs`, `action`, and the columns that connectors write.

    Args:
        connectors: The chain. By default, images are decoded and nothing else is done.
        columns: More columns for the batch: `reward`, `next_obs`, or any extra one.
        n_step: Adds `reward`, `next_obs`, `discount` and `n_step`. A pair is a range to draw from.
        seq_len: Gives `[B, lookback + burn_in + seq_len]` sequences, and their `mask`.
        burn_in: Up to this many earlier steps lead each sequence, outside the mask.
        lookback: Exactly this many steps come before those, as zeros before the episode's start.
        memory_budget: Data beyond it is streamed. The default is half of the machine's memory.
        stream: Streams even what would fit, so that the first batch comes sooner.
    """
    require_positive(batch_size=batch_size, epochs=epochs, steps=steps)
    if epochs is not None and steps is not None:
        raise UserError("Give epochs or steps, not both.")
    columns = [columns] if isinstance(columns, str) else list(columns)
    if n_step is None and {"next_obs", "discount"} & set(columns):
        n_step = 1
    sample_spec = SampleSpec(n_step, gamma, seq_len, burn_in, lookback)
    connectors = [DecodePNG()] if connectors is None else connectors
    passes, device = None if steps else epochs or 1, torch.device(device)

    def recipe_for(chain: Chain, schema: Schema) -> BatchPlan:
        written = [column_names.root(stage.connector.writes) for stage in chain.stages.values()]
        asked = [name for name in columns if name not in ("next_obs", "discount", "mask")]
        batch_plan = BatchPlan(chain, ["obs", "action", *written, *asked], sample_spec)
        batch_plan.check(schema)
        return batch_plan

    flat: Iterator[tuple[FlatBatch, Any]]
    if isinstance(data, EpisodeBuffer):
        batch_plan = recipe_for(*_chain_for_buffer(data, connectors))
        if steps and not batch_plan.has_targets:
            flat = _from_live_buffer(data, batch_plan, batch_size, seed, device)
        else:
            arrays = batch_plan.with_targets(data._store.select(slice(None)))
            flat = resident.batches(
                arrays, batch_plan, batch_size, seed, passes=passes, device=device
            )
        return Batches(itertools.islice(flat, steps), batch_plan.chain)

    source, budget = source_of(data), budgeting.budget_bytes(memory_budget)
    recipe_for(build(connectors, source.schema.specs, samples=source.sample.columns), source.schema)
    block_bytes = budgeting.block_bytes(budget)
    batch_plan = recipe_for(
        fitting.fitted_chain(connectors, source, None, block_bytes), source.schema
    )
    size = None
    if not stream and source.size < budget:
        size = functools.reduce(
            Size.plus, source.map(Size.of, ReadRequest(batch_plan.wanted, block_bytes))
        )
    memory = MemoryPlan.plan(batch_plan, source, size, budget, batch_size)
    if memory.mode == "streamed":
        engine = source.engine.with_queue(memory.in_flight_bytes)
        shards = RankReader(source.parts, source.schema, engine, batch_plan, memory, seed)
        source.release()
        flat = streaming.batches(
            shards, batch_size, passes=passes, device=device, on_note=source.record
        )
    else:
        arrays = resident.load(source, batch_plan, memory)
        flat = resident.batches(arrays, batch_plan, batch_size, seed, passes=passes, device=device)
    return Batches(itertools.islice(on_side_stream(flat, device), steps), batch_plan.chain, memory)


def _chain_for_buffer(buffer: EpisodeBuffer, connectors: Sequence[Any]) -> tuple[Chain, Schema]:
    if not len(buffer):
        raise UserError("The buffer is empty. Add an episode first.")
    schema = Schema({name: cols.spec_of(column) for name, column in buffer._store.columns.items()})

    def summaries(batch_plan: BatchPlan, due: list[Stage]) -> list[fitting.Summaries]:
        return [
            fitting.summarise(
                batch_plan, due, batch_plan.with_targets(buffer._store.select(slice(None)))
            )
        ]

    return fitting.fit(functools.partial(build, connectors, schema.specs), summaries, {}), schema


def _from_live_buffer(
    buffer: EpisodeBuffer, batch_plan: BatchPlan, batch_size: int, seed: int, device: torch.device
) -> Iterator[tuple[FlatBatch, None]]:
    """Each batch is drawn from what the buffer holds at that moment."""
    assemble = Collator(batch_plan, device)
    arrays: EpisodeArrays | None = None
    for position in itertools.count(0, batch_size):
        if arrays is not buffer._store:
            arrays = buffer._store
            sampler = Sampler(arrays, batch_plan.sample_spec, seed, ahead=4 * batch_size)
        if not len(sampler):
            raise resident.no_samples()
        noise = (
            mix(seed, np.arange(position, position + batch_size)) if batch_plan.augments else None
        )
        yield assemble(arrays, sampler.pick(position, batch_size), noise), None
