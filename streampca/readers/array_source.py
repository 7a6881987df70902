"""An N-dimensional array as a matrix."""

import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from streampca.basics import COLUMNS, Array, BufferPool, ceil_div, get_length
from streampca.readers.arrays.base import Reader, Region
from streampca.readers.arrays.library import MemoryReader
from streampca.readers.source import DenseSource, Shape


def split_into_regions(shape: Sequence[int], index_range: slice) -> Iterator[Region]:
    """Yield, in order, the fewest regions that cover `index_range` of a flattened array."""
    start = index_range.start
    while start < index_range.stop:
        if not shape:
            yield ()
            return
        index = [start // math.prod(shape[a + 1 :]) % shape[a] for a in range(len(shape))]
        for axis in range(len(shape)):
            inner = math.prod(shape[axis + 1 :])
            count = min((index_range.stop - start) // inner, shape[axis] - index[axis])
            if start % inner == 0 and count:
                break
        yield (
            *(slice(i, i + 1) for i in index[:axis]),
            slice(index[axis], index[axis] + count),
            *(slice(0, size) for size in shape[axis + 1 :]),
        )
        start += count * inner


class ArraySource(DenseSource):
    """An N-dimensional array, with its sample axes flattened to rows and the others to columns."""

    def __init__(self, reader: Reader, sample_axes: Sequence[int]) -> None:
        ndim = len(reader.shape)
        self.reader, self.sample_axes = reader, tuple(sample_axes)
        self._axes = (list(sample_axes), [a for a in range(ndim) if a not in sample_axes])
        self._is_matrix = self._axes == ([0], [1])
        self._shapes = [[reader.shape[a] for a in axes] for axes in self._axes]
        self._to_stored: list[int] = np.argsort(self._axes[0] + self._axes[1]).tolist()
        self.shape = (math.prod(self._shapes[0]), math.prod(self._shapes[1]))
        self.fortran = reader.fastest_axis % ndim in sample_axes
        self.inherit(reader)
        self.has_codes = self._is_matrix and reader.coded_axis == COLUMNS
        self._view: Array | None = None
        if isinstance(reader, MemoryReader) and reader.content.dtype.isnative:
            view = reader.content.transpose(self._axes[0] + self._axes[1])
            if ndim == 2 or view.flags.c_contiguous:
                self._view = view.reshape(self.shape)
                self._view.flags.writeable, self.is_view = False, True

    def _iterate_regions(self, rows: slice, columns: slice) -> Iterator[Region]:
        """Yield the regions of a block, in row-major order. Their axes are in stored order."""
        for row_region in split_into_regions(self._shapes[0], rows):
            for column_region in split_into_regions(self._shapes[1], columns):
                region = row_region + column_region
                yield tuple(region[axis] for axis in self._to_stored)

    def get_view(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Array | None:
        if self._view is not None:
            return self._view[rows, columns]
        return self.reader.get_view((rows, columns), buffer_pool) if self._is_matrix else None

    def read_codes(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> Array:
        return self.reader.read_codes((rows, columns), buffer_pool)

    def read_into(self, rows: slice, columns: slice, out: Array, buffer_pool: BufferPool) -> None:
        if self._is_matrix:
            self.reader.read_into((rows, columns), out, buffer_pool)
            return
        top = left = 0
        for region in self._iterate_regions(rows, columns):
            extents = [[get_length(region[axis]) for axis in axes] for axes in self._axes]
            height, width = map(math.prod, extents)
            # Splitting axes never copies, so this is a view of `out`.
            target = out[top : top + height, left : left + width].reshape(extents[0] + extents[1])
            self.reader.read_into(region, target.transpose(self._to_stored), buffer_pool)
            if (left := left + width) == out.shape[1]:
                top, left = top + height, 0

    def prefetch(self, rows: slice, columns: slice, buffer_pool: BufferPool) -> None:
        for region in self._iterate_regions(rows, columns):
            self.reader.prefetch(region, buffer_pool)

    def list_graph_keys(self, rows: slice, columns: slice) -> list[Hashable]:
        regions = self._iterate_regions(rows, columns)
        return [key for region in regions for key in self.reader.list_graph_keys(region)]

    def _to_stored_extent(self, extent: Shape) -> list[int]:
        sizes = [
            min(size, ceil_div(count, math.prod(shape[axis + 1 :])))
            for shape, count in zip(self._shapes, extent, strict=True)
            for axis, size in enumerate(shape)
        ]
        return [sizes[axis] for axis in self._to_stored]

    def estimate_read_seconds(self, extent: Shape) -> float:
        return self.reader.estimate_read_seconds(self._to_stored_extent(extent))

    def estimate_buffer_bytes(self, extent: Shape) -> int:
        return self.reader.estimate_buffer_bytes(self._to_stored_extent(extent))

    def _find_leading_axis(self, axis: int) -> tuple[int, int]:
        """Return the first stored axis of `axis` that is longer than 1, and its stride in items."""
        shape = self._shapes[axis]
        first = next((i for i, size in enumerate(shape) if size > 1), len(shape) - 1)
        return self._axes[axis][first], math.prod(shape[first + 1 :])

    def get_chunk_length(self, axis: int) -> int:
        if not self._axes[axis]:
            return 1
        stored, step = self._find_leading_axis(axis)
        return min(self.reader.chunks[stored] * step, self.shape[axis])

    def find_chunk_start(self, axis: int, position: int) -> int:
        if not self._axes[axis]:
            return position
        stored, step = self._find_leading_axis(axis)
        return self.reader.find_chunk_start(stored, position // step) * step
