"""Excel's workbooks. Each sheet that holds steps is read as the CSV file that it would save as."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from offline_rl.core import limits
from offline_rl.core.errors import MalformedError
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats.base import Format, zipped
from offline_rl.data.formats.csv import CSV, copies
from offline_rl.data.formats.csv.csv_header import LINES_SEARCHED
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import ZIP, File
from offline_rl.data.tables import roles

# Excel's own limit.
_MOST_ROWS = 2**20


class Excel(Format):
    name = "excel"
    options = CSV.options

    def detect(self, file: File, head: bytes) -> bool:
        return head.startswith(ZIP) and "xl/workbook.xml" in zipped(file)

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        with _opened(file, options) as sheets:
            # If none holds steps, reading the first says what it lacks.
            used = [name for name in sheets if _holds_steps(sheets[name], options)] or [*sheets][:1]
        left_out = {f"the sheet '{name}'": "no steps" for name in sheets if name not in used}
        slices = []
        for name in used:
            named = dataclasses.replace(file, name=f"{file.name}, sheet '{name}'")
            read = functools.partial(_read, named, name, Reading(left_out=left_out))
            slices.append(FileSlice(named.name, self.name, file.size // len(used), read))
        return slices


def _read(file: File, sheet: str, reading: Reading, options: ReadOptions) -> Iterator[Block]:
    yield reading
    with _opened(file, options) as sheets, copies.with_text(file, _lines(sheets[sheet])) as copy:
        yield from CSV().read(copy, options)


@contextlib.contextmanager
def _opened(file: File, options: ReadOptions) -> Iterator[dict[str, Any]]:
    """The sheets, by name. A formula gives the value that was saved with it."""
    import openpyxl

    sizes = zipped(file)
    # openpyxl streams the sheets, but loads the table of shared strings whole.
    options.require_room(sizes.get("xl/sharedStrings.xml", 0), file.name)
    with parsing(file.name, "a whole Excel workbook"), file.open() as stream:
        for name, nbytes in sizes.items():
            limits.check_decompressed(name, nbytes)
        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        for sheet in workbook.worksheets:
            # Some writers state too small a range, which would cut the table short.
            sheet.reset_dimensions()
        yield {sheet.title: sheet for sheet in workbook.worksheets}


def _first_rows(sheet: Any) -> list[tuple[Any, ...]]:
    return list(itertools.islice(sheet.values, LINES_SEARCHED))


def _holds_steps(sheet: Any, options: ReadOptions) -> bool:
    rows = ([str(cell).strip() for cell in row if cell is not None] for row in _first_rows(sheet))
    return any(roles.holds_steps(names, options) for names in rows)


def _lines(sheet: Any) -> Iterator[str]:
    width = max(map(len, _first_rows(sheet)), default=0)
    for number, row in enumerate(sheet.values):
        if number == _MOST_ROWS:
            raise MalformedError(f"it is past the limit of {_MOST_ROWS:,} rows")
        # Cells beyond the header have no name, and would not be read.
        cells = [*row[:width], *[None] * (width - len(row))]
        yield ",".join(map(_quoted, cells)) + "\n"


def _quoted(cell: Any) -> str:
    return "" if cell is None else '"' + str(cell).replace('"', '""') + '"'
