"""Stage outputs in a locked, hidden directory, and publish them atomically."""

import contextlib
import fcntl
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ctypes import CDLL, c_int64
from pathlib import Path
from typing import IO, Self

from streampca.errors import InputError, OutputError, StorageError
from streampca.writers.additions import is_system_file, make_additions_error, require_no_additions
from streampca.writers.object_paths import OutputPath

WORKSPACE = ".streampca"
READY = "ready"
STAGING_ID_FILE = "draft"
"""The file with a staged output's ID. Rows that were staged without it are invalid."""
_sync_file_range = getattr(CDLL(None), "sync_file_range", None)  # Linux only
_SYNC_FILE_RANGE_WRITE = 2
_MIN_WRITEBACK_BYTES = 1 << 19
_FSYNC_THREAD_COUNT = 8  # concurrent calls share one commit of the file system's journal
# Every name that a job creates in a workspace, and NFS's name for an open file that was removed.
_WORKSPACE_ENTRY = re.compile(
    r"lock|draft|ready|old|claims|pass\.new|(new|moves)-[\w-]+|[\w-]+\.pass|\.nfs\w+"
)


@contextlib.contextmanager
def translate_write_errors(path: OutputPath | str) -> Iterator[None]:
    """Convert an OSError to a StorageError that names `path`, without any workspace suffix."""
    try:
        yield
    except OSError as error:
        display_path = str(path).partition(WORKSPACE)[0].rstrip("/")
        raise StorageError(
            f"Writing to {display_path} failed: {error.strerror or error}. "
            "Correct that, and run the job again to resume."
        ) from None


def is_absent_or_empty(path: OutputPath) -> bool:
    """Return True if replacing `path` would lose no data."""
    if path.is_dir():
        return all(map(is_system_file, path.iterdir()))
    if not path.exists(follow_symlinks=False):
        return True
    return path.is_file() and path.stat().st_size == 0


def start_writeback(descriptor: int, offset: int, size: int) -> None:
    """Start writing a large range to disk, so that the disk works before the final fsync."""
    if size >= _MIN_WRITEBACK_BYTES and _sync_file_range:
        _sync_file_range(descriptor, c_int64(offset), c_int64(size), _SYNC_FILE_RANGE_WRITE)


