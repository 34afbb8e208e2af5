"""Runs on clusters that grow, shrink and take jobs."""

import json
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest
from clusters import RAY, Cluster, kill_with_children, wait_for_line
from helpers import ROOT, steps_saved

pytestmark = [pytest.mark.slow, pytest.mark.ray]
PENDING_GROUPS = "[g for g in ray.util.placement_group_table().values() if g['state'] != 'REMOVED']"
WORKERS = (
    "[n for n in ray.nodes() if n['Alive'] and 'node:__internal_head__' not in n['Resources']]"
)


@pytest.fixture
def cluster():
    # The path of a socket has to be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        cluster = Cluster(Path(home))
        try:
            yield cluster
        finally:
            for process in cluster.processes:
                kill_with_children(process)


@pytest.fixture
def train(cartpole, tmp_path):
    def command(*flags, out="run"):
        data = ["--data", cartpole, "--out", tmp_path / out, "--hidden", 8]
        return [sys.executable, "-m", "offline_rl", "train", "bc", *data, *flags]

    return command


def logged_steps(run):
    return [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_an_autoscaler_adds_the_first_workers_and_replaces_a_drained_one(cluster, train, tmp_path):
    cluster.start(cpus=0, may_add={"worker": ({"CPU": 2}, 2)})
    flags = ["--num-learners", 2, "--steps", 3000, "--checkpoint-every", 500]
    run = cluster.spawn(*train(*flags))
    before = wait_for_line(run, "step 500")
    assert "Waiting for the learners' resources: 2 x 1 CPU" in before
    assert "Learners: 2 x 1 CPU, no GPU" in before

    (node,) = cluster.ask(WORKERS)
    drain = ["--node-id", node["NodeID"], "--reason", "DRAIN_NODE_REASON_PREEMPTION"]
    drain += ["--reason-message", "spot", "--deadline-remaining-seconds", 1]
    assert cluster.run(*RAY, "drain-node", "--address", cluster.address, *drain)[0] == 0
    warning = wait_for_line(run, "(restart 1 of 3)").splitlines()[-1]
    assert "its node was drained" in warning
    assert int(warning.split("from step ")[1].split()[0]) >= 500
    output = run.communicate(timeout=400)[0]
    assert run.returncode == 0, output
    assert logged_steps(tmp_path / "run") == list(range(100, 3001, 100))


def test_more_than_an_autoscaler_can_add_is_refused_once(cluster, train):
    cluster.start(cpus=0, may_add={"worker": ({"CPU": 2}, 1)})
    for flags, need in [(["--num-learners", 3], "3 CPUs"), (["--gpus-per-learner", 1], "1 GPUs")]:
        code, output = cluster.run(*train("--steps", 5, "--wait-for-resources", *flags))
        assert code == 2 and need in output and "Its autoscaler cannot add them" in output, output
        assert "restart" not in output
    assert cluster.ask(PENDING_GROUPS) == []


def test_a_submitted_job_trains_on_workers_and_stops_with_a_checkpoint(cluster, train, tmp_path):
    cluster.start(cpus=0, takes_jobs=True)
    cluster.add_node(cpus=2)
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "notes.txt").write_text("a file for Ray to upload")
    address = ["--address", f"http://127.0.0.1:{cluster.job_port}"]
    submit = [*RAY, "job", "submit", *address, "--working-dir", tmp_path / "work"]
    options = {"variables": {"RAY_ADDRESS": address[1]}}

    flags = ["--resume", "--checkpoint-every", 10**8]
    endless = train(*flags, "--steps", 10**8, "--num-learners", 2)
    job = cluster.spawn(*submit, "--submission-id", "first", "--", *endless, **options)
    metrics = tmp_path / "run" / "metrics.jsonl"
    while job.poll() is None and not (metrics.exists() and metrics.read_text()):
        time.sleep(0.2)
    # Ray kills the job three seconds after it has asked it to stop.
    assert cluster.run(*RAY, "job", "stop", *address, "first", **options)[0] == 0
    (stopped_at,) = steps_saved(tmp_path / "run")

    # The head has no CPU for work, so even one learner goes to a worker.
    one = train(*flags, "--steps", stopped_at + 5, "--num-learners", 1)
    code, output = cluster.run(*submit, "--", *one, **options)
    assert code == 0 and "Learners: 1 x 1 CPU" in output, output
    assert steps_saved(tmp_path / "run")[-1] == stopped_at + 5


@pytest.mark.skipif("__import__('torch').cuda.is_available()", reason="needs a node with no GPU")
def test_gpu_nodes_that_are_down_are_asked_for_and_a_fault_there_is_not_retried(cluster, train):
    cluster.start(cpus=2, may_add={"gpu": ({"CPU": 2, "GPU": 1}, 1)})
    code, output = cluster.run(*train("--steps", 5, "--cpus-per-learner", 1))
    assert "Learners: 1 x 1 CPU and 1 GPU" in output and "Starting again" not in output, output
    assert code == 2 and "\nError: Ray gave a learner a GPU on 127.0.0.1, but" in output, output


def test_ctrl_c_ends_the_wait_and_withdraws_the_request(cluster, train):
    cluster.start(cpus=1)
    flags = ["--steps", 10**8, "--num-learners", 2, "--cpus-per-learner", 1, "--wait-for-resources"]
    run = cluster.spawn(*train(*flags, "--checkpoint-every", 100))
    wait_for_line(run, "Waiting for")
    run.send_signal(signal.SIGINT)
    assert run.wait(60) == 130

    node = cluster.add_node(cpus=1)
    run = cluster.spawn(*train(*flags, "--checkpoint-every", 100))
    wait_for_line(run, "step 100")
    kill_with_children(node)
    wait_for_line(run, "Waiting for")
    run.send_signal(signal.SIGINT)
    assert "Interrupted. Step" in run.communicate(timeout=60)[0] and run.returncode == 130
    assert cluster.ask(PENDING_GROUPS) == []


@pytest.mark.parametrize(
    "how", [[], ["--memory-budget", "1MB"], ["--stream"]], ids=["resident", "mapped", "streamed"]
)
def test_a_lost_node_is_replaced(cluster, pong, tmp_path, how):
    # The head alone cannot hold both learners.
    cluster.start(cpus=1)
    second = cluster.add_node(cpus=2)
    flags = ["--data", pong / "episodes", "--out", tmp_path / "run", "--steps", 60, *how]
    flags += ["--num-learners", 2, "--eval-episodes", 1, "--min-return", -21]
    example = cluster.spawn(sys.executable, ROOT / "tuned_examples" / "pong_bc.py", *flags)
    while example.poll() is None and not list(tmp_path.glob("run/checkpoints/step-*")):
        time.sleep(0.1)
    kill_with_children(second)
    cluster.add_node(cpus=2)
    output = example.communicate(timeout=500)[0]
    assert example.returncode == 0 and "Starting again from step" in output, output
