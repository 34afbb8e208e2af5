"""Ordinary logs that have more than one plausible reading."""

import datetime
import json

import numpy as np
import pyarrow as pa
import pytest
from helpers import joined, write_parquet

import offline_rl as orl
from offline_rl.data.formats.tfrecord import framing, tf_example


def lengths(data):
    return [len(episode) for episode in data.episodes()]


def saved(path, text):
    path.write_text(text if isinstance(text, str) else "\n".join(map(json.dumps, text)))
    return path


def shard(path, examples):
    with path.open("wb") as stream:
        for example in examples:
            framing.write(stream, tf_example.serialize(example))
    return path


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_selection_holds_for_a_job_that_does_not_read_the_bad_column(tmp_path):
    rewards = [np.nan, 9, 0, 9, 0]
    rows = [{"episode": n, "obs": [n], "action": n, "reward": r} for n, r in enumerate(rewards)]
    best = orl.read(write_parquet(tmp_path / "a.parquet", rows), skip_bad=True).top(0.5)
    assert sorted(joined(orl.batches(best))["action"]) == [1, 3]


@pytest.mark.parametrize("index", ["t", "unnamed"])
@pytest.mark.parametrize("names", [(0, 1), ("left", "right")])
def test_environments_that_take_turns_are_kept_apart(tmp_path, index, names):
    rows = [
        f"{name},{t % 3},{10 * number + t},0,{t % 3 == 2}"
        for t in range(6)
        for number, name in enumerate(names)
    ]
    file = saved(tmp_path / "a.csv", "\n".join([f"Env ID,{index},obs,action,done", *rows]))
    found = [episode.obs.tolist() for episode in orl.read(file).episodes()]
    assert found == [[0, 1, 2], [10, 11, 12], [3, 4, 5], [13, 14, 15]]


def test_turns_with_no_known_column_for_them_are_refused(tmp_path):
    rows = [{"lane": n, "t": t, "obs": [n, t], "action": 0} for t in range(6) for n in range(2)]
    file = saved(tmp_path / "a.json", rows)
    with pytest.raises(orl.DataError, match=r"(?s)line 4: 't' repeats.* env_id=lane"):
        lengths(orl.read(file))
    assert lengths(orl.read(file, columns={"env_id": "lane"})) == [6, 6]


def test_demonstrations_without_rewards_are_episodes(tmp_path):
    rows = [{"episode": n, "obs": np.eye(5).tolist(), "actions": [0] * (4 + n)} for n in range(2)]
    assert lengths(orl.read(saved(tmp_path / "a.json", rows[:1]))) == [4]
    assert lengths(orl.read(write_parquet(tmp_path / "a.parquet", rows[1:]))) == [5]
    assert lengths(orl.read(saved(tmp_path / "b.json", [rows[1] | {"t": 0}]))) == [1]


def test_a_tfrecord_of_steps_is_not_taken_for_rl_unplugged(tmp_path):
    step = {"observations": np.array([1.0, 2.0]), "actions": 1, "rewards": 2.0, "discounts": 1.0}
    (episode,) = orl.read(shard(tmp_path / "a", [step, step | {"discounts": 0.0}])).episodes()
    assert (episode.obs.shape, episode.rewards.sum(), episode.terminated) == ((2, 2), 4, True)
    step = {"observation": 1.0, "action": 1, "reward": 2.0, "discount": 1.0, "step_type": 1}
    with pytest.raises(orl.DataError, match=r"record 1: .* to_steps"):
        lengths(orl.read(shard(tmp_path / "b", [step])))


@pytest.mark.parametrize(
    ("file", "option"),
    [
        ("a.csv", {"split": "test"}),
        ("a.csv", {"policy": "nobody"}),
        ("ours", {"policy": "nobody"}),
        ("ours", {"columns": {"obs": "nonsense"}}),
        ("a.csv", {"ray_options": {"iter_batches_kwargs": {"local_shuffle_buffer_size": 9}}}),
    ],
)
def test_an_option_that_cannot_apply_is_refused(tmp_path, file, option):
    orl.read(saved(tmp_path / "a.csv", "t,obs,action\n0,1,0")).write(tmp_path / "ours")
    with pytest.raises(orl.UserError, match=r"Leave (it )?out"):
        lengths(orl.read(tmp_path / file, **option))


def test_ids_that_look_like_equal_floats_stay_apart(tmp_path):
    file = saved(tmp_path / "a.csv", "episode,obs,action\n1.1,0,0\n1.10,1,0")
    assert [episode.id for episode in orl.read(file).episodes()] == ["1.1", "1.10"]


