"""Replayed updates, against ordinary ones."""

import json

import numpy as np
import pytest
from helpers import assert_same_weights, records, resume, train

import offline_rl as orl
from offline_rl.connectors import PrevActionReward
from offline_rl.core.serialization import family
from offline_rl.fast import capture, update

STEPS = 7
MODEL = orl.Model(hidden=(128, 128))
CASES = [
    (orl.BC, True, {}),
    (orl.BC, False, {"chunk": 3}),
    (orl.MARWIL, True, {}),
    (orl.IQL, False, {}),
    (orl.CQL, True, {}),
    (orl.CQL, False, {}),
    (orl.TD3BC, False, {}),
    (orl.ReBRAC, False, {}),
    (orl.Flow, False, {"chunk": 3, "ema": 0.9}),
    (orl.FlowQ, False, {"chunk": 3, "ema": 0.9}),
    (orl.FlowQ, False, {"goals": True}),
]


def logs(discrete=False):
    rng = np.random.default_rng(0)
    obs = {"arm": rng.normal(size=(300, 3)), "goal": rng.normal(size=(300, 2))}
    actions = rng.integers(3, size=300) if discrete else rng.uniform(-2, 2, (300, 2))
    return orl.from_arrays(obs, actions, rng.normal(size=300), truncated=np.arange(300) % 30 == 29)


@pytest.fixture
def replays(monkeypatch):
    made, replay = [], capture.Capture.replay
    monkeypatch.setattr(capture.Capture, "replay", lambda self: made.append(replay(self)))
    return made


def test_every_built_in_algorithm_is_tried_here():
    tried = {case[0] for case in CASES}
    public = [getattr(orl, name) for name in orl.__all__]
    assert {each for each in public if each in family(orl.Algorithm)} == tried | {
        orl.Algorithm,
        orl.Auto,
    }


@pytest.mark.parametrize(("kind", "discrete", "settings"), CASES)
def test_a_replay_changes_no_bit(tmp_path, monkeypatch, replays, kind, discrete, settings):
    algorithm = kind(batch_size=32, grad_clip=1, decay_steps=STEPS)
    settings = {"steps": STEPS, "model": MODEL, **settings}
    replayed = train(algorithm, logs(discrete), tmp_path / "a", **settings)
    assert len(replays) >= 5
    monkeypatch.setattr(update, "_LARGEST_REPLAYED_BATCH", 0)
    replays.clear()
    ordinary = train(algorithm, logs(discrete), tmp_path / "b", **settings)
    assert not replays
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    assert replayed.metrics["loss"] == ordinary.metrics["loss"]


def test_resuming_on_either_side_of_the_first_replay_is_exact(tmp_path):
    algorithm = orl.TD3BC(batch_size=32)
    for steps in (1, 4, STEPS):
        resume(tmp_path / "a", algorithm=algorithm, data=logs(), steps=steps, model=MODEL)
    train(algorithm, logs(), tmp_path / "b", steps=STEPS, model=MODEL)
    assert_same_weights(tmp_path / "a", tmp_path / "b")


def test_a_user_s_loss_runs_at_every_update(tmp_path, replays):
    seen = []

    class Counting(orl.BC):
        replayable = True

        def loss(self, nets, batch, step):
            seen.append(len(seen))
            return super().loss(nets, batch, step)

    train(Counting(batch_size=32), logs(), tmp_path, steps=STEPS)
    assert len(seen) == STEPS and not replays


@pytest.mark.parametrize("reads", ["values", "number"])
def test_a_loss_that_python_steers_is_not_replayed_and_the_run_says_so(
    tmp_path, monkeypatch, reads
):
    seen, loss = [], orl.BC.loss

    def looking(self, nets, batch, step):
        seen.append(step.number if reads == "number" else batch["action"].sum().item())
        return loss(self, nets, batch, step)

    monkeypatch.setattr(orl.BC, "loss", looking)
    train(orl.BC(batch_size=32), logs(), tmp_path, steps=STEPS)
    assert len(set(seen)) == STEPS
    assert json.loads((tmp_path / "config.json").read_text())["learner"]["fast_paths"] == [
        "sparse products"
    ]


@pytest.mark.parametrize("kind", [orl.BC, orl.MARWIL, orl.IQL, orl.CQL])
def test_masks_labels_and_earlier_actions_are_replayed(tmp_path, monkeypatch, replays, kind):
    rng = np.random.default_rng(0)
    actions = {"gear": rng.integers(3, size=300), "keys": rng.integers([2, 4], size=(300, 2))}
    obs = {"x": rng.normal(size=(300, 3)), "plan": rng.choice(["a", "b"], 300)}
    mask = rng.random((300, 9)) < 0.5
    mask[np.arange(300)[:, None], np.c_[actions["gear"], actions["keys"]] + [0, 3, 5]] = True
    ends = np.arange(300) % 30 == 29
    data = orl.from_arrays(
        obs, actions, rng.normal(size=300), truncated=ends, extras={"action_mask": mask}
    )
    settings = {"steps": STEPS, "model": MODEL, "connectors": [PrevActionReward()]}
    train(kind(batch_size=32), data, tmp_path / "a", **settings)
    assert len(replays) == STEPS - 1
    monkeypatch.setattr(update, "_LARGEST_REPLAYED_BATCH", 0)
    train(kind(batch_size=32), data, tmp_path / "b", **settings)
    assert_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("fast", [True, False])
def test_a_run_names_its_fast_paths_and_one_flag_turns_them_off(tmp_path, cli, log, replays, fast):
    flags = ["--data", log, "--out", tmp_path / "run", "--steps", 3, "--device", "cpu"]
    _, said, _ = cli("train", "bc", *flags, *([] if fast else ["--no-fast"]))
    paths = ["sparse products", "replay"] if fast else []
    assert f"Training on cpu in fp32. Fast paths: {', '.join(paths) or 'none'}" in said
    saved = json.loads((tmp_path / "run" / "config.json").read_text())["learner"]
    assert saved == {"device": "cpu", "precision": "fp32", "fast_paths": paths}
    # The first update is the one that is recorded.
    assert len(replays) == (2 if fast else 0)


@pytest.mark.parametrize(("kind", "discrete", "settings"), CASES)
def test_fast_paths_change_only_rounding(tmp_path, kind, discrete, settings):
    settings = {"steps": STEPS, "model": MODEL, "log_every": 1, **settings}
    for fast in (True, False):
        train(kind(batch_size=32), logs(discrete), tmp_path / str(fast), fast=fast, **settings)
    fast, plain = ([each["loss"] for each in records(tmp_path / run)] for run in ("True", "False"))
    assert fast == pytest.approx(plain, rel=1e-3, abs=1e-4)
