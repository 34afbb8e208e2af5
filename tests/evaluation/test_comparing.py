"""`compare`, on problems whose true values are known."""

import json
import re

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, cartpole_expert, train
from problems import CHOICES, RULES, SKILL, by_name, decisions, logs

import offline_rl as orl
from offline_rl.evaluation import segments
from offline_rl.evaluation.interval_plot import Axis


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("runs"), np.random.default_rng(0)
    obs = np.column_stack([rng.choice([-1.0, 1.0], 400), 3 * rng.normal(size=400)])
    for name in ("match", "one"):
        data = orl.from_arrays(
            obs, np.take(CHOICES[name], obs[:, 0] > 0), episode_id=np.arange(400)
        )
        train(orl.BC(lr=0.03), data, folder / name, steps=60, checkpoint_every=30)
    return folder


@pytest.mark.parametrize(
    ("episodes", "length", "probabilities", "gamma", "method"),
    [
        (1600, 1, True, 1, "doubly robust"),
        (1600, 1, False, 1, "doubly robust"),
        (2400, 3, True, 0.9, "doubly robust"),
        (200, 20, False, 1, "fitted Q"),
        (100, 50, False, 0.9, "fitted Q"),
    ],
)
def test_values_come_close_to_the_truth_and_in_its_order(
    runs, episodes, length, probabilities, gamma, method
):
    players = RULES | {"match": runs / "match", "random": "random"}
    result = orl.compare(players, logs(0, episodes, length, probabilities), gamma=gamma)
    assert result["policies"][0]["method"] == method and not result["warnings"]
    assert [result["policies"][rank]["name"] for rank in (0, -1)] == ["match", "oppose"]
    most = sum(gamma**t for t in range(length))
    for each in result["policies"]:
        assert each["value"] == pytest.approx(SKILL.get(each["name"], 0.5) * most, abs=0.12 * most)
    assert result["verdict"].startswith("match is the best. It is better than the logged behaviour")


def test_one_policy_is_judged_as_it_is_among_others_and_cannot_be_told_from_itself(runs):
    data = logs(0, 300, 2)
    result = orl.compare([runs / "one", RULES["one"]], data)
    assert result["differences"][0]["verdict"] == "cannot tell"
    alone = orl.evaluate_offline(runs / "one", data)
    for key in ("value", "low", "high", "over_logged"):
        assert alone[key] == result["policies"][0][key]


def test_the_unit_of_the_rewards_only_scales_the_result():
    (episode,) = logs(0, 1, 1200).episodes()
    ends = []
    for unit in (0.001, 1000):
        ids = np.arange(1200) // 12
        data = orl.from_arrays(episode.obs, episode.actions, unit * episode.rewards, episode_id=ids)
        result = orl.evaluate_offline(RULES["match"], data)
        ends.append([result[end] / unit for end in ("low", "value", "high")])
    assert ends[0] == pytest.approx(ends[1], rel=0.01)


@pytest.fixture(scope="module")
def offers(tmp_path_factory):
    """A gift gains 2 in the north, and loses 1 in the south."""
    rng, file = np.random.default_rng(0), tmp_path_factory.mktemp("offers") / "log.csv"
    is_north, is_gift = rng.random((2, 2000)) < 0.5
    table = {
        "region": np.where(is_north, "<b>north", "south"),
        "age": rng.uniform(20, 80, 2000),
        "offer": np.where(is_gift, "gift", "none"),
        "margin": 5 + is_gift * np.where(is_north, 2, -1) + rng.normal(size=2000),
        "done": 1,
    }
    pd.DataFrame(table).to_csv(file, index=False)
    return file


