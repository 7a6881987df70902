"""Join inputs that hold other features of the same samples, by the samples' labels."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streampca.basics import COLUMNS, Array
from streampca.dataset.alignment import reorder_like
from streampca.dataset.comparison import describe_difference, have_same_labels
from streampca.dataset.concatenated_source import ConcatenatedSource
from streampca.dataset.indexing.indexer import ABSENT, OuterIndexer
from streampca.dataset.indexing.sources import index_source
from streampca.dataset.input_array import InputArray
from streampca.dataset.input_comparison import find_sample_labels
from streampca.dataset.reading import Reading
from streampca.dataset.scalar_coordinates import find_crs_name
from streampca.errors import InputError
from streampca.options import spelling
from streampca.readers.catalog import Catalog
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.source import Source
from streampca.readers.tables import SAMPLE, find_table, is_identifier_name, is_saved_index_name


def _is_key_name(name: str) -> bool:
    return is_identifier_name(name) and not is_saved_index_name(name)


def _has_unique_labels(labels: Coordinate) -> bool:
    values = labels.load()
    return len(set(values.tolist())) == len(values)


def find_key_column(catalogs: Sequence[Catalog], reading: Reading | None) -> str | None:
    """Return a column that all of the tables have: a model's `sample_labels`, or a unique `id`."""
    tables = list(map(find_table, catalogs))
    first = tables[0]
    names = [[column.name for column in table.columns] if table else [] for table in tables]
    shared_names = [name for name in names[0] if all(name in others for others in names)]
    if reading and reading.sample_labels and reading.sample_labels in shared_names:
        return reading.sample_labels
    for name in filter(_is_key_name, shared_names):
        if first and _has_unique_labels(first.get_labels(first.columns[names[0].index(name)])):
            return name
    return None


def _get_samples(input_array: InputArray) -> Axes:
    """Return the sample axes. A single map is labeled by its scalar date."""
    samples = input_array.samples
    is_unlabeled_map = samples.shape == (1,) and not samples.coordinates
    if not is_unlabeled_map or not (named_labels := find_sample_labels(input_array)):
        return samples
    _, labels = named_labels
    date = Coordinate.from_values(samples.names, next(labels.iterate_batches()), labels.attrs)
    return replace(samples, coordinates={samples.names[0]: date}, named=True)


def _mask_absent_samples(expected: Axes, actual: Axes) -> Array:
    return np.equal(reorder_like(expected, OuterIndexer(actual)).compute_flat_indices(), ABSENT)


def have_disjoint_samples(first: InputArray, other: InputArray) -> bool:
    """Return True if labels show that `other` has none of the samples of `first`."""
    axes = _get_samples(first), _get_samples(other)
    return not have_same_labels(*axes) and bool(_mask_absent_samples(*axes).all())


def _select_key_coordinates(axes: Axes) -> Axes:
    """Drop descriptions such as a phenotype, if the axes' own labels identify every sample."""
    keys = {name: axes.coordinates[name] for name in axes.names if name in axes.coordinates}
    is_keyed = len(keys) == len(axes.names) and all(map(_has_unique_labels, keys.values()))
    return replace(axes, coordinates=keys) if is_keyed else axes


def _describe_sample_difference(expected: Axes, actual: Axes) -> str:
    for first, second, relation in ((expected, actual, "lacks"), (actual, expected, "also has")):
        is_absent = _mask_absent_samples(first, second)
        if is_absent.any() and len(is_absent) == first.size:
            label = first.get_item_name(int(is_absent.argmax()))
            return f"{relation} {is_absent.sum():,} sample(s), such as {label}"
    ordered = reorder_like(expected, OuterIndexer(actual)).axes
    if expected.shape == actual.shape and (difference := describe_difference(expected, ordered)):
        return f"has other sample coordinates: {difference[1]}"
    shapes = [dict(zip(axes.names, axes.shape, strict=True)) for axes in (actual, expected)]
    return f"has the sample axes {shapes[0]}, and not {shapes[1]}"


