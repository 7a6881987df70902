"""Read byte ranges from fsspec URLs."""

import contextlib
import io
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from functools import cache, partial
from typing import IO, TYPE_CHECKING, Any, cast

from streampca.basics import BufferPool
from streampca.errors import RequestError, redact_url
from streampca.readers.filesystems.base import (
    ZARR_MARKERS,
    ByteRange,
    FileSystem,
    FileVersion,
    create_truncated_error,
    record_paths_read,
)
from streampca.readers.filesystems.downloads import DownloadCache
from streampca.readers.filesystems.request_errors import (
    capture_error,
    drop_tracebacks,
    is_not_found,
    is_refusal,
    is_transient,
    send_request,
    translate_error,
)
from streampca.tuning import get_tuning

if TYPE_CHECKING:
    import fsspec

_BLOCK_BYTES = 1 << 18
"""The block size of an open file. A smaller file needs no range requests."""
_CACHE_LOCK = threading.Lock()
REQUESTS_IN_FLIGHT = 32
_SELF_RETRYING_PROTOCOLS = {"http", "https", "s3", "gs", "gcs", "abfs", "az"}
_VERSION_KEYS = ("ETag", "etag", "CRC", "LastModified", "Last-Modified", "mtime")
"""The keys of a file's version in fsspec's `info`, in order of preference."""


type Response = bytes | Exception


def extract_version(info: dict[str, object]) -> str | None:
    """Return the version in `info`, from one key only: `ls` and `info` format times differently."""
    return next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), None)


def _create_range_error(path: str) -> RequestError:
    return RequestError(
        f"The server of {redact_url(path)} does not serve byte ranges. Download the data, or "
        "put simplecache:: before the URL to work on a temporary copy."
    )


def _extract_range(byte_range: ByteRange, response: bytes) -> memoryview:
    """Return `byte_range` of `response`, which is the whole file if the server ignores ranges."""
    data = memoryview(response)
    size = -byte_range.start if byte_range.start < 0 else byte_range.size
    if size is None:
        return data
    if len(data) > size:
        if len(data) > _BLOCK_BYTES:
            raise _create_range_error(byte_range.path)
        data = data[byte_range.start :][:size]
    if len(data) < size:
        raise create_truncated_error(byte_range.path)
    return data


def _run_in_copy[T, R](context: Context, request: Callable[[T], R], item: T) -> R:
    return context.copy().run(request, item)


class _PendingResponses(dict[tuple[ByteRange, ...], Future[dict[ByteRange, Response]]]):
    """The responses that a task has prefetched and not yet consumed."""


