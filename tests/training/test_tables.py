"""Labels, missing values and column names, from the table to the exported policy."""

import json
import re
import warnings

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import assert_same_weights, saved_tensors, train

import offline_rl as orl
from offline_rl.data.stats import DatasetStats
from offline_rl.loader.holdout import Holdout

COLUMNS = {"episode_id": "customer", "obs": ["plan", "spend", "since"], "action": "offer"}
ROWS = [
    {"plan": "basic", "spend": 5.0, "since": "2020-01-01"},
    {"plan": "gold", "spend": 5.0, "since": "2020-01-01"},
    {"plan": "gold", "spend": None, "since": "2023-01-01"},
]
OFFERS = ["wait", "call", "gift"]


def customers(count=600):
    """The offer follows from the plan, unless the spend is missing."""
    rng = np.random.default_rng(0)
    plan = rng.choice(["basic", "gold"], count)
    spend = np.where(rng.random(count) < 0.3, np.nan, rng.normal(5, 1, count))
    offer = np.where(np.isnan(spend), "gift", np.where(plan == "gold", "call", "wait"))
    since = rng.choice(["2020-01-01", "2023-01-01"], count)
    columns = {"plan": plan, "spend": spend, "since": since, "offer": offer, "reward": 1.0}
    return pd.DataFrame({"customer": np.arange(count) // 6} | columns)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    customers().to_csv(folder / "log.csv", index=False)
    data = orl.read(folder / "log.csv", columns=COLUMNS, fill="mean")
    train(orl.BC(lr=0.01), data, folder / "run", steps=150)
    return folder / "run"


def test_act_takes_values_by_name_and_gives_labels(run):
    policy = orl.load_policy(run)
    assert [policy.act(row) for row in ROWS] == OFFERS
    frame = pd.DataFrame(ROWS)[["since", "spend", "plan"]].assign(other=1)
    frame["since"] = pd.to_datetime(frame["since"])
    assert policy.act(frame).tolist() == policy.act(ROWS).tolist() == OFFERS
    assert policy.act(frame.iloc[2]) == "gift"
    with pytest.warns(orl.OfflineRLWarning, match="'plan' is 'silver', a label that .* never saw"):
        assert policy.act(ROWS[0] | {"plan": "silver"}) in OFFERS
    with pytest.raises(orl.UserError, match="spend"):
        policy.act({"plan": "gold", "since": "2020-01-01"})


def test_a_vector_is_taken_by_its_names_also_after_converting(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 2)), columns=["a", "b"])
    frame = frame.assign(action=(frame.a > 0) * 1, episode=np.arange(400))
    orl.read(frame, columns={"obs": ["a", "b"]}).write(tmp_path / "data")
    policy = train(orl.BC(lr=0.01), orl.read(tmp_path / "data"), tmp_path / "run", steps=60).policy
    assert policy.act(pd.DataFrame({"b": [-2, 2], "a": [2, -2]})).tolist() == [1, 0]
    assert policy.act({"b": -2, "a": 2}) == policy.act([2, -2]) == 1
    with pytest.raises(orl.UserError, match=r"\['a'\] are missing"):
        policy.act({"b": 1})
    with pytest.raises(orl.DataError, match="--column obs=a,b"):
        orl.evaluate_offline(policy, orl.read(frame, columns={"obs": ["b", "a"]}))


def test_exports_give_the_same_labels_and_their_probabilities(run, tmp_path):
    signature = orl.export(run, tmp_path / "a.onnx", probabilities=True)
    assert signature["labels"] == {"obs/plan": ["basic", "gold"], "action": sorted(OFFERS)}
    seconds = np.float32([pd.Timestamp(row["since"]).timestamp() for row in ROWS])
    inputs = {"obs/spend": np.float32([5, 5, np.nan]), "obs/since": seconds}
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    offers, chances = session.run(None, inputs | {"obs/plan": np.array(["basic", "gold", "gold"])})
    assert offers.tolist() == OFFERS == [sorted(OFFERS)[code] for code in chances.argmax(1)]
    np.testing.assert_allclose(chances.sum(1), 1, rtol=1e-5)

    names = orl.export(run, tmp_path / "a.pt2")["inputs"]
    tensors = [torch.tensor((inputs | {"obs/plan": np.array([0, 1, 1])})[name]) for name in names]
    (codes,) = torch.export.load(tmp_path / "a.pt2").module()(*tensors)
    assert [sorted(OFFERS)[code] for code in codes] == OFFERS


