"""Read a Zarr array's chunks. Common codecs are decoded here, in the task's own thread."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import zarr

from streampca.basics import Array, BufferPool, JsonValue
from streampca.errors import InputError
from streampca.readers.arrays import codecs
from streampca.readers.arrays.base import Extent, Reader, Region
from streampca.readers.arrays.chunked import ChunkReader, Index, StoredChunk
from streampca.readers.arrays.library import SlicedReader
from streampca.readers.arrays.raw import Layout
from streampca.readers.filesystems.base import ByteRange, Location, record_paths_read
from streampca.readers.formats.zarr.stores import create_store_path

_NO_CHUNK = 2**64 - 1
_MAX_CACHED_SHARD_INDEXES = 64


def _format_codec_name(name: str, settings: Mapping[str, JsonValue]) -> str:
    """Return the codec's `name`, with the `settings` that change how it is decoded."""
    name = name.removeprefix("numcodecs.") + str(settings.get("elementsize", ""))
    return f"{name} at the start" if settings.get("location") == "start" else name


def _parse_v3_codecs(
    chain: Sequence[dict[str, Any]], ndim: int
) -> tuple[list[str], list[int], str]:
    """Return the byte codecs' names, the axis order and the byte order of `chain`."""
    names, order, endian = [], list(range(ndim)), "<"
    for codec in chain:
        settings = codec.get("configuration", {})
        if codec["name"] == "transpose":
            order = [order[axis] for axis in settings["order"]]
        elif codec["name"] == "bytes":
            endian = ">" if settings.get("endian") == "big" else "<"
        elif codec["name"] == "sharding_indexed":
            names += ["sharded", *_parse_v3_codecs(settings["codecs"], ndim)[0]]
        else:
            names.append(_format_codec_name(codec["name"], settings))
    return names, order, endian


def _has_regular_grid(array: zarr.Array) -> bool:
    return bool(array.metadata.to_dict().get("chunk_grid", {}).get("name", "regular") == "regular")


def get_chunk_shape(array: zarr.Array) -> tuple[int, ...]:
    """Return the chunk shape of `array` or, on an irregular grid, the maximum along each axis."""
    if _has_regular_grid(array):
        return tuple(array.chunks)
    return tuple(max(sizes, default=1) for sizes in array.read_chunk_sizes)


def list_codec_names(array: zarr.Array) -> list[str]:
    metadata = array.metadata.to_dict()
    if array.metadata.zarr_format == 2:
        chain = [*(metadata.get("filters") or ()), *filter(None, [metadata.get("compressor")])]
        return [_format_codec_name(codec["id"], codec) for codec in chain]
    return _parse_v3_codecs(metadata["codecs"], array.ndim)[0]


@dataclass
class _Cursor:
    """One task's cached state for one array."""

    store_exists: bool = False
    array: zarr.Array | None = None
    """The array as zarr opens it, for a chunk that only zarr can decode."""
    shard_indexes: dict[Index, Array | None] = field(default_factory=dict)


class _ChunkFileReader(ChunkReader):
    def __init__(
        self,
        source_name: str,
        location: Location,
        array: zarr.Array,
        chain: Sequence[dict[str, Any]] | None,
    ) -> None:
        """`chain` is the codecs of Zarr v3, or None for v2."""
        if chain is None:
            names, dtype = list_codec_names(array), array.dtype
            order = list(range(array.ndim))[:: -1 if array.metadata.order == "F" else 1]
        else:
            names, order, endian = _parse_v3_codecs(chain, array.ndim)
            dtype = array.dtype.newbyteorder(endian)
        fill = 0 if array.fill_value is None else array.fill_value
        chunk = Layout(array.chunks, dtype)
        super().__init__(
            source_name, location, array.shape, chunk, codecs=names, fill=fill, order=order
        )
        metadata_name = ".zarray" if chain is None else "zarr.json"
        self._metadata_path = location.files.join(location.path, metadata_name)
        self._encode_key = array.metadata.encode_chunk_key
        self._array_metadata = array.metadata

    def recover(
        self, region: Region, out: Array, reason: Exception, buffer_pool: BufferPool
    ) -> None:
        """A chunk is damaged only if zarr cannot decode it either."""
        # zarr's Blosc would read past the end of a truncated chunk.
        if "blosc" not in self._codecs:
            if (cursor := buffer_pool.get_cursor(_Cursor, self.source_name)).array is None:
                store_path = create_store_path(self.locations[0])
                buffer_pool.callback(store_path.store.close)
                cursor.array = zarr.Array(zarr.AsyncArray(self._array_metadata, store_path))
            with contextlib.suppress(InputError):
                SlicedReader(self.source_name, cursor.array).read_into(region, out, buffer_pool)
                return
        super().recover(region, out, reason, buffer_pool)

    def require_unwritten(self, stored: StoredChunk | None, buffer_pool: BufferPool) -> None:
        # A store that was deleted, or that a worker cannot see, would read as all fill values.
        if not (cursor := buffer_pool.get_cursor(_Cursor, self.source_name)).store_exists:
            if not self._files.is_file(self._metadata_path):
                raise FileNotFoundError(self.locations[0].name)
            cursor.store_exists = True

    def _get_chunk_path(self, index: Index) -> str:
        return self._files.join(self.locations[0].path, self._encode_key(index))

    def locate(self, chunks: Sequence[Index], buffer_pool: BufferPool) -> list[StoredChunk | None]:
        paths = map(self._get_chunk_path, chunks)
        return [StoredChunk(ByteRange(path), self._codecs) for path in paths]


