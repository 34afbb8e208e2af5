"""Builds a chain from a user's list, trying each stage on dummy rows to find its shape."""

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
    require_list,
    text_decoders,
)
from offline_rl.connectors.builtin.actions import RelativeActions
from offline_rl.connectors.builtin.observations import ChannelsFirst
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import (
    Stage,
    StageInput,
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
    chunk: int | None = None,
) -> Chain:
    """Builds and checks the chain for data whose columns have these `specs`.

    Args:
        connectors: Connectors or plain functions. A `None` keeps its number, and is skipped.
        stats: Fitted statistics by stage name. A stage that finds none is marked as not fitted.
        samples: Real rows of the encoded columns, to try decoders on.
        first_number: The stage number of the first connector.
        chunk: The length of an action chunk, or None for single actions.
    """
    require_list(connectors)
    texts = text_decoders(connectors, specs)
    inputs = {
        name: _input_spec(name, spec)
        for name, spec in specs.items()
        if spec.encoding != "text" or name in texts
    }
    listed = [None if item is None else as_connector(item) for item in connectors]
    builder = _Builder(Chain(listed, inputs, chunk=chunk), stats or {}, samples or {})
    for name in inputs:
        builder.add_channels_first(name)
    for number, connector in enumerate(listed, first_number):
        if connector is None:
            continue
        for part in connector._expand(builder.specs):
            builder.add(part, number, connector._label())
            if isinstance(part, Decoder):
                builder.add_channels_first(part.writes)
    for name, spec in builder.chain.output_specs.items():
        if spec.encoding and column_names.root(name) in ("obs", "action"):
            raise UserError(
                f"'{name}' holds {_encoding_name(spec)}. Put {_decoder_name(spec)} in the chain."
            )
    return builder.chain


def _input_spec(name: str, spec: Spec) -> Spec:
    """A stored column's spec as the chain gets it, in a type that torch can compute with."""
    if spec.encoding:
        return spec
    dtype = "float32" if name == "reward" else computable(spec.dtype).name
    return Spec(spec.shape, dtype)


def _encoding_name(spec: Spec) -> str:
    return "PNG or JPEG bytes" if spec.encoding == "image" else str(spec.encoding)


def _decoder_name(spec: Spec) -> str:
    return "DecodePNG" if spec.encoding == "image" else "a Decoder"


