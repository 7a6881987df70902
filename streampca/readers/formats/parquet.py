"""Parquet files, decoded one record batch at a time."""

import contextlib
import itertools
from collections.abc import Generator, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from streampca.readers.catalog import Catalog
from streampca.readers.filesystems.base import Location
from streampca.readers.formats import PARQUET
from streampca.readers.labels.batches import compute_batch_length
from streampca.readers.tables import build_table_catalog
from streampca.readers.tables.arrow_table import ArrowTable
from streampca.readers.tables.fragments import ArrowSource, Batch, Fragment, translate_errors

_PAGE_BYTES = 3 << 20
"""One page as stored and as decoded, and its dictionary."""


@contextlib.contextmanager
def _open_file(location: Location) -> Iterator[pq.ParquetFile]:
    files, path, _ = location
    with files.open(path) if files.remote else pa.OSFile(path) as handle:
        # With `buffer_size`, a large row group is not read whole.
        yield pq.ParquetFile(
            handle, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
        )


def _get_label_batch_size(group: pq.RowGroupMetaData, name: str) -> int:
    chunks = map(group.column, range(group.num_columns))
    size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema == name)
    return compute_batch_length(group.num_rows, size)


class _ParquetFragment(Fragment):
    format_name = PARQUET.name
    is_seekable = False
    value_seconds = 8e-9

    def __init__(self, location: Location) -> None:
        self.source_name, self.locations = location.name, (location,)
        with translate_errors(location.name, self.format_name), _open_file(location) as file:
            self.schema, metadata = file.schema_arrow, file.metadata
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        self.row_offsets = [0, *itertools.accumulate(group.num_rows for group in groups)]
        self.max_group_bytes = max((group.total_byte_size for group in groups), default=0)

    def read_batches(self, start_row: int, row_count_hint: int | None) -> Generator[Batch]:
        names = [self.schema.field(index).name for index in self.column_indices]
        with _open_file(self.locations[0]) as file:
            # One iterator for each row group, because it retains the groups that it has finished.
            for index in range(self.find_group_index(start_row), len(self.row_offsets) - 1):
                group = file.metadata.row_group(index)
                size = row_count_hint or _get_label_batch_size(group, names[0])
                for records in file.iter_batches(size, [index], names, use_threads=False):
                    yield Batch(records.select(names))
                    del records  # Free this batch before the next is decoded.

    def estimate_buffer_bytes(self, source: ArrowSource) -> int:
        page_bytes = min(len(self.column_indices) * _PAGE_BYTES, 3 * self.max_group_bytes)
        return (24 << 20) + page_bytes + 40 * source.batch_row_count * source.shape[1]


def open_catalog(location: Location) -> Catalog:
    return build_table_catalog(ArrowTable(_ParquetFragment(location)))
