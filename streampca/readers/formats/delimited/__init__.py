"""CSV, TSV and other delimited text, which is parsed once and then read as a table."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.compute as pc

from streampca.basics import FLOAT64, Array, BufferPool, ceil_div, shift_range, split_range
from streampca.errors import InputError
from streampca.options import spelling
from streampca.options.read_options import ReadOptions, format_hint, parse_text_options
from streampca.readers.arrays.library import MemoryReader
from streampca.readers.catalog import Catalog
from streampca.readers.copies import SharedCopy
from streampca.readers.filesystems.base import Location
from streampca.readers.filesystems.layout_hashes import create_changed_error
from streampca.readers.formats.delimited.layout import FORMATTED_NUMBER
from streampca.readers.formats.delimited.parsing import CellCounts, ParsedTable, parse_table
from streampca.readers.labels import Coordinate, format_names
from streampca.readers.labels.batches import (
    TEXT,
    concatenate_batches,
    exceeds_float64_precision,
    split_batches,
)
from streampca.readers.source import Shape, Source, TableSource
from streampca.readers.tables import (
    FEATURE_COLUMNS,
    INDEX_HEADERS,
    SAMPLE,
    Column,
    Table,
    build_table_catalog,
    is_identifier_name,
)

_NUMERIC_COLUMNS = "numeric"
"""The name of the matrix that omits the columns with text among their numbers."""
_MAPPED_BYTES = 4 << 20
"""How much of the copy is read before its pages are released."""


def _read_rows(parsed: ParsedTable, rows: slice) -> Iterator[tuple[slice, Array]]:
    """Yield (range within `rows`, the numbers of all columns in that range)."""
    matrix = np.frombuffer(parsed.numbers.data, FLOAT64).reshape(-1, parsed.layout.column_count)
    step = ceil_div(_MAPPED_BYTES, matrix.shape[1] * FLOAT64.itemsize)
    for row_range in split_range(rows.stop - rows.start, step):
        yield row_range, matrix[shift_range(row_range, rows.start)]
        parsed.numbers.release()


class _TextSource(TableSource):
    def __init__(self, table: _TextTable, columns: Sequence[Column]) -> None:
        self.source_name, self.locations = table.source_name, (table.shared_copy.location,)
        self.shape, self._shared_copy = (table.row_count, len(columns)), table.shared_copy
        self.dtype = self.stored_dtype = FLOAT64
        self.selection = table.parsed.options.compute_digest()  # for the fingerprint
        self._indices = np.array([column.column_index for column in columns])
        self._names = [column.name for column in columns]
        # Whether these are features depends on the values that this file holds.
        self._optional_indices = {
            column.name: column.column_index
            for column in table.get_numeric_columns()
            if is_identifier_name(column.name) or not table.parsed.has_numbers[column.column_index]
        }

    def reorder_columns_like(self, first: Source) -> Source:
        if not isinstance(first, _TextSource) or first._names == self._names:
            return self
        indices = dict(zip(self._names, self._indices, strict=True))
        differing_names = indices.keys() ^ set(first._names)
        if len(indices) < len(self._names) or differing_names - self._optional_indices.keys():
            return self
        indices |= self._optional_indices
        arranged = copy.copy(self)
        arranged._names, arranged.shape = first._names, (self.shape[0], first.shape[1])
        arranged._indices = np.array([indices[name] for name in first._names])
        return arranged

    def read_into(self, rows: slice, columns: slice, out: Array, buffer_pool: BufferPool) -> None:
        if (parsed := self._shared_copy.get()).row_count != self.shape[0]:
            raise create_changed_error(self.source_name)
        indices = self._indices[columns]
        key = slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices
        for row_range, values in _read_rows(parsed, rows):
            out[row_range] = values[:, key]

    def estimate_read_seconds(self, extent: Shape) -> float:
        return 5e-5 + extent[0] * (self.shape[1] * 0.5e-9 + extent[1] * 1e-9)

    def estimate_buffer_bytes(self, extent: Shape) -> int:
        """Return the bytes of the mapped pages, their read-ahead and the gathered values."""
        return 3 * max(_MAPPED_BYTES, self.shape[1] * FLOAT64.itemsize)


class _TextTable(Table):
    in_memory = False

    def __init__(self, shared_copy: SharedCopy[ParsedTable], *, strict: bool = True) -> None:
        """With `strict`, a column of numbers that also has text is refused instead of omitted."""
        self.shared_copy, self.parsed, self._strict = shared_copy, shared_copy.get(), strict
        self.source_name, self.row_count = shared_copy.location.name, self.parsed.row_count
        self.columns: list[Column] = []
        self.mixed_columns: list[Column] = []
        names, is_index = self.parsed.layout.names, bool(self.parsed.layout.names)
        for index, name in enumerate(names or [""] * self.parsed.layout.column_count):
            counts = self.parsed.counts.get(index) or CellCounts()
            if not (name or counts.filled or self.parsed.has_numbers[index]):
                continue
            is_index = is_index and name in INDEX_HEADERS
            name = "index" if is_index and not self.columns else name or f"column_{index + 1}"
            is_whole = 0 < counts.integers == counts.filled
            is_text = counts.first_text or (is_whole and counts.zero_padded)
            dtype = None if is_text else np.dtype(np.int64) if is_whole else FLOAT64
            column = Column(index, name, "text" if is_text else "number", dtype, is_index=is_index)
            self.columns.append(column)
            is_mixed = counts.first_text and 2 * counts.numbers > counts.filled
            if is_mixed and not (is_index or is_identifier_name(name)):
                self.mixed_columns.append(column)

    def get_numeric_columns(self) -> list[Column]:
        """Omit the first index column. The others stay for `dataset: all` and earlier models."""
        columns = super().get_numeric_columns()
        return [c for c in columns if not (c.is_index and c is self.columns[0])]

    def check_features(self, labels: Column | None) -> None:
        column = next((column for column in self.mixed_columns if column is not labels), None)
        if column and self._strict:
            cell = str(self.parsed.counts[column.column_index].first_text)
            line = self.parsed.find_line(cell, column.column_index)
            advice = (
                f"Give decimal or {format_hint('thousands')}, and remove any units."
                if FORMATTED_NUMBER.match(cell)
                else f"Give {format_hint('na_values', cell)} if it is a missing value, or header "
                f"or skiprows=[{line - 1}] if the line is not a sample."
            )
            raise InputError(
                f"{self.source_name} has {cell!r} in line {line}, column {column.name}, which is "
                f"not a number with decimal={self.parsed.layout.decimal!r}. {advice} "
                "If the column is not a feature, give "
                f"{spelling.format_option('sample_labels', column.name)} or "
                f"{spelling.format_option('dataset', _NUMERIC_COLUMNS)}."
            )

    def get_notes(self, labels: Column | None) -> tuple[str, ...]:
        notes = list(self.parsed.layout.notes)
        if count := self.parsed.empty_row_count:
            notes.append(f"Skipped {spelling.format_count(count, 'empty row')}.")
        omitted = [c for c in self.columns if c.dtype is None and not c.is_index]
        if names := [column.name for column in omitted if column is not labels]:
            notes.append(f"Read as text, not as features: {format_names(names)}.")
        return tuple(notes)

    def open_columns(self, columns: Sequence[Column]) -> Source:
        return _TextSource(self, columns)

    def _read_numbers(self, column: Column) -> Iterator[Array]:
        for _, values in _read_rows(self.parsed, slice(0, self.row_count)):
            yield from split_batches(values[:, column.column_index].copy())

    def open_vector(self, column: Column) -> MemoryReader:
        values = concatenate_batches(self._read_numbers(column))
        return MemoryReader(f"{self.source_name}:/{column.name}", values)

    def _read_labels(self, column: Column) -> Iterator[Array]:
        """Yield label batches. Integers come from their text if stored, to keep all digits."""
        if column.dtype is not None and column.dtype.kind == "f":
            is_whole = all(
                np.isfinite(values).all()
                and not (values % 1).any()
                and not exceeds_float64_precision(values)
                for values in self._read_numbers(column)
            )
            for values in self._read_numbers(column):
                yield values.astype(np.int64 if is_whole else FLOAT64)
            return
        counts, text = self.parsed.counts[column.column_index], self.parsed.text
        fits_int64 = counts.integers == self.row_count and not counts.exceeds_int64
        is_whole = column.is_scalar and fits_int64
        for cells in text.read_column(text.schema.get_field_index(str(column.column_index))):
            labels = pc.replace_substring(cells, "\N{MINUS SIGN}", "-") if is_whole else cells
            yield labels.to_numpy(zero_copy_only=False).astype(np.int64 if is_whole else TEXT)

    def get_labels(self, column: Column) -> Coordinate:
        return Coordinate.from_batches([SAMPLE], partial(self._read_labels, column))

    def get_column_labels(self, columns: Sequence[Column]) -> Coordinate | None:
        return super().get_column_labels(columns) if self.parsed.layout.names else None


def open_catalog(location: Location, read_options: ReadOptions) -> Catalog:
    shared_copy = SharedCopy(location, parse_table, parse_text_options(read_options))
    catalog = build_table_catalog(table := _TextTable(shared_copy))
    if FEATURE_COLUMNS not in catalog.variables:
        table.check_features(None)
    elif table.mixed_columns:
        variables = build_table_catalog(_TextTable(shared_copy, strict=False)).variables
        numeric = replace(variables[FEATURE_COLUMNS], candidate=False, default=False)
        return replace(catalog, variables={**catalog.variables, _NUMERIC_COLUMNS: numeric})
    return catalog
