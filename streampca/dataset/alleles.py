"""Find the variants whose two alleles are swapped between filesets."""

from dataclasses import replace

import numpy as np

from streampca.basics import Array
from streampca.dataset.label_keys import ALLELES, KeyPair, create_encoders
from streampca.dataset.label_lookup import are_stored_identically
from streampca.readers.labels import Axes, Coordinate, format_names

_MAX_LISTED_VARIANTS = 5
_PALINDROMIC_PAIRS = ({"A", "T"}, {"C", "G"})


def _compare_alleles(expected: Axes, actual: Axes, *, crosswise: bool) -> tuple[Array, Array]:
    """Return masks of the variants in which any known allele matches, and any conflicts."""
    has_match, has_conflict = np.zeros((2, expected.size), bool)
    for name, actual_name in zip(ALLELES, ALLELES[:: -1 if crosswise else 1], strict=True):
        pair = KeyPair(name, expected.coordinates[name], actual.coordinates[actual_name], name)
        label_encoder, key_encoder = create_encoders(pair)
        labels, keys = label_encoder.read_keys(), key_encoder.read_keys()
        is_known = ~(label_encoder.mask_nulls(labels) | key_encoder.mask_nulls(keys))
        has_match |= is_known & (labels == keys)
        has_conflict |= is_known & (labels != keys)
    return has_match, has_conflict


def have_alleles(*all_axes: Axes) -> bool:
    return all(len(a.names) == 1 and a.coordinates.keys() >= set(ALLELES) for a in all_axes)


def find_swapped_alleles(expected: Axes, actual: Axes) -> Array:
    """Return a mask of the variants for which `actual` counts the other allele of `expected`."""
    pairs = (KeyPair(n, expected.coordinates[n], actual.coordinates[n]) for n in ALLELES)
    if all(map(are_stored_identically, pairs)):
        return np.zeros(expected.size, bool)
    has_match, has_conflict = _compare_alleles(expected, actual, crosswise=False)
    has_cross_match, has_cross_conflict = _compare_alleles(expected, actual, crosswise=True)
    return np.asarray(~has_match & ~has_cross_conflict & (has_cross_match | has_conflict))


def swap_alleles(axes: Axes, is_swapped: Array) -> Axes:
    """Return `axes` with the two alleles exchanged where `is_swapped`."""
    alleles = [axes.coordinates[name].load() for name in ALLELES]
    swapped = {
        name: Coordinate.from_values(axes.names, values)
        for name, values in zip(ALLELES, np.where(is_swapped, alleles[::-1], alleles), strict=True)
    }
    return replace(axes, coordinates={**axes.coordinates, **swapped})


def describe_swapped_alleles(axes: Axes, is_swapped: Array, source_name: str, owner: str) -> str:
    indices = np.flatnonzero(is_swapped)
    names = format_names(
        [axes.get_item_name(int(i)) for i in indices[:_MAX_LISTED_VARIANTS]], len(indices)
    )
    note = (
        f"In {source_name}, the alleles of {len(indices):,} variant(s) are swapped relative to "
        f"{owner}, and count as 2 − dosage: {names}."
    )
    pairs = zip(*(axes.coordinates[name].load()[indices] for name in ALLELES), strict=True)
    if count := sum(set(pair) in _PALINDROMIC_PAIRS for pair in pairs):
        note += f" {count:,} of them are A/T or C/G, and are assumed to be on the same strand."
    return note
