"""Gives a CSV file's columns of text their types, with either decimal mark."""

import contextlib
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core.errors import BadRowError
from offline_rl.data.tables import printed, scalars

POINT = "."
COMMA = ","
# A number written with each mark, whose thousands may be separated by the other.
_NUMBER = {
    COMMA: r"^[-+]?(\d*|[1-9]\d{0,2}([.' \x{a0}\x{202f}]\d{3})+)(,\d+)?([eE][-+]?\d+)?$",
    POINT: r"^[-+]?(\d*|[1-9]\d{0,2}([,' \x{a0}\x{202f}]\d{3})+)(\.\d+)?([eE][-+]?\d+)?$",
}


def trimmed(texts: Any) -> pa.Array:
    """The cells without surrounding spaces. Empty ones become null."""
    texts = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    texts = pc.utf8_trim_whitespace(texts.cast(pa.large_string()))
    return pc.if_else(pc.equal(texts, ""), None, texts)


def typed(texts: pa.Array, is_id: bool) -> Any:
    """The narrowest type that holds every cell."""
    for arrow_type in (pa.int64(), pa.float64(), pa.bool_()):
        try:
            values = texts.cast(arrow_type)
        except pa.ArrowInvalid:
            continue
        if arrow_type != pa.float64() or not _loses_digits(texts, values, is_id):
            return values
    if not is_id and printed.is_printed(texts):
        # If it fails, the column's role says whether that matters.
        with contextlib.suppress(BadRowError):
            return printed.parse_column(texts)
    return texts


def has_leading_zeros(texts: pa.Array) -> bool:
    """Whether some cell is a code such as `007`."""
    padded = texts.filter(
        pc.and_(pc.starts_with(texts, "0"), pc.greater(pc.binary_length(texts), 1))
    )
    return bool(pc.any(pc.ascii_is_decimal(padded)).as_py())


def has_marked_numbers(texts: pa.Array) -> bool:
    """Whether some cell is a number with a decimal comma or a thousands separator."""
    pattern = r"^[-+]?[\d.]*[,' \x{a0}\x{202f}]\d[\d.,' eE+-]*$"
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())


def proven_marks(columns: Iterable[pa.Array]) -> set[str]:
    """The decimal marks that some cell needs in order to be a number. `1,234` proves neither."""
    marks = set()
    for texts in columns:
        with_comma = pc.match_substring_regex(texts, _NUMBER[COMMA])
        with_point = pc.match_substring_regex(texts, _NUMBER[POINT])
        if pc.any(pc.and_not(with_comma, with_point)).as_py():
            marks.add(COMMA)
        if pc.any(pc.and_not(with_point, with_comma)).as_py():
            marks.add(POINT)
    return marks


def may_be_thousands(texts: pa.Array) -> bool:
    """Whether there are cells like both `1.200` and `950`, so the point may separate thousands."""
    patterns = (r"^-?\d{1,3}\.\d{3}$", r"^-?\d+$")
    return all(pc.any(pc.match_substring_regex(texts, each)).as_py() for each in patterns)


def with_decimal_point(texts: pa.Array, mark: str) -> pa.Array:
    """Rewrites the numbers that have this mark, if the column is mostly those."""
    is_number = pc.match_substring_regex(texts, _NUMBER[mark])
    other_mark = POINT if mark == COMMA else COMMA
    if proven_marks([texts]) == {other_mark}:
        return texts
    numbers = pc.sum(is_number).as_py() or 0
    filled_cells = len(texts) - texts.null_count - _missing_words(texts)
    if 2 * numbers < filled_cells:
        return texts
    ungrouped = pc.replace_substring_regex(texts, rf"[{other_mark}' \x{{a0}}\x{{202f}}]", "")
    plain = pc.replace_substring(ungrouped, mark, POINT)
    return pc.if_else(is_number, plain, texts)


def _missing_words(texts: pa.Array) -> int:
    words = pa.array(scalars.MISSING_WORDS, texts.type)
    return int(pc.sum(pc.is_in(pc.utf8_lower(texts), words)).as_py() or 0)


def _loses_digits(texts: pa.Array, floats: pa.Array, is_id: bool) -> bool:
    """Whether floats could merge distinct cells: very long integers, or ids like 1.1 and 1.10."""
    are_long_integers = pc.all(pc.match_substring_regex(texts, r"^-?\d+$")).as_py()
    has_decimals = pc.any(pc.not_equal(floats, pc.floor(floats))).as_py()
    return bool(are_long_integers or (is_id and has_decimals))
