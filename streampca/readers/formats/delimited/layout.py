"""Infer what `read_options` leaves unset from a text table's first rows, or refuse if ambiguous."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mode

import numpy as np

from streampca.errors import InputError
from streampca.options.read_options import WHITESPACE, TextOptions, format_hint
from streampca.readers.filesystems.base import Location
from streampca.readers.formats.delimited.text import ENGINE_HINT, read_blocks, split_rows
from streampca.readers.tables import INDEX_HEADERS, is_identifier_name

FORMATTED_NUMBER = re.compile(
    "^([-+−(<>≤≥$€£'] ?)*(\\d{1,3}([,.'’ \u00a0\u202f]\\d{3})+|\\d+)([.,]\\d*)?([eEdD][-+]?\\d+)?"
    "([ \u00a0]?[-%$€£)*])*$|^[-+]?([.,]\\d+|[Ii]nf)$",
    re.ASCII,
)
"""A number in any locale, with any currency symbol. Such a cell is not a label, parsed or not."""
_PLAIN_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?", re.ASCII)
_GROUPED_INTEGER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")

type Cells = Sequence[str]


@dataclass(frozen=True)
class Layout:
    sep: str
    decimal: str
    start_line: int
    """The number of lines above the first sample."""
    names: Cells
    column_count: int
    text_columns: Sequence[int]
    """The indices of the columns that are stored as text as well as numbers."""
    notes: Sequence[str]


def _infer_separator(text: str, thousands: str | None) -> str:
    """Return the separator that splits most rows and isolates the most numbers."""
    lines = re.findall(r"(?m)^[^#\n].{0,2000}", text)

    def score_separator(sep: str) -> tuple[int, ...]:
        rows = [row for _, row in split_rows("\n".join(lines[:50]) or text, sep) if any(row)]
        # Splitting `1,5 200,3` at its commas would isolate the false number `5 200`.
        allows_spaces = sep != "," or thousands == " "
        cells = (cell for row in rows for cell in row if allows_spaces or " " not in cell)
        count = sum(bool(FORMATTED_NUMBER.match(cell)) for cell in cells)
        widths = np.array([len(row) for row in rows] or [0])
        is_regular = sep != WHITESPACE or np.ptp(widths) <= 1  # labels contain spaces too
        return bool(np.mean(widths > 1) > 0.5), count > 0, is_regular, count, -widths.sum()

    return max([*"\t;|,", *([] if thousands == " " else [WHITESPACE])], key=score_separator)


def _are_row_names(cells: Cells) -> bool:
    are_labels = all(cell.isdigit() or not FORMATTED_NUMBER.match(cell) for cell in cells)
    return are_labels and len(set(cells)) == len(cells)


class _Head:
    """The first rows of a table. Row indices count as pandas' `header` does."""

    def __init__(self, location: Location, options: TextOptions) -> None:
        self.source_name, self.options, text = location.name, options, ""
        last_header_index = max(options.header or [0])
        for _, block in read_blocks(location, options, 1 << 18):
            if len(list(filter(None, (text := text + block).split("\n")))) >= last_header_index + 8:
                break
        if "\0" in text:
            raise InputError(
                f"{location.name} is binary data, or needs {format_hint('encoding')}. {ENGINE_HINT}"
            )
        self.sep = options.sep or _infer_separator(text, options.thousands)
        rows = dict(itertools.islice(split_rows(text, self.sep), last_header_index + 1000))
        self.lines, self.rows = list(rows), list(rows.values())
        if not (widths := [len(row) for row in self.rows[last_header_index:] if any(row)]):
            raise InputError(f"{location.name} is empty, or ends above its header.")
        self.width = mode(widths[len(widths) // 2 :])

    def _is_text(self, cell: str) -> bool:
        return cell not in self.options.na_values and not FORMATTED_NUMBER.match(cell)

    def is_title(self, row: Cells) -> bool:
        filled = list(filter(None, row))
        is_padded = self.options.header is None and len(filled) == 1 and self.width > 2
        is_comment = row[0].startswith("#") and row[0] not in self.options.na_values
        is_comment &= len(row) != self.width + (self.sep == WHITESPACE and row[0] == "#")
        is_short = not filled or len(row) < self.width - 1 or row[0] == "sep="
        return is_short or is_comment or (is_padded and self._is_text(filled[0]))

    def list_columns(self, start: int) -> list[Cells]:
        """Return the columns of about 50,000 cells from row `start` on."""
        rows = [row for row in self.rows[start:] if len(row) == self.width and any(row)]
        return list(zip(*rows[: max(3, 50_000 // self.width)], strict=True)) or [()] * self.width

    def _could_be_axis(self, index: int) -> bool:
        """Return True if a row is integers above fractions, or is sorted above unsorted rows."""
        rows = [
            np.array([float(c.replace(",", ".")) for c in row if _PLAIN_NUMBER.fullmatch(c)])
            for row in self.rows[index : index + 5]
        ]
        is_sorted = [abs(np.sign(np.diff(row)).sum()) == len(row) - 1 for row in rows]
        is_whole = [(row == row.round()).all() for row in rows]
        is_evenly_spaced = len(rows[0]) >= 3 and len(set(np.diff(rows[0]))) == 1
        return (
            (len(rows[0]) >= 6 or is_evenly_spaced) and is_sorted[0] and not all(is_sorted)
        ) or (len(set(rows[0])) >= 3 and is_whole[0] and not all(is_whole))

    def infer_header(self, top: int) -> list[int]:
        """Return [`top`] if that row is the header and [] if it is a sample. Raise if ambiguous."""
        first, columns = self.rows[top], self.list_columns(top + 1)
        has_text_above_numbers = any(
            self._is_text(cell) and 2 * sum(map(self._is_text, column)) < max(1, len(column))
            for cell, column in zip(first, columns, strict=False)
        )
        number_count = sum(bool(FORMATTED_NUMBER.match(cell)) for cell in first)
        # In a row that is mostly numbers, the text may mark a missing value.
        could_be_sample = 2 * number_count > len(first) and not self._could_be_axis(top)
        is_header = (
            len(first) != self.width
            or is_identifier_name(first[0])
            or (first[0] in INDEX_HEADERS and _are_row_names(columns[0]))
            or not number_count
            or (has_text_above_numbers and not could_be_sample)
        )
        header, end = [top] * is_header, top + is_header
        if not is_header:
            end = next(itertools.filterfalse(self._could_be_axis, range(top, len(self.rows))))
            if has_text_above_numbers or (not first[0] and all(map(self._is_text, columns[0]))):
                end = max(end, top + 1)
        elif not first[0] and all(columns[0][-1:]) and columns[0][:1] == ("",):
            end += 1  # a row without a row name, as pandas writes each level of its columns
        if end > top + is_header:
            start_line, end_line = self.lines[top + is_header], self.lines[end - 1]
            lines = f"lines {start_line} to" if start_line < end_line else "line"
            labels = list(range(top, end)) if end > top + 1 else top
            raise InputError(
                f"In {self.source_name}, {lines} {end_line} could hold column labels or samples. "
                f"Give {format_hint('header', labels)} for labels, or "
                f"{format_hint('header', top if is_header else None)} for samples."
            )
        return header

    def parse_names(self, index: int, columns: Sequence[Cells]) -> Cells:
        """Return one name for each column. R's write.table omits the one above the row names."""
        first, *others = self.rows[index]
        names = [first.removeprefix("#").strip() or first, *others]
        is_short = len(names) < self.width and any(columns[-1])
        if is_short and len(names) == self.width - 1 and _are_row_names(columns[0]):
            return ["", *names]
        if is_short or any(names[self.width :]):
            raise InputError(
                f"{self.source_name} has {len(names)} names in line {self.lines[index]}, but "
                f"{self.width} cells in most rows. Name each column, or give "
                f"{format_hint('header')}."
            )
        return (names + [""] * self.width)[: self.width]

    def infer_decimal(self, start: int, columns: Sequence[Cells]) -> str:
        """Return the decimal mark. Raise if each mark could be a thousands separator."""
        numbers = map(_PLAIN_NUMBER.fullmatch, dict.fromkeys(itertools.chain(*columns)))
        marks = {number[0]: number[1][0] for number in numbers if number and number[1]}
        if certain := [marks[cell] for cell in marks if not _GROUPED_INTEGER.fullmatch(cell)]:
            return mode(certain)
        if not marks or self.sep in (",", WHITESPACE):
            return "," if self.sep == ";" else "."
        cell, mark = next(iter(marks.items()))
        line = next(self.lines[i] for i in range(start, len(self.rows)) if cell in self.rows[i])
        raise InputError(
            f"{self.source_name} has {cell!r} in line {line}, where {mark!r} could be a decimal "
            f"mark or a thousands separator. Give {format_hint('decimal', mark)} or "
            f"{format_hint('thousands', mark)}."
        )

    def needs_text(self, column: Cells) -> bool:
        """Return True if float64 could lose content: text, leading zeros or a 16th digit."""
        cells = set(column) - self.options.na_values
        if not cells or not all(map(str.isdigit, cells)):
            return not all(map(FORMATTED_NUMBER.match, cells))
        lengths = set(map(len, cells))
        is_fixed_width = len(lengths) == 1 and min(lengths) >= 3 and len(column) > 10
        return is_fixed_width or max(lengths) > 15 or any(c != "0" == c[0] for c in cells)


def infer_layout(location: Location, options: TextOptions) -> Layout:
    """Return the layout of the table at `location`. What `options` sets is not inferred."""
    head = _Head(location, options)
    table_rows = (index for index, row in enumerate(head.rows) if not head.is_title(row))
    top = min(options.header or [next(table_rows, 0)])
    if head.sep == WHITESPACE and head.rows[top][0] == "#":  # numpy.savetxt's header
        del head.rows[top][0]
    header = head.infer_header(top) if options.header is None else options.header
    notes = [f"Skipped as titles or comments: lines 1 to {head.lines[top - 1]}."] if top else []
    if not header and options.header is None:
        notes.append(
            f"Line {head.lines[top]} holds numbers, and is read as a sample, not as a header. "
            f"To change that, give {format_hint('header', top)}."
        )
    start = max(header, default=top - 1) + 1
    columns = head.list_columns(start)
    levels = [head.parse_names(index, columns) for index in header]
    names = ["_".join(filter(None, cells)) for cells in zip(*levels, strict=True)]
    text_columns = {index for index, column in enumerate(columns) if head.needs_text(column)}
    text_columns |= {index for index, name in enumerate(names) if is_identifier_name(name)}
    text_columns.add(next((index for index, column in enumerate(columns) if any(column)), 0))
    decimal = options.decimal or head.infer_decimal(start, columns)
    start_line = head.lines[start - 1] if start else 0
    return Layout(head.sep, decimal, start_line, names, head.width, sorted(text_columns), notes)
