"""HDF5 datasets. Plain and commonly compressed values bypass h5py's global lock."""

import array
import contextlib
import math
import os
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import h5py
import numpy as np

from streampca.basics import Array, BufferPool, ceil_div
from streampca.errors import InputError
from streampca.readers.arrays import codecs
from streampca.readers.arrays.base import Extent, Reader, Region, count_overlapped_chunks
from streampca.readers.arrays.chunked import ChunkReader, Index, StoredChunk
from streampca.readers.arrays.library import SlicedReader
from streampca.readers.arrays.raw import Layout, RawReader, ScatteredRows
from streampca.readers.arrays.tiled import TiledReader
from streampca.readers.filesystems.base import ByteRange, Location
from streampca.readers.filesystems.layout_hashes import create_changed_error, record_layout
from streampca.readers.filesystems.locations import locate
from streampca.readers.formats.hdf5.files import (
    find_linked_files,
    get_search_settings,
    locate_linked,
    open_hdf5,
)

_FILTERS = {1: "zlib", 2: "shuffle", 3: "fletcher32", 32000: "lzf", 32001: "blosc"}
_FILTERS |= {32004: "lz4h5", 32015: "zstd"}
_BUILT_IN_FILTERS = {"zlib", "shuffle", "fletcher32", "lzf"}
_MIN_DIRECT_CHUNK_BYTES = 1 << 13
_MAX_DIRECT_CHUNK_BYTES = 1 << 31  # the index holds sizes in 32 bits
_MAX_INDEXED_CHUNKS = 1 << 22


def _list_filter_codes(dataset: h5py.Dataset) -> list[int]:
    settings = dataset.id.get_create_plist()
    return [settings.get_filter(i)[0] for i in range(settings.get_nfilters())]


def list_filter_names(dataset: h5py.Dataset) -> list[str]:
    return [_FILTERS.get(code, f"filter {code}") for code in _list_filter_codes(dataset)]


def load_plugins(dataset: h5py.Dataset) -> None:
    if dataset.is_virtual or set(list_filter_names(dataset)) - _BUILT_IN_FILTERS:
        import hdf5plugin  # noqa: F401


def _require_filters(source_name: str, dataset: h5py.Dataset) -> None:
    for code in set(_list_filter_codes(dataset)) - set(_FILTERS):
        load_plugins(dataset)
        with contextlib.suppress(OSError, RuntimeError):  # as when there is no plug-in directory
            if h5py.h5z.filter_avail(code):
                continue
        raise InputError(
            f"{source_name} needs HDF5 filter {code}, which is not installed. "
            "Put its plug-in in a directory that HDF5_PLUGIN_PATH names."
        )


class _H5pyReader(SlicedReader):
    """Reads through h5py, under its global lock, what the direct readers do not support."""

    chunk_seconds = 5e-6

    def __init__(self, source_name: str, location: Location, dataset: h5py.Dataset) -> None:
        super().__init__(source_name, dataset, dataset.chunks)
        self.content, self._name, self.locations = None, dataset.name, [location]
        self._absent_chunk_count = 0
        linked = list(find_linked_files(source_name, dataset))
        paths = dict.fromkeys(file.path for file in linked)
        others = {other.path: other for other in map(locate_linked, paths)}
        self.locations += [other for path, other in others.items() if path != location.path]
        self._swmr = bool(linked) and (dataset.file.swmr_mode or any(f.swmr for f in linked))
        # HDF5 looks for these again at each read, and for some of them in the working directory.
        self._working_directory = None if all(map(os.path.isabs, paths)) else os.getcwd()
        self._search_settings = get_search_settings() if linked else {}
        if dataset.chunks and not dataset.is_virtual:
            chunk_count = count_overlapped_chunks(self.shape, self.chunks)
            self._absent_chunk_count = chunk_count - dataset.id.get_num_chunks()

    def slice(self, region: Region) -> Any:
        with open_hdf5(self.locations[0], swmr=self._swmr) as file:
            load_plugins(dataset := file[self._name])
            return dataset[region]

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        if self._working_directory and self._working_directory != os.getcwd():
            raise InputError(
                f"{self.source_name} names other files relative to the working directory, which "
                f"was {self._working_directory} and is now {os.getcwd()}. Read it from the first."
            )
        for name, value in self._search_settings.items():
            if os.environ.get(name, "") != value:
                raise InputError(
                    f"{self.source_name} names other files, which were found with "
                    f"{name}={value!r}. Set the same value in every process that reads it."
                )
        super().read_into(region, out, buffer_pool)
        if not any(axis_slice.start for axis_slice in region):
            buffer_pool.absent_chunk_count += self._absent_chunk_count

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        return super().estimate_buffer_bytes(extent) + (8 << 20)  # HDF5's metadata cache