def test_a_table_with_no_boundaries_says_that_it_is_one_episode(tmp_path):
    file = saved(tmp_path / "a.csv", "obs,action,stop\n0,0,1\n1,0,1")
    assert lengths(orl.read(file)) == [2]
    assert orl.inspect(orl.read(file))["reading"]["ends"] == ["with its file or record"]
    assert lengths(orl.read(file, columns={"done": "stop"})) == [1, 1]


def test_flags_may_be_logged_only_where_they_are_set(tmp_path):
    step = {"obs": [0.0, 1.0], "action": 0, "reward": 1}
    end = step | {"done": True}
    assert lengths(orl.read(saved(tmp_path / "a.json", [step, end, step, step, end]))) == [2, 3]
    with pytest.raises(orl.DataError, match="line 2, column 'done'"):
        lengths(orl.read(saved(tmp_path / "b.json", [step | {"done": False}, step, end])))
    text = "obs,action,done,info.TimeLimit.truncated\n0,0,0,\n1,0,1,True\n2,0,1,False\n3,0,1,"
    episodes = orl.read(saved(tmp_path / "c.csv", text)).episodes()
    assert [episode.terminated for episode in episodes] == [False, True, True]


def test_an_extra_array_does_not_cut_episodes():
    with pytest.raises(orl.UserError, match="'discount' would be read as"):
        orl.from_arrays(np.zeros(2), [0, 1], extras={"discount": [0, 0.1]})


def test_dates_and_times_ride_along(tmp_path):
    row = {"t": 0, "obs": 0, "action": 0, "day": datetime.date(1970, 1, 3), "at": datetime.time(1)}
    schema = pa.Table.from_pylist([row]).schema.set(4, pa.field("at", pa.time32("ms")))
    (episode,) = orl.read(write_parquet(tmp_path / "a.parquet", [row], schema)).episodes()
    assert (episode.extras["day"], episode.extras["at"]) == (2, 3_600_000)


def test_another_program_s_parts_are_not_overwritten(tmp_path):
    write_parquet(tmp_path / "part-0.parquet", [{"t": 0, "obs": 0, "action": 0}])
    with pytest.raises(orl.UserError, match="did not write"):
        orl.read(tmp_path).write(tmp_path, overwrite=True)


def test_an_episode_s_total_is_not_given_to_each_step(tmp_path):
    row = {"episode": 0, "obs": [[0], [1]], "actions": [0, 1], "rewards": [1, 2], "reward": 3}
    file = saved(tmp_path / "a.json", [row])
    with pytest.raises(orl.DataError, match="2 values of 'reward'"):
        lengths(orl.read(file))
    (episode,) = orl.read(file, columns={"reward": "rewards"}).episodes()
    assert episode.rewards.tolist() == [1, 2]


def test_a_record_of_several_steps_with_no_id_is_an_episode(tmp_path):
    rows = [{"obs": [[0, 1]] * n, "actions": [0] * n, "rewards": [1] * n} for n in (3, 1, 2, 2)]
    for file in (saved(tmp_path / "a.json", rows), write_parquet(tmp_path / "a.parquet", rows)):
        assert lengths(orl.read(file)) == [3, 1, 2, 2]
        assert lengths(orl.read(file, episode_ids="global")) == [8]
    wrapped = [rows[1] | {"done": [t == 2]} for t in range(5)]
    assert lengths(orl.read(saved(tmp_path / "b.json", wrapped))) == [3, 2]


def test_a_regular_clock_shows_its_gaps_and_an_irregular_one_does_not(tmp_path):
    ticks = np.delete(np.arange(30) * 0.02, [10, 11])
    assert lengths(orl.from_arrays(ticks, np.zeros(28), t=ticks)) == [10, 18]
    assert lengths(orl.from_arrays(ticks, np.zeros(28), t=ticks**2)) == [28]


def test_an_end_flag_that_the_id_and_the_index_contradict_is_reported(tmp_path):
    file = saved(tmp_path / "a.csv", "episode,t,obs,action,discount\n0,0,0,0,0\n0,1,1,0,0.9")
    with pytest.raises(orl.DataError, match="line 3: 'episode' goes on after 'discount'"):
        lengths(orl.read(file))
    assert lengths(orl.read(file, columns={"env_id": "episode"})) == [1, 1]
    assert lengths(orl.read(file, columns={"rebate": "discount"})) == [2]


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"t": ["day", "hour"]}, "'hour'.*empty"), ({"reward": []}, "a name or a list for 'reward'")],
)
def test_an_empty_choice_of_columns_gets_one_clear_error(columns, message):
    days = ["2024-01-01", "2024-01-02"]
    table = pa.table({"obs": [1.0, 2.0], "action": [0, 1], "day": days, "hour": [None, None]})
    with pytest.raises(orl.DataError, match=message):
        list(orl.read(table, columns=columns).episodes())
