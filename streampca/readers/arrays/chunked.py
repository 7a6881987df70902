"""Arrays stored as a regular grid of encoded chunks."""

import bisect
import itertools
import math
import os
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from streampca.basics import Array, BufferPool, shift_range
from streampca.errors import InputError
from streampca.readers.arrays.base import Extent, Reader, Region, count_overlapped_chunks
from streampca.readers.arrays.codecs import CODECS, Decoder, estimate_working_bytes
from streampca.readers.arrays.raw import Layout
from streampca.readers.filesystems.base import ByteRange, Location, record_paths_read
from streampca.readers.filesystems.local import MAX_COALESCED_BYTES, LocalFiles

type Index = tuple[int, ...]

_CHUNK_SECONDS = 15e-6


class StoredChunk(NamedTuple):
    byte_range: ByteRange
    codecs: Sequence[str]


class ChunkIntersection(NamedTuple):
    """The intersection of one chunk with a region."""

    chunk: Index
    within_chunk: Region
    within_region: Region

    def locate_in_array(self, region: Region) -> Region:
        return tuple(
            map(shift_range, self.within_region, (each.start for each in region), strict=True)
        )


def _intersect_axis(axis_range: slice, edges: Sequence[int]) -> Iterator[tuple[int, slice, slice]]:
    """Yield one axis of each `ChunkIntersection`."""
    start, stop = axis_range.start, axis_range.stop
    for index in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
        if (low := edges[index]) < (high := edges[index + 1]):
            common = slice(max(start, low), min(stop, high))
            yield index, shift_range(common, -low), shift_range(common, -start)


def intersect_chunks(region: Region, edges: Sequence[Sequence[int]]) -> list[ChunkIntersection]:
    """Intersect `region` with each chunk. `edges` has the chunk boundaries of each axis."""
    per_chunk = itertools.product(*map(_intersect_axis, region, edges, strict=True))
    return [ChunkIntersection(*zip(*per_axis, strict=True)) for per_axis in per_chunk]


def intersect_regular_chunks(region: Region, chunks: Extent) -> list[ChunkIntersection]:
    """Intersect `region` with each chunk of a regular grid with chunk shape `chunks`."""
    pairs = zip(region, chunks, strict=True)
    return intersect_chunks(region, [range(0, each.stop + size, size) for each, size in pairs])


type _ReadPlan = list[tuple[ChunkIntersection, StoredChunk]]