def test_evaluate_and_resume_need_no_flags_again(run, tmp_path, cli):
    customers(60).to_csv(tmp_path / "new.csv")
    data = "--data", tmp_path / "new.csv"
    _, out, error = cli("evaluate", run, *data, "--fqe-updates", 0, "--json")
    assert json.loads(out)["accuracy"] == 1 and "--column obs=plan,spend,since" in error
    read = orl.read(run.parent / "log.csv", columns=COLUMNS, fill="mean")
    train(orl.BC(), read, tmp_path / "whole", steps=4)
    train(orl.BC(), read, tmp_path / "halves", steps=2)
    assert cli("train", "--out", tmp_path / "halves", "--resume", "--steps", 4)[0] == 0
    assert_same_weights(tmp_path / "whole", tmp_path / "halves")
    assert cli("train", "--out", tmp_path / "halves", "--resume", "--steps", 5, *data)[0] == 0


def test_fills_come_from_the_training_episodes_alone(tmp_path):
    count = 20
    data = orl.from_arrays(
        [*range(count - 1), None], np.zeros(count, int), episode_id=np.arange(count), fill="mean"
    )
    train(orl.BC(batch_size=4), data, tmp_path / "run", holdout=0.25, steps=1)
    (fill,) = [v for name, v in saved_tensors(tmp_path / "run").items() if name.endswith(".fill")]
    source = data._source
    holdout = Holdout.choose(source, DatasetStats.of(source.sample, {}, fills=True), {}, 0.25)
    seen = holdout.training_side(source.sample).columns["obs"]
    assert len(seen) == 15 and fill.item() == pytest.approx(np.nanmean(seen))


@pytest.mark.parametrize("with_next", [False, True])
@pytest.mark.parametrize("format", ["pt2", "onnx"])
def test_text_that_only_one_row_has_is_saved_nowhere(tmp_path, cli, format, with_next):
    plans = ["basic", "gold"] * 49 + ["PRIVATE note", "PRIVATE remark"]
    table = pd.DataFrame({"obs.plan": plans, "obs.email": [f"{n}@PRIVATE" for n in range(100)]})
    if with_next:
        table = table.join(table.add_prefix("next_"))
    data = orl.read(table.assign(action=np.arange(100) % 2, done=True))
    orl.inspect(data, report=tmp_path / "report.html")
    policy = train(orl.BC(lr=0.02), data, tmp_path / "run", steps=60).policy
    signature = orl.export(policy, tmp_path / f"policy.{format}")
    assert signature["labels"] == {"obs/plan": ["basic", "gold"], "obs/email": []}
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert [file.name for file in files if b"PRIVATE" in file.read_bytes()] == []
    rows = {"plan": ["basic", "gold"], "email": ["new", "1@PRIVATE"]}
    with warnings.catch_warnings(action="error"):
        assert policy.act(rows).tolist() == policy.act({"plan": rows["plan"]}).tolist() == [0, 1]
    if format == "onnx":
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        inputs = {f"obs/{name}": np.array(texts, object) for name, texts in rows.items()}
        assert session.run(None, inputs)[0].tolist() == [0, 1]


def test_a_label_in_another_case_or_with_spaces_is_that_label(run):
    policy = orl.load_policy(run)
    rows = [ROWS[0] | {"plan": " BASIC"}, ROWS[1] | {"plan": "Gold "}]
    assert policy.act(rows).tolist() == policy.predict(rows)["action"].to_pylist() == OFFERS[:2]


def test_a_misspelt_key_and_columns_of_other_names_are_refused(run, tmp_path):
    misspelt = {"plan_name": "gold", "spend": 5.0, "since": "2020-01-01"}
    with pytest.raises(orl.UserError, match=r"needs 'obs/plan', the column 'plan'.*plan_name"):
        orl.load_policy(run).act(misspelt)
    table = pd.DataFrame({"age": [0.5, 1.5], "spend": 2.5, "action": [0, 1], "done": True})
    for columns, others in ((["age", "spend"], ["a", "b"]), ("age", ["spend"])):
        data = orl.read(table, columns={"obs": columns})
        policy = train(orl.BC(), data, tmp_path / others[0]).policy
        with pytest.raises(orl.UserError, match=r"\['age'.*\] are missing"):
            policy.act(pd.DataFrame(1.0, range(2), others))


def test_a_label_that_never_varied_need_not_be_given(tmp_path):
    obs = {"x": np.linspace(0, 1, 20), "task": ["push"] * 20}
    policy = train(orl.BC(), orl.from_arrays(obs, obs["x"]), tmp_path).policy
    assert policy.act({"x": 0.3}) == policy.act({"x": 0.3, "task": "push"})


