"""Uncompressed arrays, read with positional reads, because mapped pages count as resident."""

import math
import os
from collections.abc import Callable
from functools import partial

import numpy as np

from streampca.basics import Array, BufferPool, DType, get_length
from streampca.readers.arrays.base import Extent, Reader, Region
from streampca.readers.filesystems.base import FileSystem, Location, create_truncated_error
from streampca.readers.filesystems.local import LocalFiles

type ReadRuns = Callable[[Array, Array, BufferPool], None]
"""Fills each row of a byte matrix from the corresponding offset."""


class Layout:
    """The byte offsets of a strided array's values, relative to its first byte."""

    def __init__(self, shape: Extent, dtype: DType, strides: Extent | None = None) -> None:
        self.shape, self.dtype = shape, dtype
        self.strides = strides or [
            dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))
        ]

    def measure_run(self, extent: Extent) -> tuple[int, int]:
        """Return the bytes per contiguous run of a region, and the number of axes outside a run."""
        size, axes = self.dtype.itemsize, len(extent)
        while axes and (self.strides[axes - 1] == size or extent[axes - 1] == 1):
            axes -= 1
            size *= extent[axes]
        return size, axes

    def locate_runs(self, region: Region, offset: int) -> tuple[Array, int]:
        """Return the start offsets of the contiguous runs of `region`, and their size in bytes."""
        size, axes = self.measure_run([get_length(axis_range) for axis_range in region])
        first = offset + math.sumprod([axis_range.start for axis_range in region], self.strides)
        starts = np.array([first], np.int64)
        for axis_range, stride in zip(region[:axes], self.strides, strict=False):
            starts = np.add.outer(starts, np.arange(get_length(axis_range)) * stride).ravel()
        return starts, size

    def read_into(
        self, read: ReadRuns, offset: int, region: Region, out: Array, buffer_pool: BufferPool
    ) -> None:
        is_direct = out.flags.c_contiguous and out.dtype == self.dtype
        target = out if is_direct else buffer_pool.get_array("raw", out.shape, self.dtype)
        starts, size = self.locate_runs(region, offset)
        read(starts, target.reshape(-1).view(np.uint8).reshape(-1, size), buffer_pool)
        if not is_direct:
            out[...] = target

    def estimate_read_seconds(self, files: FileSystem, extent: Extent) -> float:
        size, axes = self.measure_run(extent)
        return math.prod(extent[:axes]) * (files.request_seconds + size * files.byte_seconds)

    def estimate_buffer_bytes(self, files: FileSystem, extent: Extent) -> int:
        size, axes = self.measure_run(extent)
        return math.prod(extent[:axes]) * (64 + size * (3 if files.remote else 1))


class ScatteredRows(Layout):
    """A layout in which each index of the leading axes has its own byte offset in `offsets`."""

    def __init__(self, shape: Extent, dtype: DType, offsets: Array) -> None:
        self._leading = leading = offsets.ndim
        super().__init__(shape, dtype, [0] * leading + [*Layout(shape, dtype).strides[leading:]])
        self._offsets = offsets.astype(np.int64)

    def locate_runs(self, region: Region, offset: int) -> tuple[Array, int]:
        first_row = (slice(0, 1),) * self._leading + region[self._leading :]
        row_starts, size = super().locate_runs(first_row, offset)
        return np.add.outer(self._offsets[region[: self._leading]], row_starts).ravel(), size

    def estimate_read_seconds(self, files: FileSystem, extent: Extent) -> float:
        if tuple(extent[1:]) == tuple(self.shape[1:]):  # whole rows are usually adjacent
            return Layout(self.shape, self.dtype).estimate_read_seconds(files, extent)
        return super().estimate_read_seconds(files, extent)


class RawReader(Reader):
    def __init__(self, source_name: str, location: Location, offset: int, layout: Layout) -> None:
        super().__init__(source_name, layout.shape, layout.dtype)
        self.locations = (location,)
        self._offset, self._layout = offset, layout
        last = sum((n - 1) * step for n, step in zip(self.shape, layout.strides, strict=True))
        end = offset + last + self.dtype.itemsize
        is_measurable = isinstance(location.files, LocalFiles) and 0 not in self.shape
        if is_measurable and os.path.getsize(location.path) < end:
            raise create_truncated_error(location.name)

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        files, path, _ = self.locations[0]
        self._layout.read_into(
            partial(files.read_runs, path), self._offset, region, out, buffer_pool
        )

    def get_view(self, region: Region, buffer_pool: BufferPool) -> Array | None:
        (files, path, _), shape = self.locations[0], tuple(map(get_length, region))
        if self._layout.measure_run(shape)[1] or self._layout.dtype != self.dtype:
            return None
        starts, size = self._layout.locate_runs(region, self._offset)
        if (start := int(starts[0])) % self.dtype.alignment:
            return None
        data = files.get_view(path, start, size, buffer_pool)
        return None if data is None else np.frombuffer(data, self.dtype).reshape(shape)

    def take(self, axis: int, indices: Array) -> Reader | None:
        dtype, strides = self._layout.dtype, list(self._layout.strides)
        if axis != 0 or strides != Layout(self.shape, dtype).strides:
            return None
        layout = ScatteredRows((len(indices), *self.shape[1:]), dtype, indices * strides[0])
        return RawReader(self.source_name, self.locations[0], self._offset, layout)

    def prefetch(self, region: Region, buffer_pool: BufferPool) -> None:
        files, path, _ = self.locations[0]
        files.prefetch_runs(path, *self._layout.locate_runs(region, self._offset), buffer_pool)

    def estimate_read_seconds(self, extent: Extent) -> float:
        return self._layout.estimate_read_seconds(self.locations[0].files, extent)

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        return self._layout.estimate_buffer_bytes(self.locations[0].files, extent)
