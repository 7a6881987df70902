"""Concatenate the axes and labels of several inputs along their first axis."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from streampca.basics import Array
from streampca.dataset.label_keys import create_pair
from streampca.dataset.label_lookup import find_first_difference
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.labels.times import LazyAttributes, unify_time_units


class _ConcatenatedLabels:
    """One coordinate of every input. Their times are converted to common units on first use."""

    def __init__(self, coordinates: Sequence[Coordinate]) -> None:
        self._stored_coordinates = coordinates

    @cached_property
    def _coordinates(self) -> Sequence[Coordinate]:
        return unify_time_units(self._stored_coordinates)

    def get_attrs(self) -> Mapping[str, object]:
        return self._coordinates[0].attrs

    def iterate_batches(self) -> Iterator[Array]:
        for coordinate in self._coordinates:
            yield from coordinate.iterate_batches()


def concatenate_axes(all_axes: Sequence[Axes]) -> Axes:
    """Keep the first axis's coordinates that all inputs have, and the others where all agree."""
    first = all_axes[0]
    if len(all_axes) == 1:
        return first
    if any((axes.names, axes.shape[1:]) != (first.names, first.shape[1:]) for axes in all_axes):
        return Axes.create_unnamed("sample", [sum(axes.size for axes in all_axes)])
    shape = (sum(axes.shape[0] for axes in all_axes), *first.shape[1:])
    sizes, coordinates = dict(zip(first.names, shape, strict=True)), {}
    for name, labels in first.coordinates.items():
        versions = [axes.coordinates[name] for axes in all_axes if name in axes.coordinates]
        if any(other.dims != labels.dims for other in versions):
            continue
        if first.names[0] not in labels.dims:
            pairs = (create_pair(name, labels, other, name) for other in versions[1:])
            if all(find_first_difference(pair) is None for pair in pairs):
                coordinates[name] = labels
        elif labels.dims[0] == first.names[0] and len(versions) == len(all_axes):
            concatenated = _ConcatenatedLabels(versions)
            coordinates[name] = Coordinate.from_batches(
                labels.dims,
                concatenated.iterate_batches,
                LazyAttributes(concatenated.get_attrs),
                shape=tuple(sizes[dim] for dim in labels.dims),
            )
    return Axes(first.names, shape, coordinates, first.named)
