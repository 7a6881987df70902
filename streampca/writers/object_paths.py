"""A path in a writable fsspec store. It has the part of `pathlib`'s interface that outputs use."""

import contextlib
import errno
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import IO, TYPE_CHECKING, Any, Literal, NamedTuple

from streampca.errors import RequestError
from streampca.readers.filesystems.base import ByteRange
from streampca.readers.filesystems.remote import RemoteFiles, extract_version
from streampca.readers.filesystems.temporary import get_temporary_directory

if TYPE_CHECKING:
    import fsspec

type OutputPath = Path | ObjectPath

MAX_CONCURRENT_TRANSFERS = 2
"""The limit on concurrent requests that hold an object's bytes in memory."""
_PART_BYTES = 8 << 20
_MAX_PART_COUNT = 9000  # S3 allows 10,000 parts in a multipart upload
_FLAT_PROTOCOLS = {"s3", "gs", "gcs", "abfs", "az", "oss", "memory"}
"""Stores that have no directories, and that create objects atomically."""
_SERVER_COPY_PROTOCOLS = _FLAT_PROTOCOLS - {"abfs", "az"}
"""Azure's Copy Blob may return with an empty target, and then fails if its source is deleted."""


class ObjectInfo(NamedTuple):
    size: int
    version: str | None


