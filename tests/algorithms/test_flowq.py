"""FlowQ, its bounded values, and the algorithms that take goals."""

from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import assert_same_weights, resume, train
from playgrounds import Home, Reach, RoboticsReach, Wanderer

import offline_rl as orl
from offline_rl.algorithms.base import UpdateContext
from offline_rl.algorithms.bounded import BoundedValues
from offline_rl.connectors import FourierFeatures
from offline_rl.connectors.graph.stage import model_inputs
from offline_rl.core.specs import Spec
from offline_rl.distributed.group import LearnerGroup
from offline_rl.models.action_rules import BestOf
from offline_rl.models.distances import DistanceQ

MODEL = orl.Model(hidden=(64, 64))
QUICK = {"lr": 3e-3, "decay_steps": 800, "batch_size": 128}
FLOW = {"width": 32, "blocks": 1, "euler_steps": 5, **QUICK}


def wandering(env, folder, steps=12_000):
    orl.record(env, folder, policy=Wanderer(), steps=steps)
    return orl.read(folder)


@pytest.fixture(scope="module")
def walks(tmp_path_factory):
    return wandering(Reach, tmp_path_factory.mktemp("walks") / "log")


def test_a_success_label_is_enough_to_beat_the_log_and_values_are_true(tmp_path):
    data = wandering(Home, tmp_path / "log")
    assert np.mean([each.terminated for each in data]) < 0.2
    train(orl.FlowQ(gamma=0.9, **FLOW), data, tmp_path / "run", model=MODEL, chunk=3, steps=800)
    policy = orl.load_policy(tmp_path / "run")
    assert orl.evaluate(policy, Home, episodes=32)["success_rate"] > 0.9
    near, midway, far = policy.values(np.float32([[0.2, 0], [0.6, 0.6], [1, 1]]))
    walker_s_own = [
        each.terminated * 0.9 ** (len(each) - 1 - t)
        for each in data
        for t in np.flatnonzero(np.abs(np.abs(each.obs[:-1]) - 0.6).max(1) < 0.1)
    ]
    # At best, they are one, five and nine steps away.
    assert 0.8 < near <= 1 and np.mean(walker_s_own) < midway < 0.9**4 and 0 < far < midway / 2

    rng = np.random.default_rng(0)
    obs, noise = (
        np.float32(rng.uniform(-1, 1, (50, 2))),
        np.float32(rng.normal(size=(50, 32, 3, 2))),
    )
    signature = orl.export(policy, tmp_path / "policy.onnx")
    inputs = {n: np.zeros((50, *s["shape"]), s["dtype"]) for n, s in signature["inputs"].items()}
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (exported,) = session.run(["action"], inputs | {"obs": obs, "noise": noise})
    policy.reset()
    assert np.isclose(exported, policy.act(obs, noise=noise), atol=1e-4).mean() > 0.95


@pytest.mark.parametrize(("error", "mean"), [(0, 2.07), (0.5, 0.5), (100, 0)])
def test_the_choice_among_proposals_is_as_bold_as_the_critics_agree(error, mean):
    """Proposals are standard normal, and worth what they are. The best of 32 has a mean of 2.07.

    One critic overrates them as the other underrates them. An error of 0.5 gives a temperature of
    2, and weighing a standard normal by exp(x / 2) moves its mean by a half.
    """
    noise = torch.randn(4000, 32, 1, generator=torch.Generator().manual_seed(0))
    outputs = {
        "policy": SimpleNamespace(sample=lambda noise: noise),
        "q1": lambda actions: (1 + error) * actions[..., 0] + 50,
        "q2": lambda actions: (1 - error) * actions[..., 0] - 50,
    }
    actions = SimpleNamespace(parts=lambda whole: [whole], whole=lambda parts: parts[0])
    head = SimpleNamespace(noise_shape=(1,), actions=actions)
    chosen = BestOf(32, ("q1", "q2")).choose(outputs, head, noise)
    assert chosen.mean() == pytest.approx(mean, abs=0.15)


