"""What `train` and `batches` read before their first batch, and what they keep in the cache."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import (
    CountingFileSystem,
    assert_frames_fit_actions,
    assert_same_weights,
    joined,
    resume,
    train,
    write_frames,
)

import offline_rl as orl
from offline_rl.connectors import DecodePNG, FrameStack, NormalizeObs
from offline_rl.data.prepared.writer import FolderWriter

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("ignore:The data takes")]
CNN = orl.Model(convs=((4, 4, 4),), hidden=(8,))


def mapped(path, **options):
    loader = orl.batches(orl.read(path), memory_budget="100kB", **options)
    assert loader._memory.mode == "mapped"
    return loader


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.fixture(scope="module")
def large_files(tmp_path_factory):
    """So large that the few bytes which show a file's format and schema hardly count."""
    folder = tmp_path_factory.mktemp("large")
    rng = np.random.default_rng(0)
    steps = np.arange(1500)
    for part in range(4):
        obs = rng.normal(size=(len(steps), 400)).astype(np.float32)
        data = orl.from_arrays(obs, steps % 3, steps % 2, terminated=steps % 50 == 49)
        data.write(folder / "episodes" / str(part))
        table = {"episode_id": steps // 50 + 100 * part, "obs": list(obs), "action": steps % 3}
        write_table(folder / "steps" / f"{part}.parquet", table)
    return folder


def write_table(path, columns):
    import pyarrow as pa
    import pyarrow.parquet as pq

    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=100)


@pytest.mark.parametrize("budget", [None, "1MB"])
@pytest.mark.parametrize("layout", ["episodes", "steps"])
def test_files_are_read_once_and_not_at_all_from_the_cache(large_files, tmp_path, layout, budget):
    def bytes_read(out, **settings):
        filesystem = CountingFileSystem()
        data = orl.read(large_files / layout, filesystem=filesystem)
        train(orl.BC(), data, tmp_path / out, connectors=[NormalizeObs()], **settings)
        return filesystem.bytes_read

    size = size_of(large_files / layout)
    assert size <= bytes_read("first", memory_budget=budget) < 1.4 * size
    if budget:
        assert bytes_read("second", memory_budget=budget) == 0
        assert bytes_read("second", resume=True, steps=8) == 0


def test_a_run_is_the_same_in_memory_and_mapped_and_may_change_between_them(frame_files, tmp_path):
    settings = {"model": CNN, "connectors": [DecodePNG(), FrameStack(2), NormalizeObs()]}
    train(orl.MARWIL(), orl.read(frame_files), tmp_path / "a", steps=8, **settings)
    train(orl.MARWIL(), orl.read(frame_files), tmp_path / "b", memory_budget="100kB", **settings)
    resume(tmp_path / "b", steps=8, memory_budget="1GB", progress=False)
    assert_same_weights(tmp_path / "a", tmp_path / "b")


def test_data_that_fits_leaves_nothing_on_disk(frame_files, cache):
    assert_frames_fit_actions(orl.batches(orl.read(frame_files)))
    assert not list(cache.glob("*/"))


def test_a_changed_added_or_removed_file_is_never_served_from_the_cache(tmp_path):
    def write(name, first):
        columns = {"obs": list(np.zeros((300, 200), np.float32)), "action": first + np.arange(300)}
        write_table(tmp_path / "data" / name, columns | {"episode_id": columns["action"] // 10})

    def actions():
        return sorted(joined(mapped(tmp_path / "data"))["action"])

    write("a.parquet", 0)
    assert actions() == list(range(300))
    before = (tmp_path / "data" / "a.parquet").stat()
    write("a.parquet", 300)
    os.utime(tmp_path / "data" / "a.parquet", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert actions() == list(range(300, 600))
    write("b.parquet", 0)
    assert actions() == list(range(600))
    (tmp_path / "data" / "a.parquet").unlink()
    assert actions() == list(range(300))


def test_a_file_that_changes_while_it_is_prepared_is_an_error(frame_files, monkeypatch):
    finish = FolderWriter.finish_part

    def change_first_file(*arguments):
        shutil.copy(frame_files / "1.parquet", frame_files / "0.parquet")
        finish(*arguments)

    monkeypatch.setattr(FolderWriter, "finish_part", change_first_file)
    with pytest.raises(orl.DataError, match=r"0\.parquet has changed"):
        mapped(frame_files)


def test_a_user_s_stage_is_not_cached(frame_files):
    for added in (1, 2):
        batch = joined(mapped(frame_files, connectors=[DecodePNG(), lambda obs, n=added: obs + n]))
        np.testing.assert_array_equal(batch["obs"][:, 0, 5, 5], batch["action"] // 50 + added)


@pytest.mark.parametrize("pattern", ["*-00001-*", "*-source-example.arrow", "prepared.json"])
@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(b"junk"), os.unlink])
def test_a_damaged_entry_is_mended(frame_files, cache, pattern, harm):
    mapped(frame_files)
    harm(next(cache.glob(f"*/{pattern}")))
    assert_frames_fit_actions(mapped(frame_files))


def test_two_runs_at_once_share_the_work(frame_files, monkeypatch):
    finished, finish = [], FolderWriter.finish_part
    monkeypatch.setattr(FolderWriter, "finish_part", lambda *a: finished.append(a[1]) or finish(*a))
    with ThreadPoolExecutor(2) as pool:
        for loader in pool.map(mapped, [frame_files] * 2):
            assert_frames_fit_actions(loader)
    assert sorted(finished) == [0, 1, 2, 3]


def test_the_limit_removes_the_oldest_entry_that_is_out_of_use(cli, tmp_path, cache, monkeypatch):
    def cached():
        entries = json.loads(cli("cache", "list", "--json")[1])["entries"]
        return [entry["data"][-1] for entry in entries]

    for name in "abcd":
        write_frames(tmp_path / name)
    in_use = mapped(tmp_path / "a")
    monkeypatch.setenv("OFFLINE_RL_CACHE_LIMIT", str(int(3.8 * size_of(cache))))
    for name in "bcd":
        mapped(tmp_path / name)
    # Parsed tables take room too while "d" is prepared.
    assert cached() in (["d", "c", "a"], ["d", "a"])
    assert "in use" in cli("cache", "clear")[1]
    assert cached() == ["a"]
    assert_frames_fit_actions(in_use)


def test_data_that_the_disk_cannot_take_is_streamed(frame_files, cache, monkeypatch):
    monkeypatch.setenv("OFFLINE_RL_CACHE_LIMIT", "50kB")
    with pytest.warns(orl.OfflineRLWarning, match="OFFLINE_RL_CACHE_LIMIT.*it is streamed"):
        loader = orl.batches(orl.read(frame_files), memory_budget="500kB")
    assert loader._memory.mode == "streamed"
    assert_frames_fit_actions(loader)
    assert not list(cache.glob("*/*.arrow"))
