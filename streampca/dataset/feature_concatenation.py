"""Group inputs into variables under `concat="features"`."""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.basics import Array
from streampca.dataset.comparison import have_same_labels
from streampca.dataset.concatenated_axes import concatenate_axes
from streampca.dataset.input_array import InputArray
from streampca.dataset.label_keys import create_pair
from streampca.dataset.label_lookup import find_first_difference
from streampca.dataset.named_vectors import find_stored_vector
from streampca.dataset.sample_join import concatenate_sources, have_disjoint_samples
from streampca.dataset.scalar_coordinates import compare_scalars, read_scalars
from streampca.errors import AmbiguousError, InputError
from streampca.options import spelling
from streampca.readers.labels import Axes, Coordinate, format_names
from streampca.readers.labels.batches import TEXT

BAND = "band"


def require_unambiguous_stacking(inputs: Sequence[InputArray]) -> None:
    """Refuse inputs without `concat` that look like other features of the same samples."""
    if len(inputs) < 2:
        return
    first, second = inputs[:2]
    has_one_feature = first.features.size == second.features.size == 1
    is_candidate = has_one_feature or first.variable.is_split_by_features
    is_candidate = is_candidate and first.samples.shape == second.samples.shape
    if not is_candidate or not have_same_labels(first.samples, second.samples):
        return
    names = f"{first.source.source_name} and {second.source.source_name}"
    by_features, by_samples = (
        spelling.format_option("concat", axis) for axis in ("features", "samples")
    )
    if has_one_feature and len(first.samples.shape) > 1:
        sample_count = sum(input_array.samples.size for input_array in inputs)
        raise AmbiguousError(
            f"{names} each hold one feature, as the bands of an image do. Say how to join them:\n"
            f"  {by_features}: N = {first.samples.size}, D = {len(inputs)}\n"
            f"  {by_samples}: N = {sample_count}, D = 1",
            [{"concat": "features"}, {"concat": "samples"}],
        )
    is_split = first.variable.is_split_by_features
    if is_split and not have_same_labels(first.features, second.features):
        raise AmbiguousError(
            f"{names} hold other features of the same samples, but several inputs are read as "
            f"more samples. Give {by_features} to join them side by side.",
            [{"concat": "features"}],
        )


def _concatenate_vectors(inputs: Sequence[InputArray]) -> Mapping[str, Coordinate]:
    """Return the first input's vectors, with those along the features concatenated."""
    catalog, dims = inputs[0].catalog, inputs[0].features.names
    names = [name for name, variable in catalog.variables.items() if variable.dims == dims[:1]]
    names += [name for name, vector in catalog.text_vectors().items() if vector.dims == dims[:1]]
    axes = []
    for each in inputs:
        vectors = {name: v for name in names if (v := find_stored_vector(each.catalog, name))}
        axes.append(replace(each.features, coordinates=vectors))
    other_vectors = {n: vector for n, vector in catalog.text_vectors().items() if n not in names}
    return {**other_vectors, **concatenate_axes(axes).coordinates}


def _concatenate_features(inputs: Sequence[InputArray]) -> Axes:
    """Return the features of all `inputs`. Bands are labeled with the names of their files."""
    features = concatenate_axes([each.features for each in inputs])
    if (
        features.coordinates
        or features.size != len(inputs)
        or not (names := _derive_names_from_paths(inputs))
    ):
        return features
    labels = Coordinate.from_values([BAND], np.array(names, TEXT))
    return Axes((BAND,), (len(names),), {BAND: labels})


def _concatenate_inputs(inputs: Sequence[InputArray]) -> InputArray:
    """Return one input whose first feature axis runs through all of `inputs`."""
    first = inputs[0]
    if len(inputs) == 1:
        return first
    catalog, dim = first.catalog, first.features.names[0]
    variables = {
        n: each
        for n, each in catalog.variables.items()
        if n == first.name or dim not in (each.dims or ())
    }
    read_vectors = partial(_concatenate_vectors, inputs)
    names = format_names([os.path.basename(each.catalog.source_name) for each in inputs])
    notes = (*first.variable.notes, f"Joined along the features, in this order: {names}.")
    return replace(
        first,
        catalog=replace(catalog, variables=variables, text_vectors=read_vectors),
        source=concatenate_sources(inputs, can_select=False),
        features=_concatenate_features(inputs),
        members=tuple(inputs),
        variable=replace(first.variable, feature_mask=None, full_variable_name=None, notes=notes),
    )


