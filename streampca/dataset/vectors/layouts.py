"""The orders in which a vector may list a dataset's samples or features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from streampca.basics import Array
from streampca.dataset.concatenated_axes import concatenate_axes
from streampca.dataset.dataset import Dataset
from streampca.dataset.indexing.indexer import ABSENT, OuterIndexer
from streampca.dataset.input_array import InputArray
from streampca.dataset.label_keys import KeyPair, is_default_range
from streampca.dataset.label_lookup import find_first_difference
from streampca.dataset.named_vectors import find_stored_vector
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.tables import COLUMN, SAMPLE, find_table


@dataclass(frozen=True, eq=False)
class Layout:
    """The samples or the features of `input_arrays`, in one order."""

    description: str
    axes: Axes
    input_arrays: Sequence[InputArray]
    are_samples: bool
    item_indices: Array | None = None
    """For each item that the job uses, its flat index in `axes` or `ABSENT`. None means all."""
    inputs: Sequence[InputArray] = ()
    """All of the dataset's inputs, including those that `select` dropped."""
    uses_time_bounds: bool = True
    """Whether a date matches the time interval that contains it, instead of its timestamp."""

    @cached_property
    def indexers(self) -> list[OuterIndexer]:
        return [each.get_indexer(samples=self.are_samples) for each in self.input_arrays]

    @cached_property
    def has_labels(self) -> bool:
        """Whether the only axis has labels other than the default row numbers."""
        if self.axes.get_item_coordinate() is None:
            return False
        stored_labels = (indexer.stored.get_item_coordinate() for indexer in self.indexers)
        return not all(labels is None or is_default_range(labels) for labels in stored_labels)

    def _get_default_column_index(self) -> Coordinate | None:
        """Return a frame's default column labels (0, 1, 2, …), which are not a coordinate."""
        input_array, indexer = self.input_arrays[0].stored, self.indexers[0]
        if self.axes.names != (COLUMN,) or COLUMN in indexer.stored.coordinates:
            return None
        if (table := find_table(input_array.catalog)) is None:
            return None
        indices = np.array([column.column_index for column in table.get_numeric_columns()])
        if (is_feature := input_array.variable.feature_mask) is not None:
            if indexer.is_whole and self.axes.size == len(indices):  # with every stored column
                return Coordinate.from_values([COLUMN], indices)
            indices = indices[is_feature]
        labels = Coordinate.from_values([COLUMN], indices)
        return indexer.index_coordinates({COLUMN: labels}).get_item_coordinate()

    def get_pandas_indexes(self) -> list[Coordinate]:
        """Return the labels that are a frame's `index` or `columns`, in memory or in a file."""
        import pandas as pd

        if not self.are_samples and (labels := self._get_default_column_index()):
            return [labels]
        stored = self.indexers[0].stored.coordinates
        names = {n for n, c in stored.items() if c.is_index or isinstance(c.origin, pd.Index)}
        return [labels for name, labels in self.axes.coordinates.items() if name in names]

    def is_label_alias(self, name: str) -> bool:
        """Return True if `name` is the table index or column that the sample labels come from."""
        input_array = self.input_arrays[0].stored
        labels = input_array.samples.get_item_coordinate()
        if not self.are_samples or labels is None or find_table(input_array.catalog) is None:
            return False
        if getattr(labels.origin, "name", None) == name:
            return True
        column = find_stored_vector(input_array.catalog, name)
        return column is not None and find_first_difference(KeyPair(name, labels, column)) is None

    @cached_property
    def text_columns(self) -> dict[str, Coordinate]:
        """The text and date columns that all the tables have, along the samples."""
        if not self.are_samples or any(
            find_table(input_array.catalog) is None or input_array.samples.names != (SAMPLE,)
            for input_array in self.input_arrays
        ):
            return {}
        columns = (input_array.catalog.text_vectors() for input_array in self.input_arrays)
        all_axes = list(map(OuterIndexer.index_coordinates, self.indexers, columns, strict=True))
        return dict(concatenate_axes(all_axes).coordinates)


def get_selected_layout(dataset: Dataset, *, samples: bool) -> Layout:
    axes = dataset.samples if samples else dataset.features
    input_arrays = dataset.selected_inputs if samples else dataset.selected_inputs[:1]
    return Layout("after select and align", axes, input_arrays, samples, inputs=dataset.inputs)


def get_input_layouts(input_array: InputArray, *, samples: bool) -> list[Layout]:
    """Return the stored order of one input, then that with the columns which are not features."""
    indexer, stored = input_array.get_indexer(samples=samples), input_array.stored
    indices = indexer.compute_flat_indices() if indexer.indices else None
    layouts = [Layout("as stored", indexer.stored, [stored], samples, indices)]
    if not samples and (is_feature := stored.variable.feature_mask) is not None:
        full_name = stored.variable.full_variable_name or stored.name
        full_variable = stored.catalog.variables.get(full_name)
        dims, coordinates = indexer.stored.names[:1], {}
        if full_variable is not None and full_variable.shape[1:] == is_feature.shape:
            coordinates = {n: c for n, c in full_variable.coordinates.items() if c.dims == dims}
        axes = replace(indexer.stored, names=dims, shape=is_feature.shape, coordinates=coordinates)
        indices = np.append(np.flatnonzero(is_feature), ABSENT)[indexer.compute_flat_indices()]
        layouts.append(Layout("with every stored column", axes, [stored], samples, indices))
    return layouts


def get_layouts(dataset: Dataset, *, samples: bool) -> list[Layout]:
    """Return the selected order, then the stored orders that differ from it."""
    selected, inputs = get_selected_layout(dataset, samples=samples), dataset.inputs
    is_whole = all(indexer.is_whole for indexer in selected.indexers)
    if not samples:
        stored = get_input_layouts(dataset.selected_inputs[0], samples=False)
        return [selected, *(stored[1:] if is_whole else stored)]
    if is_whole and len(inputs) <= len(dataset.selected_inputs):
        return [selected]
    offsets = dict(zip(inputs, np.cumsum([0, *(p.samples.size for p in inputs)]), strict=False))
    indices = [
        input_array.get_indexer(samples=True).compute_flat_indices() + offsets[input_array.stored]
        for input_array in dataset.selected_inputs
    ]
    axes = concatenate_axes([input_array.samples for input_array in inputs])
    return [selected, Layout("as stored", axes, inputs, samples, np.concatenate(indices))]
