import numpy as np
import pytest
import torch
from helpers import dataset, joined, random_episodes, train

import offline_rl as orl
from offline_rl.connectors import FrameStack, RandomShift, RelativeActions, ScaleObs
from offline_rl.testing import check_connector


@pytest.mark.parametrize(
    "connector",
    [RelativeActions(), RelativeActions(indices=(None, 4)), ScaleObs(), FrameStack(3, pad="first")],
    ids=str,
)
def test_the_contract(connector):
    check_connector(connector, before=[FrameStack(1)])


def test_the_contract_on_pictures():
    frames = dataset(random_episodes(0, shape=(10, 12)))
    check_connector(RandomShift(2), frames)
    check_connector(FrameStack(2, pad="first"), frames, before=[FrameStack(2, pad="first")])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_shift_matches_a_slow_loop(dtype):
    generator = torch.Generator().manual_seed(0)
    pictures = torch.randint(256, (30, 2, 9, 11), generator=generator).to(dtype)
    random = torch.rand(30, 2, generator=generator)
    for picture, shifted, (down, right) in zip(
        pictures, RandomShift(2)(pictures, random), (random * 5).long() - 2, strict=True
    ):
        for y, x in np.ndindex(9, 11):
            source = picture[:, min(8, max(0, y + down)), min(10, max(0, x + right))]
            assert torch.equal(shifted[:, y, x], source)


def test_scaling_by_range():
    data = orl.from_arrays(np.array([[0, 5.0], [1, 5], [4, 5]]), np.arange(3))
    found = joined(orl.batches(data, connectors=[ScaleObs()]))
    assert found["obs"][np.argsort(found["action"])].tolist() == [[-1, 0], [-0.5, 0], [1, 0]]


def test_relative_actions_are_learned_and_evaluated_in_the_data_s_units(tmp_path):
    rng = np.random.default_rng(0)
    obs = rng.uniform(0, 500, (400, 2))
    data = orl.from_arrays(obs, obs + rng.normal(3, 0.5, (400, 2)), episode_id=np.arange(400) // 20)
    policy = train(
        orl.BC(lr=0.02), data, tmp_path, connectors=[RelativeActions(), ScaleObs()], steps=100
    ).policy
    np.testing.assert_allclose(policy.act([100.0, 300.0]), [103, 303], atol=0.3)
    # Twice the entropy of a normal distribution with a deviation of 0.5.
    assert orl.evaluate_offline(policy, data)["nll"] == pytest.approx(1.45, abs=0.15)


def test_relative_actions_come_before_scaling():
    data = orl.from_arrays(np.ones((4, 2)), np.ones((4, 2)))
    with pytest.raises(orl.UserError, match=r"put it before Stage 1 \(ScaleObs\)"):
        orl.batches(data, connectors=[ScaleObs(), RelativeActions()])
