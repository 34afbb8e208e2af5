"""The options with which any table can be described."""

import base64
import json

import imagecodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import assert_same_episodes, dataset, random_episodes, step_rows, train, write_parquet
from PIL import Image

import offline_rl as orl
from offline_rl.connectors import FrameStack

RNG = np.random.default_rng(0)


def episodes(table, **options):
    return list(orl.read(pd.DataFrame(table), **options).episodes())


def test_an_id_and_an_order_of_several_columns():
    table = {"site": [1, 1, 11, 1], "run": [11, 11, 1, 11], "obs": [2, 0, 9, 1], "action": 0}
    table |= {"y": [2025, 2024, 2024, 2024], "m": [1, 11, 1, 12]}
    found = episodes(table, columns={"episode_id": ["site", "run"], "order_by": ["y", "m"]})
    assert [(e.id, e.obs.tolist()) for e in found] == [("1/11", [0, 1, 2]), ("11/1", [9])]


def test_a_wildcard_takes_no_column_that_has_another_role():
    table = {"j_10": [3.0], "j_2": [2.0], "j_goal": [7.0], "reward": [1.0], "note": [4.0]}
    for pattern, expected in {"j_*": [2, 3], "*": [2, 3, 4]}.items():
        (episode,) = episodes(table, columns={"obs": pattern, "action": "j_goal"})
        assert episode.obs.tolist() == [expected]


def test_a_minus_gives_a_column_s_opposite():
    table = {"age": [0, 1, 2], "obs": [2, 1, 0], "action": 0, "cost": [3, 2, 1], "on": [0, 1, 1]}
    (episode,) = episodes(table, columns={"order_by": "-age", "reward": "-cost", "done": "-on"})
    assert (episode.obs.tolist(), episode.rewards.tolist()) == ([0, 1, 2], [-1, -2, -3])
    assert episode.terminated


@pytest.mark.parametrize("action", [None, "late", "early"])
@pytest.mark.parametrize("reward", [None, "late", "early"])
def test_shifts_agree_with_a_loop(tmp_path, action, reward):
    stored = random_episodes(0, count=20)
    offsets = {None: 0, "late": 1, "early": -1}
    expected = []
    for episode in stored:
        is_late = "late" in (action, reward)
        steps = range(action == "early", len(episode) - is_late)
        has_final = is_late or len(episode.obs) > len(episode)
        rewards = [episode.rewards[t + offsets[reward]] * (t + offsets[reward] >= 0) for t in steps]
        shifted = {
            "obs": episode.obs[steps.start : steps.stop + has_final],
            "actions": np.array([episode.actions[t + offsets[action]] for t in steps]),
            "rewards": np.float32(rewards),
        }
        expected += [orl.Episode(**vars(episode) | shifted)] * bool(steps)
    dataset(stored).write(tmp_path / "ours")
    shift = {role: when for role, when in {"action": action, "reward": reward}.items() if when}
    data = orl.read(tmp_path / "ours", shift=shift)
    with orl.core.errors.muted():
        assert_same_episodes(data.episodes(), expected)


def customers(longest=12):
    lengths = np.resize([3, 7, longest], 30)
    month = np.concatenate([np.arange(n) for n in lengths])
    table = {"episode_id": np.repeat(np.arange(30), lengths), "obs": RNG.normal(size=len(month))}
    dates = [f"2024-{each + 1:02d}-01" for each in month]
    return pd.DataFrame(table | {"date": dates, "action": month % 2, "reward": 1.0})


