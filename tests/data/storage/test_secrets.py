"""Credentials in an address are used, and are then found in no file and no output."""

import json
import os
import stat
import traceback

import pytest
from helpers import assert_same_episodes, read, train

import offline_rl as orl
from offline_rl.core import addresses
from offline_rl.data.storage.store import locate

SECRET = "MARKER123"


@pytest.mark.parametrize(
    ("address", "shown", "bare"),
    [
        ("https://ann:p@ss@host/a.csv", "https://***@host/a.csv", "https://host/a.csv"),
        ("https://TOKEN@host/a@b.csv", "https://***@host/a@b.csv", "https://host/a@b.csv"),
        ("http://host:80/a@b.csv?TOKEN", "http://host:80/a@b.csv?***", "http://host:80/a@b.csv"),
        ("http://host/a b.csv?dl=1&sig=a/b", "http://host/a b.csv?dl=1&***", "http://host/a b.csv"),
        ("s3://key:a/b+c@b/x?region=eu", "s3://***@b/x?region=eu", "s3://b/x"),
        (
            "zip://a::sftp://ann:pw@host:22/x",
            "zip://a::sftp://***@host:22/x",
            "zip://a::sftp://host:22/x",
        ),
        ("gs://anonymous@b/part-?.csv", None, None),
        ("abfs://box@account.example/x", None, None),
        ("hf://datasets/lab/push@v2/x", None, None),
        ("http://[::1]:80/a@b", None, None),
        ("logs/a:b@c?d=e", None, None),
    ],
)
def test_what_is_left_of_an_address(address, shown, bare):
    assert addresses.without_secrets(address) == (shown or address)
    assert addresses.bare(address) == (bare or address)
    assert addresses.has_lost_secrets(shown or address) == bool(shown)
    assert not addresses.has_lost_secrets(address)
    assert str(orl.UserError(f"{address}: no. Open {address}.")) == (
        f"{shown or address}: no. Open {shown or address}."
    )


@pytest.fixture
def signed(web, s3, log):
    """Each kind of address with credentials, as a function of a file's name."""
    host, bucket = web.uri.removeprefix("http://"), s3.uri.removeprefix("s3://")
    storage, path = locate(s3.at("log.csv"))
    storage.put(path, log.read_bytes())
    return {
        "password": f"http://ann:{SECRET}@{host}/{{}}".format,
        "token": f"http://{SECRET}@{host}/{{}}".format,
        "signature": f"http://{host}/{{}}?X-Amz-Credential=a/key={SECRET}/b&sig={SECRET}".format,
        "keys": f"s3://test:{SECRET}@{bucket}/{{}}".format,
    }


@pytest.fixture
def commands(cli, s3, tmp_path, cache, monkeypatch, recwarn):
    """Runs a command. At the end, no output and no file here or in the bucket has the secret."""
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        found, output, error = cli(*words)
        assert found == code, error
        assert SECRET not in output + error
        return output + error

    yield run
    storage, bucket = locate(s3.uri)
    contents = {name: storage.read(name) for name in storage.filesystem.find(bucket)}
    contents |= {str(file): file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}
    assert [
        name for name, content in contents.items() if SECRET.encode() in name.encode() + content
    ] == []


@pytest.mark.parametrize("kind", ["password", "token", "signature", "keys"])
def test_no_command_keeps_the_credentials_of_its_data(commands, signed, web, kind):
    data = signed[kind]("log.csv")
    commands("inspect", data, "--report", "data.html")
    commands("inspect", data, "--json")
    commands("convert", data, "--out", "converted")
    commands("prepare", data, "--out", "prepared")
    commands("train", "bc", "--data", data, "--out", "run", "--steps", 2, "--hidden", 8)
    commands(
        "train", "bc", "--data", data, "--out", "cached", "--steps", 1, "--memory-budget", "200B"
    )
    assert "log.csv" in commands("cache", "list") + commands("cache", "list", "--json")
    assert "never saved" in commands("train", "--resume", "--out", "run", "--steps", 3, code=2)
    commands("train", "--resume", "--out", "run", "--steps", 3, "--data", data)
    commands("evaluate", "run", "--data", data, "--fqe-updates", 0)
    commands("predict", "run", "--data", data, "--out", "actions.csv")
    commands("inspect", signed[kind]("absent.csv"), code=2)
    commands("inspect", data, "--column", "reward=absent", code=2)
    commands("cache", "list", data, code=2)
    assert kind in ("keys", "token") or SECRET in web.credentials[0]


