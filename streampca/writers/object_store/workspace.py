"""Upload outputs to a hidden prefix, commit them with one write, and copy them to their keys.

The next job completes an interrupted copy.
"""

import contextlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Self

from streampca.errors import InputError, OutputError, RequestError, StorageError
from streampca.readers.filesystems.remote import REQUESTS_IN_FLIGHT
from streampca.readers.filesystems.temporary import get_temporary_directory
from streampca.tuning import get_tuning
from streampca.writers.additions import make_additions_error, require_no_additions
from streampca.writers.object_paths import MAX_CONCURRENT_TRANSFERS, ObjectInfo, ObjectPath
from streampca.writers.object_store.lease import LEASE_DIRECTORY, Lease, read_last_entry
from streampca.writers.workspace import READY, STAGING_ID_FILE, Workspace, translate_write_errors

_GROUP_DOCUMENTS = (".zgroup", ".zmetadata", ".zattrs")


@dataclass(frozen=True)
class _CommitManifest:
    """The objects that a commit adds and removes. The field names are its JSON keys."""

    stage: str
    new: dict[str, int]
    """The size of each staged object, by its path relative to the outputs' parent."""
    old: dict[str, ObjectInfo]
    """The objects of the earlier outputs, as they were checked. No others are ever removed."""


def _read_manifest(path: ObjectPath) -> _CommitManifest | None:
    if (data := path.read_if_exists()) is None:
        return None
    document = json.loads(data)
    old = {name: ObjectInfo(*fields) for name, fields in document["old"].items()}
    return _CommitManifest(document["stage"], document["new"], old)


def _get_top_level_names(paths: Iterable[str]) -> set[str]:
    return {path.partition("/")[0] for path in paths}


