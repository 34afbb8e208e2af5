"""Losses against numbers worked out by hand from the papers."""

import math

import pytest
import torch
from helpers import dataset, random_episodes

import offline_rl as orl
from offline_rl.algorithms.base import RunningMean, UpdateContext
from offline_rl.algorithms.scales import RewardUnits
from offline_rl.core import serialization
from offline_rl.core.specs import Space, Spec
from offline_rl.distributed.group import LearnerGroup
from offline_rl.models.heads import ActionHead
from offline_rl.models.networks import NetworkFactory

ALONE = LearnerGroup(torch.device("cpu"))
TWO_CHOICES = {"action": Space.of(True, (), "int64", 0, 1)}
UNIT_BOX = {"action": Space.of(False, (1,), "float32", -1, 1)}
INPUTS = {"obs": Spec((1,), "float32")}
LINEAR = orl.Model(hidden=())


def t(*values):
    return torch.tensor(values, dtype=torch.float32)


def logits(now, following=None):
    head = ActionHead(2, TWO_CHOICES, squashed=False)
    head.linear = torch.nn.Identity()
    return lambda batch, at="": head(torch.tensor(following if at else now), None)


def values(now, following=None):
    return lambda batch, *rest: t(*(following if rest[-1:] in (("next",), ("last",)) else now))


QUARTER_AND_HALF = logits([[0.0, math.log(3)], [0.0, 0.0]])
BATCH = {"action": torch.tensor([0, 1]), "reward": t(1, 2), "discount": t(0.9, 0)}


def loss(algorithm, nets, batch=BATCH):
    terms = algorithm.loss({"units": RewardUnits(1)} | nets, batch, UpdateContext(ALONE, (2,)))
    return {name: term.tolist() for name, term in terms.items()}


def marwil_networks(now, last=(0, 0)):
    means = {
        name: RunningMean(0.01) for name in ("return_mean", "return_variance", "advantage_square")
    }
    return {"policy": QUARTER_AND_HALF, "value": values(now, last), **means}


def test_bc():
    assert loss(orl.BC(), {"policy": QUARTER_AND_HALF})["loss"] == pytest.approx(
        [1.3863, 0.6931], abs=1e-4
    )


def test_marwil():
    # Returns 3 and -1 have mean 1 and spread 2. Values 0.5 and 0 mean 2 and 1: advantages 1, -2.
    batch = BATCH | {"returns": t(3, -1)}
    terms = loss(orl.MARWIL(beta=1), marwil_networks([0.5, 0]), batch)
    assert terms["advantage_scale"] == pytest.approx(1.5811, abs=1e-4)
    assert terms["policy_loss"] == pytest.approx([1.8822 * 1.3863, 0.2823 * 0.6931], abs=1e-3)
    assert terms["value_loss"] == pytest.approx([0.125, 0.5])
    assert terms["effective_sample_share"] == pytest.approx(0.6467, abs=1e-3)
    assert terms["explained_variance"] == pytest.approx(1 - 2.25 / 4)
    clipped = loss(orl.MARWIL(beta=1, max_weight=1.5), marwil_networks([0.5, 0]), batch)
    assert clipped["policy_loss"][0] == pytest.approx(1.5 * 1.3863, abs=1e-3)


def test_marwil_adds_each_episode_s_standing_to_the_advantage():
    # Mean returns of 2 and 0 are half a spread of the returns above and below their mean.
    # The second episode is too short for that to count.
    batch = BATCH | {"returns": t(3, -1), "mean_return": t(2, 0), "beyond_horizon": t(1, 0)}
    terms = loss(orl.MARWIL(beta=1), marwil_networks([0.5, 0]), batch)
    assert terms["weight"] == pytest.approx([1.8822 * 1.6487, 0.2823], rel=2e-3)
    paper = loss(orl.MARWIL(beta=1, episode_weight=0), marwil_networks([0.5, 0]), batch)
    assert paper["weight"] == pytest.approx([1.8822, 0.2823], rel=1e-3)


