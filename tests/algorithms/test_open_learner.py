"""What later algorithms build on: views, conditions, and acting through several networks."""

import dataclasses

import numpy as np
import onnxruntime
import pytest
from helpers import assert_same_weights, dataset, random_episodes, resume, saved_tensors, train

import offline_rl as orl
from offline_rl.connectors import FrameStack, NormalizeObs, RandomShift
from offline_rl.core.randomness import below
from offline_rl.loader.views import Picked, View, last_observation
from offline_rl.models.action_rules import BestOf
from offline_rl.training.learner import Learner

MODEL = orl.Model(hidden=(64, 64))


@dataclasses.dataclass(frozen=True)
class SoonAfter(View):
    name = "goal"
    is_condition = True

    def pick(self, samples):
        later = samples.t + 1 + below(2, samples.seeds, samples.t)
        return Picked(samples.entries, np.minimum(later, last_observation(samples.entries)), {})


@dataclasses.dataclass(frozen=True, kw_only=True)
class GoalBC(orl.BC):
    def needs(self):
        return {"views": [SoonAfter()]}


def walks():
    """Each episode goes one way along a line. Only the goal tells which."""
    rng = np.random.default_rng(0)
    way = np.repeat(rng.integers(2, size=100), 8)
    place = np.repeat(rng.uniform(-5, 5, 100), 8) + (2 * way - 1) * np.tile(np.arange(8), 100)
    obs, next_obs = ({"place": 100 + each[:, None]} for each in (place, place + 2 * way - 1))
    return orl.from_arrays(obs, way, next_obs=next_obs, episode_id=np.arange(800) // 8)


@pytest.mark.parametrize("connectors", [[NormalizeObs()], [NormalizeObs(), FrameStack(2)]])
def test_a_policy_goes_to_the_goal_that_act_is_given(tmp_path, connectors):
    settings = {"model": MODEL, "connectors": connectors}
    train(GoalBC(lr=0.01), walks(), tmp_path / "run", steps=400, **settings)
    policy = orl.load_policy(tmp_path / "run")
    places = np.float32([[98], [100], [102]] * 2)
    goals = places + np.float32([[-1.5]] * 3 + [[1.5]] * 3)
    assert policy.act({"place": places}, goal={"place": goals}).tolist() == [0, 0, 0, 1, 1, 1]
    with pytest.raises(orl.UserError, match=r"act\(obs, goal=...\)"):
        policy.act({"place": places})

    signature = orl.export(policy, tmp_path / "policy.onnx")
    inputs = {
        name: np.zeros((6, *s["shape"]), s["dtype"]) for name, s in signature["inputs"].items()
    }
    inputs |= {"obs/place": places, "goal/place": goals}
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], inputs)
    assert actions.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize("model", [MODEL, orl.Model(hidden=(8,), memory="gru")])
def test_a_goal_follows_from_seed_and_position_so_resuming_is_exact(tmp_path, model):
    train(GoalBC(batch_size=16), walks(), tmp_path / "whole", steps=6, model=model)
    train(GoalBC(batch_size=16), walks(), tmp_path / "parts", steps=3, model=model)
    resume(tmp_path / "parts", data=walks(), steps=6)
    assert_same_weights(tmp_path / "whole", tmp_path / "parts")


