"""A recipe: what batches hold, and how stored episodes are prepared for them."""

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
from offline_rl.core.columns import Columns
from offline_rl.core.episode_arrays import Context, EpisodeArrays
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.data.source import Schema
from offline_rl.loader.samplers import SampleSpec
from offline_rl.loader.step_reader import ArrayStepReader, decoded

_ORIGIN = (column_names.FILE, column_names.ROW)
# Stages run over this many bytes at a time, which keeps their temporaries small.
_SLICE_BYTES = 2**21


@dataclasses.dataclass(frozen=True, eq=False)
class BatchPlan:
    chain: Chain
    # The batch's columns, by top-level name.
    columns: Sequence[str]
    sample_spec: SampleSpec

    @functools.cached_property
    def outputs(self) -> dict[str, str]:
        roots = [
            *self.columns,
            *["reward"] * (self.sample_spec.n_step is not None and "reward" in self.chain.outputs),
        ]
        return {
            name: key
            for name, key in self.chain.outputs.items()
            if column_names.root(name) in roots
        }

    @functools.cached_property
    def stages(self) -> list[Stage]:
        return self.chain.stages_for(self.outputs.values())

    @property
    def wanted(self) -> frozenset[str]:
        """The stored columns to read."""
        roots = {column_names.root(name) for name in self.chain.reach(self.outputs.values())}
        return frozenset(roots | ({"next_obs"} if self.sample_spec.n_step else set()))

    @property
    def context(self) -> Context:
        spans = self.chain.reach(self.outputs.values()).values()
        return self.sample_spec.context(-min(earliest for earliest, _ in spans))

    def check(self, schema: Schema) -> None:
        for name in self.columns:
            parts = column_names.under(name, self.chain.outputs)
            if not parts or any(self.chain.output_specs[part].encoding for part in parts):
                raise UserError(
                    f"The batch needs the column '{name}' as numbers, which the data lacks. It "
                    f"has: {', '.join(self.chain.outputs)}. Name the source with --column "
                    f"{name}=SOURCE."
                )
        self.sample_spec.check_order(schema.ordered)
        if not schema.ordered:
            self.chain.check_history(self.outputs.values(), schema.history)
            for stage in self._targets:
                raise UserError(
                    f"{stage} needs whole episodes, but this data is single transitions with no "
                    "time order. Leave the stage out, or use data with whole episodes."
                )

    @functools.cached_property
    def augments(self) -> bool:
        return any(isinstance(stage.connector, Augmentation) for stage in self.stages)

    @property
    def has_targets(self) -> bool:
        return bool(self._targets)

    @property
    def _targets(self) -> list[Stage]:
        return [stage for stage in self.stages if isinstance(stage.connector, Target)]

    @functools.cached_property
    def _cached(self) -> list[Stage]:
        """Stages that run once for each stored row: those that do not make it larger."""
        ready, cached = {*self.chain.inputs, *(stage.output for stage in self._targets)}, []
        for stage in self.chain.stages_for(self.outputs.values(), ready):
            sources = [key for key, _ in stage.inputs]
            small = stage.spec.nbytes <= sum(self.chain.spec(key).nbytes for key in sources)
            steady = stage.is_per_step and not isinstance(stage.connector, Augmentation)
            if isinstance(stage.connector, Decoder) or (
                steady and (small or stage.cpu_only) and ready >= set(sources)
            ):
                ready.add(stage.output)
                cached.append(stage)
        return cached

    def _held(self, computed: Sequence[Stage]) -> list[str]:
        """The keys to keep, once these stages have run."""
        at_hand = [*self.chain.inputs, *(stage.output for stage in computed)]
        rest = self.chain.stages_for(self.outputs.values(), at_hand)
        needed = {*self.outputs.values(), *(key for stage in rest for key, _ in stage.inputs)}
        return [key for key in at_hand if key in needed]

    @property
    def row_bytes(self) -> int:
        """Of a finished store."""
        return sum(self.chain.spec(key).nbytes for key in self._held(self._targets + self._cached))

    @property
    def sample_bytes(self) -> int:
        """Of one sample in a batch, counting each column as if it had a next and a last value."""
        copies = 1 + (self.sample_spec.n_step is not None) + self.sample_spec.last_obs
        step_bytes = sum(self.chain.spec(key).nbytes for key in self.outputs.values())
        return copies * self.sample_spec.width * step_bytes

    @property
    def working_row_bytes(self) -> int:
        """Of a store while it is being finished."""
        decoders = [stage for stage in self._cached if isinstance(stage.connector, Decoder)]
        return max(self.row_bytes, sum(stage.spec.nbytes for stage in decoders))

    @property
    def is_encoded(self) -> bool:
        return any(self.chain.spec(key).encoding for key in self._held(self._targets))

    @property
    def decodes_without_gil(self) -> bool:
        kinds = {type(stage.connector) for stage in self._cached}
        return DecodePNG in kinds and kinds <= {DecodePNG, ChannelsFirst, Resize}

    def start(self, episodes: Episodes) -> EpisodeArrays:
        """Computes the targets, which need whole episodes. Nothing is decoded for keeps."""
        sources = self.chain.reach(self.outputs.values())
        if absent := [name for name in sources if name not in episodes.columns]:
            raise UserError(
                f"{episodes.place('action', 0)}: the column '{absent[0]}' is missing here."
            )
        names = [
            *sources,
            *(_ORIGIN if any(self.chain.inputs[n].encoding for n in sources) else ()),
        ]
        return self.with_targets(
            EpisodeArrays.of(episodes.replace(columns={n: episodes.columns[n] for n in names}))
        )

    def with_targets(self, arrays: EpisodeArrays) -> EpisodeArrays:
        arrays = arrays.replace(columns=dict(arrays.columns))
        for name, spec in self.chain.inputs.items():
            if name in arrays.columns and not spec.encoding:
                arrays.columns[name] = arrays.columns[name].astype(spec.dtype, copy=False)
        for stage in self._targets:
            assert isinstance(stage.connector, Target)
            entries = np.repeat(arrays.entries, arrays.sizes)
            t = np.arange(arrays.rows) - entries["start"]
            inputs = self.chain.stage_inputs(
                stage, ArrayStepReader.at(self.chain, arrays, entries, t)
            )
            with stage.blamed():
                per_step = narrowed(stage.connector._over_episodes(inputs, arrays.entries))
            arrays.columns[stage.output] = per_step.numpy()[arrays.step_of_each_row()]
        kept = [*self._held(self._targets), *(_ORIGIN if self.is_encoded else ())]
        return arrays.replace(
            columns={key: arrays.columns[key] for key in kept if key in arrays.columns}
        )

    def finish(self, arrays: EpisodeArrays) -> EpisodeArrays:
        """Decodes, and runs the other stages that work row by row."""
        columns: Columns = dict(arrays.columns)
        for stage in self._cached:
            if isinstance(stage.connector, Decoder):
                columns[stage.output] = decoded(self.chain, stage, arrays).numpy()
            else:
                columns[stage.output] = _by_slices(stage, [columns[key] for key, _ in stage.inputs])
        return arrays.replace(
            columns={key: columns[key] for key in self._held(self._targets + self._cached)}
        )

    def stage_inputs(self, stage: Stage, arrays: EpisodeArrays) -> Iterator[list[Tensor]]:
        """What a stage gets at every step of the store, a slice at a time."""
        counts = arrays.entries["count"]
        entries, t = np.repeat(arrays.entries, counts), cols.ranges(arrays.entries["first"], counts)
        size = max(
            1, 4 * _SLICE_BYTES // sum(self.chain.spec(key).nbytes for key, _ in stage.inputs)
        )
        for start in range(0, len(t), size):
            reader = ArrayStepReader.at(
                self.chain, arrays, entries[start:][:size], t[start:][:size]
            )
            yield self.chain.stage_inputs(stage, reader)


def _by_slices(stage: Stage, inputs: list[np.ndarray]) -> np.ndarray:
    if isinstance(stage.connector, ChannelsFirst) and inputs[0].ndim == 3:
        return inputs[0][:, None]
    result = np.empty((len(inputs[0]), *stage.spec.shape), stage.spec.dtype)
    size = max(1, _SLICE_BYTES // sum(column[:1].nbytes for column in inputs))
    for start in range(0, len(result), size):
        # Copies, since a user's stage may change its input in place.
        rows = [torch.from_numpy(column[start : start + size].copy()) for column in inputs]
        result[start : start + size] = stage(*rows).numpy()
    return result