def _get_fill_value(dataset: h5py.Dataset) -> Any:
    settings = dataset.id.get_create_plist()
    is_never_filled = settings.get_fill_time() == h5py.h5d.FILL_TIME_NEVER
    if is_never_filled or settings.fill_value_defined() == h5py.h5d.FILL_VALUE_UNDEFINED:
        return 0  # what h5py gives
    return dataset.fillvalue


def _list_chunks(dataset: h5py.Dataset) -> Array:
    """Return each chunk's offset, size and filter mask. An unwritten chunk has size 0."""
    grid_shape = list(map(ceil_div, dataset.shape, dataset.chunks, strict=True))
    index = np.zeros(grid_shape, [("start", "u8"), ("size", "u4"), ("skip", "u4")])
    batch = array.array("Q")

    def flush_batch() -> None:
        table = np.array(batch, np.uint64).reshape(-1, dataset.ndim + 3)
        grid_indexes = tuple(table[:, :-3].T // np.array(dataset.chunks, np.uint64)[:, None])
        for name, column in zip(("skip", "start", "size"), table[:, -3:].T, strict=True):
            index[name][grid_indexes] = column
        del batch[:]

    def append_chunk(chunk_info: h5py.h5d.StoreInfo) -> None:
        batch.extend(chunk_info[0] + chunk_info[1:])
        if len(batch) > 1 << 16:
            flush_batch()

    dataset.id.chunk_iter(append_chunk)
    flush_batch()
    return index


def _may_be_misplaced(dataset: h5py.Dataset, index: Array) -> bool:
    """Return True if HDF5 may have listed an extensible array's chunks in the wrong order.

    That index serves datasets with one unlimited axis, and stores that axis first. HDF5 lists it
    as if no axis had moved, so it puts every chunk at 0 along the axes before the unlimited one.
    h5py does not tell which index a dataset has, but a chunk anywhere else rules this one out.
    """
    if dataset.maxshape.count(None) != 1:
        return False
    unlimited = dataset.maxshape.index(None)
    if all(dataset.maxshape[axis] <= dataset.chunks[axis] for axis in range(unlimited)):
        return False  # both orders are the same
    sizes = index["size"]
    return bool(np.count_nonzero(sizes[(0,) * unlimited]) == np.count_nonzero(sizes))


def _build_chunk_index(dataset: h5py.Dataset) -> Array | None:
    """Return the result of `_list_chunks`, or None if it is not reliable."""
    try:
        index = _list_chunks(dataset)
    except OSError, RuntimeError, IndexError:  # as when a chunk is listed outside the dataset
        return None
    return None if _may_be_misplaced(dataset, index) else index


class _IndexedReader(ChunkReader):
    def __init__(
        self, h5py_reader: _H5pyReader, dataset: h5py.Dataset, names: Sequence[str], index: Array
    ) -> None:
        chunk, location = Layout(dataset.chunks, dataset.dtype), h5py_reader.locations[0]
        fill = _get_fill_value(dataset)
        super().__init__(
            h5py_reader.source_name, location, dataset.shape, chunk, codecs=names, fill=fill
        )
        self._h5py_reader, self._index = h5py_reader, index

    def locate(self, chunks: Sequence[Index], buffer_pool: BufferPool) -> list[StoredChunk | None]:
        path, names = self.locations[0].path, self._codecs
        return [
            StoredChunk(
                ByteRange(path, start, size),
                [name for bit, name in enumerate(names) if not skip >> bit & 1] if skip else names,
            )
            if size
            else None
            for start, size, skip in map(self._index.item, chunks)
        ]

    def recover(
        self, region: Region, out: Array, reason: Exception, buffer_pool: BufferPool
    ) -> None:
        # HDF5 has rare forms (unfiltered edge chunks, an old checksum order), so h5py decides.
        try:
            out[...] = self._h5py_reader.slice(region)
        except OSError:
            super().recover(region, out, reason, buffer_pool)


def _require_same_file(location: Location, dataset: h5py.Dataset) -> None:
    """HDF5 follows an external link, and opens its file, before that file can be stamped."""
    if location.files.open_record is None and dataset.file.driver == "sec2":
        record_layout(location)
        if not os.path.samestat(os.stat(location.path), os.fstat(dataset.file.id.get_vfd_handle())):
            raise create_changed_error(location.name)


def _describe_storage(dataset: h5py.Dataset) -> tuple[object, ...]:
    """Return the inode, the offset and the encoding of `dataset`. Chunks are not listed."""
    inode = os.fstat(dataset.file.id.get_vfd_handle()).st_ino
    encoding = dataset.shape, dataset.dtype, dataset.chunks, _list_filter_codes(dataset)
    return inode, dataset.id.get_offset(), encoding


def _is_storage_unchanged(path: str, name: str, storage: object, checksum: int | None) -> bool:
    """Return True if this process is writing `path`, and `name` still has this `storage`."""
    try:
        with open_hdf5(locate(path)) as file:
            # HDF5 gives all of a process's handles on a file the mode of the first.
            dataset = file.get(name) if file.mode == "r+" else None
            if not isinstance(dataset, h5py.Dataset) or _describe_storage(dataset) != storage:
                return False
            return checksum is None or checksum == _compute_checksum(_build_chunk_index(dataset))
    except InputError, RuntimeError:  # another program is writing it, or has damaged it
        return False


def _compute_checksum(index: Array | None) -> int | None:
    return None if index is None else zlib.crc32(index.data)


def record_storage(
    location: Location, name: str, dataset: h5py.Dataset, index: Array | None = None
) -> None:
    """Record where `dataset` is stored, with the chunk `index` if a reader relies on one."""
    if (record := location.files.open_record) and dataset.file.driver == "sec2":
        expected = _describe_storage(dataset), _compute_checksum(index)
        record.array_checks[name] = partial(_is_storage_unchanged, location.path, name, *expected)


def create_dataset_reader(source_name: str, location: Location, dataset: h5py.Dataset) -> Reader:
    """Return the fastest reader that supports the layout and the filters of `dataset`."""
    _require_same_file(location, dataset)
    _require_filters(source_name, dataset)
    record_storage(location, dataset.name, dataset)
    h5py_reader = _H5pyReader(source_name, location, dataset)
    has_standard_type = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True)
    if not has_standard_type or dataset.is_virtual or dataset.external or not dataset.size:
        return h5py_reader
    if dataset.chunks is None:
        offset = dataset.id.get_offset()
        if offset is None or dataset.id.get_storage_size() != dataset.nbytes:
            return h5py_reader
        return RawReader(source_name, location, offset, Layout(dataset.shape, dataset.dtype))
    item_bytes = dataset.dtype.itemsize
    names = [name.replace("shuffle", f"shuffle{item_bytes}") for name in list_filter_names(dataset)]
    chunk_bytes = math.prod(dataset.chunks) * item_bytes
    has_small_chunks = chunk_bytes < _MIN_DIRECT_CHUNK_BYTES and not location.files.remote
    # Before HDF5 2, chunk addresses may or may not count the user block.
    has_ambiguous_offsets = dataset.file.userblock_size and h5py.version.hdf5_version_tuple < (2,)
    if (
        not codecs.can_decode(names)
        or (names and not codecs.has_compressor(names))
        or (has_small_chunks and names)
        or has_ambiguous_offsets
        or count_overlapped_chunks(dataset.shape, dataset.chunks) > _MAX_INDEXED_CHUNKS
        or chunk_bytes > _MAX_DIRECT_CHUNK_BYTES
        or (index := _build_chunk_index(dataset)) is None
    ):
        return h5py_reader
    record_storage(location, dataset.name, dataset, index)
    chunk = Layout(dataset.chunks, dataset.dtype)
    reader = h5py_reader if has_small_chunks else _IndexedReader(h5py_reader, dataset, names, index)
    if names or (index["size"] != chunk_bytes).any():
        return reader
    if not has_small_chunks and dataset.chunks == (1, *dataset.shape[1:]):
        rows = ScatteredRows(dataset.shape, dataset.dtype, index["start"].ravel())
        return RawReader(source_name, location, 0, rows)
    return reader if location.files.remote else TiledReader(reader, chunk, index["start"])
