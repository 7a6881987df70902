"""Decode the genotype calls of a .bed file, four to a byte, to dosages. A missing call is NaN."""

import math
from collections.abc import Sequence

import numpy as np

from streampca.basics import FLOAT32, Array, BufferPool, ceil_div, get_length, split_range
from streampca.readers.arrays.base import DOSAGE_OF_CODE, Extent, Reader, Region, ReversedReader
from streampca.readers.arrays.raw import Layout, RawReader
from streampca.readers.filesystems.base import Location
from streampca.readers.source import Shape

HEADER_BYTES = 3
_CALLS_PER_BYTE = 4
_DOSAGES_OF_BYTE = np.array(DOSAGE_OF_CODE, FLOAT32)[np.arange(256)[:, None] >> (0, 2, 4, 6) & 0b11]
"""A byte's first call is in its lowest bits. This look-up is seven times as fast as bed-reader."""
_BATCH_BYTES = 1 << 16  # NumPy widens each to an index, and those must fit the CPU cache
_BUFFER_BYTES_PER_BYTE: int = np.dtype(np.intp).itemsize + _DOSAGES_OF_BYTE[0].nbytes
_CALL_SECONDS = 0.4e-9


def get_packed_shape(shape: Shape, *, by_variant: bool) -> Shape:
    """Return the stored record count and the bytes per record, for `shape` (samples, variants)."""
    record_count, call_count = shape[::-1] if by_variant else shape
    return record_count, ceil_div(call_count, _CALLS_PER_BYTE)


def _get_packed_region(region: Region) -> Region:
    records, calls = region
    return records, slice(calls.start // _CALLS_PER_BYTE, ceil_div(calls.stop, _CALLS_PER_BYTE))


def _unpack_calls(packed: Array, out: Array) -> None:
    # In its default mode, `take` would fill a copy of `out`.
    _DOSAGES_OF_BYTE.take(packed, axis=0, out=out.reshape(*packed.shape, -1), mode="clip")


class _DosageReader(Reader):
    """The unpacked records. A record is usually a variant."""

    has_dosages, coded_axis = True, 0

    def __init__(self, packed: Reader, shape: Shape, locations: Sequence[Location]) -> None:
        super().__init__(packed.source_name, shape, FLOAT32)
        self._packed, self.stored_dtype, self.locations = packed, np.dtype(np.int8), locations

    def _read_packed(self, region: Region, buffer_pool: BufferPool) -> Array:
        stored = _get_packed_region(region)
        packed = buffer_pool.get_array("packed calls", tuple(map(get_length, stored)), np.uint8)
        self._packed.read_into(stored, packed, buffer_pool)
        return packed

    def read_codes(self, region: Region, buffer_pool: BufferPool) -> Array:
        from streampca.jit.code_interleaving import interleave_codes

        codes = interleave_codes(self._read_packed(region, buffer_pool))
        first = region[1].start % _CALLS_PER_BYTE
        return np.ascontiguousarray(codes[:, first : first + get_length(region[1])])

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        packed = self._read_packed(region, buffer_pool)
        width, first = packed.shape[1] * _CALLS_PER_BYTE, region[1].start % _CALLS_PER_BYTE
        is_direct = out.shape[1] == width and out.dtype == FLOAT32 and out.flags.c_contiguous
        for records in split_range(len(packed), _BATCH_BYTES // packed.shape[1]):
            if is_direct:
                _unpack_calls(packed[records], out[records])
            else:
                dosages = buffer_pool.get_array("dosages", (get_length(records), width), FLOAT32)
                _unpack_calls(packed[records], dosages)
                out[records] = dosages[:, first : first + out.shape[1]]

    def take(self, axis: int, indices: Array) -> Reader | None:
        packed = self._packed.take(axis, indices) if axis == 0 else None
        return packed and _DosageReader(packed, (len(indices), self.shape[1]), self.locations)

    def prefetch(self, region: Region, buffer_pool: BufferPool) -> None:
        self._packed.prefetch(_get_packed_region(region), buffer_pool)

    def estimate_read_seconds(self, extent: Extent) -> float:
        packed = extent[0], ceil_div(extent[1], _CALLS_PER_BYTE)
        return self._packed.estimate_read_seconds(packed) + math.prod(extent) * _CALL_SECONDS

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        # A region that starts within a byte may touch one more.
        packed = extent[0], min(ceil_div(extent[1], _CALLS_PER_BYTE) + 1, self._packed.shape[1])
        size = math.prod(packed)
        batch_bytes = min(size, max(_BATCH_BYTES, packed[1]))
        unpacking_bytes = batch_bytes * _BUFFER_BYTES_PER_BYTE
        return self._packed.estimate_buffer_bytes(packed) + size + unpacking_bytes


def open_dosages(locations: Sequence[Location], shape: Shape, *, by_variant: bool) -> Reader:
    """Return a (samples, variants) reader. `locations` has the .bed first, then its side files."""
    bed = locations[0]
    layout = Layout(get_packed_shape(shape, by_variant=by_variant), np.dtype(np.uint8))
    packed = RawReader(bed.name, bed, HEADER_BYTES, layout)
    dosages = _DosageReader(packed, shape[::-1] if by_variant else shape, locations)
    return ReversedReader(dosages) if by_variant else dosages
