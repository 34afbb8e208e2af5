import warnings

import pytest
from helpers import joined

import offline_rl as orl
from offline_rl.connectors import DecodePNG
from offline_rl.core.limits import parse_size


def test_sizes():
    assert list(map(parse_size, [7, "0.5GB", "2 KiB"])) == [7, 500_000_000, 2048]


@pytest.mark.parametrize("size", [0, "0.5", "0GB", "-1", "much"])
def test_less_than_a_byte_is_no_size(size):
    with pytest.raises(orl.UserError, match="as a size"):
        parse_size(size)


def test_work_on_threads_never_changes_the_warning_filters(frame_files, monkeypatch):
    monkeypatch.setattr(warnings, "catch_warnings", None)
    data = orl.read(frame_files)
    assert orl.inspect(data)["steps"] == len(
        joined(orl.batches(data, connectors=[DecodePNG()]))["obs"]
    )
    monkeypatch.undo()
