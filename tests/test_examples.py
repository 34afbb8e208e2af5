import functools
import http.server
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import tiny_models
from helpers import ROOT

import offline_rl as orl

EXAMPLES = sorted(p.stem for p in (ROOT / "tuned_examples").glob("*_*.py"))
# These use public data or models, and have tests of their own.
PUBLIC = ("pusht", "d4rl", "errands", "ogbench", "atari")
EXAMPLES = [name for name in EXAMPLES if not name.startswith(PUBLIC)]
QUICK = ("cartpole_bc", "retention_iql")
SMALL = ["--steps", "3", "--record-steps", "300", "--eval-episodes", "1"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *flags):
        script = str(ROOT / "tuned_examples" / f"{name}.py")
        monkeypatch.syspath_prepend(ROOT / "tuned_examples")
        monkeypatch.setattr(sys, "argv", [script, "--out", str(tmp_path / "run"), *flags])
        runpy.run_path(script, run_name="__main__")
        return capsys.readouterr().out

    return run


MARKS = {
    "cartpole_tune": pytest.mark.slow,
    "pong_bc": pytest.mark.ray,
    "pong_marwil": [pytest.mark.ray, pytest.mark.slow],
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=MARKS.get(n, ())) for n in EXAMPLES])
def test_on_a_small_budget_an_example_runs_and_says_that_it_missed_its_score(run, tmp_path, name):
    with pytest.raises(SystemExit, match="misses the required score"):
        run(name, *SMALL)
    assert list((tmp_path / "run").rglob("checkpoints/step-00000003"))


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in EXAMPLES]
)
def test_an_example_reaches_its_score(run, name):
    assert "scores" in run(name)


def test_errands_runs_with_a_text_encoder_and_its_labels_are_at_chance_on_new_wordings(
    run, tmp_path
):
    model = tiny_models.text_model(tmp_path / "model")
    flags = ["--steps=2000", "--record-steps=8000", "--eval-episodes=40", "--min-return=0"]
    assert "on new ones" in run("errands_bc", "--model", str(model), *flags, "--steps=3")
    shutil.rmtree(tmp_path / "run")
    old, new = map(int, re.findall(r"(\d+)% on", run("errands_bc", "--labels", *flags)))
    assert old >= 50 and new <= 40


@pytest.mark.slow
def test_a_pretrained_encoder_follows_new_wordings(tmp_path):
    """It downloads the model."""
    variables = {name: value for name, value in os.environ.items() if name != "HF_ENDPOINT"}
    script = ROOT / "tuned_examples" / "errands_bc.py"
    assert subprocess.run([sys.executable, script], cwd=tmp_path, env=variables).returncode == 0


@pytest.mark.parametrize("algorithm", ["bc", "marwil", "iql", "td3bc", "cql", "rebrac"])
def test_d4rl_trains_each_algorithm_on_a_real_file(run, shared, tmp_path, algorithm):
    data = shared / "d4rl_medium" / "hopper_medium-v2.hdf5"
    assert "made 2 updates" in run("d4rl", algorithm, "hopper", "--data", str(data), "--steps=2")
    action = orl.load_policy(tmp_path / "run").act(np.zeros(11))
    assert action.shape == (3,) and np.abs(action).max() <= 1


@pytest.mark.parametrize(
    "flags", [["pusht_state.npz"], ["lerobot_v30"], ["lerobot_v30", "--pictures"]], ids=" ".join
)
def test_pusht_trains_on_either_file_and_acts_on_the_environment_s_observations(
    run, shared, tmp_path, monkeypatch, flags
):
    monkeypatch.setitem(sys.modules, "gym_pusht", None)
    data = shared / "robots" / "pusht" / flags[0]
    assert "install" in run(
        "pusht_flow", "--data", str(data), *flags[1:], "--episodes=2", "--steps=2"
    )
    policy = orl.load_policy(tmp_path / "run", code=ROOT / "tuned_examples" / "pusht_flow.py")
    seen = {"pixels": np.zeros((96, 96, 3), np.uint8), "agent_pos": [200.0, 200.0]}
    action = policy.act(seen if "--pictures" in flags else [200.0, 200, 250, 250, 1])
    assert action.shape == (2,) and (action >= 0).all() and (action <= 512).all()


def test_atari_knows_46_games_that_can_be_played():
    scores = runpy.run_path(str(ROOT / "tuned_examples" / "atari_scores.py"))["RANDOM_AND_HUMAN"]
    orl.make_env("ALE/Pong-v5").close()
    assert len(scores) == 46 and all(f"ALE/{game}-v5" in gym.registry for game in scores)


