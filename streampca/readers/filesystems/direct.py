"""Read ahead of a task with O_DIRECT, bypassing the page cache.

Data larger than memory never hits that cache. Filling it costs as much CPU time as a fit's
arithmetic, and evicts other programs' files.
"""

import contextlib
import mmap
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from streampca.basics import split_range

AVAILABLE = hasattr(os, "O_DIRECT")
_PAGE_BYTES = 4096  # the alignment of direct reads' offsets, sizes and buffers
_THREAD_COUNT = 8
_BATCH_BYTES = 4 << 20
_BATCH_REQUESTS = 64


@dataclass(eq=False)
class _Batch:
    """The ranges that one thread reads into one contiguous segment of the ring buffer."""

    ranges: dict[tuple[str, int], tuple[int, int]] = field(default_factory=dict)
    """Maps (path, start) to the size and to the offset of the first page in the segment."""
    size: int = 0
    position: int = 0
    """The offset of the segment in the ring buffer, before wrapping."""
    future: Future[bool] | None = None


def _count_page_bytes(start: int, size: int) -> int:
    """Return the total size of the pages that a byte range overlaps."""
    return start % _PAGE_BYTES + size + -(start + size) % _PAGE_BYTES


def _read_batch(batch: _Batch, memory: memoryview) -> bool:
    """Read `batch` into `memory`. Return False on an error, which a buffered read then reports."""
    with contextlib.ExitStack() as stack, contextlib.suppress(OSError):
        open_path = None
        for (path, start), (size, offset) in batch.ranges.items():
            if path != open_path:
                stack.close()
                open_path, descriptor = path, os.open(path, os.O_RDONLY | os.O_DIRECT)
                stack.callback(os.close, descriptor)
            buffer = memory[offset : offset + _count_page_bytes(start, size)]
            padding = start % _PAGE_BYTES
            if os.preadv(descriptor, [buffer], start - padding) < padding + size:
                return False
        return True
    return False


class ReadAhead:
    """A ring buffer that is filled and consumed in the order of the calls to `add`."""

    def __init__(self, size: int) -> None:
        size = max(size - size % _PAGE_BYTES, 16 * _PAGE_BYTES)
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # with small pages, a device takes 1 MB at a time
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._ring = memoryview(memory)
        self._max_range_bytes = size // 3 - 2 * _PAGE_BYTES
        self._waiting, self._started = deque[_Batch](), deque[_Batch]()
        self._pool = ThreadPoolExecutor(_THREAD_COUNT, "streampca-read")

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def add(self, path: str, start: int, size: int) -> None:
        for index_range in split_range(size, self._max_range_bytes):
            first, count = start + index_range.start, index_range.stop - index_range.start
            last = self._waiting[-1] if self._waiting else None
            page_bytes = _count_page_bytes(first, count)
            if (
                last is None
                or len(last.ranges) >= _BATCH_REQUESTS
                or last.size + page_bytes > min(_BATCH_BYTES, self._max_range_bytes)
            ):
                self._waiting.append(last := _Batch())
            last.ranges[path, first] = count, last.size
            last.size += page_bytes

    def _submit_batches(self) -> None:
        ring, started = self._ring, self._started
        while self._waiting:
            batch = self._waiting[0]
            position = started[-1].position + started[-1].size if started else 0
            if position % len(ring) + batch.size > len(ring):
                position += -position % len(ring)
            if started and position + batch.size - started[0].position > len(ring):
                return
            batch.position = position
            batch.future = self._pool.submit(_read_batch, batch, ring[position % len(ring) :])
            started.append(self._waiting.popleft())

    def take(self, path: str, start: int, size: int) -> memoryview | None:
        """Return a prefix of the range, or None if it was not read ahead.

        It is valid until the next call, and read-only because the range may be requested again.
        """
        queue = (*self._started, *self._waiting)
        match = next((batch for batch in queue if (path, start) in batch.ranges), None)
        while match and (self._started or self._waiting)[0] is not match:
            if future := (self._started or self._waiting).popleft().future:
                future.result()  # its memory is about to be reused
        self._submit_batches()
        if not (match and match.future and match.future.result()):
            return None
        count, offset = match.ranges[path, start]
        offset += match.position % len(self._ring) + start % _PAGE_BYTES
        return self._ring[offset : offset + min(count, size)].toreadonly()
