"""Broadcast the coordinates of some axes to one label for each output row, in bounded batches."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.basics import Array, get_length, shift_range, split_range
from streampca.blocks.subset import Subset
from streampca.model.outputs.output_names import make_unique_name
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.labels.batches import TEXT, split_batches
from streampca.readers.labels.times import encode_numpy_times, is_time
from streampca.tuning import get_tuning

INPUT_ROW, VARIABLE = "input_row", "variable"

type Columns = dict[str, Coordinate]


def iter_selected_rows(selection: Subset, row_range: slice | None = None) -> Iterator[Array]:
    """Yield batches of the input indices that `selection` has in `row_range` (default: all)."""
    row_range = row_range or slice(0, selection.total)
    for relative_range in split_range(get_length(row_range), get_tuning().max_batch_label_count):
        batch = shift_range(relative_range, row_range.start)
        if selection.mask is None:
            yield np.arange(batch.start, batch.stop)
        elif (indices := np.flatnonzero(selection.mask[batch])).size:
            yield indices + batch.start


def _iter_selected_labels(axes: Axes, coordinate: Coordinate, selection: Subset) -> Iterator[Array]:
    dims = coordinate.dims
    if dims == axes.names[: len(dims)]:  # Leading axes: one sequential read covers every row.
        label_count, start = axes.count_labels(coordinate), 0
        repeat_count = axes.size // label_count
        for batch in coordinate.iterate_checked_batches(label_count):
            row_range = slice(start * repeat_count, (start + len(batch)) * repeat_count)
            for rows in iter_selected_rows(selection, row_range):
                yield from split_batches(batch[rows // repeat_count - start])
            start += len(batch)
    else:  # The labels repeat cyclically, so they are loaded once.
        values = coordinate.load()
        for rows in iter_selected_rows(selection):
            indices = dict(zip(axes.names, np.unravel_index(rows, axes.shape), strict=True))
            yield from split_batches(values[tuple(indices[dim] for dim in dims)])


def broadcast_to_rows(
    axes: Axes, coordinate: Coordinate, selection: Subset, dim: str
) -> Coordinate:
    """Return `coordinate` with one label for each selected item of `axes`, along `dim`."""
    read = partial(_iter_selected_labels, axes, coordinate, selection)
    labels = Coordinate.from_batches([dim], read, coordinate.attrs)
    return replace(labels, is_categorical=coordinate.is_categorical)


def select_samples(samples: Axes, selection: Subset) -> Axes:
    """Return `samples`, flattened to one axis with `input_row` if `selection` has a mask."""
    if selection.mask is None:
        return samples
    dim = samples.names[0] if len(samples.names) == 1 else "sample"
    labels = {
        n: broadcast_to_rows(samples, c, selection, dim) for n, c in samples.coordinates.items()
    }
    input_rows = Coordinate.from_batches([dim], partial(iter_selected_rows, selection))
    return Axes((dim,), (selection.size,), {INPUT_ROW: input_rows, **labels})


def _iter_axis_indices(axes: Axes, axis: int, selection: Subset) -> Iterator[Array]:
    return (np.unravel_index(rows, axes.shape)[axis] for rows in iter_selected_rows(selection))


def build_columns(axes: Axes, selection: Subset, dim: str, index_name: str | None) -> Columns:
    """Return the label columns for the selected items of `axes`, dimension coordinates first.

    One of several axes that has no coordinate contributes its indices. The column `index_name`
    holds each item's input index, if `selection` has a mask or there is no other column.
    """
    columns: Columns = {}
    for name in dict.fromkeys([*axes.names, *axes.coordinates]):
        if name in axes.coordinates:
            coordinate = encode_numpy_times(axes.coordinates[name])
            columns[name] = broadcast_to_rows(axes, coordinate, selection, dim)
        elif len(axes.names) > 1:
            read = partial(_iter_axis_indices, axes, axes.names.index(name), selection)
            columns[name] = Coordinate.from_batches([dim], read)
    if index_name and (selection.mask is not None or not columns):
        input_rows = Coordinate.from_batches([dim], partial(iter_selected_rows, selection))
        columns[make_unique_name(index_name, columns)] = input_rows
    return columns


def _iter_repeated(value: object, count: int) -> Iterator[Array]:
    dtype = TEXT if isinstance(value, str) else None
    return (
        np.full(get_length(s), value, dtype)
        for s in split_range(count, get_tuning().max_batch_label_count)
    )


def create_constant_column(dim: str, value: object, row_count: int) -> Coordinate:
    return Coordinate.from_batches([dim], partial(_iter_repeated, value, row_count))


def _iter_stacked(
    columns: Sequence[Coordinate | None], row_counts: Sequence[int], fill_value: object
) -> Iterator[Array]:
    for column, count in zip(columns, row_counts, strict=True):
        yield from (
            column.iterate_checked_batches(count) if column else _iter_repeated(fill_value, count)
        )


def stack_column(
    columns: Sequence[Coordinate | None], row_counts: Sequence[int], fill_value: object
) -> Coordinate:
    """Concatenate `columns`. One that is None contributes `fill_value` for each of its rows."""
    first = next(filter(None, columns))
    read = partial(_iter_stacked, columns, row_counts, fill_value)
    stacked = Coordinate.from_batches(first.dims, read, first.attrs)
    return replace(stacked, is_categorical=first.is_categorical)


def stack_variable_columns(
    tables: Mapping[str, tuple[Columns, int]], dim: str, missing_text: str
) -> Columns:
    """Concatenate the (columns, row count) of each variable, after a `variable` column.

    A column that a variable lacks has NaN or `missing_text` in its rows. Times in other units or
    another calendar than an earlier variable's get their own column. One table is returned as is.
    """
    if len(tables) == 1:
        return next(iter(tables.values()))[0]
    row_counts = [row_count for _, row_count in tables.values()]
    groups: dict[str, dict[str, Coordinate]] = {}
    for variable_name, (columns, _) in tables.items():
        for name, column in columns.items():
            first = next(iter(groups.get(name, {}).values()), column)
            if (is_time(first.attrs) or is_time(column.attrs)) and first.attrs != column.attrs:
                name = make_unique_name(f"{name}_{variable_name}", {*groups, *columns})
            groups.setdefault(name, {})[variable_name] = column
    names = [create_constant_column(dim, name, count) for name, (_, count) in tables.items()]
    stacked = {VARIABLE: stack_column(names, row_counts, None)}
    for name, group in groups.items():
        is_text = any(next(column.iterate_batches()).dtype == TEXT for column in group.values())
        stacked[make_unique_name(name, stacked)] = stack_column(
            [group.get(each) for each in tables], row_counts, missing_text if is_text else np.nan
        )
    return stacked
