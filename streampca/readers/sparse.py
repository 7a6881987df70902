"""Compressed sparse matrices: three stored arrays, a SciPy matrix, or dask chunks."""

import itertools
from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse

from streampca.basics import (
    COLUMNS,
    ROWS,
    Array,
    BufferPool,
    Matrix,
    ceil_div,
    get_length,
    shift_range,
    split_range,
)
from streampca.errors import InputError
from streampca.readers.arrays.base import Reader
from streampca.readers.arrays.lazy import LazyReader, compute_first_sparse_chunk
from streampca.readers.arrays.library import MemoryReader
from streampca.readers.filesystems.base import create_damaged_error
from streampca.readers.source import Shape, Source, orient_pair

if TYPE_CHECKING:
    import dask.array as da

_SAMPLED_POINTER_COUNT = 1 << 16
_SCAN_VALUES = 1 << 21


def canonicalize(block: Matrix) -> Matrix:
    """Return `block` with sorted indices and summed duplicates. Its own arrays are not modified."""
    if block.has_canonical_format:
        return block
    is_narrow = block.dtype.kind != "f" and block.dtype.itemsize < 4
    block = block.astype(np.float32 if is_narrow else block.dtype, copy=True)  # sums must not wrap
    block.sum_duplicates()
    return block


def _has_increasing_indices(indices: Array, indptr: Array, width: int) -> bool:
    """Return True if the `indices` of each row strictly increase, within 0 to `width` − 1."""
    if not indices.size:
        return True
    starts = indptr[:-1][np.diff(indptr) > 0]
    is_increasing = indices[1:] > indices[:-1]
    is_increasing[starts[1:] - 1] = True
    # Of increasing indices, only a row's first and last can be out of range.
    is_in_range = indices[starts].min() >= 0 and indices[starts - 1].max() < width
    return bool(is_in_range and is_increasing.all())


