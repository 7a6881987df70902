"""Arrow IPC files and streams, and Feather files."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

import pyarrow as pa

from streampca.basics import ROWS
from streampca.errors import InputError
from streampca.readers.catalog import Catalog
from streampca.readers.filesystems.base import Location
from streampca.readers.filesystems.temporary import MappedFile
from streampca.readers.formats.arrow.messages import FILE_MAGIC, BatchHeader, scan_headers
from streampca.readers.tables import build_table_catalog
from streampca.readers.tables.arrow_table import ArrowTable
from streampca.readers.tables.fragments import ArrowSource, Batch, Fragment, translate_errors

_FEATHER_V1_MAGIC = b"FEA1"
_LARGE_BATCH_BYTES = 16 << 20
_PAGE_FAULT_BYTES = 2 << 20
"""With huge pages, reading one byte of a mapped file makes this many bytes resident."""


def _read_feather_v1(file: pa.NativeFile) -> pa.Table:
    """Return the table in a mapped `file`, without a copy."""
    from pyarrow import feather

    return feather.read_table(file, use_threads=False)


class ArrowFile(Fragment):
    """It is seekable if it is local and uncompressed, because it is then read from its mapping."""

    def __init__(self, source_name: str, origin: Location | MappedFile) -> None:
        self.source_name, self._origin = source_name, origin
        self.locations = (origin,) if isinstance(origin, Location) else ()
        is_remote = any(location.files.remote for location in self.locations)
        self._headers: list[BatchHeader] = []
        with self._open_file() as (file, release_pages):
            magic = file.read(len(FILE_MAGIC))
            self._has_footer, self._is_v1 = magic == FILE_MAGIC, magic[:4] == _FEATHER_V1_MAGIC
            if self._is_v1 and is_remote:
                raise InputError(f"{source_name} is a Feather v1 file. Copy it to a local disk.")
            if self._is_v1:
                self.schema = (table := _read_feather_v1(file)).schema
                self._headers.append(BatchHeader(0, len(table), file.size()))
            else:
                self.schema = self._open_reader(file, []).schema
                for header in filter(None, scan_headers(file, source_name, self._has_footer)):
                    self._headers.append(header)
                    release_pages()
        self.row_offsets = [0, *itertools.accumulate(h.row_count for h in self._headers)]
        self.max_group_bytes = max((header.body_bytes for header in self._headers), default=0)
        self.is_seekable = not is_remote and not any(h.is_compressed for h in self._headers)
        if not self.is_seekable:
            self.value_seconds = 3e-9
        elif self.max_group_bytes > _LARGE_BATCH_BYTES:
            self.max_tile_columns = 4

    @contextlib.contextmanager
    def _open_file(self) -> Iterator[tuple[pa.NativeFile, Callable[[], None]]]:
        """Yield a pyarrow file and its `release_pages` function."""
        origin = self._origin
        if isinstance(origin, Location):
            with origin.files.open(origin.path) as handle:
                if origin.files.remote:
                    yield pa.PythonFile(handle, "r"), lambda: None
                    return
                origin = MappedFile(handle)
        try:
            yield pa.BufferReader(pa.py_buffer(origin.data)), origin.release
        finally:
            origin.release()

    def _open_reader(
        self, file: pa.NativeFile, indices: Sequence[int]
    ) -> pa.RecordBatchFileReader | pa.RecordBatchStreamReader:
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=list(indices))
        file.seek(0)
        return (pa.ipc.open_file if self._has_footer else pa.ipc.open_stream)(file, options=options)

    def _read_records(self, file: pa.NativeFile, first_index: int) -> Any:
        """Return the stored batches from `first_index`, which must be 0 for dictionary columns."""
        if self._is_v1:
            return _read_feather_v1(file).to_batches()
        # With `included_fields`, pyarrow copies the fields of a mapped file.
        reader = self._open_reader(file, [] if self.is_seekable else self.column_indices)
        if self._has_footer:
            return map(reader.get_batch, range(first_index, len(self._headers)))
        if 0 < first_index < len(self._headers):
            if file.tell() < self._headers[0].offset:
                reader.read_next_batch()  # This consumes the stream's initial dictionaries.
            file.seek(self._headers[first_index].offset)
        return reader

    def read_batches(self, start_row: int, row_count_hint: int | None) -> Generator[Batch]:
        first_index = self.find_group_index(start_row) if start_row else 0
        offset, indices = start_row - self.row_offsets[first_index], self.column_indices
        if not self.is_seekable:  # The reader returns the included fields in their stored order.
            ranks = {index: rank for rank, index in enumerate(sorted(set(indices)))}
            indices = [ranks[index] for index in indices]
        with self._open_file() as (file, release_pages):
            for records in self._read_records(file, first_index):
                records = records.select(indices)
                records.validate()  # A corrupt length could point outside the file.
                yield Batch(records.slice(offset) if offset else records, release_pages)
                offset = 0
                del records  # Free this batch before the next is decoded.

    def estimate_buffer_bytes(self, source: ArrowSource) -> int:
        if not self.is_seekable:
            extent = source.get_sequential_length(ROWS), source.shape[1]
            return self.max_group_bytes + source.estimate_block_bytes(extent)
        fault_count = 2 * min(source.tile_shape[1], len(self.column_indices))
        tile_bytes = source.estimate_block_bytes(source.tile_shape)
        resident_bytes = min(tile_bytes + fault_count * _PAGE_FAULT_BYTES, self.max_group_bytes)
        return resident_bytes + 2 * _PAGE_FAULT_BYTES


def open_catalog(location: Location) -> Catalog:
    with translate_errors(location.name, ArrowFile.format_name):
        fragment = ArrowFile(location.name, location)
    return build_table_catalog(ArrowTable(fragment))
