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
from offline_rl.core.episode_arrays import Store
from offline_rl.core.errors import UserError, require_positive
from offline_rl.core.randomness import mix
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.source import Demand, Form
from offline_rl.data.stats import Size
from offline_rl.loader import fitting
from offline_rl.loader import memory_plan as budgeting
from offline_rl.loader.batch_plan import Recipe
from offline_rl.loader.buffer import EpisodeBuffer
from offline_rl.loader.collation import Assembler, Batch, FlatBatch, nested
from offline_rl.loader.memory_plan import Memory
from offline_rl.loader.prefetch import on_side_stream
from offline_rl.loader.samplers import Sampler, Sampling
from offline_rl.loader.stores import resident, streaming
from offline_rl.loader.stores.rank_reader import Shards


class Batches:
    """An iterator of batches. Printing it shows the shape after each stage of the chain."""

    def __init__(
        self, batches: Iterator[tuple[FlatBatch, Any]], chain: Chain, memory: Memory | None = None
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
    sampling = Sampling(n_step, gamma, seq_len, burn_in, lookback)
    connectors = [DecodePNG()] if connectors is None else connectors
    passes, device = None if steps else epochs or 1, torch.device(device)

    def recipe_for(chain: Chain, form: Form) -> Recipe:
        written = [column_names.root(stage.connector.writes) for stage in chain.stages.values()]
        asked = [name for name in columns if name not in ("next_obs", "discount", "mask")]
        recipe = Recipe(chain, ["obs", "action", *written, *asked], sampling)
        recipe.check(form)
        return recipe

    flat: Iterator[tuple[FlatBatch, Any]]
    if isinstance(data, EpisodeBuffer):
        recipe = recipe_for(*_chain_for_buffer(data, connectors))
        if steps and not recipe.has_targets:
            flat = _from_live_buffer(data, recipe, batch_size, seed, device)
        else:
            store = recipe.with_targets(data._store.select(slice(None)))
            flat = resident.batches(store, recipe, batch_size, seed, passes=passes, device=device)
        return Batches(itertools.islice(flat, steps), recipe.chain)

    source, budget = source_of(data), budgeting.budget_bytes(memory_budget)
    recipe_for(build(connectors, source.form.specs, samples=source.sample.columns), source.form)
    block_bytes = budgeting.block_bytes(budget)
    recipe = recipe_for(fitting.fitted_chain(connectors, source, None, block_bytes), source.form)
    size = None
    if not stream and source.size < budget:
        size = functools.reduce(Size.plus, source.map(Size.of, Demand(recipe.wanted, block_bytes)))
    memory = Memory.plan(recipe, source, size, budget, batch_size)
    if memory.mode == "streamed":
        engine = source.engine.within(memory.in_flight_bytes)
        shards = Shards(source.parts, source.form, engine, recipe, memory, seed)
        source.release()
        flat = streaming.batches(
            shards, batch_size, passes=passes, device=device, on_note=source.record
        )
    else:
        store = resident.load(source, recipe, memory)
        flat = resident.batches(store, recipe, batch_size, seed, passes=passes, device=device)
    return Batches(itertools.islice(on_side_stream(flat, device), steps), recipe.chain, memory)


def _chain_for_buffer(buffer: EpisodeBuffer, connectors: Sequence[Any]) -> tuple[Chain, Form]:
    if not len(buffer):
        raise UserError("The buffer is empty. Add an episode first.")
    form = Form({name: cols.spec_of(column) for name, column in buffer._store.columns.items()})

    def summaries(recipe: Recipe, due: list[Stage]) -> list[fitting.Summaries]:
        return [
            fitting.summarise(recipe, due, recipe.with_targets(buffer._store.select(slice(None))))
        ]

    return fitting.fit(functools.partial(build, connectors, form.specs), summaries, {}), form


def _from_live_buffer(
    buffer: EpisodeBuffer, recipe: Recipe, batch_size: int, seed: int, device: torch.device
) -> Iterator[tuple[FlatBatch, None]]:
    """Each batch is drawn from what the buffer holds at that moment."""
    assemble = Assembler(recipe, device)
    store: Store | None = None
    for position in itertools.count(0, batch_size):
        if store is not buffer._store:
            store = buffer._store
            sampler = Sampler(store, recipe.sampling, seed, ahead=4 * batch_size)
        if not len(sampler):
            raise resident.no_samples()
        noise = mix(seed, np.arange(position, position + batch_size)) if recipe.augments else None
        yield assemble(store, sampler.pick(position, batch_size), noise), None
