"""Connectors and algorithms as JSON: a class's name and its fields. Nothing is ever imported."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, TypeVar

from offline_rl.core import user_code
from offline_rl.core.errors import UserError

T = TypeVar("T")


def name_of(cls: type) -> str:
    """Ours have a prefix, so that a user's class may share a name with one."""
    return (
        f"offline_rl.{cls.__name__}" if cls.__module__.startswith("offline_rl.") else cls.__name__
    )


def describe(value: Any) -> dict[str, Any]:
    name = type(value).__name__
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hidden := sorted(set(vars(value)) - set(fields)):
        raise UserError(
            f"{name} cannot be saved: {hidden} are not dataclass fields. "
            "Put @dataclass(frozen=True) on the class, and make every setting a field."
        )
    user_code.seen[name_of(type(value))] = type(value)
    return {"name": name_of(type(value)), "fields": as_json(fields, name)}


def as_json(fields: Mapping[str, Any], owner: str) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(fields, default=lambda value: value.tolist())))
    except (AttributeError, TypeError, ValueError) as error:
        raise UserError(
            f"{owner} cannot be saved: its settings must be numbers, text, None or tuples of them."
        ) from error


def family(base: type[T]) -> list[type[T]]:
    found = [base]
    for cls in found:
        found += cls.__subclasses__()
    return found


def restore(base: type[T], description: Mapping[str, Any], kind: str) -> T:
    """Builds the subclass of `base` with that name. Of several, one that was saved here wins."""
    name = description["name"]
    matching = [cls for cls in family(base) if name_of(cls) == name]
    matching.sort(key=lambda cls: cls is user_code.seen.get(name))
    if not matching:
        raise user_code.missing(kind, name)
    try:
        return matching[-1](**with_tuples(description["fields"]))
    except TypeError as error:
        raise UserError(
            f"The {kind} {name!r} does not take its saved settings, {description['fields']} "
            f"({error}). Use the code that the run was trained with."
        ) from error


def with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: with_tuples(item) for key, item in value.items()}
    return tuple(map(with_tuples, value)) if isinstance(value, list) else value
