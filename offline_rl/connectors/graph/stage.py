"""A connector in its place in a chain."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from offline_rl.connectors.base import Connector, Fitted, Offsets, Stats
from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec

_NARROWER = {
    torch.float64: torch.float32,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}


@dataclasses.dataclass
class Stage:
    connector: Connector
    # Its place in the user's list, from 1, and how it is written there. Ours have place 0.
    number: int
    label: str
    # Each version of a column has a key of its own: `obs`, `obs#1`, `obs#2`.
    inputs: list[tuple[str, Offsets]]
    output: str
    spec: Spec = dataclasses.field(init=False)
    cpu_only: bool = False
    stats: Stats = dataclasses.field(default_factory=dict)
    # False while `stats` are stand-ins, which only serve to find the shapes.
    fitted: bool = True

    @property
    def name(self) -> str:
        """What its statistics are saved under."""
        return f"{self.number}:{self.connector.writes}"

    @property
    def is_per_step(self) -> bool:
        return all(offsets == 0 for _, offsets in self.inputs)

    def __str__(self) -> str:
        return f"Stage {self.number} ({self.label.partition('(')[0]})"

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._run(self.connector, inputs)

    def invert(self, action: Tensor) -> Tensor:
        return self._run(self.connector.inverse, (action,))  # type: ignore[attr-defined]

    def summarise(self, *inputs: Tensor) -> Stats:
        assert isinstance(self.connector, Fitted)
        with self.blamed():
            arrays = [x.numpy() for x in inputs] if self.connector.cpu_only else inputs
            return {n: torch.as_tensor(v) for n, v in self.connector.summarise(*arrays).items()}

    def _run(self, function: Any, inputs: tuple[Tensor, ...]) -> Tensor:
        with self.blamed():
            if not self.cpu_only:
                return narrowed(function(*inputs, **self.stats))
            stats = {name: value.cpu().numpy() for name, value in self.stats.items()}
            result = function(*(tensor.cpu().numpy() for tensor in inputs), **stats)
            return narrowed(torch.from_numpy(result.copy())).to(inputs[0].device)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:
            columns = ", ".join(f"'{column_of(key)}'" for key, _ in self.inputs)
            hint = ""
            if isinstance(error, TypeError | AttributeError) and not self.cpu_only:
                hint = " It gets torch tensors; for NumPy arrays, set cpu_only = True on its class."
            raise UserError(
                f"{self} failed on {columns}: {type(error).__name__}: "
                f"{str(error).rstrip('.')}.{hint}"
            ) from error


def narrowed(result: Any) -> Any:
    return (
        result.to(_NARROWER[result.dtype])
        if getattr(result, "dtype", None) in _NARROWER
        else result
    )


def column_of(key: str) -> str:
    return key.partition("#")[0]


def as_tuple(offsets: Offsets) -> tuple[int, ...]:
    return (offsets,) if isinstance(offsets, int) else tuple(offsets)


def spec_of(rows: Tensor) -> Spec:
    return Spec(tuple(rows.shape[1:]), str(rows.dtype).removeprefix("torch."))


def is_model_input(name: str) -> bool:
    return column_names.root(name) in ("obs", "prev_action", "prev_reward")


def model_inputs(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """In an order that does not depend on the file's."""
    return {
        name: specs[name]
        for name in sorted(specs, key=column_names.natural_key)
        if is_model_input(name)
    }
