import dataclasses
import importlib.metadata
import inspect
import json
import os
import signal

import pytest
from helpers import (
    Dropping,
    assert_same_weights,
    records,
    resume,
    steps_saved,
    train,
)

import offline_rl as orl
from offline_rl.data.formats.tfrecord import framing
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.listing import find
from offline_rl.training.settings import Settings


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_a_checkpoint(cartpole, tmp_path, number, ending):
    with pytest.raises(ending):
        train(
            orl.BC(),
            orl.read(cartpole),
            tmp_path,
            steps=99,
            log_every=7,
            callback=lambda record: (
                os.kill(os.getpid(), number) if "val_nll" not in record else None
            ),
        )
    assert steps_saved(tmp_path) == [7]


def test_a_loss_that_is_not_finite_leaves_the_last_good_checkpoint(cartpole, tmp_path):
    train(orl.BC(), orl.read(cartpole), tmp_path)
    with pytest.raises(orl.TrainingError, match=r"stopped being finite.*step 5 is good"):
        resume(tmp_path, algorithm=orl.BC(lr=1e30), steps=50)
    assert steps_saved(tmp_path) == [5]


@pytest.mark.plots
def test_what_a_run_leaves_in_its_folder(cartpole, tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    heard = []
    settings = {
        "env": "CartPole-v1",
        "eval_every": 10,
        "eval_episodes": 2,
        "keep": 2,
        "callback": heard.append,
    }
    train(orl.BC(lr=0.3), orl.read(cartpole), tmp_path, steps=50, **settings)
    assert heard == records(tmp_path) and {"samples_per_s", "data_wait_share", "loss"} <= set(
        heard[0]
    )
    best = max((r["return_mean"], r["step"]) for r in heard if "return_mean" in r)
    assert steps_saved(tmp_path) == sorted({best[1], 40, 50})
    assert orl.evaluate(orl.load_policy(tmp_path, best=True), episodes=2)["return_mean"] == best[0]
    events = [
        Event.FromString(payload)
        for _, payload in framing.payloads(find(tmp_path / "tensorboard")[0], ReadOptions())
    ]
    assert [e.step for e in events for value in e.summary.value if value.tag == "loss"] == [
        10,
        20,
        30,
        40,
        50,
    ]
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["data"]["steps"], config["versions"]["torch"]) == (
        3000,
        importlib.metadata.version("torch"),
    )
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_evaluating_in_parallel_or_in_turn_changes_nothing(cartpole, tmp_path):
    model = Dropping()
    often = {"env": "CartPole-v1", "eval_every": 5, "eval_episodes": 2}
    for name, settings in {
        "never": {},
        "in turn": often,
        "parallel": often | {"eval_parallel": True},
    }.items():
        train(orl.BC(), orl.read(cartpole), tmp_path / name, steps=15, model=model, **settings)
        assert_same_weights(tmp_path / "never", tmp_path / name)
    returns = [
        [r for r in records(tmp_path / name) if "return_mean" in r]
        for name in ("in turn", "parallel")
    ]
    assert returns[0] == returns[1] and len(returns[0]) == 3


def test_runs_stop_at_a_return_a_time_or_the_callback_s_word(cartpole, tmp_path):
    def run(name, **settings):
        return train(
            orl.BC(lr=0.01), orl.read(cartpole), tmp_path / name, **{"steps": 10**6} | settings
        )

    reached = run("return", env="CartPole-v1", stop_return=100, eval_every=20, eval_episodes=2)
    assert reached.metrics["return_mean"] >= 100 and reached.steps <= 200
    assert run("time", max_seconds=1e-9).steps == 1
    assert run("callback", log_every=3, callback=lambda record: True).steps == 3


def test_each_setting_is_a_typed_and_documented_keyword_of_train(tmp_path):
    parameters = inspect.signature(orl.train).parameters
    for field in dataclasses.fields(Settings):
        assert parameters[field.name].annotation == field.type
        assert f" {field.name}: " in orl.train.__doc__
    with pytest.raises(orl.UserError, match="no setting 'lr'"):
        orl.train(orl.BC(), orl.from_arrays([0, 1], [0, 1]), out=tmp_path, lr=0.1)