class CompressedSource(Source):
    """CSR if `major` is ROWS, else CSC. Reading a range of the minor axis scans all values."""

    def __init__(
        self, source_name: str, shape: Shape, major: int, readers: tuple[Reader, ...]
    ) -> None:
        self._data, self._indices, self._pointers = readers
        self.source_name, self._major = source_name, major
        self.shape = int(shape[0]), int(shape[1])
        self.stored_dtype = self._data.dtype
        # SciPy has no float16 sparse arrays.
        self.dtype = np.dtype("f4") if self.stored_dtype == np.float16 else self.stored_dtype
        self.locations = list(dict.fromkeys(itertools.chain(*(r.locations for r in readers))))
        major_size = self.shape[major]
        is_integral = self._indices.dtype.kind in "iu" and self._pointers.dtype.kind in "iu"
        has_pointers = self._pointers.shape == (major_size + 1,)
        if not (is_integral and has_pointers and self._data.shape == self._indices.shape):
            reason = f"its three arrays do not describe a {shape[0]}×{shape[1]} matrix"
            raise create_damaged_error(source_name, reason)
        # Every stride-th pointer is enough to plan with, however long the major axis is.
        self._stride = max(1, ceil_div(major_size, _SAMPLED_POINTER_COUNT))
        with BufferPool() as buffer_pool:
            sampled = [
                self._read_pointers(item, buffer_pool)[: -1 : self._stride].copy()
                for item in split_range(
                    major_size, self._stride * max(1, (1 << 20) // self._stride)
                )
            ]
            sampled.append(self._read_pointers(slice(major_size, major_size), buffer_pool))
        self._sampled_pointers = np.concatenate(sampled)
        self.stored_values = int(self._sampled_pointers[-1])
        self._max_counts_by_window: dict[int, int] = {}

    def _read_pointers(self, major_range: slice, buffer_pool: BufferPool) -> Array:
        region = (slice(major_range.start, major_range.stop + 1),)
        pointers = self._pointers.read_region(region, buffer_pool).astype(np.int64)
        if pointers[0] < 0 or pointers[-1] > self._data.shape[0] or (np.diff(pointers) < 0).any():
            reason = f"indptr is out of order or range in [{region[0].start}:{region[0].stop}]"
            raise create_damaged_error(self.source_name, reason)
        return pointers

    def _read_major_range(self, major_range: slice, buffer_pool: BufferPool) -> Matrix:
        """Return the rows (CSR) or columns (CSC) in `major_range`, as the rows of a CSR array."""
        pointers = self._read_pointers(major_range, buffer_pool)
        value_range, width = slice(int(pointers[0]), int(pointers[-1])), self.shape[1 - self._major]
        data = buffer_pool.get_array("data", (get_length(value_range),), self.dtype)
        indices = buffer_pool.get_array("indices", data.shape, self._indices.dtype)
        if data.size:
            self._data.read_into((value_range,), data, buffer_pool)
            self._indices.read_into((value_range,), indices, buffer_pool)
        index_dtype = np.int32 if max(width, data.size) < 2**31 else np.int64
        offsets = (pointers - value_range.start).astype(index_dtype)
        is_canonical = _has_increasing_indices(indices, offsets, width)
        if not is_canonical and (indices.min() < 0 or indices.max() >= width):
            index = int(np.argmax((indices < 0) | (indices >= width)))
            reason = f"indices[{value_range.start + index}] is {indices[index]}"
            raise create_damaged_error(self.source_name, f"{reason}, outside 0 to {width - 1}")
        arrays = data, indices.astype(index_dtype, copy=False), offsets
        block = scipy.sparse.csr_array(arrays, shape=(get_length(major_range), width))
        block.has_canonical_format = is_canonical
        return canonicalize(block)

    def read(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Matrix:
        major_range, minor_range = orient_pair(self._major, rows, columns)
        if get_length(minor_range) == self.shape[1 - self._major]:
            block = self._read_major_range(major_range, buffer_pool)
        else:
            blocks = [
                self._read_major_range(shift_range(item, major_range.start), buffer_pool)[
                    :, minor_range
                ]
                for item in split_range(get_length(major_range), self._get_scan_length())
            ]
            block = scipy.sparse.vstack(blocks, format="csr")
        return block if self._major == ROWS else block.T

    def prefetch(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> None:
        if self.in_memory or self._requires_scan((get_length(rows), get_length(columns))):
            return
        pointers = self._read_pointers(rows if self._major == ROWS else columns, buffer_pool)
        if get_length(value_range := slice(int(pointers[0]), int(pointers[-1]))):
            self._data.prefetch((value_range,), buffer_pool)
            self._indices.prefetch((value_range,), buffer_pool)

    def _get_scan_length(self) -> int:
        return max(1, _SCAN_VALUES * self.shape[self._major] // max(1, self.stored_values or 0))

    def _bound_value_count(self, count: int) -> int:
        straddled = 1 if self._stride > 1 else 0  # the range may start between two samples
        window = min(ceil_div(count, self._stride) + straddled, len(self._sampled_pointers) - 1)
        if window not in self._max_counts_by_window:
            counts = self._sampled_pointers[window:] - self._sampled_pointers[:-window]
            self._max_counts_by_window[window] = int(counts.max())
        return min(self._max_counts_by_window[window], count * self.shape[1 - self._major])

    def _requires_scan(self, extent: Shape) -> bool:
        return extent[1 - self._major] < self.shape[1 - self._major]

    def bound_value_count(self, extent: Shape) -> int:
        # Values may cluster anywhere on the minor axis, so only the block's area bounds them.
        return min(self._bound_value_count(extent[self._major]), extent[0] * extent[1])

    def estimate_read_seconds(self, extent: Shape) -> float:
        count = max(1, (self.stored_values or 0) * extent[self._major] // self.shape[self._major])
        read_seconds = sum(r.estimate_read_seconds([count]) for r in (self._data, self._indices))
        return 2e-4 + read_seconds + count * (4e-9 if self._requires_scan(extent) else 1.5e-9)

    def estimate_buffer_bytes(self, extent: Shape) -> int:
        is_scan = self._requires_scan(extent)
        major_count = self._get_scan_length() if is_scan else extent[self._major]
        count = max(1, self._bound_value_count(major_count))
        read_bytes = sum(r.estimate_buffer_bytes([count]) for r in (self._data, self._indices))
        # Wide indices, and a copy for sorting or stacking.
        return read_bytes + 20 * count + (self.estimate_block_bytes(extent) if is_scan else 0)


def create_sparse_source(source_name: str, matrix: Matrix) -> Source:
    """Return a source for a SciPy sparse matrix or array."""
    if matrix.ndim != 2:
        raise InputError(f"{source_name} has {matrix.ndim} dimension(s). Sparse data needs two.")
    if matrix.format not in ("csr", "csc"):
        matrix = matrix.tocsr()
    arrays = matrix.data, matrix.indices, matrix.indptr
    readers = tuple(MemoryReader(source_name, array) for array in arrays)
    major = ROWS if matrix.format == "csr" else COLUMNS
    source = CompressedSource(source_name, matrix.shape, major, readers)
    source.content = matrix
    return source


class LazySparseSource(Source):
    """A dask array of SciPy sparse blocks."""

    def __init__(self, source_name: str, array: da.Array) -> None:
        self._reader = LazyReader(source_name, array)
        self.shape = (self._reader.shape[0], self._reader.shape[1])
        self.inherit(self._reader)
        # The density is unknown until chunks are computed: assume twice that of the first.
        first = compute_first_sparse_chunk(self._reader.content)
        density = first.nnz / max(1, first.shape[0] * first.shape[1])
        self._density_bound = min(1.0, 2 * density + 1e-3)
        self.stored_values = round(density * self.shape[0] * self.shape[1])

    def read(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Matrix:
        blocks = self._reader.iterate_chunks((rows, columns), buffer_pool, scipy.sparse.csr_array)
        block_rows = itertools.groupby(blocks, lambda item: item[0].chunk[0])
        grid = [[values for _, values in row] for _, row in block_rows]
        return canonicalize(scipy.sparse.block_array(grid, format="csr", dtype=self.dtype))

    def list_graph_keys(self, rows: slice, columns: slice) -> list[Hashable]:
        return self._reader.list_graph_keys((rows, columns))

    def get_chunk_length(self, axis: int) -> int:
        return self._reader.chunks[axis]

    def find_chunk_start(self, axis: int, position: int) -> int:
        return self._reader.find_chunk_start(axis, position)

    def bound_value_count(self, extent: Shape) -> int:
        return int(self._density_bound * extent[0] * extent[1]) + 1

    def estimate_read_seconds(self, extent: Shape) -> float:
        return 1e-3 + 4 * self._density_bound * self._reader.estimate_read_seconds(extent)

    def estimate_buffer_bytes(self, extent: Shape) -> int:
        return int(4 * self._density_bound * self._reader.estimate_buffer_bytes(extent))