def test_no_command_keeps_the_credentials_of_a_run_or_an_output(commands, signed, cartpole, log):
    at = signed["keys"]
    commands("convert", cartpole, "--out", at("data"))
    commands("convert", cartpole, "--out", at("data"), code=2)
    commands("prepare", at("data"), "--out", at("prepared"))
    commands(
        "train", "bc", "--data", at("prepared"), "--out", at("run"), "--steps", 2, "--hidden", 8
    )
    commands(
        "train",
        "--config",
        at("run/config.json"),
        "--data",
        at("data"),
        "--out",
        "again",
        "--warm-start",
        at("run"),
    )
    commands("evaluate", at("run"), "--env", "CartPole-v1", "--episodes", 1)
    commands(
        "compare",
        at("run"),
        "--checkpoints",
        "--data",
        at("data"),
        "--env",
        "CartPole-v1",
        "--episodes",
        2,
        "--report",
        "page.html",
    )
    commands("predict", at("run"), "--data", at("data"), "--out", at("actions.csv"))
    commands(
        "record", "--env", "CartPole-v1", "--policy", at("run"), "--steps", 9, "--out", at("played")
    )
    commands("export", at("run"), "--out", "policy.pt2")
    commands("export", at("absent"), "--out", "other.pt2", code=2)
    for words in (
        ("export", at("run"), "--out", at("policy.pt2")),
        ("inspect", log, "--report", at("page.html")),
        ("evaluate", at("run"), "--env", "CartPole-v1", "--video", at("play.gif")),
    ):
        assert "on this machine" in commands(*words, code=2)


@pytest.mark.ray
def test_a_sweep_keeps_no_credentials(commands, signed, s3):
    # Ray's workers may have started before the variable was set.
    options = f"?endpoint_override={os.environ['AWS_ENDPOINT_URL']}&region=us-east-1"
    data, out = signed["password"]("log.csv"), signed["keys"]("sweep") + options
    commands("train", "bc", "--data", data, "--out", out, "--steps", 1, "--seeds", 1)
    storage, path = locate(out)
    (row,) = json.loads(storage.read(f"{path}/sweep.json"))
    assert row["runs"] == [f"s3://***@{path}/seed-0{options}"]


def test_a_mirror_s_credentials(commands, signed, pong, tmp_path, monkeypatch):
    shard = tmp_path / "atari/Pong/run_1-00000-of-00100"
    shard.parent.mkdir(parents=True)
    shard.write_bytes(next((pong / "transitions").iterdir()).read_bytes())
    monkeypatch.setenv("OFFLINE_RL_RLU_URL", signed["password"](""))
    commands("inspect", "rlu://atari/Pong/run_1", "--shards", 1)
    assert "404" in commands("inspect", "rlu://atari/Pong/run_2", "--shards", 1, code=2)
    assert stat.S_IMODE((tmp_path / "cache" / "rl_unplugged").stat().st_mode) == 0o700


@pytest.mark.filterwarnings("ignore::offline_rl.OfflineRLWarning")
@pytest.mark.parametrize(
    "address",
    [
        "http://127.0.0.1:9/log.csv?{}",
        "http://ann:{}@127.0.0.1:port/log.csv",
        "ftp://ann:{}@127.0.0.1:9/log.csv",
        "unknown://ann:{}@127.0.0.1:9/log.csv",
        "s3://key:a/{}@bucket/log.csv?endpoint_override=127.0.0.1:9",
    ],
)
def test_a_traceback_has_no_credentials(address):
    with pytest.raises(orl.UserError) as raised:
        orl.read(address.format(SECRET))
    assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.filterwarnings("ignore:.*duplicates")
def test_a_result_opens_its_run_but_does_not_show_how(signed):
    data = orl.read(signed["signature"]("log.csv"))
    result = train(orl.BC(), orl.mix([data, data], [1, 2]), signed["keys"]("run"))
    policy = orl.load_policy(result.path)
    assert policy.act([1, 1]) == result.policy.act([1, 1])
    assert SECRET not in f"{result} {data} {policy._provenance.data}"


def test_addresses_that_differ_only_in_their_query_are_two_files(web, log):
    both = read([f"{web.uri}/log.csv?id={number}" for number in (1, 2)], episode_ids="per_file")
    assert_same_episodes(both, 2 * read(log), ids=False)


@pytest.mark.parametrize("was_open", [False, True])
def test_only_its_owner_can_open_the_cache(cache, frame_files, was_open):
    if was_open:
        cache.mkdir(parents=True, mode=0o755)
    next(
        orl.batches(
            orl.read(frame_files), connectors=[orl.connectors.DecodePNG()], memory_budget="20kB"
        )
    )
    assert list(cache.rglob("*.arrow"))
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
