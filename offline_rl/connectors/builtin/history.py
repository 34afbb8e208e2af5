"""Built-in connectors for what happened one step earlier."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor

from offline_rl.connectors.base import Connector
from offline_rl.core import column_names
from offline_rl.core.specs import Spec


@dataclasses.dataclass(frozen=True)
class PrevActionReward(Connector):
    """Adds `prev_action` and `prev_reward` to the model's input. Both are 0 at the first step."""

    action: bool = True
    reward: bool = True

    def _expand(self, specs: Mapping[str, Spec]) -> list[Connector]:
        names = []
        if self.action:
            names += column_names.under("action", specs)
        if self.reward:
            names.append("reward")
        return [_Previous(column=name) for name in names]


@dataclasses.dataclass(frozen=True)
class _Previous(Connector):
    """Writes the previous step's value of a column as `prev_COLUMN`."""

    offsets = -1

    @property
    def writes(self) -> str:
        return f"prev_{self.column}"

    def __call__(self, value: Tensor) -> Tensor:
        return value


@dataclasses.dataclass(frozen=True)
class StateColumns(Connector):
    """Adds `state_in` and `next_state_in`, the recurrent state before and after each step.

    They are the initial state, `size` zeros, unless `recorded` takes them from the `state_out`
    column. `train` fills in the size of its model's state.
    """

    size: int | None = None
    recorded: bool = False
    column: str = dataclasses.field(default="state_out", kw_only=True)

    def _expand(self, specs: Mapping[str, Spec]) -> list[Connector]:
        if self.recorded:
            parts = self._recorded_columns(specs)
            return [
                _RecordedState("state_in", offset=-1, parts=parts),
                _RecordedState("next_state_in", offset=0, parts=parts),
            ]
        action = column_names.under("action", specs)[0]
        return [
            _InitialState("state_in", self.size, column=action),
            _InitialState("next_state_in", self.size, column=action),
        ]

    def _recorded_columns(self, specs: Mapping[str, Spec]) -> tuple[str, ...]:
        """The columns that hold the state, such as `state_out_0` or `state_out/h`, in order."""
        names = []
        for name in specs:
            unnumbered = column_names.root(name).rstrip("_0123456789")
            if self.column in (name, unnumbered):
                names.append(name)
        if not names:
            return (self.column,)
        # An LSTM's state is h and then c.
        names.sort(key=lambda name: (name.endswith("/c"), column_names.natural_key(name)))
        return tuple(names)


@dataclasses.dataclass(frozen=True)
class _InitialState(Connector):
    """Writes `size` zeros to the column `name`. Its input only gives the number of rows."""

    name: str
    size: int | None

    @property
    def writes(self) -> str:
        return self.name

    def __call__(self, any_column: Tensor) -> Tensor:
        if self.size is None:
            raise ValueError("give it size=, or recorded=True, or train a recurrent model")
        return any_column.new_zeros((any_column.shape[0], self.size), dtype=torch.float32)


@dataclasses.dataclass(frozen=True)
class _RecordedState(Connector):
    """Joins the columns `parts`, read at `offset`, into one vector in the column `name`."""

    name: str
    offset: int
    parts: tuple[str, ...]

    @property
    def reads(self) -> dict[str, int]:
        return dict.fromkeys(self.parts, self.offset)

    @property
    def writes(self) -> str:
        return self.name

    def __call__(self, *parts: Tensor) -> Tensor:
        return torch.cat([part.reshape(part.shape[0], -1).float() for part in parts], 1)
