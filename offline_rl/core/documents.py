"""Validates metadata and config files with pydantic. A `shape` is a type, such as a TypedDict."""

import dataclasses
import functools
import json
import typing
from collections.abc import Mapping
from typing import Annotated, Any

from annotated_types import Interval
from typing_extensions import TypedDict

from offline_rl.core import limits
from offline_rl.core.errors import MalformedError

# Integer fields of a document. The upper bound keeps them within NumPy's int64.
Count = Annotated[int, Interval(ge=0, lt=2**62)]
Positive = Annotated[int, Interval(gt=0, lt=2**62)]
_LONGEST_VALUE = 60


class Versioned(TypedDict):
    """What every version of one of our own files has."""

    version: int


def from_json(shape: Any, content: bytes | str) -> Any:
    """The parsed content. Raises `MalformedError` unless it is JSON of this shape."""
    return checked(shape, parsed(content))


def parsed(content: bytes | str) -> Any:
    limits.check_metadata(len(content))
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise MalformedError(f"expected JSON ({error})") from error


def checked(shape: Any, value: Any) -> Any:
    """The value in the types that `shape` declares, so that `"10"` is 10. Other keys are kept.

    Raises `MalformedError`, which names the first value that does not fit.
    """
    import pydantic

    try:
        return _adapter(shape).validate_python(value, extra="allow")
    except pydantic.ValidationError as error:
        first = error.errors()[0]
    place = ".".join(map(str, first["loc"])) or "its content"
    if first["type"] == "missing":
        raise MalformedError(f"'{place}' is missing")
    found = json.dumps(first["input"], default=str)[:_LONGEST_VALUE]
    expected = first["msg"].removeprefix("Input ").removeprefix("Value error, ")
    raise MalformedError(f"'{place}' is {found}, but {expected}")


def fields_of(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Checks values from a file against the annotations of the dataclass that they are for."""
    return dict(checked(_fields_shape(cls), values))


@functools.cache
def _fields_shape(cls: Any) -> Any:
    # A user's class may have annotations that cannot be resolved, or say little.
    plain = {field.name: field.type for field in dataclasses.fields(cls) if _is_plain(field.type)}
    return TypedDict(cls.__name__, plain, total=False)  # type: ignore[operator]


def _is_plain(annotation: Any) -> bool:
    """Whether the type is made of numbers, text and None alone."""
    if parts := typing.get_args(annotation):
        return all(map(_is_plain, parts))
    return annotation in (int, float, str, bool, type(None), ...)


@functools.cache
def _adapter(shape: Any) -> Any:
    import pydantic

    return pydantic.TypeAdapter(shape)
