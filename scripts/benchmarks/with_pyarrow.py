"""The bare parse of files into one table, with pyarrow's defaults, which use every core."""

from pathlib import Path

import pyarrow.csv
import pyarrow.dataset
import pyarrow.json
import timing
from timing import Result


def csv(folder: Path) -> Result:
    return timing.drain(lambda: map(pyarrow.csv.read_csv, folder.iterdir()))


def json_lines(folder: Path) -> Result:
    return timing.drain(lambda: map(pyarrow.json.read_json, folder.iterdir()))


def small_files(folder: Path) -> Result:
    pyarrow.dataset.dataset(min(folder.iterdir())).to_table()
    return timing.drain(lambda: [pyarrow.dataset.dataset(folder).to_table()])


if __name__ == "__main__":
    timing.main(globals())
