import numpy as np
import pytest
import torch
from helpers import train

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


@pytest.mark.parametrize("scale", [np.uint8(1), np.float32(1 / 255)])
@pytest.mark.parametrize("shape", [(12, 12), (12, 12, 3)])
def test_your_own_encoder_gets_pixels_from_0_to_1(tmp_path, shape, scale):
    class Mean(torch.nn.Module):
        def forward(self, obs):
            seen.append(obs["cam"][:, -1, 0, 0])
            return obs["cam"].mean((2, 3))

    seen = []
    values = np.arange(0, 256, 51, dtype=np.uint8)
    cam = np.broadcast_to(values, (*shape[::-1], 6)).T * scale
    if cam.dtype != np.uint8 and len(shape) == 2:
        cam = cam[..., None]
    data = orl.from_arrays({"cam": cam, "arm": values / 7}, values % 2)
    policy = train(orl.BC(), data, tmp_path, model=Mean(), steps=1).policy
    policy.act({"cam": cam, "arm": values / 7})
    torch.testing.assert_close(seen[-1], torch.tensor(values / 255).float())


def test_values_and_q_keep_small_differences_under_bf16():
    actions = {"action": Space.of(False, (1,), "float32", -1, 1)}
    make = NetworkFactory(orl.Model(hidden=(32,)), {"obs": Spec((3,), "float32")}, actions)
    value, q, batch = make.value(), make.q(), {"obs": torch.randn(200, 3)}
    for last_layer in (value.head, q.head[-1]):
        torch.nn.init.constant_(last_layer.bias, 100)
    with torch.autocast("cpu", torch.bfloat16):
        outputs = value(batch), q(batch, torch.zeros(200, 1))
    assert all(len(each.unique()) > 190 for each in outputs)
