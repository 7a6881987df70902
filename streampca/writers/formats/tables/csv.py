"""CSV outputs. The format has no metadata, so the record is in a hidden sidecar file."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streampca.readers.labels import Coordinate
from streampca.readers.labels.times import is_time
from streampca.writers.additions import Inventory
from streampca.writers.base import OutputContents, Record
from streampca.writers.formats.tables import (
    Column,
    TableWriter,
    build_native_column,
    build_text_column,
)
from streampca.writers.object_paths import OutputPath

_FORMULA_PATTERN = r"(?s)^\s*[=+@-].|^[\t\r\n]"
_NUMBER_PATTERN = r"^\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_READ_BYTES = 1 << 20


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    is_formula = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA_PATTERN),
        pc.match_substring_regex(texts, _NUMBER_PATTERN),
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)


def _encode_column(column: pa.Array) -> pa.Array:
    """Escape formulas, and convert NaN to an empty field, which every reader takes as missing."""
    if pa.types.is_string(column.type):
        return _escape_formulas(column)
    if not pa.types.is_floating(column.type):
        return column
    values = column.cast(pa.float32()) if pa.types.is_float16(column.type) else column
    return pc.if_else(pc.is_nan(values), None, values)


def _compute_checksum(path: OutputPath) -> int:
    checksum = 0
    with path.open("rb") as file:
        while data := file.read(_READ_BYTES):
            checksum = zlib.crc32(data, checksum)
    return checksum


class _CSVWriter(TableWriter):
    def build_label_column(self, label: Coordinate, row_count: int) -> Column:
        build_column = build_text_column if is_time(label.attrs) else build_native_column
        return build_column(label, row_count)

    def write_batches(
        self, path: Path, batches: Iterator[pa.RecordBatch], contents: OutputContents
    ) -> None:
        with path.open("wb") as file:
            for index, batch in enumerate(batches):
                names = _escape_formulas(pa.array(batch.schema.names)).to_pylist()
                encoded = pa.record_batch(list(map(_encode_column, batch.columns)), names)
                options = pyarrow.csv.WriteOptions(include_header=index == 0)
                pyarrow.csv.write_csv(encoded, file, options)
        record = contents.record | {"crc32": _compute_checksum(path)}
        self.get_sidecar_path(path).write_bytes(json.dumps(record).encode())

    def get_sidecar_path(self, path: OutputPath) -> OutputPath:
        return path.parent / f".{path.name}.json"

    def read_record(self, path: OutputPath) -> Record:
        if not path.is_file():  # A sidecar can outlive its table.
            raise FileNotFoundError(path)
        return dict(json.loads(self.get_sidecar_path(path).read_bytes()))

    def read_inventory(self, path: OutputPath) -> Inventory:
        inventory = Inventory(self.read_record(path))
        if inventory.record["crc32"] != _compute_checksum(path):
            inventory.additions.append("edits to its text")
        return inventory


WRITER = _CSVWriter()
