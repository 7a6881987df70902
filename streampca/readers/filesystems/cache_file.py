"""An unnamed, append-only file for data that can be read again from its source."""

import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from streampca.tuning import get_tuning

_MEMORY_FILE_SYSTEMS = ("tmpfs", "ramfs")
_MAX_FILE_COUNT = 16
_FILE_OFFSET_STRIDE = 1 << 56


def _is_in_memory(directory: str) -> bool:
    import psutil

    path = Path(directory).resolve()
    ancestor_mounts = [
        mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)
    ]
    nearest = max(reversed(ancestor_mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in _MEMORY_FILE_SYSTEMS


class CacheFile:
    """One range of offsets over a file for each thread, as writes to one file are serialized.

    A file is created by its first `append`, and the system deletes it when the process ends.
    They stop growing permanently after a write error or at `Tuning.cache_disk_fraction` of the free
    space. Processes that share a disk share that limit.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._files: list[IO[bytes]] = []
        self._end_offsets: list[int] = []
        self._file_index_by_thread: dict[int, int] = {}
        self._min_free_bytes = 0
        self.is_full = False

    @property
    def is_open(self) -> bool:
        return bool(self._files) and not self._files[0].closed

    def _allocate(self, directory: str, size: int) -> int | None:
        """Return the offset of `size` new bytes, or None if they do not fit."""
        with self._lock:
            # A file in memory would take memory that no budget counts.
            if self.is_full or (not self._files and _is_in_memory(directory)):
                return None
            free_bytes, indices = shutil.disk_usage(directory).free, self._file_index_by_thread
            if not self._files:
                self._min_free_bytes = int(free_bytes * (1 - get_tuning().cache_disk_fraction))
            index = indices.setdefault(threading.get_ident(), len(indices) % _MAX_FILE_COUNT)
            while index >= len(self._files):
                self._files.append(tempfile.TemporaryFile(dir=directory, buffering=0))  # noqa: SIM115
                self._end_offsets.append(len(self._end_offsets) * _FILE_OFFSET_STRIDE)
                weakref.finalize(self, self._files[-1].close)
            if free_bytes - size < self._min_free_bytes:
                return None
            self._end_offsets[index] += size
            return self._end_offsets[index] - size

    def _locate_offset(self, offset: int) -> tuple[int, int]:
        """Return the descriptor of the file that holds `offset`, and the offset in that file."""
        index, start = divmod(offset, _FILE_OFFSET_STRIDE)
        return self._files[index].fileno(), start

    def append(
        self, directory: str, size: int, buffers: Sequence[tuple[int, memoryview]]
    ) -> int | None:
        """Add `size` bytes, with each buffer at its offset in them. Return their offset, or None.

        Threads may append at the same time.
        """
        try:
            if (offset := self._allocate(directory, size)) is not None:
                descriptor, start = self._locate_offset(offset)
                if all(os.pwrite(descriptor, b, start + at) == b.nbytes for at, b in buffers):
                    return offset
        except OSError:
            pass
        self.is_full = True
        return None

    def read(self, offset: int, size: int) -> bytes:
        descriptor, start = self._locate_offset(offset)
        return os.pread(descriptor, size, start)

    def map(self, offset: int, size: int) -> memoryview:
        """Map some bytes, copy-on-write. They stay resident only while they are referenced."""
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        (descriptor, start), size = self._locate_offset(offset - skipped), size + skipped
        try:
            mapping = mmap.mmap(
                descriptor, size, access=mmap.ACCESS_COPY, offset=start, trackfd=False
            )
        except OSError:  # some file systems cannot map files
            mapping = mmap.mmap(-1, size)
            mapping[:] = self.read(offset - skipped, size)
        return memoryview(mapping)[skipped:]

    def close(self) -> None:
        with self._lock:
            self.is_full = True
            for file in self._files:
                file.close()
