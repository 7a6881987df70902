"""Catalogs of open h5py and Zarr objects.

Their files are opened again by path where that is safe, so that any thread or worker can read them.
"""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from streampca.errors import InputError
from streampca.readers.catalog import Catalog
from streampca.readers.conventions import create_catalog
from streampca.readers.filesystems.layout_hashes import record_layout
from streampca.readers.filesystems.locations import locate
from streampca.readers.formats import FileCatalog, open_location, translate_read_errors
from streampca.readers.objects.arrays import create_array_catalog

if TYPE_CHECKING:
    import h5py
    import zarr

_STORES: ContextVar[dict[str, FileCatalog]] = ContextVar("catalogs of Zarr stores, by path")


@contextlib.contextmanager
def cache_zarr_stores() -> Iterator[None]:
    """Within this context, the Zarr arrays of one store share one read of its metadata."""
    with _STORES.set({}):
        yield


def _restrict_catalog[C: Catalog](catalog: C, name: str) -> C:
    """Return `catalog` with the array `name` as the default, or that group's as candidates."""
    if not (name := name.strip("/")):
        return catalog
    if name in catalog.unusable:
        catalog.get(name)
    variables = {
        key: replace(variable, default=key == name, candidate=key.startswith(f"{name}/"))
        for key, variable in catalog.variables.items()
    }
    return replace(catalog, variables=variables)


def _open_h5py_file(file: h5py.File) -> Catalog:
    if file.driver == "sec2":
        if file.mode != "r":
            file.flush()
        descriptor = file.id.get_vfd_handle()
        # After a rename or a change of working directory, Linux still knows the file's path.
        for path in (file.filename, os.path.realpath(f"/proc/self/fd/{descriptor}")):
            if os.path.isfile(path):
                location = record_layout(locate(path))
                if os.path.samestat(os.stat(location.path), os.fstat(descriptor)):
                    return open_location(location)
    from streampca.readers.formats.hdf5 import OpenHDF5Container  # it imports h5py

    with translate_read_errors(file.filename):
        return create_catalog(OpenHDF5Container(file))


def _reopen_h5py_catalog(
    node: h5py.HLObject, name: str, previous: FileCatalog, status: os.stat_result
) -> Catalog:
    """Reopen the file for a Dataset handle, which may outlive the h5py object `node`."""
    if node.id.valid:
        return create_h5py_catalog(node)
    catalog = previous.reopen()
    if not os.path.samestat(os.stat(previous.location.path), status):
        raise InputError(
            f"{previous.source_name} is no longer the file that h5py had open. Open the data again."
        )
    return _restrict_catalog(catalog, name)


def create_h5py_catalog(node: h5py.HLObject) -> Catalog:
    if not node.id.valid:
        raise InputError("The h5py object is closed. Open its file again, or give the file's path.")
    if node.name is None:  # no group links to it
        return create_array_catalog(node)
    catalog = _restrict_catalog(_open_h5py_file(node.file), node.name)
    if not isinstance(catalog, FileCatalog):
        return catalog
    status = os.stat(catalog.location.path)
    reopen = partial(_reopen_h5py_catalog, node, node.name, catalog, status)
    return replace(catalog, reopen=reopen, reusable=False)


def _open_zarr_member(root: str, node: zarr.Array | zarr.Group) -> Catalog:
    location, stores = locate(root), _STORES.get({})
    if location.path not in stores:
        stores[location.path] = open_location(location)
    catalog = _restrict_catalog(stores[location.path], node.path)
    stored = catalog.variables.get(node.path.strip("/"))
    if stored and stored.shape != getattr(node, "shape", stored.shape):
        raise InputError(
            f"The open Zarr array has shape {node.shape}, but "
            f"{catalog.format_source_name(node.path)} now has {stored.shape}. Open the array again."
        )
    return replace(catalog, reopen=partial(_open_zarr_member, catalog.location.path, node))


def create_zarr_catalog(node: zarr.Array | zarr.Group) -> Catalog:
    """Return the catalog of a Zarr array or group, reopened by its store's path if any."""
    if (root := getattr(node.store, "root", None)) is None:
        return create_array_catalog(node)
    return _open_zarr_member(os.fspath(root), node)
