"""Read byte ranges from local files."""

import contextlib
import ctypes
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from streampca.basics import Array, BufferPool
from streampca.readers.filesystems import direct, leased_mapping
from streampca.readers.filesystems.base import (
    ByteRange,
    FileSystem,
    FileVersion,
    create_truncated_error,
    merge_adjacent_runs,
    record_paths_read,
)
from streampca.tuning import get_tuning

MAX_COALESCED_BYTES = 8 << 20
_MAX_SKIPPED_BYTES = 1 << 14  # HDF5 puts the nodes of its index between chunks

_C_LIBRARY = ctypes.CDLL(None)
_RWF_NOWAIT = 8


def _coalesce_ranges(byte_ranges: Sequence[ByteRange]) -> list[tuple[ByteRange, list[ByteRange]]]:
    """Merge nearby `byte_ranges`. Return each merged range with the ranges that it contains."""
    coalesced: list[tuple[ByteRange, list[ByteRange]]] = []
    for byte_range in byte_ranges:
        (path, start, size), members = coalesced[-1] if coalesced else (byte_range, [])
        if members and size and byte_range.size and path == byte_range.path:
            merged_size = byte_range.start + byte_range.size - start
            is_nearby = 0 <= byte_range.start - (start + size) <= _MAX_SKIPPED_BYTES
            if is_nearby and merged_size <= MAX_COALESCED_BYTES:
                members.append(byte_range)
                coalesced[-1] = ByteRange(path, start, merged_size), members
                continue
        coalesced.append((byte_range, [byte_range]))
    return coalesced


def _open_descriptors(byte_ranges: Iterable[ByteRange]) -> Iterator[int | None]:
    """Yield an open file descriptor for each range, or None if its file does not exist."""
    path, descriptor = None, None
    try:
        for byte_range in byte_ranges:
            if byte_range.path != path:
                if descriptor is not None:
                    os.close(descriptor)
                path, descriptor = byte_range.path, None
                with contextlib.suppress(FileNotFoundError):
                    descriptor = os.open(path, os.O_RDONLY)
            yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _read_exactly(
    descriptor: int, path: str, start: int, out: memoryview, read_ahead: direct.ReadAhead | None
) -> None:
    while out:
        if read_ahead and (ready := read_ahead.take(path, start, len(out))):
            count = len(ready)
            np.asarray(out)[:count] = ready  # NumPy releases the GIL, and memoryview does not.
        elif not (count := os.preadv(descriptor, [out], start)):
            raise create_truncated_error(path)
        start, out = start + count, out[count:]


def _is_cached(descriptor: int, start: int) -> bool:
    """Return True if the byte at `start` is in the page cache, and False if that is unknown."""
    # Some builds of Python, conda-forge's among them, lack the flags of os.preadv.
    if (read := getattr(_C_LIBRARY, "preadv2", None)) is None:
        return False
    byte = ctypes.c_char()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    return bool(read(descriptor, vector, 1, ctypes.c_int64(start), _RWF_NOWAIT) == 1)


def _get_version(path: str) -> FileVersion:
    status = os.stat(path)
    metadata = status.st_size, status.st_mtime_ns
    return FileVersion(path, metadata, True, status.st_mtime_ns, status.st_ctime_ns)


def _walk_versions(directory: str) -> Iterator[FileVersion]:
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _walk_versions(entry.path)
        else:
            yield _get_version(entry.path)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    """Return True for a directory or, as zarr does, a link to one that is not an ancestor."""
    if not entry.is_symlink():
        return entry.is_dir()
    parent = Path(entry.path).parent.resolve()
    return os.path.isdir(entry) and not parent.is_relative_to(os.path.realpath(entry))


class _TaskState:
    read_ahead: direct.ReadAhead | None = None
    """Created when the task first reads a file that is larger than the page cache."""
    mapping: leased_mapping.LeasedMapping | None = None


def _get_read_ahead(buffer_pool: BufferPool) -> direct.ReadAhead:
    if (state := buffer_pool.get_cursor(_TaskState)).read_ahead is None:
        state.read_ahead = direct.ReadAhead(buffer_pool.read_ahead_bytes)
        buffer_pool.callback(state.read_ahead.close)
    return state.read_ahead