@pytest.mark.parametrize("through", ["table", "parquet", "prepared"])
def test_a_question_about_ends_stops_only_the_jobs_that_it_affects(tmp_path, through):
    data = orl.read(customers())
    if through == "parquet":
        data.write(tmp_path / "copy")
        data = orl.read(tmp_path / "copy")
    elif through == "prepared":
        data = orl.prepare(data, tmp_path / "copy")
    assert len(list(data.episodes())) == 30
    assert train(orl.BC(), data, tmp_path / "bc").steps == 5
    for algorithm in (orl.IQL(), orl.MARWIL(), orl.Auto()):
        with pytest.raises(orl.DataError, match=r"20 of them terminated.* --ends terminated"):
            train(algorithm, data, tmp_path / type(algorithm).__name__)
    with pytest.raises(orl.DataError, match="--ends terminated"):
        data.write(tmp_path / "json", format="json")


def test_customers_who_reach_the_end_of_the_log_are_not_lost():
    found = episodes(customers(), ends="terminated")
    assert {(len(e), e.terminated, e.truncated) for e in found} == {
        (3, True, False), (7, True, False), (12, False, True),
    }  # fmt: skip


def test_customers_who_join_late_are_no_question():
    table = customers()
    months_left = table.groupby("episode_id").cumcount(ascending=False)
    table["date"] = [f"2024-{12 - each:02d}-01" for each in months_left]
    assert orl.inspect(orl.read(table))["warnings"] == []


def test_a_question_about_order_stops_only_a_policy_with_history(tmp_path):
    data = orl.read(customers().drop(columns="date").sample(frac=1, random_state=0))
    assert train(orl.BC(), data, tmp_path / "plain").steps == 5
    with pytest.raises(orl.DataError, match="--column order_by=@index"):
        train(orl.BC(), data, tmp_path / "stacked", connectors=[FrameStack(2)])


@pytest.mark.parametrize(
    ("lengths", "asks"),
    [([50] * 5, True), ([*range(10, 40), *[50] * 8], True), ([*range(5, 40)] * 30, False)],
)
def test_only_ends_that_pile_up_at_one_length_may_be_a_time_limit(lengths, asks):
    done = np.isin(np.arange(sum(lengths)), np.cumsum(lengths) - 1)
    table = pd.DataFrame({"obs": RNG.normal(size=len(done)), "action": 0, "done": done})
    assert ("--time-limit 50" in " ".join(orl.inspect(orl.read(table))["warnings"])) == asks


@pytest.mark.parametrize("leaked", ["offer", "margin", "last_offer"])
def test_a_policy_may_not_observe_its_own_action_or_reward(tmp_path, leaked):
    table = customers().rename(columns={"action": "offer", "reward": "margin", "obs": "age"})
    table["last_offer"] = table.offer
    columns = {"obs": ["age", leaked], "action": "offer", "reward": "margin"}
    with pytest.raises(orl.DataError, match=rf"(?s)'{leaked}' is part of 'obs'.* --column obs=age"):
        train(orl.BC(), orl.read(table, columns=columns), tmp_path)


def test_the_run_saves_how_its_data_was_described(tmp_path, cli):
    table = customers().drop(columns="date").rename(columns={"reward": "cost"})
    table[::-1].to_csv(tmp_path / "a.csv", index=False)
    flags = "--newest-first --column reward=-cost --ends terminated --shift reward=early"
    data = ("--data", tmp_path / "a.csv")
    cli("train", "iql", *data, *flags.split(), "--steps", 1, "--out", tmp_path / "run")
    _, out, error = cli("evaluate", tmp_path / "run", *data, "--fqe-updates", 0, "--json")
    assert all(flag in error for flag in flags.split())
    assert json.loads(out)["data_return"]["value"] == pytest.approx(-(2 + 6 + 11) / 3)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shown_by", ["a final observation", "flags", "smoothness", "nothing"])
