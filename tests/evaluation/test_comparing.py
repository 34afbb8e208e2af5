"""`compare`, on problems whose true values are known."""

import json
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, cartpole_expert, train

import offline_rl as orl
from offline_rl.evaluation.intervals import Sample

GAMMA = 0.9
# What each policy does where the observation is -1, and where it is 1.
RULES = {"match": (0, 1), "zero": (0, 0), "one": (1, 1), "oppose": (1, 0)}
# The share of steps in which its action matches the observation, which earns 1.
SKILL = {"match": 1, "zero": 0.5, "one": 0.5, "oppose": 0}


def logs(seed, episodes, length, probabilities=True, lean=0.65):
    """The logger matches with the chance `lean`. Rewards are noisy, and episodes are cut."""
    rng, steps = np.random.default_rng(seed), episodes * length
    sign = rng.choice([-1.0, 1.0], steps)
    matches = rng.random(steps) < lean
    return orl.from_arrays(
        np.column_stack([sign, rng.normal(size=steps)]),
        ((sign > 0) == matches).astype(int),
        matches + rng.normal(size=steps),
        episode_id=np.arange(steps) // length,
        extras={"action_prob": np.where(matches, lean, 1 - lean)} if probabilities else {},
    )


def true_value(skill, length):
    return skill * sum(GAMMA**t for t in range(length))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("runs"), np.random.default_rng(0)
    obs = np.column_stack([rng.choice([-1.0, 1.0], 400), 3 * rng.normal(size=400)])
    for name, rule in RULES.items():
        data = orl.from_arrays(obs, np.take(rule, obs[:, 0] > 0), episode_id=np.arange(400))
        train(orl.BC(lr=0.03), data, folder / name, steps=60, checkpoint_every=30)
    return folder


@pytest.fixture(scope="module")
def policies(runs):
    return {name: orl.load_policy(runs / name) for name in RULES}


def trials(policies, count, episodes, length, probabilities):
    """How often intervals cover the truth, and how often equals are called different."""
    chosen = {name: policies[name] for name in ("match", "zero", "one")}
    covered, told_apart, methods = [], [], set()
    for seed in range(count):
        with warnings.catch_warnings(action="ignore"):
            result = orl.compare(chosen, logs(seed, episodes, length, probabilities), gamma=GAMMA)
        methods.add(result["method"])
        gaps = {}
        for each in result["differences"]:
            pair = each["first"], each["second"]
            gaps[frozenset(pair)] = each, SKILL[pair[0]] - SKILL[pair[1]]
        for each in result["policies"]:
            gaps[each["name"]] = each["over_logged"], SKILL[each["name"]] - 0.65
        covered.append(
            [e["low"] <= true_value(gap, length) <= e["high"] for e, gap in gaps.values()]
        )
        told_apart.append(gaps[frozenset(["zero", "one"])][0]["verdict"] != "cannot tell")
    return float(np.mean(covered)), float(np.mean(told_apart)), methods


PROBLEMS = {
    "bandit": (400, 1, True, "doubly robust"),
    "bandit with a behaviour model": (400, 1, False, "doubly robust"),
    "three steps": (600, 3, True, "doubly robust"),
    "ten steps": (100, 10, False, "fitted Q"),
}


@pytest.mark.slow
@pytest.mark.parametrize("problem", PROBLEMS)
def test_over_200_trials_intervals_cover_the_truth_and_equals_are_not_told_apart(policies, problem):
    *settings, method = PROBLEMS[problem]
    covered, told_apart, methods = trials(policies, 200, *settings)
    print(f"{problem}: covered {covered:.1%}, equals told apart {told_apart:.1%}")
    assert covered >= 0.88 and told_apart <= 0.1 and methods == {method}


