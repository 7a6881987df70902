"""The file formats, and their detection by signature.

Each format's module has `open_catalog(location)`. It is imported on first use, since it imports
the format's library.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import IO, Any, cast

from streampca.errors import InputError, OptionError, RequestError, StorageError
from streampca.options import spelling
from streampca.options.read_options import ReadOptions
from streampca.readers.catalog import Catalog
from streampca.readers.filesystems.base import Location, is_url
from streampca.readers.filesystems.layout_hashes import record_layout
from streampca.readers.filesystems.request_errors import release_frames


@dataclass(frozen=True)
class Format:
    name: str
    module_name: str
    magic: bytes | tuple[bytes, ...] | None = None
    """The signatures with which its files start. Directories and text have none."""

    def open(self, location: Location, *read_options: ReadOptions) -> Catalog:
        open_catalog = import_module(f".{self.module_name}", __name__).open_catalog
        return cast(Catalog, open_catalog(location, *read_options))


FORMATS = (
    HDF5 := Format("HDF5", "hdf5", magic=b"\x89HDF\r\n\x1a\n"),
    Format("NetCDF", "netcdf3", magic=b"CDF"),
    ZARR := Format("Zarr", "zarr"),
    Format(".npy", "npy", magic=b"\x93NUMPY"),
    Format("TIFF", "tiff", magic=(b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
    Format("PLINK .bed", "plink", magic=b"\x6c\x1b"),
    Format(".npz", "npz", magic=b"PK\x03\x04"),
    PARQUET := Format("Parquet", "parquet", magic=b"PAR1"),
    ARROW := Format("Arrow", "arrow", magic=(b"ARROW1", b"\xff\xff\xff\xff", b"FEA1")),
    DELIMITED := Format("CSV", "delimited"),
)
_XARRAY_BACKEND = Format("xarray", "xarray_backends")
_TEXT_FILE_NAME = re.compile(r".*\.(csv|tsv|tab|txt|dat)(\.(gz|bgz|bz2|xz|zst))?", re.IGNORECASE)
"""Delimited text has no signature, so it is detected by its file name."""
_PRINTABLE = re.compile(rb"[\t\n\r -~]+")


class DefaultReadOptions(dict[str, Any]):
    """A model's `read_options`. They are ignored for a file to which they do not apply."""


@dataclass(frozen=True, eq=False, kw_only=True)
class FileCatalog(Catalog):
    """The catalog of a file or a store, as it was when it was opened."""

    location: Location
    reopen: Callable[[], Catalog]
    """Returns the current catalog of the same input."""
    reusable: bool
    """Whether it is valid for as long as the file's version is unchanged."""


def match_signature(signature: bytes) -> Format | None:
    """Return the format whose files start with `signature`, if any."""
    return next((each for each in FORMATS if each.magic and signature.startswith(each.magic)), None)


def read_signature(file: IO[bytes]) -> bytes:
    """Return the first 8 bytes of `file`, or the HDF5 signature that follows a user block."""
    signature, offset = file.read(8), 512
    # A user block has 512 bytes, or twice that, and so on.
    while not match_signature(signature) and offset < 1 << 30:
        file.seek(offset)
        if not (data := file.read(8)):
            break
        signature, offset = data if data == HDF5.magic else signature, 2 * offset
    return signature


def _detect_format(location: Location) -> tuple[Format | None, bytes]:
    """Return the built-in format of `location`, if any, and its signature."""
    files, path, name = location
    if files.is_store(path) or not files.is_file(path):
        if not (files.remote or files.is_store(path)):
            raise FileNotFoundError(name)
        return ZARR, b""
    with files.open(path) as file:
        signature = read_signature(file)
    if not signature:
        raise InputError(f"{name} is empty.")
    file_format = match_signature(signature)
    has_text_name = _TEXT_FILE_NAME.fullmatch(path.partition("?")[0] if files.remote else path)
    # A header row may start with a signature: CDF and PAR1 are also column names.
    if has_text_name and (not file_format or _PRINTABLE.fullmatch(signature)):
        return DELIMITED, signature
    return file_format, signature


