"""Arrays that another library slices: in memory, or in a format that only it can decode."""

import hashlib
import math

import numpy as np
from numpy.typing import ArrayLike

from streampca.basics import Array, BufferPool, DType
from streampca.errors import InputError, StreamPCAError, redact
from streampca.readers.arrays.base import (
    COPY_BYTE_SECONDS,
    Extent,
    Reader,
    Region,
    ReversedReader,
    Sliceable,
    copy_values,
    count_overlapped_chunks,
    promote_for_nan,
)
from streampca.readers.arrays.mapped import find_mapped_file
from streampca.readers.arrays.raw import Layout, RawReader
from streampca.readers.arrays.regions import encode_memmap_region
from streampca.readers.filesystems.request_errors import is_refusal, is_transient, translate_error


class MemoryReader(Reader):
    def __init__(self, source_name: str, values: Array) -> None:
        super().__init__(source_name, values.shape, values.dtype)
        self.content = values
        if values.flags.f_contiguous and not values.flags.c_contiguous:
            self.fastest_axis = 0

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        out[...] = self.content[region]

    def estimate_read_seconds(self, extent: Extent) -> float:
        return math.prod(extent) * self.dtype.itemsize * COPY_BYTE_SECONDS


class SlicedReader(Reader):
    """A reader of any object with a shape, a dtype and NumPy's slicing."""

    chunk_seconds = 200e-6

    def __init__(
        self,
        source_name: str,
        array: Sliceable,
        chunks: Extent | None = None,
        dtype: DType | None = None,
    ) -> None:
        """`dtype` overrides `array.dtype`, if the slices need a different one."""
        super().__init__(source_name, array.shape, dtype or array.dtype, chunks)
        self.content = array
        self._chunked = chunks is not None

    def slice(self, region: Region) -> ArrayLike:
        array: Sliceable = self.content
        return array[region]

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        try:
            values = self.slice(region)
        except MemoryError, StreamPCAError:
            raise
        except Exception as error:
            # An error without an errno means invalid data, not a transient I/O failure.
            if getattr(error, "errno", None):
                raise
            # The caller's own array may read from a server.
            if is_transient(error):
                raise ConnectionError(redact(str(error))) from None
            if is_refusal(error):
                raise translate_error(error, self.source_name) from None
            indices = ", ".join(f"{axis_range.start}:{axis_range.stop}" for axis_range in region)
            raise InputError(
                f"{self.source_name} cannot be read at [{indices}]: {error}. "
                "It is damaged, or needs a codec that is not installed."
            ) from None
        copy_values(values, out, self.source_name)

    def _measure_chunks(self, extent: Extent) -> tuple[int, int]:
        count = count_overlapped_chunks(extent, self.chunks)
        return count if self._chunked else 1, count * math.prod(self.chunks) * self.dtype.itemsize

    def estimate_read_seconds(self, extent: Extent) -> float:
        count, size = self._measure_chunks(extent)
        return 1e-3 + count * self.chunk_seconds + size * 2e-9

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        count, size = self._measure_chunks(extent)
        return 3 * size + 6000 * count


def create_array_reader(source_name: str, values: Array) -> Reader:
    """Return a reader of the NumPy array `values`.

    A memory map is read from its file, so that its pages never become resident. If that file has
    been replaced or removed, it is read through the map.
    """
    if isinstance(values, np.ma.MaskedArray):
        return SlicedReader(source_name, values, dtype=promote_for_nan(values.dtype))
    if mapped := find_mapped_file(values):
        location, offset = mapped
        fortran = values.ndim > 1 and values.strides[0] < values.strides[-1]
        view = values.T if fortran else values
        layout = Layout(view.shape, view.dtype, view.strides)
        if view.size and layout.measure_run(view.shape)[0] >= min(256, view.nbytes):
            stored = RawReader(source_name, location, offset, layout)
            reader = ReversedReader(stored) if fortran else stored
            reader.view_region = encode_memmap_region(values, offset)
            reader.selection = hashlib.sha256(repr(reader.view_region).encode()).hexdigest()
            return reader
    return MemoryReader(source_name, np.asarray(values))
