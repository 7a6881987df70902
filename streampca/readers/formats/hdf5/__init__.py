"""HDF5, and so NetCDF-4."""

import contextlib
import math
import posixpath
from collections.abc import Iterator
from contextlib import AbstractContextManager

import h5py
import numpy as np

from streampca.basics import Array
from streampca.errors import InputError
from streampca.readers.arrays.base import Reader
from streampca.readers.arrays.library import SlicedReader
from streampca.readers.catalog import Catalog
from streampca.readers.container import Container, Node, decode_attribute, describe_layout
from streampca.readers.conventions import create_catalog
from streampca.readers.filesystems.base import Location
from streampca.readers.filesystems.local import LocalFiles
from streampca.readers.formats.hdf5.datasets import (
    create_dataset_reader,
    list_filter_names,
    load_plugins,
    record_storage,
)
from streampca.readers.formats.hdf5.files import (
    can_open_linked_files,
    create_damage_error,
    find_linked_files,
    get_member,
    is_writer_conflict,
    locate_linked,
    open_hdf5,
)
from streampca.readers.labels.batches import split_batches
from streampca.readers.stored_batches import read_batches

BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
_MAX_CACHED_BYTES = 2048
_REFERENCE_ATTRIBUTES = ("DIMENSION_LIST", "REFERENCE_LIST")


def _get_dim_names(dataset: h5py.Dataset) -> tuple[str, ...] | None:
    if "DIMENSION_LIST" in dataset.attrs:
        with contextlib.suppress(IndexError, RuntimeError, AttributeError):  # axes with no scale
            return tuple(axis[0].name.rpartition("/")[2] for axis in dataset.dims)
    if "DIMENSION_LABELS" in dataset.attrs and all(axis.label for axis in dataset.dims):
        return tuple(axis.label for axis in dataset.dims)
    return (dataset.name.rpartition("/")[2],) if dataset.ndim == 1 and dataset.is_scale else None


def _create_node(member: h5py.HLObject) -> Node:
    attrs = {}
    for name in member.attrs:
        if name not in _REFERENCE_ATTRIBUTES:
            with contextlib.suppress(OSError, TypeError):  # types that NumPy cannot hold
                attrs[name] = decode_attribute(member.attrs[name])
    attrs = {name: value for name, value in attrs.items() if not isinstance(value, h5py.Reference)}
    if not isinstance(member, h5py.Dataset) or member.shape is None:
        return Node(attrs)
    filter_names = list_filter_names(member)
    layout = "virtual" if member.is_virtual else describe_layout(member.chunks, filter_names)
    return Node(attrs, member.shape, member.dtype, dims=_get_dim_names(member), layout=layout)


class HDF5Container(Container):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        for swmr in (False, True):
            self._swmr = swmr
            """Whether it links to a file that is open for SWMR writing."""
            with self._open_file() as file:
                try:
                    self.nodes, self.broken_links = {}, {}
                    self._walk(file, "", ())
                    self._coordinate_values = dict(self._read_small_coordinates(file))
                    return
                except (OSError, RuntimeError) as error:
                    if not is_writer_conflict(error):
                        raise create_damage_error(location.name, error) from None
        raise InputError(f"Another program is writing a file that {location.name} links to.")

    def _walk(
        self, member: h5py.HLObject, path: str, ancestors: tuple[h5py.h5g.GroupID, ...]
    ) -> None:
        self.nodes[path] = _create_node(member)
        if not isinstance(member, h5py.Group) or member.id in ancestors:
            return
        for name in member:
            child_path, link = f"{path}/{name}".lstrip("/"), member.get(name, getlink=True)
            is_external = isinstance(link, h5py.ExternalLink)
            is_reachable = not is_external or can_open_linked_files(member.file)
            if is_reachable and (child := get_member(member, name)) is not None:
                self._walk(child, child_path, (*ancestors, member.id))
            else:
                self.broken_links[child_path] = getattr(link, "filename", getattr(link, "path", ""))

    def _read_small_coordinates(self, file: h5py.File) -> Iterator[tuple[str, Array]]:
        """Yield the small numeric coordinates that `file` stores, to save reopening it for each."""
        names = " ".join(str(n.attrs.get("coordinates", "")) for n in self.nodes.values()).split()
        for path, node in self.nodes.items():
            is_coordinate = node.dims == (name := posixpath.basename(path),) or name in names
            if not (is_coordinate and node.is_numeric and node.dtype and node.layout != "virtual"):
                continue
            if 0 < math.prod(node.shape or ()) * node.dtype.itemsize <= _MAX_CACHED_BYTES:
                with contextlib.suppress(OSError):  # it is reported when the coordinate is used
                    dataset = h5py.h5o.open(file.id, path.encode(errors="surrogateescape"))
                    is_external = dataset.get_create_plist().get_external_count()
                    if dataset.fileno == file.id.fileno and not is_external:
                        values = np.empty(dataset.shape, node.dtype)
                        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values)
                        yield path, values

    def _open_file(self) -> AbstractContextManager[h5py.File]:
        return open_hdf5(self.location, swmr=self._swmr)

    def read_values(self, name: str) -> Array:
        with self._open_file() as file:
            load_plugins(file[name])
            return np.asarray(file[name][()])

    def read_batches(self, name: str) -> Iterator[Array]:
        if name in self._coordinate_values:
            yield from split_batches(self._coordinate_values[name].copy())
            return
        with self._open_file() as file:
            load_plugins(dataset := file[name])
            # A chunk of strings of variable length only holds their addresses.
            is_decoded_whole = list_filter_names(dataset) and not dataset.dtype.hasobject
            chunk_length = dataset.chunks[0] if is_decoded_whole else 1
            yield from read_batches(dataset.shape, dataset.__getitem__, chunk_length)

    def open_reader(self, name: str) -> Reader:
        try:
            return self._create_reader(name, swmr=self._swmr)
        except OSError as error:
            if not is_writer_conflict(error):
                raise
        # A virtual source links to a file with a writer.
        return self._create_reader(name, swmr=True)

    def _create_reader(self, name: str, *, swmr: bool) -> Reader:
        with open_hdf5(self.location, swmr=swmr) as file:
            dataset, location = file[name], self.location
            if dataset.file != file:  # an external link
                record_storage(location, name, dataset)
                location = locate_linked(dataset.file.filename)
            return create_dataset_reader(self.format_source_name(name), location, dataset)


class OpenHDF5Container(HDF5Container):
    """A caller's open file that has no valid path. Only this process can read it."""

    def __init__(self, file: h5py.File) -> None:
        Container.__init__(self, Location(LocalFiles(), "", file.filename))
        self._file, self._coordinate_values = file, {}  # the caller may modify the file
        self._walk(file, "", ())

    def _open_file(self) -> AbstractContextManager[h5py.File]:
        return contextlib.nullcontext(self._file)

    def open_reader(self, name: str) -> Reader:
        load_plugins(dataset := self._file[name])
        source_name = self.format_source_name(name)
        list(find_linked_files(source_name, dataset))  # it refuses a missing virtual source
        return SlicedReader(source_name, dataset, dataset.chunks)


def open_catalog(location: Location) -> Catalog:
    return create_catalog(HDF5Container(location))
