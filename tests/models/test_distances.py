"""The critic for goals that is a learned distance."""

import pytest
import torch

import offline_rl as orl
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spec
from offline_rl.models.distances import DistanceHead, suits_distances

VECTOR, PICTURE = Spec((3,), "float32"), Spec((3, 16, 16), "uint8")
PAIR = {"obs": VECTOR, "goal_obs": VECTOR}


@pytest.mark.parametrize("seed", range(3))
def test_it_is_0_at_the_goal_and_no_detour_is_shorter_but_the_way_back_may_differ(seed):
    torch.manual_seed(seed)
    head = DistanceHead(orl.Model(), PAIR, (16,))
    a, b, c = 3 * torch.randn(3, 200, 3)

    def distance(start, end):
        return (head.peak - head(torch.cat([start, end, (start - end).abs()], -1))).detach()

    assert distance(a, a).abs().max() < 1e-5 and distance(a, b).min() > 0
    assert (distance(a, c) <= distance(a, b) + distance(b, c) + 1e-5).all()
    assert not torch.allclose(distance(a, b), distance(b, a), atol=0.1)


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
            DistanceHead(orl.Model(**model), inputs, (16,))
