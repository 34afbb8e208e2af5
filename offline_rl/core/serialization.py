"""Connectors and algorithms as JSON: a class's name and its fields. Nothing is ever imported."""

import contextlib
import dataclasses
import inspect
import json
from collections.abc import Iterator, Mapping
from typing import Any, NotRequired, Self, TypeVar

from typing_extensions import TypedDict

from offline_rl.core import documents, user_code
from offline_rl.core.errors import MalformedError, UserError

T = TypeVar("T")


_OUR_PREFIX = "offline_rl."


class _Origin(TypedDict):
    module: str
    results: NotRequired[list[list[float]]]


class Described(TypedDict, total=False):
    """A class has a `name` and `fields`, and a plain function has only its name in `function`."""

    name: str
    fields: dict[str, Any] | None
    function: str
    origin: _Origin


def is_ours(cls: type) -> bool:
    return cls.__module__.startswith(_OUR_PREFIX)


def name_of(cls: type) -> str:
    """The name that a class is saved under. Ours have a prefix, so that no user's class clashes."""
    prefix = _OUR_PREFIX if is_ours(cls) else ""
    return prefix + cls.__name__


def describe(value: Any) -> dict[str, Any]:
    """A dataclass instance as its `name` and `fields`, and for a user's class its `origin`."""
    cls = type(value)
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hidden := sorted(set(vars(value)) - set(fields)):
        raise UserError(
            f"{cls.__name__} cannot be saved: {hidden} are not dataclass fields. "
            "Put @dataclass(frozen=True) on the class, and make every setting a field."
        )
    description = {"name": name_of(cls), "fields": as_json(fields, cls.__name__)}
    if not is_ours(cls):
        description["origin"] = user_code.origin_of(cls)
    return description


def as_json(fields: Mapping[str, Any], owner: str) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(fields, default=lambda value: value.tolist())))
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{owner} cannot be saved: its settings must be numbers, text, None or tuples of them."
        ) from error


def family(base: type[T]) -> list[type[T]]:
    """The class and all its subclasses, at any depth."""
    classes = [base]
    # The list grows as it is walked.
    for cls in classes:
        classes += cls.__subclasses__()
    return classes


def restore(base: type[T], description: Mapping[str, Any], kind: str) -> T:
    """The inverse of `describe`, for a subclass of `base`."""
    name = description.get("name", "")
    candidates = [cls for cls in family(base) if name_of(cls) == name]
    cls: type[T] | None = user_code.find(
        name, description.get("origin"), lambda found: found in candidates, also=candidates
    )
    if cls is None:
        raise user_code.missing(kind, name)
    with restoring(kind, name):
        settings = with_tuples(description.get("fields") or {})
        # A user's annotations need not be exact.
        return cls(**(documents.fields_of(cls, settings) if is_ours(cls) else settings))


@contextlib.contextmanager
def restoring(kind: str, name: str) -> Iterator[None]:
    """Turns a class's refusal of its saved settings into an error for the user."""
    try:
        yield
    except (MalformedError, TypeError) as error:
        raise UserError(
            f"The {kind} {name!r} does not take its saved settings ({error}). "
            "Use the code that the run was trained with."
        ) from error


def with_tuples(value: Any) -> Any:
    """Turns JSON's lists, at any depth, back into tuples."""
    if isinstance(value, Mapping):
        return {key: with_tuples(item) for key, item in value.items()}
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value


class Configurable:
    """Makes `column = "reward"` in a subclass's body change that field's default.

    Plain dataclasses would silently keep the base's default, unless the line has an annotation
    and the class has the decorator.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        annotations = inspect.get_annotations(cls)
        for field in _overridden_fields(cls):
            if field.name not in annotations:
                default = vars(cls)[field.name]
                cls.__annotations__[field.name] = field.type
                setattr(cls, field.name, dataclasses.field(default=default, kw_only=field.kw_only))

    def __new__(cls, *arguments: Any, **settings: Any) -> Self:
        # Whether the class has the decorator is not yet known in `__init_subclass__`.
        for each in reversed(cls.__mro__):
            if "__dataclass_fields__" not in vars(each) and _overridden_fields(each):
                dataclasses.dataclass(frozen=True, kw_only=_is_keyword_only(each))(each)
        return super().__new__(cls)


def _overridden_fields(cls: Any) -> list[dataclasses.Field[Any]]:
    """The inherited fields to which the class's own body gives a plain value."""
    if not dataclasses.is_dataclass(cls) or "__init__" in vars(cls):
        return []
    body = vars(cls)
    return [
        field
        for field in dataclasses.fields(cls)
        if field.name in body and not isinstance(body[field.name], property)
    ]


def _is_keyword_only(cls: Any) -> bool:
    return all(field.kw_only for field in dataclasses.fields(cls))
