"""Join a vector to the samples or the features: by label, or by position where one has none."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from streampca.basics import Array
from streampca.dataset import label_lookup
from streampca.dataset.comparison import require_same_labels
from streampca.dataset.indexing.indexer import ABSENT
from streampca.dataset.label_keys import KeyPair, create_pair, get_standard_name, is_default_range
from streampca.dataset.label_lookup import MISSING_KEY, REPEATED_KEY, create_range, look_up_labels
from streampca.dataset.vectors.keys import find_key_match
from streampca.dataset.vectors.layouts import Layout
from streampca.dataset.vectors.time_keys import apply_time_bounds
from streampca.dataset.vectors.vector_readers import LabeledVector
from streampca.errors import InputError, OptionError
from streampca.readers.labels import Axes
from streampca.readers.labels.dates import contains_dates

_POSITION_ADVICE = (
    "To match by position instead, give the values alone, as a NumPy array or a one-column file."
)


@dataclass(frozen=True, eq=False)
class _Alignment:
    """A mapping from the items of `layout` to the values of a vector."""

    layout: Layout
    indices: Array
    """For each item that the job uses, a flat index into the vector, or a negative code."""
    pairs: Sequence[KeyPair]
    is_by_label: bool
    """Whether labels alone decided it."""

    def mask_unresolved(self, required: Array | None) -> Array:
        """Return a mask of the `required` items whose key is missing or repeated."""
        is_unresolved = self.indices <= MISSING_KEY
        return is_unresolved if required is None else is_unresolved & required


def _squeeze(vector: LabeledVector, layout: Layout) -> LabeledVector:
    """Remove the named dimensions of length 1 that the data does not have."""
    if not vector.dims or len(vector.dims) == 1:
        return vector
    data_dims = {*layout.axes.names, *layout.indexers[0].dropped_dims}
    sizes = zip(vector.dims, vector.values.shape, strict=True)
    retained = {dim: size for dim, size in sizes if size != 1 or dim in data_dims}
    if len(retained) == len(vector.dims) or len(set(vector.dims)) < len(vector.dims):
        return vector
    coordinates = {n: c for n, c in vector.coordinates.items() if set(c.dims) <= retained.keys()}
    values = vector.values.reshape(list(retained.values()))
    return replace(vector, values=values, dims=tuple(retained), coordinates=coordinates)


def _list_dim_pairings(vector: LabeledVector, axes: Axes) -> list[list[str]]:
    """List the possible assignments of the vector's dimensions to the data's.

    They are paired by name, then by meaning. The first pairing takes the others in order.
    """
    dims = vector.dims or ()
    paired = {dim: dim for dim in dims if dim in axes.names}
    for dim, data_dim in itertools.product(dims, axes.names):
        if dim not in paired and data_dim not in paired.values():
            standard_name = get_standard_name(dim, vector.coordinates.get(dim))
            if standard_name == get_standard_name(data_dim, axes.coordinates.get(data_dim)):
                paired[dim] = data_dim
    unpaired = [dim for dim in dims if dim not in paired]
    if not dims or (unpaired and len(dims) != len(axes.names)):
        return []
    remaining = [dim for dim in axes.names if dim not in paired.values()]
    orders = list(itertools.permutations(remaining, len(unpaired)))
    if vector.coordinates.keys().isdisjoint(unpaired):
        orders = orders[:1]
    pairings = [paired | dict(zip(unpaired, order, strict=True)) for order in orders]
    return [[pairing[dim] for dim in dims] for pairing in pairings]


def _align_dims(
    option: str, vector: LabeledVector, data_dims: Sequence[str], layout: Layout
) -> tuple[Array, list[KeyPair]] | None:
    """Match each dimension on its own. Return the flat indices and the pairs that were used."""
    axes = layout.axes
    indices, pairs = np.zeros((), label_lookup.get_index_dtype(vector.values.size)), []
    for dim, data_dim, size in zip(vector.dims or (), data_dims, vector.values.shape, strict=True):
        labels, keys = axes.coordinates.get(data_dim), vector.coordinates.get(dim)
        data_size, lookup = axes.shape[axes.names.index(data_dim)], None
        has_keys = keys and keys.dims == (dim,) and not (keys.is_index and is_default_range(keys))
        if vector.values.ndim > 1 and labels and labels.dims == (data_dim,) and keys and has_keys:
            pairs.append(create_pair(dim, labels, keys, data_dim))
            lookup = look_up_labels(apply_time_bounds(option, pairs[-1], vector, layout), size)
        if lookup is None and size not in (1, data_size):
            return None
        inner = lookup.resolve_indices() if lookup else create_range(data_size) % size
        outer = indices[..., None]
        codes = np.minimum(outer, inner)
        indices = np.where(codes < 0, codes, outer * size + inner)
    if not pairs and not vector.is_table:  # a curvilinear grid only has auxiliary coordinates
        auxiliary = {n: c for n, c in vector.coordinates.items() if len(c.dims) > 1}
        vector_axes = Axes(vector.dims or (), vector.values.shape, auxiliary)
        advice = f"Give it the data's coordinates. {_POSITION_ADVICE}"
        require_same_labels(axes, vector_axes, "the data", option, advice)
    return axes.broadcast(data_dims, indices), pairs


def _align_grid(
    option: str, vector: LabeledVector, pairings: Sequence[Sequence[str]], layout: Layout
) -> tuple[Array, list[KeyPair]] | None:
    """Use the pairing of dimensions under which all labels match, or else the first."""
    results = [_align_dims(option, vector, pairings[0], layout)]
    for data_dims in pairings[1:]:
        with contextlib.suppress(InputError):  # labels that cannot be compared do not match
            results.append(_align_dims(option, vector, data_dims, layout))
    matches = [result for result in results if result and result[1] and result[0].min() >= 0]
    values = vector.values.reshape(-1)
    for indices, _ in matches[1:]:
        if not np.array_equal(values[indices], values[matches[0][0]], equal_nan=True):
            raise OptionError(
                f"The dimensions {vector.dims} of {option} match the data's {layout.axes.names} "
                "in more than one order, with different results. Give them the data's names."
            )
    return (matches or results)[0]


def _align_by_shape(shape: tuple[int, ...], axes: Axes) -> Array | None:
    """Return the flat indices of an array without labels, or None unless one layout fits."""
    indices = create_range(int(np.prod(shape))).reshape(shape)
    if indices.size == axes.size and (shape == axes.shape or indices.squeeze().ndim <= 1):
        return indices.reshape(-1)
    if len(shape) == len(axes.shape) and all(
        size in (1, data_size) for size, data_size in zip(shape, axes.shape, strict=True)
    ):
        return np.broadcast_to(indices, axes.shape).reshape(-1)
    dims = [dim for dim, size in zip(axes.names, axes.shape, strict=True) if shape == (size,)]
    return axes.broadcast(dims, indices) if len(dims) == 1 else None


def align_vector(option: str, vector: LabeledVector, layout: Layout) -> _Alignment | None:
    """Return how `vector` maps to the job's items if it follows `layout`, or None if it cannot."""
    vector, axes = _squeeze(vector, layout), layout.axes
    if not layout.indexers[0].dropped_dims.isdisjoint(vector.dims or ()):
        return None
    indices, is_by_label = None, False
    pairs: Sequence[KeyPair] = ()
    if vector.values.ndim == 1 and (match := find_key_match(option, vector, layout)):
        indices, pairs, is_by_label = match.lookup.resolve_indices(), match.key, True
    elif len(axes.names) > 1 and (pairings := _list_dim_pairings(vector, axes)):
        if result := _align_grid(option, vector, pairings, layout):
            indices, pairs = result
            is_by_label = len(pairs) == len(pairings[0])
        elif vector.values.ndim == 1 and vector.values.size == axes.size and vector.is_table:
            indices = _align_by_shape(vector.values.shape, axes)
    else:
        indices = _align_by_shape(vector.values.shape, axes)
    if indices is None:
        return None
    if (items := layout.item_indices) is not None:
        indices = np.where(items == ABSENT, ABSENT, indices[items])
    return _Alignment(layout, indices, pairs, is_by_label)