@dataclass(frozen=True)
class ObjectPath:
    files: RemoteFiles = field(compare=False)
    key: str
    """The path that fsspec takes."""
    prefix: str
    """The URL's text before `key`, such as s3://, without credentials."""
    listed_type: str | None = field(default=None, compare=False)
    """Either "file" or "directory", if the path came from a listing."""

    def __str__(self) -> str:
        return self.prefix + self.key.lstrip("/")

    def __truediv__(self, name: str) -> ObjectPath:
        return ObjectPath(self.files, posixpath.join(self.key, name), self.prefix)

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.key)[1]

    @property
    def parent(self) -> ObjectPath:
        return ObjectPath(self.files, posixpath.dirname(self.key), self.prefix)

    @property
    def info(self) -> ObjectPath:
        """As in `pathlib`: its methods answer from the cached `listed_type`."""
        return self

    @property
    def _system(self) -> fsspec.AbstractFileSystem:
        return self.files.system

    @property
    def _has_directories(self) -> bool:
        return _FLAT_PROTOCOLS.isdisjoint(self.files.protocols)

    @property
    def copies_on_server(self) -> bool:
        """Whether `copy_from` transfers no data through this process."""
        return not _SERVER_COPY_PROTOCOLS.isdisjoint(self.files.protocols)

    def _run_write[T](self, request: Callable[[], T]) -> T:
        def write_in_directory() -> T:
            if self._has_directories:
                self._system.makedirs(self.parent.key, exist_ok=True)
            return request()

        return self.files.send(write_in_directory, str(self), action="write")

    def _fetch_info(self) -> Any:
        return self.files.send(lambda: self._system.info(self.key), str(self))

    def _fetch_type(self) -> str | None:
        try:
            return self.listed_type or str(self._fetch_info()["type"])
        except FileNotFoundError:
            return None

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self._fetch_type() is not None

    def is_file(self) -> bool:
        return self._fetch_type() == "file"

    def is_dir(self) -> bool:
        return self._fetch_type() == "directory"

    def stat(self) -> SimpleNamespace:
        return SimpleNamespace(st_size=self._fetch_info()["size"])

    def iterdir(self) -> Iterator[ObjectPath]:
        """Yield the children of a directory, or nothing if it does not exist."""
        with contextlib.suppress(FileNotFoundError):
            for name, entry_type in sorted(self.files.list_entries(self.key).items()):
                yield replace(self / name, listed_type=entry_type)

    def list_objects(self) -> dict[str, ObjectInfo]:
        """Return this object or all its descendants, by their paths relative to its parent."""
        try:
            infos = self.files.send(lambda: self._system.find(self.key, detail=True), str(self))
        except FileNotFoundError:
            return {}
        start = len(self.key.lstrip("/")) - len(self.name)
        return {
            key.lstrip("/")[start:]: ObjectInfo(info["size"], extract_version(info))
            for key, info in infos.items()
            if not key.endswith("/")  # a web console's directory marker
        }

    def open(self, mode: Literal["rb"]) -> IO[bytes]:
        return self.files.open(self.key)

    def read_if_exists(self) -> bytes | None:
        """Return the object's bytes, or None if it does not exist."""
        return self.files.read(ByteRange(self.key))

    def read_bytes(self) -> bytes:
        if (data := self.read_if_exists()) is None:
            raise FileNotFoundError(errno.ENOENT, f"{self} does not exist")
        return data

    def write_bytes(self, data: bytes | bytearray) -> None:
        self._run_write(lambda: self._system.pipe_file(self.key, data))

    def create_exclusively(self, data: bytes) -> bool:
        """Write `data` unless the object exists. Return True if the object now has those bytes.

        `data` must be unique to the caller. If the store has conditional writes, only one of
        several concurrent callers succeeds.
        """

        def request() -> None:
            try:
                self._system.pipe_file(self.key, data, mode="create")
            except OSError as error:
                if error.errno != errno.ENOSYS:  # s3fs's code for no conditional writes
                    raise
                self._system.pipe_file(self.key, data)

        if self.read_if_exists() is not None:  # A store may ignore the condition.
            return False
        try:
            self._run_write(request)
        except RequestError:
            # Another caller created it, or this one did and the response was lost.
            if self.read_if_exists() is None:
                raise
        return self.read_if_exists() == data

    def _stream_from(self, source: IO[bytes]) -> None:
        size = source.seek(0, 2)
        source.seek(0)
        if size <= _PART_BYTES:
            self._system.pipe_file(self.key, source.read())
            return
        block_size = max(_PART_BYTES, size // _MAX_PART_COUNT)
        file = self._system.open(self.key, "wb", block_size=block_size)
        try:
            shutil.copyfileobj(source, file)
            file.close()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
                file.closed = True  # Otherwise, the uploaded parts would be committed.
            raise

    def upload_from(self, source: IO[bytes]) -> None:
        """Upload the local file `source`, with one part in memory at a time."""
        self._run_write(lambda: self._stream_from(source))

    def download_to(self, target: IO[bytes]) -> None:
        size = self.stat().st_size
        for start in range(0, size, _PART_BYTES):
            byte_range = ByteRange(self.key, start, min(_PART_BYTES, size - start))
            target.write(self.files.read(byte_range) or b"")

    def copy_from(self, source: ObjectPath, temporary_directory: ObjectPath) -> None:
        """Replace this object atomically. A store with directories uses `temporary_directory`."""
        if self.copies_on_server:
            self._run_write(lambda: self._system.cp_file(source.key, self.key))
            return
        target = temporary_directory / uuid.uuid4().hex if self._has_directories else self
        with tempfile.TemporaryFile(dir=get_temporary_directory()) as file:
            source.download_to(file)
            target.upload_from(file)
        if target is not self:
            self._run_write(lambda: self._system.mv(target.key, self.key))

    def unlink(self) -> None:
        """Remove the object, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            self.files.send(lambda: self._system.rm_file(self.key), str(self), action="remove")

    def remove_tree(self) -> None:
        self.files.map_requests(ObjectPath.unlink, [self.parent / n for n in self.list_objects()])
        self.remove_empty_directories()

    def remove_empty_directories(self) -> None:
        if self._has_directories and self.is_dir():
            for child in self.iterdir():
                child.remove_empty_directories()
            with contextlib.suppress(OSError):
                self._system.rmdir(self.key)


def is_within(path: OutputPath, directory: OutputPath) -> bool:
    """Return True if `path` is `directory` or one of its descendants."""
    if isinstance(path, ObjectPath) and isinstance(directory, ObjectPath):
        is_same_store = path.files.protocols == directory.files.protocols
        return is_same_store and f"{path.key}/".startswith(f"{directory.key}/")
    return isinstance(path, Path) and isinstance(directory, Path) and path.is_relative_to(directory)
