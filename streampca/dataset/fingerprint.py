"""The fingerprint of an input: file metadata that changes with its values. No values are read."""

import array
import hashlib
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from streampca.basics import Array
from streampca.dataset.input_array import InputArray
from streampca.readers.filesystems.base import FileVersion, Location
from streampca.readers.filesystems.layout_hashes import hash_text
from streampca.readers.objects.arrays import is_from_package


def list_members(input_array: InputArray) -> list[InputArray]:
    """Return the inputs that `input_array` joins along the features, or else `[input_array]`."""
    members = input_array.members
    return [leaf for member in members for leaf in list_members(member)] or [input_array]


def _compute_sha256(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def _hash_file_version(version: FileVersion) -> int:
    return hash_text(repr((version.metadata, version.changed_ns)))


class LocationSnapshot:
    """The version of one file, or of every file in one store. It takes 16 bytes per file."""

    def __init__(self, location: Location) -> None:
        self.location, self.is_reliable, self.modified_ns = location, True, 0
        self._hashes = array.array("Q")  # alternating path hashes and version hashes
        digest = hashlib.sha256()
        for version in location.files.iterate_versions(location.path):
            path_hash = self._hash_path(version.path)
            self._hashes.extend((path_hash, _hash_file_version(version)))
            digest.update(repr((path_hash, version.metadata)).encode())
            self.is_reliable = self.is_reliable and version.is_reliable
            self.modified_ns = max(self.modified_ns, version.modified_ns)
        self.digest = digest.hexdigest()
        self.strict_digest = hashlib.sha256(self._hashes).hexdigest()

    def _hash_path(self, path: str) -> int:
        """Hash `path` relative to the location, which may be reached through several links."""
        return hash_text(repr(path.removeprefix(self.location.path)))

    @cached_property
    def _sorted_hashes(self) -> Array:
        """A 2×n array: the sorted path hashes, and the corresponding version hashes."""
        pairs = np.frombuffer(self._hashes, np.uint64).reshape(-1, 2)
        return np.ascontiguousarray(pairs[pairs[:, 0].argsort()].T)

    def _find_version_hash(self, path: str) -> int | None:
        (paths, versions), key = self._sorted_hashes, np.uint64(self._hash_path(path))
        index = int(paths.searchsorted(key))
        return int(versions[index]) if index < len(paths) and paths[index] == key else None

    def is_current(self) -> bool:
        try:
            return LocationSnapshot(self.location).strict_digest == self.strict_digest
        except OSError:
            return False

    def matches_paths(self, paths_read: Collection[str]) -> bool:
        """Return True if a task that has just read `paths_read` read the recorded versions.

        In a store, only `paths_read` is checked, so the cost does not grow with the store.
        """
        files, root, _ = self.location
        if self._find_version_hash(root) is not None:
            paths = [root]
        elif not (paths := [path for path in paths_read if path.startswith(f"{root}/")]):
            return self.is_current()
        try:
            actual = [
                version and _hash_file_version(version) for version in files.get_versions(paths)
            ]
            if actual == list(map(self._find_version_hash, paths)):
                return True
            # This process may be storing a lazy result in the HDF5 file that it is read from.
            checks = list(files.open_record.array_checks.values()) if files.open_record else []
            return bool(checks) and all(check() for check in checks)
        except OSError:
            return False


class Fingerprint:
    """The versions of all files of one input, and how they are read as a matrix.

    Models, checkpoints and run directories store `digest` and `strict_digest`, so their
    definitions must not change.
    """

    def __init__(self, input_array: InputArray) -> None:
        source, members = input_array.source, list_members(input_array)
        locations = [location for member in members for location in member.locations]
        self._snapshots = snapshots = list(map(LocationSnapshot, locations))
        self.has_files = bool(snapshots)
        if self.has_files:
            is_in_files = all(member.locations for member in members)
            is_reliable = is_in_files and all(snapshot.is_reliable for snapshot in snapshots)
        else:
            is_reliable = is_from_package(source.content, "numpy", "scipy.sparse", "pandas")
        self.is_reliable = is_reliable
        """Whether equal digests and equal `source.content` imply equal values.

        It is False for a file with no reliable version, for an object that fetches its own values,
        such as a dask array, and for files that are joined with objects.
        """
        name, axes = input_array.name, input_array.sample_axes
        metadata = name, axes, source.shape, str(source.dtype), source.selection
        self.digest = _compute_sha256((metadata, [each.digest for each in snapshots]))
        """It excludes `st_ctime`, so `chmod` and a new hard link do not change it."""
        self.strict_digest = _compute_sha256((self.digest, [s.strict_digest for s in snapshots]))
        """It includes `st_ctime`, so it also detects an edit that restores `st_mtime`."""

    def __iter__(self) -> Iterator[LocationSnapshot]:
        return iter(self._snapshots)

    def is_current(self) -> bool:
        return all(snapshot.is_current() for snapshot in self)
