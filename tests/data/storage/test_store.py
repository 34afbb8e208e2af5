"""Remote stores give what a disk does, and a failed request is never taken for an answer."""

import contextlib
import io
import shutil

import h5py
import numpy as np
import pytest
from helpers import (
    assert_same_episodes,
    assert_same_weights,
    dataset,
    json_lines,
    random_episodes,
    read,
    resume,
    step_rows,
    train,
)

import offline_rl as orl
from offline_rl.checkpoints.folder import RunFolder
from offline_rl.data import writing
from offline_rl.data.storage import block_stream
from offline_rl.data.storage.store import locate

pytestmark = pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
EPISODES = random_episodes(0, final=True)
STORES = ["flaky", pytest.param("s3", marks=pytest.mark.slow)]
FOR_EVER = 10**9


def upload(folder, uri):
    storage, path = locate(uri)
    for file in filter(lambda file: file.is_file(), folder.rglob("*")):
        storage.put(f"{path}/{file.relative_to(folder)}", file.read_bytes())
    return uri


def download(uri, folder):
    storage, path = locate(uri)
    storage.filesystem.get(path, str(folder), recursive=True)
    return folder


def failures(remote, work):
    """Each request of `work` in turn: failing once, and forbidden from there on."""
    remote.fail()
    work()
    for number in range(1, remote.requests + 1):
        yield range(number, number + 1), 503
        yield range(number, FOR_EVER), 403


def write_large(path, format):
    """About 5 MB, in 25 episodes."""
    steps = np.arange(2500)
    obs = np.random.default_rng(0).normal(
        size=(len(steps), 100 if format in ("csv", "jsonl") else 500)
    )
    arrays = {"obs": obs.astype(np.float32), "action": steps % 3, "done": steps % 100 == 99}
    path.mkdir()
    if format == "npz":
        np.savez(path / "log.npz", **arrays)
    elif format == "hdf5":
        with h5py.File(path / "log.h5", "w") as top:
            for name, array in arrays.items():
                top.create_dataset(name, data=array, chunks=True)
    elif format == "csv":
        header = ",".join([*(f"obs_{n}" for n in range(100)), "action", "done"])
        np.savetxt(
            path / "log.csv",
            np.column_stack(list(arrays.values())),
            "%.17g",
            ",",
            header=header,
            comments="",
        )
    elif format == "jsonl":
        rows = zip(*(array.tolist() for array in arrays.values()), strict=True)
        json_lines(path / "log.jsonl", [dict(zip(arrays, row, strict=True)) for row in rows])
    else:
        data = orl.from_arrays(arrays["obs"], arrays["action"], terminated=arrays["done"])
        data.write(path, format)


@pytest.mark.parametrize("format", ["jsonl", "csv", "parquet", "tfrecord", "hdf5", "npz"])
def test_a_large_file_reads_as_from_disk_in_few_requests(s3, web, tmp_path, format):
    write_large(tmp_path / "data", format)
    assert sum(file.stat().st_size for file in (tmp_path / "data").iterdir()) > 4e6
    expected = read(tmp_path / "data")
    upload(tmp_path / "data", f"{s3.uri}/data")
    for remote in (s3, web):
        remote.fail()
        assert_same_episodes(read(f"{remote.uri}/data"), expected)
        assert remote.requests < 50


@pytest.mark.parametrize("style", ["ranges", "no ranges", "no length"])
def test_a_web_folder_with_any_kind_of_server(web, tmp_path, style):
    web.style = style
    dataset(EPISODES[:4]).write(tmp_path / "my logs" / "a")
    dataset(EPISODES[4:]).write(tmp_path / "my logs" / "b")
    for path in ("my logs", "my%20logs/", "my logs/[ab]/*.parquet"):
        assert_same_episodes(read(f"{web.uri}/{path}"), EPISODES)


