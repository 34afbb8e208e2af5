"""A dataset is a sequence of episodes, which can be edited and looked at."""

import base64
import io
import re

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_episodes, dataset, random_episodes, step_rows, train, write_parquet
from PIL import Image

import offline_rl as orl
from offline_rl.connectors import Resize

EPISODES = random_episodes(0, count=12)


@pytest.fixture(params=["rows", "ours", "prepared", "episodes", "joined", "mapped"])
def data(request, tmp_path):
    if request.param == "rows":
        for part in range(3):
            rows = step_rows(EPISODES[4 * part : 4 * part + 4])
            write_parquet(tmp_path / f"data/{part}.parquet", rows)
    elif request.param == "ours":
        dataset(EPISODES).write(tmp_path / "data")
    elif request.param == "prepared":
        orl.prepare(dataset(EPISODES), tmp_path / "data")
    else:
        return {
            "episodes": orl.from_episodes(iter(EPISODES)),
            "joined": dataset(EPISODES[:5]) + orl.from_episodes(EPISODES[5:]),
            "mapped": dataset(EPISODES).map(lambda episode: episode),
        }[request.param]
    return orl.read(tmp_path / "data")


def test_it_counts_indexes_and_iterates_as_a_list_does(data):
    assert_same_episodes([data[7], data[0], data[-1]], [EPISODES[7], EPISODES[0], EPISODES[-1]])
    assert len(data) == 12
    assert_same_episodes(data, EPISODES)
    assert_same_episodes(data[3:9:2], EPISODES[3:9:2])
    assert_same_episodes([data[[2, 9, 10]][1]], [EPISODES[9]])
    summary = data.summary()
    assert_same_episodes(data[summary.length > 5], [each for each in EPISODES if len(each) > 5])
    for position in (12, -13):
        with pytest.raises(IndexError, match="dataset of 12"):
            data[position]


def test_indexing_reads_only_the_file_that_it_needs(tmp_path):
    for number in range(3):
        dataset(EPISODES[4 * number : 4 * number + 4]).write(tmp_path / str(number))
    data = orl.read(tmp_path)
    (tmp_path / "1/part-00000.parquet").unlink()
    assert len(data) == 12
    assert_same_episodes([data[9]], [EPISODES[9]])


@pytest.mark.parametrize("episode", EPISODES[:6])
def test_the_steps_of_an_episode_agree_with_a_loop(episode):
    for start in range(len(episode)):
        for stop in range(start + 1, len(episode) + 1):
            part = episode[start:stop]
            assert part.actions.tolist() == [episode.actions[t] for t in range(start, stop)]
            observed = [t for t in range(start, stop + 1) if t < len(episode.obs)]
            assert part.obs.tolist() == [episode.obs[t].tolist() for t in observed]
            assert part.terminated == (episode.terminated and stop == len(episode))
            assert part.first_step == start


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_map_drops_splits_and_relabels(tmp_path, engine):
    dataset(EPISODES).write(tmp_path / "data")

    def drop_and_split(episode):
        halves = [episode[:2], episode[2:]] * bool(episode.id % 3)
        return [half.replace(rewards=-half.rewards) for half in halves] or None

    edited = orl.read(tmp_path / "data", engine=engine).map(drop_and_split)
    expected = [half for each in EPISODES for half in drop_and_split(each) or () if len(half)]
    assert_same_episodes(edited.episodes(), expected)
    result = train(orl.MARWIL(), edited, tmp_path / "run")
    assert result.data["reward_sum"] == pytest.approx(sum(e.rewards.sum() for e in expected))


def test_map_is_lazy_and_names_the_episode_that_goes_wrong():
    data = dataset(EPISODES)
    mistakes = {
        "failed on episode 0: ZeroDivisionError": lambda episode: 1 / 0,
        "gave a ndarray for episode 0": lambda episode: episode.obs,
        "made of episode 0: expected": lambda e: e.replace(rewards=e.rewards[1:]),
        "has no 'reward'": lambda episode: episode.replace(reward=0),
    }
    for message, function in mistakes.items():
        edited = data.map(function)
        with pytest.raises(orl.UserError, match=message):
            len(edited)


def test_a_policy_takes_columns_by_name_only_if_map_left_them_as_they_were(tmp_path):
    table = pd.DataFrame({"a": np.arange(9.0), "b": 1.0, "action": np.arange(9) % 2})
    data = orl.read(table, columns={"obs": ["a", "b"]})
    trimmed = train(orl.BC(), data.map(lambda episode: episode[1:]), tmp_path / "a").policy
    assert trimmed.act({"b": 1, "a": 2}) == trimmed.act([2, 1])
    scaled = train(orl.BC(), data.map(lambda e: e.replace(obs=e.obs / 9)), tmp_path / "b").policy
    with pytest.raises(orl.UserError, match="needs 'obs'"):
        scaled.act({"b": 1, "a": 2})


def test_data_with_baked_connectors_is_not_mapped(tmp_path):
    data = dataset(random_episodes(0, shape=(40, 40)))
    with pytest.raises(orl.UserError, match="Map the data first"):
        orl.prepare(data, tmp_path, connectors=[Resize(36)]).map(lambda episode: episode)


def test_a_table_of_steps_reads_back_as_the_same_episodes():
    episodes = random_episodes(0, final=False)
    table = dataset(episodes).to_pandas()
    assert list(table)[:5] == ["episode_id", "t", "obs_0", "obs_1", "obs_2"]
    assert_same_episodes(orl.read(table), episodes)


