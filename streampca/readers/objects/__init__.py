"""Catalogs of Python objects: arrays, tables, xarray, AnnData, HyperSpy, and open files."""

from importlib import import_module
from typing import cast

from numpy.lib.npyio import NpzFile

from streampca.errors import InputError
from streampca.readers.catalog import Catalog
from streampca.readers.objects.arrays import create_array_catalog, is_from_package

_CATALOG_FACTORIES = {
    "h5py": ("open_files", "create_h5py_catalog"),
    "zarr": ("open_files", "create_zarr_catalog"),
    "pandas": ("frames", "build_frame_catalog"),
    "pyarrow": ("arrow_tables", "create_arrow_catalog"),
    "polars": ("arrow_tables", "create_polars_catalog"),
    "datasets.arrow_dataset": ("arrow_tables", "create_hugging_face_catalog"),
    "xarray": ("xarrays", "create_xarray_catalog"),
    "anndata": ("anndata", "create_anndata_catalog"),
    "hyperspy": ("signals", "create_signal_catalog"),
}
"""For each package, a module and its function. It is imported on use, as it may import pyarrow."""


def create_object_catalog(data: object) -> Catalog:
    """Return the catalog of the Python object `data`, chosen by the package of its class."""
    for package, (module, function) in _CATALOG_FACTORIES.items():
        if is_from_package(data, package):
            return cast(Catalog, getattr(import_module(f".{module}", __name__), function)(data))
    if isinstance(data, NpzFile):
        raise InputError("Give the .npz file's path, or one array of what numpy.load returned.")
    return create_array_catalog(data)
