"""Users' own formats."""

import json
import os
import textwrap

import numpy as np
import pytest
from helpers import assert_same_episodes, dataset, python, random_episodes

import offline_rl as orl
from offline_rl.data.formats import registry

EPISODES = random_episodes(0, final=True)
PLUGIN = """
import json
import numpy as np
import offline_rl as orl

class Lines(orl.Format):
    name = "lines"

    def detect(self, file, head):
        return head.startswith(b"LINES\\n")

    def read(self, file, options):
        with file.open() as stream:
            for line in stream.readlines()[1:]:
                obs, actions, rewards, terminated, truncated, id_ = json.loads(line)
                yield orl.Episode(
                    obs=np.float32(obs), actions=actions, rewards=np.float32(rewards),
                    terminated=terminated, truncated=truncated, id=id_,
                )

    def write(self, stream, episodes):
        stream.write(b"LINES\\n")
        for e in episodes:
            arrays = [e.obs.tolist(), e.actions.tolist(), e.rewards.tolist()]
            stream.write(json.dumps([*arrays, e.terminated, e.truncated, e.id]).encode() + b"\\n")
"""


@pytest.fixture
def code(tmp_path):
    file = tmp_path / f"format_{tmp_path.name}.py"
    file.write_text(PLUGIN + "\norl.register_format(Lines())\n")
    return file


def test_a_format_works_in_every_command(code, tmp_path, cli):
    def run(*arguments):
        status, out, error = cli(*arguments, "--code", code)
        assert status == 0 and "neither" not in error, error
        return out

    logs = tmp_path / "logs"
    run("record", "--env", "CartPole-v1", "--steps", 200, "--format", "lines", "--out", logs)
    assert os.listdir(logs) == ["part-00000.lines"]
    found = json.loads(run("inspect", logs, "--json"))
    assert (found["format"], found["steps"], found["reward_sum"]) == ("lines", 200, 200)
    for again in ([], ["--overwrite"]):
        run("convert", logs, "--format", "lines", "--out", tmp_path / "copy", *again)
    assert_same_episodes(orl.read(tmp_path / "copy").episodes(), orl.read(logs).episodes())
    run("train", "bc", "--data", logs, "--steps", 2, "--out", tmp_path / "run")
    assert "Step 3" in run("train", "--resume", "--steps", 3, "--out", tmp_path / "run")
    assert "200 steps" in run("evaluate", tmp_path / "run", "--data", logs, "--fqe-updates", 0)


@pytest.mark.ray
def test_a_format_reaches_ray_s_workers(code, tmp_path, cli):
    dataset(EPISODES).write(tmp_path / "data")
    cli(
        "convert", tmp_path / "data", "--format", "lines", "--out", tmp_path / "own", "--code", code
    )
    assert_same_episodes(orl.read(tmp_path / "own", engine="ray").episodes(), EPISODES)


