"""An array in one deflate stream, such as a compressed member of a zip archive.

A stream can only be inflated forward, so a read resumes from the nearest seek point: a copy of the
zlib decompressor from an earlier read. `zipfile` cannot copy its decompressor, so each task would
inflate from the start of the member.
"""

import functools
import math
import threading
import zlib
from collections import deque
from typing import Any, NamedTuple

from streampca.basics import Array, BufferPool, ceil_div
from streampca.errors import InputError
from streampca.readers.arrays.base import Extent, Reader, Region
from streampca.readers.arrays.raw import Layout
from streampca.readers.filesystems.base import (
    ByteRange,
    Location,
    create_damaged_error,
    create_truncated_error,
)
from streampca.tuning import get_tuning

_BYTE_SECONDS = 5e-9
_FETCH_BYTES = 1 << 18
_REMOTE_FETCH_BYTES = 4 << 20
_INPUT_BYTES = 1 << 14  # an inflater, and each copy of it, keeps what it has not used of these
_OUTPUT_BYTES = 1 << 18
_SEEK_POINT_BYTES = 60_000
_SPACED_POINT_COUNT = 32
_RECENT_POINT_COUNT = 16
_TASK_POINT_COUNT = 12  # two reads of each of a sparse matrix's three arrays
_CACHED_STREAM_COUNT = 8
_MAX_READ_AMPLIFICATION = 32


class DeflateStream(NamedTuple):
    """The byte range of the compressed data, and the size and CRC-32 of the inflated data."""

    start: int
    stop: int
    size: int
    checksum: int


class _SeekPoint(NamedTuple):
    position: int
    """The offset in the inflated data."""
    file_position: int
    checksum: int
    inflater: Any