def test_a_view_gives_the_step_that_it_picked(tmp_path):
    episodes, seen = random_episodes(0, final=True), []

    class Looking(GoalBC):
        def loss(self, nets, batch, step):
            seen.extend(zip(batch["action"].tolist(), batch["goal_obs"].numpy(), strict=True))
            return super().loss(nets, batch, step)

    train(Looking(batch_size=64), dataset(episodes), tmp_path, connectors=[], holdout=0)
    steps = {action: (e, t) for e in episodes for t, action in enumerate(e.actions)}
    distances = set()
    for action, goal in seen:
        episode, t = steps[action]
        (found,) = np.flatnonzero((episode.obs == goal).all(1))
        distances.add(found - t)
    assert distances == {1, 2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choosing(orl.Flow):
    """A flow proposes chunks, and a critic of their rewards chooses."""

    def needs(self):
        return {"columns": ["reward"], "n_step": "chunk", "gamma": 1.0}

    def networks(self, make):
        return super().networks(make) | {"critic": make.q(), "unused": make.value()}

    def action_rule(self, make):
        return BestOf(16, ("critic",))

    def loss(self, nets, batch, step):
        error = nets["critic"](batch, batch["action"]) - batch["reward"]
        return {"loss": super().loss(nets, batch, step)["loss"] + error**2}


def test_a_critic_over_chunks_chooses_better_than_the_log_and_is_exported(tmp_path):
    rng = np.random.default_rng(0)
    side = np.repeat(rng.choice([-1.0, 1.0], 200), 10)
    actions = rng.uniform(-1, 1, 2000)
    data = orl.from_arrays(
        side[:, None], actions[:, None], side * actions, episode_id=np.arange(2000) // 10
    )
    algorithm = Choosing(width=32, blocks=1, euler_steps=3, lr=0.01)
    train(algorithm, data, tmp_path / "run", model=MODEL, chunk=2, play=1, steps=300)

    policy = orl.load_policy(tmp_path / "run")
    obs = np.float32(rng.choice([-1, 1], (200, 1)))
    noise = np.float32(rng.normal(size=(200, 16, 2, 1)))
    chosen = policy.act(obs, noise=noise)
    # The log earns 0 a step, and the best play 1.
    assert (obs * chosen).mean() > 0.5
    orl.export(policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    (exported,) = session.run(["action"], {"obs": obs, "noise": noise})
    assert np.isclose(exported, chosen, atol=1e-4).mean() > 0.98
    assert any("unused" in name for name in saved_tensors(tmp_path / "run"))


@dataclasses.dataclass(frozen=True, kw_only=True)
class GuidedIQL(orl.IQL):
    def action_rule(self, make):
        return BestOf(32, ("q1", "q2"))


def test_recurrent_critics_choose_among_discrete_samples(tmp_path):
    rng = np.random.default_rng(0)
    cue, actions = rng.integers(3, size=900), rng.integers(3, size=900)
    ends = np.arange(900) % 3 == 2
    data = orl.from_arrays(np.eye(3)[cue], actions, 1.0 * (cue == actions), terminated=ends)
    model = orl.Model(hidden=(32,), memory="gru", memory_size=16)
    # With no weighting, the policy's own network stays as random as the log.
    train(GuidedIQL(beta=0, lr=0.01, batch_size=64), data, tmp_path, model=model, steps=200)
    policy = orl.load_policy(tmp_path)
    assert set(policy._actor.state_specs) == {"memory", "memory/q1", "memory/q2"}
    assert (policy.act(np.eye(3)[cue]) == cue).mean() > 0.95
    cue, actions = rng.integers(3, size=(2, 900))
    fresh = orl.from_arrays(np.eye(3)[cue], actions, 1.0 * (cue == actions), terminated=ends)
    assert orl.evaluate_offline(policy, fresh)["value"] == pytest.approx(3, abs=0.3)


def test_validating_and_evaluating_use_the_learner_s_own_weights(tmp_path, cartpole, monkeypatch):
    learners, acted_with = [], set()
    update, act = Learner.update, orl.Policy.act

    def noting_update(learner, batch):
        learners.append(learner)
        assert learner.acting_networks["policy"].training
        update(learner, batch)

    def noting_act(policy, *args, **kwargs):
        acted_with.add(policy._actor.network)
        return act(policy, *args, **kwargs)

    monkeypatch.setattr(Learner, "update", noting_update)
    monkeypatch.setattr(orl.Policy, "act", noting_act)
    settings = {"env": "CartPole-v1", "eval_every": 2, "eval_episodes": 1, "steps": 4}
    result = train(orl.BC(), orl.read(cartpole), tmp_path, **settings)
    assert acted_with == {learners[0].acting_networks["policy"]} and "val_nll" in result.metrics


def test_each_view_is_augmented_on_its_own(tmp_path):
    def same_step(name):
        return type(
            name, (View,), {"name": name, "pick": lambda _, s: Picked(s.entries, s.t, {})}
        )()

    seen = []

    class Looking(orl.BC):
        def needs(self):
            return {"views": [same_step("pos"), same_step("pair")]}

        def loss(self, nets, batch, step):
            seen.extend(batch[name].numpy().tobytes() for name in ("obs", "pos_obs", "pair_obs"))
            return super().loss(nets, batch, step)

    data = dataset(random_episodes(0, shape=(12, 12)))
    train(Looking(batch_size=8), data, tmp_path, connectors=[RandomShift(2)], steps=1)
    assert len(set(seen)) == 3
