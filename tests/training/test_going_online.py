"""`online_steps`, and rounds of `record` and retraining."""

import itertools
import math
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import assert_same_weights, records, resume, steps_saved, train
from playgrounds import Home, Reach, Wanderer

import offline_rl as orl
from offline_rl.recording.exploring import explore

MODEL = orl.Model(hidden=(64, 64))
BRIEF = {"online_steps": 2500, "updates_per_step": 0.004, "eval_episodes": 1, "steps": 4}


def recorded(env, folder, policy, steps=3000, **options):
    orl.record(env, folder, policy=policy, steps=steps, **options)
    return orl.read(folder)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return recorded(Home, tmp_path_factory.mktemp("home") / "log", Wanderer())


class Aim(gym.Env):
    """One shot. The best action is 1.5 on the side that is shown."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (1,)), gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = np.float32(self.np_random.choice([-1, 1], 1))
        return self.side, {}

    def step(self, action):
        return self.side, -float(np.abs(action - 1.5 * self.side)[0]), True, False, {}


def timid_shots():
    rng = np.random.default_rng(0)
    side, actions = rng.choice([-1.0, 1.0], (500, 1)), rng.uniform(-0.5, 0.5, (500, 1))
    rewards = -np.abs(actions - 1.5 * side)[:, 0]
    return orl.from_arrays(side, actions, rewards, terminated=np.ones(500, bool))


def test_it_improves_past_the_log_s_range_of_actions_with_no_dip(tmp_path):
    online = {"online_steps": 10_000, "updates_per_step": 0.15, "eval_every": 150}
    algorithm = orl.IQL(lr=3e-3, batch_size=128)
    train(algorithm, timid_shots(), tmp_path, env=Aim, model=MODEL, steps=300, **online)
    start, *later = [each["return_mean"] for each in records(tmp_path) if "return_mean" in each][1:]
    # No logged action earns more than -1.
    assert start < -0.8 and later[-1] > -0.4 and min(later) > start - 0.1


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (orl.IQL(), {}),
        (orl.MARWIL(), {}),
        (orl.ReBRAC(), {}),
        (orl.FlowQ(width=16, euler_steps=2), {"chunk": 3, "goals": True}),
        (orl.IQL(batch_size=8), {"model": orl.Model(hidden=(8,), memory="gru", memory_size=8)}),
    ],
    ids=["IQL", "MARWIL", "ReBRAC", "FlowQ", "recurrent"],
)
def test_a_killed_run_keeps_its_play_and_ends_the_same(tmp_path, log, algorithm, settings):
    settings = settings | BRIEF | {"env": Home, "checkpoint_every": 3, "log_every": 1}
    train(algorithm, log, tmp_path / "whole", **settings)
    played = list(orl.read(tmp_path / "whole" / "online"))
    assert sum(map(len, played)) == 2500 and steps_saved(tmp_path / "whole")[-1] == 14
    assert len({each.id for each in played}) == len(played)

    def kill(record):
        if record["step"] == 11:
            shutil.copytree(tmp_path / "going", tmp_path / "killed")

    train(algorithm, log, tmp_path / "going", callback=kill, **settings)
    first_round = next((tmp_path / "killed" / "online").glob("*0/*.parquet"))
    written = first_round.stat().st_mtime_ns
    resume(tmp_path / "killed", env=Home, progress=False)
    assert_same_weights(tmp_path / "whole", tmp_path / "killed")
    assert first_round.stat().st_mtime_ns == written


def batches_of(data, out, fields=(), **settings):
    """The batches that IQL gets in a brief online run."""
    seen = []

    class Looking(orl.IQL):
        def loss(self, nets, batch, step):
            seen.append(batch)
            return super().loss(nets, batch, step)

    train(Looking(**dict(fields)), data, out, connectors=[], **BRIEF, **settings)
    return seen


def test_the_log_s_share_of_a_batch_falls_as_the_play_outgrows_it(tmp_path):
    halved = orl.from_episodes(each.replace(obs=each.obs / 2) for each in timid_shots())
    seen = batches_of(halved, tmp_path, {"batch_size": 60}, env=Aim, holdout=0)
    for batch in seen:
        assert batch["is_play"].tolist() == (batch["obs"][:, 0].abs() == 1).tolist()
    # Half, times the square of the log's 500 steps over 1,500, 2,500 and 3,000, rounded up.
    logged_rows = [int((~batch["is_play"]).sum()) for batch in seen]
    assert logged_rows == [60] * 4 + [4] * 4 + [2] * 4 + [1] * 2


def test_only_the_newer_half_of_the_play_is_sampled(tmp_path):
    clock = itertools.count()

    class Counting(Aim):
        def step(self, action):
            return self.side, -1 - next(clock) / 10**4, True, False, {}

    batch = batches_of(timid_shots(), tmp_path, env=Counting)[-1]
    rounds = [orl.read(each) for each in sorted((tmp_path / "online").iterdir())]
    rewards = [np.float32([each.rewards[0] for each in played]) for played in rounds]
    sampled = batch["reward"][batch["is_play"]].numpy()
    assert [np.isin(sampled, each).any() for each in rewards] == [False, True, True]


@pytest.mark.parametrize(
    ("fields", "logged", "played"), [({}, 1, 5), ({"n_step": 2}, 2, 2), ({"beta": 3}, 1, 1)]
)
def test_only_the_play_gets_longer_transitions(tmp_path, log, fields, logged, played):
    batch = batches_of(log, tmp_path, fields, env=Home)[-1]
    assert batch["n_step"][~batch["is_play"]].max() == logged
    assert batch["n_step"][batch["is_play"]].max() == played


def test_every_long_episode_has_both_noisy_and_steady_spells(tmp_path):
    data = recorded("Pendulum-v1", tmp_path / "log", "random", steps=400)
    policy = train(orl.BC(), data, tmp_path / "run", env="Pendulum-v1", steps=1).policy
    envs = [gym.make("Pendulum-v1", max_episode_steps=1000) for _ in range(4)]
    for block in explore(policy, envs, range(1, 4000), math.inf, seed=0, first_number=0):
        policy_s_own = orl.load_policy(tmp_path / "run").act(block.columns["obs"][:1000])
        is_steady = np.isclose(block.columns["action"], policy_s_own, atol=1e-5)[:, 0]
        assert 0.2 < is_steady.mean() < 0.8 and np.count_nonzero(np.diff(is_steady)) < 50


@pytest.mark.parametrize("how", ["resume", "warm_start"])
def test_a_finished_run_goes_straight_online(tmp_path, log, how):
    train(orl.IQL(), log, tmp_path / "run", steps=7)
    online = {"env": Home, "online_steps": 1000, "updates_per_step": 0.003, "progress": False}
    if how == "resume":
        result = resume(tmp_path / "run", **online)
    else:
        result = train(
            orl.IQL(), log, tmp_path / "b", warm_start=tmp_path / "run", steps=None, **online
        )
    assert result.metrics["step"] == (10 if how == "resume" else 3)
    assert result.metrics["online_steps"] == 1000


def test_a_policy_is_not_judged_on_its_own_play(tmp_path, log):
    result = train(orl.IQL(), log, tmp_path, env=Home, **BRIEF)
    for policy in (result.policy, tmp_path):
        judged = orl.evaluate_offline(policy, orl.read(tmp_path / "online"), progress=False)
        assert judged["value"] is None and "trained on" in judged["reason"]


def test_discrete_actions_go_online(tmp_path, cartpole):
    train(orl.CQL(), orl.read(cartpole), tmp_path, env="CartPole-v1", **BRIEF)
    assert {*np.concatenate([each.actions for each in orl.read(tmp_path / "online")])} == {0, 1}


def test_what_cannot_go_online_is_refused(tmp_path, log):
    with pytest.raises(orl.UserError, match="needs an environment to play"):
        train(orl.IQL(), log, tmp_path / "a", **BRIEF)
    with pytest.raises(orl.UserError, match="online it would only copy itself"):
        train(orl.BC(), log, tmp_path / "b", env=Home, **BRIEF)
    in_cents = timid_shots().map(lambda each: each.replace(rewards=100 * each.rewards))
    with pytest.raises(orl.UserError, match="in other units"):
        train(orl.IQL(), in_cents, tmp_path / "c", env=Aim, **BRIEF)


@pytest.mark.parametrize("goals", [False, True])
def test_auto_goes_online_with_a_candidate_that_can(tmp_path, log, goals):
    env = Reach if goals else Home
    result = train(orl.Auto(batch_size=16), log, tmp_path, env=env, goals=goals, **BRIEF)
    tried = {each.name.removesuffix("-1") for each in (tmp_path / "trials").iterdir()}
    assert {"IQL", "FlowQ"} <= tried and not tried & {"BC", "Flow"}
    assert result.metrics["online_steps"] == 2500


@pytest.mark.parametrize("epsilon", [0, 0.3])
def test_a_sampled_recording_has_the_true_densities(tmp_path, epsilon):
    policy = train(orl.BC(lr=0.01), timid_shots(), tmp_path / "run", env=Aim, steps=100).policy
    shots = list(recorded(Aim, tmp_path / "log", policy, 1500, greedy=False, epsilon=epsilon))
    actions = np.concatenate([each.actions for each in shots])[:, 0]
    densities = np.exp(np.concatenate([each.extras["action_logp"] for each in shots]))
    # Weighted by 1 / density, the samples measure the length of any interval.
    assert np.mean((np.abs(actions) < 0.3) / densities) == pytest.approx(0.6, rel=0.1)


def test_a_sampled_recording_explores_beyond_a_steady_log_unless_noise_is_0(tmp_path):
    steady = recorded(Aim, tmp_path / "log", lambda obs: obs / 20, 1000, epsilon=0.01)
    policy = train(orl.BC(lr=0.05), steady, tmp_path / "run", env=Aim, steps=100).policy

    def spread(name, **options):
        shots = recorded(Aim, tmp_path / name, policy, 300, greedy=False, **options)
        return np.concatenate([each.actions for each in shots]).std()

    assert spread("usual") > 2 * spread("own", noise=0)


def test_rounds_of_recording_and_retraining_improve(tmp_path):
    data, scores = timid_shots(), []
    for number in range(3):
        algorithm = orl.IQL(lr=3e-3, batch_size=128, decay_steps=300)
        result = train(algorithm, data, tmp_path / f"{number}", env=Aim, model=MODEL, steps=300)
        scores.append(result.metrics["return_mean"])
        data += recorded(Aim, tmp_path / f"log{number}", result.policy, 500, greedy=False)
    assert scores == sorted(scores) and scores[-1] > scores[0] + 0.05


def test_chunks_are_played_whole_online_and_the_finished_policy_keeps_its_play(tmp_path, log):
    for play in (1, 3):
        settings = BRIEF | {"online_steps": 300, "env": Home, "chunk": 3, "play": play}
        result = train(orl.FlowQ(euler_steps=2), log, tmp_path / f"{play}", **settings)
        assert result.policy._actor.play == play
    assert_same_weights(tmp_path / "1", tmp_path / "3")


def test_flowq_copies_all_of_the_log_and_only_the_better_part_of_its_play(tmp_path, log):
    seen = []

    class Looking(orl.FlowQ):
        def loss(self, nets, batch, step):
            terms = super().loss(nets, batch, step)
            is_better = terms["q"] > nets["value"](batch)
            seen.append(torch.stack([terms["policy_loss"] != 0, batch["is_play"], is_better]))
            return terms

    train(Looking(lr=1e-2), log, tmp_path, env=Home, chunk=3, model=MODEL, **BRIEF)
    is_copied, is_play, is_better = torch.cat(seen, 1)
    assert is_copied[~is_play].all() and not is_better[is_play].all()
    assert is_copied[is_play].tolist() == is_better[is_play].tolist()
