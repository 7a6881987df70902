"""Parquet outputs. The record is in the file's key-value metadata."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from streampca.basics import Array
from streampca.readers.labels import Coordinate, format_names
from streampca.readers.labels.batches import find_common_dtype
from streampca.readers.labels.times import TIME_ZONE, decode_to_variable, is_time
from streampca.writers.additions import RECORD, Inventory
from streampca.writers.base import OutputContents
from streampca.writers.formats.tables import (
    Column,
    TableWriter,
    build_native_column,
    build_text_column,
)
from streampca.writers.object_paths import OutputPath

_ROW_GROUP_BYTES = 8 << 20


def _decode_times(label: Coordinate, row_count: int) -> Iterator[Array]:
    batches = label.iterate_checked_batches(row_count)
    return (decode_to_variable(["time"], batch, label.attrs).values for batch in batches)


def _iter_row_groups(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    group, group_bytes = [], 0
    for batch in batches:
        group.append(batch)
        if (group_bytes := group_bytes + batch.nbytes) >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(group)
            group, group_bytes = [], 0
    if group:
        yield pa.Table.from_batches(group)


class _ParquetWriter(TableWriter):
    def build_label_column(self, label: Coordinate, row_count: int) -> Column:
        if not is_time(label.attrs):
            return build_native_column(label, row_count)
        if (dtype := find_common_dtype(_decode_times(label, row_count))).kind not in "Mm":
            return build_text_column(label, row_count)  # Parquet has only the standard calendar.
        arrow_type = pa.from_numpy_dtype(dtype)
        if TIME_ZONE in label.attrs:
            arrow_type = pa.timestamp(arrow_type.unit, "UTC")
        batches = _decode_times(label, row_count)
        return (pa.array(times.astype(dtype), arrow_type) for times in batches)

    def write_batches(
        self, path: Path, batches: Iterator[pa.RecordBatch], contents: OutputContents
    ) -> None:
        first_batch = next(batches)
        record = contents.record | {"columns": first_batch.schema.names}
        record["rows"] = next(iter(contents.arrays.values())).shape[0]
        label_names = [name for name in first_batch.schema.names if name in contents.labels]
        # Scores neither repeat nor compress, and encoding them would dominate the time.
        with pq.ParquetWriter(
            path,
            first_batch.schema.with_metadata({RECORD: json.dumps(record)}),
            use_dictionary=label_names,
            write_statistics=label_names,
            compression=dict.fromkeys(label_names, "snappy"),
        ) as writer:
            for group in _iter_row_groups(itertools.chain([first_batch], batches)):
                writer.write_table(group)

    def read_inventory(self, path: OutputPath) -> Inventory:
        with path.open("rb") as file:
            metadata = pq.read_metadata(file)
        inventory = Inventory(json.loads((metadata.metadata or {})[RECORD.encode()]))
        names = metadata.schema.to_arrow_schema().names
        if added_names := [name for name in names if name not in inventory.record["columns"]]:
            inventory.additions.append(f"the columns {format_names(added_names)}")
        if metadata.num_rows != inventory.record["rows"]:
            inventory.additions.append("a changed row count")
        return inventory


WRITER = _ParquetWriter()
