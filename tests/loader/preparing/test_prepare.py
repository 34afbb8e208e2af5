"""`prepare` into a folder of the user's."""

import dataclasses
import errno
import json
import shutil

import fsspec
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    assert_frames_fit_actions,
    assert_same_episodes,
    assert_same_weights,
    dataset,
    frame_episodes,
    joined,
    python,
    random_episodes,
    read,
    resume,
    train,
    write_frames,
)

import offline_rl as orl
from offline_rl.connectors import (
    ClipReward,
    Connector,
    DecodePNG,
    FourierFeatures,
    FrameStack,
    NormalizeObs,
    Resize,
)
from offline_rl.data.options import Packing
from offline_rl.data.storage.store import Storage

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("ignore:The data takes")]
CNN = orl.Model(convs=((4, 4, 4),), hidden=(8,))


@dataclasses.dataclass(frozen=True)
class Inverted(Connector):
    def __call__(self, obs):
        return 255 - obs


def shards_of(out):
    return sorted(path for path in out.glob("*.arrow") if "example" not in path.name)


def inodes(out):
    return {path.name: path.stat().st_ino for path in shards_of(out)}


@pytest.mark.parametrize("shape", [(3,), (40,), (32, 32), (20, 20, 3)])
@pytest.mark.parametrize("seed", range(2))
def test_the_episodes_come_back_as_they_were(tmp_path, seed, shape):
    episodes = random_episodes(seed, count=20, shape=shape)
    orl.prepare(dataset(episodes), tmp_path / "out", memory_budget="1MB")
    assert_same_episodes(read(tmp_path / "out"), episodes)


@pytest.mark.parametrize("layout", ["episodes", "transitions"])
@pytest.mark.parametrize("budget", [None, "500kB"])
def test_prepared_atari_gives_the_batches_of_its_source(pong, tmp_path, layout, budget):
    options = {"connectors": [DecodePNG(), FrameStack(4)], "batch_size": 8, "n_step": 1}
    prepared = orl.prepare(orl.read(pong / layout), tmp_path / "out")
    found = orl.batches(prepared, memory_budget=budget, **options)
    assert found._memory.mode == ("mapped" if budget else "resident")
    torch.testing.assert_close(list(found), list(orl.batches(orl.read(pong / layout), **options)))


@pytest.mark.ray
def test_ray_writes_the_same_shards(frame_files, tmp_path):
    for engine in ("local", "ray"):
        orl.prepare(orl.read(frame_files, engine=engine), tmp_path / engine)
    local, on_ray = ([s.read_bytes() for s in shards_of(tmp_path / e)] for e in ("local", "ray"))
    assert local and local == on_ray


def test_baked_stages_run_once_and_the_policy_still_takes_what_was_logged(frame_files, tmp_path):
    baked = [DecodePNG(), Resize(16), Inverted()]
    prepared = orl.prepare(orl.read(frame_files), tmp_path / "out", connectors=baked)
    manifest = json.loads((tmp_path / "out" / "prepared.json").read_text())
    assert manifest["connectors"][2]["name"].endswith("Inverted")
    whole = [*baked, FrameStack(2)]
    expected = list(orl.batches(orl.read(frame_files), connectors=whole))
    for given in (whole, whole[3:]):
        torch.testing.assert_close(list(orl.batches(prepared, connectors=given)), expected)

    settings = {"model": CNN, "memory_budget": "100kB"}
    train(orl.BC(), orl.read(frame_files), tmp_path / "a", connectors=whole, model=CNN)
    result = train(orl.BC(), prepared, tmp_path / "b", connectors=whole[3:], **settings)
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    assert 0 <= result.policy.act(np.zeros((32, 32), np.uint8)) < 1000
    assert resume(tmp_path / "b", steps=6, progress=False).steps == 6


