"""The connector base classes, and how connectors are saved and restored.

A subclass is a frozen dataclass with a `__call__`.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from offline_rl.core import column_names, serialization, user_code
from offline_rl.core import columns as cols
from offline_rl.core.errors import UserError
from offline_rl.core.serialization import Configurable
from offline_rl.core.specs import Array, Spec

Offsets = int | Sequence[int]
Stats = dict[str, Tensor]

# A plain function works on the column that its first parameter names, and otherwise on `obs`.
_COLUMN_BY_PARAMETER = {
    "reward": "reward",
    "rewards": "reward",
    "action": "action",
    "actions": "action",
}


@dataclasses.dataclass(frozen=True)
class Connector(Configurable):
    """A transform of one column. The same code runs in training, in acting and inside an export.

    `__call__` gets one tensor for each entry of `reads`: `[N, ...]` for a single offset, and
    `[N, K, ...]` for K of them. Steps before the episode's start are zeros. It returns `[N, ...]`.
    """

    column: str = dataclasses.field(default="obs", kw_only=True)
    # Set this to get and return NumPy arrays. Such a stage runs on the CPU and cannot be exported.
    cpu_only: ClassVar[bool] = False
    __call__: ClassVar[Callable[..., Any]]

    @property
    def offsets(self) -> Offsets:
        """The steps of `column` to read, counted from the present one."""
        return 0

    @property
    def reads(self) -> Mapping[str, Offsets]:
        """The offsets to read from each column, in the order that `__call__` gets them."""
        return {self.column: self.offsets}

    @property
    def writes(self) -> str:
        """The column that the result replaces or adds."""
        return self.column

    def output_shape(self, *shapes: tuple[int, ...]) -> tuple[int, ...] | None:
        """Optionally declares the shape of one output row, which is then checked."""
        return None

    @property
    def _repeats_first(self) -> bool:
        """Whether to pad with the episode's first step, not zeros. `offsets` is then a range."""
        return False

    def _expand(self, specs: Mapping[str, Spec]) -> list["Connector"]:
        """The connectors to run: itself, or a copy for each suitable part of a Dict or Tuple."""
        parts = [] if self.column in specs else column_names.under(self.column, specs)
        if not parts or self.column not in self.reads:
            return [self]
        suitable = [part for part in parts if self._suits(part, specs[part])]
        expanded = [dataclasses.replace(self, column=part) for part in suitable]
        # A subclass whose `reads` does not follow `column` cannot be pointed at a part.
        if all(connector.column in connector.reads for connector in expanded):
            return expanded
        return [self]

    def _suits(self, name: str, spec: Spec) -> bool:
        """Whether the connector applies to the part `name` of a Dict or Tuple column."""
        return not name.endswith("/action_mask")

    def _label(self) -> str:
        """The class name with the settings that differ from their defaults."""
        settings = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if hasattr(value, "tolist") and value.ndim:
                value = serialization.with_tuples(value.tolist())
            if value != field.default:
                settings.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(settings)})"


@dataclasses.dataclass(frozen=True)
class Fitted(Connector):
    """A connector with statistics from the data, which `__call__` gets as keywords."""

    # Gets a block of rows as `__call__` does, and returns its summary.
    summarise: ClassVar[Callable[..., Stats]]

    def merge(self, left: Stats, right: Stats) -> Stats:
        """Joins the summaries of two blocks. By default they are added."""
        return {name: left[name] + right[name] for name in left}

    def finish(self, summary: Stats) -> Stats:
        """The statistics, from the summary of all the data."""
        return summary


def merge_ranges(left: Stats, right: Stats) -> Stats:
    """Joins two summaries that each hold a `low` and a `high`."""
    return {"low": left["low"].minimum(right["low"]), "high": left["high"].maximum(right["high"])}


@dataclasses.dataclass(frozen=True)
class Decoder(Connector):
    """Turns a list of stored byte strings into an array like the environment's observations.

    If its `column` is text, it gets a list of strings, in training and in acting alike.
    """

    def _expand(self, specs: Mapping[str, Spec]) -> list[Connector]:
        parts = column_names.under(self.column, specs)
        if not parts:
            return [self]
        suitable = [part for part in parts if self._suits(part, specs[part])]
        return [dataclasses.replace(self, column=part) for part in suitable]

    def _suits(self, name: str, spec: Spec) -> bool:
        # Text stays a label unless it is asked for by name.
        return name == self.column if spec.encoding == "text" else bool(spec.encoding)

    def _decode(self, column: pa.Array, spec: Spec) -> Array:
        return np.asarray(self(column.to_pylist()))


