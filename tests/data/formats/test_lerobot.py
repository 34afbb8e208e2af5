import dataclasses
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import robots
from helpers import assert_same_episodes, dataset, random_episodes, read, train
from PIL import Image
from robots import CAMERAS, LENGTHS, numbers_in, steps_of, write_lerobot, write_video

import offline_rl as orl
from offline_rl.data.formats.lerobot import video

TOP, WRIST = CAMERAS
TOP_VIDEO = f"videos/{TOP}/chunk-000/file-000.mp4"


@pytest.fixture
def folder(tmp_path):
    return write_lerobot(tmp_path / "v3")


def assert_numbered(episodes, numbers=None):
    assert [episode.id for episode in episodes] == list(numbers or range(len(LENGTHS)))
    for episode in episodes:
        steps = steps_of(episode.id)
        assert episode.actions[:, 0].tolist() == episode.rewards.tolist() == steps
        assert episode.obs["state"][:, 0].tolist() == steps
        assert numbers_in(episode.obs["images.top"]) == steps
        assert numbers_in(episode.obs["images.wrist"]) == [100 + step for step in steps]
        assert set(episode.extras["task"]) == {("push", "pull")[episode.id % 2]}
        assert (episode.terminated, episode.truncated) == (episode.id == 2, episode.id != 2)


def edit_episode(folder, number, **changes):
    path = folder / "meta/episodes/chunk-000/file-000.parquet"
    rows = pq.read_table(path).to_pylist()
    rows[number] |= changes
    pq.write_table(pa.Table.from_pylist(rows), path)


def edit_info(folder, edit):
    info = json.loads((folder / "meta/info.json").read_text())
    edit(info)
    (folder / "meta/info.json").write_text(json.dumps(info))


@pytest.mark.parametrize("codec", ["B_FRAMES", "OPEN_GOP", "AV1", "MPEG4"])
@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_no_camera_is_off_by_a_frame(tmp_path, version, codec, monkeypatch):
    folder = write_lerobot(tmp_path / "data", version, getattr(robots, codec))
    assert_numbered(read(folder))
    # Now every episode is sought in its video.
    monkeypatch.setattr("offline_rl.data.formats.lerobot._SLICE_STEPS", 1)
    assert_numbered(read(folder))


def test_the_test_videos_store_frames_out_of_order(folder):
    import av

    with av.open(str(folder / TOP_VIDEO)) as container:
        times = [packet.pts for packet in container.demux(video=0) if packet.size]
    assert times != sorted(times)


@pytest.mark.ray
def test_ray_reads_the_same(folder):
    assert_numbered(read(folder, engine="ray"))


def test_keys_are_chosen_and_an_unused_camera_is_never_opened(folder):
    for path in folder.glob(f"videos/{WRIST}/*/*.mp4"):
        path.write_bytes(b"no video")
    first = read(folder, columns={"obs": ["images.top", "observation.state"]})[0]
    assert set(first.obs) == {"images.top", "state"}
    first = read(folder, columns={"obs/pixels": TOP, "obs/goal": "task"})[0]
    assert numbers_in(first.obs["pixels"]) == steps_of(0) and first.obs["goal"][0] == "push"
    first = read(folder, columns={"obs": ["observation.state", "next.reward"]})[0]
    assert first.obs[3].tolist() == [3, 0.5, 3]
    with pytest.raises(orl.DataError, match=r"no key 'side'.*observation.images.top"):
        read(folder, columns={"obs": "side"})


@pytest.mark.parametrize("budget", [None, "700kB"], ids=["resident", "mapped"])
def test_training_decodes_each_frame_once(folder, tmp_path, monkeypatch, budget, cache):
    counts = []
    usual = video.VideoFile.frames

    def counting(reader, frames):
        counts.append(len(frames))
        return usual(reader, frames)

    monkeypatch.setattr(video.VideoFile, "frames", counting)
    data = orl.read(folder, columns={"obs": [TOP, "state"]})
    train(orl.BC(batch_size=2), data, tmp_path / "run", steps=60, memory_budget=budget)
    # A few steps serve to try the chain on, and an episode is known by its first and last frame.
    assert sum(LENGTHS) <= sum(counts) <= sum(LENGTHS) + 2 * len(LENGTHS) + 3 * 10