class RemoteFiles(FileSystem):
    """An fsspec file system. Its errors are translated, so that no credential leaves this class."""

    remote = True
    request_seconds = 0.03 / REQUESTS_IN_FLIGHT
    byte_seconds = 5e-9

    def __init__(self, system: fsspec.AbstractFileSystem) -> None:
        self.system = system
        protocol = system.protocol
        self.protocols: tuple[str, ...] = (protocol,) if isinstance(protocol, str) else (*protocol,)
        self.listable = "http" not in protocol
        self.downloads: DownloadCache | None = None
        """The job's local cache of fetched byte ranges."""
        self._is_store_by_path: dict[str, bool] = {}
        self._serves_ranges = self.listable  # a web server is probed on first use

    def clone(self) -> RemoteFiles:
        return RemoteFiles(self.system)

    def _get_retry_delays(self) -> Sequence[float]:
        has_own_retries = _SELF_RETRYING_PROTOCOLS.intersection(self.protocols)
        return () if has_own_retries else get_tuning().retry_seconds

    def send[T](self, request: Callable[[], T], path: str, action: str = "read") -> T:
        """Return `request()`. It is retried here unless the file system does that itself."""
        return send_request(request, path, action, self._get_retry_delays())

    def map_requests[T, R](
        self, request: Callable[[T], R], items: Iterable[T], max_workers: int = REQUESTS_IN_FLIGHT
    ) -> list[R]:
        """Call `request` on each of `items`, concurrently if the file system is asynchronous."""
        context = copy_context()  # for `tuning()`
        with ThreadPoolExecutor(max_workers if self.system.async_impl else 1) as pool:
            run_request = partial(_run_in_copy, context, request)
            return list(pool.map(run_request, items, buffersize=8 * max_workers))

    def fetch_info(self, path: str) -> dict[str, Any]:
        return dict(self.send(lambda: self.system.info(path), path))

    def _require_ranges(self, path: str, size: int) -> None:
        """Raise unless the server supports range requests, without downloading the whole file."""

        def probe_ranges() -> bool:
            with self.system.open(path, "rb", size=size, cache_type="none") as file:
                file.seek(1)
                try:
                    file.read(1)
                except ValueError:
                    return False
            return True

        if not self._serves_ranges and size > _BLOCK_BYTES:
            if not send_request(probe_ranges, path):
                raise _create_range_error(path)
            self._serves_ranges = True

    def open(self, path: str) -> IO[bytes]:
        from streampca.readers.filesystems.remote_file import RemoteFile

        if (size := self.fetch_info(path).get("size")) is None:
            raise _create_range_error(path)
        self._require_ranges(path, size)
        return cast(IO[bytes], RemoteFile(self, path, size, _BLOCK_BYTES))

    def is_file(self, path: str) -> bool:
        try:
            return bool(self.fetch_info(path)["type"] == "file")
        except FileNotFoundError:
            return False
        except RequestError as error:
            if error.refused:
                return False
            raise

    def list_entries(self, path: str) -> dict[str, str]:
        listing = (
            self.send(lambda: self.system.ls(path, detail=True), path) if self.listable else []
        )
        return {
            os.path.basename(entry["name"].rstrip("/")): entry["type"]
            for entry in listing
            if entry["name"].strip("/") != path.strip("/")  # an object store may list it too
        }

    def glob(self, pattern: str) -> list[str]:
        """Return the paths that match `pattern`."""
        return self.send(lambda: list(self.system.glob(pattern)), pattern)

    def _send_requests(self, byte_ranges: list[ByteRange]) -> list[Response]:
        """Return the bytes or the error of each of `byte_ranges`."""
        batching = {"batch_size": REQUESTS_IN_FLIGHT} if self.system.async_impl else {}
        ends = [None if size is None else start + size for _, start, size in byte_ranges]
        # A whole file needs no range, but without one s3fs would first request its size.
        default_start = 0 if "s3" in self.system.protocol else None
        starts = [default_start if (r.start, r.size) == (0, None) else r.start for r in byte_ranges]
        paths = [byte_range.path for byte_range in byte_ranges]
        responses = map(drop_tracebacks, self.system.cat_ranges(paths, starts, ends, **batching))
        # fsspec drops a whole file that came in place of a range. `_extract_range` may use it.
        read_whole_file = cache(lambda path: capture_error(partial(self.system.cat_file, path)))
        return [
            read_whole_file(path)
            if isinstance(response, ValueError) and "range requests" in str(response)
            else response
            for path, response in zip(paths, responses, strict=True)
        ]

    def _select_uncached(self, byte_ranges: Sequence[ByteRange]) -> list[ByteRange]:
        return [each for each in byte_ranges if not (self.downloads and self.downloads.has(each))]

    def _fetch_responses(self, byte_ranges: list[ByteRange]) -> dict[ByteRange, Response]:
        """Return the bytes or the error of each of `byte_ranges`, after any retries."""
        responses: dict[ByteRange, Response] = {}
        for delay in (None, *self._get_retry_delays()):
            if byte_ranges:
                if delay:
                    time.sleep(delay)
                responses.update(zip(byte_ranges, self._send_requests(byte_ranges), strict=True))
                byte_ranges = [each for each in byte_ranges if is_transient(responses[each])]
        return responses

    def fetch(
        self, byte_ranges: Sequence[ByteRange], buffer_pool: BufferPool
    ) -> Iterator[memoryview | None]:
        record_paths_read((byte_range.path for byte_range in byte_ranges), buffer_pool)
        pending = buffer_pool.get_cursor(_PendingResponses).pop(tuple(byte_ranges), None)
        if pending:
            responses = pending.result()
        else:
            responses = self._fetch_responses(self._select_uncached(byte_ranges))
        for byte_range in byte_ranges:
            if self.downloads and byte_range not in responses:
                yield memoryview(self.downloads.read(byte_range))
            elif not isinstance(response := responses[byte_range], Exception):
                data = _extract_range(byte_range, response)
                if self.downloads:
                    self.downloads.add(byte_range, data)
                yield data
            elif is_not_found(response):
                yield None
            else:
                raise translate_error(response, byte_range.path)

    def prefetch(self, byte_ranges: Sequence[ByteRange], buffer_pool: BufferPool) -> None:
        future: Future[dict[ByteRange, Response]] = Future()

        def send_requests() -> None:
            try:
                future.set_result(self._fetch_responses(uncached))
            except Exception as error:
                future.set_exception(error)

        if uncached := self._select_uncached(byte_ranges):
            buffer_pool.prefetch_count += 1
            buffer_pool.get_cursor(_PendingResponses)[tuple(byte_ranges)] = future
            threading.Thread(target=send_requests, daemon=True, context=copy_context()).start()

    def _read_zarr_markers(self, path: str, is_missing: Callable[[Exception], bool]) -> list[bytes]:
        """Return the contents of the Zarr metadata files directly below `path` on a web server."""
        markers = [ByteRange(self.join(path, name)) for name in ZARR_MARKERS]
        responses = self._fetch_responses(markers).values()
        for response in responses:
            if isinstance(response, Exception) and not is_missing(response):
                raise translate_error(response, path)
        return [response for response in responses if isinstance(response, bytes)]

    def _is_web_store(self, path: str) -> bool:
        """Return True if `path` is a Zarr store. A web server serves a directory like a file."""
        try:
            # A signed URL of one file is refused for any other name.
            return bool(self._read_zarr_markers(path, is_refusal))
        except RequestError:
            # Some servers fail on any name below a file.
            info = capture_error(lambda: self.system.info(path))
            if isinstance(info, Exception) or info.get("mimetype") == "text/html":
                raise
            return False

    def is_store(self, path: str) -> bool:
        if path not in self._is_store_by_path:
            is_store = not self.is_file(path) if self.listable else self._is_web_store(path)
            self._is_store_by_path[path] = is_store
        return self._is_store_by_path[path]

    def _get_version(self, path: str) -> FileVersion | None:
        if not self.listable and self.is_store(path):
            # Its chunks cannot be listed, so only a change to its metadata is detected.
            return FileVersion(path, self._read_zarr_markers(path, is_not_found), is_reliable=False)
        try:
            return self._parse_version(path, self.fetch_info(path))
        except FileNotFoundError:
            return None

    def _parse_version(self, path: str, info: dict[str, object]) -> FileVersion:
        version = extract_version(info)
        return FileVersion(path, (info.get("size"), version), is_reliable=version is not None)

    def iterate_versions(self, path: str) -> Iterator[FileVersion]:
        self.system.invalidate_cache()
        if self.listable and self.is_store(path):
            listing = self.send(lambda: self.system.find(path, detail=True), path)
            for name, info in sorted(listing.items()):
                yield self._parse_version(name, info)
        else:
            yield self._get_version(path) or FileVersion(path, None, is_reliable=False)

    def get_versions(self, paths: Sequence[str]) -> list[FileVersion | None]:
        self.system.invalidate_cache()
        return self.map_requests(self._get_version, paths)


