"""Check that inputs hold samples of the same features, and record how they differ."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from streampca.basics import Array, ceil_div
from streampca.dataset.alignment import require_aligned
from streampca.dataset.counts import (
    contains_counts,
    create_double_normalization_error,
    expects_counts,
)
from streampca.dataset.indexing.resolution import list_vector_names
from streampca.dataset.input_array import InputArray
from streampca.dataset.label_keys import KeyPair, create_encoders, is_default_range
from streampca.dataset.quantities import require_same_name, require_same_quantity
from streampca.dataset.reading import Reading, Scalar
from streampca.dataset.scalar_coordinates import (
    ScalarDifference,
    compare_scalars,
    read_scalars,
    read_selected_scalars,
)
from streampca.errors import AmbiguousError, InputError
from streampca.options import Options, spelling
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.labels.batches import concatenate_batches
from streampca.readers.labels.dates import contains_dates
from streampca.readers.labels.times import encode_numpy_times, unify_time_units

_MAX_COMPARED_LABELS = 1 << 17

type NamedInputs = dict[str, InputArray]


def name_inputs(inputs: Sequence[InputArray]) -> NamedInputs:
    """Return `inputs` by a distinct name for messages. Objects of one type are numbered."""
    by_name = {each.source.source_name: each for each in inputs}
    if len(by_name) == len(inputs):
        return by_name
    return {f"{each.source.source_name} (input {n})": each for n, each in enumerate(inputs, 1)}


def require_same_features_in_inputs(inputs: NamedInputs, model: Axes | None) -> None:
    """Against a `model`, only sizes are checked here: `require_as_fitted` compares the labels."""
    if model and len({each.features.size for each in inputs.values()}) == 1:
        return
    first_name, first = next(iter(inputs.items()))
    has_earlier_inputs = len(inputs) > 2 and first.get_indexer(samples=False).has_absent
    owner = "the model" if model else "an earlier input" if has_earlier_inputs else first_name
    for name, input_array in inputs.items():
        if model or name != first_name:
            require_aligned(model or first.features, input_array, owner, name)


def require_same_variable(inputs: NamedInputs) -> None:
    """Raise `InputError` if `inputs` hold different variables, or are in different units."""
    first_name, first = next(iter(inputs.items()))
    advice = f"Give only inputs of one variable, or {spelling.format_option('concat', 'features')}."
    # Each single-cell format has its own name for the counts: X, matrix, or a genome's.
    has_meaningful_name = first.features.named and first.features.names != ("var",)
    names_by_quantity = {first.quantity: first_name}
    for name, input_array in inputs.items():
        if has_meaningful_name:
            require_same_name(first.name, input_array.name, f"{first_name} holds", name, advice)
        names_by_quantity.setdefault(input_array.quantity, name)
    # An input may not declare its quantity, so every pair is compared.
    for (expected, owner), (actual, name) in itertools.combinations(names_by_quantity.items(), 2):
        require_same_quantity(expected, actual, f"{owner} holds", name, advice)


def require_same_normalization(inputs: NamedInputs, options: Options) -> None:
    """Raise `InputError` if `options` would normalize both counts and normalized values."""
    if len(inputs) == 1 or not expects_counts(options):
        return
    if normalized_name := next((name for name, each in inputs.items() if each.is_normalized), None):
        for name, input_array in inputs.items():
            if contains_counts(input_array.stored.source):
                raise create_double_normalization_error(normalized_name, name)


def find_sample_labels(input_array: InputArray) -> tuple[str, Coordinate] | None:
    """Return the name and the labels of the first sample axis, or else a scalar date."""
    samples = input_array.samples
    labels = samples.coordinates.get(name := samples.names[0])
    if labels is not None:
        return (name, labels) if len(samples.names) == 1 or contains_dates(labels) else None
    scalars = input_array.variable.scalar_coordinates if samples.size == 1 else {}
    dates = [(name, labels) for name, labels in scalars.items() if contains_dates(labels)]
    return dates[0] if len(dates) == 1 else None


def _read_outer_labels(labels: Coordinate, max_count: int, *, are_dates: bool) -> Coordinate:
    """Read up to `max_count` labels: the first, and for dates the last, where periods overlap."""
    tail_count = max_count // 2 if are_dates else 0
    head_count, selected = max_count - tail_count, list[Array]()
    for batch in labels.iterate_batches():
        values = concatenate_batches([*selected, batch])
        selected = [np.delete(values, slice(head_count, max(0, len(values) - tail_count)))]
        if len(values) >= head_count and not tail_count:
            break
    values = concatenate_batches(selected)
    return encode_numpy_times(Coordinate.from_values(labels.dims, values, labels.attrs))


def _describe_repeated_samples(inputs: NamedInputs) -> tuple[str, bool] | None:
    """Return a note on the sample labels that are in several `inputs`, and whether they are dates.

    To bound time and memory, only `_MAX_COMPARED_LABELS` labels in all are compared.
    """
    pairs = list(filter(None, map(find_sample_labels, inputs.values())))
    if not 1 < len(pairs) == len(inputs):
        return None
    name, are_dates = pairs[0][0], contains_dates(pairs[0][1])
    max_count = ceil_div(_MAX_COMPARED_LABELS, len(inputs))
    sides = [_read_outer_labels(labels, max_count, are_dates=are_dates) for _, labels in pairs]
    if any(map(is_default_range, sides := list(unify_time_units(sides)))):
        return None
    batches = [side.load().reshape(-1) for side in sides]
    labels = Coordinate.from_values((), concatenate_batches(batches), sides[0].attrs)
    encoder, _ = create_encoders(KeyPair(name, labels, labels))
    keys = encoder.read_keys()
    input_indices = np.arange(len(inputs), dtype=np.int32).repeat(list(map(len, batches)))
    _, first_rows, inverse = np.unique(keys, return_index=True, return_inverse=True)
    first_indices = input_indices[first_rows][inverse]
    if not (is_repeat := (first_indices != input_indices) & ~encoder.mask_nulls(keys)).any():
        return None
    row, names = int(is_repeat.argmax()), list(inputs)
    is_partial = any(each.samples.shape[0] > max_count for each in inputs.values())
    note = (
        f"{'At least ' if is_partial else ''}{np.count_nonzero(is_repeat):,} "
        f"{'time step' if are_dates else 'sample label'}(s) repeat those of an earlier input, "
        f"such as {name}={labels.format_label(row)} in {names[first_indices[row]]} and "
        f"{names[input_indices[row]]}. Each occurrence counts as a sample."
    )
    return note, are_dates


def _check_scalars(differences: Iterable[ScalarDifference], *, has_model: bool) -> list[str]:
    """Raise on the `differences` that are errors, and return a warning for each other name."""
    warnings: dict[str, str] = {}
    for name, message, is_error in differences:
        if is_error and has_model:
            raise InputError(message)
        if is_error:
            advice = (
                f"To join them side by side, give {spelling.format_option('concat', 'features')}."
            )
            choices: list[dict[str, object]] = [{"concat": "features"}, {"concat": "samples"}]
            raise AmbiguousError(f"{message} {advice}", choices)
        warnings.setdefault(name, message)
    return list(warnings.values())


def record_differences(
    record: Reading, inputs: NamedInputs, options: Options, model: Reading | None
) -> Reading:
    """Return `record` with the comparison of the scalars and the sample labels of `inputs`.

    With a `model`, the scalars are checked only against those that it recorded.
    """
    scalars_by_input = {name: read_scalars(each) for name, each in inputs.items()}
    firsts: dict[str, tuple[Scalar, str]] = {}
    differences: dict[str, ScalarDifference] = {}
    checked: list[ScalarDifference] = []
    vector_names = list_vector_names(options)  # scalars of these names may differ
    for source_name, scalars in scalars_by_input.items():
        for name, scalar in scalars.items():
            first, owner = firsts.setdefault(name, (scalar, source_name))
            for difference in compare_scalars({name: first}, scalars, owner, source_name):
                differences.setdefault(name, difference)
        if expected := model and model.scalar_coordinates:
            actual = {name: scalar for name, scalar in scalars.items() if name not in vector_names}
            actual |= read_selected_scalars(inputs[source_name])
            checked += compare_scalars(expected, actual, "the fitted data", source_name)
    if model is None:
        checked = [each for name, each in differences.items() if name not in vector_names]
    checked = [] if options.concat == "samples" else checked
    notes, warnings = list[str](), _check_scalars(checked, has_model=model is not None)
    # Labels may repeat between series that differ in a scalar or in a later sample axis.
    series = defaultdict[object, NamedInputs](dict)
    for source_name, each in inputs.items() if len(inputs) > 1 else ():
        coordinates = map(each.samples.coordinates.get, each.samples.names[1:])
        key = repr(list(map(scalars_by_input[source_name].get, differences)))
        series[key, *(labels and labels.digest for labels in coordinates)][source_name] = each
    if repeats := next(filter(None, map(_describe_repeated_samples, series.values())), None):
        note, are_dates = repeats
        (warnings if are_dates and options.concat != "samples" else notes).append(note)
    shared = {name: scalar for name, (scalar, _) in firsts.items() if name not in differences}
    notes = [*record.notes, *warnings, *notes]
    return replace(
        record, notes=tuple(notes), warnings=tuple(warnings), scalar_coordinates=shared or None
    )