@pytest.mark.parametrize(
    "name",
    [
        "written/minari/cartpole-hdf5-v0",
        "real/rl_unplugged/atari_episodes_ordered/Asterix",
        "written/rllib_recorded/episodes_pendulum_chunks",
        "RLDS",
    ],
)
def test_formats_that_are_folders(shared, s3, web, tmp_path, name):
    folder = min(shared.rglob("features.json")).parent if name == "RLDS" else shared / name
    shutil.copytree(folder, tmp_path / "data")
    upload(folder, f"{s3.uri}/data")
    for remote in (s3, web):
        assert_same_episodes(read(f"{remote.uri}/data"), read(folder))


@pytest.mark.parametrize(
    ("status", "message"),
    [(404, "no such file"), (403, "403 Forbidden. Check your cred"), (500, "500 .* tried 8 times")],
)
def test_absent_forbidden_and_failing_are_told_apart(web, status, message):
    web.fail(range(FOR_EVER), status)
    with pytest.raises(orl.DataError, match=message):
        orl.read(f"{web.uri}/log.csv")


def test_a_glob_is_not_taken_for_part_of_a_uri():
    _, path = locate("s3://bucket/my logs/part-[0-4]?#.json?region=x&endpoint_override=127.0.0.1:9")
    assert path == "bucket/my logs/part-[0-4]?#.json"


@pytest.mark.parametrize("seed", range(5))
def test_a_block_stream_acts_as_a_file(monkeypatch, seed):
    monkeypatch.setattr(block_stream, "BLOCK_BYTES", 16)
    rng = np.random.default_rng(seed)
    content = rng.bytes(500)
    blocks = block_stream.BlockStream(lambda start, count: content[start : start + count], 500)
    ours, plain = io.BufferedReader(blocks, 8), io.BytesIO(content)
    for position, count in rng.integers(0, [520, 90], (100, 2)).tolist():
        if position % 2:
            assert ours.seek(position) == plain.seek(position)
        assert (ours.read(count), ours.readline(count)) == (
            plain.read(count),
            plain.readline(count),
        )


@pytest.mark.parametrize("store", [*STORES, "web"])
def test_any_failed_request_of_a_read(store, request, tmp_path, monkeypatch):
    monkeypatch.setattr(block_stream, "BLOCK_BYTES", 2**11)
    remote = request.getfixturevalue(store)
    dataset(EPISODES[:4]).write(tmp_path / "data" / "a", "tfrecord")
    (tmp_path / "data" / "b").mkdir()
    json_lines(tmp_path / "data" / "b" / "log.jsonl", step_rows(EPISODES[4:]))
    expected = read(tmp_path / "data")
    if store != "web":
        upload(tmp_path / "data", f"{remote.uri}/data")

    def work():
        assert_same_episodes(read(f"{remote.uri}/data/*/*", skip_bad=True), expected)

    for failing, status in failures(remote, work):
        remote.fail(failing, 0 if (store, status) == ("web", 503) else status)
        refusal = pytest.raises(orl.UserError, match=r"^Cannot .*credentials")
        with refusal if status == 403 else contextlib.nullcontext():
            work()


@pytest.mark.parametrize("store", STORES)
def test_any_failed_request_of_a_write(store, request):
    remote = request.getfixturevalue(store)
    uri = f"{remote.uri}/logs/out"

    def write(episodes, shards):
        blocks = (block for e in episodes for block in dataset([e])._source.map())
        options = {"format": "parquet", "layout": None, "spaces": {}, "overwrite": True}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(writing, "_BLOCK_BYTES", 1)
            writing.write(blocks, uri, **options, shard_steps=shards)

    old, new = EPISODES[:3], EPISODES[3:5]
    write(old, 1)
    for failing, status in failures(remote, lambda: write(new, 1)):
        remote.fail()
        write(old, 1)
        remote.fail(failing, status)
        try:
            write(new, 1)
            whole, expected = uri, new
        except orl.UserError as error:
            assert status == 403
            whole, expected = uri, old
            if "All of the new data is in" in str(error):
                staging = str(error).partition(" is in ")[2].partition(". Write")[0]
                whole, expected = f"{uri}/{staging.rpartition('/')[2]}", new
        remote.fail()
        assert_same_episodes(read(whole), expected)
        if whole != uri:
            # The folder is refused, or is whole. It is new if only the very last request failed.
            with contextlib.suppress(orl.DataError):
                found = list(read(uri))
                assert_same_episodes(found, old if len(found) == len(old) else new)
    assert all(path.startswith("/logs/out/") for path in remote.paths_written)