@pytest.mark.parametrize(
    "choices",
    [[4101, 4102, 900_412], [4101.0, 4102.0, 20007.0], [1, 2, 5], np.eye(3), [[70], [9000], [3]]],
    ids=["ids", "float ids", "small gaps", "one-hot", "wrapped ids"],
)
@pytest.mark.parametrize("algorithm", [orl.BC(lr=0.02), orl.CQL(lr=0.02)], ids=["bc", "cql"])
def test_actions_stay_what_they_are(tmp_path, choices, algorithm):
    choices, state = np.array(choices), np.arange(300) % 3
    data = orl.from_arrays(state, choices[state], np.ones(300), terminated=np.ones(300))
    untrained = train(algorithm, data, tmp_path / "a", steps=1).policy
    sampled = untrained.act(state, greedy=False)
    np.testing.assert_array_equal(np.unique(sampled, axis=0), np.unique(choices, axis=0))
    policy = train(algorithm, data, tmp_path / "b", steps=40).policy
    np.testing.assert_array_equal(policy.act(np.arange(3)), choices)
    if isinstance(algorithm, orl.BC):
        orl.export(policy, tmp_path / "a.pt2")
        exported = torch.export.load(tmp_path / "a.pt2").module()(torch.arange(3))
        np.testing.assert_array_equal(exported[0], choices)


def test_the_action_space_can_be_overruled(tmp_path):
    state = np.arange(90) % 3
    amounts = orl.from_arrays(state, state * 5)
    policy = train(orl.BC(), amounts, tmp_path / "a", action_space="continuous").policy
    assert isinstance(policy.act(1), float) and "Box(0, 10" in repr(policy)
    prices = orl.from_arrays(state, np.array([0.99, 1.49, 2.5])[state])
    policy = train(orl.BC(), prices, tmp_path / "b", action_space="discrete").policy
    assert set(policy.act(state, greedy=False)) == {0.99, 1.49, 2.5}


def test_batches_give_codes_and_flag_what_was_missing():
    obs = {"plan": ["b", "a", None], "spend": [1.0, None, 3.0]}
    loader = orl.batches(orl.from_arrays(obs, [0, 1, 2], fill="mean"))
    (batch,) = list(loader)
    order = batch["action"].argsort()
    assert [loader.labels["obs/plan"][code] for code in batch["obs"]["plan"][order]] == [
        "b",
        "a",
        "",
    ]
    assert batch["obs"]["spend"][order].tolist() == [[1, 0], [2, 1], [3, 0]]


def test_an_action_that_the_policy_lacks_is_refused_by_its_place(run):
    data = orl.read(customers(6).assign(offer="bribe"), columns=COLUMNS, fill="mean")
    with pytest.raises(orl.DataError, match=r"row 0 .* no such action"):
        orl.evaluate_offline(run, data)


def test_whole_amounts_beside_labels_are_numbers(tmp_path):
    frame = customers(60).assign(age=np.arange(60) + 20)
    data = orl.read(frame, columns=COLUMNS | {"obs": ["plan", "age"]})
    policy = train(orl.BC(), data, tmp_path / "a").policy
    assert "NormalizeLongTails(column='obs/age')" in repr(policy)
    assert policy.act(next(frame.itertuples())) in OFFERS
    data = orl.read(frame, columns=COLUMNS | {"obs": "age"}, kinds={"age": "number"})
    assert "OneHot" not in repr(train(orl.BC(), data, tmp_path / "b").policy)


class Signposts(gym.Env):
    """The observation says in words which action pays."""

    observation_space = gym.spaces.Dict(sign=gym.spaces.Text(9), noise=gym.spaces.Box(0, 1, (1,)))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        self.obs = {"sign": ["left", "right"][self.side], "noise": np.float32([0.5])}
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.side), True, False, {}


@pytest.mark.parametrize(
    "settings", [{}, {"stream": True, "model": "gru"}], ids=["plain", "streamed"]
)
def test_text_goes_from_a_recording_to_play(tmp_path, settings):
    data = orl.record(
        Signposts, tmp_path / "a", policy=lambda obs: obs["sign"] == "right", steps=200
    )
    result = train(orl.BC(lr=0.02), data, tmp_path / "run", env=Signposts, steps=30, **settings)
    assert result.metrics["return_mean"] == 1 and result.metrics["val_accuracy"] == 1


def test_a_report_lists_labels_as_text_and_lossy_formats_refuse_them(tmp_path):
    data = orl.from_arrays({"<i>": ["a", "A "]}, ["<b>", "x"])
    found = orl.inspect(data, report=tmp_path / "a.html")
    assert found["spaces"]["action"] == "one of '<b>', 'x'"
    assert not re.search("<[bi]>", (tmp_path / "a.html").read_text())
    for format in ("json", "tfrecord"):
        with pytest.raises(orl.UserError, match="'action' is text"):
            data.write(tmp_path / format, format)


@pytest.mark.ray
def test_labels_are_coded_on_ray_as_they_are_here(run, tmp_path):
    for engine in ("local", "ray"):
        data = orl.read(run.parent / "log.csv", columns=COLUMNS, fill="mean", engine=engine)
        train(orl.BC(), data, tmp_path / engine)
    assert_same_weights(tmp_path / "local", tmp_path / "ray")
