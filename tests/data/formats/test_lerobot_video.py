import pickle

import av
import fsspec
import numpy as np
import pytest
import robots
from helpers import read, train
from robots import CAMERAS, LENGTHS, numbers_in, steps_of, write_lerobot

import offline_rl as orl
from offline_rl.connectors import Resize
from offline_rl.core.specs import Spec
from offline_rl.core.video_frames import VideoFrames
from offline_rl.data.formats.lerobot.video import VideoFile
from offline_rl.data.prepared.compressing import Compressor
from offline_rl.data.storage.store import Storage

TOP, WRIST = CAMERAS
CODECS = ["B_FRAMES", "OPEN_GOP", "AV1", "MPEG4"]


@pytest.fixture
def large(tmp_path, monkeypatch):
    """The cameras give 240x320 noise."""
    noise = np.random.default_rng(0).integers(0, 256, (240, 320, 3), "u1")
    usual = VideoFrames.of

    def frames(video, numbers):
        return (np.roll(noise, number, 0) for number in numbers)

    monkeypatch.setattr(VideoFile, "frames", frames)
    spec = Spec(noise.shape, "uint8")
    monkeypatch.setattr(VideoFrames, "of", lambda v, n, _, budget: usual(v, n, spec, budget))
    return write_lerobot(tmp_path / "large")


def pixels_of(episodes):
    return [
        {key: each.obs[key].tolist() for key in ("images.top", "images.wrist")} for each in episodes
    ]


@pytest.mark.parametrize("codec", CODECS)
def test_any_rows_are_the_frames_of_a_plain_decoding(tmp_path, codec):
    folder = write_lerobot(tmp_path / "data", codec=getattr(robots, codec))
    blocks = list(orl.read(folder)._source.map())
    column = VideoFrames.concat([block.columns["obs/images.top"] for block in blocks])
    plain = []
    for path in sorted(folder.glob(f"videos/{TOP}/*/*.mp4")):
        with av.open(str(path)) as video:
            plain += [frame.to_ndarray(format="rgb24") for frame in video.decode()]
    rng = np.random.default_rng(0)
    for _ in range(10):
        rows = rng.integers(len(plain), size=12)
        rows = np.sort(rows) if rng.random() < 0.5 else rows
        found = np.concatenate(list(column.take(rows).in_slices(5)))
        assert np.array_equal(found, np.array(plain)[rows])


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
@pytest.mark.parametrize("codec", CODECS)
def test_a_selection_is_written_as_the_same_video(tmp_path, codec, version):
    data = orl.read(write_lerobot(tmp_path / "data", version, getattr(robots, codec)))
    for chosen in ([0, 2, 3, 5], [1, 2, 3, 4], [3]):
        data[chosen].write(tmp_path / "copy", "lerobot", overwrite=True)
        assert pixels_of(read(tmp_path / "copy")) == pixels_of(data[chosen])
        assert list((tmp_path / "copy").glob(f"videos/{WRIST}/*/*.mp4"))


@pytest.mark.parametrize("codec", CODECS)
def test_trimmed_and_split_episodes_stay_video(tmp_path, codec):
    data = orl.read(write_lerobot(tmp_path / "data", codec=getattr(robots, codec)))
    edited = data.map(lambda episode: [episode[9:], episode[2:5]])
    with pytest.warns(UserWarning, match="final observation"):
        edited.write(tmp_path / "copy", "lerobot")
    assert list((tmp_path / "copy").glob(f"videos/{TOP}/*/*.mp4"))
    parts = [
        steps_of(n)[part] for n in range(len(LENGTHS)) for part in (slice(9, None), slice(2, 5))
    ]
    found = [numbers_in(episode.obs["images.top"]) for episode in read(tmp_path / "copy")]
    assert found == list(filter(None, parts))


def test_pixels_that_were_changed_in_place_are_what_is_written(tmp_path):
    def darken(episode):
        episode.obs["images.top"][:] = 7
        return episode

    orl.read(write_lerobot(tmp_path / "data")).map(darken).write(tmp_path / "copy", "lerobot")
    assert all((episode.obs["images.top"] == 7).all() for episode in read(tmp_path / "copy"))


def test_other_formats_get_the_pixels(tmp_path):
    data = orl.read(write_lerobot(tmp_path / "data"))
    data.write(tmp_path / "copy")
    assert pixels_of(read(tmp_path / "copy")) == pixels_of(data)


def test_a_remote_video_is_opened_once(tmp_path, monkeypatch):
    fsspec.filesystem("memory").put(
        str(write_lerobot(tmp_path / "data")), f"/{tmp_path.name}", True
    )
    opened = []
    usual = Storage.open
    monkeypatch.setattr(Storage, "open", lambda *given: opened.append(given[1]) or usual(*given))
    data = orl.read(f"memory://{tmp_path.name}")
    train(orl.BC(batch_size=2), data, tmp_path / "run", steps=2)
    assert numbers_in(data[2].obs["images.top"]) == steps_of(2)
    videos = [path for path in opened if path.endswith(".mp4")]
    assert len(videos) == len(set(videos)) == 4


def test_the_defaults_make_large_video_small(large, tmp_path):
    policy = train(orl.BC(batch_size=2), orl.read(large), tmp_path / "run", steps=2).policy
    assert repr(policy).count("uint8[3, 96, 128]") == 2
    first = orl.read(large)[0]
    assert policy.act({key: rows[0] for key, rows in first.obs.items()}).shape == (2,)
    prepared = orl.prepare(orl.read(large), tmp_path / "prepared")
    assert prepared[0].obs["images.top"].shape == (LENGTHS[0], 96, 128, 3)
    for larger in (Resize(224), Resize(96, 224)):
        with pytest.raises(orl.UserError, match="prepared at 96x128"):
            orl.batches(prepared, connectors=[larger])


def test_full_size_video_is_streamed_and_not_cached(large, cache, monkeypatch):
    monkeypatch.setattr("offline_rl.data.formats.lerobot._step_bytes", lambda *given: 10**7)
    with pytest.warns(UserWarning, match="not unpacked onto the disk"):
        batches = orl.batches(orl.read(large), batch_size=2, epochs=1, memory_budget="200MB")
        actions = [action for batch in batches for action in batch["action"][:, 0].tolist()]
    assert sorted(actions) == list(range(sum(LENGTHS)))
    assert not list(cache.rglob("*.arrow"))


@pytest.mark.parametrize("engine", ["local", pytest.param("ray", marks=pytest.mark.ray)])
def test_frames_that_pass_through_a_file_are_the_same(tmp_path, monkeypatch, engine):
    folder = write_lerobot(tmp_path / "data")
    monkeypatch.setattr("offline_rl.loader.preparing.recipe.LEAST_IN_MEMORY", 1)
    monkeypatch.setattr("offline_rl.loader.preparing.recipe._BLOCKS_PER_WORKER", 2**40)
    monkeypatch.setattr("offline_rl.loader.row_stages._SLICE_BYTES", 1)
    prepared = orl.prepare(orl.read(folder, engine=engine), tmp_path / "prepared")
    assert pixels_of(prepared) == pixels_of(orl.read(folder))


def test_a_column_in_a_temporary_file_can_be_sent_to_another_process():
    frames = np.random.default_rng(0).integers(0, 9, (9, 40, 40), "u1")
    compressor = Compressor(room=1)
    for part in np.split(frames, 3):
        compressor.add(part)
    assert np.array_equal(pickle.loads(pickle.dumps(compressor.column())).unpack(), frames)
