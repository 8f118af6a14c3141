"""moto's S3 server on 127.0.0.1, behind a slow link: PORT_FILE DELAY_SECONDS BYTES_A_SECOND."""

import logging
import sys
import threading
import time
from pathlib import Path

from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

_PIECE_BYTES = 64 << 10


def behind_link(application, delay, rate):
    """Hold each reply back by `delay`. Replies then share one link, a piece at a time in turn."""
    lock, free_at, carried = threading.Lock(), 0.0, 0

    def carry(size):
        nonlocal free_at, carried
        with lock:
            carried += size
            done = free_at = max(free_at, time.monotonic()) + size / rate
        time.sleep(max(0, done - time.monotonic()))

    def slowed(environment, start_response):
        if environment["PATH_INFO"] == "/_carried":  # no bucket can have this name
            start_response("200 OK", [])
            yield str(carried).encode()
            return
        body = b"".join(application(environment, start_response))
        time.sleep(delay)
        for start in range(0, len(body), _PIECE_BYTES):
            piece = body[start : start + _PIECE_BYTES]
            carry(len(piece))
            yield piece

    return slowed


if __name__ == "__main__":
    port_file, delay, rate = sys.argv[1:]
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = DomainDispatcherApplication(create_backend_app)
    server = make_server("127.0.0.1", 0, behind_link(moto, float(delay), float(rate)), True)
    Path(f"{port_file}~").write_text(str(server.server_port))
    Path(f"{port_file}~").rename(port_file)
    server.serve_forever()
