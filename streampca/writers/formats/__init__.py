"""The output formats, by suffix. Each module has a `WRITER`, and is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, cast

from streampca.errors import OutputError
from streampca.readers.formats import match_signature, read_signature
from streampca.writers.object_paths import OutputPath

if TYPE_CHECKING:
    from streampca.writers.base import Writer


class OutputFormat(NamedTuple):
    module_name: str
    signature_format: str | None
    """The name of the input format with the same file signature, if it has one."""
    stores_arrays: bool = True
    """False if it stores only a few values for each row."""

    def import_writer(self) -> Writer:
        return cast("Writer", import_module(f".{self.module_name}", __name__).WRITER)


_ZARR = OutputFormat("zarr", None)
OUTPUT_FORMATS = {
    ".zarr": _ZARR,
    **dict.fromkeys((".h5", ".hdf5", ".nc"), OutputFormat("hdf5", "HDF5")),
    ".npy": OutputFormat("npy", ".npy"),
    ".parquet": OutputFormat("tables.parquet", "Parquet", stores_arrays=False),
    ".csv": OutputFormat("tables.csv", None, stores_arrays=False),
    ".h5ad": OutputFormat("h5ad", "HDF5", stores_arrays=False),
}


def list_suffixes(command: str) -> list[str]:
    """Return the suffixes of the files that `command` can write."""
    if command == "reconstruct":
        return [suffix for suffix, each in OUTPUT_FORMATS.items() if each.stores_arrays]
    return [name for name in OUTPUT_FORMATS if command != "export" or name not in (".npy", ".h5ad")]


def get_writer(suffix: str, command: str = "transform") -> Writer:
    """Return the writer for `suffix`, or raise OutputError if `command` cannot write it."""
    if (suffix := suffix.lower()) not in (suffixes := list_suffixes(command)):
        is_known = suffix in OUTPUT_FORMATS
        problem = f"{command} does not write {suffix}" if is_known else "Unknown output format"
        raise OutputError(f"{problem}. End its name in {', '.join(suffixes)}.")
    return OUTPUT_FORMATS[suffix].import_writer()


def detect_writer(path: OutputPath) -> Writer | None:
    """Return the writer that could have written `path`, even if the file has been renamed."""
    if not path.is_file():
        return _ZARR.import_writer() if (path / ".zattrs").exists() else None
    with path.open("rb") as file:
        input_format = match_signature(read_signature(file))
    signature_format = input_format and input_format.name
    # The suffix distinguishes formats that share a signature or have none.
    by_suffix = OUTPUT_FORMATS.get(path.suffix.lower(), _ZARR)
    if by_suffix is not _ZARR and by_suffix.signature_format in (signature_format, None):
        return by_suffix.import_writer()
    matches = (
        each
        for each in OUTPUT_FORMATS.values()
        if each.stores_arrays and signature_format and each.signature_format == signature_format
    )
    return next(map(OutputFormat.import_writer, matches), None)
