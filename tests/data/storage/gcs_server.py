"""The part of Cloud Storage's JSON API that Arrow's client uses. Like the real one, it has no
folders: a listing with a delimiter names them only as `prefixes`.

It prints its port, and ends when its input closes. It needs a process of its own, since pyarrow
holds the GIL during some requests. Buckets named `status-NNN` answer with that status.
"""

import http.server
import json
import re
import sys
import threading
import time
from datetime import UTC, datetime
from urllib.parse import parse_qsl, unquote, urlsplit

# By bucket and name: the content, and when it was written.
objects = {}
# The bucket, the name and the bytes so far of each resumable upload.
uploads = []


def described(bucket, name):
    content, written = objects[bucket, name]
    when = datetime.fromtimestamp(written / 1e9, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    fields = {"bucket": bucket, "name": name, "size": len(content), "generation": written}
    return fields | {"updated": when, "timeCreated": when}


def stored(bucket, name, content):
    objects[bucket, name] = bytes(content), time.time_ns()
    return described(bucket, name)


def listing(bucket, prefix, has_delimiter):
    names = sorted(
        name for each, name in list(objects) if each == bucket and name.startswith(prefix)
    )
    below = {name: name.removeprefix(prefix) for name in names}
    deeper = [name for name in names if has_delimiter and "/" in below[name]]
    return {
        "items": [described(bucket, name) for name in names if name not in deeper],
        "prefixes": sorted({prefix + below[name].split("/")[0] + "/" for name in deeper}),
    }


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, content, headers = self.route(url.path, dict(parse_qsl(url.query)), body)
        except KeyError:
            status, content, headers = 404, {"error": {"code": 404, "message": "Not Found"}}, {}
        if not isinstance(content, bytes):
            content = json.dumps(content).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def route(self, path, query, body):
        if path.startswith("/uploads/"):
            return self.go_on_uploading(*uploads[int(path.split("/")[2])], body)
        bucket, rest = re.search("/b/([^/]+)(.*)", path).groups()
        if bucket.startswith("status-"):
            return int(bucket[7:]), {"error": {"code": int(bucket[7:]), "message": "No"}}, {}
        if query.get("uploadType") == "resumable":
            uploads.append((bucket, query.get("name") or json.loads(body)["name"], bytearray()))
            place = f"http://127.0.0.1:{self.server.server_port}/uploads/{len(uploads) - 1}"
            return 200, b"", {"Location": place}
        if not rest:
            return 200, {"id": bucket, "name": bucket}, {}
        if rest == "/o":
            return 200, listing(bucket, query.get("prefix", ""), "delimiter" in query), {}
        parts = [unquote(part) for part in rest.split("/")[2:]]
        content, written = objects[bucket, parts[0]]
        if "rewriteTo" in parts:
            return 200, {"done": True, "resource": stored(bucket, parts[-1], content)}, {}
        if self.command == "DELETE":
            del objects[bucket, parts[0]]
            return 204, b"", {}
        if query.get("alt") != "media":
            return 200, described(bucket, parts[0]), {}
        first = int(self.headers.get("Range", "bytes=0-")[6:].split("-")[0])
        span = f"bytes {first}-{len(content) - 1}/{len(content)}"
        headers = {"x-goog-generation": written} | ({"Content-Range": span} if first else {})
        return 206 if first else 200, content[first:], headers

    def go_on_uploading(self, bucket, name, content, more):
        content += more
        if self.headers["Content-Range"].endswith("*"):
            return 308, b"", {"Range": f"bytes=0-{len(content) - 1}"}
        return 200, stored(bucket, name, content), {}

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *arguments: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()