def test_splits(folder):
    assert_numbered(read(folder, split="test"), [4, 5])
    with pytest.raises(orl.DataError, match=r"no split 'valid'.*\['train', 'test'\]"):
        orl.read(folder, split="valid")


def test_the_end_time_may_be_that_of_the_last_frame(folder):
    edit_episode(folder, 0, **{f"videos/{TOP}/to_timestamp": 0.8})
    assert_numbered(read(folder))


WITH_A_GAP = [*range(12), *range(13, 31)]
DAMAGE = {
    "episode 2: its length is given as 13, but .* has 14 rows": lambda f: edit_episode(
        f, 2, length=13
    ),
    "episode 3: step 5 needs a frame at 2.900 s.* It has 29 frames": lambda f: write_video(
        f / TOP_VIDEO, range(29), robots.B_FRAMES
    ),
    "episode 2: step 2 needs a frame at 1.200 s": lambda f: write_video(
        f / TOP_VIDEO, WITH_A_GAP, robots.B_FRAMES, WITH_A_GAP
    ),
    "episode 3: its file data/chunk-000/file-001.parquet is missing": lambda f: (
        f / "data/chunk-000/file-001.parquet"
    ).unlink(),
    "episode 0: its file videos/.* is missing": lambda f: (f / TOP_VIDEO).unlink(),
    "episode 0: expected a whole table and videos": lambda f: (f / TOP_VIDEO).write_text(
        "#EXTM3U\n#EXTINF:1,\nother.ts"
    ),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_mismatch_names_the_episode_and_can_be_skipped(folder, message):
    DAMAGE[message](folder)
    with pytest.raises(orl.DataError, match=message):
        read(folder)
    with pytest.warns(orl.OfflineRLWarning):
        kept = read(folder, skip_bad=True)
    assert 0 < len(kept) < len(LENGTHS)
    assert_numbered(kept, [episode.id for episode in kept])


def test_a_video_may_have_spare_frames_but_lack_none(tmp_path):
    folder = write_lerobot(tmp_path / "data", "v2.0")
    path = folder / f"videos/chunk-000/{TOP}/000002.mp4"
    write_video(path, [*steps_of(2), 255], robots.MPEG4)
    assert_numbered(read(folder))
    path.unlink()
    write_video(path, steps_of(2)[:-1], robots.MPEG4)
    with pytest.raises(orl.DataError, match=r"episode 2: step 13 needs a frame.* It has 13 frames"):
        read(folder)


def test_a_video_may_have_a_higher_rate_than_the_rows(folder, monkeypatch):
    monkeypatch.setattr(robots, "FPS", 30)
    numbers = [number for step in range(31) for number in (step, 255, 255)]
    write_video(folder / TOP_VIDEO, numbers, robots.B_FRAMES)
    assert_numbered(read(folder))


def test_an_episode_is_found_in_whichever_table_holds_it(folder):
    for number, stale in ((2, 1), (3, 0), (5, 7)):
        edit_episode(folder, number, **{"data/file_index": stale})
    assert_numbered(read(folder))


def test_a_list_of_episodes_that_was_cut_short_names_a_way_to_the_steps(folder):
    path = folder / "meta/episodes/chunk-000/file-000.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(orl.DataError, match=f"interrupted.* name the folder {folder}/data"):
        orl.read(folder, skip_bad=True)
    with pytest.warns(orl.OfflineRLWarning):
        assert [len(episode) for episode in read(folder / "data")] == list(LENGTHS)


@pytest.mark.filterwarnings("error")
def test_depth_pictures_and_annotations_are_not_observed(folder):
    more = {
        "observation.images.far": {"dtype": "image", "info": {"is_depth_map": True}},
        "observation.depth": {"dtype": "image", "shape": [8, 8, 1]},
        "language_events": {"dtype": "language"},
    }
    edit_info(folder, lambda info: info["features"].update(more))
    events = [[{"camera": "top", "content": "go"}] * (row % 3) for row in range(24)]
    for path in folder.glob("data/*/*.parquet"):
        pq.write_table(pq.read_table(path).append_column("language_events", [events]), path)
    episodes = read(folder)
    assert set(episodes[0].obs) == {"state", "images.top", "images.wrist"}
    assert not [name for name in episodes[0].extras if "language" in name]


def add_depth(folder, content_of):
    feature = {"dtype": "image", "info": {"is_depth_map": True}}
    edit_info(folder, lambda info: info["features"].update({"observation.far": feature}))
    for path in folder.glob("data/*/*.parquet"):
        table = pq.read_table(path)
        steps = [int(state[0]) for state in table["observation.state"].to_pylist()]
        cells = [{"bytes": content_of(step), "path": None} for step in steps]
        pq.write_table(table.append_column("observation.far", [cells]), path)


def depth_file(millimetres, dtype="uint16", format="TIFF", shape=(192, 256)):
    stream = io.BytesIO()
    Image.fromarray(np.full(shape, millimetres, dtype)).save(stream, format)
    return stream.getvalue()


@pytest.mark.parametrize("stored", [("uint16", "TIFF"), ("float32", "TIFF"), ("uint16", "PNG")])
def test_chosen_depth_keeps_its_values(folder, stored):
    add_depth(folder, lambda step: depth_file(40_000 + step, *stored))
    for episode in read(folder, columns={"obs": ["state", "far"]}):
        assert episode.obs["far"][:, 5, 7, 0].tolist() == [40_000 + t for t in steps_of(episode.id)]


def test_chosen_depth_is_shrunk_for_a_cnn(folder, tmp_path, capsys):
    add_depth(folder, depth_file)
    data = orl.read(folder, columns={"obs": "far"})
    orl.train(orl.BC(batch_size=4), data, out=tmp_path / "run", steps=1)
    policy = orl.load_policy(tmp_path / "run")
    assert policy.act(np.ones((192, 256), "uint16")).shape == (2,)
    assert "float32[4, 96, 128]" in capsys.readouterr().out


SPOILED_DEPTH = {"cut": depth_file(1)[:300], "small": depth_file(1, shape=(8, 8)), "none": None}


@pytest.mark.parametrize("spoiled", SPOILED_DEPTH.values(), ids=SPOILED_DEPTH)
def test_a_damaged_depth_picture_is_named(folder, spoiled):
    add_depth(folder, lambda step: spoiled if step == steps_of(2)[1] else depth_file(step))
    with pytest.raises(orl.DataError, match=r"episode 2.*step 1 of .*observation.far.*expected"):
        read(folder, columns={"obs": "far"})


def test_what_we_write_has_percentiles(tmp_path):
    rng = np.random.default_rng(0)
    parts = [rng.normal(5 * part, 1, (steps, 2)) for part, steps in enumerate((3000, 40, 900))]
    data = orl.from_arrays(
        *[np.concatenate(parts)] * 2, episode_id=np.repeat([0, 1, 2], [3000, 40, 900])
    )
    data.write(tmp_path / "out", format="lerobot")
    stats = json.loads((tmp_path / "out/meta/stats.json").read_text())["action"]
    for name, share in {"q01": 0.01, "q50": 0.5, "q99": 0.99}.items():
        below = (np.concatenate(parts) <= stats[name]).mean(0)
        np.testing.assert_allclose(below, share, atol=0.002)


def test_a_camera_with_no_files_is_left_out_with_a_warning(folder):
    edit_info(
        folder, lambda info: info["features"].update(side={"dtype": "video", "shape": [8, 8, 3]})
    )
    with pytest.warns(orl.OfflineRLWarning, match="'side' is left out: it has no video files"):
        assert_numbered(read(folder))
    with pytest.raises(orl.DataError, match="'side' cannot be used"):
        orl.read(folder, columns={"obs": "side"})


@pytest.mark.parametrize("change", [{"storage_format": "lance"}, {"codebase_version": "v1.6"}])
def test_other_kinds_are_refused_by_name(folder, change):
    edit_info(folder, lambda info: info.update(change))
    with pytest.raises(orl.DataError, match=next(iter(change.values()))):
        orl.read(folder)


@pytest.mark.parametrize("part", ["data", "data/chunk-000/file-000.parquet"])
def test_the_tables_alone_warn_that_the_cameras_are_missing(folder, part):
    with pytest.warns(orl.OfflineRLWarning, match=f"without its cameras. Read {folder} "):
        assert len(read(folder / part)[0]) == LENGTHS[0]


def test_what_we_write_reads_back_the_same(folder, tmp_path, cli):
    assert cli("convert", folder, "--out", tmp_path / "copy", "--format", "lerobot")[0] == 0
    assert_numbered(read(tmp_path / "copy"))
    assert_same_episodes(read(tmp_path / "copy"), read(folder))
    stats = json.loads((tmp_path / "copy/meta/stats.json").read_text())
    steps = np.arange(sum(LENGTHS))
    assert stats["action"]["mean"] == pytest.approx([steps.mean(), -1])
    assert stats["action"]["std"] == pytest.approx([steps.std(), 0])
    assert np.shape(stats[TOP]["max"]) == (3, 1, 1)


@pytest.mark.parametrize("shape", [(3,), (1,), (3, 2), (12, 12), (12, 12, 3)])
def test_any_episodes_are_written_but_for_their_final_observations(tmp_path, shape):
    episodes = random_episodes(0, shape=shape, final=True)
    dataset(episodes[:2]).write(tmp_path / "copy", "json")
    with pytest.warns(orl.OfflineRLWarning, match="final observation"):
        dataset(episodes).write(tmp_path / "copy", "lerobot", overwrite=True)
    cut = [dataclasses.replace(e, obs=e.obs[:-1], truncated=not e.terminated) for e in episodes]
    assert_same_episodes(read(tmp_path / "copy"), cut)
    dataset(episodes).write(tmp_path / "copy", overwrite=True)
    assert [path.name for path in (tmp_path / "copy").iterdir()] == ["part-00000.parquet"]


def test_a_dataset_with_videos_is_not_overwritten(folder):
    with pytest.raises(orl.UserError, match="files that we did not write"):
        dataset(random_episodes(0)).write(folder, "lerobot", overwrite=True)


def test_what_was_not_observed_is_not_observed_after_writing(tmp_path):
    extras = {"states": np.ones((4, 5)), "observation.secret": np.ones(4)}
    data = orl.from_arrays(
        np.zeros((4, 2)), np.arange(4), extras={"depth": np.ones((4, 8, 8), "u1")}
    )
    data.write(tmp_path / "a", "lerobot")
    (episode,) = read(tmp_path / "a")
    assert episode.obs.shape == (4, 2)
    np.savez(tmp_path / "b.npz", obs=np.zeros((4, 2)), action=np.arange(4), **extras)
    orl.read(tmp_path / "b.npz").write(tmp_path / "b", "lerobot")
    (episode,) = read(tmp_path / "b")
    assert episode.obs.shape == (4, 2) and episode.extras["extra_states"].shape == (4, 5)


def test_an_episode_with_no_video_of_one_camera_is_named(folder):
    path = folder / "meta/episodes/chunk-000/file-000.parquet"
    table = pq.read_table(path)
    of_camera = [name for name in table.column_names if next(iter(CAMERAS)) in name]
    pq.write_table(table[:4], path)
    pq.write_table(table[4:].drop_columns(of_camera), path.with_name("file-001.parquet"))
    with pytest.raises(orl.DataError, match="episode 4: meta/episodes names no video"):
        read(folder)