class _ShardReader(_ChunkFileReader):
    def __init__(
        self, source_name: str, location: Location, array: zarr.Array, settings: dict[str, Any]
    ) -> None:
        super().__init__(source_name, location, array, settings["codecs"])
        self._chunks_per_shard = [a // b for a, b in zip(array.shards, array.chunks, strict=True)]
        self._index_codecs, _, self._index_endian = _parse_v3_codecs(settings["index_codecs"], 0)
        self._is_index_at_end = settings.get("index_location", "end") == "end"

    def require_unwritten(self, stored: StoredChunk | None, buffer_pool: BufferPool) -> None:
        ChunkReader.require_unwritten(self, stored, buffer_pool)  # its shard's index lists it
        super().require_unwritten(stored, buffer_pool)

    def _load_indexes(
        self, shards: list[Index], buffer_pool: BufferPool
    ) -> dict[Index, Array | None]:
        cached = buffer_pool.get_cursor(_Cursor, self.source_name).shard_indexes
        if len(cached) > _MAX_CACHED_SHARD_INDEXES + len(shards):
            cached.clear()
        uncached = [shard for shard in shards if shard not in cached]
        size = 16 * int(np.prod(self._chunks_per_shard)) + 4 * len(self._index_codecs)
        start, count = (-size, None) if self._is_index_at_end else (0, size)
        requests = [ByteRange(self._get_chunk_path(shard), start, count) for shard in uncached]
        decoder = codecs.Decoder(
            self._index_codecs, size - 4 * len(self._index_codecs), buffer_pool
        )
        for shard, data in zip(uncached, self._files.fetch(requests, buffer_pool), strict=True):
            cached[shard] = None
            if data is not None:
                index = np.empty((*self._chunks_per_shard, 2), f"{self._index_endian}u8")
                try:
                    decoder(data, index.reshape(-1).view("u1").data)
                except ValueError as reason:
                    raise InputError(
                        f"{self.source_name} has a damaged shard {self._encode_key(shard)}: "
                        f"{reason}. Restore it from a good copy."
                    ) from None
                cached[shard] = index
        return cached

    def locate(self, chunks: Sequence[Index], buffer_pool: BufferPool) -> list[StoredChunk | None]:
        positions = [
            tuple(zip(*map(divmod, index, self._chunks_per_shard, strict=True), strict=True))
            for index in chunks
        ]
        indexes = self._load_indexes(
            list(dict.fromkeys(shard for shard, _ in positions)), buffer_pool
        )
        stored_chunks: list[StoredChunk | None] = []
        for shard, inner in positions:
            index = indexes[shard]
            start, size = (_NO_CHUNK, 0) if index is None else index[inner].tolist()
            stored = StoredChunk(ByteRange(self._get_chunk_path(shard), start, size), self._codecs)
            stored_chunks.append(None if start == _NO_CHUNK else stored)
        return stored_chunks


class _ZarrLibraryReader(SlicedReader):
    """An array whose codecs or chunk grid only zarr supports."""

    def __init__(self, source_name: str, location: Location, array: zarr.Array) -> None:
        super().__init__(source_name, array, get_chunk_shape(array))
        self.locations = (location,)
        self._file_ends = [np.cumsum(sizes) for sizes in array.write_chunk_sizes]
        self._is_regular = _has_regular_grid(array)

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        files, directory, _ = self.locations[0]
        index_ranges = (
            range(ends.searchsorted(each.start, "right"), ends.searchsorted(each.stop) + 1)
            for each, ends in zip(region, self._file_ends, strict=True)
        )
        keys = map(self.content.metadata.encode_chunk_key, itertools.product(*index_ranges))
        record_paths_read((files.join(directory, key) for key in keys), buffer_pool)
        super().read_into(region, out, buffer_pool)

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        if not self._is_regular:  # a region may start and end inside a chunk
            extent = np.minimum(np.add(extent, self.chunks), self.shape).tolist()
        return super().estimate_buffer_bytes(extent)


def create_array_reader(source_name: str, location: Location, array: zarr.Array) -> Reader:
    """Return the fastest reader that supports `array`, whose directory is `location`."""
    metadata = array.metadata.to_dict()
    chain, names = metadata.get("codecs"), list_codec_names(array)
    if _has_regular_grid(array) and not metadata.get("storage_transformers"):
        if codecs.can_decode(names):
            return _ChunkFileReader(source_name, location, array, chain)
        if names[0] == "sharded" and len(chain) == 1 and codecs.can_decode(names[1:]):
            settings = chain[0]["configuration"]
            if {codec["name"] for codec in settings["index_codecs"]} <= {"bytes", "crc32c"}:
                return _ShardReader(source_name, location, array, settings)
    return _ZarrLibraryReader(source_name, location, array)
