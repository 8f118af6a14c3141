"""A real S3 server on the loopback interface, behind a proxy that counts and spoils requests."""

import contextlib
import http.client
import http.server
import re
import subprocess
import sys
import threading

from faults import wait_for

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


class Proxy(http.server.ThreadingHTTPServer):
    """`spoil(method, path)` may return a status, or "drop", "cut", "short" or "flip"."""

    request_queue_size = 128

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
            threading.Thread(target=self.serve_forever, daemon=True).start()
            try:
                yield self
            finally:
                self.shutdown()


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
        if isinstance(fault, int):  # like some real servers, it quotes the keys
            code = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}[fault]
            text = f"<Error><Code>{code}</Code><Message>No, {KEY} {SECRET}</Message></Error>"
            status, headers, data = fault, {}, text.encode()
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
