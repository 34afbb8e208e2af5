"""What a run with no settings decides from its data: its length, its inputs and its units."""

import json
import subprocess
import sys
from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import steps_saved, train

import offline_rl as orl
from offline_rl.algorithms.discounting import Discounting
from offline_rl.connectors.builtin.tails import NormalizeLongTails
from offline_rl.training.learner import Learner
from offline_rl.training.length import usual_updates
from offline_rl.training.selection import Selection


def decisions(*arrays):
    return orl.from_arrays(*arrays, terminated=np.ones(len(arrays[0]), bool))


def test_a_larger_log_gets_more_updates():
    found = [usual_updates(steps, has_pictures=False) for steps in (100, 10**5, 10**6, 10**9)]
    assert found == [5000, 9000, 30_000, 50_000]


@pytest.mark.parametrize("algorithm", [orl.BC, orl.IQL])
def test_a_small_noisy_log_does_not_ship_an_overfitted_policy(algorithm, tmp_path, monkeypatch):
    monkeypatch.setattr("offline_rl.training.length._FEWEST", 1500)
    rng = np.random.default_rng(0)
    obs, new = rng.normal(size=(2, 1000, 10))
    actions = (obs[:, 0] + 0.8 * rng.normal(size=1000) > 0) * 1
    rewards = (actions == (obs[:, 0] > 0)) + rng.normal(size=1000)
    model = orl.Model(hidden=(128, 128))
    result = orl.train(algorithm(), decisions(obs, actions, rewards), out=tmp_path, model=model)
    assert result.steps == max(steps_saved(tmp_path)) < 600
    for policy in (result.policy, orl.load_policy(tmp_path)):
        assert (policy.act(new) == (new[:, 0] > 0)).mean() > 0.85


@pytest.mark.parametrize(("in_training", "goes_back_to"), [(0.3, 16), (1.2, None)])
def test_an_error_that_rose_in_training_too_is_not_overfitting(in_training, goes_back_to):
    errors = {1: 1.34, 16: 0.83, 1000: 1.25, 5000: 1.23}
    records = [{"step": step, "val_error": error} for step, error in errors.items()]
    records[-1]["error"] = in_training
    earlier = Selection(records, set(errors), improves=True).before_overfitting()
    assert (earlier and earlier.step) == goes_back_to


def test_a_clean_log_is_trained_to_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr("offline_rl.training.length._FEWEST", 600)
    obs = np.random.default_rng(0).normal(size=(200, 2))
    result = train(orl.BC(), decisions(obs, obs[:, :1] ** 2), tmp_path, steps=None)
    assert result.steps == 600 and result.metrics["lr"] == pytest.approx(2e-5)


def test_best_is_not_the_checkpoint_most_like_the_log(tmp_path):
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(size=(5000, 2)), (rng.random(5000) < 0.2) * 1
    data = decisions(obs, actions, actions * 1.0)
    train(orl.IQL(), data, tmp_path, steps=200, checkpoint_every=20)
    assert orl.load_policy(tmp_path, best=True).act(obs).mean() > 0.95


