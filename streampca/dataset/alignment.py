"""Give the features of several inputs, or of new data and a model, one order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from streampca.basics import Array
from streampca.dataset import alleles
from streampca.dataset.comparison import (
    GENE_IDS,
    describe_regridding,
    get_axis_labels,
    has_other_labels,
    have_same_axes,
    load_unique_labels,
    match_axis,
    require_same_features,
    require_same_labels,
)
from streampca.dataset.indexing.indexer import ABSENT, OuterIndexer
from streampca.dataset.input_array import InputArray
from streampca.dataset.label_keys import make_names_unique
from streampca.errors import InputError
from streampca.options import spelling
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.labels.batches import TEXT, concatenate_batches
from streampca.readers.labels.times import encode_numpy_times, unify_time_units

_EXAMPLE_COUNT = 3


def _match_axes(target: Axes, axes: Axes) -> dict[str, Array]:
    """Return the results of `match_axis` that are not None, by the axis's name in `axes`."""
    names = axes.names if have_same_axes(target, axes) else ()
    matches = {name: match_axis(target, axes, axis) for axis, name in enumerate(names)}
    return {name: indices for name, indices in matches.items() if indices is not None}


def reorder_like(target: Axes, indexer: OuterIndexer) -> OuterIndexer:
    """Return `indexer` in the order of `target`, with `ABSENT` for the labels that it lacks."""
    return indexer.select_indices(_match_axes(target, indexer.axes))


def _create_disjoint_error(expected: Axes, actual: Axes, axis: int, names: list[str]) -> InputError:
    """`names` are those of the owners of `expected` and `actual`."""
    examples = [
        ", ".join(
            str(axes.coordinates[axes.names[axis]].format_label(index))
            for index in range(min(_EXAMPLE_COUNT, axes.shape[axis]))
        )
        for axes in (actual, expected)
    ]
    advice = describe_regridding(expected, actual, names[0]) or (
        f"Their labels begin {' and '.join(examples)}. Label them in the same way, as by gene "
        "name or by id."
    )
    return InputError(
        f"{names[1]} and {names[0]} have no feature in common, so "
        f"{spelling.format_option('align')} leaves none. {advice}"
    )


def _concatenate_along(first: Axes, second: Axes, axis: int) -> Axes:
    """Extend `first` along `axis`. Only the coordinates along it that both have are kept."""
    dim, second_dim = first.names[axis], second.names[axis]
    coordinates = {}
    for name, labels in first.coordinates.items():
        other = second.coordinates.get(second_dim if name == dim else name)
        if dim not in labels.dims:
            coordinates[name] = labels
        elif other and labels.dims == (dim,) and other.dims == (second_dim,):
            sides = unify_time_units([encode_numpy_times(labels), encode_numpy_times(other)])
            values = concatenate_batches(b for side in sides for b in side.iterate_batches())
            values = make_names_unique(values) if name == dim and values.dtype == TEXT else values
            coordinates[name] = Coordinate.from_values([dim], values, sides[0].attrs)
    shape = list(first.shape)
    shape[axis] += second.shape[axis]
    return replace(first, shape=tuple(shape), coordinates=coordinates)


def _with_unique_labels(axes: Axes, axis: int) -> Axes:
    if (labels := get_axis_labels(axes, axis)) is None:
        return axes
    unique_labels = {axes.names[axis]: load_unique_labels(labels)}
    return replace(axes, coordinates={**axes.coordinates, **unique_labels})


def _take(axes: Axes, axis: int, indices: Array) -> Axes:
    return OuterIndexer(axes).select_indices({axes.names[axis]: indices}).axes


def _compute_union(target: Axes, others: Sequence[Axes], axis: int) -> Axes:
    """Names are in order of first occurrence. Numbers are sorted in the direction of `target`."""
    union = target
    for axes in others:
        indices = match_axis(axes, union, axis)
        if indices is not None and (new := np.flatnonzero(indices == ABSENT)).size:
            added = _take(_with_unique_labels(axes, axis), axis, new)
            union = _concatenate_along(union, added, axis)
    if union is target or (labels := union.coordinates[union.names[axis]].values).dtype == TEXT:
        return union
    is_descending = labels[target.shape[axis] - 1] < labels[0]
    return _take(union, axis, np.argsort(labels)[:: -1 if is_descending else 1]).load_coordinates()


def _compute_common_features(indexers: Mapping[InputArray, OuterIndexer], align: str) -> Axes:
    """Return the features that all inputs have (`intersect`) or that any has (`union`)."""
    (first, target), *rest = ((array, indexer.axes) for array, indexer in indexers.items())
    others = {array: axes for array, axes in rest if have_same_axes(target, axes)}
    for axis in range(len(target.names)):
        target = _with_unique_labels(target, axis)
        if align == "union":
            target = _compute_union(target, list(others.values()), axis)
            continue
        is_shared = np.ones(target.shape[axis], bool)
        for input_array, axes in others.items():
            if (indices := match_axis(target, axes, axis)) is not None:
                is_shared &= indices != ABSENT
            if not is_shared.any():
                owner = first.source.source_name if len(others) == 1 else "the inputs before it"
                names = [owner, input_array.source.source_name]
                raise _create_disjoint_error(target, axes, axis, names)
        target = _take(target, axis, np.flatnonzero(is_shared))
    return target


