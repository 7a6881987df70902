"""Parse a text table with pyarrow, a block at a time, into memory-mapped temporary files."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streampca.basics import Array
from streampca.errors import InputError
from streampca.options.read_options import TextOptions, format_hint
from streampca.options.spelling import format_count
from streampca.readers.filesystems.base import Location
from streampca.readers.filesystems.temporary import MappedFile, open_temporary_file
from streampca.readers.formats.arrow import ArrowFile
from streampca.readers.formats.delimited.layout import FORMATTED_NUMBER, Layout, infer_layout
from streampca.readers.formats.delimited.text import normalize_separator, read_blocks, split_rows
from streampca.tuning import get_tuning

_MAX_READER_COLUMN_COUNT = 1000
"""pyarrow's CSV reader takes about 20 µs and 10 kB for each column of each block."""
_BOOLEANS = {"1": ["TRUE", "True", "true"], "0": ["FALSE", "False", "false"]}
_TOTAL = re.compile(r"\b(totale?s?|totaal|sums?|summe|somme|suma|gesamt\w*)\b", re.IGNORECASE)


@dataclass
class CellCounts:
    """What a column in `MemoryLayout.text_columns` holds. Missing values are not counted."""

    filled: int = 0
    numbers: int = 0
    """It includes numbers in a format that does not parse, such as 5%."""
    integers: int = 0
    zero_padded: int = 0
    exceeds_int64: bool = False
    first_text: str | None = None


