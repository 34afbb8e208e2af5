"""Replayed updates, against ordinary ones."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, resume, train

import offline_rl as orl
from offline_rl.training import capture, gradients

STEPS = gradients._PLAIN_UPDATES + 7
MODEL = orl.Model(hidden=(128, 128))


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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mine(orl.Algorithm):
    replayable = True

    def networks(self, make):
        return {"policy": make.policy(), "drop": torch.nn.Dropout()}

    def loss(self, nets, batch, step):
        total = torch.tensor(0.5)
        total += step.mean(step.uniform(1)[:, 0])
        log_prob = nets["drop"](nets["policy"](batch).log_prob(batch["action"]))
        return {"loss": -log_prob * (total if step.every(3) else 2 * total)}


@pytest.mark.parametrize(
    ("kind", "discrete", "settings"),
    [
        (orl.BC, True, {}),
        (orl.BC, False, {"chunk": 3}),
        (orl.MARWIL, True, {}),
        (orl.IQL, False, {}),
        (orl.CQL, True, {}),
        (orl.CQL, False, {}),
        (orl.TD3BC, False, {}),
        (orl.ReBRAC, False, {}),
        (orl.Flow, False, {"chunk": 3, "ema": 0.9}),
        (Mine, False, {}),
    ],
)
def test_a_replay_changes_no_bit(tmp_path, monkeypatch, replays, kind, discrete, settings):
    algorithm = kind(batch_size=32, grad_clip=1, decay_steps=STEPS)
    settings = {"steps": STEPS, "model": MODEL, **settings}
    replayed = train(algorithm, logs(discrete), tmp_path / "a", **settings)
    assert len(replays) >= 5
    monkeypatch.setattr(kind, "replayable", False)
    replays.clear()
    ordinary = train(algorithm, logs(discrete), tmp_path / "b", **settings)
    assert not replays
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    assert replayed.metrics["loss"] == ordinary.metrics["loss"]


def test_resuming_on_either_side_of_the_first_replay_is_exact(tmp_path):
    algorithm = orl.TD3BC(batch_size=32)
    for steps in (STEPS - 8, STEPS - 4, STEPS):
        resume(tmp_path / "a", algorithm=algorithm, data=logs(), steps=steps, model=MODEL)
    train(algorithm, logs(), tmp_path / "b", steps=STEPS, model=MODEL)
    assert_same_weights(tmp_path / "a", tmp_path / "b")


def set_data(tensor):
    tensor.clone().data = tensor


@pytest.mark.parametrize(
    "look", [None, torch.Tensor.item, torch.Tensor.tolist, np.asarray, set_data]
)
def test_a_loss_that_may_depend_on_python_runs_every_time(tmp_path, look):
    seen = []

    class Counting(orl.BC):
        def loss(self, nets, batch, step):
            seen.append(look and look(batch["action"].sum()))
            return super().loss(nets, batch, step)

    if look:
        Counting.replayable = True
    train(Counting(batch_size=32), logs(), tmp_path, steps=STEPS)
    assert len(seen) == STEPS
