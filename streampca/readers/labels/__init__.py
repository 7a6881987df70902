"""Names and lazy coordinates of the sample axes or the feature axes."""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from streampca.basics import Array, DType
from streampca.errors import InputError
from streampca.readers.labels.batches import (
    TEXT,
    as_labels,
    concatenate_batches,
    encode_for_checksum,
    measure_resident_bytes,
    split_batches,
)
from streampca.readers.labels.groups import normalize_label
from streampca.readers.labels.times import format_labels, is_time

_MAX_PADDED_BYTES = 8 << 20
MAX_LISTED_NAMES = 5


def _load_batches(read: Callable[[], Iterable[Array]], shape: tuple[int, ...]) -> Array:
    return concatenate_batches(map(as_labels, read())).reshape(shape)


def _create_count_error(coordinate: Coordinate, actual: int, expected: int) -> InputError:
    return InputError(
        f"The input has {actual} labels along {', '.join(coordinate.dims)}, where its values "
        f"need {expected}. It is damaged: restore it from a good copy."
    )


@dataclass(frozen=True, eq=False)
class Coordinate:
    """Labels along some axes. They are read lazily, since there may be one for each sample."""

    dims: tuple[str, ...]
    load: Callable[[], Array]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    read: Callable[[], Iterable[Array]] | None = None
    """Yields the labels that `load` returns, in batches."""
    origin: object = None
    """The object that stores the labels. Coordinates with the same origin are equal."""
    is_index: bool = False
    """True for a table's pandas index, in a DataFrame or in a file written from one."""
    is_categorical: bool = False
    """True if the labels are stored as categories, so that numbers are not a quantity."""

    @classmethod
    def from_values(
        cls, dims: Iterable[str], values: ArrayLike, attrs: Mapping[str, object] | None = None
    ) -> Coordinate:
        """Create a coordinate from in-memory `values`."""
        return cls(tuple(dims), partial(as_labels, np.asarray(values)), dict(attrs or {}))

    @classmethod
    def from_batches(
        cls,
        dims: Iterable[str],
        read: Callable[[], Iterable[Array]],
        attrs: Mapping[str, Any] | None = None,
        *,
        shape: tuple[int, ...] = (-1,),
        origin: object = None,
    ) -> Coordinate:
        """Create a coordinate from the batches of `read`. Several `dims` require `shape`."""
        load = partial(_load_batches, read, shape)
        return cls(tuple(dims), load, {} if attrs is None else attrs, read, origin)

    @cached_property
    def values(self) -> Array:
        """All the labels, cached. Along the samples, iterate over batches instead."""
        return as_labels(self.load())

    def iterate_batches(self) -> Iterator[Array]:
        """Yield the labels in C order, as flat arrays of bounded size, without caching them."""
        return map(as_labels, split_batches(self.load()) if self.read is None else self.read())

    def read_dtype(self) -> DType:
        """Return the dtype of the first batch."""
        return next(self.iterate_batches(), np.empty(0)).dtype

    def iterate_checked_batches(self, expected_count: int) -> Iterator[Array]:
        """Yield the batches. Raise InputError unless they have `expected_count` labels in all."""
        actual_count = 0
        for batch in self.iterate_batches():
            actual_count += len(batch)
            if actual_count <= expected_count:
                yield batch
        if actual_count != expected_count:
            raise _create_count_error(self, actual_count, expected_count)

    def format_label(self, index: int) -> str | None:
        """Return the label at flat `index` for a message, or None if there are too few labels."""
        for batch in self.iterate_batches():
            if index < len(batch):
                if batch.dtype == TEXT:
                    return str(batch[index])
                if not is_time(self.attrs) and batch.dtype.kind != "M":
                    return normalize_label(batch[index])
                text = str(format_labels(batch[index : index + 1], self.attrs)[0])
                return text.removesuffix(" 00:00:00")
            index -= len(batch)
        return None

    @cached_property
    def nbytes(self) -> int:
        """The memory that `values` would occupy, computed without loading them all."""
        return sum(map(measure_resident_bytes, self.iterate_batches()))

    @cached_property
    def digest(self) -> tuple[frozenset[str], bytes]:
        """The labels' dtypes and SHA-256, so that comparing many files reads each only once."""
        dtypes, content_hash = set(), hashlib.sha256()
        for batch in self.iterate_batches():
            dtypes.add(batch.dtype.str)
            content_hash.update(encode_for_checksum(batch))
        return frozenset(dtypes), content_hash.digest()


