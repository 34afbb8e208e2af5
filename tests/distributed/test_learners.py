"""Several learners. Each start of Ray Train takes long, so the comparisons share one."""

import dataclasses
import functools
import ipaddress
import itertools
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch
from helpers import TINY, python, records, steps_saved, train, write_frames

import offline_rl as orl
from offline_rl.connectors import Connector, NormalizeObs

pytestmark = pytest.mark.ray
LSTM = orl.Model(hidden=(8,), memory="lstm", memory_size=8)
# Started as torchrun does it, except that the ranks meet in a file rather than on a port.
RANK = """
import dataclasses, os, sys, torch.distributed as dist, offline_rl as orl

@dataclasses.dataclass(frozen=True, kw_only=True)
class Delayed(orl.MARWIL):
    def loss(self, nets, batch, step):
        self.__dict__["calls"] = calls = self.__dict__.get("calls", 0) + 1
        return (orl.MARWIL if calls % 3 else orl.BC).loss(self, nets, batch, step)

cartpole, pendulum, frames, out = sys.argv[1:]
rank, world = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
dist.init_process_group("gloo", f"file://{out}.meeting", rank=rank, world_size=world)
tiny, lstm = orl.Model(hidden=(16,)), orl.Model(hidden=(8,), memory="lstm", memory_size=8)
for name, algorithm, model, data in [
    ("bc", orl.BC(batch_size=32), tiny, cartpole),
    ("marwil", orl.MARWIL(batch_size=32), tiny, cartpole),
    ("delayed", Delayed(batch_size=32), tiny, cartpole),
    ("lstm", orl.MARWIL(batch_size=8), lstm, cartpole),
    ("iql", orl.IQL(batch_size=32, n_step=(1, 3)), tiny, cartpole),
    ("cql", orl.CQL(batch_size=32), tiny, pendulum),
]:
    orl.train(algorithm, orl.read(data), model=model, steps=25, out=f"{out}/{name}", device="cpu")
mixed = orl.mix(orl.read(pendulum).split(0.5), [3, 1])
chunks = {"chunk": 4, "ema": 0.9, "steps": 25, "model": tiny, "device": "cpu"}
orl.train(orl.Flow(batch_size=32, width=16, draws=2), mixed, out=f"{out}/flow", **chunks)
flowq = orl.FlowQ(batch_size=32, width=16)
orl.train(flowq, orl.read(pendulum), out=f"{out}/goals", goals=True, **chunks)
online = {"env": "Pendulum-v1", "online_steps": 200, "updates_per_step": 0.05, "eval_episodes": 1}
orl.train(flowq, orl.read(pendulum), out=f"{out}/online", **online, **chunks)

def on_frames(out, **settings):
    cnn = orl.Model(convs=((4, 4, 4),), hidden=(8,))
    usual = {"steps": 20, "memory_budget": "200kB", "device": "cpu", "precision": "fp32"}
    orl.train(orl.BC(batch_size=7), orl.read(frames), out=out, model=cnn, **usual | settings)

on_frames(f"{out}/mapped")
on_frames(f"{out}/streamed", stream=True, memory_budget="600kB")
kill = lambda record: record["step"] == 14 and os.kill(os.getpid(), 9)
if world > 1:
    options = {"resume": True, "checkpoint_every": 10, "log_every": 1}
    on_frames(f"{out}/../killed", callback=kill if world == 2 else None, **options)
"""


@dataclasses.dataclass(frozen=True)
class Doubled(Connector):
    """Workers cannot import this module, and have to find the user's working folder."""

    def __call__(self, obs):
        with open("factor") as file:
            return int(file.read()) * obs


@dataclasses.dataclass(frozen=True, kw_only=True)
class Faulty(orl.BC):
    def loss(self, nets, batch, step):
        assert step.group.rank == 0, "a fault on the second learner"
        return super().loss(nets, batch, step)


def outputs(run):
    """Log-probabilities of one action, along a fixed sequence of observations."""
    actor = orl.load_policy(run)._actor
    specs = actor.network.trunk.encoder.specs["obs"]
    obs = torch.randn(4, 9, *specs.shape, generator=torch.Generator().manual_seed(0))
    if actor.noise_spec:
        return (
            actor.network({"obs": obs}).sample(torch.ones(4, 9, *actor.noise_spec.shape)).detach()
        )
    (space,) = actor.env_spec.actions.values()
    return actor.network({"obs": obs}).log_prob(torch.zeros(4, 9, *space.shape)).detach()


