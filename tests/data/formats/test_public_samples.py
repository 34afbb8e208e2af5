"""Files that other projects wrote, against what their own readers find in them."""

import functools
import gzip
import json
import runpy
import sys
import warnings

import numpy as np
import pytest
from helpers import SHARED, assert_same_episodes, train

import offline_rl as orl
from offline_rl.core import column_names
from offline_rl.data.formats.tfrecord import tf_example

EXPECTED = json.loads((SHARED / "expected.json").read_text())["datasets"] if SHARED.is_dir() else {}
READABLE = [name for name, facts in EXPECTED.items() if "inspect" in facts]
REPLAY = "real/rllib_json/pendulum_replay_v1.1.0_first1000.json"
pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if "enormous" in n else n for n in READABLE]
)
def test_counts_and_sums(shared, name):
    facts, data = EXPECTED[name], orl.read(shared / name)
    found, episodes = orl.inspect(data), list(data.episodes())
    assert found["episodes"] == facts["inspect"]["episodes"]
    assert found["steps"] == facts["inspect"]["steps"]
    assert found["reward_sum"] == pytest.approx(facts["reward_sum"], rel=1e-6)

    # RLDS-style readers count the final observation as a row.
    counts_final = facts["steps"] > found["steps"]
    sums = {}
    for episode in episodes:
        for path, rows in column_names.flatten("obs", episode.obs).items():
            if rows.dtype.kind in "biuf":
                own = rows if counts_final else rows[: len(episode)]
                sums[path] = sums.get(path, 0) + own.sum(dtype=np.float64)
    if isinstance(facts["obs_sum"], dict):
        for part, total in facts["obs_sum"].items():
            if not part.startswith("image_"):
                assert sums[f"obs/{part}"] == pytest.approx(total, rel=1e-6)
    elif isinstance(facts["obs_sum"], int):
        assert sum(sums.values()) == facts["obs_sum"]
    else:
        assert sum(sums.values()) == pytest.approx(facts["obs_sum"], rel=1e-6, abs=1e-5)
    if not counts_final:
        total = sum(episode.actions.sum(dtype=np.float64) for episode in episodes)
        assert total == pytest.approx(facts["action_sum"], rel=1e-6)


def test_steps_after_the_last_end_flag_are_an_unfinished_episode(shared):
    episodes = list(orl.read(shared / REPLAY).episodes())
    assert [(len(e), e.terminated) for e in episodes] == [(199, True)] * 5 + [(5, False)]


@pytest.mark.ray
@pytest.mark.parametrize(
    "name",
    [
        "real/rllib_json/cartpole_large.json",
        "real/rllib_rows/cartpole-v1_large",
        "real/rl_unplugged/atari_episodes_ordered/Asterix",
        "written/rl_unplugged/atari/Asterix",
        "written/rllib_recorded/episodes_pendulum_chunks",
        "written/minari/cartpole-hdf5-v0",
    ],
)
def test_both_engines_give_the_same_episodes(shared, name):
    local, on_ray = (orl.read(shared / name, engine=engine) for engine in ("local", "ray"))
    assert_same_episodes(on_ray.episodes(), local.episodes())


def test_rllib_s_writes_that_repeat_the_earlier_ones_are_read_once(shared):
    found = orl.inspect(orl.read(shared / "written/rllib_recorded/rows_cartpole_repeated"))
    assert [found[name] for name in ("steps", "terminated", "truncated")] == [90, 4, 1]


def test_rllib_s_dones_at_a_time_limit_are_truncations(shared):
    found = orl.inspect(orl.read(shared / "real/rllib_json/pendulum_large.json"))
    assert (found["terminated"], found["truncated"], found["warnings"]) == (0, 30, [])


def test_a_folder_with_no_shards_is_refused(shared):
    with pytest.raises(orl.DataError, match="holds none of them"):
        orl.read(shared / "real/rlds/metadata_only")


def test_one_policy_of_two(shared):
    path = shared / "written/rllib_json/multiagent_two_policies.json"
    names = json.loads(path.read_text().splitlines()[0])["policy_batches"]
    steps = [orl.inspect(orl.read(path, policy=name))["steps"] for name in names]
    assert sum(steps) == 149 and min(steps) > 0


@pytest.mark.parametrize("layout", ["atari_episodes", "atari_episodes_ordered"])
def test_the_published_atari_rewards_are_moved_to_their_actions_once(shared, layout, tmp_path):
    path = shared / "real/rl_unplugged" / layout / "Asterix"
    records = gzip.decompress(min(path.iterdir()).read_bytes())
    first = tf_example.parse(records[12 : 12 + int.from_bytes(records[:8], "little")])
    stored = tf_example.column(first, "clipped_rewards")
    orl.read(path).write(tmp_path / "copy", format="tfrecord", layout="episodes")
    for data in (orl.read(path), orl.read(path, shift_rewards=True), orl.read(tmp_path / "copy")):
        rewards = next(data.episodes()).rewards
        assert list(np.flatnonzero(rewards)) == list(np.flatnonzero(stored) + 1) != []


@pytest.mark.parametrize(
    "name", ["real/rllib_rows/cartpole-v1_large", "real/rllib_json/cartpole_large.json"]
)
def test_bc_solves_cartpole(shared, cli, tmp_path, name):
    cli("train", "bc", "--data", shared / name, "--out", tmp_path, "--steps", 1000)
    _, out, _ = cli("evaluate", tmp_path, "--env", "CartPole-v1", "--json")
    assert json.loads(out)["return_mean"] >= 400


@pytest.mark.slow
def test_bc_solves_pendulum_once_its_actions_are_rescaled(shared, cli, tmp_path):
    command = (
        "train",
        "bc",
        "--data",
        shared / "real/rllib_rows/pendulum-v1_enormous",
        "--env",
        "Pendulum-v1",
    )
    code, _, error = cli(*command, "--out", tmp_path / "raw", "--steps", 1)
    assert code == 2 and "fills ±1" in error and "--action-scale normalized" in error
    cli(*command, "--out", tmp_path / "run", "--steps", 2000, "--action-scale", "normalized")
    assert orl.evaluate(tmp_path / "run", episodes=32)["return_mean"] >= -200


@pytest.mark.parametrize(
    "name", ["real/rl_unplugged/atari_episodes/Asterix", "written/rl_unplugged/atari/Asterix"]
)
def test_bc_learns_from_asterix(shared, tmp_path, name):
    losses = []
    model = orl.Model(convs=((8, 8, 4), (8, 4, 2)), hidden=(32,))
    settings = {
        "model": model,
        "steps": 60,
        "log_every": 10,
        "callback": lambda r: losses.append(r["loss"]),
    }
    train(orl.BC(batch_size=32), orl.read(shared / name), tmp_path, **settings)
    assert losses[-1] < losses[0] - 0.05


@pytest.mark.parametrize(
    "engine", ["local", pytest.param("ray", marks=[pytest.mark.ray, pytest.mark.slow])]
)
def test_the_robot_datasets(shared, engine, monkeypatch, capsys):
    monkeypatch.setattr(orl, "read", functools.partial(orl.read, engine=engine))
    monkeypatch.setattr(sys, "argv", ["check.py"])
    with pytest.raises(SystemExit) as ending, warnings.catch_warnings():
        runpy.run_path(str(shared / "robots" / "check.py"))
    assert not ending.value.code, capsys.readouterr().out