def test_arrays_with_an_axis_of_episodes(tmp_path, axis, shown_by):
    obs = RNG.normal(size=(5, 7, 3)) + (shown_by == "smoothness") * 9 * RNG.normal(size=(5, 1, 3))
    obs = obs if shown_by == "a final observation" else obs[:, :-1]
    arrays = {"obs": obs, "actions": RNG.normal(size=(5, 6, 2)), "rewards": RNG.random((5, 6))}
    if shown_by == "flags":
        arrays["terminated"] = np.tile(np.arange(6) == 5, (5, 1))
    stored = {name: array.swapaxes(1, axis) for name, array in arrays.items()}
    np.savez(tmp_path / "a.npz", **stored)
    options = {}
    if shown_by == "nothing":
        with pytest.raises(orl.DataError, match=f"gives 5 episodes.*, add --time-axis {axis}"):
            list(orl.read(tmp_path).episodes())
        options = {"time_axis": axis}
    for data in (orl.read(tmp_path, **options), orl.from_arrays(**stored, **options)):
        assert [episode.obs.tolist() for episode in data.episodes()] == obs.tolist()


def test_episodes_along_an_axis_are_cut_to_their_lengths(tmp_path):
    ones = np.ones((3, 6, 2))
    np.savez(tmp_path / "a.npz", obs=ones, actions=ones, lengths=[2, 6, 4])
    assert list(map(len, orl.read(tmp_path).episodes())) == [2, 6, 4]


@pytest.fixture
def frames(tmp_path):
    (tmp_path / "log/IMG").mkdir(parents=True)
    pixels = RNG.integers(255, size=(6, 36, 36, 3), dtype=np.uint8)
    for number, frame in enumerate(pixels):
        for ending in ("png", "bmp"):
            Image.fromarray(frame).save(tmp_path / f"log/IMG/{number}.{ending}")
    return pixels


def picture_log(tmp_path, cell):
    table = {"episode": [0, 0, 0, 1, 1, 1], "obs": map(cell, range(6)), "action": [0, 1] * 3}
    pd.DataFrame(table).to_csv(tmp_path / "log/steps.csv", index=False)
    return tmp_path / "log/steps.csv"


@pytest.mark.parametrize("form", ["IMG/{}.png", " IMG/{}.bmp", "C:\\drive\\IMG\\{}.png", "base64"])
def test_a_column_of_paths_gives_pictures(tmp_path, frames, form):
    def in_base64(number):
        return base64.b64encode(imagecodecs.png_encode(frames[number])).decode()

    file = picture_log(tmp_path, in_base64 if form == "base64" else form.format)
    for path in (file, file.parent):
        found = np.concatenate([episode.obs for episode in orl.read(path).episodes()])
        np.testing.assert_array_equal(found, frames)


def test_a_path_reaches_no_picture_outside_the_folder_that_is_named(tmp_path, frames):
    (tmp_path / "log/IMG").rename(tmp_path / "IMG")
    for form in ("../IMG/{}.png", f"{tmp_path}/IMG/{{}}.png"):
        file = picture_log(tmp_path, form.format)
        with pytest.raises(orl.DataError, match=r"line 2 .* column 'obs'.* --pictures FOLDER"):
            list(orl.read(file).episodes())
        assert len(list(orl.read(file, pictures=tmp_path).episodes())) == 2


def test_a_policy_takes_a_picture_s_path_as_it_was_logged(tmp_path, frames, monkeypatch):
    file = picture_log(tmp_path, "IMG/{}.png".format)
    policy = train(orl.BC(), orl.read(file), tmp_path / "run").policy
    monkeypatch.chdir(file.parent)
    expected = policy.act(frames).tolist()
    assert [policy.act(f"IMG/{number}.png") for number in range(6)] == expected
    assert policy.predict(file)["action"].to_pylist() == expected


def test_names_of_other_files_are_not_learned_as_labels():
    table = {"obs": ["scans/1.npy", "scans/2.npy"], "action": [0, 1]}
    with pytest.raises(orl.DataError, match=r"names of files.* --kind obs=category"):
        episodes(table)
    assert len(episodes(table, kinds={"obs": "category"})[0]) == 2


