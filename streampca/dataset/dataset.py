"""The inputs of a job, as one labeled matrix."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from streampca.basics import DType
from streampca.dataset.counts import expects_counts
from streampca.dataset.feature_layout import list_variables
from streampca.dataset.fingerprint import Fingerprint, list_members
from streampca.dataset.input_array import InputArray
from streampca.dataset.reading import Reading
from streampca.dataset.value_locator import ValueLocator
from streampca.options import DataOptions, Options
from streampca.readers.catalog import Catalog, format_shape
from streampca.readers.filesystems.layout_hashes import create_changed_error, is_layout_unchanged
from streampca.readers.formats import translate_read_errors
from streampca.readers.labels import Axes
from streampca.readers.source import Source


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A reusable handle on inputs that form one matrix of samples by features.

    `streampca.open` returns it, and every function that takes data accepts it. Each job reads
    the files in their state when that job starts. Options that are passed to the job replace
    those of the handle.

    Attributes
    ----------
    shape : tuple of int
        (sample count, feature count), after `select` but before `select_samples` and
        `select_features`.
    dtype : numpy.dtype
        The type of the values after decoding, such as the unpacking of CF variables.
    feature_shape : tuple of int
        The shape of one sample before it is flattened to a row.

    Examples
    --------
    >>> import numpy as np
    >>> import streampca
    >>> images = np.random.default_rng(0).standard_normal((100, 4, 6))
    >>> dataset = streampca.open(images, sample_axes=0)
    >>> dataset.shape, dataset.feature_shape
    ((100, 24), (4, 6))
    >>> streampca.fit(dataset, 2).components.shape
    (2, 24)
    """

    selected_inputs: Sequence[InputArray]
    source: Source
    samples: Axes
    options: DataOptions
    inputs: Sequence[InputArray] = ()
    """Every input as it is stored, including those that the selection excludes."""
    record: Reading = Reading()
    """What the selection and the comparison of the inputs contribute to `describe_reading`."""
    catalogs: Sequence[Catalog] = ()
    """If inputs were joined along the features, all of them, from which a handle is reopened."""
    variable_datasets: Sequence[Dataset] = ()
    wrap_source: Callable[[Source], Source] | None = None
    """A wrapper that each job applies to `source` after reopening, to instrument its reads."""

    @property
    def variables(self) -> Sequence[Dataset]:
        """A dataset for each variable, in the order of the columns. One variable is this one."""
        return self.variable_datasets or (self,)

    @property
    def features(self) -> Axes:
        """The names, shape and coordinates of the feature axes."""
        return self.selected_inputs[0].features

    @property
    def shape(self) -> tuple[int, int]:
        """(sample count, feature count), before `select_samples` and `select_features`."""
        return self.source.shape

    @property
    def dtype(self) -> DType:
        """The type of the values after decoding."""
        return self.source.dtype

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of one sample before it is flattened to a row."""
        return self.features.shape

    def __repr__(self) -> str:
        name, shape = self.source.source_name, format_shape(self.shape)
        return f"<streampca.Dataset {name}: {shape} {self.dtype}>"

    @cached_property
    def fingerprints(self) -> list[Fingerprint]:
        """Each input's fingerprint, taken on first use. Each job has a Dataset of its own."""
        with translate_read_errors(self.source.source_name):
            fingerprints = list(map(Fingerprint, self.selected_inputs))
        members = [member for each in self.selected_inputs for member in list_members(each)]
        # One call, because many inputs may share one store.
        if not is_layout_unchanged(location for member in members for location in member.locations):
            stale = (each.source for each in members if not is_layout_unchanged(each.locations))
            raise create_changed_error(next(stale, self.source).source_name)
        return fingerprints

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes when the files do. It does not cover values in memory."""
        digests = "".join(each.digest for each in self.fingerprints)
        return hashlib.sha256(digests.encode()).hexdigest()

    @property
    def is_verifiable(self) -> bool:
        """Whether equal `fingerprint` and equal `source.content` imply equal values."""
        return all(fingerprint.is_reliable for fingerprint in self.fingerprints)

    def find_changed_input(self) -> InputArray | None:
        """Return the first input whose files no longer match its fingerprint."""
        pairs = zip(self.selected_inputs, self.fingerprints, strict=True)
        return next((each for each, fingerprint in pairs if not fingerprint.is_current()), None)

    def describe_reading(self, options: Options | None = None) -> Reading:
        """Return how the inputs were read, for a model that is fitted with `options`."""
        if variable_readings := [each.describe_reading(options) for each in self.variable_datasets]:
            return self._combine_readings(variable_readings)
        first, variables = self.selected_inputs[0], [each.variable for each in self.selected_inputs]
        stored, normalizes = first.stored, options is not None and expects_counts(options)
        sentinel_notes = dict.fromkeys(v.sentinel_note for v in variables if v.sentinel_note)
        return replace(
            self.record,
            dataset=first.name,
            dataset_given=self.options.dataset is not None,
            sample_axes=first.sample_axes,
            sample_names=stored.samples.names if stored.samples.named else (),
            feature_shape=stored.features.shape,
            sample_labels=self.options.sample_labels or "",
            quantity=next((v.quantity for v in variables if v.quantity), ""),
            units=next((v.units for v in variables if v.units), ""),
            notes=(*first.variable.notes, *sentinel_notes, *self.record.notes),
            log_scaled=normalizes and any(each.is_normalized for each in self.selected_inputs),
            sentinels_are_gaps=True,
            cropped_shape=first.features.shape if first.unindexed else (),
            time_midpoints=stored.uses_time_midpoints,
            concat=self.options.concat,
            read_options=self.options.read_options,
        )

    def _combine_readings(self, readings: Sequence[Reading]) -> Reading:
        """Return the reading of the flat matrix, which holds those of its variables."""
        sizes = (f"{each.name} ({each.axes.size:,})" for each in list_variables(self.features))
        notes = dict.fromkeys(note for reading in readings for note in reading.notes)
        return Reading(
            sample_names=readings[0].sample_names,
            sample_labels=readings[0].sample_labels,
            feature_shape=self.feature_shape,
            notes=(f"Variables, with their feature counts: {', '.join(sizes)}.", *notes),
            warnings=tuple(warning for reading in readings for warning in reading.warnings),
            log_scaled=any(reading.log_scaled for reading in readings),
            sentinels_are_gaps=True,
            time_midpoints=readings[0].time_midpoints,
            concat=self.options.concat,
            read_options=self.options.read_options,
            variables=tuple(readings),
        )

    def describe_inputs(self) -> list[dict[str, Any]]:
        """Return each input's name and row range, as outputs record them.

        An input that is joined along the features lists all of its members under `joined`.
        """
        entries, first_row = [], 0
        for input_array in self.selected_inputs:
            row_count, members = input_array.source.shape[0], list_members(input_array)
            entry = _describe_input(input_array) | {"first_row": first_row, "rows": row_count}
            if len(members) > 1:
                entry["joined"] = list(map(_describe_input, members))
            entries.append(entry)
            first_row += row_count
        return entries

    def create_value_locator(self) -> ValueLocator:
        """Return what maps a row and a column to an input and its labels, for error messages."""
        inputs = [(each.source.source_name, each.samples) for each in self.selected_inputs]
        return ValueLocator(inputs, self.features)


def _describe_input(input_array: InputArray) -> dict[str, Any]:
    return {"file": input_array.catalog.source_name, "dataset": input_array.name}