class _SeekIndex:
    """The seek points that tasks share: evenly spaced ones, and the ends of recent reads."""

    def __init__(self, stream: DeflateStream) -> None:
        even_spacing = ceil_div(stream.size, _SPACED_POINT_COUNT)
        self.spacing = max(get_tuning().min_seek_point_spacing, even_spacing)
        self._spaced = {0: _SeekPoint(0, stream.start, 0, zlib.decompressobj(-zlib.MAX_WBITS))}
        self._recent: deque[_SeekPoint] = deque(maxlen=_RECENT_POINT_COUNT)
        self._lock = threading.Lock()

    def add_spaced(self, seek_point: _SeekPoint) -> None:
        with self._lock:
            self._spaced.setdefault(seek_point.position // self.spacing, seek_point)

    def add_recent(self, seek_point: _SeekPoint) -> None:
        with self._lock:
            self._recent.append(seek_point)

    def find_nearest(self, position: int, others: list[_SeekPoint]) -> _SeekPoint:
        with self._lock:
            points = [*self._spaced.values(), *self._recent, *others]
        preceding = (point for point in points if point.position <= position)
        return max(preceding, key=lambda point: point.position)


@functools.lru_cache(_CACHED_STREAM_COUNT)
def _get_seek_index(path: str, version: int | None, stream: DeflateStream) -> _SeekIndex:
    """Return the process-wide index of `stream`. A worker unpickles a new reader for each task."""
    return _SeekIndex(stream)


class _Cursor:
    """Inflates forward from a seek point."""

    def __init__(self, reader: DeflatedReader, seek_index: _SeekIndex, start: _SeekPoint) -> None:
        self._source_name, self._stream = reader.source_name, reader.stream
        self._location = reader.locations[0]
        self._seek_index, self._inflater = seek_index, start.inflater.copy()
        self._position, self._file_position = start.position, start.file_position
        self._checksum = start.checksum
        self._fetched = memoryview(b"")

    def create_seek_point(self) -> _SeekPoint:
        return _SeekPoint(
            self._position, self._file_position, self._checksum, self._inflater.copy()
        )

    def skip_to(self, position: int) -> None:
        while self._position < position:
            self._inflate(position - self._position)

    def fill(self, out: memoryview) -> None:
        while out:
            data = self._inflate(len(out))
            out[: len(data)] = data
            out = out[len(data) :]

    def _peek_compressed(self) -> memoryview:
        if not self._fetched and (remaining := self._stream.stop - self._file_position):
            files, path, name = self._location
            size = min(remaining, _REMOTE_FETCH_BYTES if files.remote else _FETCH_BYTES)
            if not (data := files.read(ByteRange(path, self._file_position, size))):
                raise create_truncated_error(name)
            self._fetched = memoryview(data)
        return self._fetched[:_INPUT_BYTES]

    def _inflate(self, max_size: int) -> bytes:
        compressed = self._peek_compressed()
        try:
            data: bytes = self._inflater.decompress(compressed, min(max_size, _OUTPUT_BYTES))
        except zlib.error as error:
            raise create_damaged_error(self._source_name, error) from None
        if not data and (self._inflater.eof or not compressed):
            raise create_damaged_error(self._source_name, "its compressed values end early")
        used = len(compressed) - len(self._inflater.unconsumed_tail)
        self._fetched = self._fetched[used:]
        self._file_position += used
        self._position += len(data)
        self._checksum = zlib.crc32(data, self._checksum)
        if self._position == self._stream.size and self._checksum != self._stream.checksum:
            raise create_damaged_error(self._source_name, "its checksum does not match")
        if self._position % self._seek_index.spacing < len(data):
            self._seek_index.add_spaced(self.create_seek_point())
        return data


class _TaskState:
    """The seek points of one task, in any stream."""

    def __init__(self) -> None:
        self.seek_points = deque[tuple[object, _SeekPoint]](maxlen=_TASK_POINT_COUNT)
        self.last: tuple[DeflatedReader | None, int] = None, 0
        """The reader of the task's last block, and the offset after that block."""


class DeflatedReader(Reader):
    def __init__(
        self,
        source_name: str,
        location: Location,
        stream: DeflateStream,
        offset: int,
        layout: Layout,
    ) -> None:
        """`offset` is that of the first value in the inflated bytes."""
        super().__init__(source_name, layout.shape, layout.dtype)
        self.locations = (location,)
        self.stream = stream
        self._offset, self._layout = offset, layout

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        self._layout.read_into(self._read_runs, self._offset, region, out, buffer_pool)

    def _read_runs(self, starts: Array, runs: Array, buffer_pool: BufferPool) -> None:
        self._reject_repeated_scans(starts, runs, buffer_pool)
        files, path, _ = self.locations[0]
        key = path, files.open_record.layout_hash if files.open_record else None, self.stream
        seek_index, first = _get_seek_index(*key), int(starts[0])
        task_points = buffer_pool.get_cursor(_TaskState).seek_points
        own_points = [point for stream_key, point in task_points if stream_key == key]
        cursor = _Cursor(self, seek_index, seek_index.find_nearest(first, own_points))
        cursor.skip_to(first)
        task_points.append((key, cursor.create_seek_point()))  # sparse pointers are read twice
        for start, run in zip(starts.tolist(), runs, strict=True):
            cursor.skip_to(start)
            cursor.fill(run.data)
        task_points.append((key, end := cursor.create_seek_point()))
        seek_index.add_recent(end)

    def _reject_repeated_scans(self, starts: Array, runs: Array, buffer_pool: BufferPool) -> None:
        """Raise if narrow blocks inflate the same bytes repeatedly, which takes quadratic time."""
        start, stop = int(starts[0]), int(starts[-1]) + runs.shape[1]
        state = buffer_pool.get_cursor(_TaskState)
        (reader, last_stop), state.last = state.last, (self, stop)
        max_scan_bytes = max(
            get_tuning().max_reinflated_bytes, _MAX_READ_AMPLIFICATION * runs.nbytes
        )
        if reader is self and start < last_stop and stop - start > max_scan_bytes:
            raise InputError(
                f"{self.source_name} is compressed as one stream, and this job reads across its "
                "stored order, which would inflate all of it for every block. Unzip the file and "
                "give the .npy file in it, save it with numpy.savez, or allow more memory."
            )

    def estimate_read_seconds(self, extent: Extent) -> float:
        """Count all bytes between the region's first and last values, since all are inflated."""
        steps = zip(extent, self._layout.strides, strict=True)
        scanned_bytes = self.dtype.itemsize + sum((size - 1) * stride for size, stride in steps)
        files = self.locations[0].files
        run_count = math.prod(extent[: self._layout.measure_run(extent)[1]])
        scan_seconds = scanned_bytes * (_BYTE_SECONDS + files.byte_seconds)
        return files.request_seconds + run_count * 5e-6 + scan_seconds

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        files = self.locations[0].files
        fetch_bytes = _REMOTE_FETCH_BYTES if files.remote else _FETCH_BYTES
        point_count = _SPACED_POINT_COUNT + _RECENT_POINT_COUNT + _TASK_POINT_COUNT
        stream_bytes = 2 * (fetch_bytes + _OUTPUT_BYTES) + point_count * _SEEK_POINT_BYTES
        return self._layout.estimate_buffer_bytes(files, extent) + stream_bytes
