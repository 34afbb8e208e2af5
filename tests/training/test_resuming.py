import multiprocessing
import time

import numpy as np
import pytest
import torch
from helpers import (
    TINY,
    Dropping,
    assert_same_weights,
    records,
    resume,
    saved_tensors,
    train,
)

import offline_rl as orl
from offline_rl.data.storage.store import Storage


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
        saving = Storage.put
        Storage.put = lambda *arguments: (under_way.set(), saving(*arguments))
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
