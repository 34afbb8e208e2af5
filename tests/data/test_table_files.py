import math

import pyarrow as pa

from offline_rl.data import table_files


def test_json_lines_hold_only_json(tmp_path):
    table_files.write(pa.table({"x": [1.5, math.nan, -math.inf]}), tmp_path / "a.jsonl")
    lines = (tmp_path / "a.jsonl").read_text().splitlines()
    assert lines == ['{"x": 1.5}', '{"x": null}', '{"x": "-inf"}']
