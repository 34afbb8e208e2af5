"""Small files that claim too much are refused at once, and large arrays keep the budget."""

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from helpers import assert_same_episodes, read, train
from robots import write_lerobot

import offline_rl as orl
from offline_rl.core import limits


def zarr_store(path, **state):
    store = zarr.open_group(path, mode="w")
    store["meta/episode_ends"] = [state["shape"][0]]
    store.zeros("data/action", shape=(state["shape"][0], 1), chunks=(state["shape"][0], 1))[0] = 1
    store.zeros("data/state", dtype="u1", **state)
    return store


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"shape": (10**6, 1), "chunks": (1, 1)}, "claims 1,000,000 chunks"),
        ({"shape": (1, 5000, 5000, 3)}, "5000x5000, past the limit"),
        ({"shape": (1, 2, 2), "chunks": (10**8, 2, 2)}, "one chunk of each array needs"),
    ],
)
def test_zarr_arrays(tmp_path, state, message):
    zarr_store(tmp_path, **state)
    with pytest.raises(orl.UserError, match=message):
        orl.inspect(orl.read(tmp_path), memory_budget="70MB")


def test_zarr_s_list_of_episodes(tmp_path):
    zarr_store(tmp_path, shape=(1, 1)).zeros(
        "meta/episode_ends", shape=10**8, chunks=1, overwrite=True
    )
    with pytest.raises(orl.DataError, match=r"past the limit of .* episodes"):
        orl.read(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (2, 3, 5000, 5000), "dtype": "u1"}, "5000x5000, past the limit"),
        (
            {
                "shape": (2, 9),
                "maxshape": (None, 9),
                "chunks": (10**7, 9),
                "compression": "lzf",
                "dtype": "f",
            },
            "a chunk of",
        ),
    ],
)
def test_hdf5_arrays(tmp_path, options, message):
    with h5py.File(tmp_path / "a.h5", "w") as top:
        top.create_dataset("observations", **options)
        top["actions"] = [0, 1]
    with pytest.raises(orl.UserError, match=message):
        orl.inspect(orl.read(tmp_path / "a.h5"), memory_budget="70MB")


def test_hdf5_groups_may_share_one_but_not_multiply(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as top:
        top["about/version"] = 1
        for number in range(30):
            episode = top.create_group(f"episode_{number}")
            episode.update(observations=np.full((2, 2), number), actions=[0, 1], about=top["about"])
    assert len(read(tmp_path / "a.h5")) == 30
    with h5py.File(tmp_path / "a.h5", "a") as top:
        group = top["about"]
        for _ in range(12):
            inner = group.create_group("0")
            group.update(dict.fromkeys("12345", inner))
            group = inner
    with pytest.raises(orl.DataError, match="link to each other too often"):
        read(tmp_path / "a.h5")


@pytest.mark.parametrize(
    ("folder", "message"), [("data", "lists only"), ("meta/episodes", "past the limit")]
)
def test_lerobot_s_tables(tmp_path, monkeypatch, folder, message):
    monkeypatch.setattr("offline_rl.data.formats.lerobot._MOST_UNLISTED_ROWS", 100)
    monkeypatch.setattr(limits, "LISTED_EPISODES", 100)
    table = next((write_lerobot(tmp_path) / folder).rglob("*.parquet"))
    pq.write_table(pa.table({"episode_index": np.zeros(10**4, int)}), table)
    with pytest.raises(orl.DataError, match=message):
        read(tmp_path)


def test_metadata_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "METADATA_BYTES", 100)
    with pytest.raises(orl.DataError, match=r"info\.json: it is past the limit of 100 bytes"):
        read(write_lerobot(tmp_path))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("shape", [(5,), (2, 3, 4)])
def test_an_array_in_fortran_order_is_read_in_pieces(tmp_path, monkeypatch, save, shape):
    obs = np.random.default_rng(0).normal(size=(900, *shape))
    others = {"actions": np.arange(900) % 2, "timeouts": np.arange(900) % 9 == 8}
    save(tmp_path / "c.npz", observations=obs, **others)
    save(tmp_path / "f.npz", observations=np.asfortranarray(obs), **others)
    expected = read(tmp_path / "c.npz")
    monkeypatch.setattr("offline_rl.core.memory._SMALLEST_WORKSPACE", 0)
    monkeypatch.delattr("offline_rl.data.formats.npz.StoredArray._whole")
    prepared = orl.prepare(orl.read(tmp_path / "f.npz"), tmp_path / "out", memory_budget="400kB")
    assert_same_episodes(prepared.episodes(), expected)


def test_predictions_that_would_not_fit_are_refused_before_they_are_made(tmp_path, monkeypatch):
    obs = np.linspace(0, 1, 5000)
    policy = train(orl.BC(), orl.from_arrays(obs, np.arange(5000)), tmp_path, steps=1).policy
    assert policy.predict({"obs": obs[:9]}, memory_budget="70MB").shape == (9, 5001)
    monkeypatch.delattr("offline_rl.inference.predictor.Predictor._outputs")
    with pytest.raises(orl.UserError, match="predictions needs at least 300 MB"):
        policy.predict({"obs": obs}, memory_budget="70MB")
