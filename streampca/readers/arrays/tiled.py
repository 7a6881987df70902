"""Uncompressed chunks in one file, read without per-chunk Python code."""

import math
from collections.abc import Iterator

import numpy as np

from streampca.basics import Array, BufferPool, ceil_div, get_length, shift_range
from streampca.readers.arrays.base import (
    COPY_BYTE_SECONDS,
    Extent,
    Reader,
    ReaderWrapper,
    Region,
    count_overlapped_chunks,
)
from streampca.readers.arrays.raw import Layout

_REQUEST_COST_BYTES = 8192
"""The number of bytes that can be copied in the time of one read call."""


class TiledReader(ReaderWrapper):
    """Reads the requested first-axis range of each chunk, with all of its other axes.

    If most of those bytes would be padding, `inner` reads the region instead.
    """

    def __init__(self, inner: Reader, chunk: Layout, offsets: Array) -> None:
        super().__init__(inner)
        self._chunk, self._offsets = chunk, offsets.astype(np.int64)
        self._files, self._path, _ = inner.locations[0]
        self._step_bytes = chunk.strides[0]
        self._has_small_chunks = self.chunks[0] * self._step_bytes < _REQUEST_COST_BYTES // 2

    def _count_padded_bytes(self, extent: Extent) -> int:
        """Return the bytes read from the file for an aligned region of shape `extent`."""
        return extent[0] * count_overlapped_chunks(extent[1:], self.chunks[1:]) * self._step_bytes

    def _is_efficient(self, extent: Extent) -> bool:
        padded = self._count_padded_bytes(extent)
        padding = padded - math.prod(extent) * self.dtype.itemsize
        max_padding = _REQUEST_COST_BYTES * count_overlapped_chunks(extent, self.chunks)
        return padding <= max_padding or 2 * padding < padded

    def _iterate_bands(self, region: Region) -> Iterator[tuple[slice, Array, int]]:
        """Yield ranges of the first axis, each with its grid of offsets and the rows per offset."""
        pairs = zip(region[1:], self.chunks[1:], strict=True)
        grid_ranges = [slice(each.start // size, ceil_div(each.stop, size)) for each, size in pairs]
        start, stop, height = region[0].start, region[0].stop, self.chunks[0]
        while start < stop:
            first, skipped = divmod(start, height)
            steps = min(height - skipped, stop - start)
            count = (stop - start) // height if steps == height else 1
            starts = self._offsets[(slice(first, first + count), *grid_ranges)]
            axis_range = slice(start, start := start + count * steps)
            yield (
                shift_range(axis_range, -region[0].start),
                starts + skipped * self._step_bytes,
                steps,
            )

    def prefetch(self, region: Region, buffer_pool: BufferPool) -> None:
        if not self._is_efficient([get_length(axis_range) for axis_range in region]):
            self.inner.prefetch(region, buffer_pool)
            return
        for _, starts, steps in self._iterate_bands(region):
            self._files.prefetch_runs(
                self._path, starts.ravel(), steps * self._step_bytes, buffer_pool
            )

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        if not self._is_efficient(out.shape):
            self.inner.read_into(region, out, buffer_pool)
            return
        for axis_range, starts, steps in self._iterate_bands(region):
            band, tile = out[axis_range], (steps, *self.chunks[1:])
            is_direct = starts.size == len(starts) and band.shape[1:] == tile[1:]
            is_direct = is_direct and band.flags.c_contiguous and band.dtype == self._chunk.dtype
            tiles = (
                band
                if is_direct
                else buffer_pool.get_array("raw", starts.shape + tile, self._chunk.dtype)
            )
            runs = tiles.reshape(-1).view(np.uint8).reshape(starts.size, -1)
            self._read_tiles(starts.ravel(), runs, buffer_pool)
            if not is_direct:
                self._assemble_tiles(tiles, region, band)

    def _read_tiles(self, starts: Array, runs: Array, buffer_pool: BufferPool) -> None:
        """Fill `runs`. Small chunks interleaved with other data are read in one call."""
        size = runs.shape[1]
        if self._has_small_chunks and (range_bytes := int(np.ptp(starts)) + size) <= 2 * runs.size:
            discontinuity_count = np.count_nonzero(np.diff(starts) != size)
            if discontinuity_count * _REQUEST_COST_BYTES > range_bytes:
                first, data = (
                    starts.min(),
                    buffer_pool.get_array("interleaved", (1, range_bytes), np.uint8),
                )
                self._files.read_runs(self._path, first[None], data, buffer_pool)
                runs[...] = np.lib.stride_tricks.sliding_window_view(data[0], size)[starts - first]
                return
        self._files.read_runs(self._path, starts, runs, buffer_pool)

    def _assemble_tiles(self, tiles: Array, region: Region, out: Array) -> None:
        """Copy `tiles`, whose axes are the grid's and then a tile's, to `out`."""
        order = [axis + side for axis in range(out.ndim) for side in (0, out.ndim)]
        paired = tiles.transpose(order)
        if tiles.size == out.size:
            out.reshape(paired.shape)[...] = paired  # splitting axes never copies
            return
        assembled = paired.reshape(np.multiply(tiles.shape[: out.ndim], tiles.shape[out.ndim :]))
        pairs = zip(region[1:], self.chunks[1:], strict=True)
        ranges = (shift_range(each, each.start % size - each.start) for each, size in pairs)
        out[...] = assembled[:, *ranges]

    def estimate_read_seconds(self, extent: Extent) -> float:
        if not self._is_efficient(extent):
            return self.inner.estimate_read_seconds(extent)
        files, size = self._files, self._count_padded_bytes(extent)
        # Whole chunks are usually adjacent in the file, and are then read together.
        request_seconds = files.request_seconds if extent[0] < self.chunks[0] else 1e-7
        copy_seconds = 0 if tuple(extent[1:]) == self.chunks[1:] else COPY_BYTE_SECONDS
        requests = count_overlapped_chunks(extent, self.chunks) * request_seconds
        return 1e-4 + requests + size * (files.byte_seconds + copy_seconds)

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        if not self._is_efficient(extent):
            return self.inner.estimate_buffer_bytes(extent)
        # An unaligned region can overlap one more chunk along each axis.
        max_extent = np.minimum(np.add(extent, self.chunks) - 1, self.shape).tolist()
        copies = (1 if tuple(extent[1:]) == self.chunks[1:] else 2) + 3 * self._has_small_chunks
        tile_bytes = copies * self._count_padded_bytes([extent[0], *max_extent[1:]])
        return tile_bytes + 120 * count_overlapped_chunks(extent, self.chunks)
