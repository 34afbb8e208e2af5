"""`batches`: builds a Loader for a user's own loop."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from offline_rl.connectors.builtin import tabular
from offline_rl.connectors.builtin.observations import DecodePNG
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.errors import UserError, require_positive, require_within
from offline_rl.data import labels
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.schema import Schema
from offline_rl.data.source import ReadRequest, Source
from offline_rl.data.stats import DatasetStats, DataSize
from offline_rl.loader import fitting, memory_plan
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.buffer import EpisodeBuffer
from offline_rl.loader.loader import Loader
from offline_rl.loader.memory_plan import MemoryPlan
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.stores.base import Store
from offline_rl.loader.stores.live import LiveStore, SnapshotStore
from offline_rl.loader.stores.loading import load_episodes
from offline_rl.loader.stores.rank_reader import RankReader
from offline_rl.loader.stores.resident import ResidentStore
from offline_rl.loader.stores.streaming import StreamingStore

# The collator makes these, so they are not looked for in the data.
_COLLATED = ("next_obs", "discount", "mask")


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
    rank: int = 0,
    world_size: int = 1,
) -> Loader:
    """A loader of shuffled batches: one pass a loop, unless `epochs` or `steps` says more.

    A batch is a dict of tensors, with `obs`, `action`, and the columns that connectors write.
    The loader has `len`, `next`, `state_dict` and `load_state_dict`. Text comes as its
    position in the list `loader.labels[column]`.

    Args:
        connectors: The chain. By default, images are decoded and nothing else is done.
        columns: More columns for the batch: `reward`, `next_obs`, or any extra one.
        n_step: Adds `reward`, `next_obs`, `discount` and `n_step`. A pair is a range to draw from.
        seq_len: Gives `[B, lookback + burn_in + seq_len]` sequences, and their `mask`.
        burn_in: Up to this many earlier steps lead each sequence, outside the mask.
        lookback: Exactly this many steps come before those, as zeros before the episode's start.
        memory_budget: Data beyond it is streamed. The default is half of the machine's memory.
        stream: Streams even what would fit, so that the first batch comes sooner.
        rank: Which of `world_size` processes this is. Each gets its rows of the same batches.
    """
    require_positive(batch_size=batch_size, epochs=epochs, steps=steps, world_size=world_size)
    require_within(0, world_size - 1, rank=rank)
    if epochs is not None and steps is not None:
        raise UserError("Give epochs or steps, not both.")
    if batch_size < world_size:
        raise UserError(f"A batch of {batch_size} cannot be shared among {world_size} ranks.")
    columns = [columns] if isinstance(columns, str) else list(columns)
    if n_step is None and ("next_obs" in columns or "discount" in columns):
        n_step = 1
    if connectors is None:
        connectors = [DecodePNG()]
    spec = SampleSpec(n_step, gamma, seq_len, burn_in, lookback)
    device = torch.device(device)

    store: Store
    memory = None
    vocabularies: labels.Labels = {}
    if isinstance(data, EpisodeBuffer):
        plan = _plan_for_buffer(data, connectors, columns, spec)
        if steps and not plan.has_targets:
            store = LiveStore(data, spec, batch_size)
        else:
            store = SnapshotStore(data, plan, device)
    else:
        source = source_of(data)
        budget = memory_plan.budget_bytes(memory_budget)
        vocabularies = _fitted_labels(source, budget)
        source = labels.coded(source, labels.LabelCoder(vocabularies))
        plan = _plan_for_source(source, connectors, columns, spec, budget)
        size = None if stream else _measure(source, plan, budget)
        memory = MemoryPlan.choose(plan, source, size, budget, batch_size)
        if memory.mode == "streamed":
            store = _streaming_store(source, plan, memory, in_order=world_size > 1)
        else:
            store = ResidentStore(load_episodes(source, plan, memory), spec, device)
    return Loader(
        store,
        plan,
        batch_size,
        seed,
        passes=None if steps else epochs or 1,
        steps=steps,
        rank=rank,
        world_size=world_size,
        device=device,
        memory=memory,
        labels={name: list(vocabulary.labels) for name, vocabulary in vocabularies.items()},
    )


def _fitted_labels(source: Source, budget: int) -> labels.Labels:
    """Of the text in observations and actions. Numbers stay as they are."""
    names = labels.text_columns(source.schema.specs)
    if not names:
        return {}
    request = ReadRequest(frozenset(["obs", "action"]), memory_plan.block_bytes(budget))
    stats = DatasetStats.merge(source.map(functools.partial(DatasetStats.of, spaces={}), request))
    return labels.fit(names, stats, source.schema.specs)


def _plan(chain: Chain, schema: Schema, columns: list[str], spec: SampleSpec) -> BatchPlan:
    written = [column_names.root(stage.connector.writes) for stage in chain.stages.values()]
    asked = [name for name in columns if name not in _COLLATED]
    plan = BatchPlan(chain, ["obs", "action", *written, *asked], spec)
    plan.check(schema)
    return plan


def _plan_for_source(
    source: Source, connectors: Sequence[Any], columns: list[str], spec: SampleSpec, budget: int
) -> BatchPlan:
    if source.fill is not None:
        connectors = tabular.with_fills(connectors, source.schema.specs, source.fill)
    # An unfitted chain shows a mistake before the data is read.
    unfitted = build(connectors, source.schema.specs, samples=source.sample.columns)
    _plan(unfitted, source.schema, columns, spec)
    chain = fitting.fitted_chain(connectors, source, block_bytes=memory_plan.block_bytes(budget))
    return _plan(chain, source.schema, columns, spec)


def _plan_for_buffer(
    buffer: EpisodeBuffer, connectors: Sequence[Any], columns: list[str], spec: SampleSpec
) -> BatchPlan:
    if not len(buffer):
        raise UserError("The buffer is empty. Add an episode first.")
    specs = {name: cols.spec_of(column) for name, column in buffer._arrays.columns.items()}
    chain = fitting.fitted_chain_on_arrays(connectors, specs, buffer._copy)
    return _plan(chain, Schema(specs), columns, spec)


def _measure(source: Source, plan: BatchPlan, budget: int) -> DataSize | None:
    """The data's size in memory, or None where even its files are larger than the budget."""
    if source.size >= budget:
        return None
    request = ReadRequest(plan.wanted, memory_plan.block_bytes(budget))
    return functools.reduce(DataSize.plus, source.map(DataSize.of, request))


def _streaming_store(
    source: Source, plan: BatchPlan, memory: MemoryPlan, in_order: bool
) -> StreamingStore:
    engine = source.engine.with_queue(memory.in_flight_bytes)
    reader = RankReader(source.partitions, source.schema, engine, plan, memory, in_order=in_order)
    source.release()
    return StreamingStore(reader, warning_log=source.warnings)