@pytest.mark.parametrize(
    ("given", "goals", "caution"), [(None, False, 2), (None, True, 0), (3, True, 3), (0, False, 0)]
)
def test_only_a_caution_that_is_not_given_follows_the_goals(given, goals, caution):
    inputs = model_inputs({"obs": Spec((2,), "float32")}, ["goal"] if goals else [])
    assert orl.FlowQ(caution=given).action_rule(SimpleNamespace(inputs=inputs)).caution == caution


@pytest.mark.parametrize(
    "rewards", [[0, 0, 1], [-1, -1, 0], [3e4, -2e4, 1e3], [1e-4, 5e-4, 3e-4], [0, 0, 0], [7, 7, 7]]
)
def test_shares_give_back_the_true_values(rewards):
    bounds, discounts = BoundedValues(), torch.tensor([0.5, 0.5, 0])
    batch = {"reward": torch.tensor(rewards).float(), "discount": discounts}
    link, shares = bounds(batch, UpdateContext(LearnerGroup(torch.device("cpu")), (3,)))
    share = shares @ torch.tensor([1, 0.5, 0.25]).double()
    assert 0 <= share <= 1
    output = (share.logit(1e-12) - link.offset) / link.slope
    assert link.divergence(output, share) == pytest.approx(0, abs=1e-5)
    assert link.divergence(output + 30, share) > link.divergence(output, share)
    value = bounds.to_values(bounds.state_dict(prefix="b."), "b").of(output)
    assert value == pytest.approx(np.dot(rewards, [1, 0.5, 0.25]), rel=1e-4, abs=1e-9)


@pytest.mark.parametrize("settings", [{"chunk": 3, "ema": 0.9}, {"goals": True}])
def test_resuming_is_exact(tmp_path, walks, settings):
    train(orl.FlowQ(**FLOW), walks, tmp_path / "whole", steps=8, **settings)
    train(orl.FlowQ(**FLOW), walks, tmp_path / "parts", steps=3, **settings)
    resume(tmp_path / "parts", steps=8, progress=False)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("goals", [False, True])
def test_it_chooses_from_pictures(tmp_path, goals):
    """A bright half shows the side that the point is on. The reward is for moving right."""
    rng = np.random.default_rng(0)
    sides = rng.integers(2, size=(300, 2))
    pictures = np.zeros((300, 2, 8, 8, 3), np.uint8)
    pictures[sides == 0, :, :4] = pictures[sides == 1, :, 4:] = 255
    actions = np.float32(2 * sides[:, 1:] - 1) * rng.uniform(0.5, 1, (300, 1))
    ends = np.ones(300, bool)
    data = orl.from_arrays(
        pictures[:, 0], actions, sides[:, 1], next_obs=pictures[:, 1], terminated=ends
    )
    model = orl.Model(convs=((8, 4, 4),), hidden=(32,))
    policy = train(orl.FlowQ(**FLOW), data, tmp_path, model=model, steps=200, goals=goals).policy
    moves = sides[:, 0] != sides[:, 1]
    chosen = policy.act(pictures[moves, 0], **({"goal": pictures[moves, 1]} if goals else {}))
    assert ((chosen[:, 0] > 0) == (sides[moves, 1] if goals else 1)).mean() > 0.9


@pytest.mark.parametrize(
    ("algorithm", "chunk", "least"),
    [
        (orl.BC(**QUICK), None, 0.6),
        (orl.Flow(**FLOW), 2, 0.3),
        (orl.IQL(gamma=0.9, **QUICK), None, 0.7),
        (orl.FlowQ(gamma=0.9, **FLOW), 2, 0.8),
    ],
    ids=["BC", "Flow", "IQL", "FlowQ"],
)
def test_aimless_walks_with_no_rewards_teach_reaching_goals(
    tmp_path, walks, algorithm, chunk, least
):
    """The walker itself reaches a tenth of them."""
    episodes = list(walks)
    data = orl.from_arrays(
        np.concatenate([each.obs[:-1] for each in episodes]),
        np.concatenate([each.actions for each in episodes]),
        episode_id=np.repeat(range(len(episodes)), list(map(len, episodes))),
    )
    train(algorithm, data, tmp_path, model=MODEL, goals=True, chunk=chunk, steps=800)
    assert orl.evaluate(tmp_path, Reach, episodes=48)["success_rate"] > least