def test_a_policy_takes_lists_and_printed_cells_as_they_were_logged(tmp_path):
    rows = [
        {"seen": f"[{n % 3}. 1.]", "about": json.dumps({"kind": "ab"[n % 2]})} for n in range(12)
    ]
    table = pd.DataFrame(rows).assign(action=np.arange(12) % 2)
    data = orl.read(table, columns={"obs": ["seen", "about"]})
    policy = train(orl.BC(lr=0.02), data, tmp_path, steps=60).policy
    assert [policy.act(row) for row in rows] == policy.act(rows).tolist() == [0, 1] * 6


def test_codes_keep_their_leading_zeros(tmp_path):
    (tmp_path / "a.csv").write_text("episode,obs,action\n07,1,012\n007,2,12\n")
    found = [(e.id, e.actions.tolist()) for e in orl.read(tmp_path).episodes()]
    assert found == [("07", ["012"]), ("007", ["12"])]


def test_a_word_that_is_spelt_in_two_ways_is_one_label_and_a_code_is_not():
    actions = ["call", "Call ", "call", "b4", "B4"]
    loader = orl.batches(orl.from_arrays(np.zeros(5), actions), batch_size=5)
    assert loader.labels["action"] == ["B4", "b4", "call"]
    assert sorted(next(loader)["action"].tolist()) == [0, 1, 2, 2, 2]


def test_an_unused_column_is_read_only_when_it_is_asked_for(tmp_path, monkeypatch):
    rows = [row | {"depth": [row["action"]] * 4} for row in step_rows(random_episodes(0))]
    data = orl.read(write_parquet(tmp_path / "a.parquet", rows))
    assert "depth" in data._source.reading.unread and "depth" in data._source.reading.extras
    batch = next(orl.batches(data, columns=["depth"]))
    assert (batch["depth"] == batch["action"][:, None]).all()


