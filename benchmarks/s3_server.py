"""A moto S3 server that counts the bytes that it sends, and a job from S3 to S3."""

import contextlib
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from wsgiref.types import StartResponse, WSGIEnvironment

import numpy as np

from benchmarks.harness import Settings, list_files
from benchmarks.synthetic import generate_factor_blocks
from streampca.basics import Array

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

    from streampca import Model

K = 10
DATA_URL = "s3://data/data.zarr"
_CHUNK_ROWS = 2048  # moto reads a whole object for each range, so objects are small
_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def _generate_files(directory: Path, n: int, d: int) -> None:
    import zarr

    chunks = (min(n, _CHUNK_ROWS), d)
    array = zarr.create_array(
        directory / "data.zarr", shape=(n, d), dtype="f4", chunks=chunks, compressors=None
    )
    sums, products, start = np.zeros(d), np.zeros((d, d)), 0
    for block in generate_factor_blocks(n, d, chunks[0]):
        array[start : (start := start + len(block))] = block
        block64 = block.astype(float)
        sums += block64.sum(axis=0)
        products += block64.T @ block64
    variances, vectors = np.linalg.eigh((products - np.outer(sums, sums / n)) / (n - 1))
    np.savez(directory / "axes.npz", mean=sums / n, components=vectors.T[::-1][:K])
    np.save(directory / "reference.npy", variances[::-1][:K])


def prepare_zarr_data(
    settings: Settings, n: int, d: int
) -> contextlib.AbstractContextManager[Path]:
    """Return a context for an uncompressed Zarr store and its float64 reference results."""
    n, d = settings.scale_shape(n, d)
    return settings.prepare_directory(f"bucket-{n}x{d}", _generate_files, n, d)


class S3Server:
    """Serves the input from the bucket `data`, and accepts outputs in the bucket `out`."""

    def __init__(self, host: str) -> None:
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        self._app, self._lock = create_backend_app("s3"), threading.Lock()
        self.http = make_server(host, 0, self._handle_request, threaded=True)
        self.endpoint = f"http://{host}:{self.http.server_port}"
        self.data_bytes = self.sent_bytes = 0
        self.on_request: Callable[[WSGIEnvironment], None] = lambda request: None

    def _handle_request(
        self, request: WSGIEnvironment, start_response: StartResponse
    ) -> Iterable[bytes]:
        # Read the body first, so that a disconnected client cannot hold the lock.
        size = int(request.get("CONTENT_LENGTH") or -1)
        if size >= 0 or request.get("wsgi.input_terminated"):
            request["wsgi.input"] = io.BytesIO(request["wsgi.input"].read(size))
        with self._lock:  # moto's conditional write is not atomic by itself
            self.on_request(request)
            response = list(self._app(request, start_response))
            if request["PATH_INFO"].startswith("/data"):
                self.sent_bytes += sum(map(len, response))
        return response

    @property
    def fetched_ratio(self) -> float:
        """The bytes sent from the bucket `data`, including listings, divided by its size."""
        return self.sent_bytes / self.data_bytes

    def open_filesystem(self) -> AbstractFileSystem:
        import fsspec

        return fsspec.filesystem("s3", endpoint_url=self.endpoint, use_listings_cache=False)

    def build_fit_command(self, name: str, *arguments: str) -> list[str]:
        """Return the command for a randomized fit that also evaluates and writes scores."""
        return [
            *(sys.executable, "-m", "streampca", "fit", DATA_URL, "-k", str(K), "--json"),
            *("--solver", "randomized", "--storage-options", f"endpoint_url={self.endpoint}"),
            *("--out", f"s3://out/{name}", "--scores", f"s3://out/{name}-scores.zarr", *arguments),
        ]

    def load_model(self, name: str) -> Model:
        import streampca

        return streampca.load(f"s3://out/{name}", storage_options={"endpoint_url": self.endpoint})

    def load_scores(self, name: str) -> Array:
        import zarr

        url, options = f"s3://out/{name}-scores.zarr/scores", {"endpoint_url": self.endpoint}
        return np.asarray(zarr.open_array(url, mode="r", storage_options=options)[:])


@contextlib.contextmanager
def serve_s3(directory: Path, host: str = "127.0.0.1") -> Iterator[S3Server]:
    """Serve `directory`, and set AWS_* so that this process and its children use only it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(_ENVIRONMENT)
    logging.getLogger("werkzeug").disabled = True
    server = S3Server(host)
    os.environ["AWS_ENDPOINT_URL"] = server.endpoint
    threading.Thread(target=server.http.serve_forever, daemon=True).start()
    try:
        filesystem, store = server.open_filesystem(), directory / "data.zarr"
        filesystem.mkdir("data")
        filesystem.mkdir("out")
        for path in list_files(store):
            filesystem.pipe_file(f"{DATA_URL}/{path.relative_to(store)}", data := path.read_bytes())
            server.data_bytes += len(data)
        server.sent_bytes = 0
        yield server
    finally:
        server.http.shutdown()