def _create_key_error(option: str, alignment: _Alignment, required: Array | None) -> OptionError:
    is_unresolved = alignment.mask_unresolved(required)
    first = int(is_unresolved.argmax())
    code, layout, pairs = alignment.indices[first], alignment.layout, alignment.pairs
    item_index = first if layout.item_indices is None else int(layout.item_indices[first])
    label = ", ".join(str(layout.axes.format_item_label(p.labels, item_index)) for p in pairs)
    key = ", ".join(pair.name for pair in pairs)
    if code == REPEATED_KEY:
        return OptionError(
            f"{option} has the label {label} more than once (key: {key}). Keep one value for "
            f"each label. {_POSITION_ADVICE}"
        )
    count = np.count_nonzero(is_unresolved & (alignment.indices == MISSING_KEY))
    noun = "dates" if all(contains_dates(pair.labels) for pair in pairs) else "labels"
    return OptionError(
        f"{option} lacks {count:,} of the data's {noun}, such as {label} (key: {key}). Add them, "
        f"or exclude those {'samples' if layout.are_samples else 'features'}. {_POSITION_ADVICE}"
    )


def _take_values(vector: LabeledVector, indices: Array, fill_value: float) -> Array:
    values = vector.values.reshape(-1)
    if indices.min(initial=0) >= 0:
        return values[indices]
    padded = np.concatenate([values, [fill_value]], dtype=np.result_type(values, fill_value))
    return padded[np.maximum(indices, -1)]


