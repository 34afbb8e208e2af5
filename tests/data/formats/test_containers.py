"""One table, saved in each of the ways that people do, gives the same episodes."""

import pickle

import h5py
import imagecodecs
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
from helpers import assert_same_episodes, read

import offline_rl as orl

ARRAYS = {
    "obs": np.arange(7) / 4,
    "action": np.arange(7) % 3,
    "reward": np.arange(7) - 2.5,
    "done": np.isin(np.arange(7), [2, 6]),
}
TABLE = pd.DataFrame(ARRAYS)


def assert_whole(path):
    assert_same_episodes(read(path), orl.read(TABLE).episodes())


def test_feather(tmp_path):
    pyarrow.feather.write_feather(TABLE, tmp_path / "log.feather", chunksize=2)
    assert_whole(tmp_path / "log.feather")


def test_an_arrow_stream_and_one_that_is_cut_short(tmp_path):
    path, table = tmp_path / "data.arrow", pa.table(TABLE)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    assert_whole(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(orl.DataError, match=r"data\.arrow: expected a whole arrow file"):
        read(path)


def test_a_folder_of_arrays(tmp_path):
    for name, array in ARRAYS.items():
        np.save(tmp_path / name, array)
    np.save(tmp_path / "infos", np.array([{}] * 7))
    assert_whole(tmp_path)
    with pytest.raises(orl.DataError, match="Name a folder"):
        read(tmp_path / "obs.npy")


@pytest.mark.parametrize("layout", ["tensors", "lists", "episodes"])
def test_plain_tensors(tmp_path, layout):
    tensors = {name: torch.from_numpy(array) for name, array in ARRAYS.items()}
    tensors["obs"] = tensors["obs"].bfloat16().requires_grad_()
    content = {
        "tensors": tensors,
        "lists": {name: list(tensor.detach()) for name, tensor in tensors.items()},
        "episodes": [{k: v[rows] for k, v in tensors.items()} for rows in (slice(3), slice(3, 7))],
    }
    torch.save(content[layout], tmp_path / "log.pt")
    assert_whole(tmp_path / "log.pt")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize("save", [torch.save, pickle.dump])
def test_other_objects_are_never_loaded(tmp_path, save):
    with open(tmp_path / "log.bin", "wb") as stream:
        save({"obs": Trap(tmp_path / "ran")}, stream)
    with pytest.raises(orl.DataError, match=r"could run code.*from_arrays"):
        read(tmp_path / "log.bin", skip_bad=True)
    assert not (tmp_path / "ran").exists()


def test_a_workbook_with_a_title_notes_and_a_sheet_for_each_episode(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this log"])
    for rows in (TABLE[:3], TABLE[3:]):
        sheet = workbook.create_sheet()
        for row in [["Trials; first week"], [], list(TABLE), *rows.astype(object).to_numpy()]:
            sheet.append(list(row))
        sheet["G5"] = 'checked, "twice"'
    workbook.save(tmp_path / "log.xlsx")
    assert_whole(tmp_path / "log.xlsx")
    sheet["C6"] = None
    workbook.save(tmp_path / "log.xlsx")
    with pytest.raises(orl.DataError, match=r"sheet 'Sheet2', line 6, column 'reward'"):
        read(tmp_path / "log.xlsx")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_text_as_excel_saves_it(tmp_path, encoding, monkeypatch):
    monkeypatch.setattr("offline_rl.data.formats.csv._FIRST_BYTES", 90)
    labels = np.array(["Köln", "5 €", "día"])[ARRAYS["action"]]
    table = TABLE.assign(action=labels)
    table.to_csv(tmp_path / "log.csv", sep="\t", index=False, encoding=encoding)
    assert_same_episodes(read(tmp_path / "log.csv"), orl.read(table).episodes())


def test_pictures_that_are_padded_with_zeros(tmp_path):
    pictures = np.random.default_rng(0).integers(0, 255, (3, 12, 16, 3), np.uint8)
    pictures[1] = 9
    files = [imagecodecs.jpeg8_encode(each) for each in pictures]
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as top:
        top["obs"] = np.array([list(each.ljust(2000, b"\0")) for each in files], np.uint8)
        top["action"], top["done"] = np.zeros(3), [0, 0, 1]
    (episode,) = read(tmp_path)
    np.testing.assert_array_equal(episode.obs, list(map(imagecodecs.jpeg8_decode, files)))


@pytest.mark.parametrize("lengths", [(3, 3), (2, 4)])
def test_ray_s_tensors_with_an_episode_a_row(tmp_path, lengths):
    rng = np.random.default_rng(0)
    obs = [rng.normal(size=(steps + 1, 2)) for steps in lengths]
    rewards = [rng.normal(size=steps) for steps in lengths]
    fields, columns = [], []
    for name, rows in {"obs": obs, "actions": rewards, "rewards": rewards}.items():
        kind, about = "arrow_tensor_v2", list(rows[0].shape)
        cells = [row.ravel() for row in rows]
        if lengths[0] != lengths[1]:
            kind, about = "arrow_variable_shaped_tensor", rows[0].ndim
            cells = [{"data": row.ravel(), "shape": row.shape} for row in rows]
        columns.append(pa.array(cells))
        marks = {"ARROW:extension:name": f"ray.data.{kind}", "ARROW:extension:metadata": str(about)}
        fields.append(pa.field(name, columns[-1].type, metadata=marks))
    table = pa.table(columns, schema=pa.schema(fields)).append_column("done", [[True, True]])
    pq.write_table(table, tmp_path / "log.parquet")
    for episode, own_obs, own_rewards in zip(read(tmp_path), obs, rewards, strict=True):
        np.testing.assert_allclose(episode.obs, own_obs, rtol=1e-6)
        np.testing.assert_allclose(episode.rewards, own_rewards, rtol=1e-6)