def _index_samples(first: InputArray, other: InputArray, *, can_select: bool) -> OuterIndexer:
    """Return the indexer that puts the samples of `other` in the order of those of `first`."""
    expected, actual = _get_samples(first), _get_samples(other)
    crs_names = find_crs_name(first, first.samples), find_crs_name(other, other.samples)
    if all(crs_names) and crs_names[0] != crs_names[1]:
        problem = f"has its pixels in {crs_names[1]}, and not in {crs_names[0]}"
    elif have_same_labels(expected, actual):
        return OuterIndexer(other.samples)
    else:
        indexer = reorder_like(keys := _select_key_coordinates(expected), OuterIndexer(actual))
        is_permutation = not indexer.has_absent and indexer.shape == actual.shape
        if is_permutation and have_same_labels(keys, indexer.axes):
            return indexer
        problem = _describe_sample_difference(keys, actual)
    advice = (
        f", or select the shared ones with {spelling.format_option('select')}" if can_select else ""
    )
    raise InputError(
        f"Inputs that are joined side by side need the same samples, but compared with "
        f"{first.source.source_name}, {other.source.source_name} {problem}. "
        f"Give inputs with the same samples{advice}."
    )


def _get_label_columns(table: InputArray, indexer: OuterIndexer) -> dict[str, Axes]:
    """Return a table's text columns, identifiers and index, for the rows that `indexer` leaves.

    An integer index is omitted, since it may only number the rows.
    """
    columns = {**table.catalog.text_vectors(), **table.stored.samples.coordinates}
    return {
        name: indexer.index_coordinates(
            table.get_indexer(samples=True).index_coordinates({SAMPLE: labels}).coordinates
        )
        for name, labels in columns.items()
        if not labels.is_index or labels.read_dtype().kind not in "iu"
    }


def _is_key_column(name: str, column: Axes) -> bool:
    """Return True if the labels of `column` are unique, and are not saved row numbers."""
    labels = column.coordinates[SAMPLE]
    is_row_number = is_saved_index_name(name) and labels.read_dtype().kind in "iu"
    return not is_row_number and _has_unique_labels(labels)


def _require_same_row_order(first: InputArray, other: InputArray, indexer: OuterIndexer) -> None:
    """Refuse tables whose label columns disagree, unless a pair of unique ones agrees."""
    columns = _get_label_columns(first, OuterIndexer(first.samples))
    other_columns, conflicts = _get_label_columns(other, indexer), []
    key_names, other_key_names = (
        {name for name, column in by_name.items() if _is_key_column(name, column)}
        for by_name in (columns, other_columns)
    )
    for name, other_name in itertools.product(columns, other_columns):
        expected, actual = columns[name], other_columns[other_name]
        is_key = name in key_names and other_name in other_key_names
        if not is_key and name != other_name:
            continue
        if have_same_labels(expected, actual):
            if is_key:
                return
        elif name == other_name or not _mask_absent_samples(expected, actual).all():
            conflicts.append((not is_key, name, other_name))
    if conflicts:
        _, name, other_name = min(conflicts)
        advice = "" if name == other_name else "give both columns one name, and "
        raise InputError(
            f"The rows of {first.source.source_name} and {other.source.source_name} may be in "
            f"another order: {name} in the first differs from {other_name} in the second. To join "
            f"them by a column of unique labels, {advice}name it in "
            f"{spelling.format_option('sample_labels')}."
        )


def concatenate_sources(inputs: Sequence[InputArray], *, can_select: bool) -> Source:
    """Return the sources of `inputs` side by side, with their samples joined by label.

    `can_select` tells whether `select` has been applied to the inputs, for the error message.
    """
    first, sources = inputs[0], [inputs[0].source]
    for other in inputs[1:]:
        indexer = _index_samples(first, other, can_select=can_select)
        are_tables = all(each.variable.with_sample_labels for each in (first, other))
        is_by_rows = first.samples.names == other.samples.names == (SAMPLE,)
        if are_tables and is_by_rows and first.catalog is not other.catalog:
            _require_same_row_order(first, other, indexer)
        indexers, source = (indexer, OuterIndexer(other.features)), other.source
        sources.append(source if indexer.is_whole else index_source(source, indexers, None))
    return ConcatenatedSource(sources, COLUMNS)
