"""moto's S3 server on loopback, with fault injection and a log of writes."""

import contextlib
import logging
import socket
import threading
import time
import uuid

import pytest
import s3fs
from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server

SECRET = "dummy-secret-never-recorded"
_STATUSES = {"SlowDown": 503, "AccessDenied": 403, "NotImplemented": 501}


class Server:
    def __init__(self):
        self._app, self._lock = create_backend_app("s3"), threading.RLock()
        self.http = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.http.server_port}"
        self.client = s3fs.S3FileSystem(**self.get_options("reader"), use_listings_cache=False)
        self._reset()

    def _reset(self):
        self.fault = lambda request: None
        """Returns an S3 error's code, "delay", "drop request", "drop reply", or None."""
        self.after_write = lambda path: None
        self.denied_machines = set()
        """The machines whose requests are all denied, which simulates killed processes."""
        self.writes = []

    def create_bucket(self):
        self._reset()
        self.bucket = f"b{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.bucket}"
        self.client.mkdir(self.bucket)

    def get_options(self, machine="first"):
        return {"key": f"dummy-{machine}", "secret": SECRET, "endpoint_url": self.endpoint}

    def format_arguments(self, machine="first"):
        return [f"--storage-options={n}={v}" for n, v in self.get_options(machine).items()]

    def read_objects(self, prefix=""):
        """Return the bucket's current objects under `prefix`, read from the server's memory."""
        with self._lock:
            keys = s3_backends[DEFAULT_ACCOUNT_ID]["aws"].buckets[self.bucket].keys
            return {name: keys[name].value for name in keys if name.startswith(prefix)}

    def list_work_files(self):
        return [name for name in self.read_objects() if ".streampca" in name]

    def _handle_request(self, request, start_response):
        signature = request.get("HTTP_AUTHORIZATION", "")
        is_denied = any(f"dummy-{machine}/" in signature for machine in self.denied_machines)
        fault = "AccessDenied" if is_denied else self.fault(request)
        if fault in _STATUSES:
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            start_response(f"{_STATUSES[fault]} {fault}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{fault}</Code><Message>{fault}</Message></Error>".encode()]
        if fault == "delay":
            time.sleep(0.05)
        if fault != "drop request":
            with self._lock:  # moto's conditional write is not atomic by itself
                reply = list(self._app(request, start_response))
                if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
                    self.writes.append(path := request["PATH_INFO"].split("/", 2)[-1])
                    self.after_write(path)
            if fault != "drop reply":
                return reply
        request["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
        raise ConnectionResetError


@contextlib.contextmanager
def run_server():
    with pytest.MonkeyPatch.context() as patch:
        # Prevent any lookup of credentials or a region outside this server.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_MAX_ATTEMPTS", "3")  # botocore's later backoff delays take seconds
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        server = Server()
        patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        (thread := threading.Thread(target=server.http.serve_forever, args=(0.01,))).start()
        try:
            yield server
        finally:
            server.http.shutdown()
            thread.join()
            server.http.server_close()
