"""Dates and times, as seconds since 1970."""

import contextlib
import re
import reprlib
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core.errors import BadRowError
from offline_rl.core.specs import Array
from offline_rl.data.reading import TIME
from offline_rl.data.tables import scalars
from offline_rl.data.tables.values import MissingValueError

_ISO_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]
_DATES = (
    "%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y",
    "%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y",
    "%a, %d %b %Y",
)  # fmt: skip
_CLOCKS = ("", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p")
_FORMATS = [
    *(date + clock for date in _DATES for clock in _CLOCKS),
    "%Y-%m",
    "%b %Y",
    "%H:%M:%S",
    "%H:%M",
]
_LOOKS_LIKE_TIME = re.compile(
    r"\s*(\d{1,4}[-/.]\d\d?[-/.]\d|\d{4}-\d\d\s*$|\d\d?:\d\d|.*\b[A-Z][a-z]{2,8}\b.*\d\d)"
)
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
SECONDS_A_DAY = 86_400


class AmbiguousDatesError(BadRowError):
    """The day and the month could be either way round."""


def format_advice(source: str) -> str:
    flag = shlex.quote(f"{source}=%d/%m/%Y")
    return f"Give its format, as in --kind {flag} (kinds=)."


def is_temporal(column: object) -> bool:
    return isinstance(column, pa.Array | pa.ChunkedArray) and pa.types.is_temporal(column.type)


def is_iso(texts: pa.Array) -> bool:
    return _from_iso(_without_missing(texts)) is not None


def to_seconds(column: pa.Array) -> Array:
    """From any of Arrow's types for dates and times. A missing one is NaN."""
    if column.type == pa.date32():
        return _counts(column) * SECONDS_A_DAY
    unit = "ms" if column.type == pa.date64() else column.type.unit
    return _counts(column) / _PER_SECOND[unit]


def find_format(texts: pa.Array) -> str | None:
    """The texts' time format, or None if they are no times. Raises if several formats fit."""
    formats = possible_formats(texts)
    if len(formats) > 1:
        example = _without_missing(texts).drop_null()[0].as_py()
        problem = f"dates such as {example!r} could be '{formats[0]}' or '{formats[1]}'"
        raise AmbiguousDatesError(0, problem)
    return formats[0] if formats else None


def possible_formats(texts: pa.Array) -> list[str]:
    """`time` for ISO 8601, or the `strptime` formats that read most of the texts."""
    given = _without_missing(texts.unique()).drop_null()
    if not len(given) or not any(map(_LOOKS_LIKE_TIME.match, given[:3].to_pylist())):
        return []
    if _from_iso(given) is not None:
        return [TIME]
    sample = given[:3]
    parsed = {
        format: _strptime(given, format)
        for format in _FORMATS
        if _strptime(sample, format).null_count < len(sample)
    }
    fewest_failures = min((times.null_count for times in parsed.values()), default=len(given))
    if 2 * fewest_failures >= len(given):
        # One damaged text among ISO times is reported by its place when they are parsed.
        return [TIME] if any(_from_iso(sample[i : i + 1]) for i in range(len(sample))) else []
    best, *others = [name for name, times in parsed.items() if times.null_count == fewest_failures]
    return [best, *(other for other in others if not parsed[other].equals(parsed[best]))]


def parse(texts: pa.Array, format: str, keep_missing: bool = False) -> Array:
    """Seconds, from texts in a format that `find_format` gives."""
    given = _without_missing(texts)
    if given.null_count and not keep_missing:
        raise MissingValueError(pc.index(given.is_null(), True).as_py())
    times = _from_iso(given) if format == TIME else _strptime(given, format)
    if times is None:
        return _parse_one_by_one(given)
    if times.null_count > given.null_count:
        row = pc.index(pc.and_(times.is_null(), given.is_valid()), True).as_py()
        raise _not_a_time(given, row, format)
    seconds = to_seconds(times)
    return seconds % SECONDS_A_DAY if format.startswith("%H") else seconds


def _parse_one_by_one(texts: pa.Array) -> Array:
    """Parses ISO times of which only some have a zone, or finds the text that is no time."""
    seconds = np.empty(len(texts))
    for row in range(len(texts)):
        time = _from_iso(texts[row : row + 1])
        if time is None:
            raise _not_a_time(texts, row, "%Y-%m-%d %H:%M:%S")
        seconds[row] = to_seconds(time)[0]
    return seconds


def _not_a_time(texts: pa.Array, row: int, format: str) -> BadRowError:
    found = reprlib.repr(texts[row].as_py())
    return BadRowError(row, f"expected a time as '{format}', but found {found}")


def _counts(column: pa.Array) -> Array:
    counts = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
    return np.asarray(counts.to_numpy(zero_copy_only=False), np.float64)


def _without_missing(texts: pa.Array) -> pa.Array:
    trimmed = pc.utf8_trim_whitespace(texts)
    if pc.any(pc.match_substring_regex(trimmed[:1], " (UTC|GMT)$")).as_py():
        trimmed = pc.replace_substring_regex(trimmed, " (UTC|GMT)$", "")
    is_missing = pc.is_in(pc.utf8_lower(trimmed), pa.array(scalars.MISSING_WORDS, trimmed.type))
    return pc.if_else(is_missing, None, trimmed)


def _from_iso(texts: pa.Array) -> pa.Array | None:
    for timestamp in _ISO_TYPES:
        with contextlib.suppress(pa.ArrowInvalid):
            return texts.cast(timestamp)
    return None


def _strptime(texts: pa.Array, format: str) -> pa.Array:
    """Null where a text has another format."""
    times = pc.strptime(texts, format, "s", error_is_null=True)
    if "%Y" in format:
        # It would take the `24` of `1/2/24` for the year 24.
        times = pc.if_else(pc.less(pc.year(times), 1000), None, times)
    return times
