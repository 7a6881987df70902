"""The values of a TIFF stack, whose strips or tiles tifffile finds and decodes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tifffile

from streampca.basics import Array, BufferPool, get_length
from streampca.readers.arrays.base import Extent, Reader, Region, count_overlapped_chunks
from streampca.readers.arrays.chunked import ChunkIntersection, intersect_regular_chunks
from streampca.readers.arrays.raw import Layout, RawReader, ScatteredRows
from streampca.readers.filesystems.base import (
    ByteRange,
    Location,
    create_damaged_error,
    create_truncated_error,
)
from streampca.readers.filesystems.local import MAX_COALESCED_BYTES
from streampca.readers.formats.tiff.nodata import parse_nodata

_SEGMENT_SECONDS = 30e-6
_DECODED_BYTE_SECONDS = 4e-9
_OPEN_SECONDS = 1e-3
_PAGE_COPY_COUNT = 4  # encoded, decoded, and two temporaries of a series' transform


def squeeze_shape(shape: Extent) -> list[int]:
    """Return `shape` without sizes of 1, which do not affect the order of the values."""
    return [size for size in shape if size != 1]


def _get_segment_shape(page: tifffile.TiffPage) -> tuple[int, ...]:
    """Return a strip's or tile's shape along tifffile's plane, depth, y, x and color axes."""
    *_, height, width, color_count = page.shaped
    if page.is_tiled:
        return 1, page.tiledepth, page.tilelength, page.tilewidth, color_count
    return 1, 1, min(page.rowsperstrip or height, height), width, color_count


def _load_page(
    tiff: tifffile.TiffFile, tree_index: tuple[int, ...], offset: int
) -> tifffile.TiffPage:
    """Return the page whose IFD is at `offset`. A SubIFD has no index in `tiff.pages`."""
    if len(tree_index) == 1:
        return tiff.pages[tree_index[0]].aspage()
    tiff.filehandle.seek(offset)
    return tifffile.TiffPage(tiff, tree_index)


class _DecoderCursor:
    """A decoder cannot be pickled, so each task creates one for the stack that it reads."""

    reader: Reader | None = None
    decode: Callable[..., Any]


