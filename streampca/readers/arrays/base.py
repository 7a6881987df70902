"""The interface of readers of N-dimensional arrays."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from streampca.basics import Array, BufferPool, DType, ceil_div
from streampca.errors import InputError
from streampca.readers.arrays.regions import ViewRegion
from streampca.readers.filesystems.base import Location

type Region = tuple[slice, ...]
type Extent = Sequence[int]

COPY_BYTE_SECONDS = 0.1e-9
DOSAGE_OF_CODE = (2, np.nan, 1, 0)
"""The value of each 2-bit code, as in PLINK."""


class Sliceable(Protocol):
    """An array of any library that has a shape, a dtype and NumPy's slicing."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...

    def __getitem__(self, region: Region, /) -> ArrayLike: ...


def require_numeric_dtype(dtype: object, source_name: str) -> DType:
    """Return `dtype` in native byte order. Raise unless it is real, integer or boolean."""
    if not isinstance(dtype, np.dtype) or dtype.kind not in "fiub":
        raise InputError(f"{source_name} holds {dtype} values. PCA needs real numbers.")
    native: DType = dtype.newbyteorder("=")
    return native


def promote_for_nan(dtype: DType) -> DType:
    """Return the smallest dtype that holds NaN and all values of `dtype`, if that is numeric."""
    return np.result_type(dtype, np.float32) if dtype.kind in "fiub" else dtype


def copy_values(values: ArrayLike, out: Array, source_name: str) -> None:
    """Copy another library's `values` to `out`, with NaN for each masked value."""
    values = np.asanyarray(values)
    is_masked = np.ma.is_masked(values)
    exact_kinds = "fiubO" if out.dtype.kind == "f" else "iub"
    if values.dtype.kind not in exact_kinds or (is_masked and out.dtype.kind != "f"):
        raise InputError(
            f"{source_name} gives {'masked ' if is_masked else ''}{values.dtype} values, which "
            "is not what its dtype declares. Convert it first, as with astype(float)."
        )
    out[...] = values
    if is_masked:
        out[np.ma.getmaskarray(values)] = np.nan


def count_overlapped_chunks(extent: Extent, chunks: Extent) -> int:
    """Return the number of chunks that an aligned region of shape `extent` overlaps."""
    return math.prod(ceil_div(size, chunk) for size, chunk in zip(extent, chunks, strict=True))


class Provenance:
    """The type and origin of some values, which determine where they can be read."""

    source_name: str
    dtype: DType
    stored_dtype: DType
    """The dtype before unpacking, which determines the precision of the values."""
    has_dosages = False
    """Whether the format or the dtype guarantees that every value is in `DOSAGE_OF_CODE`."""
    locations: Sequence[Location] = ()
    """The files or directories read. If empty, the values are in this process or in `graph`."""
    graph: Callable[[], Mapping[Hashable, object]] | None = None
    """Returns a dask array's task graph. The engine puts its chunks in `BufferPool.supplied`."""
    content: Any = None
    """The in-memory or lazy object read, if there is one."""
    selection = ""
    """A digest of the selected rows and columns, or an empty string if all are read."""
    view_region: ViewRegion | None = None
    """The stored positions of `selection`, for detecting an overlap with another selection."""

    def inherit(self, origin: Provenance) -> None:
        self.source_name, self.has_dosages = origin.source_name, origin.has_dosages
        self.dtype, self.stored_dtype = origin.dtype, origin.stored_dtype
        self.locations, self.graph, self.content = origin.locations, origin.graph, origin.content
        self.selection, self.view_region = origin.selection, origin.view_region

    def __getstate__(self) -> dict[str, object]:
        """Omit a dask array, because each task receives its chunks as arguments."""
        lazy = {"graph": None, "content": None} if self.graph else {}
        return {**vars(self), **lazy}


