"""The file system interface that readers use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple

import numpy as np

from streampca.basics import Array, BufferPool, get_length, split_range
from streampca.errors import InputError, redact_url

_MAX_REQUEST_BYTES = 4 << 20
ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray")
"""Every Zarr group and array has one of these files."""


class ByteRange(NamedTuple):
    """A byte range of a file. A negative `start` is from the end; no `size` reads to the end."""

    path: str
    start: int = 0
    size: int | None = None


class FileVersion(NamedTuple):
    """The version of a file, as its file system reports it."""

    path: str
    metadata: object
    is_reliable: bool = True
    """False if the contents could change while `metadata` stays the same."""
    modified_ns: int = 0
    """A local file's `st_mtime_ns`."""
    changed_ns: int = 0
    """A local file's `st_ctime_ns`. It cannot be restored, but `chmod` and `link` change it too."""


@dataclass(frozen=True, eq=False)
class OpenRecord:
    """The state of an input when its metadata was read.

    Readers keep the shapes and offsets from that time. This record shows whether they are still
    valid.
    """

    path: str
    """The path of the whole input. A reader's path may be below it, as for an array in a store."""
    layout_hash: int
    """A hash of the file's version, or of the store's metadata."""
    array_checks: dict[str, Callable[[], bool]] = field(default_factory=dict)
    """For each array read, a check that it has not moved while this process writes the file."""


def record_paths_read(paths: Iterable[str], buffer_pool: BufferPool) -> None:
    """Add `paths` to `buffer_pool.paths_read`, if the task records them."""
    if buffer_pool.paths_read is not None:
        buffer_pool.paths_read.update(paths)


def is_url(location: str) -> bool:
    return "://" in location


def create_truncated_error(path: str) -> InputError:
    return InputError(f"{path} is shorter than its header says. Copy or write it again.")


def create_damaged_error(source_name: str, reason: object) -> InputError:
    return InputError(f"{source_name} is damaged: {reason}. Restore it from a good copy.")


def merge_adjacent_runs(starts: Array, size: int) -> Iterator[tuple[int, int]]:
    """Return (start, size) for the runs of `size` bytes at `starts`, merging adjacent runs."""
    if len(starts) == 1:
        return iter([(int(starts[0]), size)])
    edges = np.ones(len(starts) + 1, bool)
    np.not_equal(starts[1:], starts[:-1] + size, out=edges[1:-1])
    (first_indices,) = edges.nonzero()
    sizes = (first_indices[1:] - first_indices[:-1]) * size
    return zip(starts[first_indices[:-1]].tolist(), sizes.tolist(), strict=True)


def _split_requests(path: str, starts: Array, size: int) -> list[ByteRange]:
    return [
        ByteRange(path, start + index_range.start, get_length(index_range))
        for start, count in merge_adjacent_runs(starts, size)
        for index_range in split_range(count, _MAX_REQUEST_BYTES)
    ]


class FileSystem(ABC):
    """A file system. It keeps no file open between reads, so a job can have any number of files."""

    remote: bool
    listable = True
    """Whether directories can be listed. Those of a web server cannot."""
    request_seconds: float
    byte_seconds: float
    open_record: OpenRecord | None = None
    """Set when the input's metadata is first read. Each opened input has its own instance."""

    def clone(self) -> FileSystem:
        """Return the same file system with no cached state, for another input."""
        return type(self)()

    @abstractmethod
    def open(self, path: str) -> IO[bytes]: ...

    @abstractmethod
    def fetch(
        self, byte_ranges: Sequence[ByteRange], buffer_pool: BufferPool
    ) -> Iterator[memoryview | None]:
        """Yield each range's bytes, valid until the next is yielded, or None for a missing file."""

    def read(self, byte_range: ByteRange) -> bytes | None:
        """Return the bytes of `byte_range`, or None if the file does not exist."""
        with BufferPool() as buffer_pool:
            (data,) = self.fetch([byte_range], buffer_pool)
            return None if data is None else bytes(data)

    def read_runs(self, path: str, starts: Array, out: Array, buffer_pool: BufferPool) -> None:
        """Fill row i of the byte matrix `out` from offset `starts[i]` of `path`."""
        position, flat = 0, out.reshape(-1)
        for data in self.fetch(_split_requests(path, starts, out.shape[1]), buffer_pool):
            if data is None:
                raise FileNotFoundError(redact_url(path))
            flat[position : position + len(data)] = data
            position += len(data)

    def get_view(
        self, path: str, start: int, size: int, buffer_pool: BufferPool
    ) -> memoryview | None:
        """Return a byte range if that needs no copy, or None. It is valid until the next read."""
        return None

    def should_prefetch(self, size: int) -> bool:
        return True

    def prefetch(self, byte_ranges: Sequence[ByteRange], buffer_pool: BufferPool) -> None:  # noqa: B027
        """Start reading `byte_ranges`, which will be fetched next."""

    def prefetch_runs(self, path: str, starts: Array, size: int, buffer_pool: BufferPool) -> None:
        self.prefetch(_split_requests(path, starts, size), buffer_pool)

    @abstractmethod
    def iterate_versions(self, path: str) -> Iterator[FileVersion]:
        """Yield the version of the file `path`, or of each file in that store, in a fixed order."""

    @abstractmethod
    def get_versions(self, paths: Sequence[str]) -> list[FileVersion | None]:
        """Return the version of each of `paths`, or None for one that does not exist."""

    @abstractmethod
    def is_store(self, path: str) -> bool:
        """Return True if `path` is a directory, whose files can change independently."""

    @abstractmethod
    def is_file(self, path: str) -> bool: ...

    @abstractmethod
    def list_entries(self, path: str) -> dict[str, str]:
        """Return the names in directory `path`, each with its type: file, directory or link."""

    def list_directories(self, path: str) -> list[str]:
        """Return the sorted names of the subdirectories of `path`."""
        return sorted(
            name for name, entry_type in self.list_entries(path).items() if entry_type != "file"
        )

    def join(self, path: str, name: str) -> str:
        """Return the path of `name` in directory `path`, which is empty for an archive's root."""
        if not (path and name):
            return path or name
        base, separator, query = path.partition("?") if self.remote else (path, "", "")
        return f"{base.rstrip('/')}/{name}{separator}{query}"


class Location(NamedTuple):
    """A file or directory on a file system."""

    files: FileSystem
    path: str
    name: str
    """The location as the user wrote it, without credentials."""