def test_marwil_may_judge_one_step_by_values_that_learn_from_returns():
    # Values mean 2 and 1 now, and 3 next. So the TD errors are 1 + 0.9 * 3 - 2, and 2 - 1.
    nets = marwil_networks([0.5, 0], last=[1, 1])
    terms = loss(orl.MARWIL(advantage="td_on_returns"), nets, BATCH | {"returns": t(3, -1)})
    assert terms["advantage"] == pytest.approx([1.7, 1])
    assert terms["value_loss"] == pytest.approx([0.125, 0.5])


def test_with_lapses_a_poor_episode_s_action_may_have_been_random():
    # The standings are -0.5 and 0.5. So the first action was meant with a chance of 1 / e, and has
    # a likelihood of 0.3679 / 4 + 0.6321 / 2. The second is the policy's own.
    batch = BATCH | {"returns": t(3, -1), "mean_return": t(0, 2), "beyond_horizon": t(1, 1)}
    terms = loss(orl.MARWIL(beta=1, lapses=True), marwil_networks([0.5, 0]), batch)
    assert terms["weight"] == pytest.approx([1.8822, 0.2823], rel=1e-3)
    assert terms["policy_loss"] == pytest.approx([1.8822 * 0.8964, 0.2823 * 0.6931], rel=2e-3)


def test_random_play_keeps_to_the_mask():
    head = ActionHead(2, TWO_CHOICES, squashed=False)
    policy = head(torch.zeros(2, 2), torch.tensor([[1, 1], [0, 1]]))
    assert policy._uniform_log_prob().exp().tolist() == pytest.approx([0.5, 1])


def test_lapses_are_refused_where_they_mean_nothing():
    with pytest.raises(orl.UserError, match="need whole episodes"):
        orl.MARWIL(lapses=True, advantage="td")
    with pytest.raises(orl.UserError, match="need discrete actions"):
        orl.MARWIL(lapses=True).networks(NetworkFactory(LINEAR, INPUTS, UNIT_BOX))


def test_marwil_comes_back_from_json():
    saved = serialization.describe(orl.MARWIL())
    assert serialization.restore(orl.Algorithm, saved, "algorithm") == orl.MARWIL()


def test_marwil_at_beta_zero_is_bc():
    terms = loss(orl.MARWIL(beta=0), marwil_networks([0.5, 0]), BATCH | {"returns": t(3, -1)})
    assert terms["policy_loss"] == loss(orl.BC(), {"policy": QUARTER_AND_HALF})["loss"]


def test_marwil_bootstraps_with_the_live_value_at_truncation_only():
    nets = marwil_networks([0, 0], last=[5, 5])
    nets["return_variance"](torch.tensor(4.0))
    batch = BATCH | {"returns": t(3, -1), "last_discount": t(0.5, 0), "last_obs": None}
    assert orl.MARWIL()._returns(nets, batch).tolist() == pytest.approx([3 + 0.5 * 10, -1])


def test_a_running_mean_has_no_bias_at_the_start_and_adapts():
    mean = RunningMean(0.01)
    assert mean(torch.tensor(1e6)) == pytest.approx(1e6)
    assert [mean(torch.tensor(5.0)) for _ in range(2000)][-1] == pytest.approx(5, rel=0.01)


def test_iql():
    nets = {
        "policy": QUARTER_AND_HALF,
        "value": values([1, 3], [2, 7]),
        **{"q1": values([2, 2]), "q2": values([3, 1])},
        **{"q1_target": values([1.5, 4]), "q2_target": values([2, 2])},
    }
    # The smaller targets are 1.5 and 2, so the advantages are 0.5 and -1. Q's targets: 2.8 and 2.
    terms = loss(orl.IQL(expectile=0.7, beta=3), nets)
    assert terms["value_loss"] == pytest.approx([0.7 * 0.25, 0.3])
    assert terms["q_loss"] == pytest.approx([0.64 + 0.04, 1])
    assert terms["policy_loss"] == pytest.approx([4.4817 * 1.3863, 0.049787 * 0.6931], abs=1e-3)


