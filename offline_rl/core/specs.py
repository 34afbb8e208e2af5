"""What a column holds, and which values it may take."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shape and type of one row. For encoded images, those of the decoded pixels."""

    shape: tuple[int, ...]
    dtype: str
    encoding: Literal["image", "bytes", "text"] | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def is_float(self) -> bool:
        return np.dtype(self.dtype).kind == "f"

    @property
    def is_image(self) -> bool:
        """Whether rows are `[C, H, W]` pictures."""
        return len(self.shape) == 3 and min(self.shape[1:]) >= 8

    def __str__(self) -> str:
        if self.encoding in ("bytes", "text"):
            return str(self.encoding)
        return f"{self.dtype}{list(self.shape)}" + (" encoded" if self.encoding else "")

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Spec":
        return Spec(tuple(fields["shape"]), np.dtype(fields["dtype"]).name, fields["encoding"])


@dataclasses.dataclass(frozen=True)
class Space:
    """One leaf of a Gymnasium space. Bounds are inclusive, flat, and a single number if uniform."""

    discrete: bool
    shape: tuple[int, ...]
    dtype: str
    low: tuple[float, ...]
    high: tuple[float, ...]

    @staticmethod
    def of(
        discrete: bool, shape: tuple[int, ...], dtype: Any, low: ArrayLike, high: ArrayLike
    ) -> "Space":
        def compact(bound: ArrayLike) -> tuple[float, ...]:
            flat = np.asarray(bound, np.float64).ravel()
            return tuple((flat[:1] if (flat == flat[:1]).all() else flat).tolist())

        shape = tuple(map(int, shape))
        return Space(discrete, shape, np.dtype(dtype).name, compact(low), compact(high))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> tuple[Array, Array]:
        """Low and high, each with `size` entries."""
        return np.resize(self.low, self.size), np.resize(self.high, self.size)

    def __str__(self) -> str:
        if not self.discrete:
            ends = f"{_shown(self.low, min(self.low))}, {_shown(self.high, max(self.high))}"
            return f"Box({ends}, {self.shape}, {self.dtype})"
        low, high = self.bounds
        choices = (high - low + 1).astype(int).tolist()
        start = f", start={int(low.min())}" if low.any() else ""
        return (
            f"MultiDiscrete({choices}{start})" if self.shape else f"Discrete({choices[0]}{start})"
        )

    def to_json(self) -> dict[str, Any]:
        # JSON has no infinity, so an open bound is null.
        fields = dataclasses.asdict(self)
        for side in ("low", "high"):
            fields[side] = [bound if math.isfinite(bound) else None for bound in fields[side]]
        return fields

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Space":
        low = [-math.inf if bound is None else bound for bound in fields["low"]]
        high = [math.inf if bound is None else bound for bound in fields["high"]]
        return Space.of(bool(fields["discrete"]), fields["shape"], fields["dtype"], low, high)


def _shown(bounds: tuple[float, ...], widest: float) -> str:
    return f"[{' '.join(f'{b:.4g}' for b in bounds)}]" if 1 < len(bounds) <= 4 else f"{widest:.4g}"


# By column name: `obs`, `action`, `action/grip`...
Spaces = dict[str, Space]


def spaces_to_json(spaces: Spaces) -> dict[str, Any]:
    return {name: space.to_json() for name, space in spaces.items()}


def spaces_from_json(fields: Mapping[str, Any]) -> Spaces:
    return {name: Space.from_json(space) for name, space in fields.items()}


def specs_to_json(specs: Mapping[str, Spec]) -> dict[str, Any]:
    return {name: dataclasses.asdict(spec) for name, spec in specs.items()}


def specs_from_json(fields: Mapping[str, Any]) -> dict[str, Spec]:
    return {name: Spec.from_json(spec) for name, spec in fields.items()}


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