class _Builder:
    """Adds stages to a chain one at a time, and checks each as it is added."""

    def __init__(self, chain: Chain, stats: Mapping[str, Stats], samples: Columns) -> None:
        self.chain = chain
        self.stats = stats
        self.samples = samples
        # As `chain.output_specs`, which would be worked out anew for each of thousands of stages.
        self.specs = chain.output_specs

    def add_channels_first(self, name: str) -> None:
        """Adds `ChannelsFirst` if the column is an observation that holds decoded pictures."""
        spec = self.specs[name]
        if column_names.root(name) == "obs" and not spec.encoding and spec.is_channels_last_image:
            self.add(ChannelsFirst(column=name), 0, "channels first")

    def add(self, connector: Connector, number: int, label: str) -> None:
        """Appends a stage that reads the latest version of each of its columns."""
        chain = self.chain
        reads = connector.reads
        if not isinstance(reads, Mapping):
            reads = dict.fromkeys(reads, 0)
        inputs = [
            StageInput(chain.outputs.get(name, name), offsets) for name, offsets in reads.items()
        ]
        key = f"{connector.writes}#{len(chain.stages) + 1}"
        stage = Stage(connector, number, label, inputs, key, connector.cpu_only)
        self._check_inputs(stage)
        chain.stages[key] = stage
        self._check_order(stage)
        stage.spec = self._infer_spec(stage)
        self._check_declared_shape(stage)
        chain.outputs[connector.writes] = key
        self.specs[connector.writes] = stage.spec

    def _check_inputs(self, stage: Stage) -> None:
        """Checks that each input exists, is decoded, and is not read from the future."""
        for key, offsets in stage.inputs:
            if column_of(key) not in self.chain.outputs:
                setting = "to" if getattr(stage.connector, "to", None) == key else "column"
                raise UserError(
                    f"{stage} reads '{key}', which the data lacks. The columns here are: "
                    f"{', '.join(self.chain.outputs)}. Name one of them with {setting}=."
                )
            spec = self.chain.spec(key)
            if spec.encoding and not isinstance(stage.connector, Decoder):
                raise UserError(
                    f"{stage} needs '{key}' as an array but found {_encoding_name(spec)}. "
                    f"Put {_decoder_name(spec)} before it."
                )
            latest = max(as_tuple(offsets))
            if latest > 0:
                raise UserError(
                    f"{stage} reads '{column_of(key)}' at offset +{latest}, which is the future. "
                    "Use offsets of 0 or less, or a Target, which gets whole episodes."
                )

    def _check_order(self, stage: Stage) -> None:
        """Checks that the stage can follow those whose results it reads."""
        earlier = self.chain.stages_for(stage.input_keys)
        augmentations = [other for other in earlier if isinstance(other.connector, Augmentation)]
        reads_several_steps = not stage.is_per_step or isinstance(stage.connector, Target)
        if augmentations and reads_several_steps:
            raise UserError(f"{stage} reads several steps, so put it before {augmentations[0]}.")
        scalers = [other for other in earlier if isinstance(other.connector, Fitted)]
        if scalers and isinstance(stage.connector, RelativeActions):
            raise UserError(f"{stage} needs the data's own units, so put it before {scalers[0]}.")
        writes = stage.connector.writes
        if is_model_input(writes) or writes == "action_mask":
            self._check_known_when_acting(stage, earlier)
        if self.chain.chunk and stage.writes_action:
            self._check_suits_chunks(stage)

    def _check_suits_chunks(self, stage: Stage) -> None:
        for key, offsets in stage.inputs:
            if column_names.root(key) == "action" and offsets != 0:
                raise UserError(
                    f"{stage} changes an action by earlier actions, which does not go with "
                    "chunk=. Make it relative to the observation instead."
                )

    def _check_known_when_acting(self, stage: Stage, earlier: list[Stage]) -> None:
        """Checks that a policy's input needs no Target, nor this step's action or reward."""
        writes = stage.connector.writes
        for target in [*earlier, stage]:
            if isinstance(target.connector, Target):
                raise UserError(
                    f"{stage} makes '{writes}' from {target}, a Target, which does not run when "
                    "acting. Put it before the Target, or write another column."
                )
        for name, (_, latest) in self.chain.reach([stage.output]).items():
            if column_names.root(name) in ("action", "reward") and latest >= 0:
                raise UserError(
                    f"{stage} makes '{writes}' from this step's '{name}', which is not yet known "
                    "when acting. Read it at offset -1."
                )

    def _check_declared_shape(self, stage: Stage) -> None:
        """Checks the output against `output_shape`. An augmentation must keep its input's."""
        input_shapes = [self.chain.spec(key).shape for key in stage.input_keys]
        declared = stage.connector.output_shape(*input_shapes)
        expected = input_shapes[0] if isinstance(stage.connector, Augmentation) else declared
        if expected is not None and tuple(expected) != stage.spec.shape:
            raise UserError(
                f"{stage} must give rows of shape {list(expected)}, but gives "
                f"{list(stage.spec.shape)}."
            )

    def _infer_spec(self, stage: Stage) -> Spec:
        """The spec of the stage's output, found by running it on a few rows."""
        result = self._trial_run(stage)
        if isinstance(result, Tensor) and result.shape[:1] == (_TRIAL_ROWS,):
            return spec_of(result)
        if isinstance(result, Tensor):
            returned = f"shape {list(result.shape)}"
        else:
            returned = type(result).__name__
        raise UserError(
            f"{stage} must return one array with a row for each of its N input rows, "
            f"but gave {returned} for N = {_TRIAL_ROWS}."
        )

    def _trial_run(self, stage: Stage) -> Any:
        """Runs the stage on `_TRIAL_ROWS` rows. If it returns NumPy, it is marked CPU-only."""
        connector = stage.connector
        first_key = stage.inputs[0].key
        if isinstance(connector, Decoder):
            rows = cols.take(self.samples[first_key], np.zeros(_TRIAL_ROWS, np.int64))
            return self.chain.decode(stage, rows)
        if isinstance(connector, Target):
            # One episode, with an extra row for its final observation.
            entries = np.zeros(1, ENTRY)
            entries["length"] = _TRIAL_ROWS
            entries["has_final"] = True
            with stage.blamed():
                episode = self._dummy_inputs(stage, _TRIAL_ROWS + 1)
                return narrowed(connector._over_episodes(episode, entries))

        inputs = self._dummy_inputs(stage, _TRIAL_ROWS)
        if isinstance(connector, Fitted):
            self._set_stats(stage, connector, inputs)
        if isinstance(connector, Augmentation):
            inputs.append(torch.zeros(_TRIAL_ROWS, connector.draws))
        result: Any = stage(*inputs)
        if isinstance(result, np.ndarray):
            stage.cpu_only = True
            result = stage(*inputs)
        return result

    def _set_stats(self, stage: Stage, connector: Fitted, dummy_inputs: list[Tensor]) -> None:
        """Gives the stage its fitted statistics, or else placeholders from the dummy inputs."""
        stage.fitted = stage.name in self.stats
        if stage.fitted:
            stage.stats = self.stats[stage.name]
            return
        with stage.blamed():
            stage.stats = connector.finish(stage.summarise(*dummy_inputs))

    def _dummy_inputs(self, stage: Stage, rows: int) -> list[Tensor]:
        """Zeros in the shape and type of each of the stage's inputs."""
        tensors = []
        for source in stage.inputs:
            spec = self.chain.spec(source.key)
            zeros = np.zeros((rows, *source.steps_shape, *spec.shape), spec.dtype)
            tensors.append(torch.from_numpy(zeros))
        return tensors