def descendants():
    return psutil.Process().children(recursive=True)


def learners():
    return [
        p
        for p in descendants()
        if p.status() != "zombie" and "RayTrainWorker" in " ".join(p.cmdline())
    ]


def losses(run):
    return [record["loss"] for record in records(run) if "loss" in record]


def test_any_number_of_learners_gives_the_same_policy(cartpole, tmp_path):
    orl.record("Pendulum-v1", tmp_path / "pendulum", steps=600)
    # Decoded, these take ten times the budget.
    frames = write_frames(tmp_path / "frames", parts=8)
    for world in (1, 2, 3):
        variables = {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(world)}
        variables |= {"TORCHELASTIC_RUN_ID": "test"} if world > 1 else {}
        folders = [cartpole, tmp_path / "pendulum", frames, tmp_path / str(world)]
        command = [sys.executable, "-c", RANK, *folders]
        ranks = [
            subprocess.Popen(command, env=os.environ | variables | {"LOCAL_RANK": str(rank)})
            for rank in range(world)
        ]
        try:
            codes = [rank.wait(300) for rank in ranks]
            assert codes[0] == -9 if world == 2 else codes == [0] * world
        finally:
            for rank in ranks:
                rank.kill()
        if world == 2:
            assert steps_saved(tmp_path / "killed") == [10]

    def assert_close(run, name):
        torch.testing.assert_close(outputs(run), outputs(tmp_path / "1" / name), atol=1e-4, rtol=0)

    assert_close(tmp_path / "killed", "mapped")
    for name in ("bc", "marwil", "delayed", "lstm", "iql", "cql", "flow", "mapped", "streamed"):
        for world in "23":
            assert_close(tmp_path / world / name, name)
            expected = losses(tmp_path / "1" / name)
            assert losses(tmp_path / world / name) == pytest.approx(expected, rel=1e-4)
    for name, world in itertools.product(("goals", "online"), "23"):
        expected = losses(tmp_path / "1" / name)
        assert losses(tmp_path / world / name) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_two_nodes_resume_with_separate_folders_and_outwait_the_group_s_timeout(cartpole, tmp_path):
    code = """
import datetime, os, sys, time, torch.distributed as dist, offline_rl as orl
data, meeting, rank = sys.argv[1:]
soon = datetime.timedelta(seconds=8)
dist.init_process_group("gloo", f"file://{meeting}", soon, rank=int(rank), world_size=2)
settings = {"out": "run", "model": orl.Model(hidden=(128,)), "device": "cpu", "resume": True}
orl.train(orl.BC(), orl.read(data), steps=5, callback=lambda _: time.sleep(10), **settings)
orl.train(steps=10, **settings)
"""
    variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCHELASTIC_RUN_ID": "test"}
    variables |= {"LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    nodes = []
    for rank in "01":
        (tmp_path / rank).mkdir()
        command = [sys.executable, "-c", code, cartpole, tmp_path / "meeting", rank]
        nodes.append(subprocess.Popen(command, cwd=tmp_path / rank, env=os.environ | variables))
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.kill()
    assert not list((tmp_path / "1").iterdir())
    train(orl.BC(), orl.read(cartpole), tmp_path / "one", steps=10, device="cpu")
    expected = outputs(tmp_path / "one")
    torch.testing.assert_close(outputs(tmp_path / "0" / "run"), expected, atol=1e-4, rtol=0)


def test_ray_train_survives_a_killed_learner_on_loopback_only_and_resumes_on_one(
    cartpole, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "factor").write_text("2")
    addresses, priorities, killed = set(), set(), []

    def kill_once(record):
        for process in [psutil.Process(), *descendants()]:
            for connection in (
                process.net_connections("inet")
                if process.is_running() and process.status() != "zombie"
                else ()
            ):
                addresses.update(end.ip for end in (connection.laddr, connection.raddr) if end)
        if record["step"] == 30 and not killed:
            priorities.update(learner.nice() for learner in learners())
            killed.append(learners()[0])
            killed[0].kill()

    settings = {
        "model": LSTM,
        "connectors": [NormalizeObs(), Doubled()],
        "checkpoint_every": 20,
        "log_every": 10,
        "device": "cpu",
    }
    run = functools.partial(train, orl.MARWIL(batch_size=9), orl.read(cartpole), **settings)
    with pytest.warns(
        orl.OfflineRLWarning, match=r"Starting again from step 20 \(restart 1 of 3\)"
    ):
        run(tmp_path / "two", steps=50, num_learners=2, callback=kill_once)
    orl.train(out=tmp_path / "two", resume=True, steps=60, num_learners=1)
    run(tmp_path / "one", steps=60)
    torch.testing.assert_close(
        outputs(tmp_path / "two"), outputs(tmp_path / "one"), atol=1e-4, rtol=0
    )
    assert priorities == {psutil.Process().nice()}
    printed = capfd.readouterr().err
    assert "Failed to query" not in printed and "worker group" not in printed
    parsed = [ipaddress.ip_address(address) for address in addresses]
    assert parsed and all((getattr(ip, "ipv4_mapped", None) or ip).is_loopback for ip in parsed), (
        addresses
    )


def test_asking_for_too_much_fails_at_once_with_the_sums(cartpole, tmp_path):
    with pytest.raises(
        orl.UserError, match=r"3 learners need 3 x 512 = 1536 CPUs.*the cluster has \d+ CPUs"
    ):
        train(
            orl.BC(),
            orl.read(cartpole),
            tmp_path,
            num_learners=3,
            scaling=orl.Scaling(cpus_per_learner=512),
        )


@pytest.mark.slow
def test_a_worker_s_exception_is_one_message(cartpole, tmp_path):
    with pytest.raises(
        orl.TrainingError,
        match=r"^Learner 1 failed at .*test_learners.py:\d+: AssertionError: a fault on",
    ):
        train(Faulty(), orl.read(cartpole), tmp_path, num_learners=2, device="cpu")


def test_a_killed_data_worker_is_replaced(tmp_path):
    def die_once(table):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return table

    (tmp_path / "a.csv").write_text("obs,action\n1,0\n2,1\n")
    assert orl.inspect(orl.read(tmp_path / "a.csv", engine="ray", to_steps=die_once))["steps"] == 2


@pytest.mark.slow
def test_streaming_learners_on_one_cpu_and_ctrl_c_leaves_no_process(cartpole, tmp_path):
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    code += "from offline_rl.cli.main import main; main()"
    flags = [
        "--steps",
        "9999999",
        "--num-learners",
        "2",
        "--memory-budget",
        "1MB",
        "--stream",
        "--device",
        "cpu",
        "--checkpoint-every",
        "20",
        "--hidden",
        "8",
    ]
    command = psutil.Popen(
        [
            sys.executable,
            "-c",
            code,
            "train",
            "bc",
            "--data",
            str(cartpole),
            "--out",
            str(tmp_path),
            *flags,
        ],
        start_new_session=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        assert any(line.startswith("step 20") for line in command.stdout)
        children = command.children(recursive=True)
        os.killpg(command.pid, signal.SIGINT)
        assert "Interrupted" in command.stdout.read() and command.wait(60) == 130
        _, alive = psutil.wait_procs(children, timeout=30)
        assert [child.cmdline() for child in alive if child.status() != "zombie"] == []
    finally:
        if command.poll() is None:
            os.killpg(command.pid, signal.SIGKILL)
    manifest = json.loads(max(tmp_path.glob("checkpoints/*/checkpoint.json")).read_text())
    assert "pass" in manifest["cursor"]


@pytest.mark.slow
def test_torchrun(cartpole, tmp_path):
    command = [
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "-m",
        "offline_rl",
        "train",
        "bc",
        "--data",
        cartpole,
        "--steps",
        20,
        "--hidden",
        128,
        "--device",
        "cpu",
    ]
    result = python(
        "from torch.distributed.run import main; main()",
        *command,
        "--out",
        tmp_path / "two",
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert result.returncode == 0, result.stderr
    train(orl.BC(), orl.read(cartpole), tmp_path / "one", steps=20, model=TINY, device="cpu")
    torch.testing.assert_close(
        outputs(tmp_path / "two"), outputs(tmp_path / "one"), atol=1e-4, rtol=0
    )