def test_atari_on_one_game_and_seed_is_an_ordinary_run_from_a_mirror_of_the_real_shards(
    run, shared, tmp_path, monkeypatch
):
    shard = tmp_path / "mirror" / "atari_episodes_ordered" / "Asterix" / "run_1-00000-of-00050"
    shard.parent.mkdir(parents=True)
    shutil.copy(
        next((shared / "real/rl_unplugged/atari_episodes_ordered/Asterix").iterdir()), shard
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OFFLINE_RL_RLU_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OFFLINE_RL_CACHE", str(tmp_path / "cache"))
        data = "--data=rlu://atari_episodes_ordered/{game}/run_1"
        said = run("atari_bc", "Asterix", data, *SMALL)
        server.shutdown()
    assert "as if clipped. Its mean return is 17.0" in said and "Normalised, that is" in said
    assert orl.load_policy(tmp_path / "run").act(np.zeros((84, 84), np.uint8)) in range(9)


@pytest.mark.slow
@pytest.mark.ray
def test_atari_on_several_games_ends_in_a_table_and_a_plot(run, tmp_path):
    said = run("atari_bc", "Breakout", "Pong", *SMALL)
    assert "Interquartile mean" in said and (tmp_path / "run" / "sweep.png").exists()
    breakout, pong = json.loads((tmp_path / "run" / "sweep.json").read_text())
    (score,) = pong["metrics"]["return_mean"]["values"]
    assert pong["metrics"]["normalized"]["values"] == [pytest.approx((score + 20.7) / 35.3)]
    assert breakout["task"] == "Breakout" and breakout["metrics"]["return_mean"]["mean"] < 10


@pytest.mark.parametrize("goals", [False, True])
def test_ogbench_play_trains_and_acts_on_the_scene_s_observations(run, tmp_path, goals):
    rng, rows = np.random.default_rng(0), np.arange(200)
    columns = {"observations": rng.normal(size=(200, 40)), "actions": rng.uniform(-1, 1, (200, 5))}
    columns |= {"terminals": np.isin(rows, [39, 99, 149, 199])} | (
        {} if goals else {"rewards": (np.isin(rows, [39, 99, 149, 199])) - 1.0}
    )
    data = tmp_path / ("scene-play-v0.npz" if goals else "task.npz")
    np.savez(data, **columns)
    assert "--env" in run("ogbench_play", "--data", str(data), "--steps=2", *["--goals"] * goals)
    action = orl.load_policy(tmp_path / "run").act(
        np.zeros(40), **{"goal": np.ones(40)} if goals else {}
    )
    assert action.shape == (5,) and np.abs(action).max() <= 1


@pytest.mark.slow
def test_pusht_reaches_its_score(run, shared):
    pytest.importorskip("gym_pusht")
    data = shared / "robots" / "pusht" / "pusht_state.npz"
    assert "Flow scores 0.9" in run("pusht_flow", "--data", str(data))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_records_pong_and_trains_outside_the_checkout(tmp_path, source):
    def call(*command, **options):
        return subprocess.run(
            command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        shutil.copytree(
            ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "build")
        )
        call(sys.executable, "-m", "build", "--wheel", "--outdir", ".", "source")
        wanted = next(tmp_path.glob("*.whl"))
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", wanted)
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    found = call(sys.executable, "-c", "import offline_rl; print(offline_rl.__file__)", **installed)
    assert Path(found).is_relative_to(tmp_path / "site")
    command = sys.executable, "site/bin/offline-rl"
    call(
        *command,
        "record",
        "--env",
        "ALE/Pong-v5",
        "--policy",
        "pong-expert",
        "--steps",
        "300",
        "--out",
        "pong",
        **installed,
    )
    call(
        *command,
        "train",
        "bc",
        "--data",
        "pong",
        "--steps",
        "20",
        "--batch-size",
        "16",
        "--out",
        "run",
        **installed,
    )
    assert json.loads((tmp_path / "run" / "metrics.jsonl").read_text())["loss"] < 1.79


@pytest.mark.slow
def test_two_examples_can_start_together_on_an_empty_cache(tmp_path):
    command = [sys.executable, ROOT / "tuned_examples" / "cartpole_bc.py", *SMALL]
    command += ["--record-steps", "20000", "--min-return", "0"]
    variables = os.environ | {"OFFLINE_RL_CACHE": str(tmp_path / "cache")}
    options = {"cwd": tmp_path, "env": variables, "stdout": subprocess.PIPE, "text": True}
    examples = [subprocess.Popen(command, **options) for _ in range(2)]
    said = "".join(example.communicate(timeout=300)[0] for example in examples)
    assert [example.returncode for example in examples] == [0, 0] and said.count("Recording") == 1
