"""CSV with one row a step."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

import jiter
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core.errors import DataError
from offline_rl.data.bad_records import BadRecordError, parsing, skip_or_raise
from offline_rl.data.blocks import Block
from offline_rl.data.formats.base import Format
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File
from offline_rl.data.tables import records, roles, steps

DELIMITERS = ",;\t|"


class CSV(Format):
    """Any text that is not JSON."""

    name = "csv"
    yields_steps = True

    def detect(self, file: File, head: bytes) -> bool:
        return b"\0" not in head and not head.startswith((b"\x80", b"PK\x03\x04"))

    def read(self, file: File, options: ReadOptions) -> Iterator[Block]:
        return _read(file, options)


def _read(file: File, options: ReadOptions) -> Iterator[Block]:
    with file.open() as stream, parsing(file.name, "CSV in UTF-8"):
        text = io.TextIOWrapper(stream, "utf-8-sig", newline="")
        above, line = next(
            ((n, line) for n, line in enumerate(text) if line.strip(DELIMITERS + " \r\n")), (0, "")
        )
        delimiter = max(DELIMITERS, key=line.count)
        reader = csv.reader(
            itertools.chain([line], text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        header = [name.strip() for name in next(reader, [])]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise DataError(f"{file.name}: two columns are named '{repeated[0]}'. Rename one.")
        ids = []
        if options.to_steps is None:
            place = f"{file.name}, line {above + 1}, which has to be the header"
            sources = roles.resolve([name for name in header if name], options.columns, place)
            ids = roles.used(sources, {"episode_id", "agent", "policy"} & set(sources))
        block_rows = max(256, options.block_bytes // (64 * len(header)))
        pending: dict[int, list[str]] = {}
        for row in reader:
            number = above + reader.line_num
            filled = any(cell.strip() for cell in row)
            fits = len(row) >= len(header) and not any(row[len(header) :])
            if filled and fits:
                pending[number] = row
            if len(pending) >= block_rows or (filled and not fits):
                yield from _block(file, header, ids, pending, options)
                pending = {}
            if filled and not fits:
                problem = f"expected {len(header)} values, as in the header, but found {len(row)}"
                yield skip_or_raise(
                    BadRecordError(f"{file.name}, line {number}: {problem}"), options
                )
        yield from _block(file, header, ids, pending, options)


def _block(
    file: File, header: list[str], ids: list[str], rows: dict[int, list[str]], options: ReadOptions
) -> Iterator[Block]:
    if not rows:
        return
    cells = zip(header, zip(*rows.values(), strict=False), strict=False)
    table = {name: _typed(column, name in ids) for name, column in cells if name}
    label, numbers = f"{file.name}, line", pa.array(list(rows)).to_numpy()
    if options.to_steps is None:
        yield from steps.to_steps(table, label, numbers, options)
    else:
        yield from records.read_through_hook(pa.table(table), label, numbers, options)


def _typed(cells: tuple[str, ...], is_id: bool) -> Any:
    """The narrowest type that holds every cell. Empty cells are missing values."""
    text = pc.utf8_trim_whitespace(pa.array(cells, pa.large_string()))
    text = pc.if_else(pc.equal(text, ""), None, text)
    for kind in (pa.int64(), pa.float64(), pa.bool_()):
        try:
            typed = text.cast(kind)
        except pa.ArrowInvalid:
            continue
        if kind != pa.float64():
            return typed
        # What a float would make equal stays text: very long numbers, and ids like 1.1 and 1.10.
        too_long = pc.all(pc.match_substring_regex(text, r"^-?\d+$")).as_py()
        if not too_long and not (is_id and pc.any(pc.not_equal(typed, pc.floor(typed))).as_py()):
            return typed
    if cells[0].lstrip().startswith("["):
        return [_vector(cell) for cell in cells]
    return text


def _vector(cell: str) -> Any:
    """A list or an array as pandas prints it into a cell: `[1.0, 2.0]` or `[1. 2.]`."""
    spaced = re.sub(r"(?<=[\w.\]])\s+(?=[\w.\[-])", ",", cell.strip())
    try:
        return jiter.from_json(re.sub(r"\.(?!\d)", ".0", spaced).replace("nan", "NaN").encode())
    except ValueError:
        return cell.strip() or None
