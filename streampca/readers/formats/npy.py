"""NumPy's .npy: one array with no labels."""

from typing import IO, NamedTuple

from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

from streampca.basics import DType
from streampca.errors import InputError
from streampca.readers.arrays.base import Reader, ReversedReader
from streampca.readers.arrays.raw import Layout, RawReader
from streampca.readers.catalog import Catalog
from streampca.readers.container import Container, Node
from streampca.readers.conventions import create_catalog
from streampca.readers.filesystems.base import Location


class Header(NamedTuple):
    shape: tuple[int, ...]
    fortran: bool
    dtype: DType
    offset: int
    """The position of the first value, in bytes."""

    @property
    def layout(self) -> Layout:
        """The layout of the values, with the axes in stored order."""
        return Layout(self.shape[::-1] if self.fortran else self.shape, self.dtype)


def read_header(file: IO[bytes], source_name: str) -> Header:
    """Parse the header at the position of `file`. Raise InputError if it is invalid."""
    try:
        read = read_array_header_1_0 if read_magic(file) == (1, 0) else read_array_header_2_0
        shape, fortran, dtype = read(file)
    except ValueError as error:
        raise InputError(f"{source_name} has a damaged header: {error}") from None
    return Header(shape, fortran, dtype, file.tell())


class NpyContainer(Container):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        with location.files.open(location.path) as file:
            self._header = read_header(file, location.name)
        self.nodes = {"": Node({}, self._header.shape, self._header.dtype, layout="contiguous")}

    def open_reader(self, name: str) -> Reader:
        header = self._header
        reader = RawReader(self.location.name, self.location, header.offset, header.layout)
        return ReversedReader(reader) if header.fortran else reader


def open_catalog(location: Location) -> Catalog:
    return create_catalog(NpyContainer(location))
