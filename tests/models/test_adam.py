"""Our AdamW, beside torch's."""

import copy

import torch

from offline_rl.models.adam import Adam


def test_it_moves_as_torch_s_does_but_idle_moments_never_turn_subnormal():
    torch.manual_seed(0)
    ours = torch.nn.Linear(4, 1, bias=False)
    theirs = copy.deepcopy(ours)
    adam = Adam("net", ours)
    reference = torch.optim.AdamW(theirs.parameters(), lr=0.01, weight_decay=0.1)
    tiny = torch.finfo(torch.float32).tiny
    for step in range(1200):
        # Three weights get a gradient at first only, as those of a dead ReLU do.
        gradient = torch.randn(1, 4) * torch.tensor([1, *[step < 50] * 3])
        ours.weight.grad, theirs.weight.grad = gradient, gradient.clone()
        with torch.no_grad():
            adam.step(0.01, 0.1, None)
        reference.step()
        mean = adam.tensors["adam.mean.net.weight"]
        assert ((mean == 0) | (mean.abs() >= tiny)).all()
    torch.testing.assert_close(ours.weight, theirs.weight)
    assert 0 < reference.state[theirs.weight]["exp_avg"].abs().min() < tiny
