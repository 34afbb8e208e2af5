"""`predict`, against `act` over each episode."""

import csv
import dataclasses
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import dataset, random_episodes, step_rows, train, without, write_parquet

import offline_rl as orl
from offline_rl.connectors import FrameStack, PrevActionReward

LSTM = orl.Model(hidden=(8,), memory="lstm", memory_size=8)


def continuous(episodes):
    rng = np.random.default_rng(0)
    return [dataclasses.replace(e, actions=rng.normal(size=(len(e), 2))) for e in episodes]


def acted(policy, episodes):
    """By episode id and step."""
    actions = {}
    for episode in episodes:
        policy.reset()
        actions |= {(episode.id, t): policy.act(episode.obs[t]) for t in range(len(episode))}
    return actions


def shuffled(rows):
    return list(np.random.default_rng(0).permutation(rows))


@pytest.mark.parametrize(
    "settings",
    [{}, {"connectors": [FrameStack(3)]}, {"model": LSTM}, {"chunk": 4, "play": 3}],
    ids=["plain", "stacked", "recurrent", "chunks"],
)
@pytest.mark.parametrize("form", ["arrow", "pandas", "parquet", "json", "episodes"])
def test_it_equals_act_on_shuffled_rows_with_no_action_or_reward(tmp_path, settings, form):
    episodes = continuous(random_episodes(0, count=12))
    policy = train(orl.BC(), dataset(episodes), tmp_path / "run", **settings).policy
    rows = shuffled(without(step_rows(episodes), "action", "reward", "next_obs"))
    given = {"arrow": pa.Table.from_pylist(rows), "pandas": pd.DataFrame(rows)}.get(form)
    if form == "parquet":
        write_parquet(tmp_path / "rows" / "a.parquet", rows[:20])
        given = write_parquet(tmp_path / "rows" / "b.parquet", rows[20:]).parent
    elif form == "json":
        (given := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    elif form == "episodes":
        dataset(episodes).write(given := tmp_path / "episodes")
        rows = step_rows(episodes)
    result = policy.predict(given)
    assert isinstance(result, pd.DataFrame if form == "pandas" else pa.Table)
    found = pa.table(result).to_pydict()
    keys = [(row["episode_id"], row["t"]) for row in rows]
    assert list(zip(found["episode_id"], found["t"], strict=True)) == keys and "obs" not in found
    expected = acted(policy, episodes)
    actions = np.column_stack([found["action_0"], found["action_1"]])
    np.testing.assert_allclose(actions, [expected[key] for key in keys], atol=1e-5)


def test_a_policy_that_reads_the_last_action_gets_the_logged_one(tmp_path):
    episodes = [dataclasses.replace(e, actions=e.actions % 3) for e in random_episodes(1, count=9)]
    data = dataset(episodes)
    policy = train(orl.BC(lr=0.05), data, tmp_path, connectors=[PrevActionReward()]).policy
    rows = without(step_rows(episodes), "next_obs")
    logged = [row["action"] for row in rows]
    for row in rows:
        if row["t"] == len(episodes[row["episode_id"]]) - 1:
            row.update(action=None, reward=None)
    result = policy.predict(pd.DataFrame(rows))
    assert result["logged_action"].isna().sum() == len(episodes)
    likelihoods = [result[f"probability_{action}"][row] for row, action in enumerate(logged)]
    nll = orl.evaluate_offline(policy, data, fqe_updates=0)["nll"]
    assert -np.log(likelihoods).mean() == pytest.approx(nll, abs=1e-5)

    with pytest.raises(orl.DataError, match="reads it at the next step"):
        policy.predict(pd.DataFrame(without(rows, "action")))
    rows[0]["action"] = None
    with pytest.raises(orl.DataError, match=r"row 0 .* reads it at the next step"):
        policy.predict(pd.DataFrame(rows))


def test_pictures(pong, tmp_path):
    model = orl.Model(convs=((4, 8, 8),), hidden=(8,))
    data = orl.read(pong / "episodes")
    policy = train(orl.BC(batch_size=8), data, tmp_path, model=model).policy
    expected = acted(policy, data.episodes())
    assert policy.predict(pong / "episodes")["action"].to_pylist() == list(expected.values())


COLUMNS = {
    "episode_id": "customer",
    "obs": ["plan", "spend"],
    "action": "offer",
    "reward": "margin",
}


def customers(count):
    rng = np.random.default_rng(0)
    return [
        {
            "customer": f"{number:04d}",
            "date": f"2024-{month:02d}-01",
            "plan": (plan := str(rng.choice(["basic", "007"]))),
            "spend": None if rng.random() < 0.2 else round(rng.normal(), 2),
            "offer": "call" if plan == "basic" else "=none",
            "margin": 1.5,
        }
        for number in range(count)
        for month in range(1, 5)
    ]


def write_csv(path, rows):
    pd.DataFrame(rows).to_csv(path, index=False)
    return path


@pytest.mark.parametrize("model", [orl.Model(hidden=(8,)), LSTM], ids=["plain", "recurrent"])
def test_a_business_table_through_the_command(tmp_path, cli, model):
    rows = customers(30)
    data = orl.read(
        write_csv(tmp_path / "log.csv", rows),
        columns=COLUMNS,
        kinds={"plan": "category"},
        fill="mean",
    )
    policy = train(orl.BC(lr=0.03), data, tmp_path / "run", model=model, steps=40).policy
    expected = {}
    for row in rows:
        if row["date"] == "2024-01-01":
            policy.reset()
        expected[row["customer"], row["date"]] = policy.act(row)
    new = shuffled(without(rows, "offer", "margin"))
    write_csv(tmp_path / "new.csv", new)
    arguments = "predict", tmp_path / "run", "--data", tmp_path / "new.csv", "--out"
    assert cli(*arguments, tmp_path / "out.parquet")[0] == 0
    found = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert list(found[0]) == ["customer", "date", "action", "probability_=none", "probability_call"]
    keys = [(row["customer"], row["date"]) for row in new]
    assert [(row["customer"], row["date"]) for row in found] == keys
    assert [row["action"] for row in found] == [expected[key] for key in keys]
    assert all((row["probability_call"] > 0.5) == (row["action"] == "call") for row in found)

    assert cli(*arguments, tmp_path / "out.csv")[0] == 0
    with (tmp_path / "out.csv").open() as stream:
        assert {row["action"] for row in csv.DictReader(stream)} == {"call", "'=none"}
    assert "already exists" in cli(*arguments, tmp_path / "out.csv")[2]
    assert "must end in" in cli(*arguments, tmp_path / "out.xlsx")[2]

    nameless = pd.DataFrame(without(new, "customer"))
    if model.memory:
        with pytest.raises(orl.DataError, match="--column episode_id=SOURCE"):
            policy.predict(nameless)
    else:
        assert list(policy.predict(nameless)["action"]) == [expected[key] for key in keys]


def test_one_row_with_gaps_an_unknown_label_and_an_index_of_its_own(tmp_path):
    data = orl.read(
        pd.DataFrame(customers(30)), columns=COLUMNS, kinds={"plan": "category"}, fill="mean"
    )
    policy = train(orl.BC(), data, tmp_path).policy
    frame = pd.DataFrame({"spend": [None], "plan": ["gold"], "action": ["old"]}, index=["x"])
    with pytest.warns(orl.OfflineRLWarning, match="'plan' is .*never saw"):
        result = policy.predict(frame)
        assert result.loc["x", "action"] == policy.act({"plan": "gold", "spend": None})
    assert result.loc["x", "logged_action"] == "old"
    assert policy.predict([{"plan": "basic", "spend": 1.0}]).num_rows == 1


def test_a_bad_row_is_named_or_left_without_an_action(tmp_path, policy):
    (tmp_path / "a.csv").write_text("id,obs_0,obs_1\n1,0.5,1\n2,oops,1\n3,1.5,1\n")
    with pytest.raises(orl.DataError, match=r"a\.csv, line 3"):
        policy.predict(tmp_path / "a.csv")
    with pytest.warns(orl.OfflineRLWarning):
        result = policy.predict(tmp_path / "a.csv", skip_bad=True).to_pydict()
    assert result["id"] == [1, 2, 3]
    assert [action is None for action in result["action"]] == [False, True, False]


def test_history_with_today_s_rows_in_a_file_of_their_own(tmp_path):
    episodes = continuous(random_episodes(0, count=6))
    policy = train(
        orl.BC(), dataset(episodes), tmp_path / "run", connectors=[PrevActionReward()]
    ).policy
    rows = without(step_rows(episodes), "next_obs")
    today = [row for row in rows if row["t"] == len(episodes[row["episode_id"]]) - 1]
    earlier = [row for row in rows if row not in today]
    write_parquet(tmp_path / "rows" / "a.parquet", earlier)
    write_parquet(tmp_path / "rows" / "b.parquet", without(today, "action", "reward"))
    expected = policy.predict(pa.Table.from_pylist(earlier + today))["action_1"]
    np.testing.assert_allclose(policy.predict(tmp_path / "rows")["action_1"], expected, atol=1e-6)


def test_the_run_s_reading_serves_other_kinds_of_file(tmp_path):
    lines = [f"c{n // 4};{14 + n % 4}/01/2024;{n % 4};{n % 7},5;{n % 2}" for n in range(40)]
    (tmp_path / "a.csv").write_text("\n".join(["who;date;month;spend;offer", *lines]))
    columns = {"episode_id": "who", "obs": "spend", "action": "offer"}
    rows = pd.DataFrame(
        {"who": "x", "date": [f"0{n}/02/2024" for n in (3, 2, 1)], "spend": [1.0, 5, 2]}
    )
    for name, order in {"by_date": {}, "by_month": {"t": "month"}}.items():
        data = orl.read(tmp_path / "a.csv", columns=columns | order, decimal=",")
        policy = train(orl.BC(), data, tmp_path / name, connectors=[FrameStack(2)]).policy
        found = policy.predict(rows.assign(month=[2, 1, 0]) if order else rows)["probability_1"]
        in_order = policy.predict(rows[::-1].assign(month=[0, 1, 2]))["probability_1"]
        np.testing.assert_allclose(found, in_order[::-1], atol=1e-6)


def test_rows_in_the_form_that_act_takes(tmp_path):
    obs = {"arm": np.random.default_rng(0).normal(size=(20, 2)), "grip": np.arange(20.0)}
    policy = train(orl.BC(), orl.from_arrays(obs, np.arange(20) % 3), tmp_path).policy
    row = {"arm": [0.5, 1.0], "grip": 2.0}
    assert policy.predict([row])["action"].to_pylist() == [policy.act(row)]


@pytest.mark.ray
def test_ray_gives_the_same(tmp_path):
    episodes = continuous(random_episodes(0, count=12))
    policy = train(orl.BC(), dataset(episodes), tmp_path / "run", model=LSTM).policy
    rows = shuffled(without(step_rows(episodes), "action", "reward"))
    for part in range(3):
        write_parquet(tmp_path / "rows" / f"{part}.parquet", rows[part::3])
    local, on_ray = (policy.predict(tmp_path / "rows", engine=each) for each in ("local", "ray"))
    pd.testing.assert_frame_equal(local.to_pandas(), on_ray.to_pandas(), atol=1e-5)


@pytest.mark.parametrize(
    ("option", "message"),
    [({"kinds": {"tpyo": "number"}}, "names 'tpyo'"), ({"decimal": ","}, "does not apply")],
)
def test_an_option_that_changes_nothing_is_refused(tmp_path, option, message):
    episodes = random_episodes(0, count=12)
    policy = train(orl.BC(), dataset(episodes), tmp_path / "run").policy
    rows = write_parquet(tmp_path / "rows.parquet", step_rows(episodes))
    with pytest.raises(orl.UserError, match=message):
        policy.predict(rows, **option)