def fsync_path(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Workspace(ABC):
    """A hidden directory that one job at a time locks. It publishes into its parent directory."""

    def __init__(self, directory: OutputPath, marker_name: str | None = None) -> None:
        """The file `marker_name` marks a finished job: it is removed first and published last."""
        self.directory, self.marker_name = directory, marker_name
        self.is_inherited = False
        """Whether an earlier job left the directory behind."""

    @property
    def output(self) -> OutputPath:
        """The output or the run directory that this workspace publishes."""
        name = self.directory.name.removesuffix(WORKSPACE).removeprefix(".")
        return self.directory.parent / name if name else self.directory.parent

    def _make_locked_error(self) -> OutputError:
        return OutputError(f"Another job is writing {self.output}. Wait, or choose another path.")

    def _require_no_foreign_entries(self) -> None:
        """Refuse a user's own directory of this name, because a job deletes its workspace."""
        foreign_names = sorted(
            path.name
            for path in self.directory.iterdir()
            if not _WORKSPACE_ENTRY.fullmatch(path.name) and not is_system_file(path)
        )
        if foreign_names:
            raise make_additions_error(self.directory, foreign_names)

    @abstractmethod
    def __enter__(self) -> Self:
        """Lock out other jobs, and complete a commit that an earlier job left unfinished."""

    @abstractmethod
    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        """Unlock, and delete the workspace unless a rerun could resume after `error`."""

    @abstractmethod
    def create_staging_directory(self, identity: str) -> Path:
        """Return an empty local directory in which job `identity` builds its outputs."""

    @abstractmethod
    def publish(self, staging_directory: Path) -> None:
        """Commit the entries of `staging_directory`, and move them to their destinations."""

    @abstractmethod
    def find_committed_path(self, name: str) -> OutputPath:
        """Return a complete version of the Zarr output `name`, even after an interrupted move."""

    @abstractmethod
    def open_for_writing(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Open the checkpoint file `name` for writing. It is replaced atomically on exit."""

    @abstractmethod
    def open_for_reading(self, name: str) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Open the checkpoint file `name` for reading, or raise OSError."""


class LocalWorkspace(Workspace):
    """A workspace that locks with `flock` and commits with one rename."""

    directory: Path

    def __enter__(self) -> Self:
        self._created_parents = [parent for parent in self.directory.parents if not parent.exists()]
        self.is_inherited = self.directory.exists()
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._require_no_foreign_entries()
            self._lock = os.open(self.directory / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise OutputError(
                f"Cannot write in {self.directory.parent}: {error.strerror}. Choose another path."
            ) from None
        try:
            self._acquire_lock()
            if (self.directory / READY).exists():
                self._require_unmodified_destinations(self.directory / READY)
            self._apply_commit()
        except BaseException:
            os.close(self._lock)
            raise
        return self

    def _acquire_lock(self) -> None:
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = os.fstat(self._lock).st_nlink == 0  # Its holder has just removed it.
        except OSError as error:  # Any other error means that the file system has no locks.
            is_locked = isinstance(error, BlockingIOError)
        if is_locked:
            raise self._make_locked_error()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            is_refused = isinstance(error, InputError) and not self.is_inherited
            if error is None or is_refused or os.listdir(self.directory) == ["lock"]:
                shutil.rmtree(self.directory, ignore_errors=True)
                with contextlib.suppress(OSError):
                    for directory in self._created_parents:
                        directory.rmdir()
        finally:
            os.close(self._lock)

    def create_staging_directory(self, identity: str, *, resume: bool = False) -> Path:
        """With `resume`, the directory keeps what job `identity` wrote there earlier."""
        staging_directory = self.directory / f"new-{identity}"
        with translate_write_errors(self.directory):
            for directory in self.directory.glob("new-*"):
                if directory != staging_directory or not resume:
                    shutil.rmtree(directory)
            staging_directory.mkdir(exist_ok=True)
        return staging_directory

    def publish(self, staging_directory: Path) -> None:
        self._require_unmodified_destinations(staging_directory)
        with translate_write_errors(self.directory):
            with ThreadPoolExecutor(_FSYNC_THREAD_COUNT) as pool:
                list(pool.map(fsync_path, staging_directory.rglob("*"), buffersize=64))
            staging_directory.rename(self.directory / READY)
        self._apply_commit()

    def find_committed_path(self, name: str) -> Path:
        committed_path = self.directory / READY / name
        return committed_path if committed_path.exists() else self.directory.parent / name

    @contextlib.contextmanager
    def open_for_writing(self, name: str) -> Iterator[IO[bytes]]:
        with translate_write_errors(self.directory):
            with open(self.directory / "pass.new", "wb") as file:
                yield file
            os.replace(self.directory / "pass.new", self.directory / name)

    def open_for_reading(self, name: str) -> IO[bytes]:
        return open(self.directory / name, "rb")

    def _require_unmodified_destinations(self, staging_directory: Path) -> None:
        """The outputs that are about to be replaced may have changed since the job checked them."""
        for name in os.listdir(staging_directory):
            require_no_additions(self.directory.parent / name)

    def _apply_commit(self) -> None:
        """Move the committed outputs, if there are any, to their destinations."""
        committed, replaced = self.directory / READY, self.directory / "old"
        parent = self.directory.parent
        if not committed.exists():
            return
        with translate_write_errors(self.directory):
            shutil.rmtree(replaced, ignore_errors=True)
            replaced.mkdir()
            names = sorted(os.listdir(committed), key=lambda name: name == self.marker_name)
            for name in reversed(names):
                # A rename replaces a file atomically, but a directory must be moved away first.
                path = parent / name
                if path.is_dir() or (name == self.marker_name and path.exists()):
                    path.rename(replaced / name)
            for name in names:
                if (committed / name).is_dir():
                    (parent / name).unlink(missing_ok=True)
                (committed / name).replace(parent / name)
            committed.rmdir()
