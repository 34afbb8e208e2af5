"""Users' own code: loading it when asked, finding it by name, and sending it to workers."""

import functools
import importlib.util
import inspect
import os
import site
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from offline_rl.core import code_identity
from offline_rl.core.errors import UserError, warn


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    our_package = str(Path(__file__).parents[1])
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in [*folders, our_package])


def modules() -> list[ModuleType]:
    """The user's imported modules: scripts, notebooks, and files that are not installed."""
    found = []
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_source = isinstance(file, str) and file.endswith(".py") and os.path.isabs(file)
        if name == "__main__" or (is_source and not str(file).startswith(_installed_folders())):
            found.append(module)
    return found


def load(path: str | os.PathLike[str]) -> ModuleType:
    """Imports a file that the user named."""
    file = Path(path).resolve()
    if not file.is_file() or file.suffix != ".py":
        raise UserError(f"{path} is not a Python file. Give the file that defines your code.")
    for module in modules():
        if module.__dict__.get("__file__") == str(file):
            return module
    name = f"offline_rl_user_{file.stem}" if file.stem in sys.modules else file.stem
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise UserError(f"{path} cannot be imported: {error!r}") from error
    return module


def load_all(files: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> list[ModuleType]:
    if isinstance(files, str | os.PathLike):
        return [load(files)]
    return [load(file) for file in files]


# The functions and classes that this process has trained with, oldest first.
_used: list[Any] = []


def origin_of(definition: Any) -> dict[str, Any]:
    """A definition's module and checksums, to tell it from an edit or another of the same name."""
    if definition in _used:
        _used.remove(definition)
    _used.append(definition)
    origin = {"module": _module_stem(definition), "code": _code_checksum(definition)}
    # An installed package changes with each release, so only its results are compared.
    if _is_users(definition):
        origin |= code_identity.checksums(definition, _is_users)
    return origin


def _is_users(definition: Any) -> bool:
    """Whether a function, a class or a module is from a file that is not installed."""
    if inspect.isfunction(definition):
        file = definition.__code__.co_filename
    else:
        name = definition.__name__ if isinstance(definition, ModuleType) else definition.__module__
        if name in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not file.startswith((*_installed_folders(), "<frozen"))


def find(
    name: str,
    origin: Mapping[str, Any] | None,
    accepts: Callable[[Any], bool],
    also: Iterable[Any] = (),
) -> Any:
    """The function or class of this name in the user's modules or in `also`, or None.

    Nothing is imported. Of several, the one with the saved code wins, then the one from the saved
    module, and then the latest.
    """
    defined = []
    for module in modules():
        member = module.__dict__.get(name)
        if getattr(member, "__module__", None) == module.__name__:
            defined.append(member)
    used = [each for each in _used if each.__name__ == name]
    candidates = [each for each in [*also, *defined, *used] if accepts(each)]
    if not candidates:
        return None
    saved = origin or {}

    def likeness(candidate: Any) -> tuple[bool, bool]:
        same_code = _code_checksum(candidate) == saved.get("code")
        return same_code, _module_stem(candidate) == saved.get("module")

    chosen = max(reversed(candidates), key=likeness)
    is_same_code, _ = likeness(chosen)
    # Without these checksums, an edit cannot be told from another version of Python.
    if origin and "instructions" not in origin and not is_same_code:
        warn(
            f"The run was trained with {name!r} from {origin['module']}. The one from "
            f"{_module_stem(chosen)} is used, but its code differs. If it has been edited, name "
            "the file as it was with --code FILE (code=)."
        )
    elif not origin and _are_ambiguous(candidates):
        warn(
            f"Several modules define {name!r}, and the run does not say which it used. The one "
            f"from {_module_stem(chosen)} is taken. If that is wrong, import only the right one."
        )
    return chosen


def _are_ambiguous(definitions: Sequence[Any]) -> bool:
    """Whether they come from several modules and differ in their code."""
    in_modules = {each.__module__ for each in definitions}
    return len(in_modules) > 1 and len(set(map(_code_checksum, definitions))) > 1


def _module_stem(definition: Any) -> str:
    """The defining file's name, which is the same whether it was run or imported."""
    file = getattr(sys.modules.get(definition.__module__), "__file__", None)
    return Path(file).stem if file else str(definition.__module__)


def _code_checksum(definition: Any) -> int:
    """A checksum of a function's bytecode, or a class's methods'. Comments do not count."""
    functions = [definition]
    if isinstance(definition, type):
        members = vars(definition).items()
        functions = [
            each for name, each in members if name == "__call__" or not name.startswith("__")
        ]
    parts = []
    for function in filter(inspect.isfunction, functions):
        code = function.__code__
        constants = [each for each in code.co_consts if isinstance(each, int | float | str)]
        parts.append((code.co_code, code.co_names, constants))
    return zlib.crc32(repr(parts).encode())


def missing(kind: str, name: str) -> UserError:
    return UserError(
        f"This needs your own {kind} {name!r}, which is not defined here. Import the module that "
        "defines it first, or name its file with --code FILE (code=)."
    )


def dumps(value: Any, pickler: Any = cloudpickle) -> bytes:
    """Pickles with users' modules by value, for processes that cannot import them.

    A value that may hold Ray's object references needs Ray's own copy of cloudpickle.
    """
    registered = pickler.cloudpickle.list_registry_pickle_by_value()
    added = [
        module
        for module in dict.fromkeys(modules())
        if module.__name__ not in registered and sys.modules.get(module.__name__) is module
    ]
    for module in added:
        pickler.register_pickle_by_value(module)
    try:
        return bytes(pickler.dumps(value))
    except Exception as error:
        raise UserError(
            f"Your connectors, models and functions have to reach other processes, but cannot be "
            f"pickled ({error}). Keep open files, locks and connections out of them."
        ) from error
    finally:
        for module in added:
            pickler.unregister_pickle_by_value(module)
