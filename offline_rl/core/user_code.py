"""Users' own code: loading it when asked, finding it by name, and sending it to workers."""

import functools
import importlib.util
import os
import signal
import site
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from offline_rl.core.errors import UserError


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return tuple(os.path.join(folder, "") for folder in [*folders, str(Path(__file__).parents[1])])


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
    return [load(file) for file in ([files] if isinstance(files, str | os.PathLike) else files)]


# Functions and classes that this process has trained with, by name.
seen: dict[str, Any] = {}


def find(name: str, accepts: Callable[[Any], bool]) -> Any:
    """What the user's own modules define under this name, or None. Nothing is imported."""
    if name in seen and accepts(seen[name]):
        return seen[name]
    for module in reversed(modules()):
        found = module.__dict__.get(name)
        if getattr(found, "__module__", None) == module.__name__ and accepts(found):
            return found
    return None


def missing(kind: str, name: str) -> UserError:
    return UserError(
        f"This needs your own {kind} {name!r}, which is not defined here. Import the module that "
        "defines it first, or name its file with --code FILE (code=)."
    )


def dumps(value: Any, pickler: Any = cloudpickle) -> bytes:
    """Pickles with users' modules by value, for processes that cannot import them.

    A value that may hold Ray's object references needs Ray's own copy of cloudpickle.
    """
    already = pickler.cloudpickle.list_registry_pickle_by_value()
    added = [m for m in modules() if m.__name__ not in already and sys.modules.get(m.__name__) is m]
    added = list(dict.fromkeys(added))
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


def ignore_interrupts() -> None:
    """For worker processes: Ctrl-C is the main process's to handle."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
