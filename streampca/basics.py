"""Types and utility functions that every layer uses."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

type Array = NDArray[Any]
type DType = np.dtype[Any]
type JsonValue = bool | int | float | str | Sequence[JsonValue] | Mapping[str, JsonValue] | None
type Matrix = Any
"""A two-dimensional NumPy array, or a SciPy CSR or CSC array, or a `CodedMatrix`."""

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
ROWS, COLUMNS = 0, 1


def get_length(index_range: slice) -> int:
    return int(index_range.stop - index_range.start)


def shift_range(index_range: slice, offset: int) -> slice:
    return slice(index_range.start + offset, index_range.stop + offset)


def intersect_ranges(first: slice, second: slice) -> slice:
    start = max(first.start, second.start)
    return slice(start, max(start, min(first.stop, second.stop)))


def split_range(size: int, step: int) -> Iterator[slice]:
    """Split range(`size`) into consecutive slices of `step` items. The last may be shorter."""
    step = max(1, step)
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def format_bytes(count: float) -> str:
    """Format a byte `count` in decimal units, as the `memory` option parses them."""
    power = min(4, int(math.log10(max(count, 1)) // 3))
    value = count / 1000**power
    return f"{value:.{1 if power and value < 10 else 0}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def view_read_only(values: Array) -> Array:
    """Return a read-only view of `values`, which itself stays writable."""
    view = values.view()
    view.flags.writeable = False
    return view


def get_address(values: Array) -> int:
    return int(values.__array_interface__["data"][0])


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike, *, fortran: bool = False) -> Array:
    """Return zeros that start on a cache line. NumPy's alignment slows sparse kernels by 20%."""
    memory = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(
        shape, dtype, memory, -get_address(memory) % 64, order="F" if fortran else "C"
    )


def ensure_aligned(values: Array) -> Array:
    """Return `values` if it is writable and starts on a cache line, or else such a copy."""
    if get_address(values) % 64 == 0 and values.flags.writeable:
        return values
    copy = allocate_aligned(values.shape, values.dtype, fortran=values.flags.f_contiguous)
    copy[...] = values
    return copy


class BufferPool(contextlib.ExitStack):
    """One task's reusable buffers, and the files that stay open until it ends.

    Page faults cost more than the arithmetic on a new buffer, so buffers are reused.
    """

    def __init__(self, read_ahead: int = 0, spare_bytes: int = 0) -> None:
        super().__init__()
        self.read_ahead_bytes = read_ahead
        """Bytes that readers may fill ahead of the task."""
        self.spare_bytes = spare_bytes
        """Bytes of the budget that the plan leaves unused, which readers may map."""
        self._buffers: dict[Hashable, memoryview] = {}
        self._cursors: dict[tuple[type, Hashable], Any] = {}
        self.dask_blocks: dict[Hashable, Any] = {}
        """The blocks of a dask array that the task was given, by their keys."""
        self.paths_read: set[str] | None = None
        """If it is a set, readers add the chunk files that they read."""
        self.absent_chunk_count = 0
        self.prefetch_count = 0
        """The prefetches that started a read."""

    def get_cursor[Cursor](self, cursor_type: type[Cursor], key: Hashable = None) -> Cursor:
        """Return the state that a reader keeps between blocks, for all arrays or for `key`."""
        if (cursor_type, key) not in self._cursors:
            self._cursors[cursor_type, key] = cursor_type()
        cursor: Cursor = self._cursors[cursor_type, key]
        return cursor

    def clear_cursors(self) -> None:
        self._cursors.clear()

    def get_buffer(self, name: Hashable, size: int) -> memoryview:
        """Return `size` uninitialized bytes, which are valid until `name` is requested again."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers.pop(name, None)
            self._buffers[name] = np.empty(size, np.uint8).data
        return self._buffers[name][:size]

    def get_array(
        self, name: Hashable, shape: tuple[int, ...], dtype: DTypeLike, *, fortran: bool = False
    ) -> Array:
        """Return the buffer called `name` as an array."""
        memory = self.get_buffer(name, math.prod(shape) * np.dtype(dtype).itemsize)
        # SciPy would copy a sparse matrix's array if its `base` were the buffer's array of bytes.
        return np.frombuffer(memory, dtype).reshape(shape, order="F" if fortran else "C")
