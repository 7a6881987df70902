"""Resolve the selectors of `select` on each input's coordinates."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from streampca.basics import Array
from streampca.dataset.indexing.indexer import OuterIndexer
from streampca.dataset.indexing.matching import get_date_part, match_selector
from streampca.dataset.indexing.selectors import Labels, LabelSelector, convert_to_indices
from streampca.dataset.indexing.sources import IndexerPair
from streampca.dataset.input_array import InputArray
from streampca.dataset.named_vectors import as_dates, create_unknown_name_error, find_vector
from streampca.errors import OptionError
from streampca.options import format_selector, format_suggestion
from streampca.readers.labels import Axes, Coordinate, dates, format_names
from streampca.readers.labels.batches import TEXT
from streampca.readers.labels.groups import MISSING_TEXTS, get_natural_sort_key, normalize_label
from streampca.readers.labels.times import format_labels

MAX_SUGGESTED_LABEL_COUNT = 50_000

type Selectors = Mapping[str, LabelSelector]


class NothingSelectedError(OptionError):
    """`select` leaves no sample, or no feature."""

    along_features = False


def _mask_indices(selector: LabelSelector, size: int) -> Array:
    if (indices := convert_to_indices(selector)) is None:
        raise ValueError("it has no coordinate, so give positions")
    mask = np.zeros(size, bool)
    try:
        mask[indices] = True
    except IndexError:
        raise ValueError(f"its positions are 0 to {size - 1}") from None
    return mask


class _IndexerBuilder:
    """The intersection of the masks on one input's sample axes, or on its feature axes."""

    def __init__(self, axes: Axes) -> None:
        self.axes = axes
        self._masks = {name: np.ones(axes.shape[i], bool) for i, name in enumerate(axes.names)}
        self._cell_mask: Array | None = None  # from coordinates with several dimensions
        self._scalar_dims: set[str] = set()
        self._longitudes: dict[str, Coordinate] = {}

    def add_mask(self, dims: Sequence[str], mask: Array, *, is_scalar: bool) -> None:
        if len(dims) > 1:
            cells = self.axes.broadcast(dims, mask).reshape(self.axes.shape)
            self._cell_mask = cells if self._cell_mask is None else self._cell_mask & cells
        else:
            self._masks[dims[0]] &= mask
            self._scalar_dims.update(dims if is_scalar else ())

    def shift_longitudes(
        self, name: str, vector: Coordinate, shift: Callable[[Array], Array]
    ) -> None:
        """Relabel a monotonic longitude axis, so that the selected region is contiguous."""
        stored = vector.load()
        if len(vector.dims) > 1 or stored.dtype.kind == "u" or name not in self.axes.coordinates:
            return
        steps, shifted = np.diff(stored), shift(stored)
        if ((steps > 0).all() or (steps < 0).all()) and not np.array_equal(shifted, stored):
            self._longitudes[name] = Coordinate.from_values(vector.dims, shifted, vector.attrs)

    def build_indexer(self) -> OuterIndexer:
        by_dim = {dim: np.flatnonzero(mask) for dim, mask in self._masks.items()}
        if self._cell_mask is not None:  # take the bounding box of the cells
            cells = np.nonzero(self._cell_mask[np.ix_(*by_dim.values())])
            bounds = [slice(c.min(), c.max() + 1) if c.size else slice(0) for c in cells]
            by_dim = {dim: by_dim[dim][each] for dim, each in zip(by_dim, bounds, strict=True)}
        for longitudes in self._longitudes.values():
            indices = by_dim[dim := longitudes.dims[0]]
            # This sorts them, and drops a first meridian that is repeated at the end.
            by_dim[dim] = indices[np.unique(longitudes.values[indices], return_index=True)[1]]
        inside = None if self._cell_mask is None else self._cell_mask.reshape(-1)
        dropped = [dim for dim in by_dim if dim in self._scalar_dims and len(by_dim[dim]) == 1]
        dropped_dims = frozenset(dropped[: len(by_dim) - 1])
        indexer = OuterIndexer(self.axes, {}, dropped_dims, self._longitudes, inside)
        return indexer.select_indices(by_dim)