def test_short_summaries_keep_text_as_text():
    data = orl.from_arrays({"<b>": np.zeros((500, 40))}, np.zeros(500, int), np.ones(500))
    expected = "Episode(id=0, 500 steps, unfinished, return 500, obs/<b> float64[500, 40], "
    assert repr(data[0]) == expected + "actions int64[500])"
    assert "&lt;b&gt;" in data._repr_html_() and "<b>" not in data._repr_html_()


def demonstration(rng):
    t = np.arange(rng.integers(80, 140))[:, None]
    actions = np.sin(t / rng.uniform(6, 9, 2) + rng.uniform(0, 6, 2))
    return orl.Episode(obs=actions.cumsum(0), actions=actions)


def test_spoiled_episodes_stand_out_and_clean_ones_do_not():
    rng = np.random.default_rng(0)
    waits = np.r_[np.zeros(60, int), np.arange(70)]
    spoils = {
        "short": lambda e: e[:9],
        "idle": lambda e: e.replace(obs=e.obs[waits], actions=e.actions[waits]),
        "frozen sensor": lambda e: e.replace(obs=e.obs * [1, 0]),
        "jerky": lambda e: e.replace(actions=e.actions + rng.normal(0, 0.3, e.actions.shape)),
        "large actions": lambda e: e.replace(actions=3 * e.actions),
    }
    episodes = [spoil(demonstration(rng)) for spoil in spoils.values()]
    episodes += [demonstration(rng) for _ in range(20)]
    summary = orl.from_episodes(episodes).summary()
    assert summary.stands_out.tolist() == [*spoils, *[""] * 20]
    assert summary.idle[1] == 60 / 129 and summary.frozen[2] == 1


def test_the_report_has_statistics_and_plays_an_episode(tmp_path, cli):
    rng = np.random.default_rng(0)
    obs = {"cam": rng.integers(255, size=(40, 16, 16, 3), dtype="u1"), "speed": np.arange(40.0)}
    actions = np.arange(40) % 2
    orl.from_arrays(obs, actions, 3.0 * actions, episode_id=np.arange(40) // 10).write(
        tmp_path / "a"
    )
    report = tmp_path / "report.html"
    assert cli("inspect", tmp_path / "a", "--report", report, "--episode", 2)[0] == 0
    page = report.read_text()
    assert re.findall("<h2>(.*?)</h2>", page)[:2] == ["What looks wrong", "Episode 2"]
    assert "<td>obs/speed</td><td>19.5</td><td>11.54</td><td>0</td><td>39</td>" in page
    assert "<td>1</td><td>20</td><td>3 ± 0</td>" in page
    video = base64.b64decode(re.search('image/webp;base64,(.*?)"', page)[1])
    assert Image.open(io.BytesIO(video)).n_frames == 10
    assert "from 0 to 3" in cli("inspect", tmp_path / "a", "--report", report, "--episode", 4)[2]


def test_overwrite_replaces_only_a_run_and_only_once_the_new_one_can_start(tmp_path):
    data = dataset(EPISODES)
    train(orl.BC(), data, tmp_path / "run", steps=7, overwrite=True)
    (tmp_path / "run/notes.txt").write_text("mine")
    with pytest.raises(orl.UserError, match="continuous"):
        train(orl.TD3BC(), data, tmp_path / "run", overwrite=True)
    assert (tmp_path / "run/checkpoints/step-00000007").exists()
    train(orl.IQL(), data, tmp_path / "run", steps=3, overwrite=True)
    assert [each.name for each in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000003"]
    assert (tmp_path / "run/notes.txt").exists()
    with pytest.raises(orl.UserError, match="no run to overwrite"):
        train(orl.BC(), data, tmp_path, overwrite=True)


def test_a_buffer_keeps_an_extra_while_all_episodes_have_it_or_a_loader_reads_it():
    rated = [e.replace(extras={"rating": np.ones(len(e))}) for e in EPISODES[:2]]
    for is_read in (False, True):
        buffer = orl.EpisodeBuffer(steps=100)
        buffer.add(rated[0])
        if is_read:
            orl.batches(buffer, columns=["rating"])
            with pytest.raises(orl.UserError, match="'rating'"):
                buffer.add(EPISODES[2])
        else:
            buffer.add(EPISODES[2])
        buffer.add(rated[1])
        assert len(buffer) == sum(map(len, rated)) + (not is_read) * len(EPISODES[2])


def test_a_view_that_moves_features_does_not_keep_their_names():
    table = pd.DataFrame({"x": [1.0, 2], "y": [3.0, 4], "action": [0, 1], "episode_id": 0})
    data = orl.read(table, columns={"obs": ["x", "y"]})
    assert "x" in data.map(lambda each: each[:1]).to_pandas()
    assert "x" not in data.map(lambda each: each.replace(obs=each.obs[:, ::-1])).to_pandas()


def test_equal_actions_have_a_scale_of_one_in_short_episodes():
    data = orl.from_arrays(np.arange(20.0), np.full((20, 1), 0.5), episode_id=np.arange(20) // 2)
    assert data.summary()["action_scale"].tolist() == pytest.approx([1] * 10)


def test_whole_numbers_and_fractions_join_in_either_order():
    whole = orl.from_arrays(np.ones((2, 1)), [0, 1], np.array([1, 2]))
    fractions = orl.from_arrays(np.ones((2, 1)), [0, 1], np.array([0.5, 1.5]))
    for data in (whole + fractions, fractions + whole):
        (batch,) = orl.batches(data, columns=["reward"])
        assert sorted(batch["reward"].tolist()) == [0.5, 1, 1.5, 2]