def test_a_policy_is_evaluated_on_resized_data_as_on_its_source(frame_files, tmp_path):
    chain = [DecodePNG(), Resize(16)]
    prepared = orl.prepare(orl.read(frame_files), tmp_path / "out", connectors=chain)
    policy = train(orl.BC(), prepared, tmp_path / "run", model=CNN).policy
    on_source, on_prepared = (
        orl.evaluate_offline(policy, data, fqe_updates=2)
        for data in (orl.read(frame_files), prepared)
    )
    assert on_prepared["nll"] == pytest.approx(on_source["nll"])


def test_stages_that_cannot_be_baked_become_the_default_chain(frame_files, tmp_path):
    chain = [DecodePNG(), FrameStack(2), NormalizeObs()]
    with pytest.warns(orl.OfflineRLWarning, match=r"FrameStack.* cannot be baked in"):
        orl.prepare(orl.read(frame_files), tmp_path / "out", connectors=chain)
    found = orl.batches(orl.read(tmp_path / "out"))
    expected = orl.batches(orl.read(frame_files), connectors=chain)
    torch.testing.assert_close(list(found), list(expected))


def test_text_and_missing_values_survive(tmp_path):
    rows = [
        f"{n // 5},{'ab'[n % 2]},{n % 7 or ''},{['up', 'down'][n % 3 > 0]},1" for n in range(60)
    ]
    (tmp_path / "log.csv").write_text("\n".join(["episode,obs/a,obs/b,action,reward", *rows]))
    data = orl.read(tmp_path / "log.csv", fill="mean")
    orl.prepare(data, tmp_path / "out")
    found, expected = orl.batches(orl.read(tmp_path / "out")), orl.batches(data)
    assert found.labels == expected.labels and found.labels
    torch.testing.assert_close(list(found), list(expected))


def test_a_killed_run_goes_on_where_it_was(frame_files, tmp_path):
    out = tmp_path / "out"
    killed = python(
        """
        import os, sys, offline_rl as orl
        from offline_rl.data.prepared.writer import FolderWriter
        finish = FolderWriter.finish_part
        def finish_two(self, number, *rest):
            finish(self, number, *rest) if number < 2 else os.kill(os.getpid(), 9)
        FolderWriter.finish_part = finish_two
        orl.prepare(orl.read(sys.argv[1]), sys.argv[2])
        """,
        frame_files,
        out,
    )
    assert killed.returncode == -9, killed.stderr
    with pytest.raises(orl.DataError, match=r"not fully prepared. Run prepare again"):
        orl.read(out)
    done = list(inodes(out).items())[:2]
    assert_frames_fit_actions(orl.batches(orl.prepare(orl.read(frame_files), out)))
    assert list(inodes(out).items())[:2] == done


def test_a_full_disk_is_one_error_and_what_was_written_is_kept(frame_files, tmp_path, monkeypatch):
    writing = Storage.writing

    def write_until_full(storage, path):
        if "-00002-" in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        return writing(storage, path)

    with monkeypatch.context() as patch:
        patch.setattr(Storage, "writing", write_until_full)
        with pytest.raises(orl.UserError, match=r"Cannot write to .*out.*No space left"):
            orl.prepare(orl.read(frame_files), tmp_path / "out")
    done = inodes(tmp_path / "out")
    assert_frames_fit_actions(orl.batches(orl.prepare(orl.read(frame_files), tmp_path / "out")))
    assert done and done.items() <= inodes(tmp_path / "out").items()


def test_the_free_disk_is_checked_first(frame_files, tmp_path, monkeypatch):
    monkeypatch.setattr("offline_rl.data.prepared.cache.free_disk", lambda path: 100)
    with pytest.raises(orl.UserError, match=r"needs about .* where the disk has 100 B"):
        orl.prepare(orl.read(frame_files), tmp_path / "out")
    assert not shards_of(tmp_path / "out")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("budget", [None, "100kB"])
