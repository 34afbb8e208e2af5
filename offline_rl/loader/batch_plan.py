"""`BatchPlan`: the columns of a batch, and when each stage that makes them runs."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from offline_rl.connectors.base import Augmentation, Decoder, Target
from offline_rl.connectors.builtin.observations import COMPILED
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage, is_model_input, narrowed
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episode_arrays import Context, EpisodeArrays
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import BadRowError, DataError, UserError
from offline_rl.core.packed_rows import CELL
from offline_rl.core.specs import Array
from offline_rl.data.prepared.shards import WIDE_ROW_BYTES
from offline_rl.data.questions import Doubt
from offline_rl.data.schema import Schema
from offline_rl.loader import row_stages
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.step_reader import ArrayStepReader
from offline_rl.loader.views import View

# By column: the signatures of the stages that preparing has already run, as in `Episodes.baked`.
Baked = Mapping[str, tuple[str, ...]]

# Kept beside encoded images, so that a broken one can be reported with its place.
_ORIGIN = (column_names.FILE, column_names.ROW)
# A stage is fitted on this many bytes at a time.
_SLICE_BYTES = 2**23


@dataclasses.dataclass(frozen=True, eq=False)
class BatchPlan:
    """What a batch holds, and when each of the chain's stages runs to make it.

    Targets run on whole episodes, in `to_arrays`. Decoders, and stages that do not enlarge a row,
    run once for each row, in `decode`. The rest run for each batch, in the `Collator`. Mapped
    data skips `decode`, so that whatever was not baked into its shards runs for each batch.
    """

    chain: Chain
    # The batch's columns, by top-level name.
    columns: Sequence[str]
    sample_spec: SampleSpec

    @functools.cached_property
    def outputs(self) -> dict[str, str]:
        """For each column of the batch, its key in the chain."""
        roots = list(self.columns)
        if self.sample_spec.reads_rewards:
            roots.append("reward")
        outputs = self.chain.outputs
        return {name: key for name, key in outputs.items() if column_names.root(name) in roots}

    def outputs_of(self, view: View) -> dict[str, str]:
        """The `outputs` that a view reads at the step that it picks."""
        if view.reads_action:
            names = column_names.under("action", self.outputs)
        elif view.is_condition:
            names = column_names.of_condition(self.outputs)
        else:
            others = ("state_in", "action_mask")
            names = [name for name in self.outputs if is_model_input(name) or name in others]
        return {name: self.outputs[name] for name in names}

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return self.chain.stages_for(self.outputs.values())

    @property
    def wanted(self) -> frozenset[str]:
        """The stored columns to read, by top-level name."""
        roots = {column_names.root(name) for name in self.chain.reach(self.outputs.values())}
        if self.sample_spec.n_step:
            roots.add("next_obs")
        return frozenset(roots)

    @property
    def context(self) -> Context:
        """How many steps around a sample its batch reads."""
        spans = self.chain.reach(self.outputs.values()).values()
        history = -min(earliest for earliest, _ in spans)
        context = self.sample_spec.context(history)
        # A view's chunk of actions starts at the step that it picks.
        reads_actions = any(view.reads_action for view in self.sample_spec.views)
        return context.union(Context(after=self._later_actions + reads_actions * context.after))

    @property
    def doubts(self) -> list[Doubt]:
        """The kinds of open question about the data that would make these batches wrong."""
        context = self.context
        looks_ahead = self.has_targets or bool(self.sample_spec.views)
        looks_around = looks_ahead or context != Context() or self.sample_spec.seq_len
        is_needed: dict[Doubt, Any] = {
            "steps": True,
            "order": looks_around,
            "rewards": "reward" in self.wanted,
            "ends": "reward" in self.wanted and looks_ahead,
        }
        return [doubt for doubt in is_needed if is_needed[doubt]]

    @property
    def _later_actions(self) -> int:
        return (self.chain.chunk or 1) - 1

    def check(self, schema: Schema) -> None:
        """Refuses data that cannot give these batches."""
        specs = self.chain.output_specs
        for name in self.columns:
            parts = column_names.under(name, specs)
            if not parts or any(specs[part].encoding for part in parts):
                raise UserError(
                    f"The batch needs the column '{name}' as numbers, which the data lacks. It "
                    f"has: {', '.join(self.chain.outputs)}. Name the source with --column "
                    f"{name}=SOURCE."
                )
        self._check_conditions()
        self.sample_spec.check_order(schema.ordered)
        if schema.ordered:
            return
        if self._later_actions:
            raise UserError(
                "This data is single transitions with no time order, so it gives no chunks of "
                "actions. Leave out --chunk (chunk=), or use data with whole episodes."
            )
        self.chain.check_history(self.outputs.values(), schema.history)
        if self._targets:
            raise UserError(
                f"{self._targets[0]} needs whole episodes, but this data is single transitions "
                "with no time order. Leave the stage out, or use data with whole episodes."
            )

    def _check_conditions(self) -> None:
        """`act` gets only an observation for a condition, so the chain may need nothing else."""
        for view in filter(operator.attrgetter("is_condition"), self.sample_spec.views):
            for name, offsets in self.chain.reach(self.outputs_of(view).values()).items():
                if column_names.root(name) != "obs" and offsets.latest >= 0:
                    raise UserError(
                        f"The chain makes the observation from '{name}' too, which a {view.name} "
                        "does not have. Make that column a part of the observation."
                    )

    @functools.cached_property
    def augments(self) -> bool:
        return any(isinstance(stage.connector, Augmentation) for stage in self.stages)

    @property
    def is_built_in(self) -> bool:
        """Whether it runs none of the user's code."""
        return all(stage.is_built_in for stage in self.stages)

    @property
    def has_targets(self) -> bool:
        return bool(self._targets)

    @property
    def is_encoded(self) -> bool:
        """Whether it reads columns that have to be decoded."""
        return any(self.chain.inputs[name].encoding for name in self._stored_names)

    def decodes_without_gil(self, baked: Baked) -> bool:
        """Whether `decode` runs only compiled stages, which release the GIL."""
        stages = self._row_stages(self._keys_laid_out(baked))
        return all(type(stage.connector) in COMPILED for stage in stages)

    def row_bytes(self, baked: Baked) -> int:
        """The size of one row after `decode`."""
        available = self._keys_laid_out(baked)
        available += [stage.output for stage in self._row_stages(available)]
        return sum(self.chain.spec(key).nbytes for key in self._keys_kept(available))

    def mapped_row_bytes(self, baked: Baked) -> int:
        """The most that one row takes in memory, if its wide columns stay in their shards."""
        specs = [self.chain.spec(key) for key in self._keys_laid_out(baked)]
        sizes = [spec.nbytes for spec in specs]
        return sum(size if size < WIDE_ROW_BYTES else CELL.itemsize for size in sizes)

    @property
    def sample_bytes(self) -> int:
        """An upper estimate of one sample's bytes: each view is taken to copy every column."""
        copies = 1 + sum(not view.reads_action for view in self.sample_spec.views)
        step_bytes = sum(self.chain.spec(key).nbytes for key in self.outputs.values())
        actions = column_names.under("action", self.outputs)
        action_bytes = sum(self.chain.spec(self.outputs[name]).nbytes for name in actions)
        return self.sample_spec.slots * (copies * step_bytes + self._later_actions * action_bytes)

    def to_arrays(self, episodes: Episodes) -> EpisodeArrays:
        """Lays the needed columns out for sampling, and adds the targets. Images stay encoded."""
        columns = {}
        for name in self._stored_names:
            if name not in episodes.columns:
                raise UserError(
                    f"{episodes.place('action', 0)}: the column '{name}' is missing here."
                )
            key = self.chain.key_after(name, episodes.baked.get(name, ()))
            columns[key] = episodes.columns[name]
        if self._has_encoded(columns):
            columns |= {name: episodes.columns[name] for name in _ORIGIN}
        return self.add_targets(EpisodeArrays.of(episodes.replace(columns=columns)))

    def add_targets(self, arrays: EpisodeArrays) -> EpisodeArrays:
        """Adds the targets to whole episodes, and drops the columns that only targets read."""
        columns = dict(arrays.columns)
        for name, spec in self.chain.inputs.items():
            if name in columns and not spec.encoding:
                columns[name] = columns[name].astype(spec.dtype, copy=False)
        for stage in self._targets:
            columns[stage.output] = self._run_target(stage, arrays.replace(columns=columns))
        kept = self._keys_kept(list(columns))
        if self._has_encoded(kept):
            kept += _ORIGIN
        return arrays.replace(columns={key: columns[key] for key in kept if key in columns})

    def decode(self, arrays: EpisodeArrays, pack: bool = False) -> EpisodeArrays:
        """Decodes the images, and runs the other stages that work row by row.

        With `pack`, frames are returned LZ4-compressed, and share no memory with `arrays`.
        """
        given = arrays.columns
        stages = self._row_stages(list(given))
        kept = self._keys_kept([*given, *(stage.output for stage in stages)])

        def place(column: str, error: BadRowError) -> DataError:
            return error.at(cols.origin_of(given, error.row), column)

        made = row_stages.computed(self.chain, stages, given, kept, place, pack)
        convert = row_stages.repacked if pack else cols.unpacked
        columns = {key: made[key] if key in made else convert(given[key]) for key in kept}
        return arrays.replace(columns=columns)

    def stage_inputs(self, stage: Stage, arrays: EpisodeArrays) -> Iterator[list[Tensor]]:
        """Yields a stage's input tensors, `[N, ...]`, for all steps, N of them at a time."""
        counts = arrays.entries["count"]
        entries = np.repeat(arrays.entries, counts)
        t = cols.ranges(arrays.entries["first"], counts)
        step_bytes = sum(self.chain.spec(key).nbytes for key in stage.input_keys)
        chunk = self.chain.chunk if stage.writes_action else None
        size = max(1, _SLICE_BYTES // (step_bytes * (chunk or 1)))
        for start in range(0, len(t), size):
            steps = slice(start, start + size)
            reader = ArrayStepReader.at(self.chain, arrays, entries[steps], t[steps])
            if chunk:
                yield self.chain.chunk_inputs(stage, reader)
            else:
                yield self.chain.stage_inputs(stage, reader)

    @property
    def _targets(self) -> list[Stage]:
        return [stage for stage in self.stages if isinstance(stage.connector, Target)]

    @functools.cached_property
    def _stored_names(self) -> list[str]:
        return list(self.chain.reach(self.outputs.values()))

    def _has_encoded(self, keys: Iterable[str]) -> bool:
        return any(self.chain.spec(key).encoding for key in keys)

    def _keys_laid_out(self, baked: Baked) -> list[str]:
        """The keys of the columns that `to_arrays` returns."""
        stored = [self.chain.key_after(name, baked.get(name, ())) for name in self._stored_names]
        return self._keys_kept([*stored, *(stage.output for stage in self._targets)])

    def _row_stages(self, keys: Sequence[str]) -> list[Stage]:
        """The stages that `decode` runs on arrays with these columns."""
        available = set(keys)
        stages = []
        for stage in self.chain.stages_for(self.outputs.values(), available):
            if isinstance(stage.connector, Decoder) or self._runs_once_per_row(stage, available):
                available.add(stage.output)
                stages.append(stage)
        return stages

    def _runs_once_per_row(self, stage: Stage, available: set[str]) -> bool:
        sources = stage.input_keys
        if not stage.is_per_step or isinstance(stage.connector, Augmentation):
            return False
        if not available.issuperset(sources) or (self.chain.chunk and stage.writes_action):
            return False
        enlarges = stage.spec.nbytes > sum(self.chain.spec(key).nbytes for key in sources)
        return stage.cpu_only or not enlarges

    def _keys_kept(self, available: Sequence[str]) -> list[str]:
        """The `available` keys to keep: a batch's outputs, and the inputs of stages yet to run."""
        needed = set(self.outputs.values())
        for stage in self.chain.stages_for(self.outputs.values(), available):
            needed.update(stage.input_keys)
        return [key for key in available if key in needed]

    def _run_target(self, stage: Stage, arrays: EpisodeArrays) -> Array:
        assert isinstance(stage.connector, Target)
        entries = np.repeat(arrays.entries, arrays.sizes)
        t = np.arange(arrays.rows) - entries["start"]
        inputs = self.chain.stage_inputs(stage, ArrayStepReader.at(self.chain, arrays, entries, t))
        with stage.blamed():
            per_step = narrowed(stage.connector._over_episodes(inputs, arrays.entries))
        return np.asarray(per_step.numpy()[arrays.step_of_each_row()])
