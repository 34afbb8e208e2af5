"""A chain of stages, and the one way that it is computed: for batches, acting and exports."""

import copy
import dataclasses
from collections.abc import Iterable
from typing import Any, Protocol

import pyarrow as pa
import torch
from torch import Tensor

from offline_rl.connectors.base import Augmentation, Connector, Decoder, Stats
from offline_rl.connectors.graph.stage import Stage, as_tuple, column_of, is_model_input, narrowed
from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec

Steps = tuple[int, ...]


class StepReader(Protocol):
    """N moments in episodes, and what is stored around them. Values are `[N, offsets, ...]`."""

    def holds(self, key: str) -> bool: ...

    def stored(self, key: str, offsets: Steps) -> Tensor: ...

    def padded(self, values: Tensor, offsets: Steps) -> Tensor:
        """Zeros for the steps before an episode's start."""

    def draws(self, stage: Stage) -> Tensor | None:
        """Random numbers for an augmentation, or None to leave it out."""


@dataclasses.dataclass
class Chain:
    connectors: list[Connector | None]
    inputs: dict[str, Spec]
    stages: dict[str, Stage] = dataclasses.field(default_factory=dict)
    # The key of each column's last version.
    outputs: dict[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.outputs = self.outputs or {name: name for name in self.inputs}

    def __str__(self) -> str:
        shown = {column_of(key) for stage in self.stages.values() for key, _ in stage.inputs}
        rows = [("data", n, s) for n, s in self.inputs.items() if n in shown or is_model_input(n)]
        for stage in self.stages.values():
            label = f"{stage.number}. {stage.label}" if stage.number else stage.label
            rows.append(
                (label + " [CPU only]" * stage.cpu_only, stage.connector.writes, stage.spec)
            )
        width = max(len(label) for label, _, _ in rows)
        return "\n".join(f"  {label:<{width}}  {name}: {spec}" for label, name, spec in rows)

    def spec(self, key: str) -> Spec:
        return self.stages[key].spec if key in self.stages else self.inputs[key]

    @property
    def output_specs(self) -> dict[str, Spec]:
        return {name: self.spec(key) for name, key in self.outputs.items()}

    @property
    def stats(self) -> dict[str, Stats]:
        return {s.name: s.stats for s in self.stages.values() if s.stats and s.fitted}

    def stages_for(self, keys: Iterable[str], held: Iterable[str] = ()) -> list[Stage]:
        """The stages that computing these keys runs, in order, if the `held` ones are at hand."""
        needed, held = set(keys), set(held)
        found = []
        for key, stage in reversed(self.stages.items()):
            if key in needed and key not in held:
                found.append(stage)
                needed |= {source for source, _ in stage.inputs}
        return found[::-1]

    def reach(self, keys: Iterable[str]) -> dict[str, tuple[int, int]]:
        """The earliest and latest offsets at which these keys read each input column."""
        spans = dict.fromkeys(keys, (0, 0))
        for stage in reversed(self.stages_for(spans)):
            earliest, latest = spans.pop(stage.output)
            for key, offsets in stage.inputs:
                span = earliest + min(as_tuple(offsets)), latest + max(as_tuple(offsets))
                old = spans.get(key, span)
                spans[key] = min(old[0], span[0]), max(old[1], span[1])
        return spans

    def inverses(self, name: str) -> list[Stage]:
        """The stages to undo, in order, to turn a model's action into one like the data's."""
        stages = [s for s in self.stages.values() if s.connector.writes == name][::-1]
        stages = [stage for stage in stages if not isinstance(stage.connector, Augmentation)]
        for stage in stages:
            if not hasattr(stage.connector, "inverse"):
                raise UserError(
                    f"{stage} changes '{name}', so a policy has to undo it. "
                    "Make it a Connector subclass with an inverse(action) method."
                )
        return stages

    def to(self, device: torch.device) -> "Chain":
        stages = {key: copy.copy(stage) for key, stage in self.stages.items()}
        for stage in stages.values():
            stage.stats = {name: value.to(device) for name, value in stage.stats.items()}
        return dataclasses.replace(self, stages=stages)

    def value(self, key: str, reader: StepReader) -> Tensor:
        """`[N, ...]`: a column at each of the moments."""
        return self._values(key, (0,), reader)[:, 0]

    def stage_inputs(self, stage: Stage, reader: StepReader, offsets: Steps = (0,)) -> list[Tensor]:
        inputs = []
        for key, own in stage.inputs:
            combined = tuple(outer + inner for outer in offsets for inner in as_tuple(own))
            values = self._values(key, combined, reader)
            steps = () if isinstance(own, int) else (len(own),)
            inputs.append(values.reshape(-1, *steps, *values.shape[2:]))
        return inputs

    def _values(self, key: str, offsets: Steps, reader: StepReader) -> Tensor:
        if reader.holds(key):
            return reader.stored(key, offsets)
        stage = self.stages[key]
        inputs = self.stage_inputs(stage, reader, offsets)
        if not isinstance(stage.connector, Augmentation):
            result = stage(*inputs)
        elif (draws := reader.draws(stage)) is None:
            result = inputs[0]
        else:
            result = stage(*inputs, draws)
        return reader.padded(result.reshape(-1, len(offsets), *result.shape[1:]), offsets)

    def decode(self, stage: Stage, rows: pa.Array) -> Any:
        assert isinstance(stage.connector, Decoder)
        with stage.blamed():
            array = stage.connector._decode(rows, self.spec(stage.inputs[0][0]))
            wide = array.dtype.kind == "u" and array.itemsize > 1
            return narrowed(torch.from_numpy(array.astype("int64") if wide else array))

    def check_history(self, keys: Iterable[str], history: int) -> None:
        """For data with no time order, which has only the frames that each transition stores."""
        for name, (earliest, _) in self.reach(keys).items():
            stored = history if column_names.root(name) == "obs" else 0
            if -earliest > stored:
                raise UserError(
                    f"The chain reads '{name}' {-earliest} steps back, but this data is single "
                    f"transitions with no time order, which store {stored} earlier steps of it. "
                    "Use less history, or data with whole episodes."
                )