@pytest.mark.parametrize("harm", [flip_a_bit, lambda p: p.write_bytes(b""), lambda p: p.unlink()])
def test_a_lost_shard_is_named_and_only_it_is_remade(frame_files, tmp_path, harm, budget):
    out = tmp_path / "out"
    orl.prepare(orl.read(frame_files), out)
    lost = shards_of(out)[2]
    others = {name: inode for name, inode in inodes(out).items() if name != lost.name}
    harm(lost)
    with pytest.raises(orl.DataError, match=rf"{lost.name} .* Run prepare again"):
        list(orl.batches(orl.read(out, skip_bad=True), memory_budget=budget))
    assert_frames_fit_actions(orl.batches(orl.prepare(orl.read(frame_files), out)))
    assert others.items() <= inodes(out).items()


def test_mapped_shards_outlive_their_deletion_and_one_cut_short_is_an_error(frame_files, tmp_path):
    for name in ("deleted", "cut"):
        orl.prepare(orl.read(frame_files), tmp_path / name)
    deleted, cut = (
        orl.batches(orl.read(tmp_path / name), memory_budget="100kB") for name in ("deleted", "cut")
    )
    shutil.rmtree(tmp_path / "deleted")
    assert_frames_fit_actions(deleted)
    shards_of(tmp_path / "cut")[1].write_bytes(b"")
    with pytest.raises(orl.DataError, match="was cut short"):
        list(cut)


def test_other_data_is_replaced_only_on_request(frame_files, tmp_path):
    out = tmp_path / "out"
    orl.prepare(orl.read(frame_files), out)
    (frame_files / "3.parquet").unlink()
    with pytest.raises(orl.UserError, match=r"other files, options or code.*--overwrite"):
        orl.prepare(orl.read(frame_files), out)
    assert_frames_fit_actions(orl.batches(orl.read(out)))
    assert_frames_fit_actions(
        orl.batches(orl.prepare(orl.read(frame_files), out, overwrite=True)), 750
    )
    assert len(shards_of(out)) == 3
    for target, cause in ((frame_files, "did not write"), (out, "being read")):
        with pytest.raises(orl.UserError, match=cause):
            orl.prepare(orl.read(out), target, overwrite=True)


def test_a_bad_frame_is_named_and_leaves_the_old_data_whole(frame_files, tmp_path):
    import pyarrow.parquet as pq
    from helpers import write_parquet

    orl.prepare(orl.read(frame_files), tmp_path / "out")
    rows = pq.read_table(frame_files / "2.parquet").to_pylist()
    rows[70]["obs"] = rows[70]["obs"][:40]
    write_parquet(frame_files / "2.parquet", rows)
    with pytest.raises(orl.DataError, match=r"2\.parquet, row 71"):
        orl.prepare(orl.read(frame_files), tmp_path / "out", overwrite=True)
    assert_frames_fit_actions(orl.batches(orl.read(tmp_path / "out")))


def test_remote_shards_are_copied_to_a_node_once(frame_files, tmp_path, monkeypatch):
    uri = f"memory://{tmp_path.name}"
    orl.prepare(orl.read(frame_files), uri)
    store = fsspec.filesystem("memory")
    fetched, cat_file = [], store.cat_file
    monkeypatch.setattr(store, "cat_file", lambda path: fetched.append(path) or cat_file(path))
    for _ in range(2):
        assert_frames_fit_actions(orl.batches(orl.read(uri), memory_budget="100kB"))
    shards = [path for path in fetched if path.endswith("0.arrow")]
    assert len(shards) == len(set(shards)) == 4


def test_prepared_folders_can_be_joined_and_filtered(tmp_path):
    for part in range(2):
        orl.prepare(dataset(frame_episodes(part)), tmp_path / "all" / str(part))
    for data in (
        orl.read(tmp_path / "all"),
        orl.read(tmp_path / "all/0") + orl.read(tmp_path / "all/1"),
    ):
        assert_frames_fit_actions(orl.batches(data, memory_budget="100kB"), 500)
        early = data.filter(lambda episode: episode.id < 7)
        assert_frames_fit_actions(orl.batches(early, memory_budget="100kB"), 350)


