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
from offline_rl.core.episode_arrays import Context, Store
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.data.source import Form
from offline_rl.loader.samplers import Sampling
from offline_rl.loader.step_reader import StoreMoments, decoded

_ORIGIN = (column_names.FILE, column_names.ROW)
# Stages run over this many bytes at a time, which keeps their temporaries small.
_SLICE_BYTES = 2**21


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    chain: Chain
    # The batch's columns, by top-level name.
    columns: Sequence[str]
    sampling: Sampling

    @functools.cached_property
    def outputs(self) -> dict[str, str]:
        roots = [
            *self.columns,
            *["reward"] * (self.sampling.n_step is not None and "reward" in self.chain.outputs),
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
        return frozenset(roots | ({"next_obs"} if self.sampling.n_step else set()))

    @property
    def context(self) -> Context:
        spans = self.chain.reach(self.outputs.values()).values()
        return self.sampling.context(-min(earliest for earliest, _ in spans))

    def check(self, form: Form) -> None:
        for name in self.columns:
            parts = column_names.under(name, self.chain.outputs)
            if not parts or any(self.chain.output_specs[part].encoding for part in parts):
                raise UserError(
                    f"The batch needs the column '{name}' as numbers, which the data lacks. It "
                    f"has: {', '.join(self.chain.outputs)}. Name the source with --column "
                    f"{name}=SOURCE."
                )
        self.sampling.check_order(form.ordered)
        if not form.ordered:
            self.chain.check_history(self.outputs.values(), form.history)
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
        copies = 1 + (self.sampling.n_step is not None) + self.sampling.last_obs
        step_bytes = sum(self.chain.spec(key).nbytes for key in self.outputs.values())
        return copies * self.sampling.width * step_bytes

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

    def start(self, episodes: Episodes) -> Store:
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
            Store.of(episodes.replace(columns={n: episodes.columns[n] for n in names}))
        )

    def with_targets(self, store: Store) -> Store:
        store = store.replace(columns=dict(store.columns))
        for name, spec in self.chain.inputs.items():
            if name in store.columns and not spec.encoding:
                store.columns[name] = store.columns[name].astype(spec.dtype, copy=False)
        for stage in self._targets:
            assert isinstance(stage.connector, Target)
            entries = np.repeat(store.entries, store.sizes)
            t = np.arange(store.rows) - entries["start"]
            inputs = self.chain.stage_inputs(stage, StoreMoments.at(self.chain, store, entries, t))
            with stage.blamed():
                per_step = narrowed(stage.connector._over_episodes(inputs, store.entries))
            store.columns[stage.output] = per_step.numpy()[store.step_of_each_row()]
        kept = [*self._held(self._targets), *(_ORIGIN if self.is_encoded else ())]
        return store.replace(
            columns={key: store.columns[key] for key in kept if key in store.columns}
        )

    def finish(self, store: Store) -> Store:
        """Decodes, and runs the other stages that work row by row."""
        columns: Columns = dict(store.columns)
        for stage in self._cached:
            if isinstance(stage.connector, Decoder):
                columns[stage.output] = decoded(self.chain, stage, store).numpy()
            else:
                columns[stage.output] = _by_slices(stage, [columns[key] for key, _ in stage.inputs])
        return store.replace(
            columns={key: columns[key] for key in self._held(self._targets + self._cached)}
        )

    def stage_inputs(self, stage: Stage, store: Store) -> Iterator[list[Tensor]]:
        """What a stage gets at every step of the store, a slice at a time."""
        counts = store.entries["count"]
        entries, t = np.repeat(store.entries, counts), cols.ranges(store.entries["first"], counts)
        size = max(
            1, 4 * _SLICE_BYTES // sum(self.chain.spec(key).nbytes for key, _ in stage.inputs)
        )
        for start in range(0, len(t), size):
            moments = StoreMoments.at(self.chain, store, entries[start:][:size], t[start:][:size])
            yield self.chain.stage_inputs(stage, moments)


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
