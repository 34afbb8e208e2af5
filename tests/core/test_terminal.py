import os
import subprocess
import sys

import pytest
from helpers import steps_saved, write_parquet

import offline_rl as orl

TITLE = "\x1b]0;title\x07\nForged"


def test_a_run_whose_output_nobody_reads_is_finished_and_saved(cartpole, tmp_path):
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    flags = ["--data", cartpole, "--out", tmp_path, "--steps", "4", "--checkpoint-every", "2"]
    command = [sys.executable, "-m", "offline_rl", "train", "bc", *flags]
    status = subprocess.run(command, stdout=writing_end, stderr=writing_end, timeout=300).returncode
    os.close(writing_end)
    assert status == 0 and steps_saved(tmp_path) == [2, 4]


def test_names_from_files_never_act_on_the_terminal(tmp_path, cli):
    rows = [{"t": t, f"obs.a{TITLE}": 0.5 * t, f"action.b{TITLE}": t % 2} for t in range(4)]
    file = write_parquet(tmp_path / "a.parquet", rows)
    _, out, _ = cli("train", "bc", "--data", file, "--out", tmp_path / "run", "--steps", 1)
    shown = [out, repr(orl.batches(orl.read(file))), repr(orl.load_policy(tmp_path / "run"))]
    shown += [cli("inspect", file)[1], cli("inspect", tmp_path / TITLE)[2]]
    shown.append(cli("convert", file, "--out", tmp_path / f"to {TITLE}")[1])
    with pytest.raises(orl.DataError) as error:
        orl.inspect(orl.read(write_parquet(tmp_path / f"{TITLE}.parquet", [{"x": 1}])))
    gap = write_parquet(tmp_path / TITLE / "a", [rows[0], rows[3]])
    shown.append(cli("inspect", gap)[1])
    with pytest.raises(orl.DataError) as question:
        list(
            orl.read(
                write_parquet(gap, [row | {"episode": 0, "done": 1} for row in rows])
            ).episodes()
        )
    for text in (*shown, str(error.value), str(question.value)):
        assert "\x1b" not in text and r"\x1b]0;title" in text
        assert "\nForged" not in text and r"\nForged" in text
