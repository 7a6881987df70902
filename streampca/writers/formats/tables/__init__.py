"""Table outputs: one row for each item, with its labels and then its values.

A table cannot be written out of order. The staged file therefore holds only the raw values, and
`finalize` streams them into the table with their labels.
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from streampca.basics import Array, get_length, split_range
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import TEXT, as_dtype, find_common_dtype
from streampca.readers.labels.times import format_labels
from streampca.readers.stored_batches import split_by_bytes
from streampca.writers.base import (
    COMPONENT_NAMES,
    FileRowWriter,
    OutputContents,
    OutputLayout,
    Writer,
)

_BATCH_BYTES = 4 << 20
# The first Arrow array loads pandas and Arrow's allocator. Do so before the budget is planned.
pa.array(np.zeros(1)).cast(pa.float32())

type Column = Iterator[pa.Array]
"""Arrow arrays of one type, which together have one value for each row."""


def build_text_column(label: Coordinate, row_count: int) -> Column:
    """Return `label` as strings, with times formatted."""
    batches = split_by_bytes(label.iterate_checked_batches(row_count))
    return (pa.array(format_labels(batch, label.attrs), pa.string()) for batch in batches)


def build_native_column(label: Coordinate, row_count: int) -> Column:
    """Return `label`, which is not a time, in the common type of its values."""
    if (dtype := find_common_dtype(label.iterate_batches())) == TEXT:
        return build_text_column(label, row_count)
    dtype = dtype.newbyteorder("=")
    return (pa.array(as_dtype(batch, dtype)) for batch in label.iterate_checked_batches(row_count))


def _zip_columns(columns: list[Column]) -> Iterator[list[pa.Array]]:
    """Yield lists of equally long arrays, one from each of the `columns`."""
    pending: list[pa.Array] = [()] * len(columns)
    while True:
        for index, column in enumerate(columns):
            while pending[index] is not None and not len(pending[index]):
                pending[index] = next(column, None)
        if any(array is None for array in pending):
            return
        count = min(map(len, pending))
        yield [array[:count] for array in pending]
        pending = [array[count:] for array in pending]


class TableWriter(Writer):
    layout = OutputLayout.TABLE

    @abstractmethod
    def build_label_column(self, label: Coordinate, row_count: int) -> Column: ...

    @abstractmethod
    def write_batches(
        self, path: Path, batches: Iterator[pa.RecordBatch], contents: OutputContents
    ) -> None:
        """Write the Arrow record `batches`, of which there is at least one."""

    def create_output(self, path: Path, contents: OutputContents) -> None:
        with path.open("wb") as file:
            file.truncate(contents.array_bytes)

    def get_row_writer(self, path: Path, name: str, contents: OutputContents) -> FileRowWriter:
        preceding_names = itertools.takewhile(name.__ne__, contents.arrays)
        offset = sum(contents.arrays[each].nbytes for each in preceding_names)
        return FileRowWriter(str(path), contents.arrays[name].dtype, offset)

    def _read_columns(
        self, path: Path, name: str, contents: OutputContents, row_range: slice
    ) -> Array:
        """Return `row_range` of the staged array `name`, transposed to contiguous columns."""
        row_writer = self.get_row_writer(path, name, contents)
        width = math.prod(contents.arrays[name].shape[1:])
        offset = row_writer.offset + row_range.start * width * row_writer.dtype.itemsize
        values = np.fromfile(path, row_writer.dtype, get_length(row_range) * width, offset=offset)
        return np.ascontiguousarray(values.reshape(-1, width).T)

    def _iter_batches(
        self, staged_path: Path, contents: OutputContents
    ) -> Iterator[pa.RecordBatch]:
        main_name, *other_names = contents.arrays
        (dim, _), (row_count, _) = contents.arrays[main_name].dims, contents.arrays[main_name].shape
        labels = {name: label for name, label in contents.labels.items() if label.dims == (dim,)}
        names = [*labels, *contents.labels[COMPONENT_NAMES].values.tolist(), *other_names]
        batch_rows, start = max(1, _BATCH_BYTES * row_count // contents.array_bytes), 0
        label_columns = [self.build_label_column(label, row_count) for label in labels.values()]
        for label_arrays in _zip_columns(label_columns):
            for batch in split_range(len(label_arrays[0]), batch_rows):
                row_range = slice(start, start := start + get_length(batch))
                value_arrays = [
                    pa.array(column)
                    for name in contents.arrays
                    for column in self._read_columns(staged_path, name, contents, row_range)
                ]
                yield pa.record_batch([each[batch] for each in label_arrays] + value_arrays, names)

    def finalize(self, staged_path: Path, contents: OutputContents) -> Path:
        (directory := staged_path.parent / "table").mkdir(exist_ok=True)
        path = directory / staged_path.name
        self.write_batches(path, self._iter_batches(staged_path, contents), contents)
        return path
