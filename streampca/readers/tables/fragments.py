"""One `Source` for all Arrow data, which reads the record batches of a `Fragment`.

`pyarrow.dataset` has fragments too, but its scanner does not bound its read-ahead within a file,
reads a mapped IPC batch whole, cannot open IPC streams, and imports pandas.
"""

import bisect
import contextlib
import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from streampca.basics import FLOAT64, ROWS, Array, BufferPool, split_range
from streampca.errors import InputError
from streampca.readers.arrays.base import promote_for_nan
from streampca.readers.filesystems.base import Location, create_truncated_error
from streampca.readers.labels.batches import compute_batch_length
from streampca.readers.source import Shape, Source, TableSource
from streampca.readers.tables import Column, is_identifier_name
from streampca.readers.tables.arrow_columns import convert_embeddings, convert_numbers

_BATCH_VALUE_COUNT = 1 << 18
_TILE_ROW_COUNT = 1 << 16


class Batch(NamedTuple):
    records: pa.RecordBatch
    release_pages: Callable[[], None] = lambda: None
    """Removes the mapped pages that were read from the resident set."""


class Fragment(ABC):
    """A file or an in-memory table, as Arrow record batches. It pickles and holds no open file."""

    source_name: str
    schema: pa.Schema
    format_name = "Arrow"
    locations: Sequence[Location] = ()
    content: Any = None
    """The table, if it is in memory."""
    row_offsets: Sequence[int]
    """The first row of each row group, followed by the row count."""
    max_group_bytes = 0
    column_indices: Sequence[int] = ()
    is_seekable = True
    """Whether reading can start at any row. Otherwise it starts at a row group."""
    value_seconds = 1e-9
    max_tile_columns: int | None = None
    """The number of columns to copy between two calls of `release_pages`."""

    @abstractmethod
    def read_batches(self, start_row: int, row_count_hint: int | None) -> Generator[Batch]:
        """Yield the selected columns from `start_row`, a result of `find_start_row`, to the end.

        A decoder yields `row_count_hint` rows at a time or, if that is None, one label batch.
        """

    def estimate_buffer_bytes(self, source: ArrowSource) -> int:
        """Return the memory that decoding or mapping the batches of `source` takes."""
        return 0

    def select_columns(self, indices: Sequence[int]) -> Self:
        """Return a fragment that reads the stored columns at `indices`."""
        selected = copy.copy(self)
        selected.column_indices = indices
        return selected

    def find_group_index(self, row: int) -> int:
        return bisect.bisect_right(self.row_offsets, row) - 1

    def find_start_row(self, row: int) -> int:
        """Return the last row at or before `row` at which reading can start."""
        return row if self.is_seekable else self.row_offsets[self.find_group_index(row)]

    def read_column(self, index: int, max_row_count: int | None = None) -> Iterator[pa.Array]:
        """Yield column `index` in arrays of `max_row_count` rows or, by default, label batches."""
        batches = self.select_columns([index]).read_batches(0, max_row_count)
        with translate_errors(self.source_name, self.format_name), contextlib.closing(batches):
            for records, release_pages in batches:
                step = max_row_count or compute_batch_length(len(records), records.nbytes)
                for rows in split_range(len(records), step):
                    yield records.column(0)[rows]
                    release_pages()
                del records  # Free this batch before the next is decoded.