@pytest.mark.parametrize("problem", PROBLEMS)
def test_values_come_close_to_the_truth_and_in_its_order(policies, problem):
    episodes, length, probabilities, method = PROBLEMS[problem]
    with warnings.catch_warnings(action="ignore"):
        result = orl.compare(policies, logs(0, 4 * episodes, length, probabilities), gamma=GAMMA)
    assert result["method"] == method
    assert [result["policies"][rank]["name"] for rank in (0, -1)] == ["match", "oppose"]
    for each in result["policies"]:
        truth = true_value(SKILL[each["name"]], length)
        assert each["value"] == pytest.approx(truth, abs=0.12 * true_value(1, length))
    assert result["verdict"].startswith("match is the best. It is better than the logged behaviour")
    is_fitted = method == "doubly robust" and not probabilities
    assert len(result["warnings"]) == is_fitted
    assert all("behaviour model was fitted" in message for message in result["warnings"])


def test_intervals_of_samples():
    first, second = Sample(np.array([1.0, 2, 3, 4, 5, 9])), Sample(np.array([0.0, 1, 2, 3, 4, 8]))
    # Student's t at 97.5% with five degrees of freedom is 2.5706.
    assert first.margin == pytest.approx(2.5706 * np.sqrt(8 / 6), rel=2e-3)
    assert first.minus(second) == {"value": 1, "low": 1, "high": 1}
    assert first.minus(second, paired=False)["low"] == pytest.approx(1 - 2**0.5 * first.margin)
    assert Sample(first.values, are_refits=True).margin == pytest.approx(6**0.5 * first.margin)


def test_a_policy_cannot_be_told_from_itself_nor_any_on_a_few_episodes(runs, policies):
    result = orl.compare([runs / "one", runs / "one"], logs(0, 300, 1))
    assert result["differences"][0]["verdict"] == "cannot tell"
    with pytest.warns(orl.OfflineRLWarning, match="With 1 episodes.* --time-limit 1"):
        result = orl.compare(policies, logs(0, 1, 50), gamma=0.5)
    assert {each["verdict"] for each in result["differences"]} == {"cannot tell"}


def test_it_warns_of_actions_that_the_log_seldom_shows_and_says_where_they_are(policies):
    chosen = {name: policies[name] for name in ("match", "one")}
    with pytest.warns(orl.OfflineRLWarning, match=r"In \d\d% of the steps, one takes an action"):
        result = orl.compare(chosen, logs(0, 2000, 1, lean=0.999))
    assert len(result["warnings"]) == 1
    (found,) = (each["departures"] for each in result["policies"] if each["name"] == "one")
    share = pytest.approx(0.5, abs=0.05)
    assert found["switches"] == [{"action": "action", "logged": 0, "policy": 1, "share": share}]


@pytest.mark.parametrize("is_tiny", [False, True])
def test_it_warns_of_episodes_that_a_policy_trained_on_and_of_no_others(tmp_path, is_tiny):
    def episodes(seed):
        """In the tiny problem, new episodes are often alike to old ones by chance."""
        rng = np.random.default_rng(seed)
        obs = rng.integers(2, size=(400, 1)) if is_tiny else rng.normal(size=(400, 1))
        return orl.from_arrays(obs, *rng.integers(2, size=(2, 400)), episode_id=np.arange(400))

    seen, unseen = episodes(0).split(0.5)
    train(orl.BC(), seen, tmp_path / "run", holdout=0)
    for data, share in [(seen, "100%"), (unseen, None), (episodes(1), None)]:
        with warnings.catch_warnings(action="ignore"):
            found = " ".join(orl.compare(tmp_path / "run", data)["warnings"])
        assert re.findall(r"trained on about (\d+%)", found) == ([share] if share else [])


def test_a_logged_action_that_a_policy_lacks_is_one_that_it_never_takes(tmp_path):
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(size=(1500, 1)), rng.choice(["a", "b", "c"], 1500)
    rewards = (actions == "b") + 5.0 * (actions == "c")
    data = orl.from_arrays(obs, list(actions), rewards, episode_id=np.arange(1500))
    others = orl.from_arrays(obs[:50] + 1, ["b"] * 49 + ["a"], episode_id=np.arange(50))
    policy = train(orl.BC(lr=0.03), others, tmp_path, steps=30, holdout=0).policy
    with warnings.catch_warnings(action="ignore"):
        (entry,) = orl.compare([policy], data)["policies"]
    assert entry["name"] == "policy 1" and entry["value"] == pytest.approx(1, abs=0.1)
    assert entry["over_logged"]["verdict"] == "worse"