def _create_ambiguity_error(
    option: str, shape: tuple[int, ...], alignments: Sequence[_Alignment], item_index: int
) -> OptionError:
    item = alignments[0].layout.axes.describe_item(item_index, "item")
    lines = [f"{option} has shape {shape} and no labels, and fits in two orders:"]
    for alignment in alignments:
        index = list(map(int, np.unravel_index(max(alignment.indices[item_index], 0), shape)))
        lines.append(f"  {alignment.layout.description}: {item} gets the value at {index}")
    advice = (
        "Give it labels, as an xarray.DataArray with coordinates, a pandas.Series with an index, "
        "or FILE:NAME."
    )
    return OptionError("\n".join([*lines, advice]))


def _create_shape_error(option: str, shape: tuple[int, ...], layout: Layout) -> OptionError:
    axes, inputs = layout.axes, layout.input_arrays
    source_name = inputs[0].source.source_name if len(inputs) == 1 else f"the {len(inputs)} inputs"
    return OptionError(
        f"{option} has shape {shape}, which does not fit "
        f"{dict(zip(axes.names, axes.shape, strict=True))} of {source_name} in just one way. Give "
        "one value for each, an axis of length 1 for each axis to repeat along, or labels that "
        "the data has too."
    )


def _is_in_order(vector: LabeledVector, layout: Layout) -> bool:
    has_same_dims = vector.dims in (None, layout.axes.names)
    has_same_items = layout.item_indices is None and vector.values.shape == layout.axes.shape
    return has_same_dims and has_same_items and not vector.has_labels


def join_vector(
    option: str,
    vector: LabeledVector,
    layouts: Sequence[Layout],
    required: Array | None,
    fill_value: float,
) -> Array:
    """Return the value of `vector` for each sample, or each feature, that the job uses.

    `layouts` are the orders that the vector may follow. Every item in the mask `required` (if
    None, all) needs exactly one key. The others get `fill_value` if they have none.
    """
    if len(layouts) == 1 and _is_in_order(vector, layouts[0]):
        return vector.values.reshape(-1)  # without an index array or a copy
    alignments, errors, shape = [], [], vector.values.shape
    for layout in layouts:
        try:
            if alignment := align_vector(option, vector, layout):
                if alignment.is_by_label and not alignment.mask_unresolved(required).any():
                    return _take_values(vector, alignment.indices, fill_value)
                alignments.append(alignment)
        except OptionError:
            raise
        except InputError as error:
            errors.append(error)
    resolved = [each for each in alignments if not each.mask_unresolved(required).any()]
    by_label = [each for each in alignments if each.is_by_label]
    if by_label or (alignments and not resolved):
        raise _create_key_error(option, (by_label or alignments)[0], required)
    if not resolved:
        raise errors[0] if errors else _create_shape_error(option, shape, layouts[0])
    first, *others = resolved
    values = _take_values(vector, first.indices, fill_value)
    for other in others:
        other_values = _take_values(vector, other.indices, fill_value)
        differs = (values != other_values) & ~(np.isnan(values) & np.isnan(other_values))
        if (differs := differs if required is None else differs & required).any():
            raise _create_ambiguity_error(option, shape, [first, other], int(differs.argmax()))
    return values