def text_decoders(connectors: Iterable[Any], specs: Mapping[str, Spec]) -> dict[str, Decoder]:
    """Maps each text column that a decoder reads to that decoder. Other text is label-encoded."""
    texts = {name: spec for name, spec in specs.items() if spec.encoding == "text"}
    found: dict[str, Decoder] = {}
    for decoder in (each for each in connectors if isinstance(each, Decoder)):
        for name in column_names.under(decoder.column, texts):
            if decoder._suits(name, texts[name]):
                found.setdefault(name, decoder)
    return found


@dataclasses.dataclass(frozen=True)
class Augmentation(Connector):
    """Changes training batches only. After its input it gets `[N, draws]` numbers in [0, 1)."""

    draws: ClassVar[int] = 1


@dataclasses.dataclass(frozen=True)
class Target(Connector):
    """Computes a training column from one whole episode, before any window is cut.

    `__call__` gets a tensor for each name in `reads`, and the keyword `terminated`. Observations
    have T+1 rows where the final one is known, and all else has T. It returns T rows.
    """

    column: str = dataclasses.field(default="reward", kw_only=True)

    def _over_episodes(self, inputs: Sequence[Tensor], entries: Array) -> Tensor:
        """Calls the connector on each episode, and returns one row for each step.

        `inputs` hold whole episodes end to end, each with its final observation's row.
        """
        bounds = cols.offsets_of(entries["length"] + entries["has_final"]).tolist()
        are_obs = [column_names.root(name) == "obs" for name in self.reads]
        results = []
        for (start, stop), entry in zip(itertools.pairwise(bounds), entries, strict=True):
            steps = int(entry["length"])
            episode = []
            for column, is_obs in zip(inputs, are_obs, strict=True):
                rows = column[start:stop] if is_obs else column[start : start + steps]
                episode.append(rows.numpy() if self.cpu_only else rows)
            result = torch.as_tensor(self(*episode, terminated=bool(entry["terminated"])))
            if result.shape[:1] != (steps,):
                raise ValueError(f"it gave shape {list(result.shape)} for {steps} steps")
            results.append(result)
        return torch.cat(results)


@dataclasses.dataclass(frozen=True)
class Function(Connector):
    """A plain function as a connector."""

    function: Callable[[Any], Any]

    def __call__(self, values: Any) -> Any:
        return self.function(values)

    def _label(self) -> str:
        return str(getattr(self.function, "__name__", type(self.function).__name__))


def as_connector(item: Any) -> Connector:
    """An item of the user's list as a connector. A plain function is wrapped in `Function`."""
    if isinstance(item, Connector):
        return item
    if isinstance(item, type) or not callable(item):
        advice = f" Write {item.__name__}(), with brackets." if isinstance(item, type) else ""
        raise UserError(f"Expected a connector or a function, but found {item!r}.{advice}")
    parameters = inspect.signature(item).parameters if inspect.isfunction(item) else ()
    first_parameter = next(iter(parameters), "")
    return Function(item, column=_COLUMN_BY_PARAMETER.get(first_parameter, "obs"))


def describe(connector: Connector) -> dict[str, Any]:
    """A connector as JSON: its class name and fields, or a plain function's name."""
    if not isinstance(connector, Function):
        return serialization.describe(connector)
    function = connector.function
    if not _can_be_saved_by_name(function):
        raise UserError(
            f"The connector {connector._label()} cannot be saved by name. Write it with `def` at "
            "the top of a file, or as a Connector subclass if it has settings."
        )
    return {"function": function.__name__, "origin": user_code.origin_of(function)}


def restore(description: Mapping[str, Any]) -> Connector:
    """The inverse of `describe`. It looks only among code that is already imported."""
    if "function" not in description:
        return serialization.restore(Connector, description, "connector")
    function = user_code.find(description["function"], description.get("origin"), _takes_one_array)
    if function is None:
        raise user_code.missing("connector function", description["function"])
    return as_connector(function)


def _can_be_saved_by_name(function: Any) -> bool:
    """False for a lambda, a closure or a callable object."""
    return (
        inspect.isfunction(function)
        and function.__name__.isidentifier()
        and not function.__closure__
    )


def _takes_one_array(candidate: Any) -> bool:
    if not inspect.isfunction(candidate):
        return False
    parameters = inspect.signature(candidate).parameters.values()
    required = [parameter for parameter in parameters if parameter.default is parameter.empty]
    return len(required) == 1


def require_list(connectors: Any) -> Sequence[Any]:
    if not isinstance(connectors, Sequence):
        raise UserError(f"connectors must be a list, but is {connectors!r}.")
    return connectors
