import json
import shutil

import imagecodecs
import numpy as np
import pytest
import zarr
from helpers import read
from numcodecs import BZ2, LZ4, Blosc, GZip, Pickle, Zlib, Zstd

import offline_rl as orl

ENDS = [7, 8, 20]
RNG = np.random.default_rng(0)
ARRAYS = {
    "action": RNG.normal(size=(20, 2)).astype("f4"),
    "img": RNG.integers(256, size=(20, 10, 10, 3)).astype("f4"),
    "state": RNG.normal(size=(20, 5)),
}


def write(path, chunk_rows=6, **options):
    root = zarr.open_group(str(path), "w")
    for key, rows in ARRAYS.items():
        root.array(f"data/{key}", rows, chunks=(chunk_rows, 4, *rows.shape[2:]), **options)
    root.array("meta/episode_ends", np.array(ENDS), chunks=8)
    return path


def assert_whole(episodes):
    assert np.cumsum([len(episode) for episode in episodes]).tolist() == ENDS
    assert episodes[0].obs["img"].dtype == np.uint8 and all(e.truncated for e in episodes)
    for key, expected in ARRAYS.items():
        parts = [e.actions if key == "action" else e.obs[key] for e in episodes]
        np.testing.assert_array_equal(np.concatenate(parts), expected)


CODECS = [Blosc("zstd", shuffle=2), Blosc("lz4"), Zstd(), Zlib(), GZip(), BZ2(), LZ4(), None]


@pytest.mark.parametrize(
    "options",
    [
        *({"compressor": codec} for codec in CODECS),
        {"order": "F"},
        {"dimension_separator": "/"},
        {"chunk_rows": 1},
        {"chunk_rows": 50},
    ],
    ids=str,
)
def test_a_store_reads_as_zarr_wrote_it(tmp_path, options):
    assert_whole(read(write(tmp_path / "a.zarr", **options)))


@pytest.mark.parametrize("inside", [".", "a.zarr"])
def test_a_zip_with_or_without_a_folder_in_it(tmp_path, inside):
    folder = write(tmp_path / "in" / "a.zarr")
    root = folder if inside == "." else folder.parent
    assert_whole(read(shutil.make_archive(tmp_path / "a.zarr", "zip", root, inside)))


def test_frames_in_jpeg_xl(tmp_path):
    folder = write(tmp_path / "a.zarr") / "data" / "img"
    header = json.loads((folder / ".zarray").read_text())
    header |= {"chunks": [1, 10, 10, 3], "dtype": "|u1", "compressor": {"id": "imagecodecs_jpegxl"}}
    (folder / ".zarray").write_text(json.dumps(header))
    for row, frame in enumerate(ARRAYS["img"].astype("u1")):
        (folder / f"{row}.0.0.0").write_bytes(imagecodecs.jpegxl_encode(frame, lossless=True))
    assert_whole(read(tmp_path / "a.zarr"))


@pytest.mark.parametrize("chunk", ["img/2.1.0.0", "action/2.0"])
def test_a_missing_chunk_is_not_read_as_zeros(tmp_path, chunk):
    (write(tmp_path / "a.zarr") / "data" / chunk).unlink()
    with pytest.raises(orl.DataError, match=f"episode 2: its chunk data/{chunk} is missing"):
        read(tmp_path / "a.zarr")
    if chunk.startswith("img"):
        assert len(read(tmp_path / "a.zarr", columns={"obs": "state"})) == 3


def test_chunks_of_zeros_may_be_left_out(tmp_path):
    contacts = np.zeros((20, 1))
    contacts[1] = 3
    root = zarr.open_group(str(write(tmp_path / "a.zarr")))
    root.array("data/contacts", contacts, chunks=(4, 1), write_empty_chunks=False)
    with pytest.warns(orl.OfflineRLWarning, match="4 chunks of 'data/contacts' are missing"):
        episodes = read(tmp_path / "a.zarr")
    np.testing.assert_array_equal(np.concatenate([e.obs["contacts"] for e in episodes]), contacts)


def test_a_pickle_codec_is_never_run(tmp_path):
    root = zarr.open_group(str(write(tmp_path / "a.zarr")))
    root.array("data/pose", ARRAYS["state"], compressor=Pickle())
    with pytest.raises(
        orl.DataError, match="'pose' cannot be used: its codec, 'pickle', is not read"
    ):
        orl.read(tmp_path / "a.zarr")
    assert read(tmp_path / "a.zarr", columns={"obs": "state"})[0].obs.shape == (7, 5)


def test_rows_are_compared_with_the_episodes_ends(tmp_path):
    root = zarr.open_group(str(write(tmp_path / "a.zarr")))
    root["data/state"].resize(15, 5)
    with pytest.raises(
        orl.DataError, match="episode 2: 'state' ends at row 15, but episode_ends goes to 20"
    ):
        orl.read(tmp_path / "a.zarr")


def test_clocks_and_other_forms_of_the_action_are_not_observed(tmp_path):
    root = zarr.open_group(str(write(tmp_path / "a.zarr")))
    for key in ("timestamp", "abs_action"):
        root.array(f"data/{key}", np.arange(20.0))
    first = read(tmp_path / "a.zarr")[0]
    assert set(first.obs) == {"img", "state"} and set(first.extras) == {"timestamp", "abs_action"}


def test_umi_s_action_is_the_next_pose(tmp_path):
    root = zarr.open_group(str(tmp_path / "a.zarr"), "w")
    poses = RNG.normal(size=(20, 7)).astype("f4")
    parts = {"eef_pos": slice(3), "eef_rot_axis_angle": slice(3, 6), "gripper_width": slice(6, 7)}
    for name, part in parts.items():
        root.array(f"data/robot0_{name}", poses[:, part])
    root.array("meta/episode_ends", np.array([7, 20]))
    _, second = read(tmp_path / "a.zarr")
    np.testing.assert_array_equal(second.obs["robot0_eef_pos"], poses[7:, :3])
    np.testing.assert_array_equal(second.actions, poses[8:])
    _, second = read(tmp_path / "a.zarr", columns={"action": "robot0_eef_pos"})
    np.testing.assert_array_equal(second.actions, poses[8:, :3])
    root.array("data/action_eef_pos", poses[:, 3:6])
    _, second = read(tmp_path / "a.zarr", columns={"action": "action_eef_pos"})
    np.testing.assert_array_equal(second.actions, poses[7:, 3:6])
