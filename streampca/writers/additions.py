"""Detect what was added to an output after streampca wrote it, which overwriting would lose."""

import itertools
import json
import math
import operator
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from streampca.errors import OutputError
from streampca.readers.labels import format_names
from streampca.writers.formats import detect_writer
from streampca.writers.object_paths import OutputPath

RECORD = "streampca"
"""The attribute that holds an output's record."""
SUMMARY_CHECKSUM = "checksum"
"""The key under which a standalone summary holds the checksum of its other values."""
RECORD_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, EOFError)
"""The exceptions from reading the record of a path that has none."""
_JSON_PREFIX_BYTES = 64  # enough to distinguish a summary from a large binary output
_SYSTEM_FILE_NAMES = (".DS_Store", "Thumbs.db", "desktop.ini")
_ROOT_ATTRIBUTES = (RECORD, "signal")
_LABEL_ATTRIBUTES = ("units", "calendar", "standard_name", "long_name", "axis")
# These link arrays to their dimensions. The NetCDF libraries add theirs implicitly.
_STRUCTURAL_ATTRIBUTES = (
    *("_ARRAY_DIMENSIONS", "CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST"),
    *("_NCProperties", "_Netcdf4Dimid", "_Netcdf4Coordinates"),
)


@dataclass(frozen=True)
class StoredArray:
    shape: tuple[int, ...]
    attributes: Collection[str] = ()
    chunks: tuple[int, ...] = ()


@dataclass(frozen=True)
class Inventory:
    """The current contents of an output, with the `record` of what was written."""

    record: Mapping[str, Any]
    attributes: Collection[str] = ()
    arrays: dict[str, StoredArray] = field(default_factory=dict)
    """The arrays that `record` lists."""
    additions: list[str] = field(default_factory=list)
    """Descriptions of the entries that `record` does not list."""


def is_system_file(path: OutputPath) -> bool:
    """Return True for a desktop's metadata file, which may be deleted with its directory."""
    name = path.name
    # On a non-Apple file system, macOS stores each file's metadata in ._NAME.
    is_apple_double = name.startswith("._") and len(name) > 2 and (path.parent / name[2:]).exists()
    return (name in _SYSTEM_FILE_NAMES or is_apple_double) and path.is_file()


def _read_inventory(path: OutputPath) -> Inventory | None:
    """Return the inventory of `path`, or None unless it is an output with a record."""
    try:
        writer = detect_writer(path)
        return writer.read_inventory(path) if writer else None
    except RECORD_READ_ERRORS:
        return None


def _get_written_attributes(record: Mapping[str, Any], name: str) -> Collection[str]:
    if "attributes" in record:
        return list(record["attributes"].get(name, ()))
    # Records of release 0.1.0 list no attributes, but show which arrays are labels.
    if record["kind"] == "model":
        label = record["model"]["features"]["labels"].get(name)
        return label["attrs"] if label else ["coordinates"]
    is_result = name in (record["arrays"][0], "reconstruction_error", "hotelling_t2")
    return ["coordinates"] if is_result else _LABEL_ATTRIBUTES


def _has_written_shape(inventory: Inventory, name: str) -> bool:
    record, shape = inventory.record, inventory.arrays[name].shape
    if "shapes" in record:
        return shape == tuple(record["shapes"].get(name, shape))
    # Records of release 0.1.0 list no shapes, but imply that of the main array.
    if name != record["arrays"][0]:
        return True
    if record["kind"] == "model":
        variances = inventory.arrays.get("explained_variance")  # written as one chunk
        component_shape = variances.chunks if variances else shape[:1]
        return shape == (*component_shape, *record["model"]["features"]["shape"])
    if record["kind"] == "transform":
        sizes = math.prod(shape[:-1]), *shape[-1:]
        return sizes == (record["n_samples"], record["n_components"])
    return record["n_samples"] in itertools.accumulate(shape, operator.mul)


def _describe_additions(inventory: Inventory) -> Iterator[str]:
    yield from inventory.additions
    root_attributes = (*_ROOT_ATTRIBUTES, *inventory.record.get("root_attributes", ()))
    for attribute in inventory.attributes:
        if attribute not in (*root_attributes, *_STRUCTURAL_ATTRIBUTES):
            yield f"the attribute {attribute}"
    for name, array in inventory.arrays.items():
        if not _has_written_shape(inventory, name):
            yield f"{name} resized to {'×'.join(map(str, array.shape))}"
        expected = (*_get_written_attributes(inventory.record, name), *_STRUCTURAL_ATTRIBUTES)
        for attribute in array.attributes:
            if attribute not in expected:
                yield f"the attribute {attribute} of {name}"


def compute_summary_checksum(summary: Mapping[str, object] | None) -> int:
    """Return the CRC-32 of the values of `summary`, independent of indentation and key order."""
    return zlib.crc32(json.dumps(summary, sort_keys=True).encode())


def _is_edited_summary(path: OutputPath) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            if not file.read(_JSON_PREFIX_BYTES).lstrip().startswith(b"{"):
                return False
        summary = json.loads(path.read_bytes())
        expected_checksum: int = summary.pop(SUMMARY_CHECKSUM)
    except RECORD_READ_ERRORS:
        return False
    return expected_checksum != compute_summary_checksum(summary)


def make_additions_error(path: OutputPath, additions: list[str]) -> OutputError:
    return OutputError(
        f"{path} has content that streampca did not write there: {format_names(additions)}. "
        "Replacing it would lose that. Move it, or choose another out."
    )


def require_no_additions(path: OutputPath) -> None:
    """Raise OutputError if the output at `path` has gained files, arrays, rows or attributes."""
    if _is_edited_summary(path):
        raise make_additions_error(path, ["edits to its values"])
    inventory = _read_inventory(path)
    if inventory and (additions := list(_describe_additions(inventory))):
        raise make_additions_error(path, additions)
