"""Tells whether a user's function or class is still the one that a run or prepared data used.

What is saved of it is its `origin`: a checksum of its instructions, a checksum of the numbers that
they use, and, for a connector, its `results` on fixed inputs.
"""

import contextlib
import dataclasses
import dis
import inspect
import numbers
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# Other hardware rounds differently. This is relative to the size of a stage's whole output.
_TOLERANCE = 5e-3
_LARGEST_ARRAY = 2**16
_SPECIAL_METHODS = ("__call__", "__post_init__")


def checksums(definition: Any, is_users: Callable[[Any], bool]) -> dict[str, Any]:
    """Checksums of the bytecode and the numeric constants of a function or class.

    They cover the user's helpers that it refers to, but not comments or local variables' names.
    """
    instructions: list[Any] = []
    constants: set[str] = set()
    members: list[tuple[str, Any]] = []
    assigned: set[str] = set()
    definitions = [definition]
    # The list grows as it is walked.
    for each in definitions:
        named = list(_members(each)) if isinstance(each, type) else []
        members += named
        values = [member for _, member in named]
        if isinstance(each, FunctionType):
            steps = list(_instructions(each.__code__))
            instructions += [(step.opname, _operand(step)) for step in steps]
            assigned.update(step.argval for step in steps if step.opname == "STORE_ATTR")
            values = list(_used_values(each, steps, is_users))
            constants.update(_numbers_in(tuple(values)))
        for value in values:
            is_code = isinstance(value, FunctionType | type) and is_users(value)
            if is_code and value not in definitions:
                definitions.append(value)
    # An attribute that the code assigns to, such as a counter, is no constant.
    constants.update(_numbers_in(tuple(value for name, value in members if name not in assigned)))
    return {
        "python": sys.implementation.cache_tag,
        "instructions": zlib.crc32(repr(instructions).encode()),
        "numbers": zlib.crc32(repr(sorted(constants)).encode()),
    }


def has_changed(saved: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether two origins differ. With equal `results` and constants, the bytecode may differ."""
    old_results, new_results = saved.get("results"), now.get("results")
    has_results = bool(old_results and new_results)
    if old_results and new_results and not _are_close(old_results, new_results):
        return True
    # Another version of Python compiles the same code to other instructions and constants.
    if "python" not in saved or saved["python"] != now.get("python"):
        return False
    compared = ("numbers",) if has_results else ("numbers", "instructions")
    return any(saved.get(key) != now[key] for key in compared)


def _are_close(old: list[list[float]], new: list[list[float]]) -> bool:
    """Compares `results`, each relative to its first number, a norm. Empty means that it raised."""
    if list(map(len, old)) != list(map(len, new)):
        return False
    return all(
        np.allclose(before, after, rtol=0, atol=_TOLERANCE * before[0] + 1e-30)
        for before, after in zip(old, new, strict=True)
        if before
    )


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """A class's bases, methods and constants. A dataclass's fields are saved apart from it."""
    yield from (("", base) for base in cls.__bases__)
    is_dataclass = dataclasses.is_dataclass(cls)
    fields = {field.name for field in dataclasses.fields(cls)} if is_dataclass else set()
    special = _SPECIAL_METHODS if is_dataclass else (*_SPECIAL_METHODS, "__init__")
    for name, member in sorted(vars(cls).items()):
        if name in special or not (name.startswith("__") or name in fields):
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            yield name, inspect.unwrap(function)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The code's instructions, including those of its nested functions and comprehensions."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        elif step.opname not in ("NOP", "EXTENDED_ARG"):
            yield step


def _operand(step: dis.Instruction) -> str:
    if step.opcode in dis.haslocal:
        return str(step.arg)
    if isinstance(step.argval, frozenset):
        return repr(sorted(map(repr, step.argval)))
    return repr(step.argval)


def _used_values(
    function: FunctionType, steps: list[dis.Instruction], is_users: Callable[[Any], bool]
) -> Iterator[Any]:
    """A function's constants, defaults and closure, and the globals that it only reads."""
    yield from function.__defaults__ or ()
    yield from (function.__kwdefaults__ or {}).values()
    written = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield None if name in written else cell.cell_contents
    value = None
    for step in steps:
        if step.opcode in dis.hasconst or step.opname == "LOAD_SMALL_INT":
            value = step.argval
        elif step.opname == "LOAD_GLOBAL" and step.argval not in written:
            value = function.__globals__.get(step.argval)
        elif isinstance(value, ModuleType) and is_users(value) and step.opcode in dis.hasname:
            # As in `settings.LIMIT`.
            value = vars(value).get(step.argval)
        else:
            value = None
        yield inspect.unwrap(value) if inspect.isfunction(value) else value


def _numbers_in(value: Any) -> Iterator[str]:
    """The numbers in a value. Skips text, lists and dicts: often paths, devices or caches."""
    if isinstance(value, tuple | frozenset):
        for item in value:
            yield from _numbers_in(item)
    elif isinstance(value, numbers.Real):
        yield f"{float(value):.6g}"
    elif isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        yield from (f"{number:.6g}" for number in value.flat[:_LARGEST_ARRAY])
