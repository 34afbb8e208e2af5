"""Cells that hold what Python printed: `[1. 2.]`, `(0, 4)`, `tensor([1.])`. Nothing is run."""

import re
import reprlib
from typing import Any, NamedTuple

import jiter
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import limits
from offline_rl.core.errors import BadRowError

_OPENING = r"^\s*([\[({]|(np\.|numpy\.)\w+|(array|Array|tensor)\()"
_TOKEN = re.compile(
    r"""(?P<setting>\b\w+=(?:\([^)]*\)|<[^>]*>|'[^']*'|[\w.]+))
    |(?P<opening>[\w.]*\(|\[|\{)
    |(?P<closing>[)\]}])
    |(?P<text>'[^']*'|"[^"]*")
    |(?P<atom>[^\s,:()\[\]{}]+)""",
    re.VERBOSE,
)
_CONSTANTS = {
    "True": True, "true": True, "np.True_": True, "False": False, "false": False,
    "np.False_": False, "None": None, "null": None,
}  # fmt: skip
_CLOSING = {"[": "]", "(": ")", "{": "}"}
# An accountant's `(5)` or `(1,200.50)`. Python prints `(5,)` and `(1, 200.5)`.
_NEGATIVE_AMOUNT = re.compile(r"\s*\(([\d.]+|\d{1,3}(,\d{3})+\.\d+)\)\s*")
_CELLS_TRIED = 20


class _ElidedError(ValueError):
    pass


class _Open(NamedTuple):
    """A bracket that is not closed yet, with the name before it, and the items so far."""

    opening: str
    items: list[Any]


def is_printed(texts: pa.Array) -> bool:
    """Whether the column holds printed values, and not labels such as `(none)`."""
    opens = pc.match_substring_regex(texts, _OPENING)
    if not pc.any(opens).as_py():
        return False
    first = texts.drop_null()[:_CELLS_TRIED].to_pylist()
    first_opening = texts.filter(opens)[:_CELLS_TRIED].to_pylist()
    return all(2 * sum(map(_parses, cells)) >= len(cells) for cells in (first, first_opening))


def parse_column(texts: pa.Array) -> list[Any]:
    rows = []
    for row, cell in enumerate(texts.to_pylist()):
        try:
            rows.append(_parse(cell) if cell else None)
        except _ElidedError:
            raise BadRowError(
                row,
                f"found {reprlib.repr(cell)}, where '...' stands for values that NumPy or PyTorch "
                "left out when printing",
                "They are not in the file. Log it again with array.tolist(), or as Parquet.",
            ) from None
        except ValueError:
            problem = f"expected a list of numbers, but found {reprlib.repr(cell)}"
            raise BadRowError(row, problem) from None
    return rows


def _parses(cell: str) -> bool:
    try:
        _parse(cell)
    except ValueError as error:
        return isinstance(error, _ElidedError)
    return True


def _parse(cell: str) -> Any:
    if _NEGATIVE_AMOUNT.fullmatch(cell):
        raise ValueError(cell)
    try:
        return jiter.from_json(cell.encode())
    except ValueError:
        return _parse_python(cell)


def _parse_python(cell: str) -> Any:
    stack = [_Open("", [])]
    for token in _TOKEN.finditer(cell):
        text = token[0]
        if token.lastgroup == "opening":
            stack.append(_Open(text, []))
            if len(stack) > limits.NESTING:
                raise ValueError(cell)
        elif token.lastgroup == "closing":
            if _CLOSING.get(stack[-1].opening[-1:]) != text:
                raise ValueError(cell)
            value = _closed(stack.pop())
            stack[-1].items.append(value)
        elif token.lastgroup == "text":
            stack[-1].items.append(text[1:-1])
        elif token.lastgroup == "atom":
            stack[-1].items.append(_atom(text))
    if len(stack) != 1 or len(stack[0].items) != 1:
        raise ValueError(cell)
    return stack[0].items[0]


def _closed(bracket: _Open) -> Any:
    opening, items = bracket
    if opening == "{":
        return dict(zip(map(str, items[::2]), items[1::2], strict=True))
    is_call = len(opening) > 1
    # `env.reset()` gives the observation with its info, and loggers often keep the pair.
    is_reset_result = opening == "(" and len(items) == 2 and isinstance(items[1], dict)
    return items[0] if (is_call and len(items) == 1) or is_reset_result else items


def _atom(text: str) -> Any:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if text == "...":
        raise _ElidedError
    return int(text) if text.lstrip("+-").isdigit() else float(text)
