import json

import h5py
import numpy as np
import pytest
from helpers import write_parquet

import offline_rl as orl
from offline_rl.core import memory

NUMBERS = 200_000


def json_document(path):
    path.write_text(json.dumps([{"obs": [0.5] * NUMBERS, "action": 0}], indent=1))


def json_lines(path):
    rows = [{"obs": [0.5], "action": 0}] * 5 + [{"obs": [0.5] * 2 * NUMBERS, "action": 0}]
    path.write_text("\n".join(map(json.dumps, rows)))


def csv(path):
    path.write_text("obs,action,note\n1,0,a\n1,0," + "a" * 10 * NUMBERS)


def parquet(path):
    obs = np.random.default_rng(0).normal(size=(NUMBERS, 4))
    orl.from_arrays(obs, np.zeros(NUMBERS, int)).write(path)


def minari(path):
    with h5py.File(path, "w") as top:
        for number, steps in enumerate([5, NUMBERS]):
            group = top.create_group(f"episode_{number}")
            group["observations"] = np.zeros((steps + 1, 4))
            for name in ("actions", "rewards", "terminations", "truncations"):
                group[name] = np.zeros(steps)


def tfrecord(path):
    frames = np.random.default_rng(0).integers(256, size=(200, 84, 84), dtype=np.uint8)
    orl.from_arrays(frames, np.zeros(200, int), np.zeros(200)).write(path, format="tfrecord")


@pytest.mark.parametrize("write", [json_document, json_lines, csv, parquet, minari, tfrecord])
def test_a_record_past_the_budget_is_refused_and_never_skipped(tmp_path, monkeypatch, write):
    monkeypatch.setattr(memory, "_SMALLEST_WORKSPACE", 0)
    write(tmp_path / "data")
    with pytest.raises(orl.UserError, match=r"data.*read whole needs at least .* budget of 2 MB"):
        orl.inspect(orl.read(tmp_path / "data", skip_bad=True), memory_budget="2MB")


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/jobs/one", "jobs/memory.max"),
        ("4:memory:/jobs/one", "memory/jobs/one/memory.limit_in_bytes"),
    ],
)
def test_the_default_budget_is_half_of_the_container(tmp_path, monkeypatch, line, file):
    (tmp_path / "own").write_text(line)
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("8000000\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    assert memory.budget_bytes(None) == 4_000_000


def test_long_texts_that_come_late_are_read_a_few_rows_at_a_time(tmp_path):
    notes = ["short"] * 500 + ["long" * 5000] * 1500
    rows = [{"episode": n // 10, "obs": n, "action": 0, "note": x} for n, x in enumerate(notes)]
    source = orl.read(write_parquet(tmp_path / "log.parquet", rows))._source
    source.budget = memory.Budget(40_000_000)
    blocks = list(source.map())
    assert sum(block.steps for block in blocks) == 2000
    assert max(block.nbytes for block in blocks) < 8_000_000


def test_an_episode_past_the_budget_is_refused_with_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_SMALLEST_WORKSPACE", 2**19)
    for number, steps in enumerate([5, 20_000]):
        rows = [{"episode": number, "obs": n, "action": 0} for n in range(steps)]
        write_parquet(tmp_path / f"{number}.parquet", rows)
    with pytest.raises(orl.UserError, match=r"1\.parquet: an episode of 20,000 rows"):
        orl.inspect(orl.read(tmp_path), memory_budget="500kB")
