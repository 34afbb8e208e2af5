import base64
import http.server
import threading

import google_crc32c
import pytest
from helpers import assert_same_episodes, assert_same_weights, dataset, random_episodes, train

import offline_rl as orl


@pytest.fixture
def bucket(pong, tmp_path, monkeypatch):
    """Serves one shard under every name. `faults` says what goes wrong with the next requests."""
    content = next((pong / "transitions").iterdir()).read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            fault = server.faults.pop(0) if server.faults else None
            first, _, last = (
                self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            )
            server.requests.append((self.path, int(first)))
            if isinstance(fault, int):
                return self.send_error(fault)
            body = content[int(first) : int(last) + 1 if last else None]
            self.send_response(206 if "Range" in self.headers else 200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header(
                "x-goog-hash",
                "crc32c=" + base64.b64encode(google_crc32c.Checksum(content).digest()).decode(),
            )
            self.end_headers()
            self.wfile.write({"cut": body[:1000], "corrupt": body[::-1]}.get(fault, body))

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.faults, server.requests, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("OFFLINE_RL_RLU_URL", server.url)
    monkeypatch.setenv("OFFLINE_RL_CACHE", str(tmp_path))
    monkeypatch.setattr("offline_rl.data.storage.download._FIRST_WAIT_SECONDS", 0)
    yield server
    server.shutdown()
    server.server_close()


def test_a_download_retries_resumes_and_is_cached(bucket):
    bucket.faults = [503, "corrupt", "cut"]
    for _ in range(2):
        assert orl.inspect(orl.read("rlu://atari/Pong/run_1", shards=[7]))["steps"] == 150
    assert bucket.requests == [
        ("/atari/Pong/run_1-00007-of-00100", start) for start in (0, 0, 0, 1000)
    ]


@pytest.mark.parametrize("faults", [[404], ["corrupt"] * 5, ["cut"] * 5])
def test_a_failed_download_leaves_one_error_and_no_file(bucket, tmp_path, cli, faults):
    bucket.faults = faults
    code, _, error = cli("inspect", "rlu://atari/Pong/run_1", "--shards", 1)
    assert code == 2 and error.startswith("Error: Cannot download") and error.count("\n") == 1
    assert list(tmp_path.rglob("*run_1*")) == []


def test_a_plain_url(bucket):
    assert orl.inspect(orl.read(f"{bucket.url}/shard"))["steps"] == 150


@pytest.fixture
def s3(monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    variables = {
        "ENDPOINT_URL": url,
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "DEFAULT_REGION": "us-east-1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    boto3.client("s3", endpoint_url=url).create_bucket(Bucket="logs")
    yield "s3://logs"
    server.stop()


def test_data_and_runs_on_s3(s3, tmp_path):
    episodes = random_episodes(0)
    dataset(episodes).write(f"{s3}/data")
    data = orl.read(f"{s3}/data/*.parquet")
    assert_same_episodes(data.episodes(), episodes)

    def intrude(record):
        with pytest.raises(orl.UserError, match="Another run"):
            orl.train(out=f"{s3}/run", resume=True)

    train(orl.BC(), data, f"{s3}/run", steps=3, callback=intrude)
    orl.train(out=f"{s3}/run", resume=True, steps=6, progress=False)
    train(orl.BC(), data, tmp_path / "local", steps=6)
    filesystem, path = orl.data.storage.files.locate(f"{s3}/run")
    filesystem.get(path, str(tmp_path / "copy"), recursive=True)
    assert_same_weights(tmp_path / "copy", tmp_path / "local")
    assert (tmp_path / "copy" / "metrics.jsonl").read_text().count("\n") == 2
    assert orl.load_policy(f"{s3}/run").act(episodes[0].obs[0]) >= 0
