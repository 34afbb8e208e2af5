"""`Chain`: a graph of stages. The same code computes it for batches, acting and exports."""

import copy
import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import torch
from torch import Tensor

from offline_rl.connectors.base import Augmentation, Connector, Decoder, Stats
from offline_rl.connectors.graph.stage import (
    Stage,
    StageInput,
    as_tuple,
    column_of,
    is_model_input,
    narrowed,
)
from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec
from offline_rl.core.terminal import lines

# Offsets from the present step.
Steps = tuple[int, ...]


class OffsetRange(NamedTuple):
    """The earliest and the latest offset at which a column is read. Both are inclusive."""

    earliest: int
    latest: int

    def union(self, other: "OffsetRange") -> "OffsetRange":
        return OffsetRange(min(self.earliest, other.earliest), max(self.latest, other.latest))


class StepReader(Protocol):
    """Reads stored columns around N steps of episodes. Values are `[N, offsets, ...]`."""

    def holds(self, key: str) -> bool:
        """Whether the key can be read with `stored`, so that the chain need not compute it."""

    def stored(self, key: str, offsets: Steps) -> Tensor:
        """The key's values at these offsets, with zeros before an episode's start."""

    def padded(self, values: Tensor, offsets: Steps) -> Tensor:
        """Returns `values` with zeros for the steps before an episode's start."""

    def draws(self, stage: Stage) -> Tensor | None:
        """`[N, draws]` uniform numbers for an augmentation, or None to skip it."""