@pytest.mark.parametrize("store", STORES)
def test_any_failed_request_of_a_resume_and_its_checkpoint(store, request, tmp_path):
    remote = request.getfixturevalue(store)
    data = dataset(EPISODES)
    train(orl.BC(), data, tmp_path / "begun", steps=2, keep=1, holdout=0)
    train(orl.BC(), data, tmp_path / "whole", steps=3, holdout=0)
    (tmp_path / "begun" / ".lock").unlink(missing_ok=True)
    seen = []

    def go_on(uri):
        resume(uri, data=data, steps=3, progress=False, callback=lambda r: seen.append(r["step"]))

    first = upload(tmp_path / "begun", f"{remote.uri}/first")
    for number, (failing, status) in enumerate(failures(remote, lambda: go_on(first))):
        remote.fail()
        uri = upload(tmp_path / "begun", f"{remote.uri}/{number}")
        remote.fail(failing, status)
        try:
            go_on(uri)
        except (orl.UserError, orl.TrainingError) as error:
            assert status == 403 and "credentials" in str(error)
        remote.fail()
        if RunFolder(uri).steps()[-1] == 2:
            assert status == 403
            go_on(uri)
        assert_same_weights(download(uri, tmp_path / str(number)), tmp_path / "whole")
    assert set(seen) == {3}


def test_a_failed_upload_of_the_logs_is_only_a_warning(flaky, monkeypatch):
    def forbid_logs(logs):
        flaky.fail(range(FOR_EVER), 403)
        try:
            upload_logs(logs)
        finally:
            flaky.fail()

    from offline_rl.training.logs import Logs

    upload_logs = Logs._upload
    monkeypatch.setattr(Logs, "_upload", forbid_logs)
    with pytest.warns(orl.OfflineRLWarning, match="The run goes on"):
        assert train(orl.BC(), dataset(EPISODES), flaky.uri, checkpoint_every=2).steps == 5


def test_a_live_run_keeps_its_lease_and_a_dead_one_s_is_waited_out(flaky, monkeypatch):
    monkeypatch.setattr("offline_rl.checkpoints.lease._LASTS_SECONDS", 2)
    monkeypatch.setattr("offline_rl.checkpoints.lease._RENEWED_EVERY_SECONDS", 0.05)
    with RunFolder(flaky.uri).owned(), pytest.raises(orl.UserError, match="Another run"):
        train(orl.BC(), dataset(EPISODES), flaky.uri)
    RunFolder(flaky.uri)._lease._write(0.3)
    assert train(orl.BC(), dataset(EPISODES), flaky.uri).steps == 5


def test_data_and_runs_on_s3_need_no_rights_outside_their_folders(s3, tmp_path):
    dataset(EPISODES).write(f"{s3.uri}/team/data")
    data = orl.prepare(orl.read(f"{s3.uri}/team/data/*.parquet"), f"{s3.uri}/team/prepared")
    assert_same_episodes(data.episodes(), EPISODES)
    run = f"{s3.uri}/team/run"
    train(orl.BC(), data, run, steps=3, keep=1)
    resume(run, steps=6, progress=False)
    train(orl.BC(), data, tmp_path / "local", steps=6)
    assert_same_weights(download(run, tmp_path / "copy"), tmp_path / "local")
    assert (tmp_path / "copy" / "metrics.jsonl").read_text().count("\n") == 2
    assert orl.load_policy(run).act(EPISODES[0].obs[0]) >= 0
    assert {tuple(path.split("/")[1:3]) for path in s3.paths_written} == {
        ("team", name) for name in ("data", "prepared", "run")
    }
