import math
import shutil

import pyarrow as pa
import pytest

import offline_rl as orl
from offline_rl.data import table_files


def test_json_lines_hold_only_json(tmp_path):
    table_files.write(pa.table({"x": [1.5, math.nan, -math.inf]}), tmp_path / "a.jsonl")
    lines = (tmp_path / "a.jsonl").read_text().splitlines()
    assert lines == ['{"x": 1.5}', '{"x": null}', '{"x": "-inf"}']


_STEPS = "obs,action,terminal\n" + "0.5,0,0\n1.5,1,1\n" * 2


def test_a_link_to_a_missing_file_is_not_passed_over(tmp_path):
    (tmp_path / "a.csv").write_text(_STEPS)
    (tmp_path / "b.csv").symlink_to(tmp_path / "not fetched")
    with pytest.raises(orl.DataError, match=r"b\.csv is a link to a file that is missing"):
        len(orl.read(tmp_path))


@pytest.mark.parametrize(("name", "is_zipped"), [("log.txt", False), ("log.csv", True)])
def test_a_configuration_beside_the_data_is_left_out(tmp_path, name, is_zipped):
    folder = tmp_path / "logs"
    folder.mkdir()
    (folder / name).write_text(_STEPS)
    (folder / "config.json").write_text('{"lr": 0.1}')
    path = shutil.make_archive(str(folder), "zip", folder) if is_zipped else folder
    assert list(map(len, orl.read(path))) == [2, 2]


def test_a_folder_s_name_does_not_overrule_a_table_s_end_flags(tmp_path):
    (tmp_path / "done=1").mkdir()
    (tmp_path / "done=1/log.csv").write_text(_STEPS)
    assert list(map(len, orl.read(tmp_path / "done=1"))) == [2, 2]