def test_a_robotics_goal_is_the_achieved_part_and_the_logger_s_own_is_not_read(tmp_path):
    data = wandering(RoboticsReach, tmp_path / "log")
    algorithm = orl.FlowQ(gamma=0.9, **FLOW)
    result = train(
        algorithm, data, tmp_path / "run", model=MODEL, goals=True, steps=800, env=RoboticsReach
    )
    assert result.metrics["success_rate"] >= 0.8
    origin = np.zeros(2, np.float32)
    obs = {"observation": origin, "achieved_goal": origin, "desired_goal": origin - 1}
    assert (result.policy.act(obs, goal=origin + 0.8) > 0).all()
    inputs = orl.export(result.policy, tmp_path / "policy.onnx")["inputs"]
    assert set(inputs) == {"obs/observation", "obs/achieved_goal", "goal/achieved_goal", "noise"}


def test_evaluate_takes_reset_options_in_turn_and_reports_successes():
    options = [{"goal": [1.2, 1.2]}, {"goal": [-1.9, -1.9]}]
    result = orl.evaluate(lambda obs: [1, 1], Reach, episodes=4, options=options)
    assert result["successes"] == [True, False, True, False] and result["success_rate"] == 0.5
    assert "success_rate" not in orl.evaluate("random", "CartPole-v1", episodes=1)


def test_what_does_not_go_with_goals_is_refused(tmp_path, walks):
    with pytest.raises(orl.UserError, match="MARWIL learns from the logged returns"):
        train(orl.MARWIL(beta=1), walks, tmp_path / "a", goals=True)
    orl.record("Pendulum-v1", tmp_path / "swings", steps=400)
    policy = train(orl.BC(), orl.read(tmp_path / "swings"), tmp_path / "b", goals=True).policy
    with pytest.raises(orl.UserError, match="needs a goal, and the environment gives none"):
        orl.evaluate(policy, "Pendulum-v1")


@pytest.mark.parametrize(
    ("steps", "size", "goals", "width"),
    [(200_000, 2, True, 18), (200_000, 2, False, 2), (200_000, 4, True, 4), (1000, 2, True, 2)],
)
def test_only_a_large_log_s_positions_get_fourier_features(tmp_path, steps, size, goals, width):
    obs = np.random.default_rng(0).normal(size=(steps, size))
    data = orl.from_arrays(obs, np.arange(steps) % 2, episode_id=np.arange(steps) // 100)
    policy = train(orl.BC(), data, tmp_path, goals=goals, steps=1).policy
    assert policy._actor.network.trunk.encoder.specs["obs"].shape == (width,)


def test_fourier_features_are_the_features_and_then_their_sines_and_cosines():
    data = orl.from_arrays([[0.5, -1.0]], [0])
    (found,) = next(orl.batches(data, connectors=[FourierFeatures((1, 3))]))["obs"]
    angles = [0.5, -1, 1.5, -3]
    np.testing.assert_allclose(found, [0.5, -1, *np.sin(angles), *np.cos(angles)], atol=1e-6)


def test_a_run_with_goals_has_distances_for_critics_and_its_export_acts_alike(tmp_path, walks):
    train(orl.FlowQ(**FLOW), walks, tmp_path / "run", model=MODEL, goals=True, chunk=2, steps=3)
    policy = orl.load_policy(tmp_path / "run")
    assert isinstance(policy._actor.networks["q1"], DistanceQ)
    specs = orl.export(policy, tmp_path / "policy.onnx")["inputs"]
    rng = np.random.default_rng(0)
    inputs = {name: np.zeros((50, *spec["shape"]), spec["dtype"]) for name, spec in specs.items()}
    given = {n: np.float32(rng.normal(size=inputs[n].shape)) for n in ("obs", "goal", "noise")}
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (exported,) = session.run(["action"], inputs | given)
    assert np.isclose(exported, policy.act(**given), atol=1e-4).mean() > 0.95