@pytest.mark.parametrize("ending", ["parquet", "jsonl"])
def test_many_small_files_are_read_in_bundles_and_keep_their_places(tmp_path, ending):
    stored = random_episodes(0, count=200, final=True)

    def save(number, rows):
        (folder := tmp_path / f"episode_id={number}").mkdir(exist_ok=True)
        table = pa.Table.from_pylist(rows).drop_columns("episode_id")
        if ending == "jsonl":
            (folder / "a.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
        else:
            write_parquet(folder / "a.parquet", table.to_pylist())

    for number, episode in enumerate(stored):
        save(number, step_rows([episode]))
    data = orl.read(tmp_path)
    assert_same_episodes(data.episodes(), stored)
    assert len(data._source.partitions) < 40
    for fault, place in {None: "column 'reward'", np.inf: "holds NaN or infinity"}.items():
        rows = step_rows([stored[70]])
        save(70, [*rows[:-1], rows[-1] | {"reward": fault}])
        try:
            message = orl.inspect(orl.read(tmp_path))["warnings"][0]
        except orl.DataError as error:
            message = str(error)
        assert f"episode_id=70/a.{ending}" in message and f" {len(rows)}" in message
        assert place in message


@pytest.mark.parametrize("ending", ["", ".bz2", ".xz"])
@pytest.mark.parametrize("header", [True, False])
def test_columns_by_position_and_a_reward_in_parts(tmp_path, ending, header):
    rows = pd.DataFrame([[0, 1, 2, 3], [0.5, 0, 4, -1]])
    rows.to_csv(tmp_path / f"a.csv{ending}", header=header, index=False)
    columns = {"obs": "0", "action": "1", "reward": ["2", "3"]}
    (episode,) = orl.read(tmp_path, columns=columns).episodes()
    assert (episode.obs.tolist(), episode.rewards.tolist()) == ([0, 0.5], [5, 3])


def test_next_values_of_all_observed_columns_are_the_next_observation():
    table = {"s0": [1.0, 2], "s1": [3.0, 4], "next_s0": [2.0, 7], "next_s1": [4.0, 8], "action": 0}
    (episode,) = episodes(table, columns={"obs": "s*"})
    assert episode.obs.tolist() == [[1, 3], [2, 4], [7, 8]]


def test_rows_that_nothing_marks_may_be_single_decisions(tmp_path):
    table = customers().drop(columns=["episode_id", "date"])
    with pytest.raises(orl.DataError, match=r"220 episodes.* --time-limit 1"):
        train(orl.IQL(), orl.read(table), tmp_path)


def test_floats_that_are_always_one_or_minus_one_are_choices():
    data = orl.from_arrays(np.arange(4.0), [-1.0, 1, 1, -1])
    assert orl.inspect(data)["spaces"]["action"].startswith("Discrete")


def test_an_observation_of_text_that_never_repeats_is_refused(tmp_path):
    data = orl.from_arrays([f"board {number} x" for number in range(20)], np.arange(20) % 2)
    with pytest.raises(orl.DataError, match="text that never repeats"):
        train(orl.BC(), data, tmp_path)


def test_ids_that_differ_only_in_spelling_are_asked_about():
    table = {"episode": ["Zoë", "ZOË.", " Zoë "], "obs": [0, 1, 2], "action": 0}
    with pytest.raises(orl.DataError, match="--kind episode=name"):
        episodes(table)
    assert list(map(len, episodes(table, kinds={"episode": "name"}))) == [3]
    assert list(map(len, episodes(table, kinds={"episode": "category"}))) == [2, 1]


def test_an_accountant_s_negative_numbers():
    table = {"obs": [0, 1, 2], "action": 0, "reward": ["(1,200.50)", "12-", "3"]}
    assert episodes(table)[0].rewards.tolist() == [-1200.5, -12, 3]


def test_an_order_may_have_every_part_of_a_date_and_a_time():
    times = pd.Timestamp("2024-12-31 23:59:56") + pd.to_timedelta(np.arange(8), "s")
    parts = ["year", "month", "day", "hour", "minute", "second"]
    table = pd.DataFrame({name: getattr(times, name) for name in parts})
    table = table.assign(obs=np.arange(8.0), action=[0, 1] * 4, episode_id=0)
    (episode,) = orl.read(table.sample(frac=1, random_state=0), columns={"order_by": parts})
    assert episode.obs.ravel().tolist() == list(range(8))


@pytest.mark.parametrize(("parts", "total"), [([True, True], 2), (np.uint8([200, 100]), 300)])
def test_the_parts_of_a_reward_are_added_as_numbers(parts, total):
    table = pd.DataFrame({"obs": [0.0, 1], "action": [0, 1], "a": parts[0], "b": parts[1]})
    (episode,) = orl.read(table.assign(episode_id=0), columns={"reward": ["a", "b"]})
    assert episode.rewards.tolist() == [total, total]


def test_a_time_limit_counts_steps_where_rows_come_late():
    table = pd.DataFrame({"obs": [0.0, 1, 2, 3, 4] * 3, "action": [0, 1, 2, 1, 2] * 3})
    data = orl.read(table, time_limit=4, shift={"action": "late"})
    assert [each.obs.ravel().tolist() for each in data] == [[0, 1, 2, 3, 4]] * 3
    assert all(each.truncated for each in data)


def test_a_length_for_each_step_is_not_that_of_an_episode():
    obs, length = np.random.default_rng(0).normal(size=(2, 5, 7))
    data = orl.from_arrays(
        obs[..., None], obs[..., None] ** 2, obs, extras={"length": length}, time_axis=1
    )
    np.testing.assert_array_equal([each.extras["length"] for each in data], length)


def test_episodes_with_picture_paths_can_be_counted(tmp_path):
    from PIL import Image

    for number in range(4):
        Image.fromarray(np.full((8, 8, 3), number, np.uint8)).save(tmp_path / f"{number}.png")
    table = pd.DataFrame({"obs": [f"{number}.png" for number in range(4)], "action": [0, 1] * 2})
    table.to_csv(tmp_path / "log.csv", index=False)
    assert len(orl.read(tmp_path / "log.csv", time_limit=2)) == 2
