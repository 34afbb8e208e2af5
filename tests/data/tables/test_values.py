import decimal

import imagecodecs
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import json_lines

import offline_rl as orl

STEPS = {"t": [0, 1], "action": [0, 1]}


def only(path, **options):
    (episode,) = orl.read(path, **options).episodes()
    return episode


def saved(folder, **columns):
    pq.write_table(pa.table(STEPS | columns), folder / "a.parquet")
    return folder / "a.parquet"


def test_long_decimal_ids_stay_apart(tmp_path):
    ids = pa.array([decimal.Decimal(10**19 + n) for n in (1, 2)], pa.decimal128(38, 0))
    found = orl.read(saved(tmp_path, obs=[0, 1], episode_id=ids)).episodes()
    assert [episode.id for episode in found] == [str(10**19 + 1), str(10**19 + 2)]


def test_tensors_keep_their_axes_also_inside_a_struct(tmp_path):
    rows = np.arange(48.0).reshape(2, 2, 3, 4).transpose(0, 3, 1, 2)
    tensor_type = pa.fixed_shape_tensor(pa.float64(), [2, 3, 4], permutation=[2, 0, 1])
    storage = pa.FixedSizeListArray.from_arrays(np.arange(48.0), 24)
    tensors = pa.ExtensionArray.from_storage(tensor_type, storage)
    np.testing.assert_array_equal(only(saved(tmp_path, obs=tensors)).obs, rows)
    struct = pa.StructArray.from_arrays([tensors], ["camera"])
    np.testing.assert_array_equal(only(saved(tmp_path, obs=struct)).obs["camera"], rows)


def test_image_structs_and_maps(tmp_path):
    pixels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    image = {"bytes": imagecodecs.png_encode(pixels), "path": None}
    np.testing.assert_array_equal(only(saved(tmp_path, obs=[image] * 2)).obs[1], pixels)
    maps = pa.array([[("a", 1.0), ("b", 2.0)], [("b", 4.0), ("a", 3.0)]], pa.map_("str", "f8"))
    assert only(saved(tmp_path, obs=maps)).obs["a"].tolist() == [1, 3]
    assert only(tmp_path, columns={"obs": ["obs.b", "obs.a"]}).obs.tolist() == [[2, 1], [4, 3]]


def test_nested_parts_are_picked_from_the_next_observation_too(tmp_path):
    def shop(t):
        return {"cash": t, "till": {"coins": 10 * t}, "orders": [7] * t}

    rows = [{"obs": shop(t), "next_obs": shop(t + 1), "action": 0, "reward": 1} for t in range(2)]
    episode = only(
        json_lines(tmp_path / "a", rows), columns={"obs": ["obs.till.coins", "obs.cash"]}
    )
    assert episode.obs.tolist() == [[0, 0], [10, 1], [20, 2]]


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("[ 1.  -2.5e+00\n  3. ]", [1, -2.5, 3]),
        ("array([[1, 2],\n [3, 4]], dtype=int32)", [[1, 2], [3, 4]]),
        ("tensor([1., 2.], device='cuda:0', grad_fn=<AddBackward0>)", [1, 2]),
        ("(array([1., 2.], dtype=float32), {'prob': 1})", [1, 2]),
        ("(14, 7, np.True_)", [14, 7, 1]),
        ("np.float32(0.5)", 0.5),
        (str(list(range(30_000))), list(range(30_000))),
    ],
    ids=range(7),
)
def test_printed_cells(tmp_path, cell, value):
    pd.DataFrame(STEPS | {"obs": [cell] * 2}).to_csv(tmp_path / "a.csv")
    assert only(tmp_path).obs.tolist() == [value] * 2


def test_labels_in_brackets_are_labels(tmp_path):
    assert only(saved(tmp_path, obs=["(none)", "[A]"])).obs.tolist() == ["(none)", "[A]"]


