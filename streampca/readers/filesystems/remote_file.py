"""A remote file object for h5py, pyarrow and NumPy. This module imports fsspec."""

import errno

from fsspec.spec import AbstractBufferedFile

from streampca.errors import redact_url
from streampca.readers.filesystems.base import ByteRange, FileSystem


class RemoteFile(AbstractBufferedFile):  # type: ignore[misc]
    """It reads through `fetch`, which caches downloads and removes credentials from errors."""

    def __init__(self, files: FileSystem, path: str, size: int, block_bytes: int) -> None:
        self._files = files
        super().__init__(None, path, block_size=block_bytes, cache_type="blockcache", size=size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        if (size := min(end, self.size) - start) <= 0:
            return b""
        if (data := self._files.read(ByteRange(self.path, start, size))) is None:
            raise FileNotFoundError(errno.ENOENT, "it is no longer there")
        return data

    def __repr__(self) -> str:
        """Return the redacted URL, which h5py uses as the file name in its messages."""
        return redact_url(self.path)

    __str__ = __repr__
