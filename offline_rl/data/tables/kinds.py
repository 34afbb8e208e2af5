"""Whether a column of an observation or an action holds numbers, categories or times."""

import re
import shlex
from collections.abc import Iterable

import numpy as np

from offline_rl.core.columns import Column
from offline_rl.core.errors import BadRowError
from offline_rl.data.reading import CATEGORY, NUMBER, PICTURE, TIME, is_time, is_time_format
from offline_rl.data.tables import amounts, scalars, times, values

# A block may hold too little to tell: no value at all, or only words such as `yes` and `no`.
# The other blocks then decide.
BLANK = "blank"
YES_OR_NO = "yes or no"

_FLAG_PAIRS = ({"true", "false"}, {"yes", "no"})
_LETTER_PAIRS = ({"t", "f"}, {"y", "n"})
# With separators, a currency or a percent sign.
_FORMATTED_NUMBER = re.compile(r"[-+(]?[$€£¥]? ?[-+]?\d[\d.,' \xa0]*[%$€£¥]?\)?")
_PICTURE_FILE = re.compile(r".+\.(png|jpe?g|bmp|gif|p[gp]m|tiff?|webp)")
_OTHER_FILE = re.compile(r".+\.(np[yz]|pt|pkl|h5|hdf5|mp4|avi|wav|bin|pcd|ply|exr|dcm|json|csv)")
BASE64_PICTURE = re.compile(r"(?P<header>data:image/\w+;base64,)?(iVBORw0KGgo|/9j/)")
_ZERO_PADDED = re.compile(r"0\d+")
_MOST_VALUES_TRIED = 10_000


class FileNamesError(BadRowError):
    """An observation is only the name of the file that holds it."""


def kind_of(column: Column, settled: str | None, is_action: bool = False) -> str | None:
    """The settled kind, or else the inferred one. Times as text get their format."""
    if settled == TIME and values.is_text(column):
        return times.find_format(column) or TIME
    return settled or _infer(column, is_action)


def _infer(column: Column, is_action: bool) -> str | None:
    """The kind that the values suggest. Vectors, images and bytes have none."""
    if isinstance(column, np.ndarray):
        if column.ndim > 1:
            return None
        # The first value rules out most columns, at little cost.
        is_blank = (
            column.dtype.kind == "f" and np.isnan(column[:1]).all() and np.isnan(column).all()
        )
        return BLANK if is_blank else NUMBER
    if times.is_temporal(column):
        return TIME
    if not values.is_text(column):
        return None

    distinct = column.unique()[:_MOST_VALUES_TRIED].to_pylist()
    words = set(map(scalars.word, distinct)) - scalars.MISSING_WORDS
    if not words:
        return BLANK
    if words <= {"true", "false"} or (not is_action and _are_flags(words)):
        return YES_OR_NO
    if is_action and any(map(_ZERO_PADDED.fullmatch, words)):
        return CATEGORY
    if not is_action and all(map(_PICTURE_FILE.fullmatch, words)):
        return PICTURE
    if not is_action and BASE64_PICTURE.match(distinct[0]):
        return PICTURE
    if not is_action and all(map(_OTHER_FILE.fullmatch, words)):
        raise FileNamesError(
            0,
            f"it holds names of files, such as {distinct[0][:80]!r}, and only pictures are loaded",
            "Load them in a function of your own, and give that to read as to_steps=. If the names "
            "are only labels, read them with --kind SOURCE=category (kinds=).",
        )
    time_format = None if is_action else times.find_format(column)
    if time_format is not None:
        return time_format
    numbers = sum(map(_looks_like_number, words - set(scalars.FLAG_WORDS)))
    numbers = max(numbers, _amounts(distinct, len(words), is_action))
    # A few words among numbers are more likely damage than labels, so they are refused.
    return NUMBER if 2 * numbers >= len(words) else CATEGORY


def convert(column: Column, kind: str | None, keep_missing: bool) -> Column:
    """Text for a category, and numbers for the rest."""
    if kind is None or (kind == BLANK and not values.is_text(column)):
        return column
    if kind in (CATEGORY, BLANK, PICTURE):
        return scalars.to_text(column)
    if times.is_temporal(column):
        return times.to_seconds(column)
    if is_time_format(kind):
        column = scalars.to_text(column)
    if is_time(kind) and values.is_text(column):
        format = times.find_format(column) if kind == TIME else kind
        return times.parse(column, format or TIME, keep_missing)
    return scalars.to_numbers(column, keep_missing)


def read_as(column: Column, kind: str | None, source: str, keep_missing: bool) -> Column:
    """As `convert`, with errors that name the option for reading the column otherwise."""
    try:
        return convert(column, kind, keep_missing)
    except (values.MissingValueError, times.AmbiguousDatesError):
        raise
    except BadRowError as error:
        raise BadRowError(error.row, error.problem, _advice(column, error.row, source)) from error


def is_decided(kind: str) -> bool:
    return kind not in (BLANK, YES_OR_NO)


def agreed(kinds: Iterable[str]) -> str | None:
    """The one kind that fits what each block found, or None if they conflict."""
    found = set(kinds)
    decided = set(filter(is_decided, found))
    if not decided:
        return NUMBER if YES_OR_NO in found else BLANK
    return decided.pop() if len(decided) == 1 else None


def _are_flags(words: set[str]) -> bool:
    return any(words <= pair for pair in _FLAG_PAIRS) or words in _LETTER_PAIRS


def _amounts(texts: list[str], words: int, is_action: bool) -> int:
    """How many of the texts count as numbers with a unit.

    One like `5 mg` counts only in an observation, and only if all the texts have the same unit.
    """
    found = list(filter(None, map(amounts.parse, texts)))
    are_all_alike = len(found) >= words and len({each.unit for each in found}) == 1
    return sum(not each.is_measure or (are_all_alike and not is_action) for each in found)


def _looks_like_number(word: str) -> bool:
    return scalars.as_number(word) is not None or bool(_FORMATTED_NUMBER.fullmatch(word))


def _advice(column: Column, row: int, source: str) -> str:
    as_labels = f"--kind {shlex.quote(source + '=category')} (kinds=)"
    if values.is_text(column) and re.fullmatch(r"[-+]?\d+,\d+", column[row].as_py()):
        return (
            "In a CSV file, say whether that is a decimal comma, with --decimal , or --decimal . "
            f"(decimal=). If the column holds labels, read it with {as_labels}."
        )
    return (
        f"Repair it, or leave bad records out with --skip-bad (skip_bad=True). If the column holds "
        f"labels, read it with {as_labels}."
    )
