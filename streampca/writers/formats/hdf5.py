"""HDF5 and NetCDF-4 outputs. Both have dimension scales, so NetCDF readers open either."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from streampca.basics import Array
from streampca.readers.formats.hdf5 import BARE_DIMENSION
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import TEXT, find_common_dtype
from streampca.readers.stored_batches import write_batches
from streampca.writers.additions import RECORD, Inventory, StoredArray
from streampca.writers.base import ArraySpec, FileRowWriter, OutputContents, Record, Writer
from streampca.writers.object_paths import OutputPath

_NETCDF_ROOT_ATTRS = {"Conventions": "CF-1.9"}  # the first version that allows 64-bit integers


def escape_nul(texts: Array) -> Array:
    """Return `texts` with NUL characters escaped, because HDF5 terminates strings there."""
    if "\0" not in "".join(texts.tolist()):
        return texts
    return np.array([text.replace("\0", r"\x00") for text in texts], TEXT)


def _iter_int8_batches(label: Coordinate) -> Iterator[Array]:
    return (batch.astype(np.int8) for batch in label.iterate_batches())


def _encode_booleans(contents: OutputContents) -> OutputContents:
    """Store boolean labels as int8, as xarray does, because NetCDF has no boolean type."""
    labels = dict(contents.labels)
    for name, label in labels.items():
        # Testing the first batch spares other labels a full read.
        starts_boolean = next(label.iterate_batches()).dtype == bool
        if starts_boolean and find_common_dtype(label.iterate_batches()) == np.dtype(bool):
            attrs = {**label.attrs, "dtype": "bool"}
            read = partial(_iter_int8_batches, label)
            labels[name] = Coordinate.from_batches(label.dims, read, attrs)
    return replace(contents, labels=labels)


def _add_fill_values(contents: OutputContents) -> OutputContents:
    """Set `_FillValue` to NaN, without which NetCDF tools do not treat NaN as missing."""
    arrays = {
        name: spec._replace(attrs={**spec.attrs, "_FillValue": spec.dtype.type(np.nan)})
        for name, spec in contents.arrays.items()
    }
    return replace(contents, arrays=arrays)


def _encode_text_attrs(attrs: Mapping[str, object]) -> dict[str, object]:
    """Return `attrs` with fixed-length strings, which netCDF-C reads as NC_CHAR, not NC_STRING."""

    def encode_text(text: str) -> Array:
        data = text.encode(errors="replace")
        encoding = "ascii" if text.isascii() else "utf-8"
        return np.array(data, h5py.string_dtype(encoding, max(1, len(data))))

    return {name: encode_text(v) if isinstance(v, str) else v for name, v in attrs.items()}


@contextlib.contextmanager
def create_file(path: Path) -> Iterator[h5py.File]:
    """Create an HDF5 file that tracks creation order, which netCDF-C needs in order to append."""
    try:
        with h5py.File(path, "w", locking=False, track_order=True) as file:
            yield file
    except (RuntimeError, ValueError) as error:  # h5py reports a full disk as one of these.
        if not (match := re.search(r"errno = (\d+)", str(error))):
            raise
        raise OSError(int(match[1]), os.strerror(int(match[1]))) from None


def allocate_dataset(file: h5py.File, name: str, spec: ArraySpec) -> h5py.Dataset:
    """Create a contiguous, unfilled dataset that already has its byte offset in `file`."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    return file.create_dataset(name, spec.shape, spec.dtype, dcpl=properties, fill_time="never")


def _write_labels(
    file: h5py.File, name: str, contents: OutputContents, *, is_unlimited: bool
) -> h5py.Dataset:
    spec, batches = contents.read_labels(name)
    dtype = spec.dtype
    if dtype == TEXT:
        dtype, batches = h5py.string_dtype(), map(escape_nul, batches)
    if not spec.shape:
        return file.create_dataset(name, data=next(batches)[0])
    maxshape = (None,) if is_unlimited else None
    dataset = file.create_dataset(name, spec.shape, dtype, maxshape=maxshape)
    write_batches(dataset, batches)
    return dataset


class HDF5Writer(Writer):
    def create_output(self, path: Path, contents: OutputContents) -> None:
        is_netcdf = path.suffix.lower() == ".nc"
        encode_attrs = _encode_text_attrs if is_netcdf else dict
        if is_netcdf:
            metadata = contents.metadata | {"root_attributes": list(_NETCDF_ROOT_ATTRS)}
            contents = replace(_add_fill_values(_encode_booleans(contents)), metadata=metadata)
        with create_file(path) as file:
            root_attrs = contents.root_attrs | (_NETCDF_ROOT_ATTRS if is_netcdf else {})
            file.attrs.update(encode_attrs(root_attrs))
            for name, label in contents.labels.items():
                is_unlimited = is_netcdf and name == contents.unlimited_dim
                dataset = _write_labels(file, name, contents, is_unlimited=is_unlimited)
                dataset.attrs.update(encode_attrs(label.attrs))
            for dim, size in contents.sizes.items():
                if dim in contents.labels:
                    file[dim].make_scale(dim)
                else:
                    placeholder = file.create_dataset(dim, (size,), "f4")
                    placeholder.make_scale(f"{BARE_DIMENSION}{size:10}")
            for name, spec in contents.arrays.items():
                dataset = allocate_dataset(file, name, spec)
                dataset.attrs.update(encode_attrs(contents.get_array_attrs(name)))
            for name, item in {**contents.arrays, **contents.labels}.items():
                for axis, dim in enumerate(() if name in contents.sizes else item.dims):  # type: ignore[attr-defined]
                    file[name].dims[axis].attach_scale(file[dim])

    def get_row_writer(self, path: Path, name: str, contents: OutputContents) -> FileRowWriter:
        with h5py.File(path, "r", locking=False) as file:
            return FileRowWriter(str(path), file[name].dtype, file[name].id.get_offset())

    def read_record(self, path: OutputPath) -> Record:
        with path.open("rb") as handle, h5py.File(handle, "r") as file:
            return dict(json.loads(file.attrs[RECORD]))

    def read_inventory(self, path: OutputPath) -> Inventory:
        with path.open("rb") as handle, h5py.File(handle, "r") as file:
            inventory = Inventory(json.loads(file.attrs[RECORD]), list(file.attrs))
            for name in file:
                if (
                    isinstance(file.get(name, getlink=True), h5py.HardLink)
                    and name in inventory.record["arrays"]
                    and isinstance(file[name], h5py.Dataset)
                ):
                    inventory.arrays[name] = StoredArray(file[name].shape, list(file[name].attrs))
                else:
                    inventory.additions.append(name)
        return inventory


WRITER = HDF5Writer()
