import numpy as np
import pyarrow as pa
import pytest
from helpers import assert_same_episodes, random_episodes, step_rows, without, write_parquet

import offline_rl as orl


def spread_over_files(folder, rows, rng, files=4):
    cuts = [0, *np.sort(rng.choice(np.arange(1, len(rows)), files - 1, replace=False)), len(rows)]
    schema = pa.Table.from_pylist(rows).schema
    for number in range(files):
        write_parquet(
            folder / f"part-{3 * number + 2}.parquet", rows[cuts[number] : cuts[number + 1]], schema
        )


def by_id(data):
    return sorted(data.episodes(), key=lambda episode: episode.id)


@pytest.mark.parametrize("seed", range(15))
def test_shuffling_rows_over_files_changes_nothing(tmp_path, seed):
    rng, episodes = np.random.default_rng(seed), random_episodes(seed)
    spread_over_files(tmp_path, list(rng.permutation(step_rows(episodes))), rng)
    assert_same_episodes(by_id(orl.read(tmp_path)), episodes)


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_scattered_rows_are_sorted_on_disk(tmp_path, monkeypatch, engine):
    monkeypatch.setattr("offline_rl.data.stitching.partitions._LARGE_BUCKET_BYTES", 8000)
    monkeypatch.setattr("offline_rl.data.stitching.partitions._SINGLE_PARTITION_BYTES", 0)
    monkeypatch.setattr("offline_rl.data.stitching.partitions._PARTITION_BYTES", 30_000)
    monkeypatch.setattr("offline_rl.data.stitching.partitions._most_rows_waiting", lambda _: 2**60)
    rng, episodes = np.random.default_rng(0), random_episodes(0, count=60)
    spread_over_files(tmp_path, list(rng.permutation(step_rows(episodes))), rng, files=12)
    data = orl.read(tmp_path, engine=engine)
    assert len(data._source.partitions) > 1
    assert_same_episodes(by_id(data), episodes)


@pytest.mark.parametrize("left_out", [(), ("t",), ("next_obs",)])
@pytest.mark.parametrize("seed", range(8))
def test_episodes_that_take_turns_are_indexed_as_one_segment_each(
    tmp_path, monkeypatch, seed, left_out
):
    monkeypatch.setattr("offline_rl.data.stitching.segments._FEWEST_TURNS", 2)
    episodes = random_episodes(seed, count=20, longest=30, final="next_obs" not in left_out)
    rows = sorted(step_rows(episodes), key=lambda row: row["t"] + row["episode_id"] // 3)
    spread_over_files(tmp_path, without(rows, *left_out), np.random.default_rng(seed))
    assert_same_episodes(by_id(orl.read(tmp_path, episode_ids="global")), episodes)


@pytest.mark.parametrize("seed", range(15))
def test_without_an_index_the_order_is_natural_file_order(tmp_path, seed):
    episodes = random_episodes(seed, final=True)
    spread_over_files(tmp_path, without(step_rows(episodes), "t"), np.random.default_rng(seed))
    assert_same_episodes(orl.read(tmp_path).episodes(), episodes)


@pytest.mark.parametrize("left_out", [(), ("t",), ("next_obs",)])
def test_ids_that_restart_in_each_file_do_not_merge(tmp_path, left_out):
    parts = [random_episodes(seed, count=4, final="next_obs" not in left_out) for seed in (1, 2)]
    for number, episodes in enumerate(parts):
        write_parquet(tmp_path / f"{number}.parquet", without(step_rows(episodes), *left_out))
    assert_same_episodes(orl.read(tmp_path).episodes(), parts[0] + parts[1])


def test_what_cannot_be_decided_is_refused_with_advice(tmp_path):
    for number in range(2):
        write_parquet(
            tmp_path / f"{number}.parquet", [{"episode": 0, "obs": [number], "action": 0}] * 3
        )
    with pytest.raises(orl.DataError, match="--episode-ids"):
        list(orl.read(tmp_path).episodes())
    assert [len(e) for e in orl.read(tmp_path, episode_ids="global").episodes()] == [6]
    assert [len(e) for e in orl.read(tmp_path, episode_ids="per_file").episodes()] == [3, 3]


def test_a_time_limit_turns_terminations_at_it_into_truncations():
    data = orl.from_arrays(
        np.zeros((5, 1)), np.zeros(5, int), terminated=[0, 0, 1, 0, 1], time_limit=3
    )
    assert [(e.terminated, e.truncated) for e in data.episodes()] == [(False, True), (True, False)]


def test_a_gap_cuts_the_episode_and_is_reported(tmp_path):
    rows = [{"episode": 0, "t": t, "obs": [t], "action": 0} for t in (0, 1, 2, 3, 7, 8)]
    data = orl.read(write_parquet(tmp_path / "a.parquet", rows))
    assert [(e.first_step, len(e)) for e in data.episodes()] == [(0, 4), (7, 2)]
    assert orl.inspect(data)["reading"]["decisions"][0].endswith("a.parquet, row 5")
