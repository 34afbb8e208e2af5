"""`batches`: builds a Loader for a user's own loop."""

import dataclasses
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from offline_rl.connectors.base import require_list
from offline_rl.connectors.builtin import tabular
from offline_rl.connectors.builtin.observations import DecodePNG
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.errors import UserError, require_positive, require_within
from offline_rl.core.memory import Budget, budget_bytes
from offline_rl.data import labels
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.schema import Schema
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.loader import fitting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.buffer import EpisodeBuffer
from offline_rl.loader.loader import Loader
from offline_rl.loader.opening import Survey, labelled_specs, open_data
from offline_rl.loader.preparing import baked
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.stores.base import Store
from offline_rl.loader.stores.live import LiveStore, SnapshotStore

# The collator makes these, so they are not looked for in the data.
_COLLATED = ("next_obs", "discount", "mask", "chunk_mask", "goal_obs")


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
    goals: bool = False,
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
        goals: Adds `goal_obs`, a later observation of the episode. With `n_step`, some goals come
            from elsewhere, and `reward` and `discount` are those of reaching the goal.
        memory_budget: Data beyond it is prepared on disk. The default is half of the memory.
        stream: Reads the files in each pass and keeps nothing, so the first batch comes sooner.
        rank: Which of `world_size` processes this is. Each gets its rows of the same batches.
    """
    require_positive(batch_size=batch_size, epochs=epochs, steps=steps, world_size=world_size)
    require_positive(chunk=chunk)
    require_within(0, world_size - 1, rank=rank)
    if stream:
        require_within(0, math.inf, seed=seed)
    if epochs is not None and steps is not None:
        raise UserError("Give epochs or steps, not both.")
    if batch_size < world_size:
        raise UserError(f"A batch of {batch_size} cannot be shared among {world_size} ranks.")
    columns = [columns] if isinstance(columns, str) else list(columns)
    of_transitions = {"next_obs", "discount", "reward"} if goals else {"next_obs", "discount"}
    if n_step is None and of_transitions.intersection(columns):
        n_step = 1
    spec = SampleSpec(n_step, gamma, seq_len, burn_in, lookback, goals=goals)
    device = torch.device(device)

    consumer = _OwnLoop(connectors, columns, spec, chunk)
    store: Store
    memory = None
    vocabularies: labels.Labels = {}
    if isinstance(data, EpisodeBuffer):
        plan = consumer.plan_for_buffer(data)
        data._needed |= plan.wanted
        if steps and not plan.has_targets:
            store = LiveStore(data, spec, batch_size)
        else:
            store = SnapshotStore(data, plan, device)
    else:
        source = source_of(data)
        source.limit_to(Budget(budget_bytes(memory_budget)), may_use_disk=not stream)
        opened, survey = open_data(source, consumer, batch_size, stream, sys.stderr.isatty())
        plan, memory, vocabularies = opened.plan, opened.memory, survey.labels
        store = opened.store(device)
        survey.source.release()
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


@dataclasses.dataclass(frozen=True)
class _OwnLoop:
    """The `Consumer` for `batches`. Unlike `train`, it scans the data only to find text labels."""

    connectors: Sequence[Any] | None
    columns: list[str]
    spec: SampleSpec
    chunk: int | None

    def glance(self, source: Source) -> Survey:
        coder = labels.draft_coder(source, labelled_specs(self.connectors, source))
        return Survey(labels.coded(source, coder), coder.labels)

    def survey(self, source: Source, draft: BatchPlan) -> Survey:
        """Finds the labels of the text in observations and actions."""
        names = labels.text_columns(labelled_specs(self.connectors, source))
        if not names:
            return Survey(source, {})
        of_block = functools.partial(DatasetStats.of, spaces={})
        stats = DatasetStats.merge(
            source.map(of_block, source.request(frozenset(["obs", "action"])))
        )
        found = labels.fit(names, stats, source.schema.specs, keeps_unique=True)
        return Survey(labels.coded(source, labels.LabelCoder(found)), found)

    def plan(self, survey: Survey) -> BatchPlan:
        source = survey.source
        specs = source.schema.specs
        given = self.connectors
        if given is None:
            given = [DecodePNG(), *(baked.later_connectors(source) or ())]
        require_list(given)
        connectors = tabular.with_fills(baked.without_baked(given, source), specs, source.fill)
        chain = build(connectors, specs, samples=source.example.columns, chunk=self.chunk)
        return self._checked_plan(chain, source.schema)

    def plan_for_buffer(self, buffer: EpisodeBuffer) -> BatchPlan:
        if not len(buffer):
            raise UserError("The buffer is empty. Add an episode first.")
        specs = {name: cols.spec_of(column) for name, column in buffer._arrays.columns.items()}
        chain = build([] if self.connectors is None else self.connectors, specs, chunk=self.chunk)
        return self._checked_plan(fitting.fitted_on_arrays(chain, buffer._copy), Schema(specs))

    def _checked_plan(self, chain: Chain, schema: Schema) -> BatchPlan:
        written = [column_names.root(stage.connector.writes) for stage in chain.stages.values()]
        asked = [name for name in self.columns if name not in _COLLATED]
        columns = ["obs", "action", *written, *asked]
        if self.spec.goals:
            columns = [name for name in columns if name != "reward"]
        plan = BatchPlan(chain, columns, self.spec)
        plan.check(schema)
        return plan