@pytest.mark.parametrize("shape", ["outliers", "long tail"])
def test_extreme_values_do_not_hide_a_feature_from_a_policy_or_its_export(shape, tmp_path):
    obs, new = np.random.default_rng(0).normal(size=(2, 2000, 2)).astype(np.float32)
    actions, wanted = (obs[:, 0] > 0) * 1, new[:, 0] > 0
    if shape == "outliers":
        obs[:8, 0] = -999_999
    else:
        obs, new = np.exp(3 * obs), np.exp(3 * new)
    policy = train(orl.BC(lr=0.01), decisions(obs, actions), tmp_path / "run", steps=100).policy
    assert (policy.act(new) == wanted).mean() > 0.95
    orl.export(tmp_path / "run", tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()(torch.from_numpy(new))
    assert np.array_equal(torch.utils._pytree.tree_leaves(exported)[0], policy.act(new))


def test_long_tails_are_found_alike_however_the_data_is_cut():
    rows = torch.from_numpy(np.random.default_rng(0).normal(size=(9000, 3)))
    rows[:, 1] = (3 * rows[:, 1]).exp()
    stage = NormalizeLongTails()
    whole = stage.finish(stage.summarise(rows))
    cut = stage.finish(stage.merge(stage.summarise(rows[100:]), stage.summarise(rows[:100])))
    assert whole["tailed"].tolist() == [1] and torch.equal(whole["tails"], cut["tails"])


def test_a_lone_whole_amount_is_learned_at_levels_that_the_log_lacks(tmp_path):
    stock, every = np.random.default_rng(0).integers(1000, size=800), np.arange(1000)
    policy = train(orl.BC(), decisions(stock, (stock < 500) * 1), tmp_path, steps=100).policy
    assert (policy.act(every) == (every < 500)).mean() > 0.95


@pytest.mark.parametrize("shape", [(16, 16), (16, 16, 1), (1, 16, 16)])
def test_grey_frames_are_stacked_in_any_layout(shape, tmp_path):
    frames = np.random.default_rng(0).integers(255, size=(12, *shape), dtype=np.uint8)
    data = orl.from_arrays(frames, np.arange(12) % 2, episode_id=np.arange(12) // 6)
    assert "FrameStack" in repr(train(orl.BC(batch_size=4), data, tmp_path, steps=1).policy)


def test_a_mix_is_normalised_and_validated_by_its_weights(tmp_path):
    """The small part is nine tenths of a batch. Its actions are noise, and the other's are 0."""
    rng = np.random.default_rng(0)
    few = decisions(rng.normal(size=(1000, 1)), rng.integers(4, size=1000))
    many = decisions(10 + rng.normal(size=(9000, 1)), np.zeros(9000, int))
    result = train(orl.BC(lr=0.01), orl.mix([few, many], [9, 1]), tmp_path, steps=50)
    (stats,) = result.policy._actor.chain.stats.values()
    assert float(stats["mean"]) == pytest.approx(1, abs=0.15)
    assert result.metrics["val_accuracy"] == pytest.approx(0.9 / 4 + 0.1, abs=0.15)


def test_actions_in_other_units_than_the_environment_s_are_decided_or_stop_the_run(tmp_path):
    obs = np.random.default_rng(0).uniform(-1, 1, (201, 3))
    settings = {"env": "Pendulum-v1", "steps": 100, "eval_episodes": 1}
    with pytest.raises(orl.DataError, match="most of the actions"):
        train(orl.BC(), decisions(obs, 100 * obs[:, :1]), tmp_path / "a", **settings)
    actions = np.clip(3 * obs[:, :1], -1, 1)
    with pytest.raises(orl.UserError, match=r"--action-scale normalized .* --action-scale raw"):
        train(orl.BC(), decisions(obs, actions), tmp_path / "a", **settings)

    batch = {"obs": obs[:-1], "new_obs": obs[1:], "actions": actions[:-1], "rewards": obs[1:, 0]}
    batch |= {"eps_id": np.zeros(200, int), "t": np.arange(200)}
    record = {"type": "SampleBatch"} | {name: column.tolist() for name, column in batch.items()}
    (tmp_path / "output.json").write_text(json.dumps(record))
    data = orl.read(tmp_path / "output.json")
    policy = train(orl.BC(lr=0.01), data, tmp_path / "b", **settings).policy
    assert policy.act(np.float32([0.8, 0, 0]))[0] > 1.7


def test_pictures_in_another_range_than_the_environment_s_stop_the_run(tmp_path):
    class Lamp(gym.Env):
        observation_space = gym.spaces.Box(0, 255, (8, 8, 3), np.uint8)
        action_space = gym.spaces.Discrete(2)

    pictures = np.random.default_rng(0).random((10, 8, 8, 3), np.float32)
    with pytest.raises(orl.UserError, match="pixels up to 1, and the environment's go up to 255"):
        train(orl.BC(), decisions(pictures, np.arange(10) % 2), tmp_path, env=Lamp)


def test_a_policy_with_the_default_chain_acts_in_a_new_process(tmp_path):
    obs = np.random.default_rng(0).lognormal(0, 3, (200, 2))
    policy = train(orl.IQL(), decisions(obs, obs[:, 0] > 1, obs[:, 1]), tmp_path).policy
    program = "import sys, offline_rl as orl; print(orl.load_policy(sys.argv[1]).act([9.0, 2.0]))"
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert printed.strip() == str(policy.act([9.0, 2.0]))


def episodes_of(lengths, rewards, terminate=True):
    """Three episodes of each length. `rewards` has each one's reward for a step."""
    lengths, rewards = np.tile(lengths, 3), np.tile(rewards, 3)
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(len(lengths)), lengths)
    obs, actions = rng.normal(size=(2, len(ids), 1))
    is_last = np.diff(ids, append=-1) != 0
    terminated = is_last & np.tile(np.broadcast_to(terminate, len(lengths) // 3), 3)[ids]
    ends = {"terminated": terminated, "truncated": is_last & ~terminated}
    return orl.from_arrays(obs, actions, np.repeat(rewards, lengths), episode_id=ids, **ends)


def discounting(*arguments, **settings):
    """The `gamma` and the `n_step` of the batches that this run trains on."""
    with mock.patch.object(Learner, "__init__", autospec=True, side_effect=Learner.__init__) as spy:
        train(*arguments, **{"steps": 1} | settings)
    spec = spy.call_args.args[1].batch_plan.sample_spec
    return spec.gamma, spec.n_step


LONG, SHORT = [100, 200, 300, 400], [10, 20, 30, 40]


@pytest.mark.parametrize(
    ("algorithm", "lengths", "rewards", "terminate", "expected"),
    [
        (orl.ReBRAC(), LONG, [1] * 4, True, (0.998, 3)),
        (orl.ReBRAC(), [600, 700, 900], [1e-3] * 3, True, (0.999, 5)),
        (orl.MARWIL(), LONG, [1] * 4, True, (0.998, 1)),
        *[(each(), LONG, [1] * 4, True, (0.998, 3)) for each in (orl.IQL, orl.CQL, orl.TD3BC)],
        # A robot that stands still until the time limit does not hide what a fall costs.
        (orl.ReBRAC(), LONG, [1, 1, 1, 0.1], [True, True, True, False], (0.998, 3)),
        # Too few ends to tell by.
        (orl.ReBRAC(), LONG, [1] * 4, [True, True, False, False], (0.99, 1)),
        # Short lives, a cost for each step, returns with other causes, and logs that were cut.
        (orl.ReBRAC(), SHORT, [1] * 4, True, (0.99, 1)),
        (orl.ReBRAC(), LONG, [-1] * 4, True, (0.99, 1)),
        (orl.ReBRAC(), LONG, [3, -1, 0, 2], True, (0.99, 1)),
        (orl.ReBRAC(), LONG, [1] * 4, False, (0.99, 1)),
        # Settings that are given, and the papers' forms.
        (orl.ReBRAC(gamma=0), LONG, [1] * 4, True, (0, 1)),
        (orl.ReBRAC(n_step=2), LONG, [1] * 4, True, (0.998, 2)),
        (orl.ReBRAC(policy_penalty=0.01), LONG, [1] * 4, True, (0.99, 1)),
        (orl.IQL(beta=3), LONG, [1] * 4, True, (0.99, 1)),
        (orl.MARWIL(beta=1), LONG, [1] * 4, True, (0.99, None)),
    ],
)
def test_the_horizon_is_long_only_where_lasting_is_what_earns(
    algorithm, lengths, rewards, terminate, expected, tmp_path
):
    assert discounting(algorithm, episodes_of(lengths, rewards, terminate), tmp_path) == expected


@pytest.mark.parametrize(
    ("fields", "horizon", "expected"),
    [
        ({}, 100, 0.8),
        ({}, 200, 0.65),
        ({}, 1000, 0.53),
        ({"expectile": 0.9}, 1000, 0.9),
        ({"gamma": 0.99}, 1000, 0.8),
        ({"beta": 3}, 1000, 0.8),
    ],
)
def test_iql_is_less_hopeful_over_a_long_horizon(fields, horizon, expected):
    usual = Discounting.of(horizon, has_sequences=False)
    assert orl.IQL(**fields)._discounted(usual).expectile == expected


def test_a_recurrent_model_keeps_targets_of_one_step(tmp_path):
    data = episodes_of(LONG, [1] * 4)
    assert discounting(orl.ReBRAC(batch_size=4), data, tmp_path, model="gru") == (0.998, 1)


def test_critics_of_a_paper_s_form_keep_its_discount_when_taken_over(tmp_path):
    data, run = episodes_of(LONG, [1] * 4), tmp_path / "run"
    train(orl.IQL(beta=3), data, run, steps=1)
    assert discounting(orl.IQL(), data, tmp_path / "warm", warm_start=run) == (0.99, 1)


def test_critics_that_are_taken_over_keep_their_discount_on_other_data(tmp_path):
    run, short = tmp_path / "run", episodes_of(SHORT, [1] * 4)
    train(orl.ReBRAC(), episodes_of(LONG, [1] * 4), run, steps=1)
    assert discounting(orl.ReBRAC(), short, tmp_path / "warm", warm_start=run) == (0.998, 3)
    assert discounting(orl.ReBRAC(), short, run, steps=2, resume=True) == (0.998, 3)
    # A run that repeats this one's configuration finds its own.
    assert json.loads((run / "config.json").read_text())["algorithm"]["fields"]["gamma"] is None
    assert orl.ReBRAC().needs().items() >= {"n_step": 1, "gamma": 0.99}.items()


@pytest.mark.parametrize("kind", [orl.MARWIL, orl.IQL])
def test_the_default_policy_does_not_trade_a_long_life_for_a_quick_gain(kind, tmp_path):
    """Sprinting pays 1.8 and not 1, but a fall then comes in 200 steps and not in 1,000.

    It would be the better choice at a discount of 0.99, though it earns a third as much.
    """
    rng = np.random.default_rng(0)
    sprints = rng.random(200_000) < 0.5
    falls = rng.random(len(sprints)) < np.where(sprints, 1 / 200, 1 / 1000)
    obs = np.zeros((len(sprints), 1))
    data = orl.from_arrays(obs, sprints * 1, 1 + 0.8 * sprints, terminated=falls)
    for gamma, expected in ((0.99, 1), (None, 0)):
        algorithm = kind(gamma=gamma, batch_size=4096, lr=0.01, decay_steps=300)
        policy = train(algorithm, data, tmp_path / str(gamma), steps=300).policy
        assert policy.act([0.0]) == expected