class LocalFiles(FileSystem):
    remote = False

    def __init__(self) -> None:
        self.bypass_cache(False)

    def bypass_cache(self, enabled: bool) -> None:
        """If `enabled`, use direct reads, and disk instead of page cache costs for planning."""
        self.direct = enabled and direct.AVAILABLE
        self.request_seconds, self.byte_seconds = (100e-6, 0.8e-9) if enabled else (4e-6, 0.2e-9)

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def list_entries(self, path: str) -> dict[str, str]:
        with os.scandir(path) as entries:
            return {entry.name: "directory" if entry.is_dir() else "file" for entry in entries}

    def list_directories(self, path: str) -> list[str]:
        with os.scandir(path) as entries:
            return sorted(entry.name for entry in entries if _is_directory(entry))

    def fetch(
        self, byte_ranges: Sequence[ByteRange], buffer_pool: BufferPool
    ) -> Iterator[memoryview | None]:
        record_paths_read((byte_range.path for byte_range in byte_ranges), buffer_pool)
        coalesced, read_ahead = (
            _coalesce_ranges(byte_ranges),
            buffer_pool.get_cursor(_TaskState).read_ahead,
        )
        descriptors = _open_descriptors(merged for merged, _ in coalesced)
        for ((path, start, size), members), descriptor in zip(coalesced, descriptors, strict=True):
            if descriptor is None:
                yield from [None] * len(members)
                continue
            end, first = os.fstat(descriptor).st_size, start
            start += end if start < 0 else 0
            size = end - start if size is None else size
            if start < 0 or start + size > end:
                raise create_truncated_error(path)
            if (data := self.get_view(path, start, size, buffer_pool)) is None:
                data = buffer_pool.get_buffer("fetched", size)
                _read_exactly(descriptor, path, start, data, read_ahead)
            for member in members:
                yield data[member.start - first :][: member.size]

    def read_runs(self, path: str, starts: Array, out: Array, buffer_pool: BufferPool) -> None:
        remaining, read_ahead = out.reshape(-1).data, buffer_pool.get_cursor(_TaskState).read_ahead
        descriptor = os.open(path, os.O_RDONLY)
        try:
            for start, size in merge_adjacent_runs(starts, out.shape[1]):
                _read_exactly(descriptor, path, start, remaining[:size], read_ahead)
                remaining = remaining[size:]
        finally:
            os.close(descriptor)

    def get_view(
        self, path: str, start: int, size: int, buffer_pool: BufferPool
    ) -> memoryview | None:
        if (state := buffer_pool.get_cursor(_TaskState)).read_ahead:
            data = state.read_ahead.take(path, start, size)
            return data if data and len(data) == size else None
        is_mappable = get_tuning().min_mapped_bytes <= size <= buffer_pool.spare_bytes
        if not (is_mappable and leased_mapping.AVAILABLE):
            return None
        state.mapping = state.mapping or buffer_pool.enter_context(leased_mapping.LeasedMapping())
        descriptor = os.open(path, os.O_RDONLY)
        try:
            is_cached = _is_cached(descriptor, start + size - 1)
            return state.mapping.map_range(descriptor, start, size) if is_cached else None
        finally:
            os.close(descriptor)

    def should_prefetch(self, size: int) -> bool:
        return size >= get_tuning().min_prefetch_bytes

    def prefetch(self, byte_ranges: Sequence[ByteRange], buffer_pool: BufferPool) -> None:
        self._prefetch([merged for merged, _ in _coalesce_ranges(byte_ranges)], buffer_pool)

    def prefetch_runs(self, path: str, starts: Array, size: int, buffer_pool: BufferPool) -> None:
        min_size = get_tuning().min_prefetch_bytes
        runs = (run for run in merge_adjacent_runs(starts, size) if run[1] >= min_size)
        self._prefetch([ByteRange(path, *run) for run in runs], buffer_pool)

    def _prefetch(self, byte_ranges: list[ByteRange], buffer_pool: BufferPool) -> None:
        if not hasattr(os, "posix_fadvise"):
            return
        is_uncached, descriptors = self.direct, _open_descriptors(byte_ranges)
        for (path, start, size), descriptor in zip(byte_ranges, descriptors, strict=True):
            if descriptor is None or (remaining := os.fstat(descriptor).st_size - start) <= 0:
                continue
            if not is_uncached and _is_cached(descriptor, start):
                return
            is_uncached = True
            size = min(size or remaining, remaining)  # a damaged index can claim any size
            buffer_pool.prefetch_count += 1
            if self.direct and size >= get_tuning().min_direct_bytes:
                _get_read_ahead(buffer_pool).add(path, start, size)
            else:
                os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_WILLNEED)

    def is_store(self, path: str) -> bool:
        return os.path.isdir(path)

    def iterate_versions(self, path: str) -> Iterator[FileVersion]:
        # The inode distinguishes files of equal size and time. It is not part of each file's
        # version, because two machines that mount a file system need not agree on it.
        yield FileVersion("inode", os.stat(path).st_ino)
        yield from _walk_versions(path) if self.is_store(path) else [_get_version(path)]

    def get_versions(self, paths: Sequence[str]) -> list[FileVersion | None]:
        return [_get_version(path) if os.path.exists(path) else None for path in paths]