class ChunkReader(Reader):
    """Fetches encoded chunks and decodes them in the calling thread, without holding a lock."""

    def __init__(
        self,
        source_name: str,
        location: Location,
        shape: Extent,
        chunk: Layout,
        *,
        codecs: Sequence[str],
        fill: ArrayLike,
        order: Sequence[int] | None = None,
    ) -> None:
        """`chunk` has the array's axes; `order` lists them as they are stored, slowest first."""
        super().__init__(source_name, shape, chunk.dtype, chunk.shape)
        self.locations, self._files = (location,), location.files
        self._chunk, self._codecs, self._fill = chunk, codecs, fill
        self._order = tuple(order or range(len(shape)))
        self._in_order = self._order == tuple(range(len(shape)))
        self.fastest_axis = -1 if self._in_order else self._order[-1]
        self._chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        is_raw = self._in_order and not codecs
        self._reads_partial_chunks = is_raw and isinstance(self._files, LocalFiles)

    @abstractmethod
    def locate(self, chunks: Sequence[Index], buffer_pool: BufferPool) -> list[StoredChunk | None]:
        """Return the location of each of `chunks`, or None for one that was never written."""

    def require_unwritten(self, stored: StoredChunk | None, buffer_pool: BufferPool) -> None:
        """Raise unless the missing chunk `stored` was never written."""
        if stored:
            raise FileNotFoundError(self.locations[0].name)

    def recover(
        self, region: Region, out: Array, error: Exception, buffer_pool: BufferPool
    ) -> None:
        """Fill `out` with a fallback decoder, or raise, after decoding failed with `error`."""
        start = ", ".join(str(axis_range.start) for axis_range in region)
        raise InputError(
            f"{self.source_name} has a damaged chunk at [{start}]: {error}. Restore it from a good "
            "copy."
        )

    def _plan_reads(
        self, region: Region, buffer_pool: BufferPool
    ) -> tuple[_ReadPlan, list[ChunkIntersection]]:
        """Return the stored chunks that `region` overlaps, and those that were never written."""
        intersections = intersect_regular_chunks(region, self.chunks)
        located = self.locate([each.chunk for each in intersections], buffer_pool)
        pairs = list(zip(intersections, located, strict=True))
        plan = [(each, stored) for each, stored in pairs if stored]
        return plan, [each for each, stored in pairs if not stored]

    def prefetch(self, region: Region, buffer_pool: BufferPool) -> None:
        if not self._files.should_prefetch(self._chunk_bytes):
            return
        plan, _ = self._plan_reads(region, buffer_pool)
        if not self._reads_partial_chunks:
            self._files.prefetch([stored.byte_range for _, stored in plan], buffer_pool)
            return
        for intersection, ((path, start, _), _) in plan:
            runs = self._chunk.locate_runs(intersection.within_chunk, start)
            self._files.prefetch_runs(path, *runs, buffer_pool)

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        plan, unwritten = self._plan_reads(region, buffer_pool)
        read = self._read_partial_chunks if self._reads_partial_chunks else self._decode
        missing = [*((each, None) for each in unwritten), *read(plan, region, out, buffer_pool)]
        for intersection, stored in missing:
            self.require_unwritten(stored, buffer_pool)
            out[intersection.within_region] = self._fill
            # A chunk that spans several blocks is counted by the one that holds its corner.
            if not any(axis_range.start for axis_range in intersection.within_chunk):
                buffer_pool.absent_chunk_count += 1

    def _read_partial_chunks(
        self, plan: _ReadPlan, region: Region, out: Array, buffer_pool: BufferPool
    ) -> Iterator[tuple[ChunkIntersection, StoredChunk]]:
        """Read only the requested bytes of uncompressed chunks. Yield those that have no file."""
        record_paths_read((stored.byte_range.path for _, stored in plan), buffer_pool)
        for intersection, stored in plan:
            (path, start, size), target = stored.byte_range, out[intersection.within_region]
            try:
                if (size := os.path.getsize(path) if size is None else size) == self._chunk_bytes:
                    read = partial(self._files.read_runs, path)
                    self._chunk.read_into(
                        read, start, intersection.within_chunk, target, buffer_pool
                    )
                else:
                    error = ValueError(f"it holds {size} bytes instead of {self._chunk_bytes}")
                    self.recover(intersection.locate_in_array(region), target, error, buffer_pool)
            except FileNotFoundError:
                yield intersection, stored

    def _get_chunk_buffer(self, out: Array) -> memoryview | None:
        """Return the bytes of `out` if its layout is that of a whole chunk, and otherwise None."""
        if out.shape != self.chunks or out.dtype != self._chunk.dtype:
            return None
        stored = out.transpose(self._order)
        return stored.reshape(-1).view(np.uint8).data if stored.flags.c_contiguous else None

    def _decode(
        self, plan: _ReadPlan, region: Region, out: Array, buffer_pool: BufferPool
    ) -> Iterator[tuple[ChunkIntersection, StoredChunk]]:
        """Decode the chunks of `plan` into `out`. Yield those that have no file."""
        fetched = self._files.fetch([stored.byte_range for _, stored in plan], buffer_pool)
        targets = [self._get_chunk_buffer(out[each.within_region]) for each, _ in plan]
        decoder = Decoder(self._codecs, self._chunk_bytes, buffer_pool)
        buffer = buffer_pool.get_buffer("chunk", self._chunk_bytes)
        chunk = np.ndarray([self.chunks[a] for a in self._order], self._chunk.dtype, buffer)
        chunk = chunk if self._in_order else chunk.transpose(np.argsort(self._order))
        for (intersection, stored), target, data in zip(plan, targets, fetched, strict=True):
            if data is None:
                yield intersection, stored
                continue
            if stored.codecs != decoder.names:
                decoder = Decoder(stored.codecs, self._chunk_bytes, buffer_pool)
            try:
                decoder(data, target or buffer)
            except (RuntimeError, ValueError) as error:
                values = out[intersection.within_region]
                self.recover(intersection.locate_in_array(region), values, error, buffer_pool)
                continue
            if not target:
                out[intersection.within_region] = chunk[intersection.within_chunk]

    def estimate_read_seconds(self, extent: Extent) -> float:
        if self._reads_partial_chunks:
            clipped = list(map(min, extent, self.chunks, strict=True))
            chunk_seconds = self._chunk.estimate_read_seconds(self._files, clipped)
        else:
            rate = sum(CODECS[name].byte_seconds for name in self._codecs)
            chunk_seconds = self._files.request_seconds
            chunk_seconds += self._chunk_bytes * (self._files.byte_seconds + rate)
        return count_overlapped_chunks(extent, self.chunks) * (_CHUNK_SECONDS + chunk_seconds)

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        count = count_overlapped_chunks(extent, self.chunks)
        if self._reads_partial_chunks:
            clipped = list(map(min, extent, self.chunks, strict=True))
            return 1000 * count + self._chunk.estimate_buffer_bytes(self._files, clipped)
        size = self._chunk_bytes
        coalesced = max(size, min(count * size, MAX_COALESCED_BYTES))
        fetched = 2 * count * size if self._files.remote else coalesced
        return 1000 * count + fetched + size + estimate_working_bytes(self._codecs, size)