def test_an_entry_point_registers_a_format_and_a_broken_one_only_warns(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    info = tmp_path / "plugin-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    points = "[offline_rl.formats]\nlines = plugin:Lines\nbroken = plugin:Absent\n"
    (info / "entry_points.txt").write_text(points)
    (tmp_path / "log").write_text("LINES\n[[[0], [1]], [1], [2], true, false, 0]\n")
    code = "import offline_rl as orl; print(orl.inspect(orl.read('log'))['reward_sum'])"
    result = python(textwrap.dedent(code), cwd=tmp_path)
    assert result.stdout == "2.0\n" and "plugin:Absent cannot be loaded" in result.stderr


class Steps(orl.Format):
    name = "steps"
    yields_steps = True

    def detect(self, file, head):
        return file.name.endswith(".steps")

    def read(self, file, options):
        with file.open() as stream:
            rows = np.loadtxt(stream, ndmin=2)
        for part in np.array_split(rows, 2):
            yield {"run": part[:, 0], "t": part[:, 1], "obs": part[:, 2:4], "action": part[:, 4]}


def test_tables_of_steps_get_the_column_options_and_are_stitched_across_files(tmp_path):
    orl.register_format(Steps())
    (tmp_path / "a.steps").write_text("7 1 3 4 1\n8 0 5 6 0\n")
    (tmp_path / "b.steps").write_text("8 1 7 8 1\n7 0 1 2 0\n")
    episodes = orl.read(tmp_path, columns={"episode_id": "run"}).episodes()
    assert {e.id: e.obs.tolist() for e in episodes} == {7: [[1, 2], [3, 4]], 8: [[5, 6], [7, 8]]}


def test_a_reader_s_failure_has_its_file_and_can_be_skipped(tmp_path):
    orl.register_format(Steps())
    (tmp_path / "a.steps").write_text("7 0 3 4 1\n7 1 5 6 0\n")
    (tmp_path / "b.steps").write_text("junk\n")
    with pytest.raises(orl.DataError, match=r"b.steps: expected a whole steps file \(could not"):
        orl.inspect(orl.read(tmp_path))
    found = orl.inspect(orl.read(tmp_path, skip_bad=True))
    assert (found["steps"], found["skipped_records"]) == (2, 1)


def test_mistakes_in_a_format_are_named(tmp_path):
    (tmp_path / "a.steps").write_text("7 0 3 4 1\n7 1 5 6 0\n")
    for wrong, message in ((Steps, "an instance"), (orl.Format(), "needs a name")):
        with pytest.raises(orl.UserError, match=message):
            orl.register_format(wrong)
    with pytest.raises(orl.UserError, match="built-in"):
        orl.register_format(type("Mine", (Steps,), {"name": "csv"})())
    orl.register_format(type("Mine", (Steps,), {"yields_steps": False})())
    with pytest.raises(orl.UserError, match="set yields_steps = True"):
        orl.inspect(orl.read(tmp_path))
    with pytest.raises(orl.UserError, match=r"format must be one of .*'tfrecord', 'json'"):
        dataset(EPISODES).write(tmp_path / "out", "steps")


def test_the_built_in_formats_have_the_same_interface():
    assert all(isinstance(each, orl.Format) for each in registry.formats())
    assert {"csv", "json", "parquet", "rlds"} <= {each.name for each in registry.formats()}


class Reels(orl.Format):
    """A folder with an index, and two NumPy files for each episode."""

    name = "reels"
    options = ("split",)
    folder_marker = "reels.json"
    folder_files = ("reels.json", "*/obs.npy", "*/actions.npy")

    def folder_parts(self, files):
        with files["reels.json"].open() as stream:
            count = json.load(stream).get("episodes")
        if count is None:
            return None
        return [{key: files[f"{n}/{key}.npy"] for key in ("obs", "actions")} for n in range(count)]

    def read_folder(self, files, options):
        with files["obs"].open() as obs, files["actions"].open() as actions:
            episode = orl.Episode(obs=np.load(obs), actions=np.load(actions), truncated=True)
        if options.split != "long" or len(episode) > 5:
            yield episode

    def write_folder(self, open_file, shards):
        episodes = [episode for shard in shards for episode in shard]
        for number, episode in enumerate(episodes):
            for key in ("obs", "actions"):
                with open_file(f"{number}/{key}.npy") as stream:
                    np.save(stream, getattr(episode, key))
        with open_file("reels.json") as stream:
            stream.write(json.dumps({"episodes": len(episodes)}).encode())


def test_a_user_s_format_owns_a_folder_and_declares_its_options(tmp_path):
    orl.register_format(Reels())
    episodes = random_episodes(0, final=True)
    for _ in range(2):
        dataset(episodes).write(tmp_path / "reels", format="reels", overwrite=True)
    data = orl.read(tmp_path / "reels")
    for found, written in zip(data.episodes(), episodes, strict=True):
        np.testing.assert_array_equal(found.obs, written.obs)
        np.testing.assert_array_equal(found.actions, written.actions)
    assert len(data._source.partitions) == len(episodes)
    long = orl.read(tmp_path / "reels", split="long")
    assert [len(each) for each in long.episodes()] == [len(e) for e in episodes if len(e) > 5]
    with pytest.raises(orl.UserError, match="'kinds' does not apply"):
        orl.read(tmp_path / "reels", kinds={"obs": "number"})


def test_a_folder_format_s_patterns_do_not_give_away_other_folders(tmp_path):
    orl.register_format(Reels())
    np.save(tmp_path / "precious.npy", [1])
    with pytest.raises(orl.UserError, match="files that we did not write"):
        dataset(random_episodes(0)).write(tmp_path, format="reels", overwrite=True)


def test_a_user_s_file_in_a_written_folder_is_kept_and_a_bad_index_is_named(tmp_path):
    orl.register_format(Reels())
    data = dataset(random_episodes(0))
    data.write(tmp_path, format="reels")
    (tmp_path / "mine/deep").mkdir(parents=True)
    np.save(tmp_path / "mine/deep/obs.npy", [1])
    with pytest.raises(orl.UserError, match="files that we did not write"):
        data.write(tmp_path, format="reels", overwrite=True)
    (tmp_path / "reels.json").write_text('{"episodes": ')
    with pytest.raises(orl.DataError, match=r"reels\.json: expected the index"):
        orl.read(tmp_path)
