"""Zarr. Both formats are read, with zarr-python for the metadata."""

import base64
import contextlib
import json
import struct
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import zarr

from streampca.basics import Array, JsonValue
from streampca.errors import InputError
from streampca.readers.arrays.base import Reader
from streampca.readers.catalog import Catalog
from streampca.readers.container import Container, Node, describe_layout
from streampca.readers.conventions import create_catalog
from streampca.readers.filesystems.base import ZARR_MARKERS, Location
from streampca.readers.filesystems.zarr_metadata import Documents, is_array, read_store_documents
from streampca.readers.formats.zarr.chunks import (
    create_array_reader,
    get_chunk_shape,
    list_codec_names,
)
from streampca.readers.formats.zarr.stores import create_store_path
from streampca.readers.stored_batches import read_batches


def _parse_float(text: str) -> float | str:
    """Return `text`, or the float that it encodes: "NaN" in NCZarr, or base64 bytes in xarray."""
    with contextlib.suppress(ValueError):
        return float(text)
    with contextlib.suppress(ValueError, struct.error):
        return float(struct.unpack("<d", base64.b64decode(text))[0])
    return text


def _create_node(array: zarr.Array) -> Node:
    attrs = dict(array.attrs)
    dims = attrs.get("_ARRAY_DIMENSIONS") or getattr(array.metadata, "dimension_names", None)
    is_nczarr = "_nczarr_array" in attrs  # it declares its fill value as NetCDF does
    if "_ARRAY_DIMENSIONS" in attrs and array.fill_value is not None and not is_nczarr:
        attrs.setdefault("_FillValue", array.fill_value)  # xarray's convention, not plain Zarr's
    for name in ("_FillValue", "missing_value"):
        if array.dtype.kind == "f" and isinstance(attrs.get(name), str):
            attrs[name] = _parse_float(attrs[name])
    has_dims = isinstance(dims, list | tuple) and len(dims) == array.ndim > 0 and all(dims)
    layout = describe_layout(get_chunk_shape(array), list_codec_names(array))
    dims = tuple(dims or ()) if has_dims else None
    return Node(attrs, array.shape, array.dtype, dims=dims, layout=layout)


def _open_array(store_path: zarr.storage.StorePath, metadata: dict[str, JsonValue]) -> zarr.Array:
    with warnings.catch_warnings(), zarr.config.set({"array.rectilinear_chunks": True}):
        warnings.simplefilter("ignore")  # about unofficial codecs and dtypes
        return zarr.Array.from_dict(store_path, metadata)


def _parse_metadata(documents: Documents) -> dict[str, Any]:
    """Return the metadata and the attributes of a group or an array."""
    if "zarr.json" in documents:
        return dict(json.loads(documents["zarr.json"]))
    metadata = dict(json.loads(documents.get(".zarray") or documents.get(".zgroup", b"")))
    if metadata.get("dtype") in ("<i1", "<u1", ">i1", ">u1", "<S1", ">S1"):
        metadata["dtype"] = "|" + metadata["dtype"][1:]  # NCZarr gives single bytes an order
    return metadata | {"attributes": json.loads(documents.get(".zattrs", b"{}"))}


def _parse_matrix_node(documents: Documents) -> Node | None:
    """Return the node of an array that zarr cannot open, if it is a numeric matrix."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        metadata = _parse_metadata(documents)
        dtype = np.dtype(metadata.get("data_type") or metadata["dtype"])
        node = Node(shape=tuple(metadata["shape"]), dtype=dtype, layout="unreadable")
        if node.is_numeric and len(metadata["shape"]) > 1:
            return node
    return None


class ZarrContainer(Container):
    """Each member is opened by itself, so one that zarr cannot read does not block the rest."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        files, root, _ = location
        self.unreadable: dict[str, str] = {}
        """The members that zarr cannot open, with the reasons."""
        self._arrays: dict[str, zarr.Array] = {}
        try:
            documents_by_name = read_store_documents(files, root)
            store_path = create_store_path(location)
        except FileNotFoundError:
            raise InputError(f"{location.name} does not exist. Check the path.") from None
        except OSError as error:
            raise InputError(f"Cannot read {location.name}: {error.strerror or error}") from None
        for name, documents in documents_by_name.items():
            if not documents.keys().isdisjoint(ZARR_MARKERS):
                self._add_member(name, documents, store_path / name)
        if "" in self.unreadable:
            raise InputError(f"{location.name} {self.unreadable['']}.")
        if list(documents_by_name) == [""] and not self._arrays and not files.listable:
            raise InputError(
                f"{location.name} is a Zarr group on a web server, which cannot list its arrays. "
                "Give an array's own URL, or run zarr.consolidate_metadata on the store."
            )

    def _add_member(
        self, name: str, documents: Documents, store_path: zarr.storage.StorePath
    ) -> None:
        try:
            if is_array(documents):
                array = _open_array(store_path, _parse_metadata(documents))
                self.nodes[name], self._arrays[name] = _create_node(array), array
            else:
                self.nodes[name] = Node(dict(_parse_metadata(documents).get("attributes") or {}))
        except Exception as error:  # zarr and its codecs raise errors of any kind
            self.unreadable[name] = f"has Zarr metadata that cannot be read: {error}".rstrip(".")
            # It stays a candidate, so that another array is not analyzed instead.
            if node := _parse_matrix_node(documents):
                self.nodes[name] = node

    def _get_array(self, name: str) -> zarr.Array:
        source_name = self.format_source_name(name)
        if name in self.unreadable:
            raise InputError(f"{source_name} {self.unreadable[name]}.")
        if "pickle" in list_codec_names(self._arrays[name]):
            raise InputError(
                f"{source_name} is stored with pickle, which can run code. Store plain values."
            )
        return self._arrays[name]

    def read_values(self, name: str) -> Array:
        return np.asarray(self._get_array(name)[...])

    def read_batches(self, name: str) -> Iterator[Array]:
        array = self._get_array(name)
        return read_batches(array.shape, array.__getitem__, (*get_chunk_shape(array), 1)[0])

    def open_reader(self, name: str) -> Reader:
        files, path, display_name = self.location
        location = Location(files, files.join(path, name), display_name)
        return create_array_reader(self.format_source_name(name), location, self._get_array(name))


def open_catalog(location: Location) -> Catalog:
    """Return the catalog of a store. `unusable` lists the members that cannot be read."""
    container = ZarrContainer(location)
    catalog = create_catalog(container)
    reasons = container.unreadable
    skipped = {name: reasons[name] for name in reasons if name not in container.nodes}
    return replace(catalog, unusable={**catalog.unusable, **skipped})
