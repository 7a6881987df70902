"""Cache a job's downloads on a local disk, so that later passes need not fetch them again."""

import bisect
import threading
from collections import defaultdict
from typing import NamedTuple

from streampca.process_local import ProcessLocal
from streampca.readers.filesystems.base import ByteRange
from streampca.readers.filesystems.cache_file import CacheFile

_MAX_EXTENT_COUNT = 1 << 16  # each takes up to 300 bytes of memory


class _Extent(NamedTuple):
    """The range [start, stop) of a remote file, and its `offset` in the cache file."""

    start: int
    stop: int
    offset: int


def _get_cache_key(byte_range: ByteRange) -> tuple[str | ByteRange, int]:
    """Return the cache key and start offset of `byte_range`. An open range is its own key."""
    path, start, size = byte_range
    return (byte_range, 0) if size is None or start < 0 else (path, start)


class DownloadCache(ProcessLocal):
    """One process's download cache, in an unnamed file that is deleted when the process exits."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.Lock()
        self._extents = defaultdict[str | ByteRange, list[_Extent]](list)
        self.file = CacheFile()
        self._directory: str | None = None
        self._extent_count = 0

    def set_directory(self, directory: str | None) -> None:
        """Cache further downloads in `directory`, or stop caching if it is None."""
        self._directory = directory

    def close(self) -> None:
        with self._lock:
            self._extents.clear()
            self.file.close()

    def _find_extents(self, byte_range: ByteRange) -> list[_Extent] | None:
        """Return the extents that make up `byte_range`, or None unless all of it is cached."""
        key, position = _get_cache_key(byte_range)
        extents = self._extents.get(key, [])
        if isinstance(key, ByteRange) or byte_range.size is None:
            return extents or None
        stop, result = position + byte_range.size, []
        index = bisect.bisect_right(extents, position, key=lambda extent: extent.stop)
        while position < stop:
            if index == len(extents) or (extent := extents[index]).start > position:
                return None
            end = min(stop, extent.stop)
            result.append(_Extent(position, end, extent.offset + position - extent.start))
            position, index = end, index + 1
        return result

    def has(self, byte_range: ByteRange) -> bool:
        with self._lock:
            return self.file.is_open and self._find_extents(byte_range) is not None

    def read(self, byte_range: ByteRange) -> bytes:
        """Return the bytes of `byte_range`, which must be cached."""
        with self._lock:
            extents = self._find_extents(byte_range)
        assert extents is not None
        return b"".join(self.file.read(each.offset, each.stop - each.start) for each in extents)

    def _list_uncached(self, key: str | ByteRange, start: int, stop: int) -> list[tuple[int, int]]:
        extents = self._extents[key]
        first = bisect.bisect_right(extents, start, key=lambda extent: extent.stop)
        last = bisect.bisect_left(extents, stop, key=lambda extent: extent.start)
        starts = [start, *(extent.stop for extent in extents[first:last])]
        stops = [*(extent.start for extent in extents[first:last]), stop]
        return [(low, high) for low, high in zip(starts, stops, strict=True) if low < high]

    def _append(self, directory: str, key: str | ByteRange, start: int, data: memoryview) -> None:
        if (offset := self.file.append(directory, len(data), [(0, data)])) is None:
            return
        extents, new = self._extents[key], _Extent(start, start + len(data), offset)
        index = bisect.bisect(extents, new)
        last = extents[index - 1] if index else None
        if last and last.stop == start and last.offset + last.stop - last.start == new.offset:
            extents[index - 1] = last._replace(stop=new.stop)
        else:
            extents.insert(index, new)
            self._extent_count += 1

    def add(self, byte_range: ByteRange, data: memoryview) -> None:
        """Cache `data` if caching is enabled and there is space. A write error disables caching."""
        with self._lock:
            if (directory := self._directory) is None or self._extent_count >= _MAX_EXTENT_COUNT:
                return
            key, first = _get_cache_key(byte_range)
            for start, stop in self._list_uncached(key, first, first + len(data)):
                self._append(directory, key, start, data[start - first : stop - first])
