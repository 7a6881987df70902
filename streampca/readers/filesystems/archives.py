"""The members of a local zip archive as a file system, read with `zipfile`.

fsspec's `ZipFileSystem` keeps its archive open and is documented as not thread-safe.
"""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO

from streampca.basics import BufferPool
from streampca.errors import InputError
from streampca.readers.filesystems.base import (
    ByteRange,
    FileSystem,
    FileVersion,
    Location,
    create_truncated_error,
)
from streampca.readers.filesystems.local import LocalFiles


class _TaskState:
    archive: zipfile.ZipFile | None = None
    """The one archive that the task has open."""


class ZipFiles(FileSystem):
    """A member's path is the archive's path, a slash, and the member's name."""

    remote = False
    request_seconds = 40e-6
    byte_seconds = 0.8e-9

    def __init__(self, archive: str) -> None:
        self.archive = archive
        with zipfile.ZipFile(archive) as archive_file:
            self.sizes = {member.filename: member.file_size for member in archive_file.infolist()}

    def get_member_name(self, path: str) -> str:
        return path[len(self.archive) + 1 :]

    def open(self, path: str) -> IO[bytes]:
        with zipfile.ZipFile(self.archive) as archive_file:
            return archive_file.open(self.get_member_name(path))

    def is_file(self, path: str) -> bool:
        return self.get_member_name(path) in self.sizes

    def list_entries(self, path: str) -> dict[str, str]:
        prefix = f"{self.get_member_name(path)}/".lstrip("/")
        descendants = (
            member.removeprefix(prefix).partition("/")
            for member in self.sizes
            if member.startswith(prefix)
        )
        entries = {name: "directory" if slash else "file" for name, slash, _ in descendants}
        entries.pop("__MACOSX", None)
        return entries

    def fetch(
        self, byte_ranges: Sequence[ByteRange], buffer_pool: BufferPool
    ) -> Iterator[memoryview | None]:
        state = buffer_pool.get_cursor(_TaskState)
        if state.archive is None or state.archive.filename != self.archive:
            if state.archive is not None:
                state.archive.close()
            state.archive = buffer_pool.enter_context(zipfile.ZipFile(self.archive))
        for path, start, size in byte_ranges:
            if not self.is_file(path):
                yield None
                continue
            try:
                with state.archive.open(self.get_member_name(path)) as file:
                    file.seek(start, 2 if start < 0 else 0)
                    data = file.read(-1 if size is None else size)
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
                raise InputError(f"{path} is damaged: {error}. Restore the archive.") from None
            if size is not None and len(data) < size:
                raise create_truncated_error(path)
            yield memoryview(data)

    def is_store(self, path: str) -> bool:
        return False

    def iterate_versions(self, path: str) -> Iterator[FileVersion]:
        """Yield the archive's version, which every member shares."""
        for version in LocalFiles().iterate_versions(self.archive):
            yield version._replace(path=path) if version.path == self.archive else version

    def get_versions(self, paths: Sequence[str]) -> list[FileVersion | None]:
        return LocalFiles().get_versions([self.archive] * len(paths))


def get_archive_root(location: Location) -> Location:
    """Return the root of the archive at `location`, or its only top-level directory."""
    if location.files.remote:
        raise InputError(
            f"{location.name} is a remote zip archive. Download it, or put zip://:: before its URL "
            "for a Zarr store, or zip://NAME:: for one file in it."
        )
    try:
        files = ZipFiles(location.path)
    except zipfile.BadZipFile as error:
        raise InputError(f"{location.name} is a damaged zip archive: {error}") from None
    files.open_record = location.files.open_record
    directories = files.list_directories(location.path)
    is_wrapped = len(directories) == 1 and all("/" in name for name in files.sizes)
    root = files.join(location.path, directories[0] if is_wrapped else "")
    return Location(files, root, location.name)
