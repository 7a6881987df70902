"""Find the column that holds a vector's values, in a table that is given without a column name."""

from collections.abc import Collection, Iterator

import numpy as np

from streampca.dataset.label_keys import KeyPair, has_numbers
from streampca.dataset.label_lookup import MISSING_KEY, has_distinct_labels, look_up_labels
from streampca.dataset.vectors.layouts import Layout
from streampca.errors import InputError
from streampca.readers.labels import format_names
from streampca.readers.tables import Column, Table, is_identifier_name


def _contains_data_labels(table: Table, column: Column, layout: Layout) -> bool:
    if column.shape or (column.dtype is not None and column.dtype.kind not in "iu"):
        return False
    keys = table.get_labels(column)
    item_labels = layout.axes.get_item_coordinate() if layout.has_labels else None
    for labels in filter(None, (item_labels, layout.text_columns.get(column.name))):
        if lookup := look_up_labels(KeyPair(column.name, labels, keys), table.row_count):
            if not has_numbers(keys) and labels is item_labels:
                if (lookup.indices != MISSING_KEY).any():
                    return True
            elif np.mean(lookup.indices >= 0) > 0.5:  # values may equal a few labels by chance
                return True
    return False


def _list_candidates(
    table: Table, layout: Layout, key_names: Collection[str]
) -> Iterator[list[Column]]:
    """Yield the columns that remain after each rule for recognizing keys."""
    yield (columns := [column for column in table.columns if not column.is_index])
    others = [c for c in columns if c.name not in key_names and not is_identifier_name(c.name)]
    yield others
    yield [column for column in others if not _contains_data_labels(table, column, layout)]
    yield [column for column in others if column.dtype is not None]
    if not any(column.dtype is not None for column in others):
        yield [column for column in others if not has_distinct_labels(table.get_labels(column))]


def find_value_column(table: Table, *, layout: Layout, key_names: Collection[str]) -> Column | None:
    """Return the only column that is not a key, or else the only numeric one."""
    for columns in _list_candidates(table, layout, key_names):
        if len(columns) == 1:
            return columns[0]
    if table.columns and all(column.dtype is None for column in table.columns):
        raise InputError(
            f"{table.source_name} has the columns {format_names([c.name for c in table.columns])}. "
            "Give only the key and one column of values, or FILE:NAME."
        )
    return None