@contextlib.contextmanager
def translate_errors(source_name: str, format_name: str) -> Iterator[None]:
    """Raise pyarrow's decoding errors as InputError. System errors, which have an errno, pass."""
    try:
        yield
    except (pa.ArrowInvalid, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise InputError(f"{source_name} is a damaged {format_name} file: {error}") from None


class _Cursor:
    """A task's position in its one open fragment, so that no row group is decoded twice."""

    fragment: Fragment | None = None
    batches: Generator[Batch]
    batch = Batch(())
    start_row = 0

    def close(self) -> None:
        if self.fragment is not None:
            self.batches.close()
        self.fragment, self.batch = None, Batch(())

    def seek(
        self, fragment: Fragment, row: int, row_count_hint: int, buffer_pool: BufferPool
    ) -> None:
        """Make `batch` the batch of `fragment` that contains `row`."""
        start_row, stop_row = fragment.find_start_row(row), self.start_row + len(self.batch.records)
        if self.fragment is not fragment or row < self.start_row or stop_row < start_row:
            if self.fragment is None:
                buffer_pool.callback(self.close)
            self.close()
            self.fragment, self.start_row = fragment, start_row
            self.batches = fragment.read_batches(start_row, row_count_hint)
        while self.start_row + len(self.batch.records) <= row:
            self.start_row += len(self.batch.records)
            self.batch = Batch(())  # Free this batch before the next is decoded.
            source_name = f"{fragment.source_name} (near row {self.start_row})"
            try:
                with translate_errors(source_name, fragment.format_name):
                    self.batch = next(self.batches)
            except StopIteration:
                raise create_truncated_error(fragment.source_name) from None
            except Exception:
                self.close()  # A retry must reopen the fragment.
                raise


class ArrowSource(TableSource):
    """The numeric `columns` of a fragment, or its one embedding column, as a matrix."""

    def __init__(
        self, fragment: Fragment, columns: Sequence[Column], all_columns: Sequence[Column]
    ) -> None:
        self._fragment = fragment.select_columns([column.column_index for column in columns])
        self._names, self._cell_shape = [column.name for column in columns], columns[0].shape
        suffix = f":/{columns[0].name}" if self._cell_shape else ""
        self.source_name = fragment.source_name + suffix
        self.locations, self.content = fragment.locations, self._fragment.content
        self.shape = (fragment.row_offsets[-1], len(columns) * math.prod(self._cell_shape))
        self.stored_dtype = np.result_type(*{column.dtype for column in columns})
        is_float = self.stored_dtype.kind == "f"  # float16 holds NaN, and is cast faster later
        self.dtype = self.stored_dtype if is_float else promote_for_nan(self.stored_dtype)
        self.fortran = not self._cell_shape
        self._indices_by_name = {column.name: column.column_index for column in all_columns}
        # Nulls can change the type of these in one partition, and so whether they are features.
        self._optional_names = {
            column.name
            for column in all_columns
            if pa.null() == column.stored_type
            or (column.is_scalar and is_identifier_name(column.name))
        }

    @property
    def batch_row_count(self) -> int:
        return max(1 if self._cell_shape else 1024, _BATCH_VALUE_COUNT // max(1, self.shape[1]))

    @property
    def tile_shape(self) -> Shape:
        """The row count and column count that are converted and copied at a time."""
        if self._cell_shape:
            return self.batch_row_count, self.shape[1]
        return _TILE_ROW_COUNT, self._fragment.max_tile_columns or self.shape[1]

    def reorder_columns_like(self, first: Source) -> Source:
        if not isinstance(first, ArrowSource) or self.content is not None:
            return self
        arranged = copy.copy(self)
        arranged._names, arranged.shape = first._names, (self.shape[0], first.shape[1])
        if first._names == self._names:
            # A partition whose embeddings are all null has no cell shape.
            arranged._cell_shape = first._cell_shape
            return arranged if first._cell_shape and not self.shape[1] else self
        differing = set(first._names) ^ set(self._names)
        if self._cell_shape or first._cell_shape or not differing <= self._optional_names:
            return self
        indices = [self._indices_by_name[name] for name in first._names]
        arranged._fragment = self._fragment.select_columns(indices)
        if differing:
            arranged.dtype = np.result_type(self.dtype, first.dtype)
        return arranged

    def take_columns(self, indices: Array) -> Source | None:
        if self._cell_shape or self.content is not None:
            return None
        taken, stored_indices = copy.copy(self), self._fragment.column_indices
        taken._fragment = self._fragment.select_columns([stored_indices[i] for i in indices])
        taken._names, taken.shape = [self._names[i] for i in indices], (self.shape[0], len(indices))
        return taken

    def _copy_rows(self, cursor: _Cursor, start_row: int, columns: slice, out: Array) -> int:
        """Copy at most one tile's rows of the current batch to `out`, and return their count."""
        records, release_pages = cursor.batch
        records = records.slice(start_row - cursor.start_row, min(len(out), self.tile_shape[0]))
        out = out[: len(records)]
        if self._cell_shape:
            rows = np.arange(start_row, start_row + len(records))
            matrix = convert_embeddings(records.column(0), self._cell_shape, rows, self.source_name)
            out[...] = matrix[:, columns]
            release_pages()
            return len(out)
        for tile_columns in split_range(out.shape[1], self.tile_shape[1]):
            for index in range(tile_columns.start, tile_columns.stop):
                out[:, index] = convert_numbers(records.column(columns.start + index))
            release_pages()
        return len(out)

    def read_into(self, rows: slice, columns: slice, out: Array, buffer_pool: BufferPool) -> None:
        cursor, row = buffer_pool.get_cursor(_Cursor), rows.start
        while row < rows.stop:
            cursor.seek(self._fragment, row, self.batch_row_count, buffer_pool)
            row += self._copy_rows(cursor, row, columns, out[row - rows.start :])

    def get_sequential_length(self, axis: int) -> int:
        if axis != ROWS or self._fragment.is_seekable:
            return 1
        return int(np.diff(self._fragment.row_offsets).max(initial=1))

    def find_chunk_start(self, axis: int, position: int) -> int:
        return self._fragment.find_start_row(position) if axis == ROWS else position

    def estimate_read_seconds(self, extent: Shape) -> float:
        reads_all_columns = self._cell_shape or not self._fragment.is_seekable
        value_count = extent[0] * (self.shape[1] if reads_all_columns else extent[1])
        return 2e-4 + 5e-6 * len(self._names) + value_count * self._fragment.value_seconds

    def estimate_buffer_bytes(self, extent: Shape) -> int:
        """Allow for one copy each to convert a tile to floats, fill its nulls and transpose it."""
        tile_bytes = 3 * FLOAT64.itemsize * max(_BATCH_VALUE_COUNT, self.shape[1])
        return tile_bytes + self._fragment.estimate_buffer_bytes(self)