@pytest.mark.parametrize(
    ("text", "obs"),
    [
        ("t;obs;action\n0;1.234,5;0\n1;2;1", [1234.5, 2]),
        ("t;obs;action;reward\n0;1.234;0;0,5\n1;2;1;1", [1234, 2]),
        ("t;obs;action\n0;1 234,5;0\n1;2;1", [1234.5, 2]),
        ("t;obs;action\n0;1.234;0\n1;2.000;1", [1.234, 2]),
        ('t,obs,action\n0,"1,234.5",0\n1,2,1', [1234.5, 2]),
        ('t,obs,action\n0,"0,5",0\n1,"1,234",1', [0.5, 1.234]),
        ("t,obs,action\n0,1.5,0\nt,obs,action\n1,2.5,1", [1.5, 2.5]),
        ("# t obs action\n0 1.5 0\n1 2.5 1", [1.5, 2.5]),
        ("t,obs,action\r0,1.5,0\r1,2.5,1", [1.5, 2.5]),
    ],
)
def test_decimal_marks_and_delimiters(tmp_path, text, obs):
    (tmp_path / "a.csv").write_text(text, newline="")
    assert only(tmp_path).obs.tolist() == obs


def test_a_kind_is_one_for_all_files(tmp_path):
    (tmp_path / "1.csv").write_text("episode,obs,action\n0,no,0\n0,no,0")
    (tmp_path / "2.csv").write_text("episode,obs,action\n1,partly,0")
    assert [e.obs.tolist() for e in orl.read(tmp_path).episodes()] == [["no", "no"], ["partly"]]
    (tmp_path / "3.csv").write_text("episode,obs,action\n2,007,0")
    with pytest.raises(orl.DataError, match="--kind obs=category"):
        list(orl.read(tmp_path).episodes())
    *_, last = orl.read(tmp_path, kinds={"obs": "category"}).episodes()
    assert last.obs.tolist() == ["007"]
    with pytest.raises(orl.UserError, match="names 'osb'"):
        list(orl.read(tmp_path / "1.csv", kinds={"osb": "category"}).episodes())


def test_a_data_frame_s_index_and_types():
    frame = pd.DataFrame(
        {
            "obs.plan": pd.Categorical(["b", "a"]),
            "obs.visits": pd.array([None, 3], "Int64"),
            "action": ["x", "y"],
        },
        index=pd.to_datetime(["2024-01-02", "2024-01-01"]),
    )
    episode = only(frame, fill="mean")
    assert episode.actions.tolist() == ["y", "x"] and episode.obs["plan"].tolist() == ["a", "b"]
    np.testing.assert_array_equal(episode.obs["visits"], [3, np.nan])
    with pytest.raises(orl.DataError, match=r"row 0, column 'obs\.visits'.* --fill"):
        only(frame)


def test_an_npz_file_is_never_unpickled(tmp_path):
    objects = np.array([{}, {}], object)
    np.savez(tmp_path / "a.npz", obs=[1, 2], infos=objects, **STEPS)
    assert "pickled" in orl.inspect(orl.read(tmp_path))["reading"]["left_out"]["infos"]
    np.savez(tmp_path / "a.npz", obs=objects, **STEPS)
    with pytest.raises(orl.DataError, match="'obs', but found pickled"):
        only(tmp_path)


def test_an_accountant_s_negative_number_is_not_a_tuple(tmp_path):
    assert only(saved(tmp_path, obs=[0, 1], reward=["(5)", "(3)"])).rewards.tolist() == [-5, -3]


def test_a_masked_value_is_missing():
    (episode,) = orl.from_arrays(np.ma.masked_equal([1, -9], -9), [0, 1], fill="mean").episodes()
    np.testing.assert_array_equal(episode.obs, [1, np.nan])


def test_quoted_numbers_make_a_vector_and_a_null_among_them_can_be_filled(tmp_path):
    file = json_lines(tmp_path / "a", [{"t": 0, "obs": ["1.5", "2"], "action": "3"}])
    assert (only(file).obs.tolist(), only(file).actions.tolist()) == ([[1.5, 2]], [3])
    file = json_lines(
        tmp_path / "a", [{"t": t, "obs": [t or None, 2], "action": 0} for t in (0, 1)]
    )
    with pytest.raises(orl.DataError, match=r"line 1.* --fill mean"):
        only(file)
    np.testing.assert_array_equal(only(file, fill="mean").obs, [[np.nan, 2], [1, 2]])


def test_a_header_alone_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("obs,action\n")
    with pytest.raises(orl.DataError, match="holds no steps"):
        only(tmp_path)
