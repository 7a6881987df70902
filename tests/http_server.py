"""An HTTP server on loopback that serves the working directory and injects failures."""

import http.server
import re
import threading
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

SIGNATURE = "sig=hunter2"


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def build_response(self):
        url = urlsplit(self.path)
        path = Path(unquote(url.path)[1:])
        if url.query != SIGNATURE:
            return 403, b""
        if not path.is_file():
            return self.server.not_found_status, b""
        body = path.read_bytes()
        range_match = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))
        if not (range_match and self.server.supports_ranges):
            return 200, body
        first, last = range_match.groups()
        return 206, body[int(first) : int(last or len(body)) + 1] if first else body[-int(last) :]

    def do_GET(self):
        with self.server.lock:
            self.server.request_count += 1
            failure = self.server.choose_failure(self)
        if failure == "dropped":
            return
        status, body = (failure, b"") if isinstance(failure, int) else self.build_response()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            with self.server.lock:
                self.server.sent_bytes += len(body)
            self.wfile.write(body[: len(body) // 2] if failure == "truncated" else body)

    do_HEAD = do_GET


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    request_count, supports_ranges, not_found_status = 0, True, 404
    sent_bytes = 0
    lock = threading.Lock()

    def choose_failure(self, request):
        return None

    def handle_error(self, *arguments):
        """Ignore a client that disconnects before the end of a response."""

    def url(self, name):
        return f"http://127.0.0.1:{self.server_port}/{name}?{SIGNATURE}"

    def fail_all_but_each_third_attempt(self, failure):
        attempts = {}

        def choose_failure(request):
            key = request.command, request.path, request.headers.get("Range")
            attempts[key] = attempts.get(key, 0) + 1
            return failure if attempts[key] % 3 else None

        self.choose_failure = choose_failure


@pytest.fixture
def server(tune):
    tune(retry_seconds=(0,) * 4)
    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()
