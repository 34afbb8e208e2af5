"""Columns that have no role, but may show where episodes end or in which order the rows go.

The first pass watches them, and `stitching/unused_columns.py` tests the reading against them.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from offline_rl.core import columns as cols
from offline_rl.core.columns import Column, Columns
from offline_rl.core.errors import BadRowError
from offline_rl.core.specs import Array
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import NUMBER, TIME
from offline_rl.data.tables import kinds, roles, scalars, times, values

_PREFIX = "@hint"
_NUMBERED = r"(_?(id|ids|idx|index|num|number|no|nr|count|key))?"
_EPISODE = "ep|eps|episode|traj|trajectory|rollout|demo|session|game|run|match|chat|conversation"
_PERSON = "user|customer|client|patient|subject|participant"
_STEP = "step|frame|tick|turn|round|trial|seq|visit"
# Each entry is a pattern, the role that it suggests, and whether the name is clear evidence of that
# role. The first pattern to match the last dotted part of a column's name is used.
_NAMES = (
    (rf"(env|environment|worker|lane){_NUMBERED}", "env_id", True),
    (rf"({_EPISODE}|{_PERSON}){_NUMBERED}", "episode_id", True),
    (r"(.*_)?(left|remaining|until|to_go|since|duration)(_.*)?", None, False),
    (r"(.*_)?(trunc.*|time_?outs?|timed_out|time_?limit.*)", "truncated", True),
    (r"not_?(dones?|terminals?)|non_?terminals?|masks|continues?|(is_)?alive", "not done", True),
    (
        r"((is|game|episode|ep)_?)?(dones?|terminal|terminated|finished|end|ended|over)",
        "done",
        True,
    ),
    (rf"((game|episode|env|time)_?)?({_STEP}){_NUMBERED}", "t", True),
    (r"timestamp|datetime|date_time|date|time|ts|day|week|month|year|period", "clock", True),
    (r".*(date|time|timestamp|_at|_day|_ts|_week|_month|_step)", "clock", False),
    (r"@?index|__index_level_0__|unnamed:_0", "clock", False),
    (r"(.*_)?id|player|actor|robot|unit|device|account", "episode_id", False),
)
# Numbers from here on are dates, such as 202401, 20240131 or seconds since 1970.
_SMALLEST_DATE = 190_000


class Hint(NamedTuple):
    """A column that the first pass watches, or a date column and a time-of-day column together."""

    sources: tuple[str, ...]
    # `episode_id`, `env_id`, `t`, `clock`, `done`, `not done`, `truncated`, or `flag` for any other
    # column of zeros and ones.
    role: str
    # Whether its name is clear evidence of that role, as `session_id` is and `device` is not.
    is_plain: bool
    # For a clock: `number`, `time`, or the format that its text was read with.
    kind: str = NUMBER

    @property
    def name(self) -> str:
        return ",".join(self.sources)

    @property
    def key(self) -> str:
        """The name of its values in a block of steps."""
        return _PREFIX + json.dumps(self).replace("/", r"\u002f")


def among(columns: Columns) -> dict[Hint, Array]:
    """The hints in a block or an index, each with its values."""
    return {_hint_of(key): columns[key] for key in columns if is_hint(key)}


def is_hint(key: str) -> bool:
    return key.startswith(_PREFIX)


@functools.lru_cache(256)
def _hint_of(key: str) -> Hint:
    sources, *others = json.loads(key.removeprefix(_PREFIX))
    return Hint(tuple(sources), *others)


@functools.lru_cache(4096)
def suggested_by(name: str) -> tuple[str | None, bool]:
    """The role that a column's name suggests, and whether it plainly does."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    last_part = roles.plain(spaced).rpartition(".")[2]
    found = (
        (role, plainly) for pattern, role, plainly in _NAMES if re.fullmatch(pattern, last_part)
    )
    return next(found, (None, False))


