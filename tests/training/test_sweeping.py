import json
import statistics

import numpy as np
import pytest
from helpers import TINY, assert_same_weights, records, train

import offline_rl as orl
from offline_rl.training import sweeping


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
    assert good["metrics"]["val_nll"] == {"mean": mean, "std": std} and std > 0
    assert len(bad["errors"]) == 2 and not bad["metrics"]
    assert json.loads((out / "sweep.json").read_text()) == [good, bad]
    table = capsys.readouterr().out
    assert f"{mean:.4g} ± {std:.2g}" in table and "0 of 2" in table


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
    metrics = sweeping._row({}, list(returns), outcomes)["metrics"]
    assert metrics == {"return_mean": {"mean": 2, "std": pytest.approx(2**0.5)}}
