"""`Stage`, a node of a chain's graph, and helpers for column keys and model inputs."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offline_rl.connectors.base import Connector, Fitted, Offsets, Stats
from offline_rl.core import column_names, serialization
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec

_OTHER_FLOATS = {torch.float64, torch.float16, torch.bfloat16}
# torch has few operations for these.
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


class StageInput(NamedTuple):
    """A column that a stage reads, and the steps at which it does."""

    # Each version of a column has a key of its own: `obs`, `obs#1`, `obs#2`.
    key: str
    offsets: Offsets

    @property
    def steps_shape(self) -> tuple[int, ...]:
        """The axes that the offsets add after the batch axis: none for one, `(K,)` for a list."""
        return () if isinstance(self.offsets, int) else (len(self.offsets),)


@dataclasses.dataclass
class Stage:
    """A connector in a chain, with the keys that it reads and writes and its fitted statistics."""

    connector: Connector
    # Its place in the user's list, from 1. Those that the library adds have place 0.
    number: int
    # How it is written in that list.
    label: str
    inputs: list[StageInput]
    # The key that it writes, and the spec of that key's rows.
    output: str
    spec: Spec = dataclasses.field(init=False)
    cpu_only: bool = False
    stats: Stats = dataclasses.field(default_factory=dict)
    # False while `stats` come from dummy rows, and only serve to find the shapes.
    fitted: bool = True

    @property
    def name(self) -> str:
        """The name that its statistics are saved under."""
        return f"{self.number}:{self.connector.writes}"

    @property
    def position(self) -> int:
        """Its place among all the chain's stages, from 1."""
        return int(self.output.rpartition("#")[2])

    @property
    def signature(self) -> str:
        """The connector and its settings as text. Prepared data lists its baked stages by this."""
        return self.connector._label()

    @property
    def input_keys(self) -> list[str]:
        return [source.key for source in self.inputs]

    @property
    def is_built_in(self) -> bool:
        wraps_function = hasattr(self.connector, "function")
        return serialization.is_ours(type(self.connector)) and not wraps_function

    @property
    def is_per_step(self) -> bool:
        """Whether it reads only the present step."""
        return all(offsets == 0 for _, offsets in self.inputs)

    @property
    def writes_action(self) -> bool:
        return column_names.root(self.output) == "action"

    @functools.cached_property
    def inverse_inputs(self) -> list[StageInput]:
        """What `inverse` takes after the action: nothing, or the other columns that it reads."""
        parameters = inspect.signature(self.connector.inverse).parameters.values()  # type: ignore[attr-defined]
        required = [
            each
            for each in parameters
            if each.kind == each.POSITIONAL_OR_KEYWORD
            and each.default is each.empty
            and each.name not in self.stats
        ]
        others = [
            source for source in self.inputs if column_of(source.key) != self.connector.writes
        ]
        return others if len(required) > 1 else []

    def __str__(self) -> str:
        connector_name = self.label.partition("(")[0]
        return f"Stage {self.number} ({connector_name})"

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._run(self.connector, inputs)

    def invert(self, action: Tensor, *others: Tensor) -> Tensor:
        return self._run(self.connector.inverse, (action, *others))  # type: ignore[attr-defined]

    def summarise(self, *inputs: Tensor) -> Stats:
        """A `Fitted` connector's summary of one block of rows."""
        assert isinstance(self.connector, Fitted)
        with self.blamed():
            arrays = [tensor.numpy() for tensor in inputs] if self.connector.cpu_only else inputs
            summary = self.connector.summarise(*arrays)
            return {name: torch.as_tensor(value) for name, value in summary.items()}

    def _run(self, function: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Tensor:
        """Calls `function` with the statistics, by way of NumPy if the stage is CPU-only."""
        with self.blamed():
            if not self.cpu_only:
                return narrowed(function(*inputs, **self.stats))
            stats = {name: value.cpu().numpy() for name, value in self.stats.items()}
            arrays = [tensor.cpu().numpy() for tensor in inputs]
            result = function(*arrays, **stats)
            return narrowed(torch.from_numpy(result.copy())).to(inputs[0].device)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns an exception from the connector into a `UserError` that names this stage."""
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            columns = ", ".join(f"'{column_of(key)}'" for key in self.input_keys)
            hint = ""
            if isinstance(error, TypeError | AttributeError) and not self.cpu_only:
                hint = " It gets torch tensors; for NumPy arrays, set cpu_only = True on its class."
            raise UserError(
                f"{self} failed on {columns}: {type(error).__name__}: "
                f"{str(error).rstrip('.')}.{hint}"
            ) from error


def narrowed(result: Any) -> Any:
    """Casts floats to float32, and unsigned types wider than a byte to int64, as in batches."""
    dtype = getattr(result, "dtype", None)
    if dtype in _OTHER_FLOATS:
        return result.to(torch.float32)
    if dtype in _WIDE_UNSIGNED:
        return result.to(torch.int64)
    return result


def column_of(key: str) -> str:
    """The column that a key is a version of: `obs` for `obs#2`."""
    return key.partition("#")[0]


def as_tuple(offsets: Offsets) -> tuple[int, ...]:
    return (offsets,) if isinstance(offsets, int) else tuple(offsets)


def spec_of(rows: Tensor) -> Spec:
    return Spec(tuple(rows.shape[1:]), str(rows.dtype).removeprefix("torch."))


def is_model_input(name: str) -> bool:
    return column_names.root(name) in ("obs", "prev_action", "prev_reward")


def model_inputs(specs: Mapping[str, Spec], conditions: Sequence[str] = ()) -> dict[str, Spec]:
    """The specs of the columns that a model gets, in an order that does not depend on the file.

    Each condition, such as `goal`, adds a copy of the observation's: `goal_obs`.
    """
    names = sorted(specs, key=column_names.natural_key)
    inputs = {name: specs[name] for name in names if is_model_input(name)}
    if conditions and column_names.under(column_names.ACHIEVED_GOAL, names):
        # The policy would follow the logger's own goal, and not the one that it is given.
        for name in column_names.under(column_names.DESIRED_GOAL, names):
            del inputs[name]
    for condition in conditions:
        inputs |= {f"{condition}_{name}": specs[name] for name in column_names.of_condition(names)}
    return inputs
