"""`hf://` paths, against a stand-in for the three routes of the Hub that reading uses."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import huggingface_hub.constants
import pytest
from helpers import assert_same_episodes, read
from robots import write_lerobot

import offline_rl as orl

COMMIT = "c0" * 20


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a LeRobot dataset as `lab/push`. Gives the folder, and the list of requests."""
    root, requests = write_lerobot(tmp_path / "push"), []

    def entry(path):
        name = path.relative_to(root).as_posix()
        if path.is_dir():
            return {"type": "directory", "path": name, "oid": "0"}
        content = path.read_bytes()
        return {
            "type": "file",
            "path": name,
            "size": len(content),
            "oid": hashlib.sha1(content).hexdigest(),
        }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
            requests.append(path)
            if path.endswith(f"/resolve/{COMMIT}/gated.csv"):
                return self.answer(403, b"{}", "GatedRepo")
            if path.startswith("/api/buckets/lab/push/tree"):
                files = [entry(each) | {"xetHash": "0"} for each in root.glob("*.csv")]
                return self.answer(200, json.dumps(files).encode())
            if path == "/api/buckets/lab/push":
                about = {"private": False, "createdAt": "2026-01-01T00:00:00Z", "size": 0}
                return self.answer(
                    200, json.dumps(about | {"id": "lab/push", "totalFiles": 1}).encode()
                )
            if path.startswith("/buckets/lab/push/resolve/"):
                path = path.replace("/buckets", "/datasets").replace(
                    "/resolve", f"/resolve/{COMMIT}"
                )
            _, is_listing, folder = path.partition(f"/api/datasets/lab/push/tree/{COMMIT}")
            _, is_file, file = path.partition(f"/datasets/lab/push/resolve/{COMMIT}/")
            if is_listing and (root / folder.strip("/")).is_dir():
                entries = map(entry, (root / folder.strip("/")).iterdir())
                return self.answer(200, json.dumps(list(entries)).encode())
            if is_file:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                return self.answer(206, (root / file).read_bytes()[first : last + 1])
            if path.partition("/revision/")[0] == "/api/datasets/lab/push":
                return self.answer(200, json.dumps({"id": "lab/push", "sha": COMMIT}).encode())
            self.answer(404, b"{}", "EntryNotFound" if is_listing else "RepoNotFound")

        def answer(self, status, body, error=""):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Error-Code", error)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        yield root, requests
        server.shutdown()


def test_a_dataset_reads_as_from_disk_at_one_commit_and_each_folder_is_listed_once(hub):
    folder, requests = hub
    assert_same_episodes(read("hf://datasets/lab/push"), read(folder))
    listings = [path for path in requests if "/tree/" in path]
    assert listings and len(set(listings)) == len(listings)


def test_a_dataset_that_is_not_there(hub):
    with pytest.raises(orl.DataError, match=r"hf://datasets/lab/pull.*Check the path"):
        orl.read("hf://datasets/lab/pull")


def test_a_gated_file_is_asked_for_once(hub, log):
    folder, requests = hub
    (folder / "gated.csv").write_bytes(log.read_bytes())
    with pytest.raises(orl.UserError, match="Check your credentials"):
        read("hf://datasets/lab/push/gated.csv")
    assert sum("/resolve/" in path for path in requests) == 1


def test_a_bucket_has_no_commit(hub, log):
    folder, _ = hub
    (folder / "log.csv").write_bytes(log.read_bytes())
    assert_same_episodes(read("hf://buckets/lab/push"), read(log))
