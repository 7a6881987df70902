"""`Source`: a matrix of samples by features that is read one block at a time."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from pathlib import Path

from streampca.basics import ROWS, Array, BufferPool, Matrix, get_length
from streampca.readers.arrays.base import Provenance
from streampca.readers.filesystems.downloads import DownloadCache
from streampca.readers.filesystems.local import LocalFiles
from streampca.readers.filesystems.remote import RemoteFiles

type Shape = tuple[int, int]


def orient_pair[T](axis: int, along: T, across: T) -> tuple[T, T]:
    """Return (`along`, `across`) in the order (rows, columns), given that `along` is on `axis`."""
    return (along, across) if axis == ROWS else (across, along)


class Source(Provenance, ABC):
    """A matrix that can be pickled, keeps no file open, and is safe to read from many threads."""

    shape: Shape
    stored_values: int | None = None
    """The number of values in a sparse matrix; None for a dense one."""
    depth = 0
    """The number of nested sources that it reads through. Each level uses a separate buffer."""
    is_view = False
    """Whether blocks are views of an array that is already in memory."""
    has_codes = False
    """Whether it implements `read_codes`, which is faster than decoding its dosages."""
    downloads: DownloadCache | None = None
    """The cache of its remote files during a job."""
    reads_directly = False
    """Whether it bypasses the page cache, and so needs a read-ahead buffer."""

    @property
    def sparse(self) -> bool:
        return self.stored_values is not None

    @property
    def density(self) -> float:
        """The fraction of a sparse matrix's values that are stored, or 0 for a dense one."""
        return (self.stored_values or 0) / max(1, self.shape[0] * self.shape[1])

    @property
    def in_memory(self) -> bool:
        return not self.locations and self.graph is None

    @property
    def local_files(self) -> list[tuple[LocalFiles, str]]:
        return [(files, path) for files, path, _ in self.locations if isinstance(files, LocalFiles)]

    def count_local_bytes(self, limit: float) -> int:
        """Return the total size of its local files, or a partial sum that is at least `limit`."""
        size = 0
        for path in (Path(path) for _, path in self.local_files):
            for file in path.rglob("*") if path.is_dir() else [path]:
                if (size := size + file.stat().st_size) >= limit:
                    return size
        return size

    def bypass_cache_above(self, capacity: int) -> None:
        """Use direct reads if both the matrix and its files are at least `capacity` bytes."""
        local = self.local_files
        exceeds_capacity = (
            len(local) == len(self.locations)
            and capacity <= self.estimate_block_bytes(self.shape)
            and capacity <= self.count_local_bytes(capacity)
        )
        for files, _ in local:
            files.bypass_cache(exceeds_capacity)
        self.reads_directly = any(files.direct for files, _ in local)

    @contextlib.contextmanager
    def cache_downloads(self) -> Iterator[None]:
        """Give its remote files one download cache for the duration of the context."""
        remote = [files for files, _, _ in self.locations if type(files) is RemoteFiles]
        self.downloads = downloads = DownloadCache() if remote else None
        for files in remote:
            files.downloads = downloads
        try:
            yield
        finally:
            self.downloads = None
            for files in remote:
                files.downloads = None
            if downloads:
                downloads.close()

    @abstractmethod
    def read(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Matrix:
        """Return a block, valid until `buffer_pool` is next used to read. It may be read-only."""

    def read_codes(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Array:
        """Return a block as `Reader.read_codes` does, with the columns in groups of four."""
        raise NotImplementedError

    @abstractmethod
    def estimate_read_seconds(self, extent: Shape) -> float:
        """Return the estimated time to read an aligned block of shape `extent`."""

    @abstractmethod
    def estimate_buffer_bytes(self, extent: Shape) -> int:
        """Return the memory, apart from the block, used to read a block of shape `extent`."""

    def bound_value_count(self, extent: Shape) -> int:
        """Return the maximum number of stored values in a block of shape `extent`."""
        return extent[0] * extent[1]

    def estimate_block_bytes(self, extent: Shape) -> int:
        if self.sparse:
            return self.bound_value_count(extent) * (self.dtype.itemsize + 4) + 8 * max(extent)
        return self.bound_value_count(extent) * self.dtype.itemsize

    def get_chunk_length(self, axis: int) -> int:
        """Return the largest chunk length along `axis`."""
        return 1

    def get_sequential_length(self, axis: int) -> int:
        """Return how many indices of `axis` one task should read in order, to avoid seeking."""
        return 1

    def find_chunk_start(self, axis: int, position: int) -> int:
        """Return the last chunk boundary at or before `position` along `axis`."""
        return position

    def prefetch(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> None:
        """Start reading a block that will be requested next."""

    def list_graph_keys(self, rows: slice, columns: slice) -> list[Hashable]:
        """Return the keys in `graph` of the chunks that a block overlaps."""
        return []

    def get_block_slices(self, axis: int, index_range: slice) -> tuple[slice, slice]:
        """Return the rows and the columns for `index_range` of `axis` and all of the other axis."""
        return orient_pair(axis, index_range, slice(0, self.shape[1 - axis]))

    def get_block_shape(self, axis: int, size: int) -> Shape:
        """Return the shape of a block with `size` indices of `axis` and all of the other axis."""
        return orient_pair(axis, size, self.shape[1 - axis])

    def split_range(self, axis: int, index_range: slice, step: int) -> Iterator[slice]:
        """Split `index_range` into ranges of at most `step`, at chunk boundaries where possible."""
        start = index_range.start
        while start < index_range.stop:
            stop = min(start + step, index_range.stop)
            if stop < index_range.stop and (boundary := self.find_chunk_start(axis, stop)) > start:
                stop = boundary
            yield slice(start, stop)
            start = stop

    def transpose(self) -> Source:
        return _TransposedSource(self, self.shape[::-1])


class DenseSource(Source):
    fortran = False
    """Whether a feature's values, rather than a sample's, are adjacent in storage."""

    @abstractmethod
    def read_into(
        self, rows: slice, columns: slice, out: Array, buffer_pool: BufferPool
    ) -> None: ...

    def get_view(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Array | None:
        """Return a block as `read` does if that needs no copy, and otherwise None."""
        return None

    def read(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Matrix:
        if (view := self.get_view(rows, columns, buffer_pool)) is not None:
            return view
        shape = (get_length(rows), get_length(columns))
        out = buffer_pool.get_array("block", shape, self.dtype, fortran=self.fortran)
        self.read_into(rows, columns, out, buffer_pool)
        return out


class TableSource(DenseSource):
    """One input of a table. Its columns are matched by name, not by stored order."""

    @abstractmethod
    def reorder_columns_like(self, first: Source) -> Source:
        """Return this source with the columns of `first`, or itself if none need to move."""

    def take_columns(self, indices: Array) -> Source | None:
        """Return a source of the columns at `indices`, if it can skip decoding the others."""
        return None


class SourceWrapper(Source):
    """A source that presents another's values in another shape or order."""

    def __init__(self, inner: Source, shape: Shape) -> None:
        self.depth = inner.depth + 1
        self.inherit(inner)
        self._inner, self.shape, self.stored_values = inner, shape, inner.stored_values


class _TransposedSource(SourceWrapper):
    def read(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Matrix:
        return self._inner.read(columns, rows, buffer_pool).T

    def prefetch(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> None:
        self._inner.prefetch(columns, rows, buffer_pool)

    def list_graph_keys(self, rows: slice, columns: slice) -> list[Hashable]:
        return self._inner.list_graph_keys(columns, rows)

    def estimate_read_seconds(self, extent: Shape) -> float:
        return self._inner.estimate_read_seconds(extent[::-1])

    def estimate_buffer_bytes(self, extent: Shape) -> int:
        return self._inner.estimate_buffer_bytes(extent[::-1])

    def bound_value_count(self, extent: Shape) -> int:
        return self._inner.bound_value_count(extent[::-1])

    def get_chunk_length(self, axis: int) -> int:
        return self._inner.get_chunk_length(1 - axis)

    def find_chunk_start(self, axis: int, position: int) -> int:
        return self._inner.find_chunk_start(1 - axis, position)
