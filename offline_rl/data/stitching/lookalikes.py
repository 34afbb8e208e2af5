"""Unused columns that look like a role, and that speak against the reading."""

import functools
import re
import shlex

import numpy as np
import pyarrow.compute as pc

from offline_rl.core import columns as cols
from offline_rl.core import images
from offline_rl.core.columns import Column, Columns
from offline_rl.core.specs import Array
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.reading import Reading
from offline_rl.data.tables import roles

_NUMBERED = r"_?(id|ids|idx|index|num|number|no|nr|count|key)"
# The first that matches the last part of a name counts.
_NAMES = {
    "env_id": rf"(env|environment|worker|actor|player|robot|lane)({_NUMBERED})?",
    "episode_id": (
        rf"(ep|eps|episode|traj|trajectory|rollout|demo|session|game|trial|run|match|user|customer"
        rf"|patient|subject)({_NUMBERED})?|(?!step|frame|row).*_?id"
    ),
    "truncated": r".*(trunc|time_?out|timed_out|time_?limit).*",
    "discount": r"not_?(dones?|terminals?)|non_?terminals?|masks|continues?",
    "done": r"(.*_)?(dones?|terminal|terminated?|finished|end|ended|last|final|over|dead)(_.*)?",
    "t": rf"(.*_)?(step|time_?step|frame|tick|turn)({_NUMBERED})?",
    "reward": r"r|.*reward.*",
    "obs": r".*(image|img|pixels|rgb|camera|cam|depth).*|(obs|observation)_.*",
}


def find(steps: Columns, same_episode: Array, reading: Reading) -> dict[str, ReadWarning]:
    """A warning by column. `same_episode` marks the rows whose next row is in their episode."""
    found = {}
    for name, column in steps.items():
        role = _role_suggested_by(name) if name in reading.extras else None
        finding = _finding(role, name, column, same_episode, reading) if role else None
        if finding is not None:
            row, problem = finding
            found[name] = ReadWarning(f"{cols.origin_of(steps, row)}: the unused column {problem}")
    return found


@functools.lru_cache(4096)
def _role_suggested_by(name: str) -> str | None:
    plain = roles.plain(name)
    if plain.startswith(("info.", "infos.")) or plain in roles.ENVIRONMENT:
        return None
    last_part = plain.rpartition(".")[2]
    for role, pattern in _NAMES.items():
        if re.fullmatch(pattern, last_part):
            return role
    return None


def _finding(
    role: str, name: str, column: Column, same_episode: Array, reading: Reading
) -> tuple[int, str] | None:
    """The first row that speaks against the reading, and what to say of it."""
    if role == "obs":
        if roles.plain(name).startswith("obs"):
            return 0, f"'{name}' may be part of 'obs'. List all its parts with --column obs=A,B,C."
        if not _holds_pictures(column):
            return None
        return 0, f"'{name}' holds pictures. To train on them, add {_flag(f'obs/{name}', name)}."
    if role == "done" and "done" in reading.roles:
        role = "truncated"
    if role == "discount" and reading.roles.keys() & {"done", "terminated"}:
        return None
    if role in reading.roles or not _has_one_value_a_row(column):
        return None
    if role == "reward":
        return 0, f"'{name}' may be the reward. If so, add {_flag(role, name)}."

    conflicts = same_episode & _conflicts(role, column)
    # An id that changes with nearly every row is an item's or an event's.
    if role == "episode_id" and conflicts.sum() > 0.9 * same_episode.sum() and "_id" in name:
        return None
    if not conflicts.any():
        return None
    row = int(conflicts.argmax())
    if role in roles.FLAGS:
        what = "is set"
    elif role == "discount":
        what = "is 0"
    else:
        what = "goes back" if role == "t" else "changes"
        # The new value is in the second row of the pair.
        row += 1
    return row, (
        f"'{name}' {what} here, in the middle of an episode as it is read. If it is the "
        f"'{role}', add {_flag(role, name)}."
    )


def _conflicts(role: str, column: Column) -> Array:
    """For each row but the last: whether, in this role, the column parts it from the next."""
    if not isinstance(column, np.ndarray):
        differs = np.asarray(pc.not_equal(column[1:], column[:-1]))
        # Text can only be an id.
        return differs if role in ("episode_id", "env_id") else np.zeros_like(differs)
    numbers = column.reshape(len(column))
    if role in (*roles.FLAGS, "discount"):
        is_flag = np.isin(numbers, (0, 1)).all()
        value_at_end = 0 if role == "discount" else 1
        return np.asarray((numbers[:-1] == value_at_end) & is_flag)
    if role == "t":
        return np.asarray(numbers[1:] < numbers[:-1])
    return np.asarray(numbers[1:] != numbers[:-1])


def _has_one_value_a_row(column: Column) -> bool:
    if isinstance(column, np.ndarray):
        return column.size == len(column)
    return not images.frames_per_row(column)


def _holds_pictures(column: Column) -> bool:
    if isinstance(column, np.ndarray):
        return column.ndim >= 3
    return "binary" in str(column.type) and images.is_image_column(column)


def _flag(role: str, name: str) -> str:
    return f"--column {shlex.quote(f'{role}={name}')}"
