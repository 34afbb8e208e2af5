"""The flow that ends at a few modes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import train

import offline_rl as orl
from offline_rl.algorithms.modes import ModeField, ModeHead


def test_the_guess_is_the_mean_of_the_modes_by_bayes_rule():
    torch.manual_seed(0)
    log_probs, modes = torch.randn(3, 4).log_softmax(-1), torch.randn(3, 4, 6)
    points, times = torch.randn(5, 3, 2, 3), 0.9 * torch.rand(5, 3, 1, 1)
    found = ModeField(None, log_probs, modes).guess(points, times)
    for draw, row in np.ndindex(5, 3):
        point, time = points[draw, row].flatten(), float(times[draw, row])
        paths = torch.distributions.Normal(time * modes[row].double(), 1 - time)
        chances = log_probs[row].exp() * paths.log_prob(point).sum(-1).exp()
        expected = (chances / chances.sum()).float() @ modes[row]
        np.testing.assert_allclose(found[draw, row].flatten(), expected, atol=1e-3)


def test_the_flow_reaches_each_mode_about_as_often_as_its_probability():
    head = SimpleNamespace(euler_steps=50, chunk=2, actions=SimpleNamespace(decode=lambda x: x))
    modes = torch.tensor([[[4.0, 4], [-4, 0], [2, -4]]])
    field = ModeField(head, torch.tensor([[0.6, 0.3, 0.1]]).log(), modes)
    noise = torch.randn(4000, 1, 2, 1, generator=torch.Generator().manual_seed(0))
    distances = torch.cdist(4 * field.sample(noise).flatten(1), modes[0])
    assert distances.amin(1).max() < 0.01
    np.testing.assert_allclose(distances.argmin(1).bincount() / 4000, [0.6, 0.3, 0.1], atol=0.03)


def test_modes_that_nearly_fit_a_log_with_no_noise_all_go_on_learning():
    """If only the nearest did, each would fit a small region of states and be wrong elsewhere."""
    head = SimpleNamespace(chunk=1, actions=SimpleNamespace(encode=lambda action: action))
    modes = torch.tensor([[[0.01], [0.4]]], requires_grad=True)
    field = ModeField(head, torch.tensor([[0.5, 0.5]]).log(), modes)
    loss, error = field.fit(torch.zeros(1, 1, 1), SimpleNamespace(mean=torch.mean))
    loss.backward()
    nearer, further = (modes.grad / modes.detach()).flatten()
    assert further > 0.9 * nearer > 0 and error == pytest.approx(1e-4)


def test_far_modes_get_no_subnormal_gradients():
    head = SimpleNamespace(chunk=1, actions=SimpleNamespace(encode=lambda action: action))
    modes = torch.linspace(0, 30, 300).reshape(1, -1, 1).requires_grad_()
    field = ModeField(head, torch.zeros(1, 300).log_softmax(-1), modes)
    field.fit(torch.zeros(1, 1, 1), SimpleNamespace(mean=torch.mean))[0].backward()
    assert modes.grad[modes.grad != 0].abs().min() > 1e-20


def test_proposals_are_the_ways_of_acting_with_neither_their_noise_nor_blends(tmp_path):
    """Each episode holds one of two amounts, which the observation gives, with a shaky hand."""
    rng = np.random.default_rng(0)
    obs = rng.uniform(0.4, 0.7, (1500, 1, 1)) * np.ones((1, 8, 1))
    sides = rng.choice([-1, 1], (1500, 1, 1))
    actions = np.clip(sides * obs + 0.15 * rng.normal(size=(1500, 8, 4)), -1, 1)
    data = orl.from_arrays(
        obs.reshape(-1, 1),
        actions.reshape(-1, 4),
        rng.random(12_000),
        next_obs=obs.reshape(-1, 1),
        terminated=np.arange(12_000) % 8 == 7,
    )
    algorithm = orl.FlowQ(proposals=1, lr=3e-3, decay_steps=400, batch_size=128)
    model = orl.Model(hidden=(32,))
    policy = train(algorithm, data, tmp_path, model=model, chunk=4, steps=400).policy
    amounts = np.float32(rng.uniform(0.4, 0.7, (400, 1)))
    policy.reset(seed=0)
    chosen = policy.act(amounts)
    assert 0.35 < (chosen.mean(1) > 0).mean() < 0.65
    # The log's own actions are off by 0.12 on average.
    assert np.abs(np.abs(chosen) - amounts).mean() < 0.06


@pytest.mark.parametrize(
    ("modes", "chunk", "has_modes"),
    [(None, 3, True), (None, None, False), (None, 1, False), (0, 3, False), (4, None, True)],
)
def test_chunks_have_modes_unless_that_is_set(tmp_path, modes, chunk, has_modes):
    rng = np.random.default_rng(0)
    data = orl.from_arrays(
        *rng.normal(size=(2, 60, 2)), rng.random(60), episode_id=np.arange(60) // 20
    )
    train(orl.FlowQ(modes=modes), data, tmp_path, chunk=chunk, steps=1)
    policy = orl.load_policy(tmp_path)
    assert isinstance(policy._actor.network.head, ModeHead) == has_modes
    assert policy.act(np.zeros(2)).shape == (2,)
