"""Finds the header and the delimiter of a CSV file, below any title or `sep=` line."""

import codecs
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from offline_rl.core import limits

DELIMITERS = ",;\t|"
LINES_SEARCHED = 64
_EXCEL_DELIMITER = re.compile(rb'"?sep=(.)"?[\r\n]')
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?|\[.*\]")


@dataclasses.dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    # Its first line, counted from 1.
    line: int
    # How many lines and bytes of the file come before the first row of data.
    lines_taken: int
    bytes_taken: int

    @property
    def named(self) -> list[str]:
        """The names that are not empty. A column with no name is not read."""
        return [name for name in self.names if name]

    @property
    def is_data(self) -> bool:
        """Whether it is mostly numbers, so that the file has no header at all."""
        numbers = sum(bool(_NUMBER.fullmatch(name)) for name in self.names)
        return 2 * numbers > len(self.names) > 1


def find_header(text: bytes, fits: Callable[[list[str]], bool]) -> Header | None:
    """The first line whose names `fits` accepts, or else the first line with the most columns."""
    lines = text.splitlines(keepends=True)[:LINES_SEARCHED]
    stated = _EXCEL_DELIMITER.match(text.removeprefix(codecs.BOM_UTF8))
    delimiters = stated[1].decode() if stated else DELIMITERS + " "
    candidates = []
    for number in range(1 if stated else 0, len(lines)):
        headers = list(_as_headers(lines, number, delimiters))
        for header in headers:
            if fits(header.named):
                return header
        candidates += headers[:1]
        # Data must never be passed over as a title.
        if headers and headers[0].is_data:
            break
    # Splitting at spaces is a last resort, since a title would then look like many columns.
    delimited = [header for header in candidates if header.delimiter != " "]
    return max(delimited or candidates, key=lambda header: len(header.names), default=None)


def by_position(text: bytes) -> Header | None:
    """A header that names the columns 0, 1, 2... The first line is data, unless it says that."""
    first = find_header(text, lambda names: True)
    if first is None or first.named == list(map(str, range(len(first.named)))):
        return first
    mark = len(codecs.BOM_UTF8) * text.startswith(codecs.BOM_UTF8)
    return Header(list(map(str, range(len(first.names)))), first.delimiter, 1, 0, mark)


def reader(lines: Iterable[str], delimiter: str) -> Any:
    # The module's own limit is 128 kB a cell, which one printed array can pass.
    csv.field_size_limit(max(csv.field_size_limit(), limits.RECORD_BYTES))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _as_headers(lines: list[bytes], number: int, delimiters: str) -> Iterator[Header]:
    """The line as a header, with each delimiter that it has, the most frequent first."""
    line = lines[number].decode("utf-8-sig")
    if not line.strip(DELIMITERS + " \r\n"):
        return
    present = [each for each in delimiters if each in line.strip(" ")] or [delimiters[0]]
    for delimiter in sorted(present, key=lambda each: (each == " ", -line.count(each))):
        # `numpy.savetxt` makes the header a comment.
        first = re.sub(r"^#+ *(?=[^\W\d]|\")", "", line)
        following = (each.decode() for each in lines[number + 1 :])
        cells = reader(itertools.chain([first], following), delimiter)
        try:
            names = [name.strip() for name in next(cells)]
        except csv.Error:
            continue
        taken = number + cells.line_num
        yield Header(names, delimiter, number + 1, taken, sum(map(len, lines[:taken])))
