"""Column names. Nested values are flat columns with path names, such as `obs/arm/angle`."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from offline_rl.core import limits
from offline_rl.core.errors import MalformedError

# Where each step was read. Columns that start with "@" are ours, and users never see them.
FILE = "@file"
ROW = "@row"
# Which dataset of a mixture each step is from.
PART = "@part"
# In Gymnasium-Robotics' observations: the part that goals are about, and the episode's own goal.
ACHIEVED_GOAL, DESIRED_GOAL = "obs/achieved_goal", "obs/desired_goal"


def root(name: str) -> str:
    """The top-level name: `obs` for `obs/arm`, and for `obs#2` (`obs` after a connector)."""
    return name.partition("/")[0].partition("#")[0]


def under(group: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that are `group` itself or nested in it."""
    return [name for name in names if name == group or name.startswith(group + "/")]


def of_condition(names: Iterable[str]) -> list[str]:
    """The columns that a condition, such as a goal, has: those of `obs`, or its `achieved_goal`."""
    observed = under("obs", names)
    return under(ACHIEVED_GOAL, observed) or observed


def natural_key(text: str) -> list[Any]:
    """A sort key that puts `part-2` before `part-10`."""
    parts = re.split(r"([0-9]{1,50})", text)
    # The split leaves the runs of digits at the odd positions.
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def flatten(name: str, value: Any) -> dict[str, Any]:
    """The leaves of nested dicts and tuples, by path."""
    if not isinstance(value, Mapping | tuple):
        return {name: value}
    check_nesting(name)
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    leaves: dict[str, Any] = {}
    for key, child in items:
        path = f"{name}/{key}" if name else str(key)
        leaves |= flatten(path, child)
    return leaves


def nest(name: str, leaves: Mapping[str, Any]) -> Any:
    """The inverse of `flatten`. Keys 0, 1, 2... make a tuple."""
    if name in leaves:
        return leaves[name]
    subpaths = [path[len(name) + 1 :] for path in under(name, leaves)]
    keys = dict.fromkeys(subpath.partition("/")[0] for subpath in subpaths)
    children = {key: nest(f"{name}/{key}", leaves) for key in keys}
    positions = [str(index) for index in range(len(children))]
    if children and set(children) == set(positions):
        return tuple(children[position] for position in positions)
    return children


def check_nesting(name: str) -> None:
    if name.count("/") >= limits.NESTING:
        raise MalformedError(
            f"'{name}' is nested more than {limits.NESTING} deep, which is the limit"
        )