def test_rules_are_compared_by_segment_from_the_command_line(offers, tmp_path, cli):
    rules, page = tmp_path / "rules.py", tmp_path / "page.html"
    rules.write_text("def north(obs): return 'none' if obs['region'] == 'south' else 'gift'")
    reading = ["--column=obs=region,age", "--column=action=offer", "--column=reward=margin"]
    players = ["always:gift", f"{rules}:north", "always:bribe"]
    options = ["--data", offers, *reading, "--by=region"]
    code, out, _ = cli("compare", *players, *options, "--json", "--report", page)
    result = json.loads(out)
    assert code == 0 and result["outcome"] == "margin per decision"
    assert [each["value"] for each in result["policies"]] == pytest.approx([6, 5.5, None], abs=0.1)
    gifts = {each["segment"]: by_name(each)["always:gift"] for each in result["segments"]}
    verdicts = {name: each["over_logged"]["verdict"] for name, each in gifts.items()}
    assert verdicts == {"<b>north": "better", "south": "worse"}
    text = page.read_text()
    assert "region: &lt;b&gt;north" in text and "never tries" in text
    headings = ["Against the log", "By region", "What each policy would change", "Data"]
    assert re.findall("<h2>(.*?)</h2>", text) == headings

    code, out, _ = cli("compare", "always:bribe", *options[:-1], "--by=age", "--fqe-updates=5")
    assert code == 0 and out.count("(25% of the data)") == 4
    assert "No estimate for always:bribe: the log never tries its actions, and has only '" in out
    assert "Choose among: 'region', 'age'" in cli("compare", "random", *options, "--by=town")[2]


def test_a_function_s_bad_action_is_shown_with_its_place():
    with pytest.raises(orl.UserError, match=r"(?s)broken: .*index 0.*gave None"):
        orl.compare({"broken": lambda obs: None}, logs(0, 20, 1))


def test_one_wide_interval_does_not_flatten_the_others():
    ends = [(1, 2, 3), (-1, 0.5, 2), (-900, 20, 1000)]
    estimates = [dict(zip(("low", "value", "high"), each, strict=True)) for each in ends]
    axis = Axis(estimates, are_differences=True)
    assert axis.percent(3) - axis.percent(1) > 20 and 0 in axis.ticks


def test_the_axis_reaches_a_wide_interval_that_is_a_clear_gain():
    ends = [(-34, -10, 13), (40, 177, 315), (155, 349, 543)]
    estimates = [dict(zip(("low", "value", "high"), each, strict=True)) for each in ends]
    axis = Axis(estimates, are_differences=True)
    assert 0 < axis.percent(-34) < axis.percent(177) < axis.percent(349) < 100


def test_a_logged_action_that_a_policy_lacks_is_one_that_it_never_takes(tmp_path):
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(size=(1500, 1)), rng.choice(["a", "b", "c"], 1500)
    rewards = (actions == "b") + 5.0 * (actions == "c")
    data = orl.from_arrays(obs, list(actions), rewards, episode_id=np.arange(1500))
    others = orl.from_arrays(obs[:50] + 1, ["b"] * 49 + ["a"], episode_id=np.arange(50))
    policy = train(orl.BC(lr=0.03), others, tmp_path, steps=30, holdout=0).policy
    (entry,) = orl.compare([policy], data)["policies"]
    assert entry["name"] == "policy 1" and entry["value"] == pytest.approx(1, abs=0.1)
    assert entry["over_logged"]["verdict"] == "worse"


def test_a_cut_episode_s_last_reward_counts():
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(300), rng.integers(4, 12, 300))
    is_last = np.append(np.diff(ids), 1)
    obs, actions = rng.normal(size=(len(ids), 2)), rng.integers(2, size=len(ids))
    result = orl.compare([RULES["one"]], orl.from_arrays(obs, actions, is_last, episode_id=ids))
    assert result["method"] == "fitted Q"
    assert result["policies"][0]["value"] == pytest.approx(1, abs=0.05)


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
    data = decisions(obs, actions, rewards)
    fresh, training = data.split(0.5)
    for name, alpha in {"cloning": 0, "climbing": 20}.items():
        train(orl.TD3BC(alpha=alpha, lr=5e-3, batch_size=64), training, tmp_path / name, steps=400)
    result = orl.compare([tmp_path / "cloning", tmp_path / "climbing"], fresh)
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
        # Good episodes are long, and an estimate needs more than a few.
        more = {"steps": 10_000} if name == "good" else {}
        orl.record("CartPole-v1", folder / "logs" / name, **play | more, seed=7)
    return folder


