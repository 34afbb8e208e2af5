"""Stand-ins for remote stores. Each counts its requests, and fails those that it is told to."""

import contextlib
import dataclasses
import functools
import http.server
import logging
import threading
import uuid

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem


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
    paths_written: list = dataclasses.field(default_factory=list)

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
        keys = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test", "DEFAULT_REGION": "us-east-1"}
        for name, value in (keys | {"ENDPOINT_URL": url}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        boto3.client("s3", endpoint_url=url).create_bucket(Bucket=bucket)
        remote.paths_written.clear()
        yield remote


@pytest.fixture
def web(tmp_path):
    """Serves `tmp_path`. Status 0 is a connection that drops halfway."""
    remote = Remote()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            fails, path = remote.fails(), self.translate_path(self.path)
            if fails and remote.status:
                return self.send_error(remote.status)
            try:
                with open(path, "rb") as file:
                    body = file.read()
            except OSError:
                return super().do_GET()
            has_range = remote.style == "ranges" and "Range" in self.headers
            self.send_response(206 if has_range else 200)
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