class _SegmentReader(Reader):
    """Each strip or tile is a chunk of a stored array: pages, and then tifffile's five axes."""

    def __init__(
        self,
        source_name: str,
        location: Location,
        shape: tuple[int, ...],
        pages: Sequence[tifffile.TiffPage],
    ) -> None:
        keyframe, page_axes = pages[0].keyframe, _get_page_axes(shape, len(pages))
        self._stored_shape = (*page_axes, *keyframe.shaped)
        self._segment = (*(1 for _ in page_axes), *_get_segment_shape(keyframe))
        stored = (axis for axis, size in enumerate(self._stored_shape) if size != 1)
        self._stored_axes = {axis: next(stored) for axis, size in enumerate(shape) if size != 1}
        chunks = [
            min(size, self._segment[self._stored_axes.get(axis, 0)])
            for axis, size in enumerate(shape)
        ]
        super().__init__(source_name, shape, keyframe.dtype, chunks)
        self.locations = (location,)
        self._fill = next(iter(parse_nodata(keyframe)), 0)  # for segments that were never written
        self._keyframe_address = keyframe.treeindex, keyframe.offset
        self._segment_bytes = math.prod(self._segment) * self.dtype.itemsize
        self._grid = np.ceil(np.divide(self._stored_shape, self._segment)).astype(int).tolist()
        count = math.prod(self._grid[len(page_axes) :])
        if any(min(len(page.dataoffsets), len(page.databytecounts)) < count for page in pages):
            raise create_damaged_error(source_name, "a page lists too few strips or tiles")
        self._starts = np.array([page.dataoffsets[:count] for page in pages], np.int64)
        self._sizes = np.array([page.databytecounts[:count] for page in pages], np.int64)
        self._sizes[self._starts == 0] = 0
        self._jpeg_tables = [page.jpegtables for page in pages]

    def _get_decoder(self, buffer_pool: BufferPool) -> Callable[..., Any]:
        if (cursor := buffer_pool.get_cursor(_DecoderCursor)).reader is not self:
            files, path, _ = self.locations[0]
            with files.open(path) as file, tifffile.TiffFile(file) as tiff:
                page = _load_page(tiff, *self._keyframe_address)
                cursor.decode = partial(page.decode, jpegheader=page.jpegheader)
                cursor.reader = self
        return cursor.decode

    def _to_stored_region(self, region: Region) -> Region:
        slices = {stored: region[axis] for axis, stored in self._stored_axes.items()}
        return tuple(slices.get(axis, slice(0, 1)) for axis in range(len(self._stored_shape)))

    def _plan_segments(
        self, region: Region
    ) -> tuple[list[tuple[ChunkIntersection, int, int]], list[ByteRange]]:
        """Return each overlap with its page and segment index, and the byte ranges to fetch."""
        overlaps = intersect_regular_chunks(self._to_stored_region(region), self._segment)
        grid_indexes = np.transpose([overlap.chunk for overlap in overlaps])
        flat_indexes = np.ravel_multi_index(tuple(grid_indexes), self._grid)
        pages, segment_indexes = np.divmod(flat_indexes, self._starts.shape[1])
        starts, sizes = self._starts.take(flat_indexes), self._sizes.take(flat_indexes)
        ranges = zip(starts.tolist(), sizes.tolist(), strict=True)
        plan = list(zip(overlaps, pages.tolist(), segment_indexes.tolist(), strict=True))
        path = self.locations[0].path
        return plan, [ByteRange(path, start, size) for start, size in ranges if size]

    def prefetch(self, region: Region, buffer_pool: BufferPool) -> None:
        self.locations[0].files.prefetch(self._plan_segments(region)[1], buffer_pool)

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        (plan, requests), decode = self._plan_segments(region), self._get_decoder(buffer_pool)
        fetched = self.locations[0].files.fetch(requests, buffer_pool)
        out = out.reshape(list(map(get_length, self._to_stored_region(region))), copy=False)
        for overlap, page, segment_index in plan:
            if not self._sizes[page, segment_index]:
                out[overlap.within_region] = self._fill
                buffer_pool.absent_chunk_count += not any(
                    each.start for each in overlap.within_chunk
                )
                continue
            if (data := next(fetched)) is None:
                raise FileNotFoundError(self.locations[0].name)
            try:
                values, _, _ = decode(data, segment_index, jpegtables=self._jpeg_tables[page])
                out[overlap.within_region] = values[overlap.within_chunk[-values.ndim :]]
            except (RuntimeError, ValueError) as reason:
                message = f"page {page} does not decode ({reason})"
                raise create_damaged_error(self.source_name, message) from None

    def estimate_read_seconds(self, extent: Extent) -> float:
        files = self.locations[0].files
        segment_seconds = self._segment_bytes * (files.byte_seconds + _DECODED_BYTE_SECONDS)
        segment_seconds += _SEGMENT_SECONDS + files.request_seconds
        return count_overlapped_chunks(extent, self.chunks) * segment_seconds

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        count, size = count_overlapped_chunks(extent, self.chunks), self._segment_bytes
        coalesced = max(size, min(count * size, MAX_COALESCED_BYTES))
        fetched = 2 * count * size if self.locations[0].files.remote else coalesced
        return 1000 * count + fetched + 3 * size


def _get_page_axes(shape: tuple[int, ...], count: int) -> tuple[int, ...]:
    """Return the leading axes of `shape` that index its `count` pages, or (1,) for one page."""
    return next(shape[:n] for n in range(len(shape) + 1) if math.prod(shape[:n]) == count) or (1,)


def _is_raw(page: tifffile.TiffPage) -> bool:
    """Return True if the strips of `page` are contiguous and need no decoding."""
    starts, sizes = page.dataoffsets, page.databytecounts
    if not page.keyframe.is_final or sum(sizes) < page.keyframe.nbytes:
        return False
    return 0 not in starts and np.array_equal(np.diff(starts), sizes[:-1])


