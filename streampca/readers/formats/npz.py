"""NumPy's .npz files: zip archives of .npy files, each stored or deflated."""

import contextlib
import math
import struct
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from streampca.basics import Array
from streampca.errors import InputError
from streampca.readers.arrays.base import Reader, ReversedReader, require_numeric_dtype
from streampca.readers.arrays.deflated import DeflatedReader, DeflateStream
from streampca.readers.arrays.raw import RawReader
from streampca.readers.catalog import Catalog
from streampca.readers.container import Container, Node, decode_attribute
from streampca.readers.conventions import create_catalog
from streampca.readers.filesystems.archives import get_archive_root
from streampca.readers.filesystems.base import ZARR_MARKERS, Location, create_truncated_error
from streampca.readers.formats import ZARR
from streampca.readers.formats.npy import Header, read_header

_SUFFIX = ".npy"
_LOCAL_HEADER = struct.Struct("<26xHH")
"""A member's local header. It ends with the lengths of the name and the extra field."""
_LAYOUTS = {zipfile.ZIP_STORED: "contiguous", zipfile.ZIP_DEFLATED: "one stream, deflate"}
_SPARSE_FORMATS = ("csr", "csc", "coo", "bsr", "dia")


@contextlib.contextmanager
def _open_archive(location: Location) -> Iterator[tuple[IO[bytes], zipfile.ZipFile]]:
    try:
        with location.files.open(location.path) as file, zipfile.ZipFile(file) as archive:
            yield file, archive
    except zipfile.BadZipFile as error:
        raise InputError(
            f"{location.name} is a damaged zip archive, or is cut short: {error}. "
            "Copy or write it again."
        ) from None


def _is_npz(location: Location) -> bool:
    """Return True if the zip archive starts with a .npy file and contains no Zarr store."""
    with location.files.open(location.path) as file:
        name_size, _ = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size))
        if not file.read(name_size).endswith(_SUFFIX.encode()):
            return False
    with _open_archive(location) as (_, archive):
        return not any(name.endswith(ZARR_MARKERS) for name in archive.namelist())


def _locate_stream(file: IO[bytes], entry: zipfile.ZipInfo) -> DeflateStream:
    file.seek(entry.header_offset)
    sizes = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
    start = file.tell() + sum(sizes)
    stop = start + entry.compress_size
    return DeflateStream(start, stop, size=entry.file_size, checksum=entry.CRC)


class NpzContainer(Container):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._members: dict[str, tuple[Header, int, DeflateStream]] = {}
        with _open_archive(location) as (file, archive):
            for entry in archive.infolist():
                if not entry.filename.endswith(_SUFFIX) or entry.filename.startswith("__MACOSX/"):
                    continue
                name = entry.filename.removesuffix(_SUFFIX)
                with archive.open(entry) as member:
                    header = read_header(member, self.format_source_name(name))
                self._members[name] = header, entry.compress_type, _locate_stream(file, entry)
                layout = _LAYOUTS.get(entry.compress_type, "compressed")
                self.nodes[name] = Node({}, header.shape, header.dtype, layout=layout)
        node = self.nodes.get("format", Node())  # where `scipy.sparse.save_npz` records it
        has_format = node.shape == () and node.dtype is not None and node.dtype.kind in "SU"
        if has_format and {"shape", "data"} <= self.nodes.keys():
            sparse_format = str(decode_attribute(self.read_values("format")))
            if sparse_format in _SPARSE_FORMATS:
                self._describe_sparse(sparse_format)

    def _describe_sparse(self, sparse_format: str) -> None:
        """Mark the root as a sparse group, with AnnData's attributes."""
        name, shape = self.location.name, self.read_values("shape")
        if shape.size != 2:
            raise InputError(f"{name} has {shape.size} dimension(s). Sparse data needs two.")
        if sparse_format not in ("csr", "csc"):
            raise InputError(
                f"{name} holds a sparse matrix in {sparse_format.upper()} format, which cannot be "
                "read a block at a time. Pass scipy.sparse.load_npz(path), or save its .tocsr()."
            )
        require_numeric_dtype(self.nodes["data"].dtype, name)
        self.nodes[""] = Node({"encoding-type": sparse_format, "shape": shape})
        for member_name in ("format", "shape", "_is_array"):
            self.nodes.pop(member_name, None)

    def open_reader(self, name: str) -> Reader:
        header, compression, stream = self._members[name]
        source_name, location = self.format_source_name(name), self.location
        if header.offset + math.prod(header.shape) * header.dtype.itemsize > stream.size:
            raise create_truncated_error(source_name)
        reader: Reader
        if compression == zipfile.ZIP_STORED:
            reader = RawReader(source_name, location, stream.start + header.offset, header.layout)
        elif compression == zipfile.ZIP_DEFLATED:
            reader = DeflatedReader(source_name, location, stream, header.offset, header.layout)
        else:
            raise InputError(
                f"{source_name} is not compressed as NumPy does it. "
                "Unzip the file and give the .npy file in it."
            )
        return ReversedReader(reader) if header.fortran else reader

    def read_values(self, name: str) -> Array:
        source_name = self.format_source_name(name)
        if self.nodes[name].dtype == object:
            raise InputError(
                f"{source_name} has object values, which only pickle can read. "
                "Save them with .astype(str) or .astype(float)."
            )
        with _open_archive(self.location) as (_, archive):
            try:
                return np.lib.format.read_array(archive.open(name + _SUFFIX), allow_pickle=False)
            except ValueError as error:
                raise InputError(f"{source_name} cannot be read: {error}") from None


def open_catalog(location: Location) -> Catalog:
    """Open a zip archive as an .npz file if NumPy wrote it, and otherwise as a Zarr store."""
    if _is_npz(location):
        return create_catalog(NpzContainer(location))
    return ZARR.open(get_archive_root(location))
