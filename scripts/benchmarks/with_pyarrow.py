"""The bare parse of a file into one table, with pyarrow's defaults, which use every core."""

from pathlib import Path

import pyarrow.csv
import pyarrow.json
import timing
from timing import Result


def csv(folder: Path) -> Result:
    return timing.drain(lambda: map(pyarrow.csv.read_csv, folder.iterdir()))


def json_lines(folder: Path) -> Result:
    return timing.drain(lambda: map(pyarrow.json.read_json, folder.iterdir()))


if __name__ == "__main__":
    timing.main(globals())
