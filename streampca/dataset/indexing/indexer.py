"""The outer indexer of an input's samples or features, and the labels that result from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from streampca.basics import Array
from streampca.readers.indexing.axis_indexer import ABSENT
from streampca.readers.labels import Axes, Coordinate

__all__ = ["ABSENT", "OuterIndexer"]


def _take_batches(labels: Coordinate, label_count: int, indices: Array) -> Iterator[Array]:
    """Yield the `labels` at ascending `indices`, one batch at a time."""
    start = 0
    for batch in labels.iterate_checked_batches(label_count):
        first, last = np.searchsorted(indices, [start, start + len(batch)])
        if first < last:
            yield batch[indices[first:last] - start]
        start += len(batch)


def _take_labels(
    labels: Coordinate, shape: list[int], indices: list[Array], new_shape: list[int]
) -> Array:
    return np.reshape(labels.load().reshape(shape)[np.ix_(*indices)], new_shape)


@dataclass(frozen=True, eq=False)
class OuterIndexer:
    """An outer indexer, which maps the `stored` sample or feature axes to those of a job."""

    stored: Axes
    indices: Mapping[str, Array] = field(default_factory=dict)
    """The selected stored indices, by axis name. An axis that is not listed is whole."""
    dropped_dims: frozenset[str] = frozenset()
    """The axes with one selected index that the result does not have."""
    replaced_coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    """Coordinates that replace the stored ones, such as longitudes shifted by 360°."""
    cell_mask: Array | None = None
    """On a curvilinear grid, a mask of the selected stored items. The indices are its bounds."""
    aligned_axes: Axes | None = None
    """The target of an alignment, which replaces the resulting axes."""
    is_flipped: Array | None = None
    """A mask of the resulting features that are read as 2 − value, for swapped alleles."""

    @property
    def is_whole(self) -> bool:
        has_changes = (
            self.indices or self.dropped_dims or self.replaced_coordinates or self.aligned_axes
        )
        return not has_changes and self.cell_mask is None and self.is_flipped is None

    @property
    def has_absent(self) -> bool:
        return any(ABSENT in indices for indices in self.indices.values())

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of indices along each stored axis, including the dropped axes."""
        sizes = zip(self.stored.names, self.stored.shape, strict=True)
        return tuple(len(self.indices[n]) if n in self.indices else size for n, size in sizes)

    def _get_stored_size(self, dim: str) -> int:
        return self.stored.shape[self.stored.names.index(dim)]

    def compute_mask(self) -> Array:
        """Return a mask of the resulting items that are selected, within the bounding box."""
        if self.cell_mask is None:
            return np.ones(self.axes.size, bool)
        return self.take(self.cell_mask).astype(bool)

    def get_indices(self, dim: str) -> Array:
        """Return the selected stored indices along `dim`."""
        indices = self.indices.get(dim)
        return np.arange(self._get_stored_size(dim)) if indices is None else indices

    def select_indices(self, indices_by_dim: Mapping[str, Array]) -> OuterIndexer:
        """Compose with indices into the result, by axis name. They may be `ABSENT`."""
        composed = dict(self.indices)
        for dim, indices in indices_by_dim.items():
            composed[dim] = np.where(indices == ABSENT, ABSENT, self.get_indices(dim)[indices])
            if np.array_equal(composed[dim], np.arange(self._get_stored_size(dim))):
                del composed[dim]
        return replace(self, indices=composed)

    def compute_flat_indices(self) -> Array:
        """Return the flat stored index of each resulting item, or `ABSENT`."""
        flat = np.zeros((), np.intp)
        for dim, size in zip(self.stored.names, self.stored.shape, strict=True):
            outer, inner = flat[..., None], self.get_indices(dim)
            flat = np.where((outer == ABSENT) | (inner == ABSENT), ABSENT, outer * size + inner)
        return flat.reshape(-1)

    def take(self, values: Array) -> Array:
        """Index `values`, which has one value for each stored item. Absent items get NaN."""
        if not self.indices:
            return values
        flat = self.compute_flat_indices()
        return np.where(flat == ABSENT, np.nan, values[flat]) if ABSENT in flat else values[flat]

    def _index_coordinate(self, labels: Coordinate) -> Coordinate:
        dims = tuple(dim for dim in labels.dims if dim not in self.dropped_dims)
        if dims == labels.dims and self.indices.keys().isdisjoint(dims):
            return labels
        shape = list(map(self._get_stored_size, labels.dims))
        indices = list(map(self.get_indices, labels.dims))
        if len(shape) == 1 and (np.diff(indices[0]) > 0).all():
            read = partial(_take_batches, labels, shape[0], indices[0])
            selected = Coordinate.from_batches(dims, read, labels.attrs)
            return replace(selected, is_index=labels.is_index)
        new_shape = [len(self.get_indices(dim)) for dim in dims]
        return Coordinate(
            dims, partial(_take_labels, labels, shape, indices, new_shape), labels.attrs
        )

    def index_coordinates(self, coordinates: Mapping[str, Coordinate]) -> Axes:
        """Return the resulting axes with the stored `coordinates`, or none if an item is absent."""
        stored = replace(self.stored, coordinates={} if self.has_absent else coordinates)
        return OuterIndexer(stored, self.indices, self.dropped_dims).axes

    @cached_property
    def axes(self) -> Axes:
        """The resulting axes. Their labels are indexed lazily."""
        if self.aligned_axes or self.is_whole:
            return self.aligned_axes or self.stored
        sizes = dict(zip(self.stored.names, self.shape, strict=True))
        names = tuple(name for name in sizes if name not in self.dropped_dims)
        coordinates = {
            name: self._index_coordinate(self.replaced_coordinates.get(name, labels))
            for name, labels in self.stored.coordinates.items()
            if not set(labels.dims) <= self.dropped_dims
        }
        return Axes(names, tuple(sizes[name] for name in names), coordinates, self.stored.named)
