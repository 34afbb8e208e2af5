"""`batches`: builds a Loader for a user's own loop."""

import functools
import sys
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
from offline_rl.core.memory import budget_bytes
from offline_rl.data import labels
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.schema import Schema
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.loader import fitting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.buffer import EpisodeBuffer
from offline_rl.loader.loader import Loader
from offline_rl.loader.memory_plan import MemoryPlan, Room
from offline_rl.loader.preparing import baked, staging
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.stores.base import Store
from offline_rl.loader.stores.live import LiveStore, SnapshotStore
from offline_rl.loader.stores.loading import load_mapped, load_resident
from offline_rl.loader.stores.resident import ResidentStore
from offline_rl.loader.stores.stream_reader import StreamReader
from offline_rl.loader.stores.streaming import StreamingStore

# The collator makes these, so they are not looked for in the data.
_COLLATED = ("next_obs", "discount", "mask", "chunk_mask")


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
    chunk: int | None = None,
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
        chunk: Gives this many actions from each step on, `[B, chunk, ...]`. Past the episode's end
            the last is repeated, and `chunk_mask` is false.
        memory_budget: Data beyond it is prepared on disk. The default is half of the memory.
        stream: Reads the files in each pass and keeps nothing, so the first batch comes sooner.
        rank: Which of `world_size` processes this is. Each gets its rows of the same batches.
    """
    require_positive(batch_size=batch_size, epochs=epochs, steps=steps, world_size=world_size)
    require_positive(chunk=chunk)
    require_within(0, world_size - 1, rank=rank)
    if epochs is not None and steps is not None:
        raise UserError("Give epochs or steps, not both.")
    if batch_size < world_size:
        raise UserError(f"A batch of {batch_size} cannot be shared among {world_size} ranks.")
    columns = [columns] if isinstance(columns, str) else list(columns)
    if n_step is None and ("next_obs" in columns or "discount" in columns):
        n_step = 1
    spec = SampleSpec(n_step, gamma, seq_len, burn_in, lookback)
    device = torch.device(device)

    store: Store
    memory = None
    vocabularies: labels.Labels = {}
    if isinstance(data, EpisodeBuffer):
        plan = _plan_for_buffer(
            data, [] if connectors is None else connectors, columns, spec, chunk
        )
        if steps and not plan.has_targets:
            store = LiveStore(data, spec, batch_size)
        else:
            store = SnapshotStore(data, plan, device)
    else:
        source = source_of(data)
        room = Room(budget_bytes(memory_budget))
        staging.allow(source, room.budget, stream)
        connectors = _connectors_for(source, connectors)
        # An unfitted chain shows a mistake before the data is read.
        draft = _draft_plan(source, connectors, columns, spec, chunk)
        source, is_streamed = staging.staged(source, draft, room, stream, sys.stderr.isatty())
        size = None if is_streamed else source.measure(draft.wanted)
        vocabularies = _fitted_labels(source)
        source = labels.coded(source, labels.LabelCoder(vocabularies))
        chain = fitting.fitted_chain(connectors, source, chunk=chunk)
        plan = _plan(chain, source.schema, columns, spec)
        memory = MemoryPlan.choose(plan, source, size, room, batch_size)
        store = _store(source, plan, memory, device)
        source.release()
    return Loader(
        store,
        plan,
        batch_size,
        seed,
        passes=None if steps else (epochs or 1),
        steps=steps,
        rank=rank,
        world_size=world_size,
        device=device,
        memory=memory,
        labels={name: list(vocabulary.labels) for name, vocabulary in vocabularies.items()},
    )


def _connectors_for(source: Source, given: Sequence[Any] | None) -> Sequence[Any]:
    """The given or default connectors, less those baked in, after any `FillMissing`."""
    if given is None:
        given = [DecodePNG(), *(baked.later_connectors(source) or ())]
    if not isinstance(given, Sequence):
        raise UserError(f"connectors must be a list, but is {given!r}.")
    return tabular.with_fills(baked.without_baked(given, source), source.schema.specs, source.fill)


def _fitted_labels(source: Source) -> labels.Labels:
    """The vocabularies of the text columns in observations and actions."""
    names = labels.text_columns(source.schema.specs)
    if not names:
        return {}
    request = source.request(frozenset(["obs", "action"]))
    stats = DatasetStats.merge(source.map(functools.partial(DatasetStats.of, spaces={}), request))
    return labels.fit(names, stats, source.schema.specs, keeps_unique=True)


def _plan(chain: Chain, schema: Schema, columns: list[str], spec: SampleSpec) -> BatchPlan:
    written = [column_names.root(stage.connector.writes) for stage in chain.stages.values()]
    asked = [name for name in columns if name not in _COLLATED]
    plan = BatchPlan(chain, ["obs", "action", *written, *asked], spec)
    plan.check(schema)
    return plan


def _draft_plan(
    source: Source,
    connectors: Sequence[Any],
    columns: list[str],
    spec: SampleSpec,
    chunk: int | None,
) -> BatchPlan:
    source = labels.coded(source, labels.draft_coder(source))
    chain = build(connectors, source.schema.specs, samples=source.example.columns, chunk=chunk)
    return _plan(chain, source.schema, columns, spec)


def _plan_for_buffer(
    buffer: EpisodeBuffer,
    connectors: Sequence[Any],
    columns: list[str],
    spec: SampleSpec,
    chunk: int | None,
) -> BatchPlan:
    if not len(buffer):
        raise UserError("The buffer is empty. Add an episode first.")
    specs = {name: cols.spec_of(column) for name, column in buffer._arrays.columns.items()}
    chain = fitting.fitted_chain_on_arrays(connectors, specs, buffer._copy, chunk)
    return _plan(chain, Schema(specs), columns, spec)


def _store(source: Source, plan: BatchPlan, memory: MemoryPlan, device: torch.device) -> Store:
    if memory.mode == "streamed":
        return StreamingStore(StreamReader(source, plan, memory))
    load = load_mapped if memory.mode == "mapped" else load_resident
    return ResidentStore(load(source, plan, memory), plan.sample_spec, device)
