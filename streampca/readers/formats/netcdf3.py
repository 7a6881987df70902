"""Classic NetCDF (CDF-1, 2 and 5). The header gives byte offsets, which no library exposes.

`scipy.io.netcdf_file` cannot read CDF-5, and loads all the values of a file that it cannot map.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

import numpy as np

from streampca.basics import Array, BufferPool, DType, get_length
from streampca.errors import InputError
from streampca.readers.arrays.base import Reader, Region
from streampca.readers.arrays.raw import Layout, RawReader
from streampca.readers.catalog import Catalog
from streampca.readers.container import Container, Node, decode_attribute
from streampca.readers.conventions import create_catalog
from streampca.readers.filesystems.base import Location
from streampca.readers.stored_batches import read_batches

_TYPES = dict(enumerate(["i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"], 1))
_MAX_FIELD_BYTES = 1 << 26


def _pad_size(size: int) -> int:
    return size + -size % 4


class _Header:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        version = self._read_bytes(4)[3]
        self._count_width, self._offset_width = 8 if version == 5 else 4, 4 if version == 1 else 8
        self.record_count = self._read_integer()
        self.dimensions = self._read_list(lambda: (self._read_name(), self._read_integer()))
        self.attrs = dict(self._read_list(self._read_attribute))
        self.variables = self._read_list(self._read_variable)

    def _read_bytes(self, size: int) -> bytes:
        if size > _MAX_FIELD_BYTES or len(data := self._file.read(_pad_size(size))) < size:
            raise ValueError("it ends early")
        return data[:size]

    def _read_integer(self, width: int | None = None) -> int:
        return int.from_bytes(self._read_bytes(width or self._count_width), "big")

    def _read_list[T](self, read_item: Callable[[], T]) -> list[T]:
        self._read_integer(4)  # the list's tag
        return [read_item() for _ in range(self._read_integer())]

    def _read_name(self) -> str:
        return self._read_bytes(self._read_integer()).decode()

    def _read_dtype(self) -> DType:
        return np.dtype(">" + _TYPES[self._read_integer(4)])

    def _read_attribute(self) -> tuple[str, object]:
        name, dtype = self._read_name(), self._read_dtype()
        data = self._read_bytes(self._read_integer() * dtype.itemsize)
        if dtype.kind == "S":
            return name, decode_attribute(data.rstrip(b"\0"))
        return name, decode_attribute(np.frombuffer(data, dtype).astype(dtype.newbyteorder("=")))

    def _read_variable(self) -> tuple[str, list[tuple[str, int]], dict[str, object], DType, int]:
        name = self._read_name()
        dimensions = [self.dimensions[self._read_integer()] for _ in range(self._read_integer())]
        attrs, dtype = dict(self._read_list(self._read_attribute)), self._read_dtype()
        self._read_integer()  # a size that overflows for large variables
        return name, dimensions, attrs, dtype, self._read_integer(self._offset_width)


class NetCDF3Container(Container):
    is_netcdf = True

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        with location.files.open(location.path) as file:
            try:
                header = _Header(file)
            except (ValueError, KeyError, IndexError) as error:
                raise InputError(f"{location.name} has a damaged NetCDF header: {error}") from None
        self.nodes = {"": Node(header.attrs)}
        self._offsets_and_layouts: dict[str, tuple[int, Layout]] = {}
        # A dimension of size 0 is the record dimension, along which variables are interleaved.
        slab_bytes = {
            name: dtype.itemsize * math.prod(size for _, size in dimensions[1:])
            for name, dimensions, _, dtype, _ in header.variables
            if dimensions and dimensions[0][1] == 0
        }
        record_bytes = sum(
            slab_bytes.values() if len(slab_bytes) == 1 else map(_pad_size, slab_bytes.values())
        )
        for name, dimensions, attrs, dtype, offset in header.variables:
            shape = tuple(size or header.record_count for _, size in dimensions)
            layout = Layout(shape, dtype)
            if name in slab_bytes:
                layout = Layout(shape, dtype, [record_bytes, *layout.strides[1:]])
            self._offsets_and_layouts[name] = offset, layout
            dims = tuple(dimension for dimension, _ in dimensions)
            self.nodes[name] = Node(attrs, shape, dtype, dims=dims, layout="contiguous")

    def open_reader(self, name: str) -> Reader:
        offset, layout = self._offsets_and_layouts[name]
        return RawReader(self.format_source_name(name), self.location, offset, layout)

    def read_batches(self, name: str) -> Iterator[Array]:
        offset, layout = self._offsets_and_layouts[name]
        files, path, _ = self.location

        def read_region(region: Region) -> Array:
            out = np.empty(list(map(get_length, region)), layout.dtype.newbyteorder("="))
            with BufferPool() as buffer_pool:
                layout.read_into(partial(files.read_runs, path), offset, region, out, buffer_pool)
            return out

        return read_batches(layout.shape, read_region)


def open_catalog(location: Location) -> Catalog:
    return create_catalog(NetCDF3Container(location))
