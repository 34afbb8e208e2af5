"""`Spec`, the shape and type of a column, and `Space`, the values that it may take."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import MaxLen, MinLen
from numpy.typing import ArrayLike, NDArray
from typing_extensions import TypedDict

from offline_rl.core.documents import Count
from offline_rl.core.errors import MalformedError

Array = NDArray[Any]


Shape = Annotated[list[Count], MaxLen(32)]
NumberType = Literal[
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "float32", "float64",
]  # fmt: skip


class SpecJson(TypedDict):
    shape: Shape
    dtype: NumberType
    encoding: Literal["image", "bytes", "text"] | None


class SpaceJson(TypedDict):
    discrete: bool
    shape: Shape
    dtype: NumberType
    # JSON has no infinity, so an open bound is null.
    low: Annotated[list[float | None], MinLen(1)]
    high: Annotated[list[float | None], MinLen(1)]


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

    @property
    def is_channels_last_image(self) -> bool:
        """Whether rows are pictures as files have them: `[H, W]` or `[H, W, C]`."""
        is_grey = len(self.shape) == 2 and self.dtype == "uint8"
        has_channels = len(self.shape) == 3 and self.shape[2] <= 4
        return (is_grey or has_channels) and min(self.shape[:2]) >= 8

    @property
    def is_picture(self) -> bool:
        """Whether rows are pictures, with their channels first or last."""
        return self.is_image or self.is_channels_last_image

    def __str__(self) -> str:
        if self.encoding in ("bytes", "text"):
            return str(self.encoding)
        text = f"{self.dtype}{list(self.shape)}"
        return f"{text} encoded" if self.encoding else text

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Spec":
        return Spec(tuple(fields["shape"]), np.dtype(fields["dtype"]).name, fields["encoding"])


TEXT_SPEC = Spec((), "uint8", "text")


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
        """A space from Gymnasium's or NumPy's values, with bounds of any shape."""
        shape = tuple(map(int, shape))
        return Space(discrete, shape, np.dtype(dtype).name, _flat_bound(low), _flat_bound(high))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bounds(self) -> tuple[Array, Array]:
        """Low and high, each with `size` entries."""
        return np.resize(self.low, self.size), np.resize(self.high, self.size)

    def __str__(self) -> str:
        if not self.discrete:
            low_text = _format_bound(self.low, widest=min(self.low))
            high_text = _format_bound(self.high, widest=max(self.high))
            return f"Box({low_text}, {high_text}, {self.shape}, {self.dtype})"
        low, high = self.bounds
        choices = (high - low + 1).astype(int).tolist()
        start = f", start={int(low.min())}" if low.any() else ""
        if self.shape:
            return f"MultiDiscrete({choices}{start})"
        return f"Discrete({choices[0]}{start})"

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        for side in ("low", "high"):
            fields[side] = [bound if math.isfinite(bound) else None for bound in fields[side]]
        return fields

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Space":
        low = [-math.inf if bound is None else bound for bound in fields["low"]]
        high = [math.inf if bound is None else bound for bound in fields["high"]]
        return Space.stored(fields["discrete"], fields["shape"], fields["dtype"], low, high)

    @staticmethod
    def stored(
        discrete: bool, shape: tuple[int, ...], dtype: Any, low: ArrayLike, high: ArrayLike
    ) -> "Space":
        """As `of`, for a space from a file. Raises `MalformedError` if the bounds make none."""
        space = Space.of(discrete, shape, dtype, low, high)
        fits = {len(space.low), len(space.high)} <= {1, space.size}
        is_ordered = fits and np.less_equal(space.low, space.high).all()
        is_countable = np.isfinite([*space.low, *space.high]).all()
        if not is_ordered or (discrete and not is_countable):
            raise MalformedError(f"the bounds of a space of shape {list(shape)} do not fit it")
        return space


def _flat_bound(bound: ArrayLike) -> tuple[float, ...]:
    """The bound's numbers, or just one of them if they are all the same."""
    flat = np.asarray(bound, np.float64).ravel()
    if (flat == flat[:1]).all():
        flat = flat[:1]
    return tuple(flat.tolist())


def _format_bound(bound: tuple[float, ...], widest: float) -> str:
    """Two to four numbers are listed. Otherwise `widest` stands for them all."""
    if 1 < len(bound) <= 4:
        numbers = " ".join(f"{number:.4g}" for number in bound)
        return f"[{numbers}]"
    return f"{widest:.4g}"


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
    """The shape without its axes of size 1."""
    return tuple(size for size in shape if size != 1)
