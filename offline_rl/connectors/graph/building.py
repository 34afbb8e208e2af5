"""Builds a chain from a user's list, trying each stage on stand-in rows to find its shape."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors.base import (
    Augmentation,
    Connector,
    Decoder,
    Fitted,
    Stats,
    Target,
    as_connector,
)
from offline_rl.connectors.builtin.observations import ChannelsFirst
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import (
    Stage,
    as_tuple,
    column_of,
    is_model_input,
    narrowed,
    spec_of,
)
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episode_arrays import ENTRY, computable
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec

_TRIAL_ROWS = 3


def build(
    connectors: Sequence[Any],
    specs: Mapping[str, Spec],
    stats: Mapping[str, Stats] | None = None,
    samples: Columns | None = None,
    first_number: int = 1,
) -> Chain:
    """`samples` are real rows of the encoded columns. A `None` in the list is skipped."""
    if not isinstance(connectors, Sequence):
        raise UserError(f"connectors must be a list, but is {connectors!r}.")
    inputs = {
        name: _as_input(name, spec) for name, spec in specs.items() if spec.encoding != "text"
    }
    listed = [None if item is None else as_connector(item) for item in connectors]
    builder = _Builder(Chain(listed, inputs), stats or {}, samples or {})
    for name in inputs:
        builder.arrange_picture(name)
    for number, connector in enumerate(listed, first_number):
        if connector is None:
            continue
        for part in connector._expand(builder.chain.output_specs):
            builder.add(part, number, connector._label())
            if isinstance(part, Decoder):
                builder.arrange_picture(part.writes)
    for name, spec in builder.chain.output_specs.items():
        if spec.encoding and column_names.root(name) in ("obs", "action"):
            raise UserError(
                f"'{name}' holds {_bytes_of(spec)}. Put {_decoder_for(spec)} in the chain."
            )
    return builder.chain


def _as_input(name: str, spec: Spec) -> Spec:
    if spec.encoding:
        return spec
    return Spec(spec.shape, "float32" if name == "reward" else computable(spec.dtype).name)


def _bytes_of(spec: Spec) -> str:
    return "PNG or JPEG bytes" if spec.encoding == "image" else "bytes"


def _decoder_for(spec: Spec) -> str:
    return "DecodePNG" if spec.encoding == "image" else "a Decoder"


class _Builder:
    def __init__(self, chain: Chain, stats: Mapping[str, Stats], samples: Columns) -> None:
        self.chain, self.stats, self.samples = chain, stats, samples

    def arrange_picture(self, name: str) -> None:
        spec = self.chain.output_specs[name]
        if column_names.root(name) == "obs" and not spec.encoding and ChannelsFirst.is_needed(spec):
            self.add(ChannelsFirst(column=name), 0, "channels first")

    def add(self, connector: Connector, number: int, label: str) -> None:
        chain, reads = self.chain, connector.reads
        reads = reads if isinstance(reads, Mapping) else dict.fromkeys(reads, 0)
        inputs = [(chain.outputs.get(name, name), offsets) for name, offsets in reads.items()]
        key = f"{connector.writes}#{len(chain.stages) + 1}"
        stage = Stage(connector, number, label, inputs, key, connector.cpu_only)
        self._check_inputs(stage)
        chain.stages[key] = stage
        self._check_order(stage)
        stage.spec = self._try(stage)
        shapes = [chain.spec(source).shape for source, _ in inputs]
        declared = connector.output_shape(*shapes)
        expected = shapes[0] if isinstance(connector, Augmentation) else declared
        if expected is not None and tuple(expected) != stage.spec.shape:
            raise UserError(
                f"{stage} must give rows of shape {list(expected)}, but gives "
                f"{list(stage.spec.shape)}."
            )
        chain.outputs[connector.writes] = key

    def _check_inputs(self, stage: Stage) -> None:
        for key, offsets in stage.inputs:
            if column_of(key) not in self.chain.outputs:
                raise UserError(
                    f"{stage} reads '{key}', which the data lacks. The columns here are: "
                    f"{', '.join(self.chain.outputs)}. Name one of them with column=."
                )
            spec = self.chain.spec(key)
            if spec.encoding and not isinstance(stage.connector, Decoder):
                raise UserError(
                    f"{stage} needs '{key}' as an array but found {_bytes_of(spec)}. "
                    f"Put {_decoder_for(spec)} before it."
                )
            if max(as_tuple(offsets)) > 0:
                raise UserError(
                    f"{stage} reads '{column_of(key)}' at offset +{max(as_tuple(offsets))}, which "
                    "is the future. Use offsets of 0 or less, or a Target, which gets whole "
                    "episodes."
                )

    def _check_order(self, stage: Stage) -> None:
        """What a policy sees must be known when it acts."""
        chain, writes = self.chain, stage.connector.writes
        earlier = chain.stages_for(key for key, _ in stage.inputs)
        augmented = [s for s in earlier if isinstance(s.connector, Augmentation)]
        if augmented and (not stage.is_per_step or isinstance(stage.connector, Target)):
            raise UserError(f"{stage} reads several steps, so put it before {augmented[0]}.")
        if not is_model_input(writes) and writes != "action_mask":
            return
        for target in [*earlier, stage]:
            if isinstance(target.connector, Target):
                raise UserError(
                    f"{stage} makes '{writes}' from {target}, a Target, which does not run when "
                    "acting. Put it before the Target, or write another column."
                )
        for name, (_, latest) in chain.reach([stage.output]).items():
            if column_names.root(name) in ("action", "reward") and latest >= 0:
                raise UserError(
                    f"{stage} makes '{writes}' from this step's '{name}', which is not yet known "
                    "when acting. Read it at offset -1."
                )

    def _try(self, stage: Stage) -> Spec:
        connector, key = stage.connector, stage.inputs[0][0]
        if isinstance(connector, Decoder):
            rows = cols.take(self.samples[key], np.zeros(_TRIAL_ROWS, np.int64))
            result: Any = self.chain.decode(stage, rows)
        elif isinstance(connector, Target):
            entries = np.zeros(1, ENTRY)
            entries["length"], entries["has_final"] = _TRIAL_ROWS, True
            with stage.blamed():
                result = narrowed(connector._over_episodes(self._stand_ins(stage, 1), entries))
        else:
            inputs = self._stand_ins(stage)
            if isinstance(connector, Fitted):
                stage.fitted = stage.name in self.stats
                with stage.blamed():
                    stage.stats = (
                        self.stats[stage.name]
                        if stage.fitted
                        else connector.finish(stage.summarise(*inputs))
                    )
            if isinstance(connector, Augmentation):
                inputs.append(torch.zeros(_TRIAL_ROWS, connector.draws))
            result = stage(*inputs)
            if isinstance(result, np.ndarray):
                stage.cpu_only = True
                result = stage(*inputs)
        if not isinstance(result, Tensor) or result.shape[:1] != (_TRIAL_ROWS,):
            found = (
                f"shape {list(result.shape)}"
                if isinstance(result, Tensor)
                else type(result).__name__
            )
            raise UserError(
                f"{stage} must return one array with a row for each of its N input rows, "
                f"but gave {found} for N = {_TRIAL_ROWS}."
            )
        return spec_of(result)

    def _stand_ins(self, stage: Stage, extra_rows: int = 0) -> list[Tensor]:
        tensors = []
        for key, offsets in stage.inputs:
            spec, steps = self.chain.spec(key), () if isinstance(offsets, int) else (len(offsets),)
            rows = np.zeros((_TRIAL_ROWS + extra_rows, *steps, *spec.shape), spec.dtype)
            tensors.append(torch.from_numpy(rows))
        return tensors
