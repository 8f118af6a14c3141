"""Real S3 and web servers on 127.0.0.1, and a proxy that counts and spoils requests."""

import contextlib
import http.client
import http.server
import os
import re
import subprocess
import sys
import threading

import pytest
from faults import wait_for

from h5store.storage import remote, retries

KEY, SECRET = "MADEUPKEYID12345", "made/up+secret-67890"


@contextlib.contextmanager
def s3_server(log):
    """Yield the port of moto's server."""
    line = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"]
    with log.open("w") as file, subprocess.Popen(line, stdout=file, stderr=file) as process:

        def port():
            assert process.poll() is None, log.read_text()
            return re.search(r"127\.0\.0\.1:([1-9]\d*)\D", log.read_text())

        try:
            wait_for(port)
            yield int(port()[1])
        finally:
            process.kill()


@contextlib.contextmanager
def short_waits():
    """Retry as often as ever, but at once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retries, "PAUSES", (0,) * len(retries.PAUSES))
        patch.setattr(remote, "_filesystems", {})
        patch.setenv("no_proxy", "*")
        yield patch


@contextlib.contextmanager
def s3_bucket(folder):
    """Yield a proxy, with a client as its `fs`, through which s3://bucket leads to moto."""
    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    with s3_server(folder / "log") as port, Proxy(port).running() as proxy, short_waits() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "AWS_ENDPOINT_URL": proxy.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        proxy.fs = s3fs.S3FileSystem(use_listings_cache=False)
        proxy.fs.mkdir("bucket")
        yield proxy


class Proxy(http.server.ThreadingHTTPServer):
    """`spoil(method, path)` may return a status, a status with S3's code for the error, or
    "drop", "cut", "short", "flip" or "whole" (which ignores Range).
    """

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.url = upstream, f"http://127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.requests, self.spoil = [], lambda method, path: None

    def handle_error(self, *_):
        """A client that has given up is no news."""

    @contextlib.contextmanager
    def running(self):
        with self:
            threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
            try:
                yield self
            finally:
                self.shutdown()


class WebServer(Proxy):
    """Serves the files of a folder, with ranges and the proxy's faults. It lists no folders."""

    def __init__(self, folder):
        super().__init__(None)
        self.folder, self.RequestHandlerClass = folder, _FileHandler


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # uploads wait for "100 Continue"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault = self.server.spoil(self.command, self.path)
        self.close_connection = fault in ("drop", "cut")
        if fault == "drop":
            return
        if fault == "whole":
            del self.headers["Range"]
        if isinstance(fault, int):
            fault = fault, {403: "AccessDenied", 503: "SlowDown"}.get(fault, "InternalError")
        if isinstance(fault, tuple):  # like some real servers, it quotes the keys
            status, code, *more = fault
            text = f"<Error><Code>{code}</Code><Message>No, {KEY} {SECRET}</Message></Error>"
            headers, data = dict(more), text.encode()
        else:
            status, headers, data = self.upstream(body)
        if fault == "short":
            data = data[:-1]
        elif fault == "flip":
            data = bytes([data[0] ^ 1]) + data[1:]
        self.send_response_only(status)
        size = {} if self.command == "HEAD" else {"content-length": len(data)}
        for name, value in ({"content-length": 0} | headers | size).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[:-1] if fault == "cut" else data)

    def upstream(self, body):
        server = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        with contextlib.closing(server):
            sent = {name: value for name, value in self.headers.items() if name != "Expect"}
            server.request(self.command, self.path, body, sent)
            reply = server.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            headers.pop("connection", None)
            return reply.status, headers, reply.read()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class _FileHandler(_Handler):
    def upstream(self, body):
        path = self.server.folder / self.path.partition("?")[0].lstrip("/")
        if not path.is_file():
            return 404, {}, b""
        data = path.read_bytes()
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted:
            return 206, {}, data[int(wanted[1]) : int(wanted[2]) + 1]
        return 200, {"content-length": len(data)}, data
