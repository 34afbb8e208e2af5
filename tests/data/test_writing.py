import json

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import assert_same_episodes, dataset, random_episodes

import offline_rl as orl


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("format", ["parquet", "json"])
def test_write_then_read_is_the_identity(tmp_path, seed, format):
    episodes = random_episodes(seed, shape=[(3,), (8, 9)][seed % 2])
    dataset(episodes).write(tmp_path / "out", format)
    found = list(orl.read(tmp_path / "out").episodes())
    assert_same_episodes(found, episodes)
    assert found[0].obs.dtype == episodes[0].obs.dtype


def test_our_parquet_keeps_nesting_types_and_extras_and_opens_in_pyarrow(tmp_path):
    obs = {
        "arm": (np.arange(4, dtype=np.int16), np.ones((4, 2), np.float16)),
        "lit": np.ones(4, bool),
    }
    actions = {"grip": np.arange(4), "move": np.full((4, 2), 0.1)}
    data = orl.from_arrays(
        obs,
        actions,
        terminated=[0, 1, 0, 0],
        episode_id=list("aabb"),
        extras={"note": list("wxyz")},
    )
    data.write(tmp_path / "out")
    found = list(orl.read(tmp_path / "out").episodes())
    assert_same_episodes(found, data.episodes())
    assert found[1].obs["arm"][1].dtype == np.float16 and list(found[1].extras["note"]) == [
        "y",
        "z",
    ]
    table = pq.read_table(tmp_path / "out")
    assert table["action/grip"].to_pylist() == [[0, 1], [2, 3]]
    assert json.loads(table.schema.metadata[b"offline_rl"])["version"] == 1


def test_a_later_dataset_version_is_refused(tmp_path):
    dataset(random_episodes(0)).write(tmp_path / "out")
    table = pq.read_table(tmp_path / "out").replace_schema_metadata(
        {"offline_rl": '{"version": 2}'}
    )
    pq.write_table(table, tmp_path / "later.parquet")
    with pytest.raises(orl.DataError, match=r"version 2.*version 1"):
        orl.read(tmp_path / "later.parquet")


def test_vectors_survive_tfrecord(tmp_path):
    episodes = random_episodes(0)
    dataset(episodes).write(tmp_path / "out", "tfrecord")
    assert_same_episodes(orl.read(tmp_path / "out").episodes(), episodes)


@pytest.mark.parametrize("layout", ["episodes", "transitions"])
@pytest.mark.parametrize("format", ["parquet", "tfrecord"])
def test_atari_shards_convert_without_loss(pong, tmp_path, cli, layout, format):
    assert cli("convert", pong / layout, "--out", tmp_path / "out", "--format", format)[0] == 0
    before, after = (
        sorted(orl.read(p).episodes(), key=lambda e: (e.obs.tobytes(), e.actions[0]))
        for p in (pong / layout, tmp_path / "out")
    )
    assert_same_episodes(after, before)


def test_nothing_is_overwritten_unasked_and_a_failed_write_leaves_nothing(tmp_path):
    data = dataset(random_episodes(0))
    data.write(tmp_path / "out")
    with pytest.raises(orl.UserError, match="--overwrite"):
        data.write(tmp_path / "out")
    with pytest.raises(orl.UserError, match="layout"):
        data.write(tmp_path / "out", "tfrecord", layout="transitions", overwrite=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    orl.read(tmp_path / "out").top(0.25).write(tmp_path / "out", overwrite=True)
    assert orl.inspect(orl.read(tmp_path / "out"))["episodes"] == 2
    (tmp_path / "out" / "thesis.txt").write_text("mine")
    with pytest.raises(orl.UserError, match="did not write"):
        data.write(tmp_path / "out", overwrite=True)


def test_lerobot_keeps_a_numbered_task_and_uneven_times(tmp_path):
    extras = {"task": np.full(4, 7), "timestamp": np.array([100, 100.5, 102, 104.5])}
    obs = np.random.default_rng(0).normal(size=(4, 2))
    orl.from_arrays(obs, obs**2, extras=extras).write(tmp_path / "out", format="lerobot")
    (episode,) = orl.read(tmp_path / "out")
    for name, values in extras.items():
        np.testing.assert_array_equal(episode.extras[f"extra_{name}"], values)


def test_tfrecord_refuses_pictures_that_would_lose_their_shape(tmp_path):
    data = orl.from_arrays(np.zeros((3, 48, 64, 3), np.uint8), np.ones((3, 1)))
    with pytest.raises(orl.UserError, match="only square RGB pictures"):
        data.write(tmp_path / "out", format="tfrecord")
