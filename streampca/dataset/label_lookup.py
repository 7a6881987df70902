"""Compare labels by their canonical keys: position by position, or by a sorted lookup."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streampca.basics import Array, DType, split_range
from streampca.dataset.label_keys import (
    ALLELES,
    KeyEncoder,
    KeyPair,
    create_encoders,
    get_scale_attributes,
)
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.labels.batches import TEXT, zip_batches

MISSING_KEY, REPEATED_KEY = -2, -3
"""Indices for a label that the keys lack, and for one that they have several times."""

_FLOAT32_ROUNDING = 2e-7
_MAX_STEP_COUNT = 10_000  # more labels are a grid of several dimensions, or scattered points
_BATCH_SIZE = 1 << 16
_MIN_DISTINCT_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class Lookup:
    indices: Array
    """For each label, the index of its key, `MISSING_KEY` or `REPEATED_KEY`."""
    is_identical: bool
    """Whether the keys are the labels in the same order, in which case they may repeat."""

    def resolve_indices(self) -> Array:
        return create_range(self.indices.size) if self.is_identical else self.indices


def get_index_dtype(count: int) -> DType:
    return np.dtype(np.int32 if count < 2**31 else np.int64)


def create_range(count: int) -> Array:
    return np.arange(count, dtype=get_index_dtype(count))


def have_same_origin(labels: Coordinate, other: Coordinate | None) -> bool:
    """Return True if both are known to be the same stored labels, without reading them."""
    if other is None:
        return False
    return labels is other or (labels.origin is not None and labels.origin is other.origin)


def are_stored_identically(pair: KeyPair) -> bool:
    """Return True if both sides have the same bytes and units. Each is read at most once."""
    labels, keys = pair.labels, pair.keys
    return have_same_origin(labels, keys) or (
        get_scale_attributes(labels) == get_scale_attributes(keys) and labels.digest == keys.digest
    )


def has_distinct_labels(labels: Coordinate) -> bool:
    """Return True if nearly all `labels` differ, as identifiers do and categories do not."""
    hashes = KeyEncoder(labels, TEXT, str).read_keys()
    return len(np.unique(hashes)) >= _MIN_DISTINCT_FRACTION * len(hashes)


def _compute_tolerance(key_batches: Iterable[Array], *, is_longitude: bool) -> float:
    """Allow for float32 rounding, but for no more than a quarter of the mean key spacing."""
    low, high, count = math.inf, -math.inf, 0
    for batch in key_batches:
        if (finite := batch[np.isfinite(batch)]).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
            count += finite.size
    rounding = _FLOAT32_ROUNDING * max(-low, high, 360 if is_longitude else 0)
    return min(rounding, (high - low) / min(count, _MAX_STEP_COUNT) / 4) if high > low else rounding


def find_first_difference(pair: KeyPair, mask: Array | None = None) -> int | None:
    """Return the first flat index in `mask` at which the sides of `pair` differ, or None.

    It holds one batch of labels at a time. An unknown allele equals any allele.
    """
    if are_stored_identically(pair):
        return None
    labels, keys = create_encoders(pair)
    start, is_float = 0, keys.dtype.kind == "f"
    if is_float:
        tolerance = _compute_tolerance(labels.iterate_keys(), is_longitude=pair.is_longitude)
    for expected, actual in zip_batches(labels.iterate_keys(), keys.iterate_keys()):
        is_equal = expected == actual
        if is_float:
            for offset in _list_offsets(is_longitude=pair.is_longitude):
                is_equal |= np.isclose(expected + offset, actual, 0, tolerance, equal_nan=True)
        if pair.standard_name in ALLELES:
            is_equal |= labels.mask_nulls(expected) | keys.mask_nulls(actual)
        if mask is not None:
            is_equal |= ~mask[start : start + len(expected)]
        if not is_equal.all():
            return start + int(is_equal.argmin())
        start += len(expected)
    return None


def _list_offsets(*, is_longitude: bool) -> tuple[int, ...]:
    """An exact longitude comes last, and so wins on a grid that has both 0 and 360."""
    return (-360, 360, 0) if is_longitude else (0,)


def _compute_search_tolerance(labels: Array, sorted_keys: Array, *, is_longitude: bool) -> float:
    """Limit `_compute_tolerance` so that a label matches only one distinct key."""
    if labels.dtype.kind != "f":
        return 0
    labels, keys = labels[np.isfinite(labels)], sorted_keys[np.isfinite(sorted_keys)]
    if not ((labels % 1).any() or (keys % 1).any()):  # integer identifiers must match exactly
        return 0
    steps = np.diff(keys)
    tolerance = _compute_tolerance([keys], is_longitude=is_longitude)
    return float(min(tolerance, steps[steps > 0].min(initial=np.inf) / 4))


def _search(
    labels: Array, keys: Array, *, is_longitude: bool = False, allow_repeats: bool = False
) -> Lookup:
    """Find each of `labels` in `keys`. With `allow_repeats`, a repeated key gives its first."""
    order = np.argsort(keys, kind="stable").astype(get_index_dtype(len(keys)))
    sorted_keys = keys[order]
    tolerance = _compute_search_tolerance(labels, sorted_keys, is_longitude=is_longitude)
    indices = np.full(len(labels), MISSING_KEY, order.dtype)
    is_identical = len(labels) == len(keys)
    for batch in split_range(len(labels), _BATCH_SIZE):
        if is_identical and not np.array_equal(labels[batch], keys[batch], equal_nan=True):
            is_identical = tolerance > 0 and np.allclose(labels[batch], keys[batch], 0, tolerance)
        for offset in _list_offsets(is_longitude=is_longitude):
            shifted = labels[batch] + offset if offset else labels[batch]
            bounds = (shifted - tolerance, shifted + tolerance) if tolerance else (shifted, shifted)
            start = np.searchsorted(sorted_keys, bounds[0], "left")
            count = np.searchsorted(sorted_keys, bounds[1], "right") - start
            indices[batch][count > 0] = order[start[count > 0]]
            if not allow_repeats:
                indices[batch][count > 1] = REPEATED_KEY
    return Lookup(indices, is_identical)


def look_up_labels(
    pair: KeyPair, key_count: int, *, allow_repeats: bool = False, match_nulls: bool = False
) -> Lookup | None:
    """Find the key of each label. Return None unless `pair.keys` has `key_count` keys.

    A missing label has no key, unless `match_nulls` is set, as for a gene called nan.
    """
    if have_same_origin(pair.labels, pair.keys):
        return Lookup(create_range(key_count), is_identical=True)
    label_encoder, key_encoder = create_encoders(pair)
    labels, keys = label_encoder.read_keys(), key_encoder.read_keys()
    if len(keys) != key_count:
        return None
    is_longitude = pair.is_longitude and label_encoder.dtype != TEXT
    lookup = _search(labels, keys, is_longitude=is_longitude, allow_repeats=allow_repeats)
    if not match_nulls:
        lookup.indices[label_encoder.mask_nulls(labels)] = MISSING_KEY
    return lookup


def look_up_items(pairs: Sequence[KeyPair], axes: Axes, key_count: int) -> Lookup | None:
    """Find the table row of each item of `axes`. Several `pairs` form one compound key."""

    def broadcast(pair: KeyPair, indices: Array) -> Array:
        return axes.broadcast(pair.labels.dims, axes.reshape_batches(pair.labels, [indices]))

    if len(pairs) == 1:
        if (lookup := look_up_labels(pairs[0], key_count)) is None or len(axes.names) == 1:
            return lookup
        return Lookup(broadcast(pairs[0], lookup.resolve_indices()), is_identical=False)
    item_codes, row_codes = np.zeros(axes.size, np.int64), np.zeros(key_count, np.int64)
    for pair in pairs:
        if (lookup := look_up_labels(pair, key_count, allow_repeats=True)) is None:
            return None
        keys = create_encoders(replace(pair, labels=pair.keys))[0].read_keys()
        key_codes = _search(keys, keys, allow_repeats=True).indices
        label_codes = broadcast(pair, lookup.resolve_indices())
        is_found = (item_codes >= 0) & (label_codes >= 0)
        # Each code is the first row with the same keys so far, so the products stay in int64.
        item_codes = np.where(is_found, item_codes * key_count + key_codes[label_codes], -1)
        row_codes = row_codes * key_count + key_codes
        item_codes, row_codes = (
            _search(codes, row_codes, allow_repeats=True).indices.astype(int)
            for codes in (item_codes, row_codes)
        )
    return _search(item_codes, row_codes)
