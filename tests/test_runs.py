"""Checkpoints, resuming, stopping, and what a run leaves in its folder."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import time

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    TINY,
    assert_same_weights,
    dataset,
    python,
    random_episodes,
    saved_tensors,
    train,
)

import offline_rl as orl
from offline_rl.checkpoints import checkpoint_files
from offline_rl.data.blocks import ReadOptions
from offline_rl.data.containers import tfrecord
from offline_rl.data.storage.files import find

FIXTURES = ROOT / "tests" / "fixtures"


def resume(out, **changes):
    return orl.train(
        changes.pop("algorithm", None), changes.pop("data", None), out=out, resume=True, **changes
    )


def steps_saved(run):
    return [int(path.name[5:]) for path in sorted((run / "checkpoints").glob("step-*"))]


def records(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


class Dropping(torch.nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.width = width
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout(0.5)
        )

    def forward(self, obs):
        return self.layers(obs)


@pytest.mark.parametrize(
    ("algorithm", "model"),
    [
        (orl.BC(decay_steps=10), Dropping(5)),
        (orl.MARWIL(batch_size=8), orl.Model(hidden=(8,), memory="lstm", memory_size=8)),
        (orl.IQL(n_step=(1, 3), grad_clip=1.0), TINY),
        (orl.CQL(), TINY),
    ],
)
def test_resuming_a_finished_run_is_bit_for_bit(cartpole, tmp_path, algorithm, model):
    train(algorithm, orl.read(cartpole), tmp_path / "whole", steps=15, model=model)
    train(algorithm, orl.read(cartpole), tmp_path / "parts", steps=6, model=model)
    assert resume(tmp_path / "parts", steps=15).steps == 15
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


def test_sigkill_at_twenty_random_moments(cartpole, tmp_path):
    def run(out):
        train(orl.MARWIL(), orl.read(cartpole), out, steps=150, checkpoint_every=2, resume=True)

    def run_and_say_when_under_way(out, under_way):
        saving = checkpoint_files.put
        checkpoint_files.put = lambda *arguments: (under_way.set(), saving(*arguments))
        run(out)

    # Saving takes most of such a run's time, so most kills come in the middle of a save.
    context, rng = multiprocessing.get_context("fork"), np.random.default_rng(0)
    run(tmp_path / "whole")
    for _ in range(20):
        under_way = context.Event()
        child = context.Process(
            target=run_and_say_when_under_way, args=(tmp_path / "killed", under_way)
        )
        child.start()
        assert under_way.wait(60)
        time.sleep(rng.uniform(0, 0.1))
        child.kill()
        child.join()
    run(tmp_path / "killed")
    assert_same_weights(tmp_path / "whole", tmp_path / "killed")
    assert [r["step"] for r in records(tmp_path / "killed")] == list(range(2, 151, 2))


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


def test_changes_are_printed_and_take_effect(cartpole, tmp_path, cli):
    cli(
        "train",
        "bc",
        "--data",
        cartpole,
        "--out",
        tmp_path / "run",
        "--steps",
        2,
        "--hidden",
        8,
        "--set",
        "weight_decay=0.5",
    )
    orl.record("CartPole-v1", tmp_path / "more", steps=200)
    changes = (
        "--lr",
        0.05,
        "--batch-size",
        7,
        "--memory-budget",
        "30kB",
        "--data",
        tmp_path / "more",
        "--env",
        "CartPole-v1",
    )
    code, out, _ = cli("train", "--out", tmp_path / "run", "--resume", "--steps", 4, *changes)
    assert (
        code == 0
        and "lr: 0.001 -> 0.05, in effect from step 3" in out
        and "weight_decay" not in out
    )
    assert all(f"  {name}: " in out for name in ("batch_size", "memory_budget", "data", "env"))
    assert [r["lr"] for r in records(tmp_path / "run") if "lr" in r] == [0.001, 0.05]
    assert "return_mean" in records(tmp_path / "run")[-1]


def test_a_change_that_cannot_work_is_refused_and_a_warm_start_takes_what_fits(
    cartpole, tmp_path, capsys
):
    train(orl.BC(), orl.read(cartpole), tmp_path / "run", model=orl.Model(hidden=(16, 8)))
    wider = orl.Model(hidden=(16, 12))
    with pytest.raises(
        orl.UserError, match=r"model/hidden\n +saved: \[16, 8\]\n +new: +\[16, 12\]\n.*--warm-start"
    ):
        resume(tmp_path / "run", model=wider, steps=9)
    with pytest.raises(orl.UserError, match=r"saved: \[4\]\n +new: +\[3\]"):
        resume(tmp_path / "run", data=orl.from_arrays(np.zeros((4, 3)), [0, 1, 0, 1]), steps=9)
    train(
        orl.MARWIL(lr=1e-20),
        orl.read(cartpole),
        tmp_path / "warm",
        model=wider,
        warm_start=tmp_path / "run",
        seed=1,
        progress=True,
    )
    assert "Starting afresh: policy.trunk.dense.2.weight" in capsys.readouterr().out
    first = "networks.policy.trunk.dense.0.weight"
    assert torch.equal(
        saved_tensors(tmp_path / "run")[first], saved_tensors(tmp_path / "warm")[first]
    )


def test_a_used_folder_is_never_overwritten_or_shared(cartpole, tmp_path):
    def intrude(record):
        with pytest.raises(orl.UserError, match="Another run is using"):
            resume(tmp_path)

    train(orl.BC(), orl.read(cartpole), tmp_path, callback=intrude)
    with pytest.raises(orl.UserError, match="--resume"):
        train(orl.BC(), orl.read(cartpole), tmp_path)
    assert steps_saved(tmp_path) == [5]


def test_a_full_disk_loses_no_checkpoint(cartpole, tmp_path, monkeypatch):
    train(orl.BC(), orl.read(cartpole), tmp_path, keep=1)
    put = checkpoint_files.put

    def fail_on_tensors(filesystem, path, content):
        if path.endswith("learner.safetensors"):
            raise OSError(errno.ENOSPC, "No space left on device")
        put(filesystem, path, content)

    monkeypatch.setattr(checkpoint_files, "put", fail_on_tensors)
    with pytest.raises(
        orl.TrainingError, match=r"No space left.*Earlier checkpoints are untouched"
    ):
        resume(tmp_path, steps=9)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000005"]


@pytest.mark.parametrize("file", ["policy.safetensors", "checkpoint.json"])
def test_a_damaged_latest_checkpoint(cartpole, tmp_path, file):
    for name in ("whole", "damaged"):
        train(orl.BC(), orl.read(cartpole), tmp_path / name, steps=6, checkpoint_every=3)
    victim = tmp_path / "damaged" / "checkpoints" / "step-00000006" / file
    victim.write_bytes(victim.read_bytes().replace(b"16", b"17", 1))
    with pytest.raises(orl.UserError, match=r"step-00000006 is damaged.*Open .*step-00000003"):
        orl.load_policy(tmp_path / "damaged")
    with pytest.warns(orl.OfflineRLWarning, match="Going on from the one at step 3"):
        resume(tmp_path / "damaged")
    assert_same_weights(tmp_path / "whole", tmp_path / "damaged")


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
        for _, payload in tfrecord.payloads(find(tmp_path / "tensorboard")[0], ReadOptions())
    ]
    assert [e.step for e in events for value in e.summary.value if value.tag == "loss"] == [
        10,
        20,
        30,
        40,
        50,
    ]
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["data"]["steps"], config["versions"]["torch"]) == (3000, torch.__version__)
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


def test_own_code_is_asked_for_by_name_and_never_imported(cartpole, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def doubled(obs): return 2 * obs\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, width): super().__init__(4, width); self.width = width\n"
        "CONNECTORS, MODEL = [doubled], Net(6)\n"
    )
    trained = python(
        "from offline_rl.cli.main import main; main()",
        "train",
        "bc",
        "--data",
        cartpole,
        "--out",
        "run",
        "--steps",
        2,
        "--code",
        "mine.py",
        cwd=tmp_path,
    )
    assert trained.returncode == 0, trained.stderr
    with pytest.raises(orl.UserError, match=r"connector function 'doubled'.*--code FILE"):
        orl.load_policy(tmp_path / "run")
    assert orl.load_policy(tmp_path / "run", code=tmp_path / "mine.py").act(np.zeros(4)) in (0, 1)


def test_a_model_whose_arguments_cannot_be_saved_is_passed_in_again(tmp_path):
    def make():
        return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh())

    result = train(orl.BC(), dataset(random_episodes(0)), tmp_path, model=make())
    with pytest.raises(orl.UserError, match="pass it as model="):
        orl.load_policy(tmp_path)
    obs = np.random.default_rng(0).normal(size=(20, 3))
    assert list(orl.load_policy(tmp_path, model=make()).act(obs)) == list(result.policy.act(obs))


def test_a_saved_environment_never_imports_a_module(cartpole, tmp_path):
    train(orl.BC(), orl.read(cartpole), tmp_path, env="gymnasium.envs:CartPole-v1", eval_episodes=1)
    for use in (orl.evaluate, resume):
        with pytest.raises(orl.UserError, match="imports a module"):
            use(tmp_path)


def test_version_1_files_still_open(tmp_path):
    data = orl.read(FIXTURES / "dataset-v1")
    expected = json.loads((FIXTURES / "expected-v1.json").read_text())
    episodes = list(data.episodes())
    assert [
        [len(e), e.terminated, e.truncated, float(e.rewards.sum())] for e in episodes
    ] == expected["episodes"]
    policy, episode = orl.load_policy(FIXTURES / "run-v1"), episodes[0]
    actions = [
        policy.act(obs, reward=reward)[0]
        for obs, reward in zip(episode.obs[:10], [0, *episode.rewards], strict=False)
    ]
    assert actions == pytest.approx(expected["actions"], abs=1e-5)
    shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    assert resume(tmp_path / "run", data=data, steps=12).metrics["loss"] == pytest.approx(
        expected["loss_at_12"], rel=1e-3
    )


def test_a_later_checkpoint_version_is_refused(tmp_path):
    (tmp_path / "checkpoint.json").write_text('{"format": "offline-rl-checkpoint", "version": 2}')
    with pytest.raises(orl.UserError, match=r"version 2.*version 1"):
        orl.load_policy(tmp_path)
