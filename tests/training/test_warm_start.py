"""Before it has learned anything, a warm start acts as the policy that it starts from."""

import shutil

import numpy as np
import pytest
import torch
from helpers import saved_tensors, train

import offline_rl as orl
from offline_rl.connectors import ClipReward, FrameStack, NormalizeObs, ScaleActions

STILL = orl.BC(lr=1e-12)


def logged(is_narrow, action="amount", plans=("a", "b", "c")):
    """The narrow data has fewer labels, rooms and actions, and other means and spreads."""
    rng = np.random.default_rng(int(is_narrow))
    x = rng.normal(size=(200, 2)) * (0.3 if is_narrow else 2) + is_narrow
    room = rng.integers(is_narrow, 4 - is_narrow, 200)
    obs = {"x": x, "room": room, "plan": rng.choice(plans[is_narrow:], 200).tolist()}
    actions = {"amount": x[:, 0], "choice": room, "text": obs["plan"]}[action]
    return obs, orl.from_arrays(obs, actions, x[:, 1], episode_id=np.arange(200) // 10)


@pytest.mark.parametrize("action", ["amount", "choice", "text"])
def test_statistics_labels_and_actions_are_taken_over(action, tmp_path):
    obs, wide = logged(False, action)
    earlier = train(orl.BC(lr=0.02), wide, tmp_path / "a", steps=40)
    warm = train(STILL, logged(True, action)[1], tmp_path / "b", warm_start=earlier.path)
    assert warm.policy.act(obs).tolist() == pytest.approx(earlier.policy.act(obs).tolist())


@pytest.mark.parametrize("is_given_again", [False, True])
def test_the_chain_is_taken_over_and_a_stage_may_move_in_it(is_given_again, tmp_path):
    chain = [FrameStack(2, column="obs/x"), NormalizeObs(column="obs/x"), ScaleActions()]
    obs, wide = logged(False)
    earlier = train(orl.BC(lr=0.02), wide, tmp_path / "a", steps=40, connectors=chain)
    given = [ClipReward(), *chain] if is_given_again else None
    warm = train(STILL, logged(True)[1], tmp_path / "b", warm_start=earlier.path, connectors=given)
    np.testing.assert_allclose(warm.policy.act(obs), earlier.policy.act(obs), atol=1e-5)


def test_weights_are_never_given_to_another_label_and_new_ones_are_learned(tmp_path, capsys):
    earlier = train(orl.BC(), logged(False, "text")[1], tmp_path / "a")
    obs, other = logged(False, "text", plans=("b", "c", "d"))
    warm = train(
        orl.BC(lr=0.02), other, tmp_path / "b", warm_start=earlier.path, steps=80, progress=True
    )
    assert "Starting afresh: policy." in capsys.readouterr().out
    assert warm.policy.act(obs).tolist() == obs["plan"]


def test_a_stage_with_another_input_is_fitted_anew(tmp_path, capsys):
    normalize = NormalizeObs(column="obs/x")
    earlier = train(orl.BC(), logged(False)[1], tmp_path / "a", connectors=[normalize])
    chain = [FrameStack(2, column="obs/x"), normalize]
    train(
        STILL,
        logged(True)[1],
        tmp_path / "b",
        warm_start=earlier.path,
        connectors=chain,
        progress=True,
    )
    assert "Fitted anew: NormalizeObs" in capsys.readouterr().out


def test_a_warm_start_that_saved_nothing_is_warm_again_when_resumed(cartpole, tmp_path):
    data, first, second = orl.read(cartpole), tmp_path / "first", tmp_path / "second"
    train(orl.BC(), data, first, seed=1)
    train(orl.BC(), data, second, warm_start=first)
    unbroken = saved_tensors(second)
    shutil.rmtree(second / "checkpoints")
    orl.train(out=second, resume=True, progress=False)
    torch.testing.assert_close(saved_tensors(second), unbroken)
