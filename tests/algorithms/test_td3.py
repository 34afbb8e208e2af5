"""TD3+BC and ReBRAC: their losses on numbers worked out by hand, and what they learn."""

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_weights,
    dataset,
    random_episodes,
    resume,
    saved_tensors,
    train,
)

import offline_rl as orl
from offline_rl.algorithms.base import UpdateContext
from offline_rl.core.specs import Space, Spec
from offline_rl.distributed.group import LearnerGroup
from offline_rl.models.networks import NetworkFactory

pytestmark = pytest.mark.filterwarnings("ignore:.*(time limit|look inverted)")
BATCH = {
    "obs": torch.tensor([[1.0], [-4.0]]),
    "next_obs": torch.tensor([[2.0], [3.0]]),
    "action": torch.tensor([[0.1, 0.1], [0.5, -0.5]]),
    "next_action": torch.tensor([[0.0, 1.0], [0.0, 0.0]]),
    "has_next_action": torch.tensor([True, False]),
    "reward": torch.tensor([1.0, 2.0]),
    "discount": torch.tensor([0.5, 0.5]),
}


def terms_of(algorithm, number):
    """Q1 = s + a1 + a2 and Q2 = Q1 - 1. The policy gives (0.5, 0.5), and its target (0, 0.9)."""
    box = {"action": Space.of(False, (2,), "float32", -1, 1)}
    nets = algorithm.networks(
        NetworkFactory(orl.Model(hidden=()), {"obs": Spec((1,), "float32")}, box)
    )
    for name, bias in {"q1": 0, "q1_target": 0, "q2": -1, "q2_target": -1}.items():
        critic = getattr(nets[name], "copy", nets[name])
        critic.head = torch.nn.Linear(3, 1)
        critic.head.weight.data, critic.head.bias.data = torch.ones(1, 3), torch.ones(1) * bias
    for policy, action in ((nets["policy"], [0.5, 0.5]), (nets["policy_target"].copy, [0, 0.9])):
        policy.head.linear.weight.data.zero_()
        policy.head.linear.bias.data = torch.tensor(action).atanh()
    step = UpdateContext(LearnerGroup(torch.device("cpu")), (2,), number=number)
    # -3 and +1 standard deviations: noises of -0.5, once clipped, and 0.2.
    step.uniform = lambda size: torch.tensor([0.0013499, 0.8413447]).expand(2, 2)
    return algorithm.loss(nets, BATCH, step), nets


def test_td3bc():
    terms, nets = terms_of(orl.TD3BC(alpha=2), number=2)
    # The next action is (-0.5, 1), so the lower next values are 1.5 and 2.5: targets 1.75, 3.25.
    assert terms["q_loss"].tolist() == pytest.approx([0.55**2 + 1.55**2, 7.25**2 + 8.25**2], 1e-5)
    # Q1 of the policy's action is 2 and -3, whose mean size is 2.5.
    assert terms["policy_loss"].tolist() == pytest.approx([0.16 - 2 * 0.8, 0.5 + 2 * 1.2], 1e-5)
    terms["policy_loss"].mean().backward()
    assert nets["q1"].head.weight.grad is None
    slopes = [(0.2 - 0.8) * 0.75, (0.7 - 0.8) * 0.75]
    assert nets["policy"].head.linear.bias.grad.tolist() == pytest.approx(slopes, 1e-4)


def test_rebrac():
    terms, _ = terms_of(orl.ReBRAC(policy_penalty=3, critic_penalty=2), number=2)
    # The first next value pays 2 * 0.25, giving a target of 1.5. The second has no next action.
    assert terms["q_loss"].tolist() == pytest.approx([0.3**2 + 1.3**2, 7.25**2 + 8.25**2], 1e-5)
    # The lower values of the policy's action are 1 and -4.
    assert terms["policy_loss"].tolist() == pytest.approx([3 * 0.32 - 0.4, 3 * 1 + 1.6], 1e-5)
    assert torch.equal(terms["loss"], terms["q_loss"] + terms["policy_loss"])


