"""One suite for each real client: Arrow's S3 and Cloud Storage, requests, and fsspec."""

import numpy as np
import pytest
from helpers import assert_same_episodes, dataset, random_episodes, read, resume, train
from robots import write_lerobot

import offline_rl as orl
from offline_rl.checkpoints.folder import RunFolder
from offline_rl.data.storage.store import locate

EPISODES = random_episodes(0, final=True)
WRITABLE = ["s3", "gcs", "in_memory", pytest.param("seaweed", marks=pytest.mark.slow)]


@pytest.fixture(params=WRITABLE)
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=[*WRITABLE, "web"])
def published(request, tmp_path):
    """Gives the address of a folder in `tmp_path`. No folder markers are written."""
    remote = request.getfixturevalue(request.param)

    def publish(name):
        storage, path = locate(remote.at(name))
        for file in (tmp_path / name).rglob("*"):
            if file.is_file() and request.param != "web":
                storage.put(f"{path}/{file.relative_to(tmp_path / name)}", file.read_bytes())
        return remote

    return publish


def test_subfolders_are_read_at_every_depth(published, tmp_path):
    for name, part in (("a", EPISODES[:2]), ("b/c", EPISODES[2:5]), ("b/d/e f", EPISODES[5:])):
        dataset(part).write(tmp_path / "logs" / name)
    # Its name starts as the folder's does.
    dataset(EPISODES).write(tmp_path / "logs2")
    published("logs2")
    remote = published("logs")
    assert_same_episodes(read(remote.at("logs")), EPISODES)
    assert_same_episodes(read(remote.at("logs/**/*.parquet")), EPISODES)
    assert_same_episodes(read(remote.at("logs/*/c")), EPISODES[2:5])
    with pytest.raises(orl.DataError, match="no such file or folder"):
        orl.read(remote.at("log"))
    with pytest.raises(orl.DataError, match="no such file or folder"):
        orl.read(remote.at("absent/*.csv"))


def test_a_format_that_is_a_folder(published, tmp_path):
    folder = write_lerobot(tmp_path / "push")
    assert_same_episodes(read(published("push").at("push")), read(folder))


def test_writing_makes_and_replaces_a_folder(store):
    out = store.at("new/data")
    dataset(EPISODES).write(out)
    with pytest.raises(orl.UserError, match="already holds data"):
        dataset(EPISODES[:2]).write(out)
    dataset(EPISODES[:2]).write(out, "json", overwrite=True)
    assert_same_episodes(read(out), EPISODES[:2])
    storage, path = locate(out)
    assert [info["type"] for info in storage.entries(path).values()] == ["file"]


def test_preparing_and_mending(store, tmp_path):
    dataset(EPISODES).write(tmp_path / "data")
    out = store.at("prepared")
    (folder,) = orl.prepare(orl.read(tmp_path / "data"), out)._source.prepared
    folder.storage.remove(f"{folder.path}/{folder.manifest.shards[0].name}")
    assert_same_episodes(orl.prepare(orl.read(tmp_path / "data"), out).episodes(), EPISODES)


def test_a_run_finds_prunes_and_resumes_its_checkpoints(store, tmp_path):
    run, data = store.at("run"), dataset(EPISODES)
    train(orl.BC(), data, run, steps=4, checkpoint_every=1, keep=1)
    with pytest.raises(orl.UserError, match="is not empty"):
        train(orl.BC(), data, run)
    seen = []
    resume(run, data=data, steps=6, progress=False, callback=lambda r: seen.append(r["step"]))
    assert seen == [5, 6]
    whole = train(orl.BC(), data, tmp_path / "whole", steps=6, checkpoint_every=1, keep=1)
    folder = RunFolder(run)
    assert folder.steps() == RunFolder(whole.path).steps()
    assert set(folder.storage.entries(f"{folder.path}/checkpoints")) == {
        f"step-{n:08d}" for n in folder.steps()
    }
    for best in (False, True):
        ours, theirs = (
            orl.load_policy(each, best=best)._actor.state_dict() for each in (run, whole.path)
        )
        np.testing.assert_equal(
            {n: t.numpy() for n, t in ours.items()}, {n: t.numpy() for n, t in theirs.items()}
        )


def test_a_public_bucket_on_cloud_storage_needs_no_credentials(gcs):
    dataset(EPISODES).write(gcs.at("data"))
    assert_same_episodes(read(gcs.at("data").replace("anonymous@", "")), EPISODES)


@pytest.mark.slow
def test_a_public_bucket_on_s3_needs_no_credentials_and_a_private_one_asks(seaweed, monkeypatch):
    for out in (seaweed.at("data"), "s3://closed/data"):
        dataset(EPISODES).write(out)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "/nonexistent")
    assert_same_episodes(read(seaweed.at("data")), EPISODES)
    with pytest.raises(orl.DataError, match="Check your credentials"):
        orl.read("s3://closed/data")
    assert_same_episodes(read("s3://test:test@closed/data"), EPISODES)


@pytest.mark.parametrize(("status", "message"), [(403, "Check your cred"), (503, "tried 2 times")])
def test_cloud_storage_gives_up(gcs_host, monkeypatch, status, message):
    monkeypatch.setattr("offline_rl.data.storage.failures.ATTEMPTS", 2)
    with pytest.raises(orl.DataError, match=message):
        orl.read(f"gs://anonymous@status-{status}/logs?scheme=http&endpoint_override={gcs_host}")
