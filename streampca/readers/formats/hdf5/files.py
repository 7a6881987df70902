"""Open an HDF5 file, and find the other files that HDF5 would read a dataset's values from."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import IO, NamedTuple

import h5py

from streampca.errors import InputError
from streampca.readers.filesystems.base import Location
from streampca.readers.filesystems.locations import locate

_CHUNK_CACHE_BYTES = 1 << 20  # without one, HDF5 reads a small chunk a row at a time
_SAME_FILE = "."
_SEARCH_VARIABLES = ("HDF5_VDS_PREFIX", "HDF5_EXT_PREFIX", "HDF5_EXTFILE_PREFIX")


def is_writer_conflict(error: Exception) -> bool:
    """Return True if `error` says that the file is marked as open for writing."""
    return "already open for write" in str(error)


def create_damage_error(name: str, error: Exception) -> InputError:
    return InputError(f"{name} is a damaged HDF5 file: {error}")


def _open_file(target: str | IO[bytes], *, swmr: bool) -> h5py.File:
    try:
        return h5py.File(target, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES, swmr=swmr)
    except OSError as error:
        # SWMR reading is not the first try, since it does not notice a truncated file.
        if is_writer_conflict(error) and not swmr and isinstance(target, str):
            return _open_file(target, swmr=True)
        # The process may have it open with other lock settings, or the file system has no locks.
        if "lock" not in str(error) or isinstance(error, BlockingIOError):
            raise
        return h5py.File(target, "r", rdcc_nbytes=_CHUNK_CACHE_BYTES, swmr=swmr, locking=False)


@contextlib.contextmanager
def open_hdf5(location: Location, *, swmr: bool = False) -> Iterator[h5py.File]:
    """Open `location` for reading, in SWMR mode if it has an SWMR writer.

    HDF5 opens linked files in the mode of the first, so `swmr` is needed if one of those is.
    """
    with contextlib.ExitStack() as stack:
        files, path, name = location
        try:
            target = stack.enter_context(files.open(path)) if files.remote else path
            file = stack.enter_context(_open_file(target, swmr=swmr))
        except BlockingIOError:
            raise InputError(f"Another program is writing {name}. Close it there first.") from None
        except OSError as error:
            if error.errno:
                raise
            if is_writer_conflict(error) or "SWMR" in str(error):
                raise InputError(
                    f"{name} is marked as open in another program. Close it there first or, if "
                    "that program has ended, clear the mark with h5clear -s."
                ) from None
            raise create_damage_error(name, error) from None
        yield file


def get_member(group: h5py.Group, name: str) -> h5py.HLObject | None:
    """Return the target of the link `name` in `group`, or None if it is missing."""
    try:
        return group[name]
    except KeyError as error:
        if is_writer_conflict(error):  # the linked file is there
            raise OSError(*error.args) from None
        return None


def locate_linked(path: str) -> Location:
    """Return the location of `path`, with `..` after a symbolic link resolved as by HDF5."""
    directory, name = os.path.split(path)
    if os.pardir in directory.split(os.sep):
        directory = os.path.realpath(directory)
    return locate(os.path.abspath(os.path.join(directory, name)))


def can_open_linked_files(file: h5py.File) -> bool:
    """Return False for a Python file object, where every file name means the same bytes."""
    return bool(file.driver != "fileobj")


def get_search_settings() -> dict[str, str]:
    """Return the environment variables that determine where HDF5 searches for files."""
    return {name: os.environ.get(name, "") for name in _SEARCH_VARIABLES}


def _list_search_paths(dataset: h5py.Dataset, name: str) -> list[str]:
    """Return the paths that HDF5 tries for the source `name` (see H5F_prefix_open_file)."""
    paths = []
    if os.path.isabs(name):
        paths.append(name)
        name = os.path.basename(name)
    file_path = os.path.join(os.getcwd(), dataset.file.filename)
    # HDF5 read this from HDF5_VDS_PREFIX when it was loaded, and has filled in ${ORIGIN}.
    first_prefix = os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix())
    prefixes = [*os.environ.get("HDF5_VDS_PREFIX", "").split(os.pathsep), first_prefix]
    directories = [*filter(None, prefixes), os.path.dirname(file_path), os.curdir]
    directories.append(os.path.dirname(os.path.realpath(file_path)))
    return paths + [os.path.join(directory, name) for directory in directories]


class LinkedFile(NamedTuple):
    path: str
    """The path as HDF5 opens it, which may be relative to the working directory."""
    swmr: bool = False
    """Whether it is open for SWMR writing."""


class _MissingSourceError(InputError):
    """A virtual dataset's source is at none of HDF5's search paths."""


def _find_source_path(source_name: str, dataset: h5py.Dataset, name: str) -> str:
    """Return the path at which HDF5 finds the source file `name`."""
    problem = f"{source_name} is a virtual dataset whose source {name} is missing."
    if not can_open_linked_files(dataset.file):
        raise InputError(f"{problem} Put both files on a local disk, and give the path.")
    paths = _list_search_paths(dataset, name)
    if (source_path := next(filter(os.path.isfile, paths), None)) is None:
        raise _MissingSourceError(f"{problem} Put that file at {paths[-1]}.")
    return source_path


def _find_source_files(
    source_name: str,
    dataset: h5py.Dataset,
    name: str,
    path: str,
    ancestors: tuple[h5py.Dataset, ...],
) -> Iterator[LinkedFile]:
    """Yield the files that hold the source dataset `path` in the file `name`."""
    with contextlib.ExitStack() as stack:
        file = dataset.file
        if name != _SAME_FILE:
            source_path = _find_source_path(source_name, dataset, name)
            file = stack.enter_context(open_hdf5(locate_linked(source_path), swmr=file.swmr_mode))
            yield LinkedFile(source_path, file.swmr_mode)
        if not isinstance(source := get_member(file, path), h5py.Dataset):
            link = getattr(file.get(path, getlink=True), "filename", name)
            raise _MissingSourceError(
                f"{source_name} is a virtual dataset whose source {link} ({path}) is missing. "
                "Put that file beside it."
            )
        if source.file != file:  # an external link
            yield LinkedFile(source.file.filename)
        if source not in ancestors:
            yield from find_linked_files(source_name, source, ancestors)


def _format_source_name(pattern: str, block: int) -> str:
    """Return `pattern` with %b replaced by `block`, and %% by a percent sign."""
    return "%".join(fragment.replace("%b", str(block)) for fragment in pattern.split("%%"))


def find_linked_files(
    source_name: str, dataset: h5py.Dataset, ancestors: tuple[h5py.Dataset, ...] = ()
) -> Iterator[LinkedFile]:
    """Yield the external raw files and the virtual sources of `dataset`.

    HDF5 reads a missing source as fill values with no error, so each one is opened here.
    """
    if dataset.external:
        prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
        yield from (LinkedFile(os.path.join(prefix, name)) for name, _, _ in dataset.external)
    if not dataset.is_virtual:
        return
    settings, ancestors = dataset.id.get_create_plist(), (*ancestors, dataset)
    mappings = dict.fromkeys(
        (settings.get_virtual_filename(index), settings.get_virtual_dsetname(index))
        for index in range(settings.get_virtual_count())
    )
    for patterns in mappings:
        is_series = any("%b" in pattern.replace("%%", "") for pattern in patterns)
        for block in itertools.count() if is_series else [0]:
            name, path = (_format_source_name(pattern, block) for pattern in patterns)
            try:
                yield from _find_source_files(source_name, dataset, name, path, ancestors)
            except _MissingSourceError as error:
                if block == 0:
                    raise InputError(str(error)) from None
                break  # a series ends at the first number that is missing
