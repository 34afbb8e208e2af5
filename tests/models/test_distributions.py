"""Continuous actions that are clipped to their bounds."""

import math
from statistics import NormalDist

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import train

import offline_rl as orl
from offline_rl.envs.making import leaves
from offline_rl.models.heads import ActionHead


@pytest.mark.parametrize("noise", [0, 0.7])
def test_an_action_at_a_bound_has_the_probability_of_the_whole_tail(noise):
    torch.manual_seed(0)
    low, high = np.float32([-0.3, 1]), np.float32([0.7, 7])
    head = ActionHead(4, leaves("action", gym.spaces.Box(low, high)), squashed=False)
    features = torch.randn(30, 4)
    actions = np.float32(np.random.default_rng(0).normal(low, high - low, (30, 2))).clip(low, high)
    distribution = head(features, None)
    distribution.widen(noise)
    found = distribution.censored_log_prob(torch.from_numpy(actions)).exp().detach()

    means = (low + high) / 2 + head.linear(features).detach().numpy() * (high - low) / 2
    spreads = math.hypot(math.exp(-1), noise) * (high - low) / 2
    expected = np.ones(30)
    for row, column in np.ndindex(30, 2):
        normal = NormalDist(float(means[row, column]), float(spreads[column]))
        action = float(actions[row, column])
        tails = {low[column]: normal.cdf(action), high[column]: 1 - normal.cdf(action)}
        expected[row] *= tails.get(actions[row, column], normal.pdf(action))
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-12)


@pytest.mark.parametrize("algorithm", [orl.IQL, orl.MARWIL])
def test_clipped_noise_does_not_weaken_a_full_thrust(tmp_path, algorithm):
    """The logged actions have a mean of 0.72. With so low a `max_weight`, all count the same."""
    rng = np.random.default_rng(0)
    actions = rng.normal(1, 0.7, (2000, 1)).clip(-1, 1)
    obs, ends = rng.choice([-1.0, 1.0], (2000, 1)), np.ones(2000, bool)
    data = orl.from_arrays(obs, actions, rng.normal(size=2000), terminated=ends)
    cloning = algorithm(lr=0.01, decay_steps=200, max_weight=1e-3)
    policy = train(cloning, data, tmp_path, steps=200).policy
    assert policy.act([[-1.0], [1.0]]).mean() > 0.9