def _get_input_axes(indexer: OuterIndexer) -> Axes:
    """Return an aligned input's own labels, in the new order. An absent item's are arbitrary."""
    positions = {name: np.maximum(indices, 0) for name, indices in indexer.indices.items()}
    return replace(indexer, indices=positions, aligned_axes=None, is_flipped=None).axes


def _align_input(
    target: Axes, indexer: OuterIndexer, names: list[str], *, may_pad: bool, may_drop: bool
) -> OuterIndexer:
    """Return `indexer` aligned with `target`, or unchanged if that is impossible or needless."""
    axes, matches = indexer.axes, _match_axes(target, indexer.axes)
    shape = list(axes.shape)
    for name, indices in matches.items():
        axis, match_count = axes.names.index(name), np.count_nonzero(indices != ABSENT)
        if may_pad and not match_count:
            raise _create_disjoint_error(target, axes, axis, names)
        needs_padding, needs_dropping = match_count < len(indices), match_count < shape[axis]
        if (needs_padding and not may_pad) or (needs_dropping and not may_drop):
            return indexer
        shape[axis] = len(indices)
    if tuple(shape) != target.shape or not have_same_axes(target, axes):
        return indexer
    ordered, is_flipped = indexer.select_indices(matches), None
    if alleles.have_alleles(target, axes):
        is_swapped = alleles.find_swapped_alleles(target, _get_input_axes(ordered))
        is_swapped &= ordered.compute_flat_indices() != ABSENT
        is_flipped = is_swapped if is_swapped.any() else None
    if not (may_pad or matches) and is_flipped is None:
        return indexer
    unmatched = (axis for axis, name in enumerate(axes.names) if name not in matches)
    if any(has_other_labels(target, axes, axis) for axis in unmatched):  # repeated numbers
        return indexer
    return replace(ordered, aligned_axes=target, is_flipped=is_flipped)


def align_features(
    indexers: dict[InputArray, OuterIndexer],
    align: str | None,
    model: Axes | None,
    notes: list[str],
    *,
    may_drop: bool,
) -> dict[InputArray, OuterIndexer]:
    """Return each input's feature indexer in one common order. Append what changed to `notes`.

    The order is that of `model`, else of the first input. Without `align`, an input is only
    reordered if it has the same labels or, with `may_drop`, more. `require_aligned` refuses the
    inputs that still differ.
    """
    target = model or next(iter(indexers.values())).axes
    if align and not model:
        target = _compute_common_features(indexers, align)
        if (sizes := sorted({each.axes.size for each in indexers.values()})) != [target.size]:
            counts = f"{sizes[0]:,}" if len(sizes) == 1 else f"{sizes[0]:,} to {sizes[-1]:,}"
            rule = "that all of them have" if align == "intersect" else "that any of them has"
            notes.append(
                f"The inputs have {counts} features each. Used: the {target.size:,} {rule}."
            )
    owner, aligned = "the model" if model else "an earlier input", dict(indexers)
    may_pad, may_drop = bool(align), may_drop or bool(align)
    for input_array, indexer in indexers.items():
        if indexer.axes is not target or align:
            names = [owner, source_name := input_array.source.source_name]
            indexer = _align_input(target, indexer, names, may_pad=may_pad, may_drop=may_drop)
            aligned[input_array] = indexer
            if (mask := indexer.is_flipped) is not None:
                notes.append(alleles.describe_swapped_alleles(target, mask, source_name, owner))
    return aligned


def require_aligned(
    target: Axes,
    input_array: InputArray,
    owner: str,
    source_name: str,
    is_used: Array | None = None,
) -> None:
    """Raise `InputError` if `input_array` differs from `target` for a feature in `is_used`.

    Features that `align_features` matched must agree in their other coordinates, such as alleles.
    """
    indexer = input_array.get_indexer(samples=False)
    if indexer.aligned_axes is None:
        require_same_features(target, input_array.features, owner, source_name, is_used)
        return
    actual = _get_input_axes(indexer)
    if indexer.is_flipped is not None:
        actual = alleles.swap_alleles(actual, indexer.is_flipped)
    if indexer.has_absent:
        is_present = indexer.compute_flat_indices() != ABSENT
        is_used = is_present if is_used is None else is_used & is_present
    matched_names = (*actual.names, GENE_IDS)
    auxiliary = {n: c for n, c in actual.coordinates.items() if n not in matched_names}
    actual = replace(actual, coordinates=auxiliary)
    require_same_labels(target, actual, owner, source_name, is_used=is_used)