def _get_variable_signature(input_array: InputArray) -> tuple[object, ...]:
    """Return what all inputs of one variable have in common."""
    axes = input_array.features
    name = input_array.name if axes.named and len(axes.names) > 1 else ""
    return name, input_array.quantity, axes.names, axes.shape[1:]


def _can_stack_samples(first: InputArray, other: InputArray) -> bool:
    is_same_variable = _get_variable_signature(first) == _get_variable_signature(other)
    if not is_same_variable or not (first.features.coordinates or first.variable.quantity):
        return False
    differences = compare_scalars(read_scalars(first), read_scalars(other), "", "")
    return (
        have_same_labels(first.features, other.features)
        and not any(difference.is_error for difference in differences)
        and have_disjoint_samples(first, other)
    )


def _hash_first_axis(axes: Axes) -> Array:
    """Return a hash of all the labels at each index of the first axis."""
    columns = (c.load().tolist() for c in axes.coordinates.values() if c.dims == axes.names[:1])
    return np.fromiter(map(hash, zip(*columns, strict=True)), np.int64)


class _FeatureRun:
    """Consecutive groups of inputs that extend one first feature axis, as chromosomes do."""

    def __init__(self, group: list[InputArray]) -> None:
        self.groups, self._hashes = [group], list[Array]()

    def _differs_along_first_axis(self, axes: Axes) -> bool:
        previous = self.groups[-1][0].features
        differing_dims = {
            labels.dims[0]
            for name, labels in previous.coordinates.items()
            if (other := axes.coordinates.get(name)) is None
            or previous.count_labels(labels) != axes.count_labels(other)
            or find_first_difference(create_pair(name, labels, other, name)) is not None
        }
        return differing_dims == {previous.names[0]}

    def _has_overlap(self, axes: Axes) -> bool:
        """Return True if `axes` repeat a label or, along a continuous axis, an interval."""
        dim, all_axes = axes.names[0], [*(group[0].features for group in self.groups), axes]
        labels = [each.coordinates.get(dim) for each in all_axes]
        if all(each and each.read_dtype().kind == "f" for each in labels):
            ranges = sorted((each.values.min(), each.values.max()) for each in labels if each)
            return any(left[1] >= right[0] for left, right in itertools.pairwise(ranges))
        self._hashes += map(_hash_first_axis, all_axes[len(self._hashes) :])
        return bool(np.isin(self._hashes[-1], np.concatenate(self._hashes[:-1])).any())

    def try_append(self, group: list[InputArray]) -> bool:
        """Append `group` if it continues the axis.

        A single-cell file never does: it is one modality, such as RNA, with its own `var`.
        """
        previous, current, axes = self.groups[-1][0], group[0], group[0].features
        is_same_variable = _get_variable_signature(previous) == _get_variable_signature(current)
        is_same_variable = is_same_variable and previous.name == current.name
        if not is_same_variable or len(group) != len(self.groups[-1]) or axes.names == ("var",):
            return False
        if not (previous.features.coordinates or axes.coordinates):
            # Without labels, only file names can tell the inputs apart in new data.
            is_band = previous.features.size == axes.size == 1
            is_continued = len(axes.shape) == 1 and (is_band or not current.locations)
        else:
            is_continued = self._differs_along_first_axis(axes) and not self._has_overlap(axes)
        if is_continued:
            self.groups.append(group)
        elif current.variable.is_split_by_features:
            raise InputError(
                f"{current.source.source_name} repeats features of an earlier input, so they would "
                "count twice. Give inputs that do not overlap."
            )
        return is_continued


