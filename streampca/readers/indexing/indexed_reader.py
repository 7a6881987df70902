"""Apply an outer index to an N-dimensional array."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from streampca.basics import Array, BufferPool, ceil_div, get_length
from streampca.readers.arrays.base import (
    COPY_BYTE_SECONDS,
    Extent,
    Reader,
    ReaderWrapper,
    Region,
    promote_for_nan,
)
from streampca.readers.indexing.axis_indexer import (
    ABSENT,
    READ_OVERHEAD_SECONDS,
    AxisIndexer,
    Segment,
    WholeAxisIndexer,
    copy_segments,
    estimate_min_gap,
)
from streampca.tuning import get_tuning

_GATHER_COPY_COUNT = 4  # the cost of gathering, in plain copies
_MIN_BATCHED_BYTES = 2048  # per index; below it, reading through the gaps is faster


def _is_worth_batching(reader: Reader, axis: int, indices: Array) -> bool:
    steps = np.diff(indices)
    index_bytes = math.prod(reader.shape) // reader.shape[axis] * reader.dtype.itemsize
    is_scattered = ABSENT not in indices and (steps > 0).all() and (steps > 1).any()
    return bool(is_scattered and index_bytes >= _MIN_BATCHED_BYTES)


def _compose_indices(first: Array | None, second: Array | None) -> Array | None:
    if first is None or second is None:
        return second if first is None else first
    return np.where(second == ABSENT, ABSENT, first[second])


class IndexedReader(ReaderWrapper):
    """`stored[np.ix_(*indices)]`, with NaN at `ABSENT` indices. None is a whole axis.

    Contiguous runs are read straight into the output. The rest is gathered from bounded windows.
    """

    stored: Reader
    indices: Sequence[Array | None]

    def __init__(self, stored: Reader, indices: Sequence[Array | None]) -> None:
        if isinstance(stored, IndexedReader):  # indexers compose
            indices = list(map(_compose_indices, stored.indices, indices, strict=True))
            stored = stored.stored
        has_absent = any(each is not None and ABSENT in each for each in indices)
        super().__init__(stored, promote_for_nan(stored.dtype) if has_absent else None)
        self.stored, self.indices, self.has_dosages = stored, indices, stored.has_dosages
        self._axes = list(itertools.starmap(self._create_axis_indexer, enumerate(indices)))
        self.shape = tuple(axis.size for axis in self._axes)
        self.chunks = tuple(axis.max_chunk_size for axis in self._axes)
        self._is_contiguous = all(axis.is_contiguous for axis in self._axes)
        self.coded_axis = self.inner.coded_axis if self._is_contiguous else None

    def _create_axis_indexer(self, axis: int, indices: Array | None) -> AxisIndexer:
        """Pass `indices` to the inner reader if it can batch their reads, else index it here."""
        inner = self.inner
        if indices is None:
            return WholeAxisIndexer(inner, axis, inner.chunks[axis])
        if _is_worth_batching(inner, axis, indices) and (taken := inner.take(axis, indices)):
            self.inner = taken
            return WholeAxisIndexer(taken, axis, taken.chunks[axis])
        is_chunked, window = math.prod(inner.chunks) > 1, self._fit_window(inner.shape)
        min_gap = 0 if is_chunked else estimate_min_gap(inner, axis, window)
        return AxisIndexer(inner, axis, indices, inner.chunks[axis], min_gap)

    def find_chunk_start(self, axis: int, position: int) -> int:
        return self._axes[axis].floor(position)

    def _split(self, region: Region) -> list[list[Segment]]:
        return [axis.split(each) for axis, each in zip(self._axes, region, strict=True)]

    def _list_stored_regions(self, region: Region) -> Iterator[Region]:
        by_axis = ([segment.stored for segment in each] for each in self._split(region))
        return itertools.product(*by_axis)

    def _fit_window(self, extent: Extent) -> list[int]:
        """Return the window for a stored `extent`: whole chunks, along the fastest axis first."""
        window = [min(pair) for pair in zip(extent, self.inner.chunks, strict=True)]
        max_value_count = get_tuning().selection_window_bytes // self.dtype.itemsize
        axes = range(len(extent))
        for axis in axes if self.fastest_axis == 0 else reversed(axes):
            chunk_count = max(1, max_value_count // math.prod(window))
            window[axis] = min(extent[axis], chunk_count * window[axis])
        return window

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        if any(axis.has_absent for axis in self._axes):
            out[...] = np.nan
        by_axis = self._split(region)
        if all(by_axis) and not all(segment.is_direct for each in by_axis for segment in each):
            extent = [max(get_length(segment.stored) for segment in each) for each in by_axis]
            for axis, window_size in enumerate(self._fit_window(extent)):
                if window_size < extent[axis]:
                    by_axis[axis] = self._axes[axis].split(region[axis], window_size)
        for segments in itertools.product(*by_axis):
            stored_region = tuple(segment.stored for segment in segments)
            if all(segment.is_direct for segment in segments):
                target = tuple(segment.copies[0][0] for segment in segments)
                self.inner.read_into(stored_region, out[target], buffer_pool)
            else:
                shape, fortran = tuple(map(get_length, stored_region)), self.fastest_axis == 0
                window = buffer_pool.get_array("window", shape, self.inner.dtype, fortran=fortran)
                self.inner.read_into(stored_region, window, buffer_pool)
                copy_segments(window, out, segments)

    def read_codes(self, region: Region, buffer_pool: BufferPool) -> Array:
        return self.inner.read_codes(next(self._list_stored_regions(region)), buffer_pool)

    def get_view(self, region: Region, buffer_pool: BufferPool) -> Array | None:
        if not self._is_contiguous:
            return None
        return self.inner.get_view(next(self._list_stored_regions(region)), buffer_pool)

    def prefetch(self, region: Region, buffer_pool: BufferPool) -> None:
        for stored_region in self._list_stored_regions(region):
            self.inner.prefetch(stored_region, buffer_pool)

    def list_graph_keys(self, region: Region) -> list[Hashable]:
        regions = self._list_stored_regions(region)
        return [key for each in regions for key in self.inner.list_graph_keys(each)]

    def _get_stored_extent(self, extent: Extent) -> list[int]:
        """Return the extent that is read, with the part of the first chunk before the selection."""
        return [
            axis.get_stored_extent(count)
            + (axis.min_index % chunk_size if count >= axis.size else 0)
            for axis, count, chunk_size in zip(self._axes, extent, self.inner.chunks, strict=True)
        ]

    def estimate_read_seconds(self, extent: Extent) -> float:
        stored_extent = self._get_stored_extent(extent)
        seconds = self.inner.estimate_read_seconds(stored_extent)
        if self._is_contiguous:
            return seconds
        counts = [a.estimate_segment_count(n) for a, n in zip(self._axes, extent, strict=True)]
        segment_extent = list(map(ceil_div, stored_extent, map(math.ceil, counts), strict=True))
        seconds = max(seconds, math.prod(counts) * self.inner.estimate_read_seconds(segment_extent))
        copied_bytes = _GATHER_COPY_COUNT * math.prod(extent) * self.dtype.itemsize
        overhead_seconds = math.prod(counts) * READ_OVERHEAD_SECONDS
        return seconds + overhead_seconds + copied_bytes * COPY_BYTE_SECONDS

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        stored_extent = self._get_stored_extent(extent)
        if self._is_contiguous:
            return self.inner.estimate_buffer_bytes(stored_extent)
        # A window, and the results of two `take` calls on it.
        window_bytes = 3 * math.prod(self._fit_window(stored_extent)) * self.dtype.itemsize
        return self.inner.estimate_buffer_bytes(stored_extent) + window_bytes + 64 * sum(extent)
