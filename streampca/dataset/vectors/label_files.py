"""Read lists of labels or numbers from text files."""

import csv
import itertools
import os
from collections.abc import Collection, Iterable, Iterator
from functools import partial

import numpy as np

from streampca.basics import Array
from streampca.errors import OptionError
from streampca.options.storage_options import StorageOptions
from streampca.readers.filesystems.base import Location
from streampca.readers.filesystems.locations import locate
from streampca.readers.formats import open_location, translate_read_errors
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import TEXT, as_text
from streampca.readers.tables import find_table
from streampca.tuning import get_tuning

_SUFFIXES = (".txt", ".csv", ".tsv", ".list")
_PROBE_BYTES = 4096


def is_label_file(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def is_text_file(path: str) -> bool:
    """Return True if `path` is a local file that does not start with binary data."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return b"\0" not in file.read(_PROBE_BYTES)


def _read_rows(location: Location) -> Iterator[list[str]]:
    """Yield the cells of each line, without quotes, surrounding space or trailing empty cells."""
    from streampca.readers.formats.delimited.text import open_text  # it imports pyarrow

    delimiter = "," if location.path.lower().endswith(".csv") else "\t"
    with translate_read_errors(location.name), open_text(location) as file:
        for row in csv.reader(file, delimiter=delimiter):
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            yield cells


def _get_single_cells(rows: Iterable[list[str]], file_name: str) -> Iterator[str]:
    """Yield each row's only cell. A blank line is an empty label, except at the end."""
    blank_count = 0
    for line_number, cells in enumerate(rows, 1):
        if len(cells) > 1:
            raise OptionError(
                f"{file_name} has several columns in line {line_number}. Give one label on each "
                f"line, or name a table's column, as in {file_name}:NAME."
            )
        if cells:
            yield from [""] * blank_count + cells
        blank_count = 0 if cells else blank_count + 1


def _read_batches(path: str, storage_options: StorageOptions | None) -> Iterator[Array]:
    location = locate(path, storage_options)
    labels = _get_single_cells(_read_rows(location), location.name)
    for batch in itertools.batched(labels, get_tuning().max_batch_label_count, strict=False):
        yield np.array(batch, TEXT)


def read_label_lines(path: str, storage_options: StorageOptions | None) -> Coordinate:
    """Return the lines of the file at `path`, which are read lazily."""
    return Coordinate.from_batches((), partial(_read_batches, path, storage_options))


def read_label_set(
    path: str, coordinate_names: Collection[str], storage_options: StorageOptions | None
) -> tuple[set[str], list[str]]:
    """Return the distinct lines of a file, with tabs between cells, and the names in its header.

    The first line is a header if all its cells are among `coordinate_names`, and it has several
    cells or starts with "#".
    """
    location = locate(path, storage_options)
    rows = _read_rows(location)
    first = next(rows, [])
    header = [cell.removeprefix("#") for cell in first]
    if (len(header) > 1 or header != first) and set(header) <= set(coordinate_names):
        return {"\t".join(cells) for cells in rows if cells}, header
    return set(_get_single_cells(itertools.chain([first], rows), location.name)) - {""}, []


def read_key_column(
    path: str, name: str, storage_options: StorageOptions | None
) -> set[str] | None:
    """Return the labels in the column `name` of a table, unless it is absent or repeats one."""
    table = find_table(open_location(locate(path, storage_options)))
    columns = [column for column in table.columns if column.name == name] if table else []
    if table is None or not columns or columns[0].shape:
        return None
    labels = as_text(table.get_labels(columns[0]).load())
    return distinct if len(distinct := set(labels)) == len(labels) else None