@dataclasses.dataclass
class Chain:
    """The stages made from a list of connectors, which compute outputs from stored columns."""

    connectors: list[Connector | None]
    inputs: dict[str, Spec]
    # By the key that each writes, in the order that they run.
    stages: dict[str, Stage] = dataclasses.field(default_factory=dict)
    # The key of each column's last version.
    outputs: dict[str, str] = dataclasses.field(default_factory=dict)
    # The length of an action chunk. With None, a sample has one action and no chunk axis.
    chunk: int | None = None

    def __post_init__(self) -> None:
        self.outputs = self.outputs or {name: name for name in self.inputs}

    def __str__(self) -> str:
        """A table with a line for each input that is used, and for each stage."""
        read = {column_of(key) for stage in self.stages.values() for key in stage.input_keys}
        rows = []
        for name, spec in self.inputs.items():
            if name in read or is_model_input(name):
                rows.append(("data", f"{name}: {spec}"))
        for stage in self.stages.values():
            label = f"{stage.number}. {stage.label}" if stage.number else stage.label
            if stage.cpu_only:
                label += " [CPU only]"
            rows.append((label, f"{stage.connector.writes}: {stage.spec}"))
        width = max(len(label) for label, _ in rows)
        return lines(f"  {label:<{width}}  {column}" for label, column in rows)

    def spec(self, key: str) -> Spec:
        return self.stages[key].spec if key in self.stages else self.inputs[key]

    @property
    def output_specs(self) -> dict[str, Spec]:
        return {name: self.spec(key) for name, key in self.outputs.items()}

    @property
    def stats(self) -> dict[str, Stats]:
        """The statistics of the stages that have been fitted, by stage name."""
        fitted = [stage for stage in self.stages.values() if stage.stats and stage.fitted]
        return {stage.name: stage.stats for stage in fitted}

    def readers_of(self, key: str) -> list[Stage]:
        return [stage for stage in self.stages.values() if key in stage.input_keys]

    def key_after(self, name: str, signatures: Sequence[str]) -> str:
        """The key of the column `name` after the baked stages that have these signatures."""
        key = name
        for signature in signatures:
            readers = self.readers_of(key)
            if [_as_saved(stage.signature) for stage in readers] != [_as_saved(signature)]:
                found = " and ".join(stage.signature for stage in readers) or "nothing"
                raise UserError(
                    f"'{name}' was prepared with {', '.join(signatures)}, but this chain has "
                    f"{found} in the place of {signature}. Put the prepared connectors first, or "
                    "use the data that it was prepared from."
                )
            key = readers[0].output
        return key

    def stages_for(self, keys: Iterable[str], held: Iterable[str] = ()) -> list[Stage]:
        """The stages needed to compute `keys`, in order, given that the `held` keys are known."""
        held = set(held)
        found: dict[str, Stage] = {}
        needed = list(keys)
        # The list grows as it is walked.
        for key in needed:
            if key in self.stages and key not in held and key not in found:
                found[key] = self.stages[key]
                needed += found[key].input_keys
        return sorted(found.values(), key=lambda stage: stage.position)

    def reach(self, keys: Iterable[str]) -> dict[str, OffsetRange]:
        """The earliest and latest offsets at which these keys read each input column."""
        ranges = dict.fromkeys(keys, OffsetRange(0, 0))
        for stage in reversed(self.stages_for(ranges)):
            output = ranges.pop(stage.output)
            for key, offsets in stage.inputs:
                steps = as_tuple(offsets)
                needed = OffsetRange(output.earliest + min(steps), output.latest + max(steps))
                ranges[key] = ranges[key].union(needed) if key in ranges else needed
        return ranges

    def inverses(self, name: str) -> list[Stage]:
        """The stages to undo, in order, to turn a model's action into one like the data's."""
        stages = [
            stage
            for stage in reversed(self.stages.values())
            if stage.connector.writes == name and not isinstance(stage.connector, Augmentation)
        ]
        for stage in stages:
            if not hasattr(stage.connector, "inverse"):
                raise UserError(
                    f"{stage} changes '{name}', so a policy has to undo it. "
                    "Make it a Connector subclass with an inverse(action) method."
                )
        return stages

    def undone(self, name: str, action: Tensor, reader: StepReader) -> Tensor:
        """Turns a model's action, or chunk of actions, back into the data's units."""
        chunk = self.chunk
        rows = action.flatten(0, 1) if chunk else action
        for stage in self.inverses(name):
            others = [self.read(source, reader) for source in stage.inverse_inputs]
            if chunk:
                others = [each.repeat_interleave(chunk, 0) for each in others]
            rows = stage.invert(rows, *others)
        return rows.unflatten(0, (-1, chunk)) if chunk else rows

    def to(self, device: torch.device) -> "Chain":
        """A copy whose statistics are on `device`."""
        stages = {key: copy.copy(stage) for key, stage in self.stages.items()}
        for stage in stages.values():
            stage.stats = {name: value.to(device) for name, value in stage.stats.items()}
        return dataclasses.replace(self, stages=stages)

    def value(self, key: str, reader: StepReader) -> Tensor:
        """Computes a key at each of the reader's N steps, as `[N, ...]`."""
        return self._values(key, (0,), reader)[:, 0]

    def action_chunk(self, key: str, reader: StepReader) -> Tensor:
        """Computes an action's key for the `chunk` steps from each one, as `[N, chunk, ...]`."""
        assert self.chunk
        if reader.holds(key):
            return reader.stored(key, tuple(range(self.chunk)))
        stage = self.stages[key]
        result = self._run(stage, self.chunk_inputs(stage, reader), reader, self.chunk)
        return result.unflatten(0, (-1, self.chunk))

    def chunk_inputs(self, stage: Stage, reader: StepReader) -> list[Tensor]:
        """The arguments of a stage on actions, with a row for each action of each chunk.

        Other columns stay as they are at the chunk's first step, which is all that acting knows.
        """
        assert self.chunk
        inputs = []
        for source in stage.inputs:
            if column_names.root(source.key) == "action":
                inputs.append(self.action_chunk(source.key, reader).flatten(0, 1))
            else:
                inputs.append(self.read(source, reader).repeat_interleave(self.chunk, 0))
        return inputs

    def stage_inputs(self, stage: Stage, reader: StepReader, offsets: Steps = (0,)) -> list[Tensor]:
        """The arguments for running a stage at each of `offsets`, with `N * len(offsets)` rows."""
        repeats_first = stage.connector._repeats_first
        return [self.read(source, reader, offsets, repeats_first) for source in stage.inputs]

    def read(
        self,
        source: StageInput,
        reader: StepReader,
        offsets: Steps = (0,),
        repeats_first: bool = False,
    ) -> Tensor:
        """One input of a stage, for running it at each of `offsets`: `[N * len(offsets), K, ...]`.

        K is the number of the source's own offsets. A single offset has no such axis.
        """
        combined = tuple(outer + inner for outer in offsets for inner in as_tuple(source.offsets))
        values = self._values(source.key, combined, reader)
        window = values.reshape(-1, *source.steps_shape, *values.shape[2:])
        if not repeats_first:
            return window
        is_real = reader.padded(values.new_ones(values.shape[:2], dtype=torch.int64), combined)
        return _with_first_repeated(window, is_real.reshape(window.shape[:2]))

    def _values(self, key: str, offsets: Steps, reader: StepReader) -> Tensor:
        """Reads or computes a key at these offsets, as `[N, len(offsets), ...]`."""
        if reader.holds(key):
            return reader.stored(key, offsets)
        stage = self.stages[key]
        result = self._run(stage, self.stage_inputs(stage, reader, offsets), reader)
        values = result.reshape(-1, len(offsets), *result.shape[1:])
        return reader.padded(values, offsets)

    def _run(self, stage: Stage, inputs: list[Tensor], reader: StepReader, rows: int = 1) -> Tensor:
        """Runs a stage. `inputs` have `rows` rows for each step, which are augmented alike."""
        if not isinstance(stage.connector, Augmentation):
            return stage(*inputs)
        draws = reader.draws(stage)
        return inputs[0] if draws is None else stage(*inputs, draws.repeat_interleave(rows, 0))

    def decode(self, stage: Stage, rows: pa.Array) -> Any:
        """Runs a `Decoder` stage on encoded rows, and returns a tensor."""
        assert isinstance(stage.connector, Decoder)
        with stage.blamed():
            array = stage.connector._decode(rows, self.spec(stage.inputs[0].key))
            return narrowed(torch.from_numpy(array))

    def check_history(self, keys: Iterable[str], history: int) -> None:
        """Raises if `keys` read further back than data with no time order allows.

        Such data has only the `history` earlier observations that each transition stores.
        """
        for name, (earliest, _) in self.reach(keys).items():
            stored = history if column_names.root(name) == "obs" else 0
            if -earliest > stored:
                raise UserError(
                    f"The chain reads '{name}' {-earliest} steps back, but this data is single "
                    f"transitions with no time order, which store {stored} earlier steps of it. "
                    "Use less history, or data with whole episodes."
                )


def _with_first_repeated(window: Tensor, is_real: Tensor) -> Tensor:
    """Replaces the steps before an episode's start with its first step.

    `window` is `[N, K, ...]`. `is_real` is `[N, K]`, and 0 for those steps.
    """
    count, length = is_real.shape
    first_real = (length - is_real.sum(1, keepdim=True)).clamp(max=length - 1)
    slots = torch.arange(length, device=window.device).maximum(first_real)
    rows = length * torch.arange(count, device=window.device)[:, None] + slots
    return window.flatten(0, 1).index_select(0, rows.flatten()).reshape(window.shape)


def _as_saved(signature: str) -> str:
    """Drops what saving a connector may change: whether it has lists or tuples, and 1 or 1.0."""
    return re.sub(r"[\[\]()]|,(?=\))|(?<=\d)\.0\b", "", signature)
