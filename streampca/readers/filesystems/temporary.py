"""Unnamed temporary files, which the system deletes when the process exits for any reason."""

import contextlib
import errno
import mmap
import tempfile
from collections.abc import Iterator
from typing import IO

import dask.config

from streampca.errors import StorageError


def get_temporary_directory() -> str:
    """Return this process's temporary directory. A worker's may differ from the client's."""
    return str(dask.config.get("temporary-directory", None) or tempfile.gettempdir())


@contextlib.contextmanager
def open_temporary_file(source_name: str) -> Iterator[IO[bytes]]:
    """Yield a file for a copy of the input `source_name`. `MappedFile` can keep its data."""
    directory, is_open = get_temporary_directory(), False
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            is_open = True
            yield file
    except OSError as error:
        if is_open and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise  # the error is from reading the input
        raise StorageError(
            f"{source_name} is read through a temporary copy, and writing that to {directory} "
            f"failed: {error.strerror}. Set TMPDIR, or dask's temporary-directory, to a disk with "
            "free space."
        ) from None


class MappedFile:
    """A read-only memory map that outlives its file, and uses no file descriptor."""

    def __init__(self, file: IO[bytes]) -> None:
        file.flush()
        self._map: mmap.mmap | None = None
        if file.seek(0, 2):  # An empty file cannot be mapped.
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        self.data = memoryview(b"" if self._map is None else self._map)

    def release(self) -> None:
        """Drop the resident pages. They can still be read."""
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the contents, as for an array in memory."""
        return _restore_mapped_file, (bytes(self.data),)


def _restore_mapped_file(contents: bytes) -> MappedFile:
    with open_temporary_file("The table") as file:
        file.write(contents)
        return MappedFile(file)
