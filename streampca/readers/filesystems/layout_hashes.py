"""Detect a change to an input between reading its metadata and reading its values."""

import hashlib
from collections.abc import Iterable

from streampca.errors import StorageError
from streampca.readers.filesystems.base import FileSystem, Location, OpenRecord
from streampca.readers.filesystems.zarr_metadata import read_store_documents


def create_changed_error(source_name: str) -> StorageError:
    return StorageError(f"{source_name} changed while it was being read. Run the job again.")


def hash_text(text: str) -> int:
    """Return a 64-bit hash of `text` that is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _hash_layout(files: FileSystem, path: str) -> int:
    """Hash what determines shapes and offsets: a store's metadata, or a file's version."""
    if files.is_store(path):
        return hash_text(repr(read_store_documents(files, path)))
    return hash_text(repr(list(files.iterate_versions(path))))


def record_layout(location: Location) -> Location:
    """Record the layout hash of `location`, and return it. Call this before reading metadata."""
    files, path, _ = location
    if files.open_record is None:
        files.open_record = OpenRecord(path, _hash_layout(files, path))
    return location


def is_layout_unchanged(locations: Iterable[Location]) -> bool:
    """Return True if the shapes and offsets that were read from `locations` are still valid."""
    try:
        return all(
            _hash_layout(files, files.open_record.path) == files.open_record.layout_hash
            for files in {location.files for location in locations}
            if files.open_record
        )
    except OSError:
        return False
