"""These need neither Ray nor an emulator. `test_gpu_rules.py` also runs them without a GPU."""

import dataclasses
import json
import os
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import dataset, python, random_episodes, saved_tensors, train

import offline_rl as orl
from offline_rl.connectors import FrameStack, NormalizeObs, RandomShift, Resize
from offline_rl.training.learner import Learner

pytestmark = pytest.mark.gpu
EPISODES = random_episodes(0, count=40, shape=(40, 40))


def strict_updates():
    """Makes it an error for the host to wait during an update."""
    update = Learner.update

    def strict(learner, batch):
        torch.cuda.set_sync_debug_mode("error")
        try:
            update(learner, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return mock.patch.object(Learner, "update", strict)


@pytest.mark.parametrize(
    "stream", [False, True], ids=["frames on the GPU", "through pinned memory"]
)
@pytest.mark.parametrize("sample", [{"n_step": 3}, {"seq_len": 4, "burn_in": 2}])
def test_batches_equal_the_cpu_s(stream, sample):
    options = {
        "connectors": [Resize(20), FrameStack(4), NormalizeObs()],
        "batch_size": 16,
        "stream": stream,
        **sample,
    }
    pairs = zip(
        *(orl.batches(dataset(EPISODES), device=device, **options) for device in ("cpu", "cuda")),
        strict=True,
    )
    for on_cpu, on_gpu in pairs:
        assert on_gpu["obs"].is_cuda
        torch.testing.assert_close(on_gpu, on_cpu, check_device=False)


@pytest.mark.parametrize("model", ["cnn", "lstm"])
@pytest.mark.parametrize("algorithm", [orl.BC, orl.MARWIL, orl.IQL, orl.CQL])
def test_an_update_never_waits_for_the_device_and_its_checkpoint_goes_on_on_a_cpu(
    tmp_path, algorithm, model
):
    with strict_updates():
        train(algorithm(batch_size=8), dataset(EPISODES), tmp_path, model=model, device="cuda")
    assert orl.load_policy(tmp_path).act(np.zeros((40, 40), np.uint8)) >= 0
    assert (
        orl.train(data=dataset(EPISODES), out=tmp_path, resume=True, device="cpu", steps=7).steps
        == 7
    )


@pytest.mark.parametrize("ranks", [1, 2], ids=["one NCCL rank", "two gloo ranks"])
def test_ranks_on_one_gpu_match_a_plain_run(tmp_path, ranks):
    dataset(random_episodes(0, count=40)).write(tmp_path / "data")
    launch = [
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        "-m",
        "offline_rl",
    ]
    flags = [
        "train",
        "marwil",
        "--data",
        tmp_path / "data",
        "--steps",
        20,
        "--hidden",
        128,
        "--out",
        tmp_path / "ranks",
    ]
    variables = {
        "CUDA_VISIBLE_DEVICES": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    result = python(
        "from torch.distributed.run import main; main()",
        *launch,
        *flags,
        env=os.environ | variables,
    )
    assert result.returncode == 0, result.stderr
    train(orl.MARWIL(), orl.read(tmp_path / "data"), tmp_path / "plain", steps=20)
    torch.testing.assert_close(
        saved_tensors(tmp_path / "ranks"), saved_tensors(tmp_path / "plain"), atol=1e-3, rtol=1e-3
    )


def test_a_flow_on_shifted_pictures_never_waits_for_the_device(tmp_path):
    episodes = [dataclasses.replace(e, actions=np.c_[e.actions, -e.actions] / 7) for e in EPISODES]
    chain = [FrameStack(2, pad="first"), RandomShift(2)]
    options = {"connectors": chain, "chunk": 4}
    on_cpu, on_gpu = (
        next(orl.batches(dataset(episodes), device=each, **options)) for each in ("cpu", "cuda")
    )
    torch.testing.assert_close(on_gpu, on_cpu, check_device=False)
    with strict_updates():
        train(
            orl.Flow(batch_size=8), dataset(episodes), tmp_path, ema=0.9, device="cuda", **options
        )
    assert orl.load_policy(tmp_path).act(np.zeros((40, 40), np.uint8)).shape == (2,)


def test_a_batch_from_a_live_buffer_has_what_it_held_when_asked():
    def episode(number):
        obs = np.full((101 + number, 64), number, np.float32)
        return orl.Episode(obs=obs, actions=np.full(100 + number, number), truncated=True)

    buffer = orl.EpisodeBuffer(steps=150)
    buffer.add(episode(0))
    loader = orl.batches(buffer, steps=100, n_step=1, device="cuda")
    for number in range(1, 30):
        buffer.add(episode(number))
        batch = next(loader)
        assert all((batch[name].cpu() == number).all() for name in ("obs", "action", "next_obs"))


def test_a_run_validates_and_plays_on_its_device(tmp_path, monkeypatch):
    def make_env():
        return orl.make_env("CartPole-v1")

    rng = np.random.default_rng(0)
    data = orl.from_arrays(
        rng.normal(size=(200, 4)), np.arange(200) % 2, episode_id=np.arange(200) // 10
    )
    devices, act = set(), orl.Policy.act

    def noting_act(policy, *args, **kwargs):
        devices.add(policy._actor.device.type)
        return act(policy, *args, **kwargs)

    monkeypatch.setattr(orl.Policy, "act", noting_act)
    settings = {"env": make_env, "eval_every": 5, "connectors": [NormalizeObs(), FrameStack(2)]}
    on_gpu = train(orl.BC(), data, tmp_path / "gpu", device="cuda", **settings).metrics
    assert len(devices) == 1 and "cpu" not in devices
    on_cpu = train(orl.BC(), data, tmp_path / "cpu", device="cpu", **settings).metrics
    assert on_gpu["val_nll"] == pytest.approx(on_cpu["val_nll"], rel=1e-3)
    assert on_gpu["return_mean"] == pytest.approx(on_cpu["return_mean"], rel=0.2)


def train_on_vectors(algorithm, out, **settings):
    """Gives the weights, and the fast paths that were in use at the first update."""
    episodes = random_episodes(0, count=10)
    episodes = [dataclasses.replace(e, actions=np.c_[e.actions, -e.actions] / 7) for e in episodes]
    train(algorithm(batch_size=8), dataset(episodes), out, steps=7, device="cuda", **settings)
    fast_paths = json.loads((out / "config.json").read_text())["learner"]["fast_paths"]
    return saved_tensors(out), fast_paths


@pytest.mark.filterwarnings("error:.*without CUDA graphs")
@pytest.mark.parametrize(
    "algorithm", [orl.BC, orl.MARWIL, orl.IQL, orl.CQL, orl.TD3BC, orl.ReBRAC, orl.FlowQ]
)
def test_graphs_learn_what_ordinary_updates_do(tmp_path, algorithm):
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
    ) as spy:
        expected, usual_paths = train_on_vectors(algorithm, tmp_path / "ordinary")
        assert not spy.called and "CUDA graphs" not in usual_paths
        weights, paths = train_on_vectors(algorithm, tmp_path / "graphs", cuda_graphs=True)
    assert spy.call_count >= 5 and "CUDA graphs" in paths
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("fault", ["capture raises", "replay raises", "replay does nothing"])
def test_a_run_goes_on_without_graphs_that_fail(tmp_path, fault):
    owner, name = (torch.cuda, "graph") if "capture" in fault else (torch.cuda.CUDAGraph, "replay")
    error = RuntimeError("out of memory") if "raises" in fault else None
    with mock.patch.object(owner, name, side_effect=error), pytest.warns(match="without CUDA gr"):
        weights, paths = train_on_vectors(orl.TD3BC, tmp_path / "failed", cuda_graphs=True)
    assert "CUDA graphs" not in paths
    expected, _ = train_on_vectors(orl.TD3BC, tmp_path / "ordinary")
    torch.testing.assert_close(weights, expected, atol=1e-4, rtol=1e-3)
