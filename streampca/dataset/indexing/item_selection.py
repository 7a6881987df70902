"""Resolve `select_samples` and `select_features` to a mask of a dataset's items."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.basics import Array
from streampca.dataset.dataset import Dataset
from streampca.dataset.indexing import positions, selectors
from streampca.dataset.indexing.selector_resolver import MAX_SUGGESTED_LABEL_COUNT
from streampca.dataset.label_keys import make_names_unique
from streampca.dataset.vectors import label_files
from streampca.dataset.vectors.keys import find_key_match
from streampca.dataset.vectors.layouts import get_selected_layout
from streampca.dataset.vectors.vector_files import find_file_reference
from streampca.dataset.vectors.vector_readers import attach_pandas_index
from streampca.dataset.vectors.vectors import resolve_vector
from streampca.errors import InputError, OptionError
from streampca.options import format_suggestion
from streampca.readers.labels import Axes
from streampca.readers.labels.batches import as_text

if TYPE_CHECKING:
    import pandas as pd


def list_vector_scopes(dataset: Dataset, value: Any) -> list[Dataset]:
    """Return the datasets that each resolve the feature vector `value`.

    A name or a grid applies to each variable, and a flat array of all features to the whole.
    """
    is_array = not isinstance(value, str | os.PathLike) and not hasattr(value, "dims")
    is_flat = is_array and np.shape(value) == (dataset.shape[1],)
    return [dataset] if is_flat else list(dataset.variables)


@dataclass(frozen=True)
class ItemSelection:
    """Resolves `option` on the samples of `dataset` or, if not `are_samples`, its features."""

    dataset: Dataset
    option: str
    are_samples: bool
    notes: list[str] = field(default_factory=list)
    """What the user should know about the masks that were computed."""

    @property
    def _axes(self) -> Axes:
        return self.dataset.samples if self.are_samples else self.dataset.features

    def compute_mask(self, value: object) -> Array:
        """Return a boolean for each item, given the option's `value`."""
        mask = self._resolve(selectors.parse_item_selector(self.option, value))
        if not mask.any():
            raise OptionError(f"{self.option} selects nothing.")
        return mask

    def _resolve(self, selector: selectors.ItemSelector) -> Array:
        match selector:
            case slice() | np.ndarray():
                return self._mask_indices(selector)
            case selectors.Labels(labels):
                return self._mask_labels(set(labels))
            case selectors.LabelFile(path):
                return self._mask_label_file(path)
            case selectors.PandasIndex(index):
                return self._mask_pandas_index(index)
        try:
            return self._mask_vector(selector.value)
        except OptionError:
            if (mask := self._mask_file_reference(selector.value)) is None:
                raise
            return mask

    def _mask_indices(self, indices: slice | Array) -> Array:
        option, axes, source_name = self.option, self._axes, self.dataset.source.source_name
        if isinstance(indices, slice):
            positions.reject_year_range(option, indices, axes, source_name)
        if self.are_samples or (is_feature := self.dataset.selected_inputs[0].feature_mask) is None:
            return positions.mask_indices(option, indices, axes.size)
        return positions.mask_stored_columns(option, indices, axes, is_feature, source_name)

    def _read_labels(self, names: Iterable[str]) -> Iterator[str]:
        """Yield each item's labels in the coordinates `names`, joined by tabs."""
        axes = self._axes
        batches = [axes.coordinates[name].iterate_checked_batches(axes.size) for name in names]
        columns = [itertools.chain.from_iterable(map(as_text, each)) for each in batches]
        return columns[0] if len(columns) == 1 else map("\t".join, zip(*columns, strict=True))

    def _mask_labels(self, labels: set[str], names: Iterable[str] = ()) -> Array:
        """Mask the items that have one of `labels` in the coordinates `names`, else their own."""
        option, axes = self.option, self._axes
        if not names and axes.get_item_coordinate() is None:
            raise OptionError(
                f"{option} lists labels, but the data has none. Give a mask or indices."
            )
        names = names or axes.names

        def match_labels(item_labels: Iterable[str]) -> tuple[Array, Counter[str]]:
            mask, counts = np.zeros(axes.size, bool), Counter[str]()
            for index, label in enumerate(item_labels):
                if label in labels:
                    mask[index] = True
                    counts[label] += 1
            return mask, counts

        mask, counts = match_labels(self._read_labels(names))
        if len(counts) < len(labels) and not self.are_samples:  # a repeated gene may be A-1
            unique_names = make_names_unique(np.fromiter(self._read_labels(names), object))
            mask, counts = match_labels(unique_names)
        if missing := labels - counts.keys():
            known = itertools.islice(self._read_labels(names), MAX_SUGGESTED_LABEL_COUNT)
            raise OptionError(
                f"{option} lists {len(missing)} label(s) that the data lacks, such as "
                f"{min(missing)}. {format_suggestion(min(missing), known)} Correct or remove them."
            )
        if self.are_samples and (repeated := [label for label in counts if counts[label] > 1]):
            self.notes.append(
                f"{len(repeated):,} label(s) in {option} each match several samples, such as "
                f"{repeated[0]} ({counts[repeated[0]]:,}), so its {len(labels):,} labels select "
                f"{counts.total():,} samples. To choose among them, give a mask."
            )
        return mask

    def _mask_label_file(self, path: str) -> Array:
        axes = self._axes
        names = [name for name, each in axes.coordinates.items() if each.dims == axes.names]
        options = self.dataset.options.storage_options
        return self._mask_labels(*label_files.read_label_set(path, names, options))

    def _mask_file_reference(self, value: object) -> Array | None:
        """If the FILE or FILE:NAME in `value` lists labels instead of a mask, mask by those."""
        if not isinstance(value, str) or (reference := find_file_reference(value)) is None:
            return None
        (path, name), labels = reference, None
        if name is None:
            return self._mask_label_file(path) if label_files.is_text_file(path) else None
        with contextlib.suppress(InputError):
            labels = label_files.read_key_column(path, name, self.dataset.options.storage_options)
        if labels is None:
            return None
        is_coordinate = (each := self._axes.coordinates.get(name)) and each.dims == self._axes.names
        return self._mask_labels(labels, [name] if is_coordinate else ())

    def _mask_pandas_index(self, index: pd.Index) -> Array:
        """Select by label where the data has such labels, and else as a list does."""
        unique = index.unique()
        layout = get_selected_layout(self.dataset, samples=self.are_samples)
        layout = replace(layout, uses_time_bounds=False)  # it lists the data's own timestamps
        keys = attach_pandas_index(np.ones(len(unique), bool), unique)
        if (match := find_key_match(self.option, keys, layout)) is None:
            return self._resolve(selectors.parse_sequence(index))
        indices = match.lookup.resolve_indices()
        if (missing := np.setdiff1d(np.arange(len(unique)), indices)).size:
            raise OptionError(
                f"{self.option} lists {len(missing)} label(s) that the data lacks, such as "
                f"{unique[missing[0]]}. To select by position, give a list or a NumPy array."
            )
        return indices >= 0

    def _mask_vector(self, value: object) -> Array:
        scopes = [self.dataset] if self.are_samples else list_vector_scopes(self.dataset, value)
        vectors = [
            resolve_vector(each, self.option, value, samples=self.are_samples) for each in scopes
        ]
        values: Array = np.nan_to_num(np.concatenate(vectors), copy=False)
        if values.dtype != bool and not np.isin(values, (0, 1)).all():
            raise OptionError(f"{self.option} must hold only true and false, or 1 and 0.")
        return values.astype(bool)
