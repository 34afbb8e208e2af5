"""An estimate is given only where the data supports it."""

import numpy as np
import pandas as pd
import pytest
from helpers import train
from problems import RULES, by_name, decisions, logs

import offline_rl as orl

NO_ESTIMATE = {"value": None, "low": None, "high": None}


def is_withheld(entry, reason):
    has_no_verdict = entry["over_logged"] == NO_ESTIMATE | {"verdict": "cannot tell"}
    return has_no_verdict and entry.items() >= NO_ESTIMATE.items() and reason in entry["reason"]


def test_a_few_episodes_give_no_estimate():
    result = orl.compare(RULES, logs(0, 1, 50))
    assert all(is_withheld(each, "--time-limit 1") for each in result["policies"])
    assert result["verdict"].startswith("There is no estimate of total reward per episode")


def test_a_choice_that_the_log_never_tries_there_gives_no_estimate():
    result = orl.compare(
        {name: RULES[name] for name in ("one", "match")}, logs(0, 2000, 1, lean=0.999)
    )
    match, one = result["policies"]
    assert match["name"] == "match" and match["value"] == pytest.approx(1, abs=0.1)
    assert is_withheld(one, "an action that the log never tries there")
    share = pytest.approx(0.5, abs=0.05)
    assert one["departures"]["switches"] == [{"logged": 0, "policy": 1, "share": share}]
    assert one["departures"]["untried_share"] == share


def test_an_amount_beyond_the_log_s_ranks_below_one_that_is_shown_to_be_good():
    """More pays more as far as the log goes, so a model would put the overdose first."""
    rng = np.random.default_rng(0)
    doses = rng.uniform(0, 0.4, (2000, 1))
    data = decisions(rng.normal(size=(2000, 2)), doses, 10 * doses[:, 0] + rng.normal(size=2000))
    result = orl.compare({"overdose": lambda obs: 0.95, "high": lambda obs: 0.33}, data)
    high, overdose = result["policies"]
    assert high["low"] < 3.3 < high["high"] and high["over_logged"]["verdict"] == "better"
    assert is_withheld(overdose, "never tries")
    assert result["verdict"].endswith("The data cannot judge overdose.")


def test_leaving_the_log_counts_at_any_step():
    """The log never takes action 1 at the third of five steps, and tries both at the others."""
    rng = np.random.default_rng(0)
    t = np.arange(2000) % 5
    actions = rng.integers(2, size=2000) * (t != 2)
    data = orl.from_arrays(t * 1.0, actions, actions * 1.0, terminated=t == 4)
    rules = {"always": lambda obs: 1, "careful": lambda obs: int(obs != 2)}
    found = by_name(orl.compare(rules, data))
    assert is_withheld(found["always"], "never tries")
    assert found["careful"]["value"] == pytest.approx(4, abs=0.2)


def test_a_few_untried_actions_widen_the_interval_to_hold_whatever_they_earn():
    rng = np.random.default_rng(0)
    obs, actions = rng.random(3000), rng.integers(2, size=3000)
    data = decisions(obs, actions, 1.0 * (rng.random(3000) < 0.4 + 0.3 * actions))
    entry = orl.evaluate_offline(lambda obs: 2 if obs < 0.1 else 1, data)
    assert entry["low"] < 0.9 * 0.7 and 0.9 * 0.7 + 0.1 < entry["high"] < 0.85


def test_a_rate_stays_a_rate_though_one_episode_has_a_huge_weight_midway():
    rng = np.random.default_rng(0)
    stays = [*rng.integers(2, size=(1000, 2)), np.array([1] * 18 + [0])]
    is_last = np.concatenate([np.arange(len(each)) == len(each) - 1 for each in stays])
    steps = len(is_last)
    data = orl.from_arrays(
        rng.normal(size=steps),
        np.concatenate(stays),
        is_last * (rng.random(steps) < 0.78),
        terminated=is_last,
        extras={"action_prob": np.full(steps, 0.5)},
    )
    result = orl.evaluate_offline(lambda obs: 1, data)
    assert 0.6 < result["low"] < 0.78 < result["high"] < 0.95
    assert "at some step, only about" in result["left_out"]["dr"]


@pytest.mark.parametrize("is_tiny", [False, True])
def test_episodes_that_a_policy_trained_on_are_left_out_and_no_others(tmp_path, is_tiny):
    def episodes(seed):
        """In the tiny problem, new episodes are often alike to old ones by chance."""
        rng = np.random.default_rng(seed)
        obs = rng.integers(2, size=(400, 1)) if is_tiny else rng.normal(size=(400, 1))
        return orl.from_arrays(obs, *rng.integers(2, size=(2, 400)), episode_id=np.arange(400))

    seen, unseen = episodes(0).split(0.5)
    train(orl.BC(), seen, tmp_path, holdout=0)
    assert is_withheld(orl.compare(tmp_path, seen)["policies"][0], "trained on about 100%")
    for data in (unseen, episodes(1)):
        assert not orl.evaluate_offline(tmp_path, data, fqe_updates=0)["notes"]
    if not is_tiny:
        result = orl.compare(tmp_path, episodes(0))
        assert result["episodes"] == 200 and "trained on about 50%" in result["notes"][0]
        mean = np.mean([each.rewards.sum() for each in episodes(0).episodes()])
        assert result["logged"]["value"] == pytest.approx(mean)


def test_short_episodes_that_match_trained_ones_by_chance_are_kept(tmp_path):
    def episodes(seed):
        rng = np.random.default_rng(seed)
        return decisions(rng.integers(100_000, size=(2000, 1)), *rng.integers(2, size=(2, 2000)))

    train(orl.BC(), episodes(0), tmp_path, holdout=0)
    assert orl.evaluate_offline(tmp_path, episodes(1), fqe_updates=0)["episodes"] == 2000


@pytest.mark.parametrize("decides_offer", [True, False])
def test_a_confounder_is_named_and_other_unused_columns_are_not(decides_offer):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.normal(size=2000), "vip": rng.integers(2, size=2000)})
    is_gift = rng.random(2000) < 0.5 + decides_offer * 0.7 * (table["vip"] - 0.5)
    table = table.assign(
        offer=np.where(is_gift, "gift", "none"),
        margin=10 * table["vip"] - 2 * is_gift + rng.normal(size=2000),
        postage=is_gift * 3.5,
        done=1,
    )
    data = orl.read(table, columns={"obs": ["age"], "action": "offer", "reward": "margin"})
    gifts = {"gifts": lambda obs: "gift"}
    (entry,) = orl.compare(gifts, data)["policies"]
    if decides_offer:
        assert is_withheld(entry, "the unused column 'vip' predicts both")
        assert orl.compare(gifts, data, ignore="vip")["policies"][0]["value"] is not None
    else:
        assert entry["over_logged"]["low"] < -1 < entry["over_logged"]["high"] < 0
