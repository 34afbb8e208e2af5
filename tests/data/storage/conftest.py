"""Stand-ins for remote stores. Each counts its requests, and fails those that it is told to."""

import base64
import contextlib
import dataclasses
import functools
import http.server
import json
import logging
import shutil
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from offline_rl.core.addresses import joined


@dataclasses.dataclass
class Remote:
    uri: str = ""
    requests: int = 0
    # The numbers of the requests that fail, from 1.
    failing: range = range(0)
    # What they fail with.
    status: int = 503
    # For a web server: `ranges`, `no ranges` or `no length`.
    style: str = "ranges"
    # What a web server was shown: each request's query, and its user and password.
    credentials: list = dataclasses.field(default_factory=list)
    paths_written: list = dataclasses.field(default_factory=list)

    def at(self, name):
        return joined(self.uri, name)

    def fails(self):
        self.requests += 1
        return self.requests in self.failing

    def fail(self, failing=range(0), status=503):
        self.requests, self.failing, self.status = 0, failing, status


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr("offline_rl.data.storage.failures.FIRST_WAIT_SECONDS", 0)
    monkeypatch.setattr("offline_rl.checkpoints.lease._LASTS_SECONDS", 0)


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


@pytest.fixture
def flaky():
    """In memory, and so fast enough to fail each request of a whole run in turn."""
    remote = Remote("flaky://bucket")

    def request(name):
        def method(self, *arguments, **options):
            # fsspec's methods call each other.
            is_outermost = not getattr(depth, "value", 0)
            if is_outermost and remote.fails():
                raise PermissionError("no") if remote.status == 403 else ConnectionError("lost")
            depth.value = getattr(depth, "value", 0) + 1
            try:
                return getattr(MemoryFileSystem, name)(self, *arguments, **options)
            finally:
                depth.value -= 1

        return method

    depth = threading.local()
    requests = ("info", "ls", "cat_file", "pipe_file", "open", "cp_file", "rm_file", "rm")
    members = {name: request(name) for name in requests}
    strip = classmethod(lambda cls, path: MemoryFileSystem._strip_protocol(path.split("://")[-1]))
    own = {"store": {}, "pseudo_dirs": [""], "protocol": "s3", "_strip_protocol": strip}
    kind = type("Flaky", (MemoryFileSystem,), members | own | {"cachable": False})
    fsspec.register_implementation("flaky", kind, clobber=True)
    return remote


@pytest.fixture
def s3(monkeypatch):
    import boto3
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    bucket = uuid.uuid4().hex
    remote, moto = Remote(f"s3://{bucket}"), DomainDispatcherApplication(create_backend_app)

    def application(request, respond):
        if remote.fails():
            code = "AccessDenied" if remote.status == 403 else "SlowDown"
            respond(f"{remote.status} {code}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code></Error>".encode()]
        if request["REQUEST_METHOD"] == "PUT":
            remote.paths_written.append(request["PATH_INFO"].removeprefix(f"/{bucket}"))
        return moto(request, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with serving(make_server("127.0.0.1", 0, application, threaded=True)) as url:
        _use_s3(monkeypatch, url)
        boto3.client("s3", endpoint_url=url).create_bucket(Bucket=bucket)
        remote.paths_written.clear()
        yield remote


@pytest.fixture(scope="module")
def gcs_host():
    command = [sys.executable, Path(__file__).with_name("gcs_server.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield f"127.0.0.1:{int(server.stdout.readline())}"


@pytest.fixture
def gcs(gcs_host):
    return Remote(f"gs://anonymous@b{uuid.uuid4().hex}?scheme=http&endpoint_override={gcs_host}")


@pytest.fixture
def in_memory():
    return Remote(f"memory://{uuid.uuid4().hex}")


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


@pytest.fixture(scope="module")
def seaweed_url(tmp_path_factory):
    """A real S3 server. The user `test` may do anything, and anyone may read the bucket `open`."""
    import boto3
    import botocore.config

    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed`, which conda-forge has as seaweedfs")
    folder = tmp_path_factory.mktemp("seaweed")
    keys = {"accessKey": "test", "secretKey": "test"}
    identities = [
        {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]},
        {"name": "anonymous", "actions": ["Read:open", "List:open"]},
    ]
    (folder / "users.json").write_text(json.dumps({"identities": identities}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-s3.config=users.json"]
    command += ["-volume.max=200", "-master.volumeSizeLimitMB=16"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    once = botocore.config.Config(retries={"max_attempts": 0})
    client = boto3.Session("test", "test").client("s3", "us-east-1", endpoint_url=url, config=once)
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(120):
                with contextlib.suppress(botocore.exceptions.EndpointConnectionError):
                    client.create_bucket(Bucket="open")
                    break
                time.sleep(0.5)
            client.create_bucket(Bucket="closed")
            yield url
        finally:
            server.kill()


@pytest.fixture
def seaweed(seaweed_url, monkeypatch):
    _use_s3(monkeypatch, seaweed_url)
    return Remote(f"s3://open/{uuid.uuid4().hex}")


def _use_s3(monkeypatch, url):
    keys = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
    for name, value in (keys | {"ENDPOINT_URL": url}).items():
        monkeypatch.setenv(f"AWS_{name}", value)


@pytest.fixture
def web(tmp_path):
    """Serves `tmp_path`. Status 0 is a connection that drops halfway."""
    remote = Remote()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            fails, path = remote.fails(), self.translate_path(self.path)
            user = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
            remote.credentials.append(self.path.partition("?")[2] + user.decode())
            if fails and remote.status:
                return self.send_error(remote.status)
            try:
                with open(path, "rb") as file:
                    body = file.read()
            except OSError:
                return super().do_GET()
            has_range = remote.style == "ranges" and "Range" in self.headers
            self.send_response(206 if has_range else 200)
            self.send_header("Last-Modified", self.date_time_string(Path(path).stat().st_mtime))
            if has_range:
                first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
                self.send_header("Content-Range", f"bytes {first}-{last}/{len(body)}")
                body = body[first : last + 1]
            if remote.style != "no length":
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.write(body[: len(body) // 2] if fails else body)

        def log_message(self, *arguments):
            pass

    handler = functools.partial(Handler, directory=tmp_path)
    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler)) as remote.uri:
        yield remote
