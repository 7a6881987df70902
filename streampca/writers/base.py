"""The interface of an output format.

A writer first creates a staged output with all metadata and labels. Tasks then write any rows in
any order, and the writer finalizes it.
"""

import contextlib
import enum
import fcntl
import itertools
import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from streampca.basics import Array, DType
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import as_dtype, find_common_dtype
from streampca.readers.stored_batches import split_by_bytes
from streampca.writers.additions import RECORD, RECORD_READ_ERRORS, Inventory
from streampca.writers.object_paths import OutputPath
from streampca.writers.workspace import fsync_path, start_writeback, translate_write_errors

type Record = dict[str, Any]
"""The JSON metadata by which streampca recognizes its own outputs."""
COMPONENT_NAMES = "component_name"
"""The coordinate with the labels PC1, PC2, …, which are a table's column names."""
MASK_SUFFIX = "/mask"
"""Appended to a nullable column's name, it names the column that is True at missing values."""


class OutputLayout(enum.Enum):
    """The structure of the `OutputContents` that a format stores."""

    SINGLE_ARRAY = enum.auto()
    ARRAYS = enum.auto()
    TABLE = enum.auto()
    """The first axis of every array indexes the rows, and each label along it is a column."""
    ANNDATA = enum.auto()


class ArraySpec(NamedTuple):
    """The specification of an array whose values are written after the output is created."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: DType
    attrs: Mapping[str, object] = MappingProxyType({})
    coordinate_names: tuple[str, ...] | None = None
    """The labels that may apply to the array (default: all)."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class OutputContents:
    """Everything in an output except the values of its `arrays`."""

    arrays: Mapping[str, ArraySpec]
    """The main array is first."""
    labels: Mapping[str, Coordinate]
    metadata: Record = field(default_factory=dict)
    label_sizes: Mapping[str, int] = field(default_factory=dict)
    """The sizes of dimensions that only labels have, such as the vertices of cell bounds."""
    has_main_array: bool = True
    """False if the arrays are several variables, of which none is a reader's default."""
    unlimited_dim: str | None = None
    """The record dimension of a NetCDF file."""

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {d: n for a in self.arrays.values() for d, n in zip(a.dims, a.shape, strict=True)}
        return {**sizes, **self.label_sizes}

    @property
    def array_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.arrays.values())

    @property
    def record(self) -> Record:
        """`metadata`, plus the names and shapes by which later additions are detected."""
        attributes = {name: list(self.get_array_attrs(name)) for name in self.arrays}
        attributes |= {name: list(label.attrs) for name, label in self.labels.items()}
        return {
            **self.metadata,
            "arrays": list({**self.arrays, **self.labels, **self.sizes}),
            "shapes": {name: list(spec.shape) for name, spec in self.arrays.items()},
            "attributes": {name: names for name, names in attributes.items() if names},
        }

    @property
    def root_attrs(self) -> dict[str, str]:
        """The record, and the main array's name in the NeXus attribute `signal`."""
        signal = {"signal": next(iter(self.arrays))} if self.has_main_array else {}
        return {RECORD: json.dumps(self.record), **signal}

    def get_column_ranges(self, row_count: int) -> dict[str, slice]:
        """Return each array's columns in the matrix of `row_count` rows that holds all arrays."""
        widths = (math.prod(spec.shape) // row_count for spec in self.arrays.values())
        bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
        return dict(zip(self.arrays, itertools.starmap(slice, bounds), strict=True))

    def read_labels(self, name: str) -> tuple[ArraySpec, Iterator[Array]]:
        """Return the array specification of the label `name`, and its values in batches."""
        label = self.labels[name]
        shape = tuple(self.sizes[dim] for dim in label.dims)
        dtype = find_common_dtype(label.iterate_batches())
        batches = (as_dtype(b, dtype) for b in label.iterate_checked_batches(math.prod(shape)))
        return ArraySpec(label.dims, shape, dtype), split_by_bytes(batches)

    def get_array_attrs(self, name: str) -> dict[str, object]:
        """Return the attributes of array `name`, with CF's list of its auxiliary coordinates."""
        spec, sizes = self.arrays[name], self.sizes
        coordinates = " ".join(
            each
            for each in (self.labels if spec.coordinate_names is None else spec.coordinate_names)
            if each not in sizes and set(self.labels[each].dims) <= set(spec.dims)
        )
        return {**spec.attrs, "coordinates": coordinates} if coordinates else dict(spec.attrs)


class RowWriter(Protocol):
    """Writes one array's rows, in any order and idempotently. It is pickled for workers."""

    @property
    def dtype(self) -> DType: ...

    @property
    def buffer_bytes(self) -> int:
        """The maximum that one task buffers in memory."""

    def write_rows(self, first_row: int, values: Array) -> None:
        """Write the rows of `values`, starting at `first_row`."""

    def flush(self, row_range: slice, row_size: int) -> None:
        """Make `row_range` durable before a checkpoint counts it. `row_size` is in values."""


@dataclass(frozen=True)
class FileRowWriter:
    """A `RowWriter` for an uncompressed, C-ordered array at byte `offset` of a local file."""

    path: str
    dtype: DType
    offset: int = 0

    buffer_bytes = 0

    def iter_extents(self, start: int, stop: int) -> Iterator[tuple[str, int, int]]:
        """Yield (path, byte offset, value count) for each contiguous run of values[start:stop]."""
        yield self.path, self.offset + start * self.dtype.itemsize, stop - start

    def open_file(self, path: str) -> int:
        return os.open(path, os.O_WRONLY)

    def write_rows(self, first_row: int, values: Array) -> None:
        start = first_row * math.prod(values.shape[1:])
        data = np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8).data
        for path, offset, count in self.iter_extents(start, start + values.size):
            byte_count = count * self.dtype.itemsize
            extent, data = data[:byte_count], data[byte_count:]
            with translate_write_errors(path), contextlib.ExitStack() as stack:
                stack.callback(os.close, descriptor := self.open_file(path))
                with contextlib.suppress(OSError):  # NFS isolates writers only in locked ranges.
                    fcntl.lockf(descriptor, fcntl.LOCK_EX, len(extent), offset)
                while extent:
                    written_bytes = os.pwrite(descriptor, extent, offset)
                    extent, offset = extent[written_bytes:], offset + written_bytes
                start_writeback(descriptor, offset - byte_count, byte_count)

    def flush(self, row_range: slice, row_size: int) -> None:
        for path, _, _ in self.iter_extents(row_range.start * row_size, row_range.stop * row_size):
            with translate_write_errors(path), contextlib.suppress(FileNotFoundError):
                fsync_path(path)