def test_a_cut_episode_s_last_reward_counts(policies):
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(300), rng.integers(4, 12, 300))
    is_last = np.append(np.diff(ids), 1)
    obs, actions = rng.normal(size=(len(ids), 2)), rng.integers(2, size=len(ids))
    result = orl.compare([policies["one"]], orl.from_arrays(obs, actions, is_last, episode_id=ids))
    assert result["method"] == "fitted Q"
    assert result["policies"][0]["value"] == pytest.approx(result["logged"]["value"], rel=0.1)


def test_the_log_may_range_wider_than_a_policy(tmp_path):
    rng = np.random.default_rng(0)
    obs, actions = rng.uniform(-1, 1, (2, 1000, 1))
    narrow = orl.from_arrays(obs[:200] + 1, 0.5 + rng.random((200, 1)) ** 8 / 2)
    policy = train(orl.BC(lr=0.03), narrow, tmp_path, steps=60).policy
    data = orl.from_arrays(obs, actions, actions[:, 0], episode_id=np.arange(1000))
    (entry,) = orl.compare([policy], data)["policies"]
    assert entry["value"] == pytest.approx(policy.act(obs).mean(), abs=0.05)


def test_policies_that_observe_other_columns_each_get_their_own(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(1500, 3)), columns=["age", "noise", "spend"])
    table = table.assign(episode=table.index, action=(table["spend"] > 0).astype(int))
    for name in ("noise", "spend"):
        data = orl.read(table[:500], columns={"obs": ["age", name]})
        train(orl.BC(lr=0.03), data, tmp_path / name, steps=60)
    logged = table[500:].assign(action=rng.integers(2, size=1000), action_prob=0.5)
    logged.assign(reward=1.0 * (logged["action"] == (logged["spend"] > 0))).to_csv(
        tmp_path / "a.csv", index=False
    )
    data = orl.read(tmp_path / "a.csv", columns={"obs": ["age", "noise"]})
    best, other = orl.compare([tmp_path / "noise", tmp_path / "spend"], data)["policies"]
    assert best["name"].endswith("spend")
    assert (best["value"], other["value"]) == pytest.approx((1, 0.5), abs=0.07)


def test_deterministic_policies_of_continuous_actions(tmp_path):
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(size=(2, 1500, 1))
    rewards = -((actions - obs) ** 2)[:, 0]
    data = orl.from_arrays(obs, actions, rewards, terminated=np.ones(1500, bool))
    fresh, training = data.split(0.5)
    for name, alpha in {"cloning": 0, "climbing": 20}.items():
        train(orl.TD3BC(alpha=alpha, lr=5e-3, batch_size=64), training, tmp_path / name, steps=400)
    result = orl.compare([tmp_path / "cloning", tmp_path / "climbing"], fresh, fqe_updates=400)
    best, worst = result["policies"]
    assert best["name"].endswith("climbing") and result["method"] == "fitted Q"
    assert worst["value"] == pytest.approx(-1, abs=0.3) and best["value"] > -0.4
    alone = orl.evaluate_offline(tmp_path / "climbing", fresh, fqe_updates=100)
    assert "nll" not in alone and list(alone["estimates"]) == ["fqe"]


@pytest.fixture(scope="module")
def cartpole_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cartpole")
    players = {
        "poor": lambda obs: int(obs[2] < 0),
        "middling": lambda obs: int(obs[2] > 0),
        "good": cartpole_expert,
    }
    for name, player in players.items():
        play = {"policy": player, "epsilon": 0.3, "steps": 3000}
        data = orl.record("CartPole-v1", folder / f"{name}-data", **play)
        train(orl.BC(lr=0.01), data, folder / name, steps=300, env="CartPole-v1", eval_episodes=1)
        orl.record("CartPole-v1", folder / "logs" / name, **play, seed=7)
    return folder


