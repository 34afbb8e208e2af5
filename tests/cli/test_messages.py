import pytest

import offline_rl as orl


def test_a_start_that_failed_leaves_its_folder_free(log, tmp_path, cli):
    start = ("train", "bc", "--data", log, "--out", tmp_path / "run", "--steps", 3)
    assert "No checkpoint was saved" in cli(*start, "--lr", 1e30)[2]
    assert cli(*start)[0] == 0
    assert "is not empty" in cli(*start)[2]


def test_evaluate_recalls_the_run_s_columns(log, tmp_path, cli):
    swapped = ("--data", log, "--column", "obs=obs_1,obs_0")
    assert cli("train", "bc", *swapped, "--out", tmp_path / "run", "--steps", 1)[0] == 0
    judge = ("evaluate", tmp_path / "run", "--fqe-updates", 0)
    assert "--column obs=obs_1,obs_0" in cli(*judge, "--data", log)[2]
    assert "--column" not in cli(*judge, *swapped)[2]


def test_code_that_supplies_nothing_is_warned_of(log, tmp_path, cli):
    (tmp_path / "lower_case.py").write_text("connectors = []")
    flags = ("--data", log, "--out", tmp_path / "run", "--code", tmp_path / "lower_case.py")
    assert "neither CONNECTORS nor MODEL" in cli("train", "bc", "--steps", 1, *flags)[2]


def test_the_message_names_the_real_cause(log, tmp_path, cli):
    assert "no run to resume" in cli("train", "--resume", "--out", tmp_path / "typo")[2]
    assert "no algorithm 'ppo'" in cli("train", "ppo", "--data", log, "--out", tmp_path / "run")[2]
    assert "no column 'obs_9' " in cli("inspect", log, "--column", "obs=obs_0,obs_9")[2]
    with pytest.raises(orl.UserError, match="takes paths or a table, but got a dict"):
        orl.read({"obs": [0]})


def test_data_takes_the_paths_that_a_shell_makes_of_a_glob(log, tmp_path, cli):
    (second := tmp_path / "second.csv").write_text(log.read_text().replace("\n", "\n10"))
    run = tmp_path / "run"
    assert cli("train", "bc", "--data", log, second, "--out", run, "--steps", 1)[0] == 0
    assert "over 120 steps" in cli("evaluate", run, "--data", log, second, "--fqe-updates", 0)[1]
    assert "put --data first" in cli("evaluate", run, log)[2]
