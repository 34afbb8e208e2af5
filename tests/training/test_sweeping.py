import json
import statistics

import gymnasium as gym
import numpy as np
import pytest
from helpers import TINY, assert_same_weights, records, train

import offline_rl as orl
from offline_rl.evaluation import across_tasks
from offline_rl.training import sweep_results, sweeping


def doubled(obs):
    return 2 * obs


@pytest.mark.ray
def test_a_sweep_gives_the_runs_that_train_would_and_their_spread(log, tmp_path, capsys):
    out = tmp_path / "sweep"
    settings = {"connectors": [doubled], "model": TINY, "steps": 4}
    with pytest.warns(orl.OfflineRLWarning, match="lr=1e.30/seed-. failed: The loss"):
        good, bad = orl.sweep(
            orl.BC(), orl.read(log), out=out, grid={"lr": [0.01, 1e30]}, seeds=2, **settings
        )
    train(orl.BC(lr=0.01), orl.read(log), tmp_path / "alone", seed=1, **settings)
    assert_same_weights(tmp_path / "alone", out / "lr=0.01" / "seed-1")
    fits = [records(out / "lr=0.01" / f"seed-{seed}")[-1]["val_nll"] for seed in range(2)]
    mean, std = statistics.fmean(fits), statistics.stdev(fits)
    assert good["metrics"]["val_nll"] == {"mean": mean, "std": std, "values": fits} and std > 0
    assert len(bad["errors"]) == 2 and not bad["metrics"]
    assert json.loads((out / "sweep.json").read_text()) == [good, bad]
    table = capsys.readouterr().out
    assert f"{mean:.4g} ± {std:.2g}" in table and "0 of 2" in table


@pytest.fixture
def in_this_process(monkeypatch):
    def run_all(trials, *options):
        return {run: trial() for run, trial in trials.items()}

    monkeypatch.setattr(sweeping, "_run_all", run_all)


def test_several_tasks_are_normalised_and_compare_takes_each_one_s_folder(
    in_this_process, cartpole, tmp_path, capsys, cli
):
    data, out = dict.fromkeys(["short", "long"], orl.read(cartpole)), tmp_path / "sweep"
    envs = {"short": lambda: gym.make("CartPole-v1", max_episode_steps=5), "long": "CartPole-v1"}
    references = {"short": {"low": 1, "high": 9}, "long": {"low": 0, "high": 500, "logged": 77}}
    settings = {"model": TINY, "steps": 3, "eval_episodes": 2, "seeds": 2, "grid": {"lr": [0.01]}}
    short, long = orl.sweep(orl.BC(), data, out=out, env=envs, references=references, **settings)
    returns = [records(out / "long/lr=0.01" / f"seed-{n}")[-1]["return_mean"] for n in range(2)]
    assert long["metrics"]["return_mean"]["values"] == returns
    assert short["metrics"]["normalized"]["values"] == [0.5, 0.5]
    assert long["across_tasks"]["median"]["value"] == pytest.approx(0.25 + sum(returns) / 2000)
    assert " 77 " in capsys.readouterr().out and (out / "sweep.png").read_bytes()[1:4] == b"PNG"

    moved = out.rename(tmp_path / "moved")
    ranked = orl.compare([moved / "long"], episodes=2, progress=False)["policies"]
    assert {each["name"] for each in ranked} == {f"{moved}/long/lr=0.01/seed-{n}" for n in range(2)}
    with pytest.raises(orl.UserError, match="has several tasks"):
        orl.compare([moved], env="CartPole-v1")
    code, printed, _ = cli("compare", moved / "long", "--data", cartpole, "--fqe-updates", 1)
    assert code == 0 and "seed-1" in printed


def test_the_statistics_match_a_slow_bootstrap():
    rng = np.random.default_rng(0)
    scores = [rng.normal(mean, 0.3, seeds).tolist() for mean, seeds in [(0, 3), (1, 5), (9, 2)]]

    def slowly(tasks):
        runs = sorted(each for seeds in tasks for each in seeds)
        median = statistics.median(map(statistics.fmean, tasks))
        return {"median": median, "iqm": statistics.fmean(runs[2:-2])}

    draws = [slowly([rng.choice(seeds, len(seeds)) for seeds in scores]) for _ in range(3000)]
    for name, found in across_tasks.summary(scores).items():
        ends = np.quantile([each[name] for each in draws], [0.025, 0.975])
        assert found["value"] == pytest.approx(slowly(scores)[name])
        assert [found["low"], found["high"]] == pytest.approx(ends, abs=0.02)
    assert across_tasks.summary([[1], [2, 3]])["iqm"] == {"value": 2, "low": None, "high": None}


@pytest.mark.ray
@pytest.mark.slow
def test_the_command_sweeps_a_table_with_text_and_resumes_without_reading_it_again(tmp_path, cli):
    rows = (f"{n // 5},{'ab'[n % 2]},{['off', 'on'][n % 2]}" for n in range(60))
    (log := tmp_path / "log.csv").write_text("\n".join(["episode,obs.site,action", *rows]))
    out = tmp_path / "sweep"
    flags = ("--data", log, "--out", out, "--seeds", 1, "--sweep", "hidden=(8,),(8,8)")
    assert cli("train", "bc", *flags, "--steps", 1, "--lr", 0.05)[0] == 0
    shards = {file: file.stat().st_mtime_ns for file in (out / "data").glob("*.arrow")}
    assert "is not empty" in cli("train", "bc", *flags)[2]
    assert cli("train", "bc", *flags, "--steps", 60, "--lr", 0.05, "--resume")[0] == 0
    assert shards and shards == {file: file.stat().st_mtime_ns for file in shards}
    policy = orl.load_policy(out / "hidden=8_8" / "seed-0")
    assert [policy.act({"site": site}) for site in "ab"] == ["off", "on"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": {"lr": 0.1}}, "a list of values"),
        ({"grid": {"lr": [0.1, -1]}}, "lr must be above 0"),
        ({"grid": {"lr": [0.1, 0.1]}}, "share a folder"),
        ({"grid": {"rate": [1]}}, "no setting 'rate'"),
        ({"grid": {"seed": [1]}}, "--seeds"),
        ({"env": {"a": "CartPole-v1"}}, "go by task"),
        ({"seeds": 0}, "seeds must be above 0"),
        ({"num_learners": 2}, "one learner"),
    ],
)
def test_a_mistake_shows_before_anything_is_written(tmp_path, options, message):
    data = orl.from_arrays(np.zeros((2, 1)), [0, 1])
    with pytest.raises(orl.UserError, match=message):
        orl.sweep(orl.BC(), data, out=tmp_path / "sweep", **options)
    assert not (tmp_path / "sweep").exists()


def test_a_return_that_is_not_finite_is_left_out_of_the_means():
    returns = {"a": 1.0, "b": float("nan"), "c": 3.0}
    outcomes = {run: {"return_mean": value, "x": float("inf")} for run, value in returns.items()}
    metrics = sweep_results.row({}, "", outcomes, sweep_results.Reference())["metrics"]
    assert metrics == {
        "return_mean": {"mean": 2, "std": pytest.approx(2**0.5), "values": [1, None, 3]}
    }
