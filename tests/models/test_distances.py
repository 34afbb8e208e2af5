"""The critic for goals that is a learned distance."""

import gymnasium as gym
import pytest
import torch

import offline_rl as orl
from offline_rl.algorithms.base import UpdateContext
from offline_rl.algorithms.goal_pairs import GoalPairs
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec
from offline_rl.distributed.group import LearnerGroup
from offline_rl.envs.making import leaves
from offline_rl.models.distances import suits_distances
from offline_rl.models.networks import NetworkFactory

VECTOR, PICTURE = Spec((3,), "float32"), Spec((3, 16, 16), "uint8")
PAIR = {"obs": VECTOR, "goal_obs": VECTOR}
ACTIONS = leaves("action", gym.spaces.Box(-1, 1, (2,)))
MAKE = NetworkFactory(orl.Model(hidden=(16,)), PAIR, ACTIONS, chunk=4)


@pytest.mark.parametrize("seed", range(3))
def test_it_is_0_at_the_goal_and_no_detour_is_shorter_but_the_way_back_may_differ(seed):
    torch.manual_seed(seed)
    critic = MAKE.distance_value()
    a, b, c = 3 * torch.randn(3, 200, 3)

    def distance(start, end):
        return (critic.peak - critic({"obs": start, "goal_obs": end})).detach()

    assert distance(a, a).abs().max() < 1e-5 and distance(a, b).min() > 0
    assert (distance(a, c) <= distance(a, b) + distance(b, c) + 1e-5).all()
    assert not torch.allclose(distance(a, b), distance(b, a), atol=0.1)


@pytest.mark.parametrize("rows", [1, 5, 40])
def test_shared_goals_give_what_each_would_as_every_row_s_own(rows):
    torch.manual_seed(rows)
    value, q = MAKE.distance_value(), MAKE.distance_q()
    reward = (torch.rand(rows) < 0.3).float()
    batch = {name: torch.randn(rows, 3) for name in ("obs", "next_obs", "goal_obs")}
    batch |= {"reward": reward, "discount": 0.9 * (1 - reward)}
    action = torch.rand(rows, 4, 2)
    step = UpdateContext(LearnerGroup(torch.device("cpu")), (rows,))
    pairs = GoalPairs.of(batch, reward, value, step)
    goals = [batch["goal_obs"], *(goal.expand(rows, 3) for goal in batch["goal_obs"][:32])]
    for critic, argument in [(value, "next"), (q, action)]:
        expected = torch.stack([critic(batch | {"goal_obs": goal}, argument) for goal in goals])
        torch.testing.assert_close(critic(pairs.batch, argument), expected)
    assert torch.equal(pairs.reward[0], reward) and not pairs.reward[1:].any()
    # Rows that reach their own goal teach nothing about the others.
    torch.testing.assert_close(pairs.weight.sum(0), torch.where(reward > 0, 0.4, 1))


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        ({}, PAIR, True),
        ({}, dict.fromkeys(["obs/a", "obs/b", "goal_obs/a", "goal_obs/b"], VECTOR), True),
        ({}, dict.fromkeys(["obs/a", "obs/b", "goal_obs/b"], VECTOR), False),
        ({}, {"obs": VECTOR}, False),
        ({}, PAIR | {"prev_action": VECTOR}, False),
        ({}, dict.fromkeys(PAIR, PICTURE), False),
        ({"memory": "gru"}, PAIR, False),
    ],
)
def test_it_needs_goals_that_are_whole_observations_of_vectors(model, inputs, expected):
    assert suits_distances(orl.Model(**model), inputs) == expected
    if not expected:
        with pytest.raises(UserError, match="whole observations"):
            NetworkFactory(orl.Model(**model), inputs, ACTIONS).distance_value()