class SelectorResolver:
    """Resolves selectors on one input at a time, and records what matched in any of `inputs`."""

    def __init__(self, inputs: Sequence[InputArray], index_names: Collection[str] = ()) -> None:
        """The selectors of the axes in `index_names` are indices, even if they have labels."""
        self._inputs, self._index_names = inputs, index_names
        self._matched_names: set[str] = set()
        self._missing_labels: dict[str, list[str]] = {}
        self.feature_names: set[str] = set()
        """The names whose selectors apply along the features."""
        self.positional_names: set[str] = set()
        """The names of axes without a coordinate, whose selectors are indices."""
        # Indices along the first sample axis continue from one input to the next.
        stops = np.cumsum([each.samples.shape[0] for each in inputs]).tolist()
        self._stacked_size, self._stops = stops[-1], dict(zip(inputs, stops, strict=True))
        self._stacked_masks: dict[str, Array] = {}

    def _apply_indices(
        self, input_array: InputArray, builder: _IndexerBuilder, name: str, selector: LabelSelector
    ) -> Array:
        self.positional_names.add(name)
        size = builder.axes.shape[builder.axes.names.index(name)]
        if builder.axes is input_array.samples and name == builder.axes.names[0]:
            if name not in self._stacked_masks:
                self._stacked_masks[name] = _mask_indices(selector, self._stacked_size)
            stop = self._stops[input_array]
            mask = self._stacked_masks[name][stop - size : stop]
        else:
            mask = _mask_indices(selector, size)
        builder.add_mask([name], mask, is_scalar=selector.is_scalar)
        return mask

    def _apply_labels(
        self, vector: Coordinate, builder: _IndexerBuilder, name: str, selector: LabelSelector
    ) -> Array:
        match = match_selector(selector, name, vector, builder.axes)
        mask = builder.axes.reshape_batches(vector, match.masks)
        is_scalar = selector.is_scalar and vector.dims == (name,) and not match.is_date
        builder.add_mask(vector.dims, mask, is_scalar=is_scalar)
        if match.shift_longitudes:
            builder.shift_longitudes(name, vector, match.shift_longitudes)
        if (date_part := get_date_part(name)) is None:
            missing = set(match.missing_labels)
            previous = self._missing_labels.get(name, match.missing_labels)
            self._missing_labels[name] = [label for label in previous if label in missing]
        elif mask.any() and isinstance(selector, Labels):
            # A short record may lack a listed month, but month 13 is an error.
            for label in selector.labels:
                dates.validate_date_component(date_part, label)
        return mask

    def resolve(self, input_array: InputArray, selectors: Selectors) -> IndexerPair:
        """Return the indexers of the samples and the features. Either may be empty."""
        both_axes = samples, features = input_array.samples, input_array.features
        if not selectors:
            return OuterIndexer(samples), OuterIndexer(features)
        builders = _IndexerBuilder(samples), _IndexerBuilder(features)
        for name, selector in selectors.items():
            is_axis = name in samples.names + features.names
            has_labels = any(name in axes.coordinates for axes in both_axes)
            is_positional = is_axis and (name in self._index_names or not has_labels)
            vector = None if is_positional else find_vector(input_array, name)
            if vector is None and not is_axis:
                axis_names = (*samples.names, *features.names)
                raise create_unknown_name_error(input_array, "select", name, *axis_names)
            is_feature = (name if vector is None else vector.dims[0]) not in samples.names
            self.feature_names.update([name] if is_feature else [])
            try:
                if vector is None:
                    mask = self._apply_indices(input_array, builders[is_feature], name, selector)
                else:
                    mask = self._apply_labels(vector, builders[is_feature], name, selector)
            except OptionError:
                raise
            except (ValueError, TypeError, OverflowError) as reason:
                text, source_name = (
                    format_selector(name, selector.value),
                    input_array.source.source_name,
                )
                raise OptionError(f"Cannot select {text} in {source_name}: {reason}.") from None
            self._matched_names.update([name] if mask.any() else [])
        return builders[0].build_indexer(), builders[1].build_indexer()

    def _describe_labels(self, name: str, requested: str) -> str:
        """Return a sentence on the range of the vector `name`, or its labels near `requested`."""
        if name in self.positional_names:
            return f"{name} has no coordinate, so it counts positions from 0."
        texts: set[str] = set()
        extremes: list[tuple[float, str]] = []
        for vector in filter(None, (find_vector(each, name) for each in self._inputs)):
            time = as_dates(vector)
            for batch in (time or vector).iterate_batches():
                if batch.dtype == TEXT:
                    texts.update(batch if len(texts) < MAX_SUGGESTED_LABEL_COUNT else ())
                    continue
                keys = dates.to_unix_days(batch, time.attrs) if time else batch.astype(float)
                if np.isfinite(keys).any():
                    ends = [np.nanargmin(keys), np.nanargmax(keys)]
                    labels = format_labels(batch[ends], vector.attrs)
                    extremes += zip(keys[ends], map(normalize_label, labels), strict=True)
        if texts:
            known = sorted(texts - set(MISSING_TEXTS), key=get_natural_sort_key)
            return format_suggestion(requested, known)
        if not extremes:
            return f"{name} is missing throughout."
        return f"{name} runs from {min(extremes)[1]} to {max(extremes)[1]}."

    def create_empty_error(self, selectors: Selectors, source_name: str) -> NothingSelectedError:
        for name, selector in selectors.items():
            if name not in self._matched_names:
                value = selector.value
                hint = self._describe_labels(name, value if isinstance(value, str) else "")
                message = f"{format_selector(name, value)} selects nothing of {source_name}. {hint}"
                error = NothingSelectedError(message)
                error.along_features = name in self.feature_names
                return error
        text = ", ".join(
            format_selector(name, selector.value) for name, selector in selectors.items()
        )
        return NothingSelectedError(f"{text} together select nothing of {source_name}. Widen one.")

    def require_listed_labels(self, selectors: Selectors, source_name: str) -> None:
        """Refuse a list with a label that no input has, since it is probably mistyped."""
        for name in selectors:
            if missing := self._missing_labels.get(name):
                raise OptionError(
                    f"select lists {format_names(missing)} for {name}, which {source_name} does "
                    f"not have. {self._describe_labels(name, missing[0])}"
                )