def supports_direct_reading(series: tifffile.TiffPageSeries) -> bool:
    """Return True if `series` is exactly its strips or tiles, as its keyframe decodes them."""
    keyframe = series.keyframe
    if series.transform is not None or series.dtype != keyframe.dtype:
        return False
    if keyframe.is_contiguous and not keyframe.is_final:  # tifffile bypasses the segment decoder
        return False
    return series.dataoffset is not None or all(page.hash == keyframe.hash for page in series)


def create_stack_reader(
    source_name: str,
    location: Location,
    shape: tuple[int, ...],
    stack: Sequence[tifffile.TiffPageSeries],
) -> Reader:
    """Return a reader of the concatenated series in `stack`, whose file must still be open."""
    tiff = stack[0].parent
    dtype = stack[0].dtype.newbyteorder(tiff.byteorder)
    if len(stack) == 1 and (offset := stack[0].dataoffset) is not None:
        return RawReader(source_name, location, offset, Layout(shape, dtype))
    pages = [page for series in stack for page in series]
    ends = (sum(pair) for p in pages for pair in zip(p.dataoffsets, p.databytecounts, strict=False))
    if max(ends, default=0) > tiff.filehandle.size:
        raise create_truncated_error(location.name)
    if not all(map(_is_raw, pages)):
        return _SegmentReader(source_name, location, shape, pages)
    offsets = np.reshape([page.dataoffsets[0] for page in pages], _get_page_axes(shape, len(pages)))
    if len(pages) == 1:
        return RawReader(source_name, location, offsets.item(), Layout(shape, dtype))
    return RawReader(source_name, location, 0, ScatteredRows(shape, dtype, offsets))


class WholePageReader(Reader):
    """Each page is one chunk, with the values of `TiffPageSeries.asarray`.

    `stack` is consecutive series of `TiffFile.series(kind=series_kind)`, from `first_series_index`.
    """

    def __init__(
        self,
        source_name: str,
        location: Location,
        shape: tuple[int, ...],
        stack: Sequence[tifffile.TiffPageSeries],
        series_kind: str | None,
        first_series_index: int,
    ) -> None:
        self._series_kind, self._first_series_index = series_kind, first_series_index
        self._pages_per_series = len(stack[0])
        page_count = len(stack) * self._pages_per_series
        page_axis_count = len(_get_page_axes(shape, page_count)) if page_count > 1 else 0
        chunks = (1,) * page_axis_count + shape[page_axis_count:]
        super().__init__(source_name, shape, stack[0].dtype, chunks)
        self.locations = (location,)
        self._page_bytes = math.prod(self.chunks) * self.dtype.itemsize

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        files, path, _ = self.locations[0]
        grid_shape = [size // chunk for size, chunk in zip(self.shape, self.chunks, strict=True)]
        with files.open(path) as file, tifffile.TiffFile(file) as tiff:
            all_series = tiff.series(kind=self._series_kind, squeeze=True)
            for overlap in intersect_regular_chunks(region, self.chunks):
                page_index = int(np.ravel_multi_index(overlap.chunk, grid_shape))
                series_index, key = divmod(page_index, self._pages_per_series)
                series = all_series[self._first_series_index + series_index]
                try:
                    values = series.asarray(key=key, maxworkers=1).reshape(self.chunks)
                except (RuntimeError, ValueError) as reason:
                    message = f"page {page_index} does not decode ({reason})"
                    raise create_damaged_error(self.source_name, message) from None
                out[overlap.within_region] = values[overlap.within_chunk]

    def estimate_read_seconds(self, extent: Extent) -> float:
        byte_seconds = self.locations[0].files.byte_seconds + _DECODED_BYTE_SECONDS
        page_count = count_overlapped_chunks(extent, self.chunks)
        return _OPEN_SECONDS + page_count * self._page_bytes * byte_seconds

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        return _PAGE_COPY_COUNT * self._page_bytes
