"""Match the labels of two sets of axes, and describe how they differ."""

import re

import numpy as np

from streampca.basics import Array
from streampca.dataset.indexing.indexer import ABSENT
from streampca.dataset.label_keys import (
    ALLELES,
    KeyPair,
    create_pair,
    has_numbers,
    make_names_unique,
)
from streampca.dataset.label_lookup import (
    REPEATED_KEY,
    are_stored_identically,
    find_first_difference,
    look_up_labels,
)
from streampca.errors import InputError
from streampca.options import spelling
from streampca.readers.labels import MAX_LISTED_NAMES, Axes, Coordinate, format_names
from streampca.readers.labels.batches import TEXT, as_labels, as_text

GENE_IDS = "gene_ids"
"""The coordinate that identifies genes with the same symbol. It may change with the annotation."""

_UNIQUE_SUFFIX = re.compile(r"-\d+$")


def get_axis_labels(axes: Axes, axis: int) -> Coordinate | None:
    labels = axes.coordinates.get(name := axes.names[axis])
    return labels if labels and labels.dims == (name,) else None


def load_unique_labels(labels: Coordinate) -> Coordinate:
    """Return `labels` in memory, with repeated text renamed by `make_names_unique`."""
    values = as_labels(labels.load())
    values = make_names_unique(values) if values.dtype == TEXT else values
    return Coordinate.from_values(labels.dims, values, labels.attrs)


def _are_permuted(first: Axes, second: Axes) -> bool:
    return first.names != second.names and sorted(first.names) == sorted(second.names)


def have_same_axes(first: Axes, second: Axes) -> bool:
    """Return True if the axes correspond in order. Their names may differ, as lat and latitude."""
    return len(first.names) == len(second.names) and not _are_permuted(first, second)


def _find_indices(pair: KeyPair, key_count: int) -> Array:
    lookup = look_up_labels(pair, key_count, match_nulls=True)
    if lookup is None:
        raise InputError(f"{pair.name} does not have {key_count} labels. The input is damaged.")
    return lookup.resolve_indices().astype(np.intp)


def _remove_repeats(indices: Array) -> Array:
    """Keep the first occurrence of each index. Later ones and negative codes become `ABSENT`."""
    unique_indices, first_occurrences = np.unique(indices, return_index=True)
    result = np.full(len(indices), ABSENT)
    result[first_occurrences] = np.maximum(unique_indices, ABSENT)
    return result


def _combine_symbols_and_ids(symbols: Coordinate, gene_ids: Coordinate) -> Coordinate:
    rows = zip(as_text(symbols.load()), as_text(gene_ids.load()), strict=True)
    keys = [f"{_UNIQUE_SUFFIX.sub('', symbol)} {gene_id}" for symbol, gene_id in rows]
    return Coordinate.from_values(symbols.dims, np.array(keys, TEXT))


def _prefer_gene_ids(indices: Array, symbols: KeyPair, ids: KeyPair, key_count: int) -> Array:
    """Rematch the genes whose symbol, apart from a suffix such as -1, and id are both found."""
    labels = _combine_symbols_and_ids(symbols.labels, ids.labels)
    keys = _combine_symbols_and_ids(symbols.keys, ids.keys)
    by_id = _remove_repeats(_find_indices(KeyPair(GENE_IDS, labels, keys), key_count))
    return np.where(by_id != ABSENT, by_id, np.where(np.isin(indices, by_id), ABSENT, indices))


def has_other_labels(expected: Axes, actual: Axes, axis: int) -> bool:
    """Return True if both have labels along `axis`, which differ at some position."""
    labels, keys = get_axis_labels(expected, axis), get_axis_labels(actual, axis)
    if labels is None or keys is None:
        return False
    pair = create_pair(actual.names[axis], labels, keys, expected.names[axis])
    return find_first_difference(pair) is not None


