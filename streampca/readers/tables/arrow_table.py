"""The `Table` of a fragment: its Arrow schema, its pandas metadata and its Hive partition keys."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import unquote

import numpy as np

from streampca.basics import Array, get_length, split_range
from streampca.errors import InputError
from streampca.readers.arrays.library import MemoryReader
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import TEXT, concatenate_batches, split_batches
from streampca.readers.tables import SAMPLE, Column, Table
from streampca.readers.tables.arrow_columns import convert_labels, convert_numbers, describe_column
from streampca.readers.tables.fragments import ArrowSource, Fragment
from streampca.tuning import get_tuning

if TYPE_CHECKING:
    import pyarrow as pa

_INSPECTED_ROW_COUNT = 64
_PARTITION_KEY = re.compile(r"([^/=]+)=(?:__HIVE_DEFAULT_PARTITION__|([^/]*))/")
_INTEGER = re.compile(r"-?[0-9]{1,18}")


def _repeat_label(value: str, row_count: int) -> Iterator[Array]:
    label = np.array(int(value)) if _INTEGER.fullmatch(value) else np.array(value, TEXT)
    return (
        label.repeat(get_length(rows))
        for rows in split_range(row_count, get_tuning().max_batch_label_count)
    )


def _expand_range(labels: range) -> Iterator[Array]:
    for rows in split_range(len(labels), get_tuning().max_batch_label_count):
        yield np.arange(labels[rows].start, labels[rows].stop, labels.step)


class ArrowTable(Table):
    def __init__(self, fragment: Fragment) -> None:
        self._fragment, schema = fragment, fragment.schema
        self.source_name, self.row_count = fragment.source_name, fragment.row_offsets[-1]
        self.in_memory, name_counts = not fragment.locations, Counter(schema.names)
        if not self.in_memory and (repeated := [n for n in name_counts if name_counts[n] > 1]):
            raise InputError(
                f"{self.source_name} has several columns named {repeated[0]}. Rename them."
            )
        self._saved_indexes = (schema.pandas_metadata or {}).get("index_columns", ())
        path = "" if self.in_memory else fragment.locations[0].path.partition("?")[0]
        keys = {unquote(key): unquote(value) for key, value in _PARTITION_KEY.findall(path)}
        self._partition_keys = {key: keys[key] for key in keys if key not in name_counts}
        read = partial(fragment.read_column, max_row_count=_INSPECTED_ROW_COUNT)
        self.columns = [
            describe_column(index, field, read(index), is_index=field.name in self._saved_indexes)
            for index, field in enumerate(schema)
        ] + [
            Column(index, key, "partition key")
            for index, key in enumerate(self._partition_keys, len(schema))
        ]

    def _read_column(self, column: Column, convert: Callable[[pa.Array], Array]) -> Iterator[Array]:
        for values in self._fragment.read_column(column.column_index):
            yield from split_batches(convert(values))

    def get_numeric_columns(self) -> list[Column]:
        """Exclude a file's saved index. Stored models have an in-memory table's as a feature."""
        return [c for c in super().get_numeric_columns() if self.in_memory or not c.is_index]

    def open_columns(self, columns: Sequence[Column]) -> ArrowSource:
        return ArrowSource(self._fragment, columns, self.columns)

    def open_vector(self, column: Column) -> MemoryReader:
        values = concatenate_batches(self._read_column(column, convert_numbers))
        return MemoryReader(f"{self.source_name}:/{column.name}", values)

    def get_labels(self, column: Column) -> Coordinate:
        if (value := self._partition_keys.get(column.name)) is not None:
            return Coordinate.from_batches([SAMPLE], partial(_repeat_label, value, self.row_count))
        convert = partial(convert_labels, self._fragment.schema.field(column.column_index))
        return Coordinate.from_batches([SAMPLE], partial(self._read_column, column, convert))

    def get_index(self) -> Coordinate | None:
        """pandas saves a RangeIndex as metadata only. An unnamed 0, 1, 2, … is not a label."""
        for saved in self._saved_indexes:
            if isinstance(saved, dict) and saved.get("kind") == "range":
                labels = range(saved["start"], saved["stop"], saved["step"])
                is_default = labels == range(self.row_count) and saved["name"] is None
                # A slice of a table keeps the metadata of the whole table.
                if len(labels) == self.row_count and not is_default:
                    return Coordinate.from_batches([SAMPLE], partial(_expand_range, labels))
        return super().get_index()
