"""Writes one table as one file, of the kind that its ending names."""

import json
import math
import posixpath
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from offline_rl.core.errors import UserError
from offline_rl.data.storage.store import PathLike, locate

# A spreadsheet runs a cell that starts like this, unless it is only a number.
_FORMULA = r"^[\s]*[=+\-@]|^[\t\r]"
_NUMBER = r"^\s*[+-]?[\d.,]+([eE][+-]?\d+)?\s*$"


def check_target(path: PathLike, overwrite: bool) -> None:
    storage, file = locate(path)
    if posixpath.splitext(file)[1].lower() not in _WRITERS:
        raise UserError(f"{path} must end in one of {', '.join(_WRITERS)}, to say what to write.")
    if storage.exists(file) and not overwrite:
        raise UserError(f"{path} already exists. Name a new file, or add --overwrite.")


def write(table: pa.Table, path: PathLike) -> None:
    """Writes the table. A file already at `path` is replaced only once the new one is whole."""
    storage, file = locate(path)
    try:
        storage.make_folder(posixpath.dirname(file))
        with storage.writing(file) as stream:
            _WRITERS[posixpath.splitext(file)[1].lower()](table, stream)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}.") from error


def _write_csv(table: pa.Table, stream: IO[bytes]) -> None:
    names = _escape_formulas(pa.array(table.column_names)).to_pylist()
    columns = [_escape_formulas(column) for column in table.columns]
    pyarrow.csv.write_csv(pa.table(columns, names), stream)


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Puts an apostrophe before text that a spreadsheet would take for a formula."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if "string" not in str(column.type):
        return column
    texts = column.cast(pa.string())
    is_formula = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER)
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)


def _write_json_lines(table: pa.Table, stream: IO[bytes]) -> None:
    for batch in table.to_batches(max_chunksize=2**14):
        rows = ({name: _as_json(value) for name, value in row.items()} for row in batch.to_pylist())
        stream.write("".join(json.dumps(row, default=str) + "\n" for row in rows).encode())


def _as_json(value: Any) -> Any:
    """JSON has neither NaN, which is a missing value, nor infinity, which becomes text."""
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return None if math.isnan(value) else str(value)


_WRITERS = {
    ".csv": _write_csv,
    ".parquet": pq.write_table,
    ".jsonl": _write_json_lines,
    ".json": _write_json_lines,
}
