"""Apply an outer index to a two-dimensional source, such as a sparse matrix or a table."""

import hashlib
import itertools
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from streampca.basics import COLUMNS, ROWS, Array, BufferPool, Matrix, ceil_div, get_length
from streampca.readers.arrays.base import promote_for_nan
from streampca.readers.arrays.regions import encode_row_region
from streampca.readers.indexing.axis_indexer import (
    AxisIndexer,
    Segment,
    WholeAxisIndexer,
    copy_segments,
    estimate_min_gap,
)
from streampca.readers.source import Shape, Source, SourceWrapper, orient_pair
from streampca.tuning import get_tuning

if TYPE_CHECKING:
    import scipy.sparse

if TYPE_CHECKING:  # the conventions import this module
    from streampca.readers.conventions.cf_values import Encoding

_COPY_BYTE_SECONDS = 0.5e-9
_WINDOW_SECONDS = 1e-4


def _expand_copies(segment: Segment) -> tuple[Array, Array]:
    """Return the output indices of `segment`, and their offsets in its stored range."""
    targets, offsets = zip(*segment.copies, strict=True)
    return np.r_[targets], np.r_[offsets]


class IndexedSource(SourceWrapper):
    """`inner[rows][:, columns]`. An `ABSENT` column is 0 in sparse data and NaN in dense data.

    Blocks are gathered from bounded windows, along the axis by which `inner` is cheaper to read.
    `encoding` marks missing values, and the dense columns in `is_flipped` are read as 2 − value.
    """

    def __init__(
        self,
        inner: Source,
        rows: Array | None,
        columns: Array | None,
        encoding: Encoding | None = None,
        is_flipped: Array | None = None,
    ) -> None:
        """None selects a whole axis. The caller then sets `selection`, if it needs one."""
        super().__init__(inner, inner.shape)
        self._encoding, self._is_flipped = encoding, is_flipped
        self._only_decodes = all(each is None for each in (rows, columns, is_flipped))
        self._axis = min((ROWS, COLUMNS), key=self._estimate_scan_seconds)
        width = inner.shape[1 - self._axis]
        window = orient_pair(self._axis, self._fit_window(self._axis, width), width)
        self._axes = [
            self._create_axis_indexer(*each, window) for each in enumerate((rows, columns))
        ]
        self.shape = self._axes[ROWS].size, self._axes[COLUMNS].size
        if rows is not None and columns is not None:
            digest = hashlib.sha256(repr(self.shape).encode() + rows.tobytes() + columns.tobytes())
            self.selection, self.view_region = digest.hexdigest(), encode_row_region(rows)
        self.dtype = encoding.dtype if encoding else inner.dtype
        if inner.sparse:
            self.stored_values = self.bound_value_count(self.shape)  # an upper bound
        elif self._axes[COLUMNS].has_absent or is_flipped is not None:
            self.dtype = promote_for_nan(self.dtype)

    def _create_axis_indexer(self, axis: int, indices: Array | None, window: Shape) -> AxisIndexer:
        inner, chunk_size = self._inner, self._inner.get_chunk_length(axis)
        if indices is None:
            return WholeAxisIndexer(inner, axis, chunk_size)
        is_stored_whole = self.sparse and axis != self._axis
        min_gap = np.inf if is_stored_whole else estimate_min_gap(inner, axis, window)
        return AxisIndexer(inner, axis, indices, chunk_size, min_gap)

    def _fit_window(self, axis: int, width: int) -> int:
        """Return a window's size along `axis`, given its `width`: whole chunks, if they fit."""
        size = self._inner.shape[axis]
        total_bytes = self._inner.estimate_block_bytes(orient_pair(axis, size, width))
        count = max(1, get_tuning().selection_window_bytes * size // max(1, total_bytes))
        if (chunk_size := self._inner.get_chunk_length(axis)) <= 4 * count:
            count = max(chunk_size, count - count % chunk_size)
        return max(1, min(count, size))

    def _estimate_scan_seconds(self, axis: int) -> float:
        size, width = self._inner.shape[axis], self._inner.shape[1 - axis]
        # At least two windows, or a small matrix would cost the same along both axes.
        count = min(self._fit_window(axis, width), max(1, size // 2))
        return size / count * self._inner.estimate_read_seconds(orient_pair(axis, count, width))

    def _list_windows(self, rows: slice, columns: slice) -> Iterator[tuple[Segment, Segment]]:
        """Yield the row segment and the column segment of each window of a block."""
        major_range, minor_range = orient_pair(self._axis, rows, columns)
        major, minor = orient_pair(self._axis, *self._axes)
        minor_segments = minor.split(minor_range)
        width = max((get_length(segment.stored) for segment in minor_segments), default=1)
        if self.sparse:  # a compressed row is stored whole
            width = self._inner.shape[1 - self._axis]
        major_segments = major.split(major_range, self._fit_window(self._axis, width))
        for pair in itertools.product(major_segments, minor_segments):
            yield orient_pair(self._axis, *pair)

    def _get_stored_ranges(self, segments: tuple[Segment, Segment]) -> tuple[slice, slice]:
        if self.sparse:
            return self._inner.get_block_slices(self._axis, segments[self._axis].stored)
        return segments[ROWS].stored, segments[COLUMNS].stored

    def list_graph_keys(self, rows: slice, columns: slice) -> list[Hashable]:
        windows = map(self._get_stored_ranges, self._list_windows(rows, columns))
        keys = (key for ranges in windows for key in self._inner.list_graph_keys(*ranges))
        return list(dict.fromkeys(keys)) if self.graph else []

    def prefetch(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> None:
        if all(axis.is_contiguous for axis in self._axes):
            for segments in self._list_windows(rows, columns):
                self._inner.prefetch(*self._get_stored_ranges(segments), buffer_pool)

    def _decode(self, values: Array, buffer_pool: BufferPool) -> Array:
        if self._encoding is None:
            return values
        decoded = values
        if not values.flags.writeable or values.dtype != self.dtype:
            decoded = buffer_pool.get_array(
                "decoded", values.shape, self.dtype, fortran=np.isfortran(values)
            )
        self._encoding.decode_into(values, decoded)
        return decoded

    def read(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Matrix:
        if self.sparse:
            return self._read_sparse(rows, columns, buffer_pool)
        if self._only_decodes:
            return self._decode(self._inner.read(rows, columns, buffer_pool), buffer_pool)
        shape, name = (get_length(rows), get_length(columns)), ("indexed", self.depth)
        fortran = getattr(self._inner, "fortran", self._axis == COLUMNS)
        out = buffer_pool.get_array(name, shape, self.dtype, fortran=fortran)
        if self._axes[COLUMNS].has_absent:
            out[...] = np.nan
        for segments in self._list_windows(rows, columns):
            window = self._inner.read(*self._get_stored_ranges(segments), buffer_pool)
            copy_segments(self._decode(window, buffer_pool), out, segments)
        if self._is_flipped is not None:
            np.subtract(2, out, out=out, where=self._is_flipped[columns])
        return out

    def _take_sparse(
        self, window: scipy.sparse.csr_array, rows: Array, columns: Array
    ) -> scipy.sparse.csr_array:
        """Return a CSR copy of `window[rows][:, columns]`. Only large data repays the compiler."""
        if np.array_equal(columns, np.arange(window.shape[1])):
            return window[rows].tocsr()
        is_large = (self._inner.stored_values or 0) >= get_tuning().min_compiled_selection_values
        is_supported = window.format == "csr" and window.dtype.itemsize <= 8
        if is_large and is_supported and all(axis.max_repeat_count == 1 for axis in self._axes):
            from streampca.jit.sparse_take import take_csr

            return take_csr(window, rows, columns)
        return window[rows][:, columns].tocsr()

    def _read_sparse(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Matrix:
        """Stack the windows as CSR, with the windows' axis first."""
        import scipy.sparse

        height, width = orient_pair(self._axis, get_length(rows), get_length(columns))
        blocks, order, count = [], np.full(height, -1), 0
        for segments in self._list_windows(rows, columns):
            major, minor = orient_pair(self._axis, *segments)
            (targets, offsets), (minor_targets, minor_offsets) = map(_expand_copies, (major, minor))
            window = self._inner.read(*self._get_stored_ranges(segments), buffer_pool)
            window = window if self._axis == ROWS else window.T
            block = self._take_sparse(window, offsets, minor_offsets + minor.stored.start)
            if len(minor_targets) < width:  # the other columns are absent
                indices = minor_targets.astype(block.indices.dtype)[block.indices]
                arrays = block.data, indices, block.indptr
                block = scipy.sparse.csr_array(arrays, shape=(len(targets), width))
            blocks.append(block)
            order[targets], count = count + np.arange(len(targets)), count + len(targets)
        if count < height:  # absent items take one empty row, which is last
            blocks.append(scipy.sparse.csr_array((1, width), dtype=self._inner.dtype))
        block = blocks[0] if len(blocks) == 1 else scipy.sparse.vstack(blocks, format="csr")
        del blocks
        if not np.array_equal(order, np.arange(block.shape[0])):
            block = block[order]
        block.sort_indices()
        block.data = self._decode(block.data, buffer_pool)
        return block if self._axis == ROWS else block.T

    def _plan_windows(self, extent: Shape) -> tuple[Shape, int]:
        """Return the largest window of a block of shape `extent`, and the number of windows."""
        if self._only_decodes and not self.sparse:
            return extent, 1
        axis = self._axis
        size, width = (self._axes[i].get_stored_extent(extent[i]) for i in (axis, 1 - axis))
        width = self._inner.shape[1 - axis] if self.sparse else width
        window_size = min(self._fit_window(axis, width), size)
        return orient_pair(axis, window_size, width), min(ceil_div(size, window_size), extent[axis])

    def bound_value_count(self, extent: Shape) -> int:
        if not self._inner.sparse:
            return extent[0] * extent[1]
        major, minor = orient_pair(self._axis, *self._axes)
        height, width = orient_pair(self._axis, *extent)
        stored_height = major.get_stored_extent(height, with_gaps=True)
        stored_width = minor.get_stored_extent(width, with_gaps=True)
        total = self._inner.bound_value_count(orient_pair(self._axis, stored_height, stored_width))
        per_row = self._inner.bound_value_count(orient_pair(self._axis, 1, stored_width))
        bound = min(total * major.max_repeat_count, per_row * height) * minor.max_repeat_count
        return min(height * width, bound)

    def estimate_read_seconds(self, extent: Shape) -> float:
        window, count = self._plan_windows(extent)
        rows, columns = (self._axes[i].estimate_segment_count(extent[i]) for i in (ROWS, COLUMNS))
        copy_seconds = _COPY_BYTE_SECONDS * self._inner.estimate_block_bytes(window)
        overhead_seconds = max(count, rows * columns) * _WINDOW_SECONDS
        return count * (self._inner.estimate_read_seconds(window) + copy_seconds) + overhead_seconds

    def estimate_buffer_bytes(self, extent: Shape) -> int:
        if self._only_decodes and not self.sparse:  # the stored block, and three masks
            block_bytes = self._inner.estimate_block_bytes(extent) + 3 * extent[0] * extent[1]
            return self._inner.estimate_buffer_bytes(extent) + block_bytes
        (window, _), (rows, columns) = self._plan_windows(extent), self._axes
        window_bytes = self._inner.estimate_block_bytes(window)
        width = max(window[1 - self._axis], extent[1 - self._axis])
        dense_bytes = extent[self._axis] * width * (self.dtype.itemsize + 8 * self.sparse)
        # Two `take` calls copy from a window.
        repeat_count = rows.max_repeat_count * columns.max_repeat_count
        take_bytes = 2 * min(repeat_count * window_bytes, dense_bytes)
        total = self._inner.estimate_buffer_bytes(window) + window_bytes + take_bytes
        total += 48 * sum(extent)  # the index arrays
        if self._encoding:  # the decoded values, and three masks
            value_count = self.bound_value_count(extent) if self.sparse else window[0] * window[1]
            total += value_count * (self.dtype.itemsize + 3)
        return total + (2 * self.estimate_block_bytes(extent) if self.sparse else 0)

    def get_chunk_length(self, axis: int) -> int:
        return self._axes[axis].max_chunk_size

    def get_sequential_length(self, axis: int) -> int:
        return self._inner.get_sequential_length(axis) if self._axes[axis].is_ascending else 1

    def find_chunk_start(self, axis: int, position: int) -> int:
        return self._axes[axis].floor(position)
