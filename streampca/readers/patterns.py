"""The files that a path, a pattern or a table's directory expands to."""

import glob
import os
from operator import attrgetter

from natsort import natsorted

from streampca.errors import InputError, redact_url
from streampca.options.storage_options import StorageOptions
from streampca.readers.filesystems.base import Location, is_url
from streampca.readers.filesystems.locations import locate
from streampca.readers.filesystems.remote import RemoteFiles
from streampca.readers.formats import translate_read_errors
from streampca.readers.formats.plink.fileset import resolve_bed
from streampca.readers.formats.table_directories import list_table_partitions


def _is_literal_path(files: RemoteFiles, path: str) -> bool:
    """Return True if `path` exists with its brackets or question marks taken literally."""
    if "[" not in path and "?" not in path:
        return False
    try:
        return files.is_file(path) or bool(files.list_entries(path))
    except FileNotFoundError:
        return False


def _glob_locations(pattern: str, storage_options: StorageOptions | None) -> list[Location]:
    location = locate(pattern, storage_options)
    files, path, name = location
    if isinstance(files, RemoteFiles):
        if not files.listable or not glob.has_magic(path) or _is_literal_path(files, path):
            return [location]
        scheme = name.partition("://")[0]
        locations = [
            Location(files.clone(), match, f"{scheme}://{match}") for match in files.glob(path)
        ]
    else:
        expanded = path if is_url(pattern) else os.path.expanduser(pattern)
        if os.path.exists(path) or not glob.has_magic(expanded):
            return [location]
        locations = [locate(match) for match in glob.glob(expanded, recursive=True)]
    if not locations:
        raise InputError(f"No file matches {name}. Check the pattern.")
    return locations


def match_pattern(pattern: str, storage_options: StorageOptions | None) -> list[Location]:
    """Return the files and directories that `pattern` matches, in natural order."""
    with translate_read_errors(redact_url(pattern)):
        return natsorted(_glob_locations(pattern, storage_options), key=attrgetter("path"))


def expand_pattern(pattern: str, storage_options: StorageOptions | None) -> list[Location]:
    """Return the files and stores that `pattern` names or matches, in natural order."""
    locations: dict[str, Location] = {}  # by path: a pattern may match a directory and its files
    for match in map(resolve_bed, _glob_locations(pattern, storage_options)):
        with translate_read_errors(match.name):
            locations |= {file.path: file for file in list_table_partitions(match) or [match]}
    return natsorted(locations.values(), key=attrgetter("path"))