@dataclass(frozen=True, eq=False)
class Axes:
    """The axes of the samples or of the features. An item is one sample or one feature."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    named: bool = True
    """True if `names` come from the input, and False if they are generated."""

    @classmethod
    def create_unnamed(cls, prefix: str, shape: Sequence[int]) -> Axes:
        """Create axes with names generated from `prefix`."""
        names = [prefix] if len(shape) == 1 else [f"{prefix}_{i}" for i in range(len(shape))]
        return cls(tuple(names), tuple(shape), named=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def broadcast(self, dims: Sequence[str], values: Array) -> Array:
        """Broadcast `values` along `dims` to a flat array with one value for each item."""
        order = sorted(range(len(dims)), key=lambda i: self.names.index(dims[i]))
        shape = [n if name in dims else 1 for name, n in zip(self.names, self.shape, strict=True)]
        return np.broadcast_to(values.transpose(order).reshape(shape), self.shape).reshape(-1)

    def get_shape(self, dims: Iterable[str]) -> tuple[int, ...]:
        return tuple(self.shape[self.names.index(dim)] for dim in dims)

    def count_labels(self, coordinate: Coordinate) -> int:
        sizes = zip(self.names, self.shape, strict=True)
        return math.prod(size for name, size in sizes if name in coordinate.dims)

    def reshape_batches(self, coordinate: Coordinate, batches: list[Array]) -> Array:
        """Concatenate `batches`, with one value for each label, into `coordinate`'s shape."""
        values = np.concatenate(batches or [np.empty(0)])
        if values.size != (label_count := self.count_labels(coordinate)):
            raise _create_count_error(coordinate, values.size, label_count)
        return values.reshape(self.get_shape(coordinate.dims))

    @property
    def label_bytes(self) -> int:
        """The memory that all the coordinates occupy when loaded, as in a model."""
        return sum(coordinate.nbytes for coordinate in self.coordinates.values())

    def load_coordinates(self) -> Axes:
        """Return a copy with every coordinate in memory, independent of the input."""
        in_memory = {
            name: Coordinate.from_values(coordinate.dims, coordinate.load(), coordinate.attrs)
            for name, coordinate in self.coordinates.items()
        }
        return replace(self, coordinates=in_memory)

    def drop_coordinates(self) -> Axes:
        """Return a copy with no coordinates."""
        return replace(self, coordinates={})

    def get_item_coordinate(self) -> Coordinate | None:
        """Return the coordinate that labels each item, if there is a single axis and it has one."""
        return self.coordinates.get(self.names[0]) if len(self.names) == 1 else None

    def load_item_labels(self) -> Array | None:
        """Load each item's label. Text has a fixed-width dtype if its padding is small."""
        if (coordinate := self.get_item_coordinate()) is None:
            return None
        labels = coordinate.values
        if labels.dtype == TEXT:
            padded_dtype = np.dtype((str, max(map(len, labels), default=0)))
            if padded_dtype.itemsize * labels.size <= _MAX_PADDED_BYTES:
                return labels.astype(padded_dtype)
        return labels

    def get_item_name(self, item_index: int) -> str:
        """Return an item's text label, or else its description."""
        coordinate = self.get_item_coordinate()
        has_text = coordinate and coordinate.read_dtype() == TEXT
        label = coordinate.format_label(item_index) if coordinate and has_text else None
        return self.describe_item(item_index, "column") if label is None else label

    def format_item_label(self, coordinate: Coordinate, item_index: int) -> str | None:
        """Return the label that `coordinate` has for the item at the flat `item_index`."""
        indices = np.unravel_index(item_index, self.shape)
        key = [indices[self.names.index(dim)] for dim in coordinate.dims]
        index = np.ravel_multi_index(key, self.get_shape(coordinate.dims))
        return coordinate.format_label(int(index))

    def describe_item(self, item_index: int, axis_noun: str) -> str:
        """Describe an item, as "lat=30, lon=270", "y index 3, x index 5" or "column 5".

        NAME=VALUE is always a label, as in `select`. `axis_noun` names a single unnamed axis.
        Labels are read in batches, and not cached.
        """
        if len(self.shape) == 1 and not self.named:
            return f"{axis_noun} {item_index}"
        terms = []
        for name, index in zip(self.names, np.unravel_index(item_index, self.shape), strict=True):
            coordinate = self.coordinates.get(name)
            is_dimension = coordinate and coordinate.dims == (name,)
            label = coordinate.format_label(int(index)) if coordinate and is_dimension else None
            terms.append(f"{name} index {index}" if label is None else f"{name}={label}")
        for name, coordinate in self.coordinates.items():  # such as a curvilinear grid's lat, lon
            if len(coordinate.dims) > 1 and not any(d in self.coordinates for d in coordinate.dims):
                terms.append(f"{name}={self.format_item_label(coordinate, item_index)}")
        return ", ".join(terms)


def format_names(names: Sequence[str], total_count: int | None = None) -> str:
    """Format the first few `names`, and how many more of `total_count` there are."""
    listed = ", ".join(names[:MAX_LISTED_NAMES])
    omitted_count = (len(names) if total_count is None else total_count) - MAX_LISTED_NAMES
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed
