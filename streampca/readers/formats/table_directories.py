"""List the partition files of a table that is stored as a directory of Parquet or Arrow files.

These are the files that `pyarrow.dataset` discovers, except those of other formats. Its discovery
is not used because every directory input comes here, and it would list each chunk of a Zarr store.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from streampca.errors import InputError
from streampca.readers.filesystems.base import ZARR_MARKERS, Location
from streampca.readers.formats import ARROW, PARQUET, Format, match_signature

_SUFFIXES = {
    PARQUET: (".parquet", ".parq", ".pq"),
    ARROW: (".arrow", ".arrows", ".feather", ".ipc"),
}
"""A directory with files of both formats is read as the first."""
_TEXT_SUFFIXES = (".md", ".rst", ".txt", ".json", ".yaml", ".yml")
_OTHER_FORMAT_SUFFIXES = (
    *(".nc", ".nc4", ".h5", ".hdf5", ".h5ad", ".loom", ".mat", ".npy", ".npz", ".pkl"),
    *(".csv", ".csv.gz", ".tsv", ".tsv.gz", ".jsonl", ".xlsx"),
    *(".html", ".pdf", ".png", ".jpg", ".svg", ".log", ".py", ".ipynb"),
)
"""A file with any other suffix may be a corrupt partition, so it is not ignored."""
# The Hugging Face Hub's two conventions for naming splits, from `datasets.data_files`.
_SHARDED_SPLIT = re.compile(r"/data/([^/]+)-(?=\d{5}-of-\d{5}[^/]*$)")
_SPLIT_KEYWORDS = "train|training|validation|valid|dev|val|test|testing|eval|evaluation"
_KEYWORD_SPLIT = re.compile(rf"(?<![^-._ \d/])({_SPLIT_KEYWORDS})[-._ \d/]")


def _join_location(directory: Location, name: str) -> Location:
    files, path, source_name = directory
    return Location(files.clone(), files.join(path, name), files.join(source_name, name))


def _walk_files(directory: Location) -> Iterator[Location]:
    """Yield the files below `directory`, except hidden files and those in Zarr stores."""
    files, path, _ = directory
    if any(files.is_file(files.join(path, marker)) for marker in ZARR_MARKERS):
        return
    for name, entry_type in sorted(files.list_entries(path).items()):
        if not name.startswith(("_", ".")):
            child = _join_location(directory, name)
            yield from _walk_files(child) if entry_type == "directory" else [child]


def _has_suffix(file: Location, suffixes: tuple[str, ...]) -> bool:
    return file.path.lower().endswith(suffixes)


def _has_format(file: Location, file_format: Format) -> bool:
    """The suffix is sufficient, so that a corrupt partition is reported when it is opened."""
    if _has_suffix(file, _SUFFIXES[file_format]):
        return True
    with file.files.open(file.path) as handle:
        return match_signature(handle.read(8)) is file_format


def _select_partitions(
    directory: Location, files: list[Location], file_format: Format
) -> list[Location]:
    """Return those `files` that have `file_format`, if that is the format of `directory`."""
    files = [f for f in files if not _has_suffix(f, _TEXT_SUFFIXES) or _has_format(f, file_format)]
    other_suffixes = (
        _OTHER_FORMAT_SUFFIXES + _SUFFIXES[ARROW if file_format is PARQUET else PARQUET]
    )
    required = [file for file in files if not _has_suffix(file, other_suffixes)]
    # Only one file is opened to reject a directory of another format.
    has_named_file = any(_has_suffix(file, _SUFFIXES[file_format]) for file in files)
    if not files or not (has_named_file or _has_format((required or files)[0], file_format)):
        return []
    partitions = {file.path: file for file in files if _has_format(file, file_format)}
    if invalid := [file for file in required if file.path not in partitions]:
        pattern = directory.files.join(directory.name, f"**/*{_SUFFIXES[file_format][0]}")
        raise InputError(
            f"{directory.name} is a directory of {file_format.name} files, but {invalid[0].name} "
            f"is not one. Remove it, or give a pattern such as '{pattern}'."
        )
    return list(partitions.values())


def _make_split_error(directory: Location, patterns: Iterable[str]) -> InputError:
    choices = " ".join(f"'{directory.files.join(directory.name, name)}'" for name in patterns)
    return InputError(
        f"{directory.name} has several splits of a dataset. Give one, or all to concatenate them: "
        + choices
    )


def _require_single_split(directory: Location, partitions: list[Location]) -> None:
    splits, patterns, start = set(), set(), len(directory.path.rstrip("/")) + 1
    for _, path, _ in partitions:
        match = _SHARDED_SPLIT.search(path) or _KEYWORD_SPLIT.search(path, start)
        splits |= {match[1]} if match else set()
        patterns.add(f"{path[start : match.end()]}*" if match else path[start:])
    if len(splits) > 1:
        raise _make_split_error(directory, sorted(patterns))


def _read_json_list(file: Location, key: str) -> list[Any]:
    if not file.files.is_file(file.path):
        return []
    with file.files.open(file.path) as handle:
        document = json.load(handle)
    return list(document.get(key, ())) if isinstance(document, dict) else []


def _list_saved_shards(directory: Location) -> list[Location]:
    """Return the shards that Hugging Face's `save_to_disk` listed, which excludes cache files."""
    splits = _read_json_list(_join_location(directory, "dataset_dict.json"), "splits")
    if len(splits) > 1:
        raise _make_split_error(directory, splits)
    directory = _join_location(directory, splits[0]) if splits else directory
    shards = _read_json_list(_join_location(directory, "state.json"), "_data_files")
    return [_join_location(directory, shard["filename"]) for shard in shards]


def list_table_partitions(location: Location) -> list[Location]:
    """Return the partition files at `location`, or an empty list unless it is a table directory."""
    is_directory = location.files.listable and location.files.is_store(location.path)
    if not is_directory or not (files := list(_walk_files(location))):
        return []
    if shards := _list_saved_shards(location):
        return shards
    for file_format in _SUFFIXES:
        if partitions := _select_partitions(location, files, file_format):
            _require_single_split(location, partitions)
            return partitions
    return []
