import json

import h5py
import numpy as np
import pytest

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
    with pytest.raises(orl.UserError, match=r"data.*read whole needs about .* budget of 2 MB"):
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
