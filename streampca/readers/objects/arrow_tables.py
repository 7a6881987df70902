"""Catalogs of objects that hold Arrow columns: pyarrow's, polars' and Hugging Face datasets'."""

from collections.abc import Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from streampca.readers.catalog import Catalog
from streampca.readers.filesystems.temporary import MappedFile, open_temporary_file
from streampca.readers.formats.arrow import ArrowFile
from streampca.readers.objects.arrays import create_array_catalog
from streampca.readers.tables import build_table_catalog
from streampca.readers.tables.arrow_table import ArrowTable
from streampca.readers.tables.fragments import Batch, Fragment

if TYPE_CHECKING:
    import polars as pl


class _MemoryFragment(Fragment):
    def __init__(self, source_name: str, table: pa.Table) -> None:
        self.source_name, self.content, self.schema = source_name, table, table.schema
        self.row_offsets = [0, len(table)]

    def select_columns(self, indices: Sequence[int]) -> Self:
        """Drop the other columns, so that they are not pickled for a cluster's workers."""
        return type(self)(self.source_name, self.content.select(indices))

    def read_batches(self, start_row: int, row_count_hint: int | None) -> Generator[Batch]:
        yield from map(Batch, self.content.slice(start_row).to_reader())


def wrap_arrow_table(source_name: str, table: pa.Table) -> ArrowTable:
    return ArrowTable(_MemoryFragment(source_name, table))


def _build_series_catalog(series: object, values: pa.Array | pa.ChunkedArray) -> Catalog:
    """Read `series` as a table if its Arrow `values` are embeddings, and otherwise as an array."""
    table = wrap_arrow_table("The series", pa.table({getattr(series, "name", "") or "0": values}))
    return build_table_catalog(table) if table.columns[0].shape else create_array_catalog(series)


def _materialize_tables(source_name: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> Catalog:
    """Write computed `tables` to a temporary file, so that every pass reads the same rows."""
    with open_temporary_file(source_name) as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for table in tables:
                writer.write_table(table)
        return build_table_catalog(ArrowTable(ArrowFile(source_name, MappedFile(file))))


def create_arrow_catalog(data: pa.Table | pa.RecordBatch | pa.Array | pa.ChunkedArray) -> Catalog:
    if isinstance(data, pa.Table | pa.RecordBatch):
        return build_table_catalog(wrap_arrow_table("The table", pa.table(data)))
    is_series = isinstance(data, pa.Array | pa.ChunkedArray)
    return _build_series_catalog(data, data) if is_series else create_array_catalog(data)


def create_polars_catalog(data: pl.DataFrame | pl.LazyFrame | pl.Series) -> Catalog:
    import polars as pl

    if isinstance(data, pl.DataFrame):
        return build_table_catalog(wrap_arrow_table("The frame", data.to_arrow()))
    if isinstance(data, pl.Series):
        return _build_series_catalog(data, data.to_arrow())
    if not isinstance(data, pl.LazyFrame):
        return create_array_catalog(data)
    schema = data.collect_schema().to_frame().to_arrow().schema
    frames = data.collect_batches(engine="streaming")
    return _materialize_tables("The frame", schema, (frame.to_arrow() for frame in frames))


def create_hugging_face_catalog(data: Any) -> Catalog:
    data = data.with_format("arrow", columns=data.format["columns"])
    if data._indices is None:
        return build_table_catalog(wrap_arrow_table("The dataset", data[:]))
    # `shuffle`, `select` and `filter` only store row indices into the original table.
    return _materialize_tables("The dataset", data[:0].schema, data.iter(batch_size=1000))