def test_from_logs_alone_cartpole_policies_come_in_their_true_order(
    cartpole_runs, cli, monkeypatch
):
    monkeypatch.chdir(cartpole_runs)
    code, out, _ = cli(
        "compare", "middling", "good", "poor", "--data", "logs", "--fqe-updates=2000", "--json"
    )
    assert code == 0
    assert [each["name"] for each in json.loads(out)["policies"]] == ["good", "middling", "poor"]


def test_in_an_environment_the_seeds_are_shared_and_the_report_has_a_clip(cartpole_runs, tmp_path):
    runs = {name: cartpole_runs / name for name in ("poor", "middling")}
    data = orl.read(cartpole_runs / "logs" / "good")
    result = orl.compare(runs, data, env="CartPole-v1", episodes=5, report=tmp_path / "a.html")
    returns = [orl.evaluate(runs[name], episodes=5)["returns"] for name in ("middling", "poor")]
    (difference,) = result["differences"]
    assert difference["value"] == pytest.approx(np.mean(np.subtract(*returns)))
    assert "middling is the best. It is worse than the logged behaviour" in result["verdict"]
    assert "data:image/gif;base64," in (tmp_path / "a.html").read_text()
    assert orl.compare(runs, episodes=5)["policies"][0]["value"] == np.mean(returns[0])


def test_on_the_business_example_policies_come_in_their_true_order(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tuned_examples")
    import retention
    from retention_iql import COLUMNS

    for name, seed in {"old": 0, "new": 1}.items():
        retention.write_log(tmp_path / f"{name}.csv", 3000, seed)
    old, new = (
        orl.read(tmp_path / f"{n}.csv", columns=COLUMNS, fill="mean") for n in ("old", "new")
    )
    model = orl.Model(hidden=(64, 64))
    iql = orl.IQL(gamma=0.9, reward_scale=0.05, decay_steps=600)
    policies = {
        "cloned": train(orl.BC(), old, tmp_path / "bc", steps=100, model=model).policy,
        "learned": train(iql, old, tmp_path / "iql", steps=600, model=model).policy,
    }
    truth = {name: retention.margin_a_customer(p.act, 2000, 2) for name, p in policies.items()}
    assert truth["learned"] > 1.3 * truth["cloned"]
    result = orl.compare(policies, new, gamma=1)
    assert result["verdict"].startswith("learned is the best. It is better than the logged")
    for each in result["policies"]:
        assert each["value"] == pytest.approx(truth[each["name"]], rel=0.15)


def test_the_command_ranks_checkpoints_and_its_page_keeps_names_as_text(runs, tmp_path, cli):
    logs(0, 300, 1).write(tmp_path / "logs")
    hostile = tmp_path / "<script>alert(1)<&"
    hostile.symlink_to(runs / "match")
    page = tmp_path / "page.html"
    code, out, _ = cli(
        "compare", hostile, "--data", tmp_path / "logs", "--checkpoints", "--report", page
    )
    assert code == 0 and "cannot tell it from" in out and "step-00000030" in out
    text = page.read_text()
    assert (
        "<script" not in text
        and "&lt;script&gt;" in text
        and "http" not in re.sub('base64,[^"]*|http-equiv', "", text)
    )
    headings = re.findall("<h2>(.*?)</h2>", text)
    assert headings == ["Training", "Estimates", "Departures from the log", "Data"]


def test_what_is_missing_is_said(runs, cli):
    assert "share no environment" in cli("compare", runs / "one")[2]
    assert "--gamma is for comparing on --data" in cli("compare", runs / "one", "--gamma=0.5")[2]
    with pytest.raises(orl.UserError, match="needs its rewards"):
        orl.compare([runs / "one"], orl.from_arrays(np.zeros((4, 2)), [0, 1, 0, 1]))
    with pytest.raises(orl.UserError, match="one: The policy needs 'obs'"):
        orl.compare([runs / "one"], orl.from_arrays(np.zeros((2, 5)), [0, 1], [1, 1]))