def _sort_like(template: Sequence[InputArray], group: Sequence[InputArray]) -> list[InputArray]:
    """Return `group` in the order of the inputs of `template` that have the same samples."""
    remaining, ordered = list(group), []
    for expected in template if len(template) == len(group) > 1 else ():
        matches = (each for each in remaining if not have_disjoint_samples(expected, each))
        ordered.append(remaining.pop(remaining.index(next(matches, remaining[0]))))
    return ordered + remaining


def _group_by_features(inputs: Sequence[InputArray]) -> list[list[InputArray]]:
    groups: list[list[InputArray]] = []
    for input_array in inputs:
        candidates = [group for group in groups if _can_stack_samples(group[0], input_array)]
        if len(candidates) > 1:
            names = " or of ".join(group[0].source.source_name for group in candidates[:2])
            raise InputError(
                f"{input_array.source.source_name} could hold more samples of {names}. Give their "
                "arrays different names, or give one input for each variable."
            )
        if candidates:
            candidates[0].append(input_array)
        else:
            groups.append([input_array])
    return groups


def group_by_variable(
    inputs_by_array: Iterable[Sequence[InputArray]],
) -> dict[str, list[InputArray]]:
    """Return, by variable name, the inputs to stack along the samples.

    `inputs_by_array` has the inputs of each name in `dataset`, which are never one variable.
    """
    runs: list[_FeatureRun] = []
    for inputs in inputs_by_array:
        for index, unsorted in enumerate(_group_by_features(inputs)):
            group = _sort_like(runs[0].groups[0], unsorted) if runs else unsorted
            if not index or not runs[-1].try_append(group):
                runs.append(_FeatureRun(group))
    variables = [list(map(_concatenate_inputs, zip(*run.groups, strict=True))) for run in runs]
    first_inputs = [inputs[0] for inputs in variables]
    names = [each.variable.quantity or each.name for each in first_inputs]
    if not _are_distinct(names):
        names = _derive_names_from_paths(first_inputs) or [
            f"variable_{i + 1}" for i in range(len(variables))
        ]
    return dict(zip(names, variables, strict=True))


def _are_distinct(names: Sequence[str]) -> bool:
    return all(names) and len(set(names)) == len(names)


def _strip_shared_words(texts: Sequence[str]) -> list[str]:
    """Return `texts` without the leading and the trailing words that they all have."""
    words = [re.findall(r"[^\W\d_]*\d+|[^\W\d_]+", text) for text in texts]
    for _ in range(2):  # from the start, and then from the end
        shared_count = len(os.path.commonprefix(words))  # noqa: RUF071
        words = [each[shared_count:][::-1] for each in words]
    return list(map("_".join, words))


def _derive_names_from_paths(inputs: Sequence[InputArray]) -> list[str] | None:
    """Return distinct names from the file names, or else from the paths."""
    source_names = (each.catalog.source_name if each.locations else "" for each in inputs)
    paths = [os.path.splitext(name.rstrip("/"))[0] for name in source_names]
    stems = list(map(os.path.basename, paths))
    candidates = _strip_shared_words(stems), stems, _strip_shared_words(paths)
    return next(filter(_are_distinct, candidates), None)


def describe_band_order(input_array: InputArray, model_features: Axes | None) -> tuple[str, ...]:
    """Return a warning if `drop_unmatched_band_names` left band files to be matched by order."""
    expected = model_features.coordinates.get(BAND) if model_features else None
    if expected is None or not input_array.members or input_array.features.coordinates:
        return ()
    names = format_names([each.catalog.source_name for each in input_array.members])
    bands = format_names(list(map(str, expected.values)))
    return (f"No file is named like the model's bands {bands}. They are taken in order: {names}.",)


def drop_unmatched_band_names(input_array: InputArray, model_features: Axes) -> InputArray:
    """Leave band files to be matched by position if none is named like a feature of the model."""
    labels = input_array.features.coordinates.get(BAND) if input_array.members else None
    expected = model_features.coordinates.get(BAND)
    if labels is None or (expected and set(expected.values.tolist()) & set(labels.values.tolist())):
        return input_array
    return replace(input_array, features=Axes.create_unnamed("feature", labels.values.shape))