QUICK = {"lr": 3e-3, "batch_size": 64, "decay_steps": 1500}


def hill(steps=2000):
    """One-step episodes. The reward peaks at the action 3 + obs, and the log centres on 3."""
    rng = np.random.default_rng(0)
    obs = rng.choice([-1.0, 1.0], (steps, 1))
    actions = rng.uniform(1, 5, (steps, 1))
    rewards = -((actions - 3 - obs) ** 2)[:, 0]
    return orl.from_arrays(obs, actions, rewards, terminated=np.ones(steps, bool))


@pytest.mark.parametrize("algorithm", [orl.TD3BC, orl.ReBRAC])
def test_the_policy_and_the_targets_move_every_second_update_and_resume(tmp_path, algorithm):
    data, seen = hill(100), []
    for steps in (1, 2, 3, 4):
        resume(tmp_path / "a", algorithm=algorithm(), data=data, steps=steps, progress=False)
        seen.append(saved_tensors(tmp_path / "a"))
    for name, moves in {"q1": [1, 1, 1], "policy": [1, 0, 1], "q2_target": [1, 0, 1]}.items():
        key = max(key for key in seen[0] if key.startswith(f"networks.{name}."))
        assert [not torch.equal(seen[i][key], seen[i + 1][key]) for i in range(3)] == moves
    train(algorithm(), data, tmp_path / "b", steps=4, model=None)
    assert_same_weights(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    "algorithm",
    [orl.TD3BC(alpha=20, **QUICK), orl.ReBRAC(policy_penalty=0.01, **QUICK)],
    ids=["TD3BC", "ReBRAC"],
)
def test_it_finds_better_actions_than_the_log_s_and_exports_them(tmp_path, algorithm):
    result = train(
        algorithm, hill(), tmp_path / "run", steps=1500, model=orl.Model(hidden=(32, 32))
    )
    policy, obs = orl.load_policy(tmp_path / "run"), np.float32([[-1], [1]])
    np.testing.assert_allclose(policy.act(obs), [[2], [4]], atol=0.3)
    np.testing.assert_array_equal(policy.act(obs, greedy=False), policy.act(obs))
    assert "val_mse" in result.metrics and "val_nll" not in result.metrics
    orl.export(policy, tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()(torch.from_numpy(obs))
    np.testing.assert_allclose(exported[0].detach(), policy.act(obs), atol=1e-6)


@pytest.mark.parametrize(
    ("n_step", "settings"), [(1, {}), (3, {}), (3, {"memory_budget": "2kB"}), (1, {"model": "gru"})]
)
def test_the_next_action_is_the_one_logged_at_the_next_observation(tmp_path, settings, n_step):
    episodes = random_episodes(0, count=30, final=True)
    last_actions = torch.tensor([episode.actions[-1] for episode in episodes])
    checked = []

    class Checking(orl.BC):
        def needs(self):
            return {"n_step": n_step, "next_action": True}

        def loss(self, nets, batch, step):
            real = batch.get("mask", torch.ones_like(batch["has_next_action"]))
            ahead = batch["action"] + batch.get("n_step", 1)
            has_next = ~torch.isin(ahead - 1, last_actions)
            assert torch.equal(batch["has_next_action"][real], has_next[real])
            assert torch.equal(batch["next_action"][real & has_next], ahead[real & has_next])
            checked.extend(has_next[real].tolist())
            return super().loss(nets, batch, step)

    train(Checking(), dataset(episodes), tmp_path, steps=2, **settings)
    assert any(checked) and not all(checked)


def test_what_they_cannot_do_is_said(log, tmp_path):
    with pytest.raises(orl.UserError, match="TD3BC needs continuous actions"):
        train(orl.TD3BC(), orl.read(log), tmp_path / "run")
    with pytest.raises(orl.UserError, match="Leave out --chunk"):
        train(orl.ReBRAC(), hill(10), tmp_path / "run", chunk=2)
