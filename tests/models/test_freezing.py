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