def is_needed(ours: str, options: ReadOptions) -> bool:
    """Whether a pass has to read this column. The first pass needs only roles and hints."""
    if roles.has_role(ours) or ours in ("type", "info", "infos"):
        return True
    return suggested_by(ours)[0] is not None if options.is_indexing else options.wants(ours)


def watched(unused: Mapping[str, Any], observed: Mapping[str, Any]) -> Columns:
    """The values to watch, by each hint's key. Of the `observed` columns, only dates count."""
    found: dict[Hint, Array] = {}
    for name, raw in {**observed, **unused}.items():
        if roles.plain(name).startswith(("info.", "infos.")):
            continue
        role, is_plain = ("clock", False) if times.is_temporal(raw) else (None, False)
        role, is_plain = suggested_by(name) if suggested_by(name)[0] else (role, is_plain)
        if name not in unused and not (role == "clock" and is_plain):
            continue
        # A column with gaps or unlike values shows nothing.
        with contextlib.suppress(BadRowError, KeyError):
            for hint, numbers in _values(Hint((name,), role or "flag", is_plain), raw):
                if name in unused or hint.kind != NUMBER:
                    found[hint] = numbers
    return {hint.key: numbers for hint, numbers in _with_times_of_day(found).items()}


def _values(hint: Hint, raw: Any) -> Iterator[tuple[Hint, Array]]:
    """The column as numbers. Dates whose day and month are ambiguous are yielded once each way."""
    if hint.role == "flag" and not _may_be_flags(raw):
        return
    is_flag = hint.role not in (*roles.IDS, "t", "clock")
    column = values.to_columns("", raw, keep_missing=is_flag, keep_times=hint.role == "clock")[""]
    if is_flag:
        yield hint, scalars.to_flags(np.nan_to_num(scalars.to_scalars(column)))
    elif hint.role in roles.IDS:
        yield hint, _hashed_ids(column)
    elif hint.role == "clock" and values.is_text(column):
        for format in times.possible_formats(column):
            yield hint._replace(kind=format), times.parse(column, format)
    elif times.is_temporal(column):
        kind = "%H:%M:%S" if pa.types.is_time(column.type) else TIME
        yield hint._replace(kind=kind), kinds.convert(column, TIME, keep_missing=False)
    else:
        numbers = scalars.to_finite(column).astype(np.float64)
        is_date = hint.role == "clock" and hint.is_plain and numbers.min() >= _SMALLEST_DATE
        yield hint._replace(kind=TIME if is_date else NUMBER), numbers


def _may_be_flags(raw: Any) -> bool:
    """Whether the column is boolean or integer.

    Only the type is tested, since formats that can skip columns choose by type which ones to read.
    """
    if isinstance(raw, list):
        return isinstance(raw[0], int)
    if isinstance(raw, np.ndarray):
        return raw.ndim == 1 and raw.dtype.kind in "biu"
    kind = getattr(raw, "type", pa.null())
    return bool(pa.types.is_boolean(kind) or pa.types.is_integer(kind))


def _hashed_ids(column: Column) -> Array:
    if not isinstance(column, np.ndarray):
        return cols.fingerprint(column).view(np.int64)
    ids = scalars.to_ids(column)
    if ids.dtype.kind == "U":
        raise BadRowError(0, "numbers with decimals are no ids")
    return ids


def _with_times_of_day(found: dict[Hint, Array]) -> dict[Hint, Array]:
    """Adds a time-of-day column to each column of dates.

    A time of day is dropped as a hint of its own, since it starts again each day.
    """
    of_day = [hint for hint in found if hint.kind.startswith("%H")]
    joined = {}
    for hint, seconds in found.items():
        is_date = hint.is_plain and hint.kind != NUMBER and hint not in of_day
        if is_date and of_day and not (seconds % times.SECONDS_A_DAY).any():
            both = hint._replace(sources=hint.sources + of_day[0].sources)
            joined[both] = seconds + found[of_day[0]]
        elif hint not in of_day:
            joined[hint] = seconds
    return joined
