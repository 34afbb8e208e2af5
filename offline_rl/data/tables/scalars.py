"""Columns with one value a row, as numbers, flags or ids."""

import reprlib
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core.columns import Column
from offline_rl.core.errors import BadRowError
from offline_rl.core.specs import Array
from offline_rl.data.tables import amounts
from offline_rl.data.tables.values import MissingValueError

# A spreadsheet writes its flags in its own language.
_TRUE = ("true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero")
_FALSE = ("false", "f", "no", "n", "falsch", "faux", "falso")
FLAG_WORDS = dict.fromkeys(_TRUE, 1) | dict.fromkeys(_FALSE, 0)
# What programs write in the place of a missing number.
MISSING_WORDS = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none", "nat", "\\n", "?", "-"})


def word(text: str) -> str:
    return text.strip().lower()


def distinct_values(column: pa.Array) -> tuple[list[str], Array]:
    """The distinct values in order of appearance, and each row's index among them."""
    encoded = column.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def to_numbers(column: Column, keep_missing: bool = False) -> Array:
    """Numbers, also from text such as `1.5`, `TRUE` or `$1,200`."""
    if isinstance(column, np.ndarray):
        return column
    if not pa.types.is_large_string(column.type):
        raise BadRowError(0, f"expected a number, but found {reprlib.repr(column[0].as_py())}")
    texts, indices = distinct_values(column)
    numbers = np.empty(len(texts))
    unit = None
    for index, text in enumerate(texts):
        number = as_number(text)
        if number is None and (amount := amounts.parse(text)):
            number = amount.number
            unit = unit or amount.unit
            if amount.unit not in (unit, ""):
                problem = f"expected an amount in {unit}, but found {reprlib.repr(text)}"
                raise BadRowError(int(np.argmax(indices == index)), problem)
        if number is None and not (keep_missing and word(text) in MISSING_WORDS):
            row = int(np.argmax(indices == index))
            problem = f"expected a number, but found {reprlib.repr(text)}"
            error = MissingValueError if word(text) in MISSING_WORDS else BadRowError
            raise error(row, problem)
        numbers[index] = np.nan if number is None else number
    return np.asarray(numbers[indices])


def as_number(text: str) -> float | None:
    if word(text) in FLAG_WORDS:
        return FLAG_WORDS[word(text)]
    try:
        # Python alone would read `1_2` as 12.
        plain = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
        return None if "_" in text else float(plain)
    except ValueError:
        return None


def to_scalars(column: Column) -> Array:
    numbers = to_numbers(column)
    if numbers.size != len(numbers):
        raise BadRowError(
            0,
            f"expected one number, but found shape {list(numbers.shape[1:])}",
            "If arrays have an axis of episodes or environments, say which axis is time, with "
            "--time-axis 0 or 1 (time_axis=).",
        )
    return numbers.reshape(len(numbers))


def to_finite(column: Column) -> Array:
    numbers = to_scalars(column)
    if numbers.dtype.kind == "f":
        finite = np.isfinite(numbers)
        if not finite.all():
            row = int(finite.argmin())
            raise BadRowError(row, f"expected a finite number, but found {numbers[row]}")
    return numbers


def to_flags(column: Column) -> Array:
    numbers = to_scalars(column)
    if numbers.dtype != bool:
        odd = (numbers != 0) & (numbers != 1)
        if odd.any():
            row = int(odd.argmax())
            raise BadRowError(row, f"expected true, false, 1 or 0, but found {numbers[row]}")
    return numbers.astype(bool, copy=False)


def to_ids(column: Column) -> Array:
    """Integers where the ids are whole numbers, and otherwise text."""
    if not isinstance(column, np.ndarray):
        ids, indices = distinct_values(column)
        texts = [id_.hex() if isinstance(id_, bytes) else id_.strip() for id_ in ids]
        return np.asarray(np.array(texts, str)[indices])
    numbers = to_finite(column)
    is_whole = numbers.dtype.kind != "f" or ((numbers % 1 == 0) & (np.abs(numbers) < 2**63)).all()
    return numbers.astype(np.int64 if is_whole else str, copy=False)


def as_names(ids: Array) -> Array:
    """Text ids in the form in which `Bob`, `BOB` and `bob.` are one."""
    folded = pc.utf8_lower(pc.utf8_normalize(pa.array(ids, pa.large_string()), "NFKC"))
    return np.asarray(pc.utf8_rtrim(folded, ". ").to_numpy(zero_copy_only=False), str)


def exact_decimals(column: pa.Array) -> pa.Array:
    """A warehouse's decimal ids as integers or text. A float would hold only 15 of their digits."""
    try:
        return column.cast(pa.int64())
    except pa.ArrowInvalid:
        return column.cast(pa.large_string())


def to_text(column: Column) -> pa.Array:
    """Labels, also from numbers. A missing number gives the empty label."""
    if isinstance(column, np.ndarray):
        column = pa.array(to_scalars(column), from_pandas=True)
    return pc.fill_null(column.cast(pa.large_string()), "")
