import base64
import http.server
import threading

import google_crc32c
import pytest

import offline_rl as orl


@pytest.fixture
def bucket(pong, tmp_path, monkeypatch):
    """Serves one shard under every name. `faults` says what goes wrong with the next requests."""
    content = next((pong / "transitions").iterdir()).read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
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
    monkeypatch.setattr("offline_rl.data.storage.failures.FIRST_WAIT_SECONDS", 0)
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


@pytest.mark.parametrize("faults", [[404], ["corrupt"] * 9])
def test_a_failed_download_leaves_one_error_and_no_file(bucket, tmp_path, cli, faults):
    bucket.faults = faults
    code, _, error = cli("inspect", "rlu://atari/Pong/run_1", "--shards", 1)
    assert code == 2 and error.startswith("Error: Cannot download") and error.count("\n") == 1
    assert list(tmp_path.rglob("*run_1*")) == []


def test_a_download_that_makes_progress_goes_on_and_one_that_gave_up_is_kept(bucket, tmp_path):
    bucket.faults = ["cut"] * 12 + [500] * 9
    with pytest.raises(orl.DataError, match="Cannot download"):
        orl.read("rlu://atari/Pong/run_1", shards=1)
    assert orl.inspect(orl.read("rlu://atari/Pong/run_1", shards=1))["steps"] == 150
    assert bucket.requests[-1][1] == 12_000
