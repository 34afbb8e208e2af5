"""With no settings, every algorithm that uses rewards is safe, whatever their unit."""

import numpy as np
import pytest
import torch
from helpers import resume, saved_tensors, train

import offline_rl as orl
from offline_rl.algorithms.base import UpdateContext
from offline_rl.algorithms.scales import RewardUnits
from offline_rl.distributed.group import LearnerGroup

CASES = [(kind, True) for kind in (orl.MARWIL, orl.IQL, orl.CQL)]
CASES += [(kind, False) for kind in (orl.MARWIL, orl.IQL, orl.CQL, orl.TD3BC, orl.ReBRAC)]
CASES += [(orl.FlowQ, False)]
ACTING = ("networks.policy.", "networks.q.")
SMALL = orl.Model(hidden=(32, 32))
NEW = np.random.default_rng(1).uniform(-1, 1, (200, 2))


def logs(is_discrete, unit=1.0, noise=1.0):
    """The right action follows the first number. The logger's habit is the opposite, or 0."""
    rng = np.random.default_rng(0)
    obs = rng.uniform(-1, 1, (3000, 2))
    if is_discrete:
        is_right = rng.random(3000) < 0.3 * noise
        actions, rewards = (is_right == (obs[:, 0] > 0)) * 1, is_right * 1.0
    else:
        actions = 0.5 * obs[:, 1:] * (1 - noise) + noise * 0.5 * rng.normal(size=(3000, 1))
        rewards = -np.abs(actions[:, 0] - 0.5 * obs[:, 0])
    rewards += 0.1 * rng.normal(size=3000)
    return orl.from_arrays(obs, actions, unit * rewards, terminated=np.arange(3000) % 3 == 2)


@pytest.mark.parametrize(("kind", "is_discrete"), CASES)
def test_the_unit_of_the_rewards_changes_no_weight_beyond_rounding(kind, is_discrete, tmp_path):
    weights = []
    for unit in (0.001, 1000):
        train(kind(), logs(is_discrete, unit), tmp_path / str(unit), steps=12, model=SMALL)
        saved = saved_tensors(tmp_path / str(unit))
        weights.append([saved[name].flatten() for name in saved if name.startswith(ACTING)])
    # Twelve updates move a weight by up to 0.012.
    assert (torch.cat(weights[0]) - torch.cat(weights[1])).abs().mean() < 1e-5


@pytest.mark.parametrize(("kind", "is_discrete"), CASES)
def test_it_improves_on_a_log_that_explored(kind, is_discrete, tmp_path):
    data = logs(is_discrete, unit=0.001)
    actions = train(
        kind(lr=3e-3, decay_steps=500), data, tmp_path, steps=500, model=SMALL
    ).policy.act(NEW)
    if is_discrete:
        assert (actions == (NEW[:, 0] > 0)).mean() > 0.9
    else:
        # A clone is off by 0.25.
        assert np.abs(actions[:, 0] - 0.5 * NEW[:, 0]).mean() < 0.12


@pytest.mark.parametrize("kind", [kind for kind, is_discrete in CASES if not is_discrete])
def test_it_clones_a_log_that_never_explored(kind, tmp_path):
    algorithm = kind(lr=3e-3, decay_steps=500)
    policy = train(algorithm, logs(False, noise=0), tmp_path, steps=500, model=SMALL).policy
    assert np.abs(policy.act(NEW)[:, 0] - 0.5 * NEW[:, 1]).mean() < 0.06


def test_marwil_s_values_settle_where_no_episode_ends(tmp_path):
    """A point circles for ever, and is paid its height less 5."""
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, (20, 1)) + 0.3 * np.arange(101)
    obs = np.stack([np.cos(angles), np.sin(angles)], -1)
    now, after = obs[:, :-1].reshape(-1, 2), obs[:, 1:].reshape(-1, 2)
    is_cut = np.arange(2000) % 100 == 99
    data = orl.from_arrays(
        now, np.arange(2000) % 2, now[:, 1] - 5, next_obs=after, truncated=is_cut
    )
    algorithm = orl.MARWIL(lr=3e-3, decay_steps=500)
    policy = train(algorithm, data, tmp_path, steps=500, model=SMALL).policy
    assert np.abs(policy.values(now) + 500).max() < 15


def test_standardised_rewards_give_back_the_true_values():
    """An episode of rewards 1, 5 and 3 is worth 1 + 0.5 * 5 + 0.25 * 3 at its start."""
    units = RewardUnits(None)
    batch = {"reward": torch.tensor([1.0, 5, 3]), "discount": torch.tensor([0.5, 0.5, 0])}
    rewards = units(batch, UpdateContext(LearnerGroup(torch.device("cpu")), (3,)))
    scale, shift, *_ = units.to_values(units.state_dict(prefix="units."))
    learned = float(rewards @ torch.tensor([1, 0.5, 0.25]))
    assert scale * learned + shift == pytest.approx(4.25)


def test_a_resumed_run_keeps_the_paper_s_form_though_its_settings_are_not_given_again(tmp_path):
    train(orl.IQL(beta=2, reward_scale=0.5), logs(True), tmp_path / "a", steps=6)
    train(orl.IQL(beta=2, reward_scale=0.5), logs(True), tmp_path / "b", steps=3)
    resume(tmp_path / "b", algorithm=orl.IQL(), data=logs(True), steps=6, progress=False)
    first, second = (saved_tensors(tmp_path / name) for name in "ab")
    assert all(torch.equal(first[name], second[name]) for name in first)


def test_a_rare_state_with_high_stakes_does_not_get_its_most_extreme_action(tmp_path):
    """Actions are noise of 0.2. A larger one pays more, and a hundred times more in one state."""
    rng = np.random.default_rng(0)
    is_rare = rng.random((20_000, 1)) < 0.02
    actions = (0.2 * rng.normal(size=is_rare.shape)).clip(-1, 1)
    rewards = (actions * np.where(is_rare, 100, 1))[:, 0]
    data = orl.from_arrays(is_rare * 1.0, actions, rewards, terminated=np.ones(len(rewards), bool))
    algorithm = orl.IQL(lr=3e-3, decay_steps=600, batch_size=1024)
    policy = train(algorithm, data, tmp_path, steps=600, model=orl.Model(hidden=(32, 32))).policy
    assert 0.1 < policy.act([1.0]).item() < 0.6
