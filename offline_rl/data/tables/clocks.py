"""Finds the unused column of dates that the order of a table's rows can be tested against."""

import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from offline_rl.core.errors import BadRowError
from offline_rl.core.specs import Array
from offline_rl.data.reading import CATEGORY, NUMBER, TIME, is_time
from offline_rl.data.tables import kinds, roles, scalars, times, values

# Columns of these names hold the time of a step, even as numbers.
_SURE_NAMES = ("timestamp", "datetime", "date_time", "date")
# These do if they hold dates. As numbers they may be durations, or days of the week.
_LIKELY_NAMES = (*_SURE_NAMES, "time", "ts", "day", "week", "month", "period")
# These, such as `signup_date`, may hold the time of something else.
_POSSIBLE_NAME = re.compile(r".*(date|time|timestamp|_at|_day)")


class Clock(NamedTuple):
    """The time of each row."""

    seconds: Array
    # The kind of its column, or of a column of dates and one of times of day.
    kinds: dict[str, str]

    @property
    def is_time_of_day(self) -> bool:
        return bool(self.seconds.min() >= 0 and self.seconds.max() < times.SECONDS_A_DAY)


def gives_order(sources: tuple[str, ...], found_kinds: Mapping[str, str]) -> bool:
    """Whether a clock is sure enough to sort the rows by. A time of day starts again each day."""
    return roles.plain(sources[0]) in _LIKELY_NAMES and not found_kinds[sources[0]].startswith("%H")


def find(
    unused: Mapping[str, Any], settled_kind: Callable[[str], str | None], warnings: list[str]
) -> Clock | None:
    """The first column that holds times, by likeliest name. Dates get a `time` column added."""
    by_plain_name = {roles.plain(name): name for name in unused}
    names = [by_plain_name[name] for name in _LIKELY_NAMES if name in by_plain_name]
    for plain, name in by_plain_name.items():
        if name not in names and (
            _POSSIBLE_NAME.fullmatch(plain) or times.is_temporal(unused[name])
        ):
            names.append(name)
    found = (_clock(name, unused[name], settled_kind(name), warnings) for name in names)
    best = next((clock for clock in found if clock is not None), None)
    if best is None or "time" not in by_plain_name or by_plain_name["time"] in best.kinds:
        return best
    name = by_plain_name["time"]
    time = _clock(name, unused[name], settled_kind(name), warnings)
    if time is None or not time.is_time_of_day or (best.seconds % times.SECONDS_A_DAY).any():
        return best
    return Clock(best.seconds + time.seconds, best.kinds | time.kinds)


def _clock(name: str, raw: Any, kind: str | None, warnings: list[str]) -> Clock | None:
    is_sure = roles.plain(name) in _SURE_NAMES
    try:
        column: Any = values.to_columns(name, raw, keep_times=True).get(name)
        kind = kinds.kind_of(column, kind)
        if is_sure and kind in (NUMBER, CATEGORY) and values.is_text(column):
            warnings.append(_untested(name, "whose format is not known"))
            return None
        if is_sure and kind == NUMBER:
            kind = "%Y%m%d" if _are_compact_dates(column) else TIME
        if kind is None or not is_time(kind):
            return None
        seconds = scalars.to_finite(kinds.convert(column, kind, keep_missing=False))
    except times.AmbiguousDatesError:
        warnings.append(_untested(name, "whose day and month could be either way round"))
        return None
    except BadRowError:
        return None
    is_typed_time_of_day = times.is_temporal(column) and pa.types.is_time(column.type)
    return Clock(seconds, {name: "%H:%M:%S" if is_typed_time_of_day else kind})


def _are_compact_dates(numbers: Array) -> bool:
    """Whether these are dates written as integers, such as 20240131."""
    if numbers.dtype.kind != "i":
        return False
    return bool(np.all((numbers > 1900_00_00) & (numbers < 2200_00_00)))


def _untested(name: str, why: str) -> str:
    return (
        f"The order of the rows is not tested against the column '{name}', {why}. "
        f"{times.format_advice(name)} If the rows are in order, rename it with "
        f"--column {shlex.quote(f'label={name}')}."
    )