def match_axis(expected: Axes, actual: Axes, axis: int) -> Array | None:
    """Return the index in `actual`, or `ABSENT`, of each label of `expected` along `axis`.

    Return None if positions decide: the labels are the same, missing, or repeated numbers.
    """
    labels, keys = get_axis_labels(expected, axis), get_axis_labels(actual, axis)
    if labels is None or keys is None:
        return None
    pair = create_pair(actual.names[axis], labels, keys, expected.names[axis])
    ids, key_count = None, actual.shape[axis]
    if len(expected.names) == 1 and GENE_IDS in expected.coordinates.keys() & actual.coordinates:
        ids = KeyPair(GENE_IDS, expected.coordinates[GENE_IDS], actual.coordinates[GENE_IDS])
    is_same = expected.shape[axis] == key_count and find_first_difference(pair) is None
    if is_same and (ids is None or are_stored_identically(ids)):
        return None
    labels, keys = load_unique_labels(labels), load_unique_labels(keys)
    indices = _find_indices(KeyPair(pair.name, labels, keys, pair.standard_name), key_count)
    has_repeats = labels.values.dtype != TEXT and np.unique(labels.values).size < len(indices)
    if has_repeats or REPEATED_KEY in indices:
        return None
    indices = _remove_repeats(indices)
    if ids is not None:
        indices = _prefer_gene_ids(indices, pair, ids, key_count)
    return None if is_same and np.array_equal(indices, np.arange(key_count)) else indices


def _reduce_mask(is_used: Array, axes: Axes, dims: tuple[str, ...]) -> Array:
    """Return a flat mask of the labels along `dims` that belong to any used item."""
    sources = [axes.names.index(dim) for dim in dims]
    mask = np.moveaxis(is_used.reshape(axes.shape), sources, list(range(len(dims))))
    return np.asarray(mask.any(axis=tuple(range(len(dims), mask.ndim)))).reshape(-1)


def _find_difference(
    expected: Axes, actual: Axes, is_used: Array | None = None
) -> tuple[str, KeyPair, int] | None:
    """Return the first differing coordinate: its name in `expected`, both sides, and the index."""
    names = {name: name for name in expected.coordinates if name in actual.coordinates}
    if len(expected.names) == len(actual.names):  # lat and latitude are the same axis
        names = dict(zip(expected.names, actual.names, strict=True)) | names
    if expected.get_item_coordinate() and actual.get_item_coordinate():
        names.pop(GENE_IDS, None)
    for name, actual_name in names.items():
        labels, keys = expected.coordinates.get(name), actual.coordinates.get(actual_name)
        if labels and keys and expected.count_labels(labels) == actual.count_labels(keys):
            pair = create_pair(actual_name, labels, keys, name)
            mask = None if is_used is None else _reduce_mask(is_used, expected, labels.dims)
            if (index := find_first_difference(pair, mask)) is not None:
                return name, pair, index
    return None


def _have_same_shape(expected: Axes, actual: Axes) -> bool:
    is_flattened = 1 in (len(expected.shape), len(actual.shape)) and expected.size == actual.size
    return expected.shape == actual.shape or is_flattened


def have_same_labels(expected: Axes, actual: Axes) -> bool:
    """Return True if the axes agree in shape and, position by position, in every shared label."""
    is_comparable = _have_same_shape(expected, actual) and not _are_permuted(expected, actual)
    return is_comparable and _find_difference(expected, actual) is None


def _describe_grid(axes: Axes) -> str:
    """Return the extent of each numeric axis or multidimensional coordinate, if there are any."""
    extents = []
    for name, labels in axes.coordinates.items():
        is_spatial = (name in axes.names and not labels.is_index) or len(labels.dims) > 1
        if is_spatial and has_numbers(labels) and not np.isnan(values := labels.load()).all():
            extent = f"from {np.nanmin(values):.8g} to {np.nanmax(values):.8g}"
            extents.append(f"{name} {extent} ({values.size:,} values)")
    return ", ".join(extents)


