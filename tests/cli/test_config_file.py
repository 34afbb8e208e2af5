import json

import pytest
from helpers import assert_same_weights, train

import offline_rl as orl
from offline_rl.connectors import FrameStack

FILES = {
    "json": '{"algorithm": "iql", "steps": 2, "lr": 3e-4, "expectile": 0.6, "hidden": [8, 4], '
    '"n_step": [1, 2], "log-every": 1, "columns": {"obs": ["obs_1", "obs_0"]}}',
    "toml": 'algorithm = "iql"\nsteps = 2\nlr = 3e-4\nexpectile = 0.6\nhidden = [8, 4]\n'
    'n_step = [1, 2]\nlog_every = 1\n[columns]\nobs = ["obs_1", "obs_0"]',
    "yaml": "algorithm: iql\nsteps: 2\nlr: 3e-4\nexpectile: 6e-1\nhidden: [8, 4]\n"
    "n_step: [1, 2]\nlog_every: 1\ncolumns:\n  obs: [obs_1, obs_0]",
}


def config_of(run):
    return json.loads((run / "config.json").read_text())


@pytest.mark.parametrize("ending", FILES)
def test_a_file_gives_flags_fields_and_settings_and_the_command_line_wins(
    log, tmp_path, cli, ending
):
    (file := tmp_path / f"settings.{ending}").write_text(FILES[ending])
    run = tmp_path / "run"
    assert cli("train", "--config", file, "--data", log, "--out", run, "--steps", 3)[0] == 0
    saved = config_of(run)
    fields = saved["algorithm"]["fields"]
    assert (fields["lr"], fields["expectile"], fields["n_step"]) == (3e-4, 0.6, [1, 2])
    assert (saved["settings"]["steps"], saved["settings"]["log_every"]) == (3, 1)
    assert saved["policy"]["model"]["hidden"] == [8, 4]
    assert saved["data"]["read"]["columns"] == {"obs": ["obs_1", "obs_0"]}


def test_a_run_s_own_config_repeats_it_with_its_warm_start(log, tmp_path, cli):
    data = orl.read(log, columns={"obs": ["obs_1"]})
    settings = {"connectors": [FrameStack(2)], "seed": 3, "ema": 0.9}
    train(orl.BC(), data, tmp_path / "start", **settings)
    first = tmp_path / "first"
    train(orl.MARWIL(beta=1), data, first, warm_start=tmp_path / "start", **settings)
    orl.train(out=tmp_path / "start", resume=True, steps=9, progress=False)
    repeat = ("train", "--config", first / "config.json", "--out")
    assert cli(*repeat, tmp_path / "second")[0] == 0
    assert_same_weights(first, tmp_path / "second")
    assert config_of(first) == config_of(tmp_path / "second")

    assert cli(*repeat, tmp_path / "third", "--seed", 4, "--lr", 0.5)[0] == 0
    changed = config_of(tmp_path / "third")
    assert changed["settings"] == config_of(first)["settings"] | {"seed": 4}
    assert changed["algorithm"]["fields"] == config_of(first)["algorithm"]["fields"] | {"lr": 0.5}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"steps": 2,}', "not valid JSON"),
        ("a.json", "[1]", "names with their values"),
        ("a.json", '{"stepz": 2}', "BC cannot take {'stepz': 2}"),
        ("a.json", '{"steps": 2.5}', "'2.5' is not a valid integer"),
        ("a.yaml", "steps: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("a.ini", "", "must end in"),
    ],
)
def test_a_faulty_file_gets_one_message(log, tmp_path, cli, name, text, message):
    (tmp_path / name).write_text(text)
    code, _, error = cli(
        "train", "bc", "--data", log, "--out", tmp_path / "run", "--config", tmp_path / name
    )
    assert code == 2 and message in error