class ParsedTable:
    """`numbers` holds every cell as float64 or NaN, in C order. `text` holds the text columns."""

    def __init__(self, location: Location, options: TextOptions, layout: Layout) -> None:
        self.location, self.options, self.layout = location, options, layout
        self.row_count = self.empty_row_count = 0
        self.counts = {index: CellCounts() for index in layout.text_columns}
        self.has_numbers = np.zeros(layout.column_count, bool)
        self.late_text_columns: set[int] = set()
        self._schema = pa.schema((str(index), pa.string()) for index in self.counts)
        self._is_wide = layout.column_count > _MAX_READER_COLUMN_COUNT
        with (
            open_temporary_file(location.name) as file,
            open_temporary_file(location.name) as text_file,
        ):
            with pa.ipc.new_stream(text_file, self._schema) as writer:
                for numbers, texts in self._parse_blocks():
                    file.write(np.ascontiguousarray(numbers))
                    writer.write_table(pa.table(texts, schema=self._schema))
            self.numbers = MappedFile(file)
            self.text = ArrowFile(location.name, MappedFile(text_file))

    def _read_blocks(self) -> Iterator[tuple[int, str]]:
        length = get_tuning().parsed_character_count // (2 if self._is_wide else 1)
        return read_blocks(self.location, self.options, length, self.layout.start_line)

    def _parse_blocks(self) -> Iterator[tuple[Array, list[pa.Array]]]:
        """Yield the numbers and the text columns of each block, and update the statistics."""
        sums, last_row, last_line = np.zeros(self.layout.column_count), np.empty(0), ""
        for line_count, block in self._read_blocks():
            text, delimiter = normalize_separator(f"\n{block}", self.layout.sep)
            text, count = re.subn(rf'\n(?:[ \t{re.escape(delimiter)}]|"")+(?=\n|\Z)', "", text)
            self.empty_row_count += count
            if not text or text.isspace():
                continue
            if '"' in text and text.count('"') % 2:
                self._validate_rows(block, line_count)
            try:
                columns = self._read_columns(text, delimiter)
                numbers, texts = columns or self._read_cells(text, delimiter)
            except pa.ArrowInvalid:
                self._validate_rows(block, line_count)
                raise
            for (index, counts), cells in zip(self.counts.items(), texts, strict=True):
                numbers[:, index] = self._parse_text_column(cells, counts)
            if numeric_na_values := self.options.list_numeric_na_values(self.layout.decimal):
                numbers[np.isin(numbers, numeric_na_values)] = np.nan
            self.row_count += len(numbers)
            self.has_numbers |= ~np.isnan(numbers).all(axis=0)
            with np.errstate(all="ignore"):
                sums += numbers.sum(axis=0, where=np.isfinite(numbers))
            last_row, last_line = numbers[-1].copy(), text.rstrip().rpartition("\n")[2]
            yield numbers, texts
        if self.row_count > 2 and (word := _TOTAL.search(last_line)):
            is_sum = np.isclose(2 * last_row, sums, 0.01, 0)[np.nan_to_num(last_row) != 0]
            if 2 * is_sum.sum() > is_sum.size:
                raise InputError(
                    f"The last row of {self.location.name} says {word[0]!r}, and holds the sums "
                    f"of the others. Remove it, or give {format_hint('skiprows')}."
                )

    def _read_columns(self, text: str, delimiter: str) -> tuple[Array, list[pa.Array]] | None:
        """Parse with pyarrow's reader. Return None if the table is wide or the reader fails."""
        names = list(map(str, range(self.layout.column_count)))
        if not self._is_wide:
            with contextlib.suppress(pa.ArrowInvalid):
                table = pa.csv.read_csv(
                    pa.BufferReader(text.encode()),
                    pa.csv.ReadOptions(column_names=names, block_size=700_000),
                    pa.csv.ParseOptions(delimiter=delimiter, newlines_in_values='"' in text),
                    pa.csv.ConvertOptions(
                        check_utf8=False,
                        column_types=self._schema,
                        default_column_type=pa.float64(),
                        null_values=list(self.options.na_values),
                        decimal_point=self.layout.decimal,
                    ),
                    pa.system_memory_pool(),  # the default pool retains 30 MB for each thread
                )
                numbers = np.empty(table.shape, order="F")
                for index in set(range(len(names))) - self.counts.keys():
                    numbers[:, index] = table[index].to_numpy()
                texts = [table[index].combine_chunks() for index in self.counts]
                return numbers, list(map(pc.utf8_trim_whitespace, texts))
        return None

    def _read_cells(self, text: str, delimiter: str) -> tuple[Array, list[pa.Array]]:
        """Parse all cells as one array of strings, which has no cost for each column."""
        width = self.layout.column_count
        if '"' in text:
            rows = pa.array(filter(None, csv.reader(io.StringIO(text), delimiter=delimiter)))
        else:
            rows = pc.split_pattern(pa.array(filter(None, text.split("\n"))), delimiter)
        if (rows.value_lengths().to_numpy() != width).any():
            raise pa.ArrowInvalid("The rows differ in length.")
        cells = pc.utf8_trim_whitespace(rows.flatten())
        is_text_column = np.tile(np.isin(np.arange(width), self.layout.text_columns), len(rows))
        numbers, is_text = self._parse_numbers(pc.if_else(is_text_column, None, cells))
        self.late_text_columns.update((np.flatnonzero(is_text) % width).tolist())
        return numbers.reshape(-1, width), [cells[index::width] for index in self.counts]

    def _parse_numbers(self, cells: pa.Array) -> tuple[Array, Array]:
        """Return `cells` as floats, and a mask of those that are neither numbers nor missing."""
        cells = pc.if_else(pc.is_in(cells, pa.array(list(self.options.na_values))), None, cells)
        decimal, thousands = self.layout.decimal, self.options.thousands
        if decimal == ".":
            with contextlib.suppress(pa.ArrowInvalid):
                cells[:100].cast(pa.float64())  # a cast does not stop at its first error
                return cells.cast(pa.float64()).to_numpy(False, True), np.zeros(len(cells), bool)
        cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
        for digit, words in _BOOLEANS.items():
            if (is_word := pc.is_in(cells, pa.array(words))).true_count:
                cells = pc.if_else(is_word, digit, cells)
        grouped = rf"|\d{{1,3}}([{thousands}]\d\d\d?)*[{thousands}]\d{{3}}" if thousands else ""
        mantissa = rf"(\d+{grouped})([{decimal}]\d*)?|[{decimal}]\d+"
        pattern = rf"(?i)^[-+]?(({mantissa})(e[-+]?\d+)?|inf(inity)?)$"
        is_number = pc.match_substring_regex(cells, pattern)
        cells = pc.if_else(is_number, cells, None)
        cells = pc.replace_substring(cells, thousands, "") if thousands else cells
        numbers = pc.replace_substring(cells, decimal, ".").cast(pa.float64())
        return numbers.to_numpy(False, True), ~is_number.fill_null(True).to_numpy(False)

    def _parse_text_column(self, cells: pa.Array, counts: CellCounts) -> Array:
        """Return `cells` as floats, and add them to `counts`."""

        def count_matches(cells: pa.Array, pattern: str) -> int:
            return int(pc.match_substring_regex(cells, pattern).true_count)

        numbers, is_text = self._parse_numbers(cells)
        number_cells, text_cells = cells.filter(~np.isnan(numbers)), cells.filter(is_text)
        counts.filled += len(number_cells) + len(text_cells)
        counts.numbers += len(number_cells) + count_matches(text_cells, FORMATTED_NUMBER.pattern)
        counts.integers += count_matches(number_cells, r"^[-+−]?\d+$")
        counts.zero_padded += count_matches(number_cells, r"^0\d+$")
        counts.exceeds_int64 |= bool((np.abs(numbers) >= 2.0**63).any())
        counts.first_text = counts.first_text or next(iter(text_cells[:1].to_pylist()), None)
        return numbers

    def _validate_rows(self, block: str, line_count: int) -> None:
        """Raise for the first row of `block` with an unclosed quote or the wrong cell count."""
        line, width, name = 0, self.layout.column_count, self.location.name
        try:
            for line, row in split_rows(block, self.layout.sep, strict=block.count('"') % 2 == 1):
                if any(row) and len(row) != width:
                    raise InputError(
                        f"{name} has {format_count(len(row), 'cell')} in line {line_count + line}, "
                        f"and {width} in most, with sep={self.layout.sep!r}. Correct that line, or "
                        f"give {format_hint('skiprows', [line_count + line - 1])}, comment or sep."
                    )
        except csv.Error:
            raise InputError(
                f"{name} has a quote in line {line_count + line + 1} that is not closed at the "
                "end of its cell. Close it, and double any quote inside a cell."
            ) from None

    def find_line(self, cell: str, column_index: int) -> int:
        """Return the number of the first line that has `cell` in the given column."""
        blocks = (pair for pair in self._read_blocks() if cell.partition('"')[0] in pair[1])
        return next(
            line_count + line
            for line_count, block in blocks
            for line, row in split_rows(block, self.layout.sep)
            if row[column_index : column_index + 1] == [cell]
        )


def parse_table(location: Location, options: TextOptions) -> ParsedTable:
    """Parse the file once, or twice if a column's first text is below the inspected rows."""
    table = ParsedTable(location, options, layout := infer_layout(location, options))
    if late_columns := table.late_text_columns:
        layout = replace(layout, text_columns=sorted({*layout.text_columns, *late_columns}))
        del table  # frees the disk space of the first copy
        table = ParsedTable(location, options, layout)
    pa.system_memory_pool().release_unused()
    return table