def test_discrete_cql():
    nets = {
        "policy": logits([[1.0, 2.0], [0.0, 3.0]], [[5.0, 0.0], [0.0, 1.0]]),
        "target": logits(None, [[2.0, 9.0], [4.0, 4.0]]),
    }
    # The live network picks action 0, which the target values at 2: targets are 2.8 and 2.
    terms = loss(orl.CQL(alpha=2), nets)
    assert terms["penalty"] == pytest.approx([2.3133 - 1, 3.0486 - 3], abs=1e-4)
    assert terms["loss"] == pytest.approx([1.62 + 2 * 1.3133, 0.5 + 2 * 0.0486], abs=1e-3)


def test_continuous_cql():
    algorithm = orl.CQL(alpha=2, samples=1)
    nets = torch.nn.ModuleDict(algorithm.networks(NetworkFactory(LINEAR, INPUTS, UNIT_BOX)))
    for name in ("q1", "q2", "q1_target", "q2_target"):
        critic = getattr(nets[name], "copy", nets[name])
        critic.head = torch.nn.Linear(2, 1)
        critic.head.weight.data, critic.head.bias.data = torch.ones(1, 2), torch.zeros(1)
    for weight in nets["policy"].parameters():
        weight.data.zero_()
    step = UpdateContext(ALONE, (1,))
    step.uniform = lambda *shape: torch.full((1, *shape), 0.5)
    batch = {
        "obs": t(1)[None],
        "next_obs": t(2)[None],
        "action": t(0.5)[None],
        "reward": t(1),
        "discount": t(0.5),
    }
    terms = algorithm.loss(nets, batch, step)
    # Q = s + a. Every drawn action is 0, with density 0.3989 under the policy and 0.5 uniformly.
    assert terms["q_loss"].item() == pytest.approx(2 * 0.5 * (1.5 - 2) ** 2)
    assert terms["penalty"].item() == pytest.approx(
        2 * (math.log(math.e * (2 / 0.39894 + 2) / 3) - 1.5), abs=1e-4
    )
    assert terms["policy_loss"].item() == pytest.approx(-0.91894 - 1, abs=1e-4)
    terms["policy_loss"].sum().backward()
    assert nets["q1"].head.weight.grad is None and nets[
        "policy"
    ].head.linear.bias.grad == pytest.approx(-1)


@pytest.mark.parametrize("memory", [None, "lstm", "gru"])
@pytest.mark.parametrize("algorithm", [orl.BC(), orl.MARWIL(advantage="td"), orl.IQL(), orl.CQL()])
def test_junk_in_the_padding_changes_neither_loss_nor_gradient(algorithm, memory):
    clean = next(orl.batches(dataset(random_episodes(0)), seq_len=8, n_step=1))
    junk = {name: tensor.clone() for name, tensor in clean.items()}
    for name in ("obs", "next_obs", "action", "reward", "discount"):
        junk[name][~clean["mask"]] = 777

    def gradients(batch):
        torch.manual_seed(0)
        factory = NetworkFactory(
            orl.Model(hidden=(8,), memory=memory, memory_size=4),
            {"obs": Spec((3,), "float32")},
            {"action": Space.of(True, (), "int64", 0, 99)},
        )
        nets, step = (
            torch.nn.ModuleDict(algorithm.networks(factory)),
            UpdateContext(ALONE, batch["mask"].shape, batch["mask"]),
        )
        total = step.share(algorithm.loss(nets, batch, step)["loss"])
        total.backward()
        return [total, *(weight.grad for weight in nets.parameters() if weight.requires_grad)]

    assert not clean["mask"].all()
    torch.testing.assert_close(gradients(clean), gradients(junk), rtol=0, atol=0)
