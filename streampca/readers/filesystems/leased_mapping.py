"""Map ranges of the page cache into memory, which saves a copy of each.

Reading a mapping of a truncated file raises SIGBUS. So a range is mapped only under a read lease,
which makes any process that opens the file for writing wait until the lease is released, or
for at most /proc/sys/fs/lease-break-time.
"""

import contextlib
import ctypes
import fcntl
import mmap
import os
import signal

import numpy as np

from streampca.basics import get_address

AVAILABLE = hasattr(fcntl, "F_SETLEASE")
_MADV_POPULATE_READ = 22
_madvise = ctypes.CDLL(None).madvise  # `mmap.madvise` holds the GIL
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def _release_lease(descriptor: int) -> None:
    with contextlib.suppress(BlockingIOError):  # it has expired
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)


class LeasedMapping(contextlib.ExitStack):
    """At most one mapped range. `close` releases its lease and its resident pages."""

    def map_range(self, descriptor: int, start: int, size: int) -> memoryview | None:
        """Return a read-only view that replaces the previous one, or None if it would be unsafe.

        That is so if another user owns the file, or if a process has it open for writing.
        """
        self.close()
        # A network file system has no block device, and another host could truncate its file.
        if not os.major(os.fstat(descriptor).st_dev):
            return None
        padding = start % mmap.ALLOCATIONGRANULARITY
        with contextlib.suppress(OSError, ValueError):  # ValueError: the file is too short
            self.callback(os.close, descriptor := os.dup(descriptor))
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # unlike SIGIO, it is ignored
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            self.callback(_release_lease, descriptor)
            offset, length = start - padding, size + padding
            memory = mmap.mmap(
                descriptor, length, access=mmap.ACCESS_READ, offset=offset, trackfd=False
            )
            address = get_address(np.frombuffer(memory, np.uint8))
            self.callback(lambda: _madvise(address, len(memory), mmap.MADV_DONTNEED))
            if _madvise(address, length, _MADV_POPULATE_READ) == 0:  # it fails on an I/O error
                return memoryview(memory)[padding:]
        self.close()
        return None