class Chunk(NamedTuple):
    """The values[start:stop] of an array that is flattened in C order."""

    start: int
    stop: int
    file: str | None
    """Its path in the output, if the format stores each chunk as a file."""


@dataclass(frozen=True)
class Chunking:
    """A partition of an array's `value_count` values into chunks that are one upload each."""

    value_count: int
    chunk_size: int

    def find_chunk(self, index: int) -> Chunk:
        """Return the chunk that contains the value at the flat `index`."""
        start = index - index % self.chunk_size
        return Chunk(start, min(start + self.chunk_size, self.value_count), None)

    def iter_chunks(self) -> Iterator[Chunk]:
        index = 0
        while index < self.value_count:
            yield (chunk := self.find_chunk(index))
            index = chunk.stop


class Writer(ABC):
    layout = OutputLayout.ARRAYS
    has_chunk_files = False
    """Whether each chunk of `get_chunking` is a separate file."""

    @abstractmethod
    def create_output(self, path: Path, contents: OutputContents) -> None:
        """Create the output at `path`, with everything but the values of `contents.arrays`."""

    @abstractmethod
    def get_row_writer(self, path: Path, name: str, contents: OutputContents) -> RowWriter:
        """Return the row writer for the array `name` of the output at `path`."""

    def get_chunking(self, name: str, contents: OutputContents, max_bytes: int) -> Chunking:
        """Return the chunks, of at most `max_bytes`, in which array `name` is uploaded."""
        spec = contents.arrays[name]
        value_count = math.prod(spec.shape)
        return Chunking(value_count, min(value_count, max_bytes // spec.dtype.itemsize))

    def finalize(self, staged_path: Path, contents: OutputContents) -> Path:
        """Return the finished output, whose whole parent directory is then published."""
        return staged_path

    def get_sidecar_path(self, path: OutputPath) -> OutputPath | None:
        """Return the file beside `path` that holds its record, if the format needs one."""
        return None

    def read_record(self, path: OutputPath) -> Record:
        """Return the record of the output at `path`, or raise one of `RECORD_READ_ERRORS`."""
        return dict(self.read_inventory(path).record)

    @abstractmethod
    def read_inventory(self, path: OutputPath) -> Inventory:
        """Return what the output at `path` contains now."""


def read_record_of_kind(
    writer: Writer, path: OutputPath, *, kinds: tuple[str, ...]
) -> Record | None:
    """Return the record at `path`, or None unless it is an output of one of the `kinds`."""
    try:
        record = writer.read_record(path)
        return record if record["arrays"] and record["kind"] in kinds else None
    except RECORD_READ_ERRORS:
        return None