def describe_regridding(expected: Axes, actual: Axes, owner: str) -> str:
    """Return the advice to regrid, or an empty string unless both sets of axes are grids."""
    expected_grid, actual_grid = _describe_grid(expected), _describe_grid(actual)
    if not (expected_grid and actual_grid and len(expected.names) == len(actual.names)):
        return ""
    return (
        f"Its grid has {actual_grid}, and that of {owner} has {expected_grid}. Regrid it first, "
        "as with cdo remapbil, gdalwarp or xarray's interp_like."
    )


def _describe_unmatched_names(expected: Axes, actual: Axes) -> str:
    """Return sentences that name the extra and the absent features, if both sides have names."""
    sentences = []
    for prefix, first, second in (("also has", actual, expected), ("lacks", expected, actual)):
        labels = first.get_item_coordinate()
        if labels is None or has_numbers(labels) or second.get_item_coordinate() is None:
            return ""
        indices = match_axis(first, second, 0)
        if indices is not None and (absent := np.flatnonzero(indices == ABSENT)).size:
            names = [str(labels.format_label(index)) for index in absent[:MAX_LISTED_NAMES]]
            sentences.append(f"It {prefix} {format_names(names, len(absent))}. ")
    return "".join(sentences)


def _create_advice(expected: Axes, actual: Axes, owner: str, name: str | None = None) -> str:
    """Say what to do about a difference in the coordinate `name`, or in shape if it is None."""
    align = f"match them by label with {spelling.format_option('align', 'intersect', 'union')}"
    if name in ALLELES:
        return "Both must have the same two alleles, on the same strand. Exclude such variants."
    is_auxiliary = name is not None and name not in expected.names
    is_grid_name = not is_auxiliary or len(expected.coordinates[name or ""].dims) > 1
    if is_grid_name and (advice := describe_regridding(expected, actual, owner)):
        return advice if is_auxiliary else f"{advice} If the grids share their points, {align}."
    if is_auxiliary:
        return f"Make the two agree on {name}, or exclude the features on which they differ."
    if (unmatched := _describe_unmatched_names(expected, actual)) or name is not None:
        return f"{unmatched}Give it the same features, or {align}."
    return "Check dataset and sample_axes."


def describe_difference(
    expected: Axes, actual: Axes, is_used: Array | None = None
) -> tuple[str, str] | None:
    """Return the name of a coordinate that differs for an item in `is_used`, and how it does."""
    if (difference := _find_difference(expected, actual, is_used)) is None:
        return None
    name, pair, index = difference
    values = f"is {pair.keys.format_label(index)} instead of {pair.labels.format_label(index)}"
    names = None if name in expected.names else expected.get_item_coordinate()
    if names is None:
        return name, f"{pair.name}[{index}] {values}"
    return name, f"{pair.name} {values}, for {names.format_label(index)}"


def require_same_labels(
    expected: Axes,
    actual: Axes,
    owner: str,
    source_name: str,
    advice: str | None = None,
    is_used: Array | None = None,
) -> None:
    """Raise `InputError` if a shared coordinate differs for an item in the mask `is_used`."""
    if difference := describe_difference(expected, actual, is_used):
        raise InputError(
            f"{source_name} has other feature labels than {owner}: {difference[1]}. "
            f"{advice or _create_advice(expected, actual, owner, difference[0])}"
        )


def require_same_features(
    expected: Axes, actual: Axes, owner: str, source_name: str, is_used: Array | None = None
) -> None:
    """Raise `InputError` unless `actual` has the features of `owner`, `expected`, in order."""
    if _are_permuted(expected, actual):
        raise InputError(
            f"{source_name} has feature axes {actual.names}, but {owner} has {expected.names}. "
            "Put them in the same order."
        )
    if not _have_same_shape(expected, actual):
        raise InputError(
            f"{source_name} has features of shape {actual.shape}, but {owner} has "
            f"{expected.shape}. {_create_advice(expected, actual, owner)}"
        )
    require_same_labels(expected, actual, owner, source_name, is_used=is_used)
