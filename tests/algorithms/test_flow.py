import numpy as np
import pytest
import torch
from helpers import assert_same_weights, saved_tensors, train

import offline_rl as orl
from offline_rl.algorithms.base import UpdateContext
from offline_rl.connectors import FrameStack, NormalizeObs, RandomShift, RelativeActions
from offline_rl.core.specs import Space, Spec
from offline_rl.distributed.group import LearnerGroup
from offline_rl.models.networks import NetworkFactory

SMALL = orl.Flow(width=16, blocks=1, batch_size=8)


def two_ways(count=2000):
    """Each action is 2 above or below the observation."""
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (count, 1))
    return orl.from_arrays(
        obs, obs + rng.choice([-2, 2], (count, 1)), episode_id=np.arange(count) // 10
    )


def test_it_takes_both_ways_and_not_their_average(tmp_path):
    flow = orl.Flow(width=64, blocks=2, lr=3e-3, decay_steps=600)
    result = train(flow, two_ways(), tmp_path, steps=600, ema=0.99)
    obs = np.linspace(-1, 1, 500)[:, None]
    offsets = result.policy.act(obs) - obs
    assert (np.abs(np.abs(offsets) - 2) < 0.3).mean() > 0.9
    assert 0.35 < (offsets > 0).mean() < 0.65
    # Half of the samples take the other way than the logged one, which is 4 off.
    assert result.metrics["val_mse"] == pytest.approx(8, abs=2)


@pytest.mark.parametrize("algorithm", [orl.BC(), orl.Flow(draws=3)], ids=["bc", "flow"])
def test_the_steps_past_an_episode_s_end_count_for_nothing(algorithm):
    spaces = {"action": Space.of(False, (2,), "float32", -1, 1)}
    nets = algorithm.networks(
        NetworkFactory(orl.Model(), {"obs": Spec((3,), "float32")}, spaces, 4)
    )
    mask = torch.tensor([[True] * 4, [True, True, False, False]])
    batch = {"obs": torch.ones(2, 3), "action": torch.full((2, 4, 2), 0.5), "chunk_mask": mask}
    head = nets["policy"].head
    last_layer = head.mlp.output[-1] if isinstance(algorithm, orl.Flow) else head.linear
    loss = algorithm.loss(nets, batch, UpdateContext(LearnerGroup(torch.device("cpu")), (2,)))[
        "loss"
    ]
    for row in (0, 1):
        (gradient,) = torch.autograd.grad(loss[row], last_layer.bias, retain_graph=True)
        assert (gradient.view(4, 2) != 0).all(1).tolist() == mask[row].tolist()


def test_the_loss_on_literal_numbers(monkeypatch):
    """At time 0.45, a guess of 0.9 for the scaled actions 2 and -2 is off by 1.1 and 2.9."""
    spaces = {"action": Space.of(False, (2,), "float32", -1, 1)}
    nets = SMALL.networks(NetworkFactory(orl.Model(), {"obs": Spec((3,), "float32")}, spaces))
    last_layer = nets["policy"].head.mlp.output[-1]
    torch.nn.init.zeros_(last_layer.weight)
    torch.nn.init.constant_(last_layer.bias, 0.9)
    step = UpdateContext(LearnerGroup(torch.device("cpu")), (1,))
    monkeypatch.setattr(step, "uniform", lambda *shape: torch.full((1, *shape), 0.5))
    batch = {"obs": torch.ones(1, 3), "action": torch.tensor([[0.5, -0.5]])}
    assert SMALL.loss(nets, batch, step)["loss"].tolist() == pytest.approx(
        [(1.1**2 + 2.9**2) / 2 / 0.55**2]
    )
    assert nets["policy"](batch).sample(torch.full((1, 1, 2), 0.1))[0].tolist() == pytest.approx(
        [0.225, 0.225]
    )


def test_two_cameras_and_a_vector_resume_exactly(tmp_path):
    rng = np.random.default_rng(0)
    obs = {name: rng.integers(256, size=(40, 12, 12, 3), dtype="u1") for name in ("top", "wrist")}
    obs["arm"] = rng.normal(size=(40, 2))
    data = orl.from_arrays(obs, rng.normal(size=(40, 2)), episode_id=np.arange(40) // 8)
    chain = [RelativeActions("obs/arm"), FrameStack(2, pad="first"), RandomShift(2), NormalizeObs()]
    settings = {"connectors": chain, "chunk": 4, "play": 2, "ema": 0.9}
    policy = train(SMALL, data, tmp_path / "whole", steps=7, **settings).policy
    train(SMALL, data, tmp_path / "halves", steps=3, **settings)
    orl.train(data=data, out=tmp_path / "halves", resume=True, steps=7)
    assert_same_weights(tmp_path / "whole", tmp_path / "halves")
    assert policy.act({name: rows[0] for name, rows in obs.items()}).shape == (2,)


def test_the_saved_policy_is_the_average_of_the_trained_weights(tmp_path):
    name, data = "policy.head.linear.bias", two_ways(100)
    train(orl.BC(lr=0.1), data, tmp_path / "plain", steps=1)
    expected = saved_tensors(tmp_path / "plain")[f"networks.{name}"]
    train(orl.BC(lr=0.1), data, tmp_path / "averaged", steps=1)
    for step, decay in [(2, 2 / 11), (3, 0.2), (4, 0.2)]:
        orl.train(data=data, out=tmp_path / "plain", resume=True, steps=step)
        policy = orl.train(
            data=data, out=tmp_path / "averaged", resume=True, steps=step, ema=0.2
        ).policy
        trained = saved_tensors(tmp_path / "plain")[f"networks.{name}"]
        expected = decay * expected + (1 - decay) * trained
        torch.testing.assert_close(saved_tensors(tmp_path / "averaged")[f"trained.{name}"], trained)
        torch.testing.assert_close(policy._actor.network.head.linear.bias.data, expected)