class CachedFiles(RemoteFiles):
    """A file system behind one of fsspec's caches, as in `simplecache::https://…`.

    Bytes come from the cache. Listings and versions come from the server.
    """

    def __init__(self, cache: fsspec.AbstractFileSystem) -> None:
        super().__init__(cache.fs)
        self._cache = cache

    def clone(self) -> CachedFiles:
        return CachedFiles(self._cache)

    def _open_cached(self, path: str) -> IO[bytes]:
        """Open the cached copy of `path`. Delete a partial download, which fsspec would reuse."""
        with _CACHE_LOCK:
            cached_path = os.path.join(self._cache.storage[-1], self._cache.hash_name(path))
            existed = os.path.exists(cached_path)
            try:
                return cast(IO[bytes], self._cache.open(path, "rb"))
            except BaseException:
                if not existed:
                    with contextlib.suppress(FileNotFoundError):
                        os.remove(cached_path)
                raise

    def _get_retry_delays(self) -> Sequence[float]:
        """fsspec's caches download with `get_file`, which has no retries over HTTP."""
        return get_tuning().retry_seconds

    def fetch_info(self, path: str) -> dict[str, Any]:
        return RemoteFiles(self.system).fetch_info(path)  # It bypasses the cache and its retries.

    def open(self, path: str) -> IO[bytes]:
        return self.send(partial(self._open_cached, path), path)

    def _read_cached(self, byte_range: ByteRange) -> bytes:
        with self._open_cached(byte_range.path) as file:
            file.seek(byte_range.start, io.SEEK_END if byte_range.start < 0 else io.SEEK_SET)
            return file.read(-1 if byte_range.size is None else byte_range.size)

    def _send_requests(self, byte_ranges: list[ByteRange]) -> list[Response]:
        return [capture_error(partial(self._read_cached, byte_range)) for byte_range in byte_ranges]

    def _parse_version(self, path: str, info: dict[str, object]) -> FileVersion:
        """Return an unreliable version, because the cached copy may be older than `info`."""
        return super()._parse_version(path, info)._replace(is_reliable=False)
