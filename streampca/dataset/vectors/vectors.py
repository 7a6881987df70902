"""Resolve a vector option, given as a name, a file or an object, to one number for each item."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streampca.basics import FLOAT64, Array
from streampca.dataset.dataset import Dataset
from streampca.dataset.input_array import InputArray
from streampca.dataset.label_lookup import have_same_origin
from streampca.dataset.named_vectors import create_unknown_name_error, find_vector
from streampca.dataset.vectors import layouts, vector_readers
from streampca.dataset.vectors.join import align_vector, join_vector
from streampca.dataset.vectors.value_columns import find_value_column
from streampca.dataset.vectors.vector_readers import Converter, LabeledVector
from streampca.errors import InputError, OptionError
from streampca.options import spelling
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import as_text
from streampca.readers.tables import Column, Table

_FLOAT32_ROUNDING = 1e-6
_NUMBER_SPELLINGS = {"true": "1", "false": "0", "": "nan", "<na>": "nan"}


@dataclass(frozen=True, eq=False)
class VectorResolver:
    """Read the vector of `option`, and join it to the samples or the features of `dataset`."""

    dataset: Dataset
    option: str
    convert: Converter
    samples: bool
    required: Array | None = None
    """A mask of the items that need a key. None means all."""
    fill_value: float = np.nan

    def resolve(self, value: object) -> Array:
        try:
            if isinstance(value, str):
                return self._resolve_name(value)
            vector = vector_readers.read_vector_object(value, self.convert, self._find_value_column)
            return self._join_external(vector)
        except OptionError:
            raise
        except InputError as error:
            raise OptionError(f"Cannot use {self.option}: {error}") from None

    def _find_value_column(self, table: Table) -> Column | None:
        layout = layouts.get_selected_layout(self.dataset, samples=self.samples)
        key_names = {*layout.axes.names, self.dataset.options.sample_labels or ""}
        return find_value_column(table, layout=layout, key_names=key_names)

    def _split_required(self) -> list[Array | None]:
        """Return each input's rows of `required`."""
        row_counts = [input_array.samples.size for input_array in self.dataset.selected_inputs]
        if self.required is None or not self.samples:
            return [self.required] * len(row_counts)
        return list(np.split(self.required, np.cumsum(row_counts)[:-1]))

    def _join_external(self, vector: LabeledVector) -> Array:
        """Join a vector from outside the inputs."""
        dataset, first_axes = self.dataset, self.dataset.selected_inputs[0].samples
        join = partial(join_vector, self.option, vector, fill_value=self.fill_value)
        # Stacking discards the labels of axes that differ between the inputs.
        discarded_names = first_axes.coordinates.keys() - dataset.samples.coordinates.keys()
        if self.samples and vector.has_labels and not discarded_names.isdisjoint(first_axes.names):
            input_layouts = [
                layouts.Layout("", each.samples, [each], are_samples=True, inputs=dataset.inputs)
                for each in dataset.selected_inputs
            ]
            alignments = (align_vector(self.option, vector, layout) for layout in input_layouts)
            if all(alignment and alignment.is_by_label for alignment in alignments):
                inputs = zip(input_layouts, self._split_required(), strict=True)
                return np.concatenate([join([layout], required) for layout, required in inputs])
        return join(layouts.get_layouts(dataset, samples=self.samples), self.required)

    def _read_from_input(self, input_array: InputArray, name: str) -> LabeledVector | None:
        """Read the vector `name` of one input, in stored order. Return None if it has none."""
        stored, axes = input_array.stored, input_array.get_indexer(samples=self.samples).stored
        variable = stored.catalog.variables.get(name)
        text = stored.catalog.text_vectors().get(name)
        is_label = name in axes.coordinates or (text is not None and text.is_categorical)
        if variable is not None and variable.shape and not is_label:
            vector = vector_readers.read_variable(variable, self.convert)
            # Shared labels need not be read. A table's columns always share their rows.
            coordinates = {
                key: labels
                for key, labels in vector.coordinates.items()
                if not stored.variable.with_sample_labels
                and not have_same_origin(labels, axes.coordinates.get(key))
            }
            return replace(vector, coordinates=coordinates)
        if (labels := find_vector(stored, name)) is None:
            return None
        if not set(labels.dims) <= set(axes.names):
            expected, actual = ("sample", "features") if self.samples else ("feature", "samples")
            raise OptionError(
                f"{self.option} needs a value for each {expected}, but {name} lies along the "
                f"{actual} of {input_array.source.source_name}."
            )
        return LabeledVector(axes.reshape_batches(labels, self.convert(labels)), labels.dims)

    def _resolve_name(self, text: str) -> Array:
        dataset, name, values_by_input = self.dataset, text.strip("/"), {}
        for input_array, required in zip(
            dataset.selected_inputs, self._split_required(), strict=True
        ):
            if (vector := self._read_from_input(input_array, name)) is not None:
                input_layouts = layouts.get_input_layouts(input_array, samples=self.samples)
                values = join_vector(self.option, vector, input_layouts, required, self.fill_value)
                values_by_input[input_array] = values
        if not values_by_input:
            find_column, options = self._find_value_column, dataset.options.storage_options
            if vector := vector_readers.read_vector_file(text, self.convert, find_column, options):
                return self._join_external(vector)
        unresolved = next(
            (each for each in dataset.selected_inputs if each not in values_by_input), None
        )
        if unresolved and (self.samples or not values_by_input):
            raise create_unknown_name_error(unresolved.stored, self.option, text)
        if self.samples:
            return np.concatenate(list(values_by_input.values()))
        return _merge_feature_vectors(self.option, name, values_by_input)


def _merge_feature_vectors(
    option: str, name: str, values_by_input: dict[InputArray, Array]
) -> Array:
    """Return the values that all inputs agree on. An input may lack some features."""
    (first, values), *others = values_by_input.items()
    for input_array, input_values in others:
        is_equal = np.isclose(input_values, values, rtol=_FLOAT32_ROUNDING, atol=0, equal_nan=True)
        if any(each.get_indexer(samples=False).has_absent for each in (first, input_array)):
            is_equal |= np.isnan(input_values) | np.isnan(values)
            values = np.where(np.isnan(values), input_values, values)
        if not is_equal.all():
            first_name, other_name = first.catalog.source_name, input_array.catalog.source_name
            feature = first.features.describe_item(int(is_equal.argmin()), "column")
            raise OptionError(
                f"{name} differs between {first_name} and {other_name}, first at {feature}. Say "
                f"whose {option} is meant, as in {first_name}:{name}, or give an array."
            )
    return values


def _parse_numbers(option: str, labels: Coordinate) -> list[Array]:
    """Return `labels` as numbers. Text may spell numbers, or true and false."""
    numbers = []
    for batch in labels.iterate_batches():
        if batch.dtype.kind not in "fiub":
            texts = [_NUMBER_SPELLINGS.get(text.lower(), text) for text in as_text(batch)]
            try:
                batch = np.array(texts, FLOAT64)
            except ValueError as error:
                raise OptionError(
                    f"{option} needs numbers, or true and false: {error}. "
                    f"To choose by label, give {spelling.format_option('select')}."
                ) from None
        numbers.append(batch)
    return numbers


def resolve_vector(
    dataset: Dataset, option: str, value: object, *, samples: bool, required: Array | None = None
) -> Array:
    """Return one number for each sample or feature. One outside `required` may get NaN."""
    convert = partial(_parse_numbers, option)
    return VectorResolver(dataset, option, convert, samples, required).resolve(value)