def test_the_first_version_of_the_format_opens_and_a_later_one_is_refused(tmp_path):
    """It holds `write_frames(parts=1)`, after DecodePNG and Resize(32)."""
    out = shutil.copytree(ROOT / "tests" / "fixtures" / "prepared-v1", tmp_path / "out")
    assert_same_episodes(read(out), frame_episodes(0))
    settings = {"model": CNN, "memory_budget": "100kB", "connectors": [FrameStack(4)]}
    train(orl.BC(), orl.read(out), tmp_path / "a", **settings)
    source = orl.read(write_frames(tmp_path / "frames", parts=1))
    chain = [DecodePNG(), Resize(32), FrameStack(4)]
    train(orl.BC(), source, tmp_path / "b", model=CNN, connectors=chain)
    assert_same_weights(tmp_path / "a", tmp_path / "b")

    manifest = out / "prepared.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 2}))
    with pytest.raises(orl.DataError, match=r"version 2 .* reads version 1"):
        orl.read(out)


def test_the_command(cli, frame_files, tmp_path):
    code, output, _ = cli("prepare", frame_files, "--out", tmp_path / "out", "--resize", 8)
    assert code == 0 and "in 4 shards" in output
    assert joined(orl.batches(orl.read(tmp_path / "out")))["obs"].shape == (1000, 1, 8, 8)
    assert json.loads(cli("inspect", tmp_path / "out", "--json")[1])["steps"] == 1000


def test_what_is_baked_never_runs_twice_or_out_of_order(tmp_path):
    data = dataset(frame_episodes(0))
    baked = orl.prepare(data, tmp_path / "baked", connectors=[Inverted()])
    plain = orl.prepare(data, tmp_path / "plain")
    assert len(joined(orl.batches(plain + data))["action"]) == 500
    for join in (lambda: data + baked, lambda: baked + plain, lambda: orl.read(tmp_path)):
        with pytest.raises(orl.UserError, match="was not prepared alike"):
            join()
    with pytest.raises(orl.UserError, match="Put the prepared connectors first"):
        orl.batches(baked, connectors=[Resize(8), Inverted()])
    with pytest.raises(orl.UserError, match="'shift' does not apply"):
        orl.read(tmp_path / "plain", shift_rewards=True)


@pytest.mark.filterwarnings("ignore:.*cannot be baked in")
def test_rewards_stay_as_logged_and_their_stage_outlasts_preparing_again(tmp_path):
    episodes = frame_episodes(0)
    once = orl.prepare(dataset(episodes), tmp_path / "once", connectors=[ClipReward(-1, 1)])
    twice = orl.prepare(once, tmp_path / "twice")
    assert_same_episodes(twice.episodes(), episodes)
    assert joined(orl.batches(twice))["reward"].max() == 1


def test_a_node_that_lacks_the_folder_fetches_each_shard_once(frame_files, tmp_path):
    source = orl.prepare(orl.read(frame_files), tmp_path / "out")._source
    assert source.schema and source.partitions
    (tmp_path / "out").rename(tmp_path / "elsewhere")
    fetched = []

    def fetch(path):
        fetched.append(path)
        return (tmp_path / "elsewhere" / path.rpartition("/")[2]).read_bytes()

    request = dataclasses.replace(source.request(), packing=Packing(mapped=True, fetch=fetch))
    assert [sum(block.steps for block in source.map(None, request)) for _ in "ab"] == [1000, 1000]
    assert len(fetched) == 4


@dataclasses.dataclass(frozen=True)
class TimesEach(Connector):
    factors: object = ()

    def __call__(self, obs):
        return obs * torch.as_tensor(self.factors, dtype=obs.dtype)


@pytest.mark.parametrize(
    "connector",
    [FourierFeatures((1, 2)), TimesEach([1, 2]), TimesEach(np.array([1.0, 2]))],
    ids=type,
)
def test_settings_that_change_their_type_when_saved_are_still_those_baked(connector, tmp_path):
    data = orl.from_arrays(np.random.default_rng(0).normal(size=(20, 2)), np.arange(20) % 2)
    prepared = orl.prepare(data, tmp_path / "prepared", connectors=[connector])
    assert type(connector).__name__ in repr(train(orl.BC(), prepared, tmp_path / "run").policy)
