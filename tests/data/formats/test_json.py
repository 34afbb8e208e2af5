import gzip
import json
import zipfile

import numpy as np
import pytest
from helpers import assert_same_episodes, lines, random_episodes, read, step_rows, without

import offline_rl as orl
from offline_rl.data.tables import packed

EPISODES = random_episodes(0, final=True)
ROWS = step_rows(EPISODES)
RLLIB_NAMES = {
    "episode_id": "eps_id",
    "next_obs": "new_obs",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminateds",
    "truncated": "truncateds",
}


def sample_batch(rows, pack=False):
    batch = {RLLIB_NAMES.get(name, name): [row[name] for row in rows] for name in rows[0]}
    for name in ("obs", "new_obs") if pack else ():
        batch[name] = packed.pack(np.array(batch[name], np.float32))
    return {"type": "SampleBatch", **batch}


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("wrapper", ["bare", "value", "multi-agent"])
def test_rllib_json_with_lines_that_cut_episodes(tmp_path, pack, wrapper):
    batches = [sample_batch(ROWS[start : start + 7], pack) for start in range(0, len(ROWS), 7)]
    if wrapper == "multi-agent":
        batches = [
            {"type": "MultiAgentBatch", "count": 7, "policy_batches": {"p": b}} for b in batches
        ]
    (tmp_path / "log").write_text(lines({"value": b} if wrapper == "value" else b for b in batches))
    assert_same_episodes(read(tmp_path), EPISODES)


def test_agents_that_share_an_episode_have_a_trajectory_each(tmp_path):
    first, second = (
        step_rows([orl.Episode(**vars(e) | {"id": 7})]) for e in (EPISODES[0], EPISODES[2])
    )
    rows = [row | {"agent_index": 0} for row in first] + [
        row | {"agent_index": 1} for row in second
    ]
    batch = sample_batch(sorted(without(rows, "next_obs"), key=lambda row: row["t"]))
    (tmp_path / "a.json").write_text(lines([batch]))
    assert sorted(map(len, read(tmp_path))) == sorted([len(first), len(second)])


@pytest.mark.parametrize("container", ["plain", "gz", "zip", "document"])
def test_one_step_a_line(tmp_path, container):
    text, path = lines(ROWS), tmp_path / "data"
    if container == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("data.json", text)
    else:
        content = (json.dumps(ROWS, indent=1) if container == "document" else text).encode()
        path.write_bytes(gzip.compress(content) if container == "gz" else content)
    assert_same_episodes(read(path), EPISODES)