class Reader(Provenance, ABC):
    """Reads regions of one array. It can be pickled, and opens its file in the reading process."""

    fastest_axis = -1
    """The axis along which stored values are adjacent."""
    coded_axis: int | None = None
    """The axis that `read_codes` groups, if the reader has that method."""

    def __init__(
        self, source_name: str, shape: Extent, dtype: object, chunks: Extent | None = None
    ) -> None:
        self.source_name = source_name
        self.shape = tuple(map(int, shape))
        self.dtype = require_numeric_dtype(dtype, source_name)
        self.stored_dtype = self.dtype
        self.has_dosages |= self.dtype.kind == "b"
        self.chunks = tuple(map(int, chunks or (1,) * len(shape)))

    @abstractmethod
    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        """Fill `out`, which has the shape of `region`, any strides and any numeric dtype."""

    @abstractmethod
    def estimate_read_seconds(self, extent: Extent) -> float:
        """Return the estimated time to read an aligned region of shape `extent`."""

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        """Return the memory, apart from `out`, used to read a region of shape `extent`."""
        return 0

    def find_chunk_start(self, axis: int, position: int) -> int:
        """Return the last chunk boundary at or before `position` along `axis`."""
        return position - position % self.chunks[axis]

    def prefetch(self, region: Region, buffer_pool: BufferPool) -> None:
        """Start reading `region`, which will be requested next."""

    def list_graph_keys(self, region: Region) -> list[Hashable]:
        """Return the keys in `graph` of the chunks that `region` overlaps."""
        return []

    def get_view(self, region: Region, buffer_pool: BufferPool) -> Array | None:
        """Return `region` if it is already in memory, or None. It is valid until the next read."""
        return None

    def read_codes(self, region: Region, buffer_pool: BufferPool) -> Array:
        """Return `region` of a matrix with a `coded_axis` as codes. See `DOSAGE_OF_CODE`.

        Row g of the new array has the codes of the indices 4g to 4g + 3 of `coded_axis`, from the
        lowest bits of each byte up, for each index of the other axis. Unused bits are 0.
        """
        raise NotImplementedError

    def take(self, axis: int, indices: Array) -> Reader | None:
        """Return a reader of ascending `indices` along `axis`, if it can batch their reads."""
        return None

    def read_region(self, region: Region, buffer_pool: BufferPool) -> Array:
        out = np.empty([index_range.stop - index_range.start for index_range in region], self.dtype)
        if out.size:
            self.read_into(region, out, buffer_pool)
        return out

    def read_all(self) -> Array:
        with BufferPool() as buffer_pool:
            return self.read_region(tuple(slice(0, size) for size in self.shape), buffer_pool)


class ReaderWrapper(Reader):
    """A reader that changes another's values or axes."""

    def __init__(self, inner: Reader, dtype: DType | None = None) -> None:
        super().__init__(inner.source_name, inner.shape, dtype or inner.dtype, inner.chunks)
        self.inner, self.stored_dtype = inner, inner.stored_dtype
        self.fastest_axis = inner.fastest_axis
        self.locations, self.graph, self.content = inner.locations, inner.graph, inner.content

    def _map_to_inner_axes[T](self, per_axis: Sequence[T]) -> tuple[T, ...]:
        return tuple(per_axis)

    def estimate_read_seconds(self, extent: Extent) -> float:
        return self.inner.estimate_read_seconds(self._map_to_inner_axes(extent))

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        return self.inner.estimate_buffer_bytes(self._map_to_inner_axes(extent))

    def find_chunk_start(self, axis: int, position: int) -> int:
        inner_axes = self._map_to_inner_axes(range(len(self.shape)))
        return self.inner.find_chunk_start(inner_axes[axis], position)

    def prefetch(self, region: Region, buffer_pool: BufferPool) -> None:
        self.inner.prefetch(self._map_to_inner_axes(region), buffer_pool)

    def list_graph_keys(self, region: Region) -> list[Hashable]:
        return self.inner.list_graph_keys(self._map_to_inner_axes(region))


class ReversedReader(ReaderWrapper):
    """A reader with the axes in reverse order, as in Fortran-ordered files."""

    def __init__(self, inner: Reader) -> None:
        super().__init__(inner)
        self.shape, self.chunks = inner.shape[::-1], inner.chunks[::-1]
        self.fastest_axis, self.has_dosages = -1 - inner.fastest_axis, inner.has_dosages
        self.coded_axis = None if inner.coded_axis is None else 1 - inner.coded_axis

    def _map_to_inner_axes[T](self, per_axis: Sequence[T]) -> tuple[T, ...]:
        return tuple(per_axis[::-1])

    def take(self, axis: int, indices: Array) -> Reader | None:
        inner = self.inner.take(len(self.shape) - 1 - axis, indices)
        return inner and ReversedReader(inner)

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        self.inner.read_into(region[::-1], out.T, buffer_pool)

    def read_codes(self, region: Region, buffer_pool: BufferPool) -> Array:
        return self.inner.read_codes(region[::-1], buffer_pool)
