import numpy as np
import pytest
import torch
from helpers import saved_tensors, train

import offline_rl as orl

DATA = orl.from_arrays(np.random.default_rng(0).normal(size=(40, 2)), np.arange(40) % 2)


class PartlyFrozen(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        self.head = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))

    def forward(self, obs):
        return self.head(self.backbone(obs))


@pytest.mark.parametrize(
    ("freeze", "learning"),
    [
        (lambda net: net, {"backbone", "head"}),
        (lambda net: net.eval(), {"backbone", "head"}),
        (lambda net: net.requires_grad_(False).eval(), set()),
        (lambda net: net.backbone.requires_grad_(False), {"head"}),
        (lambda net: net.eval().backbone.requires_grad_(False), {"head"}),
        (lambda net: net.backbone[1].eval(), {"head"}),
    ],
)
def test_a_frozen_batch_norm_does_not_learn_even_after_resuming(tmp_path, freeze, learning):
    net = PartlyFrozen()
    freeze(net)
    train(orl.BC(), DATA, tmp_path, model=net, steps=2)
    orl.train(data=DATA, out=tmp_path, resume=True, steps=4, progress=False)
    saved = {
        name.partition("own.")[2]: t
        for name, t in saved_tensors(tmp_path).items()
        if "networks" in name
    }
    assert {
        part for part in ("backbone", "head") if saved[f"{part}.1.running_mean"].any()
    } == learning
    for name, weight in net.named_parameters():
        assert weight.requires_grad or torch.equal(saved[name], weight)


class Pretrained(torch.nn.Module):
    """It normalises first, so each network gives the backbone a tensor of its own."""

    rows_seen = 0

    def __init__(self, learns=True):
        super().__init__()
        self.learns = learns
        self.backbone = Counting(2, 64).requires_grad_(False)
        self.head = torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(64, 4))
        self.head.requires_grad_(learns)

    def forward(self, obs):
        return self.head(self.backbone(obs - 0.5))


class Counting(torch.nn.Linear):
    def forward(self, obs):
        Pretrained.rows_seen += len(obs)
        return super().forward(obs)


@pytest.mark.parametrize("learns", [True, False])
def test_a_frozen_encoder_runs_once_for_each_view_and_is_saved_once(tmp_path, learns):
    rng = np.random.default_rng(0)
    data = orl.from_arrays(rng.normal(size=(40, 2)), np.arange(40) % 2, rng.normal(size=40))
    net, counts = Pretrained(learns), []
    settings = {"model": net, "steps": 4, "log_every": 1, "ema": 0.9}

    def count(record):
        counts.append(Pretrained.rows_seen)

    train(orl.IQL(batch_size=16), data, tmp_path / "fast", callback=count, **settings)
    # The observation and the next one, for six networks.
    assert np.diff(counts[:3]).tolist() == [2 * 16] * 2
    saved = [name for name in saved_tensors(tmp_path / "fast") if name.endswith("backbone.weight")]
    assert saved == ["networks.policy.trunk.encoder.own.backbone.weight"]

    train(orl.IQL(batch_size=16), data, tmp_path / "plain", fast=False, **settings | {"steps": 2})
    orl.train(data=data, out=tmp_path / "plain", resume=True, steps=4, progress=False)
    torch.testing.assert_close(saved_tensors(tmp_path / "fast"), saved_tensors(tmp_path / "plain"))
    assert net.training and net.backbone.training
