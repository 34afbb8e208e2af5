"""`Auto` ships the best candidate that the evidence supports, and otherwise a clone."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import cartpole_expert, train

import offline_rl as orl
from offline_rl.evaluation.intervals import Estimate
from offline_rl.training.auto import candidates, judging, searching

AUTO = orl.Auto(lr=0.01)
SETTINGS = {"steps": 150, "model": orl.Model(hidden=(32, 32))}
NEW = np.random.default_rng(1).normal(size=(300, 2))


@pytest.fixture(autouse=True)
def _on_this_process(monkeypatch):
    monkeypatch.setattr("offline_rl.training.auto.trials._CPUS_FOR_RAY", 10**6)


def offers(explored):
    """The logger takes the action that pays with this chance."""
    rng = np.random.default_rng(0)
    obs, is_right = rng.normal(size=(1500, 2)), rng.random(1500) < explored
    rewards = is_right + 0.3 * rng.normal(size=1500)
    return orl.from_arrays(
        obs, (is_right == (obs[:, 0] > 0)) * 1, rewards, terminated=np.ones(1500, bool)
    )


def choice(run):
    return json.loads((run / "auto.json").read_text())


def test_it_ships_a_policy_that_is_shown_to_be_better_as_an_ordinary_run(tmp_path):
    train(AUTO, offers(0.3), tmp_path, **SETTINGS)
    assert choice(tmp_path)["chosen"] in ("IQL", "MARWIL")
    assert (orl.load_policy(tmp_path).act(NEW) == (NEW[:, 0] > 0)).mean() > 0.9
    page = (tmp_path / "report.html").read_text()
    assert "surest gain" in page and "ReBRAC needs continuous actions" in page
    assert not (tmp_path / "trials" / "data").exists()
    with pytest.raises(orl.UserError, match="is not empty"):
        train(AUTO, offers(0.3), tmp_path)
    assert orl.train(AUTO, offers(0.3), out=tmp_path, resume=True, steps=160).steps == 160


def test_a_large_log_is_judged_on_a_sample_and_the_winner_is_not_cut_short(tmp_path, monkeypatch):
    monkeypatch.setattr("offline_rl.training.auto.searching._STEPS_JUDGED", 900)
    monkeypatch.setattr("offline_rl.training.auto.searching._PILOT_UPDATES", 150)
    result = train(AUTO, offers(0.3), tmp_path, **SETTINGS, max_seconds=0.01)
    assert choice(tmp_path)["comparison"]["episodes"] == 900
    assert result.steps == 150 and (result.policy.act(NEW) == (NEW[:, 0] > 0)).mean() > 0.9
    settings = json.loads((tmp_path / "config.json").read_text())["settings"]
    assert settings["max_seconds"] is None


def test_it_clones_a_log_that_shows_nothing_else(tmp_path):
    policy = train(AUTO, offers(0), tmp_path, **SETTINGS).policy
    assert choice(tmp_path)["chosen"] == "BC"
    assert (policy.act(NEW) == (NEW[:, 0] <= 0)).mean() > 0.95


def test_with_no_rewards_it_chooses_a_flow_for_a_logger_that_goes_either_way(tmp_path):
    rng = np.random.default_rng(0)
    actions = rng.choice([-1, 1], (1000, 1)) + 0.02 * rng.normal(size=(1000, 1))
    data = orl.from_arrays(rng.normal(size=(1000, 2)), actions, episode_id=np.arange(1000) // 5)
    policy = train(orl.Auto(lr=3e-3), data, tmp_path, **SETTINGS | {"steps": 400}).policy
    assert choice(tmp_path)["chosen"] == "Flow" and np.abs(policy.act(NEW)).mean() > 0.8


def test_too_few_episodes_to_judge_by_are_cloned_with_no_trials(tmp_path):
    data = orl.from_arrays(NEW, NEW[:, :1], NEW[:, 1], episode_id=np.arange(300) // 100)
    train(AUTO, data, tmp_path)
    assert choice(tmp_path)["chosen"] == "BC" and not list((tmp_path / "trials").iterdir())


def test_a_stopped_search_goes_on_from_the_command_line_within_its_budget(
    tmp_path, cli, monkeypatch
):
    orl.record("CartPole-v1", tmp_path / "logs", policy=cartpole_expert, epsilon=0.7, steps=1500)
    flags = ["--data", tmp_path / "logs", "--env=CartPole-v1", "--steps=60", "--max-seconds=500"]
    out = tmp_path / "run"

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(judging, "in_env", interrupt)
        assert cli("train", "auto", *flags, "--lr=0.01", "--out", out)[0] == 130
    trial = out / "trials" / "IQL-1" / "checkpoints" / "step-00000060" / "checkpoint.json"
    written = trial.stat().st_mtime_ns
    code, printed, _ = cli("train", "--resume", "--out", out)
    assert code == 0 and "earned most in the environment" in printed
    assert trial.stat().st_mtime_ns == written
    assert json.loads((out / "config.json").read_text())["algorithm"]["fields"]["lr"] == 0.01


@pytest.mark.ray
@pytest.mark.slow
def test_trials_run_side_by_side_on_ray(tmp_path, monkeypatch):
    monkeypatch.setattr("offline_rl.training.auto.trials._CPUS_FOR_RAY", 1)
    policy = train(AUTO, offers(0.3), tmp_path, **SETTINGS).policy
    assert (policy.act(NEW) == (NEW[:, 0] > 0)).mean() > 0.9


def sure(value, error=0):
    """An estimate with this standard error."""
    return None if value is None else Estimate(value, np.zeros(1000), 1000, doubt=error)


@pytest.mark.parametrize(
    ("of_iql", "of_marwil", "chosen"),
    [
        pytest.param((1, 3), (0, 0), "IQL", id="an advantage and an unsure return"),
        pytest.param((None, 3), (0, 0), "IQL", id="an advantage and no return"),
        pytest.param((-0.5, 3), (0, 0), "IQL", id="a return that is lower by chance"),
        pytest.param((-1.5, 3), (0, 0), "BC", id="a return that is likely lower"),
        pytest.param((0.5, 1.5), (0, 0), "BC", id="nothing is shown"),
        pytest.param((0, 9), (2.5, 0), "MARWIL", id="a clear return comes first"),
        pytest.param((0, 3), (1.5, 0), "IQL", id="then a clear advantage"),
        pytest.param((0, 1.5), (1.5, 0), "MARWIL", id="then a likely return"),
    ],
)
def test_the_strongest_evidence_decides(monkeypatch, of_iql, of_marwil, chosen):
    """Each candidate has a gain in return and an advantage, in standard errors."""
    estimates = {"BC": SimpleNamespace(best=sure(0), advantage=sure(0))}
    for name, (gain, advantage) in {"IQL": of_iql, "MARWIL": of_marwil}.items():
        estimates[name] = SimpleNamespace(best=sure(gain, 1), advantage=sure(advantage, 1))
    withheld = dict.fromkeys(["value", "low", "high"])
    gains = {
        name: each.best.within() if each.best else withheld for name, each in estimates.items()
    }
    policies = [{"name": name, "over_logged": each, **each} for name, each in gains.items()]
    result = {"policies": policies, "outcome": "reward"}, estimates
    monkeypatch.setattr(judging.comparing, "cross_fitted", lambda *given: result)
    assert judging.on_rewards({}, None, False).chosen == chosen


@pytest.mark.parametrize(("steps_to_stretch", "expected"), [(1500, 500), (1501, 100)])
def test_the_winner_gets_spare_time_only_on_a_large_log(
    tmp_path, monkeypatch, steps_to_stretch, expected
):
    monkeypatch.setattr(searching, "_STEPS_TO_STRETCH", steps_to_stretch)
    monkeypatch.setattr(candidates, "usual_updates", lambda *given: 100)
    # The plan leaves the trials no time, so all of it is left over.
    monkeypatch.setattr(searching, "_TRAINING_SHARE", 0)
    model = SETTINGS["model"]
    result = orl.train(AUTO, offers(0.3), out=tmp_path, model=model, max_seconds=10**6)
    assert choice(tmp_path)["updates"]["MARWIL"] == 60 and result.steps == expected