class ObjectWorkspace(Workspace):
    directory: ObjectPath
    _staging_prefix: ObjectPath
    _lease: Lease
    _local_directory: Path | None = None

    def __enter__(self) -> Self:
        self._lease, parent = Lease(self.directory), self.directory.parent
        try:
            self._require_no_foreign_entries()
            is_acquired = self._lease.acquire(self.output)
        except FileNotFoundError:
            raise OutputError(f"Cannot write in {parent}: there is no such bucket.") from None
        except RequestError as error:
            if error.refused:
                raise OutputError(str(error)) from None
            raise
        if not is_acquired:
            raise self._make_locked_error()
        self.is_inherited = self._lease.entry.number > 1
        try:
            self._apply_commit(is_resumed=True)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._remove_local_directory()
        # A cleanup failure must not replace the job's result or error. The lease then expires.
        with contextlib.suppress(StorageError, OSError), contextlib.ExitStack() as stack:
            stack.callback(self._lease.stop_heartbeat)
            if not self._lease.is_held():
                return
            entries = [path for path in self.directory.iterdir() if path.name != LEASE_DIRECTORY]
            is_refused = isinstance(error, InputError) and not self.is_inherited
            if entries and error is not None and (not is_refused or self._lease.entry.commit):
                self._lease.release()
                return
            self.directory.files.map_requests(self._remove_entry, entries)
            self._lease.remove_log()
            self.directory.remove_empty_directories()

    def _remove_entry(self, path: ObjectPath) -> None:
        if path.is_file():
            path.unlink()
        else:
            (path / STAGING_ID_FILE).unlink()
            path.remove_tree()

    def _remove_local_directory(self) -> None:
        if self._local_directory:
            shutil.rmtree(self._local_directory, ignore_errors=True)

    def _make_expired_lease_error(self) -> StorageError:
        return StorageError(
            f"The lease on {self.output} expired: no heartbeat for "
            f"{get_tuning().lease_timeout_seconds:g} s. "
            "Another job has taken over. Let that job finish."
        )

    def _require_lease(self) -> None:
        if not self._lease.is_held():
            raise self._make_expired_lease_error()

    def open_staging_prefix(self, identity: str) -> ObjectPath:
        """Return the prefix of job `identity`, with its earlier objects. Delete those of others."""
        self._require_lease()
        self._staging_prefix = self.directory / f"new-{identity}"
        for path in self.directory.iterdir():
            if path.name.startswith("new-") and path != self._staging_prefix:
                self._remove_entry(path)
        return self._staging_prefix

    def create_local_directory(self) -> Path:
        """Return an empty temporary directory, and delete that of the previous call."""
        self._remove_local_directory()
        with translate_write_errors(parent := get_temporary_directory()):
            self._local_directory = Path(tempfile.mkdtemp(prefix="streampca-", dir=parent))
        return self._local_directory

    def create_staging_directory(self, identity: str) -> Path:
        self.open_staging_prefix(f"{identity}-{self._lease.token}")
        return self.create_local_directory()

    def publish(self, staging_directory: Path) -> None:
        ready = self._staging_prefix / READY

        def upload_file(path: Path) -> None:
            with path.open("rb") as file:
                (ready / path.relative_to(staging_directory).as_posix()).upload_from(file)

        self._require_lease()
        with translate_write_errors(self.output):
            local_files = filter(Path.is_file, staging_directory.rglob("*"))
            ready.files.map_requests(upload_file, local_files, MAX_CONCURRENT_TRANSFERS)
            new = {name.partition("/")[2]: info.size for name, info in ready.list_objects().items()}
            old = self._list_destinations(new)  # listed first, so that the check covers all of it
            for name in _get_top_level_names(old):
                require_no_additions(self.directory.parent / name)
            manifest = _CommitManifest(self._staging_prefix.name, new, old)
            manifest_path = self.directory / f"moves-{self._lease.token}"
            manifest_path.write_bytes(json.dumps(asdict(manifest)).encode())
        if not self._lease.commit(manifest_path.name):
            raise self._make_expired_lease_error()
        self._apply_commit(is_resumed=False)

    def _list_destinations(self, new_names: Iterable[str]) -> dict[str, ObjectInfo]:
        """Return the existing objects of the outputs that `new_names` belong to."""
        outputs = (self.directory.parent / name for name in _get_top_level_names(new_names))
        return {name: info for output in outputs for name, info in output.list_objects().items()}

    def _get_phase(self, name: str) -> int:
        """Return the copy phase of object `name`. Removal has the reverse order.

        An object that makes readers treat others as complete has a later phase than those.
        """
        path = PurePosixPath(name)
        if name == self.marker_name:
            return 3
        if len(path.parts) == 2 and path.name in _GROUP_DOCUMENTS:
            return 2
        return 1 if path.name == ".zarray" else 0

    def _group_by_phase(self, names: Iterable[str]) -> list[list[str]]:
        groups = itertools.groupby(sorted(names, key=self._get_phase), self._get_phase)
        return [list(group) for _, group in groups]

    def _require_unmodified_destinations(self, manifest: _CommitManifest) -> None:
        """The destinations may have been written to since the committing job was interrupted."""
        modified_names = [
            name
            for name, info in self._list_destinations(manifest.new).items()
            if (name in manifest.old or name in manifest.new)
            and info != manifest.old.get(name)
            and info.size != manifest.new.get(name)
        ]
        if modified_names:
            raise make_additions_error(self.directory.parent, modified_names)

    def _apply_commit(self, *, is_resumed: bool) -> None:
        commit, parent = self._lease.entry.commit, self.directory.parent
        if not commit or not (manifest := _read_manifest(self.directory / commit)):
            return
        prefix = self.directory / manifest.stage
        if is_resumed:
            self._require_unmodified_destinations(manifest)
        # A copy replaces a file atomically, but a Zarr store must lose its metadata first.
        removed_names = [n for n in manifest.old if n not in manifest.new or self._get_phase(n)]
        with translate_write_errors(self.output):
            for names in reversed(self._group_by_phase(removed_names)):
                self._require_lease()
                parent.files.map_requests(lambda name: (parent / name).unlink(), names)
            for name in _get_top_level_names(removed_names):
                (parent / name).remove_empty_directories()
            for names in self._group_by_phase(manifest.new):
                self._require_lease()
                parent.files.map_requests(
                    lambda name: (parent / name).copy_from(prefix / READY / name, prefix),
                    names,
                    REQUESTS_IN_FLIGHT if parent.copies_on_server else MAX_CONCURRENT_TRANSFERS,
                )
        (self.directory / commit).unlink()
        self._remove_entry(prefix)

    def find_committed_path(self, name: str) -> ObjectPath:
        path = self.directory.parent / name
        try:
            is_in_place = (path / ".zattrs").is_file()
            commit = None if is_in_place else read_last_entry(self.directory).commit
        except RequestError as error:
            if not error.refused:  # A reader may have permission only for the output itself.
                raise
            return path
        manifest = _read_manifest(self.directory / commit) if commit else None
        return self.directory / manifest.stage / READY / name if manifest else path

    @contextlib.contextmanager
    def open_for_writing(self, name: str) -> Iterator[IO[bytes]]:
        directory = get_temporary_directory()
        with translate_write_errors(directory), tempfile.TemporaryFile(dir=directory) as file:
            yield file
            (self.directory / name).upload_from(file)

    @contextlib.contextmanager
    def open_for_reading(self, name: str) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile(dir=get_temporary_directory()) as file:
            (self.directory / name).download_to(file)
            file.seek(0)
            yield file