def _open_zarr_store(location: Location) -> Catalog:
    files, path, name = location
    if (catalog := ZARR.open(location)).variables or catalog.unusable:
        return catalog
    if not files.remote:
        raise InputError(
            f"{name} is a directory with no Zarr array in it. To read the files in a directory, "
            f"give a pattern such as '{files.join(name, '*.h5')}'."
        )
    files.open(path).close()  # raises the cause: not found, or forbidden
    raise FileNotFoundError(name)


def _list_claiming_engines(location: Location) -> list[str]:
    from streampca.readers.formats import xarray_backends  # it imports xarray

    return xarray_backends.list_claiming_engines(location)


def _applies_to_file(
    defaults: ReadOptions, location: Location, file_format: Format | None, signature: bytes
) -> bool:
    """Return True if a model's `defaults` are for files such as `location`."""
    if "engine" not in defaults:
        return file_format is DELIMITED
    if engines := _list_claiming_engines(location):
        return defaults["engine"] in engines
    is_raw_data = location.path.lower().endswith(".dat") and not _PRINTABLE.fullmatch(signature)
    return file_format is None or (file_format is DELIMITED and is_raw_data)


def _open_catalog(location: Location, read_options: ReadOptions | None) -> Catalog:
    name, (file_format, signature) = location.name, _detect_format(location)
    read_options = read_options or {}
    is_default = isinstance(read_options, DefaultReadOptions)
    if is_default and not _applies_to_file(read_options, location, file_format, signature):
        read_options = {}
    if "engine" in read_options:
        return _XARRAY_BACKEND.open(location, read_options)
    if file_format is DELIMITED:
        return DELIMITED.open(location, read_options)
    if read_options:
        raise OptionError(
            f"read_options has {', '.join(read_options)}, but {name} is not a text table. "
            "Omit read_options, or add engine=NAME to pass them to an xarray backend."
        )
    if file_format is ZARR:
        return _open_zarr_store(location)
    if file_format:
        return file_format.open(location)
    if signature.startswith(b"MATLAB"):
        raise InputError(f"{name} is an older MATLAB file. Save it with save(..., '-v7.3').")
    if engines := _list_claiming_engines(location):
        return _XARRAY_BACKEND.open(location, {"engine": engines[0]})
    *names, last_name = (each.name for each in FORMATS)
    raise InputError(
        f"{name} is not {', '.join(names)} or {last_name}, and no installed xarray backend "
        f"recognizes it. Give {spelling.format_option('read_options')} engine=NAME, such as cfgrib "
        "for "
        "GRIB or rasterio (from rioxarray) for ENVI. End the name of a text table in .csv, .tsv "
        "or .txt."
    )


@contextlib.contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert any error of a parser or a file system to an InputError about the input `name`."""
    try:
        yield
    except InputError, StorageError, MemoryError:
        raise
    except RequestError as error:
        release_frames(error)
        raise InputError(str(error)) from None
    except FileNotFoundError:
        raise InputError(f"{name} does not exist. Check the path.") from None
    except Exception as error:
        reason = getattr(error, "strerror", None) or error
        hint = "" if isinstance(error, OSError) or is_url(name) else ". It may be damaged."
        raise InputError(f"Cannot read {name}: {reason}{hint}") from None


def _reopen_location(location: Location, read_options: ReadOptions | None) -> Catalog:
    return open_location(location._replace(files=location.files.clone()), read_options)


def open_location(location: Location, read_options: ReadOptions | None = None) -> FileCatalog:
    """Return the catalog of `location`. Raise OptionError if its format takes no `read_options`."""
    files, path, name = location
    with translate_read_errors(name):
        catalog = _open_catalog(record_layout(location), read_options)
        return FileCatalog(
            **vars(catalog),
            location=location,
            reopen=partial(_reopen_location, location, read_options),
            reusable=not files.remote and not files.is_store(path),
        )
