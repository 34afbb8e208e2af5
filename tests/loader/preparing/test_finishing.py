"""Preparing gives the same episodes, however often it is killed, and whatever finishes it."""

import contextlib
import json

import numpy as np
import pytest
from helpers import assert_same_episodes, random_episodes, read, step_rows, write_parquet

import offline_rl as orl
from offline_rl.data.prepared.writer import FolderWriter
from offline_rl.data.stitching import partitions

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("ignore:The data takes")]
BUDGETS = [None, "30kB", "200kB", "5MB"]


class Killed(BaseException):
    pass


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    """So that a few kilobytes are gathered in every way that large data is."""
    monkeypatch.setattr("offline_rl.core.memory._SMALLEST_WORKSPACE", 2**14)
    monkeypatch.setattr("offline_rl.core.memory.require", lambda *arguments: None)
    monkeypatch.setattr("offline_rl.loader.preparing.recipe._SMALLEST_SHARD_BYTES", 2**11)
    sizes = {
        "SMALL_BUCKET": 2**12,
        "LARGE_BUCKET": 2**14,
        "SINGLE_PARTITION": 2**15,
        "PARTITION": 2**13,
    }
    for name, nbytes in sizes.items():
        monkeypatch.setattr(partitions, f"_{name}_BYTES", nbytes)


def write_log(folder, rng):
    """Files of uneven sizes. Episodes follow each other, take turns in a file, or are scattered."""
    episodes = random_episodes(rng.integers(99), count=int(rng.integers(40, 160)), final=True)
    rows = step_rows(episodes)
    layout = rng.integers(3)
    if layout == 2:
        rows.sort(key=lambda row: row["t"])
    starts = [n for n, row in enumerate(rows) if n and (layout != 1 or row["t"] == 0)]
    cuts = [0, *np.sort(rng.choice(starts, 4, replace=False)), len(rows)]
    for number in range(5):
        part = rows[cuts[number] : cuts[number + 1]]
        write_parquet(
            folder / f"{number}.parquet", sorted(part, key=lambda row: row["t"]) if layout else part
        )
    return episodes


@contextlib.contextmanager
def killed_after(writes):
    put, left = FolderWriter._put, iter(range(writes))

    def dying(writer, name, content):
        if next(left, None) is None:
            raise Killed
        put(writer, name, content)

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
        patch.setattr(FolderWriter, "_put", dying)
        yield


def parts_of(folder):
    parts = json.loads((folder / "prepared.json").read_text())["parts"]
    return [(part["span"], sum(shard["episodes"] for shard in part["shards"])) for part in parts]


@pytest.mark.parametrize(
    ("seed", "engines"),
    [
        *((seed, ["local"]) for seed in range(20)),
        *(pytest.param(seed, ["local", "ray"], marks=pytest.mark.ray) for seed in range(20, 24)),
    ],
)
def test_random_kills_budgets_and_engines(tmp_path, seed, engines):
    rng = np.random.default_rng(seed)
    episodes = write_log(tmp_path / "log", rng)

    def prepare(out):
        data = orl.read(tmp_path / "log", engine=str(rng.choice(engines)), episode_ids="global")
        orl.prepare(data, tmp_path / out, memory_budget=BUDGETS[rng.integers(len(BUDGETS))])

    for _ in range(3):
        with killed_after(int(rng.integers(2, 14))):
            prepare("out")
        shards = sorted((tmp_path / "out").glob("*-0*.arrow"))
        if shards and rng.random() < 0.5:
            shards[rng.integers(len(shards))].unlink()
    prepare("out")
    found = read(tmp_path / "out")
    assert_same_episodes(sorted(found, key=lambda each: each.id), episodes)
    prepare("unbroken")
    assert_same_episodes(found, read(tmp_path / "unbroken"))
    assert parts_of(tmp_path / "out") == parts_of(tmp_path / "unbroken")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda parts: parts.pop(1), "does not start where"),
        (lambda parts: parts.pop(), "last parts are missing"),
        (lambda parts: parts.append(parts[0]), "a shard twice"),
        (lambda parts: parts[0]["shards"].pop(), "episodes"),
        (lambda parts: parts[0]["shards"][0].update(episodes=1000), "episodes"),
    ],
)
def test_a_folder_that_lacks_or_repeats_episodes_is_refused(
    frame_files, tmp_path, change, message, monkeypatch
):
    monkeypatch.undo()
    orl.prepare(orl.read(frame_files), tmp_path / "out")
    manifest = json.loads((tmp_path / "out/prepared.json").read_text())
    change(manifest["parts"])
    (tmp_path / "out/prepared.json").write_text(json.dumps(manifest))
    with pytest.raises(orl.DataError, match=message):
        read(tmp_path / "out")
