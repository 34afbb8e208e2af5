"""`Configurable`: the base of the dataclasses that users subclass, connectors and algorithms."""

import dataclasses
import inspect
from typing import Any, Self


class Configurable:
    """Makes `column = "reward"` in a subclass's body change that field's default.

    Plain dataclasses would keep the base's default in silence, unless the line has an annotation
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
