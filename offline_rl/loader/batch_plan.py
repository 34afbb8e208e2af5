"""`BatchPlan`: the columns of a batch, and when each stage that makes them runs."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.base import Augmentation, Decoder, Target
from offline_rl.connectors.builtin.observations import ChannelsFirst, DecodePNG, Resize
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage, narrowed
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episode_arrays import Context, EpisodeArrays
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Array
from offline_rl.data.schema import Schema
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.step_reader import ArrayStepReader, decode_rows

# Kept beside encoded images, so that a broken one can be reported with its place.
_ORIGIN = (column_names.FILE, column_names.ROW)
# Stages run over this many bytes at a time, which keeps their temporaries small.
_SLICE_BYTES = 2**21


@dataclasses.dataclass(frozen=True, eq=False)
class BatchPlan:
    """A chain's stages run at one of three times.

    Targets run on whole episodes, in `to_arrays`. Decoders, and stages that do not enlarge a row,
    run once for each row, in `decode`. The rest run for each batch, in the `Collator`.
    """

    chain: Chain
    # The batch's columns, by top-level name.
    columns: Sequence[str]
    sample_spec: SampleSpec

    @functools.cached_property
    def outputs(self) -> dict[str, str]:
        """For each column of the batch, its key in the chain."""
        roots = list(self.columns)
        if self.sample_spec.n_step is not None:
            roots.append("reward")
        outputs = self.chain.outputs
        return {name: key for name, key in outputs.items() if column_names.root(name) in roots}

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
        """The steps around a sample that it reads."""
        spans = self.chain.reach(self.outputs.values()).values()
        history = -min(earliest for earliest, _ in spans)
        return self.sample_spec.context(history)

    def check(self, schema: Schema) -> None:
        """Refuses data that cannot give these batches."""
        for name in self.columns:
            parts = column_names.under(name, self.chain.outputs)
            if not parts or any(self.chain.output_specs[part].encoding for part in parts):
                raise UserError(
                    f"The batch needs the column '{name}' as numbers, which the data lacks. It "
                    f"has: {', '.join(self.chain.outputs)}. Name the source with --column "
                    f"{name}=SOURCE."
                )
        self.sample_spec.check_order(schema.ordered)
        if schema.ordered:
            return
        self.chain.check_history(self.outputs.values(), schema.history)
        if self._targets:
            raise UserError(
                f"{self._targets[0]} needs whole episodes, but this data is single transitions "
                "with no time order. Leave the stage out, or use data with whole episodes."
            )

    @functools.cached_property
    def augments(self) -> bool:
        return any(isinstance(stage.connector, Augmentation) for stage in self.stages)

    @property
    def has_targets(self) -> bool:
        return bool(self._targets)

    @property
    def is_encoded(self) -> bool:
        """Whether `to_arrays` leaves columns that `decode` has to decode."""
        return any(self.chain.spec(key).encoding for key in self._keys_kept(self._targets))

    @property
    def decodes_without_gil(self) -> bool:
        kinds = {type(stage.connector) for stage in self._row_stages}
        return DecodePNG in kinds and kinds <= {DecodePNG, ChannelsFirst, Resize}

    @property
    def row_bytes(self) -> int:
        """The size of one row after `decode`."""
        kept = self._keys_kept(self._targets + self._row_stages)
        return sum(self.chain.spec(key).nbytes for key in kept)

    @property
    def working_row_bytes(self) -> int:
        """The size of one row during `decode`, when a frame may not be resized yet."""
        decoders = [stage for stage in self._row_stages if isinstance(stage.connector, Decoder)]
        return max(self.row_bytes, sum(stage.spec.nbytes for stage in decoders))

    @property
    def sample_bytes(self) -> int:
        """The size of one sample, counting each column as if it had a next and a last value."""
        copies = 1
        if self.sample_spec.n_step is not None:
            copies += 1
        if self.sample_spec.last_obs:
            copies += 1
        step_bytes = sum(self.chain.spec(key).nbytes for key in self.outputs.values())
        return copies * self.sample_spec.slots * step_bytes

    def to_arrays(self, episodes: Episodes) -> EpisodeArrays:
        """Lays the needed columns out for sampling, and adds the targets. Images stay encoded."""
        names = list(self.chain.reach(self.outputs.values()))
        for name in names:
            if name not in episodes.columns:
                raise UserError(
                    f"{episodes.place('action', 0)}: the column '{name}' is missing here."
                )
        if any(self.chain.inputs[name].encoding for name in names):
            names += _ORIGIN
        needed = episodes.replace(columns={name: episodes.columns[name] for name in names})
        return self.add_targets(EpisodeArrays.of(needed))

    def add_targets(self, arrays: EpisodeArrays) -> EpisodeArrays:
        """For arrays of whole episodes. It drops the columns that only the targets read."""
        columns = dict(arrays.columns)
        for name, spec in self.chain.inputs.items():
            if name in columns and not spec.encoding:
                columns[name] = columns[name].astype(spec.dtype, copy=False)
        for stage in self._targets:
            columns[stage.output] = self._run_target(stage, arrays.replace(columns=columns))
        kept = self._keys_kept(self._targets)
        if self.is_encoded:
            kept += _ORIGIN
        return arrays.replace(columns={key: columns[key] for key in kept if key in columns})

    def decode(self, arrays: EpisodeArrays) -> EpisodeArrays:
        """Decodes the images, and runs the other stages that work row by row."""
        columns = dict(arrays.columns)
        for stage in self._row_stages:
            if isinstance(stage.connector, Decoder):
                columns[stage.output] = decode_rows(self.chain, stage, arrays).numpy()
            else:
                inputs = [columns[key] for key, _ in stage.inputs]
                columns[stage.output] = _run_in_slices(stage, inputs)
        kept = self._keys_kept(self._targets + self._row_stages)
        return arrays.replace(columns={key: columns[key] for key in kept})

    def stage_inputs(self, stage: Stage, arrays: EpisodeArrays) -> Iterator[list[Tensor]]:
        """What a stage gets at every step of the arrays, a slice at a time."""
        counts = arrays.entries["count"]
        entries = np.repeat(arrays.entries, counts)
        t = cols.ranges(arrays.entries["first"], counts)
        step_bytes = sum(self.chain.spec(key).nbytes for key, _ in stage.inputs)
        size = max(1, 4 * _SLICE_BYTES // step_bytes)
        for start in range(0, len(t), size):
            steps = slice(start, start + size)
            reader = ArrayStepReader.at(self.chain, arrays, entries[steps], t[steps])
            yield self.chain.stage_inputs(stage, reader)

    @property
    def _targets(self) -> list[Stage]:
        return [stage for stage in self.stages if isinstance(stage.connector, Target)]

    @functools.cached_property
    def _row_stages(self) -> list[Stage]:
        """The stages that `decode` runs."""
        at_hand = {*self.chain.inputs, *(stage.output for stage in self._targets)}
        stages = []
        for stage in self.chain.stages_for(self.outputs.values(), at_hand):
            if isinstance(stage.connector, Decoder) or self._runs_once_a_row(stage, at_hand):
                at_hand.add(stage.output)
                stages.append(stage)
        return stages

    def _runs_once_a_row(self, stage: Stage, at_hand: set[str]) -> bool:
        sources = [key for key, _ in stage.inputs]
        if not stage.is_per_step or isinstance(stage.connector, Augmentation):
            return False
        if not at_hand.issuperset(sources):
            return False
        enlarges = stage.spec.nbytes > sum(self.chain.spec(key).nbytes for key in sources)
        return stage.cpu_only or not enlarges

    def _keys_kept(self, computed: Sequence[Stage]) -> list[str]:
        """The columns that are still needed once these stages have run."""
        at_hand = [*self.chain.inputs, *(stage.output for stage in computed)]
        needed = set(self.outputs.values())
        for stage in self.chain.stages_for(self.outputs.values(), at_hand):
            needed.update(key for key, _ in stage.inputs)
        return [key for key in at_hand if key in needed]

    def _run_target(self, stage: Stage, arrays: EpisodeArrays) -> Array:
        assert isinstance(stage.connector, Target)
        entries = np.repeat(arrays.entries, arrays.sizes)
        t = np.arange(arrays.rows) - entries["start"]
        inputs = self.chain.stage_inputs(stage, ArrayStepReader.at(self.chain, arrays, entries, t))
        with stage.blamed():
            per_step = narrowed(stage.connector._over_episodes(inputs, arrays.entries))
        return np.asarray(per_step.numpy()[arrays.step_of_each_row()])


def _run_in_slices(stage: Stage, inputs: list[Array]) -> Array:
    if isinstance(stage.connector, ChannelsFirst) and inputs[0].ndim == 3:
        # Grey frames only gain an axis, which needs no copy.
        return inputs[0][:, None]
    result = np.empty((len(inputs[0]), *stage.spec.shape), stage.spec.dtype)
    size = max(1, _SLICE_BYTES // sum(column[:1].nbytes for column in inputs))
    for start in range(0, len(result), size):
        rows = slice(start, start + size)
        # Copies, since a user's stage may change its input in place.
        tensors = [torch.from_numpy(column[rows].copy()) for column in inputs]
        result[rows] = stage(*tensors).numpy()
    return result