def test_from_logs_alone_cartpole_policies_come_in_their_true_order(
    cartpole_runs, cli, monkeypatch
):
    monkeypatch.chdir(cartpole_runs)
    folders = ["logs/good", "logs/middling", "logs/poor"]
    code, out, _ = cli("compare", "middling", "good", "poor", "--data", *folders, "--json")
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


def test_functions_and_random_play_are_played_on_the_same_seeds_as_runs(cli):
    players = {"random": "random", "expert": cartpole_expert}
    expert, random = orl.compare(players, env="CartPole-v1", episodes=5)["policies"]
    assert expert["value"] == 500 and 10 < random["value"] < 60
    assert orl.evaluate("random", "CartPole-v1", episodes=5)["return_mean"] == random["value"]
    played = json.loads(cli("evaluate", "always:0", "--env", "CartPole-v1", "--json")[1])
    assert 8 < played["return_mean"] < 11
    with pytest.raises(orl.UserError, match=r"gave 7, but the environment takes Discrete\(2\)"):
        orl.evaluate(lambda obs: 7, "CartPole-v1")


def test_the_log_s_baseline_counts_all_its_episodes_in_the_environment_s_units():
    lengths = np.array([500] * 7 + [9, 10, 11])
    ids = np.repeat(np.arange(10), lengths)
    fell = (np.diff(ids, append=-1) != 0) & (lengths[ids] < 500)
    arrays = np.zeros((len(ids), 4)), ids % 2
    for unit, baseline in {1: lengths.mean(), 100: None}.items():
        data = orl.from_arrays(*arrays, np.full(len(ids), unit), episode_id=ids, terminated=fell)
        result = orl.compare("random", data, env="CartPole-v1", episodes=3)
        assert (result["logged"] and result["logged"]["value"]) == baseline
    assert "other units" in result["notes"][0]


def test_atari_scores_are_clipped_beside_a_log_of_clipped_rewards():
    def game():
        return gym.wrappers.TimeLimit(orl.make_env("ALE/Asterix-v5"), 200)

    ids = np.arange(400) // 200
    data = orl.from_arrays(np.zeros((400, 1)), ids, np.arange(400) % 50 == 0, episode_id=ids)
    result = orl.compare("random", data, env=game, episodes=2)
    # Each of the game's first rewards is 50.
    score = orl.evaluate("random", game, episodes=2)["return_mean"]
    assert result["policies"][0]["value"] == score / 50 > 0 and "clipped" in result["outcome"]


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
    iql = orl.IQL(decay_steps=600)
    policies = {
        "cloned": train(orl.BC(), old, tmp_path / "bc", steps=100, model=model).policy,
        "learned": train(iql, old, tmp_path / "iql", steps=600, model=model).policy,
    }
    truth = {name: retention.margin_a_customer(p.act, 2000, 2) for name, p in policies.items()}
    assert truth["learned"] > 1.3 * truth["cloned"]
    result = orl.compare(policies, new)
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
    assert headings == ["Against the log", "What each policy would change", "Data", "Training"]


def test_what_is_missing_is_said(runs, cli):
    assert "share no environment" in cli("compare", runs / "one")[2]
    assert "--gamma is for comparing on --data" in cli("compare", runs / "one", "--gamma=0.5")[2]
    with pytest.raises(orl.UserError, match="needs its rewards"):
        orl.compare([runs / "one"], orl.from_arrays(np.zeros((4, 2)), [0, 1, 0, 1]))
    with pytest.raises(orl.UserError, match="one: The policy needs 'obs'"):
        orl.compare([runs / "one"], orl.from_arrays(np.zeros((2, 5)), [0, 1], [1, 1]))


@pytest.mark.parametrize(
    ("values", "count"),
    [(20240101 + np.arange(9) % 3, 3), (1.7e9 + np.arange(20), 4), (1 + np.arange(20) * 1e-9, 4)],
)
def test_segments_of_close_numbers_stay_apart(values, count):
    masks = segments.of(values)
    assert len(masks) == count and (sum(masks.values()) == 1).all()
