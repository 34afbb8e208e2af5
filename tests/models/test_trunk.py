import pytest
import torch

import offline_rl as orl
from offline_rl.core.specs import Space, Spec
from offline_rl.models.networks import NetworkFactory

TWO_CHOICES = {"action": Space.of(True, (), "int64", 0, 1)}
INPUTS = {"obs": Spec((1,), "float32")}


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_stepping_a_memory_equals_unrolling_it(memory):
    trunk = (
        NetworkFactory(orl.Model(hidden=(4,), memory=memory, memory_size=3), INPUTS, TWO_CHOICES)
        .policy()
        .trunk
    )
    obs, state = torch.randn(2, 6, 1), torch.randn(2, 6 if memory == "lstm" else 3)
    batch = {"obs": obs[:, :-1], "next_obs": obs[:, 1:], "state_in": state[:, None]}
    unrolled = torch.cat([trunk(batch)[:, :1], trunk(batch, "next")], 1)
    for step in range(6):
        features, state = trunk.step({"obs": obs[:, step]}, state)
        torch.testing.assert_close(features, unrolled[:, step])
