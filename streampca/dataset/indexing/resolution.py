"""Apply `missing_value`, `select` and `align` to each input as it is opened."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from streampca.dataset import alignment
from streampca.dataset.comparison import have_same_labels
from streampca.dataset.indexing.indexer import OuterIndexer
from streampca.dataset.indexing.selector_resolver import SelectorResolver, Selectors
from streampca.dataset.indexing.selectors import parse_select
from streampca.dataset.indexing.sources import IndexerPair, can_store, index_input
from streampca.dataset.input_array import InputArray
from streampca.dataset.named_vectors import find_vector
from streampca.dataset.reading import Reading
from streampca.errors import InputError, OptionError
from streampca.options import Options, format_selector
from streampca.readers.labels import Axes
from streampca.readers.labels.batches import TEXT, as_text
from streampca.readers.tables import COLUMN

type Indexers = dict[InputArray, IndexerPair]


def list_vector_names(options: Options) -> list[str]:
    """Return the names of the vectors that `options` select, center, color or regress by."""
    values = [options.center_by, options.color_by, *(options.regress_out or ())]
    return [*(options.select or ()), *(value for value in values if isinstance(value, str))]


def _require_storable(inputs: Sequence[InputArray], missing_value: float) -> None:
    source = inputs[0].source
    if source.sparse and missing_value == 0:
        raise OptionError(
            f"missing_value cannot be 0 for {source.source_name}, which is sparse. Give dense data."
        )
    if not any(can_store(each.source, missing_value) for each in inputs):
        raise OptionError(
            f"missing_value is {missing_value}, but {source.source_name} stores "
            f"{source.stored_dtype}, which cannot hold that. Give the number as it is stored, "
            "before any unpacking."
        )


def _list_vector_columns(
    first: InputArray, options: Options, reading: Reading, model: Axes | None
) -> tuple[str, ...]:
    """Return the table columns that options name, except those that are features of `model`."""
    if not first.is_table:
        return ()
    names = {*list_vector_names(options), *reading.vector_columns}
    for value in (options.sample_weight, options.select_samples):  # it may be a range or a path
        names.update([value] if isinstance(value, str) and value in first.catalog.variables else [])
    if model and not first.variable.candidate and first.features.shape != reading.feature_shape:
        names.update(first.samples.coordinates)  # the identifiers among all columns
    if names and model is not None and (labels := model.load_item_labels()) is not None:
        names.difference_update(as_text(labels))
    return tuple(sorted(names))


def _drop_columns(indexer: OuterIndexer, names: tuple[str, ...]) -> OuterIndexer:
    if not names or COLUMN not in indexer.axes.coordinates:
        return indexer
    labels = as_text(indexer.axes.coordinates[COLUMN].load())
    return indexer.select_indices({COLUMN: np.flatnonzero(~np.isin(labels, names))})


def _has_text_labels(features: Axes) -> bool:
    labels = features.get_item_coordinate()
    return labels is not None and next(labels.iterate_batches()).dtype == TEXT


def _create_model_error(resolver: SelectorResolver, selectors: Selectors, name: str) -> InputError:
    reason = resolver.create_empty_error(selectors, name)
    return InputError(f"The model was fitted on a selection, and {reason}")


def _require_saved_scalars(input_array: InputArray, saved: Selectors) -> None:
    """Refuse an input whose scalar coordinate, such as its level, fails a `saved` selector."""
    variables, resolver = input_array.catalog.variables, SelectorResolver([input_array])
    scalars = {n: each for n, each in saved.items() if n in variables and not variables[n].shape}
    if 0 in resolver.resolve(input_array, scalars)[0].shape:
        raise _create_model_error(resolver, scalars, input_array.source.source_name)


def _is_applicable(input_array: InputArray, name: str, reading: Reading) -> bool:
    """Return True if a model's selector for `name` has the same meaning in `input_array`."""
    features = input_array.features
    if name in reading.position_cuts:
        return name in features.names and features.shape == reading.feature_shape
    is_unlabeled = name in features.names and name not in features.coordinates
    return not is_unlabeled and find_vector(input_array, name) is not None


def _select_model_features(
    input_array: InputArray, selectors: Selectors, model: Axes, index_names: set[str]
) -> OuterIndexer:
    """Apply a model's `selectors` to new data, which may be partly selected already."""
    resolver = SelectorResolver([input_array], index_names)
    _, indexer = resolver.resolve(input_array, selectors)
    if not (_has_text_labels(model) and _has_text_labels(input_array.features)):
        if 0 in indexer.shape:
            raise _create_model_error(resolver, selectors, input_array.source.source_name)
    elif 0 in indexer.shape or alignment.reorder_like(model, indexer).has_absent:
        # Annotations may differ from the model's, so alignment gets all names. The selected ones
        # come first, so that a selected gene CD4 keeps its name beside an antibody CD4.
        (dim,), whole = indexer.stored.names, OuterIndexer(indexer.stored)
        selected = indexer.get_indices(dim)
        others = np.setdiff1d(whole.get_indices(dim), selected)
        return whole.select_indices({dim: np.r_[selected, others]})
    return indexer


def _resolve_selectors(
    inputs: Sequence[InputArray], selectors: Selectors, reading: Reading, model: Axes | None,
    *, streamed: bool,
) -> tuple[Indexers, Reading]:  # fmt: skip
    """Return the indexers of the inputs of which anything is selected."""
    saved = {n: each for n, each in parse_select(reading.select).items() if n not in selectors}
    resolver, indexers = SelectorResolver(inputs), dict[InputArray, IndexerPair]()
    for input_array in inputs:
        rows, columns = resolver.resolve(input_array, selectors)
        if selectors and 0 in (*rows.shape, *columns.shape):
            continue
        if saved:
            _require_saved_scalars(input_array, saved)
        if saved and model is not None and not have_same_labels(model, columns.axes):
            combined = {n: s for n, s in saved.items() if _is_applicable(input_array, n, reading)}
            combined |= {n: s for n, s in selectors.items() if n in resolver.feature_names}
            index_names = set(reading.position_cuts) - selectors.keys()
            columns = _select_model_features(input_array, combined, model, index_names)
        if selectors and indexers:  # the inputs share their features, so one mask is enough
            columns = replace(columns, cell_mask=None)
        indexers[input_array] = rows, columns
    if streamed and (names := resolver.positional_names - resolver.feature_names):
        raise OptionError(
            f"select counts positions along {min(names)}, but the length of a stream is unknown. "
            "Select by a label, or leave those samples out of the stream."
        )
    source_name = inputs[0].source.source_name if len(inputs) == 1 else f"the {len(inputs)} inputs"
    if not indexers:
        raise resolver.create_empty_error(selectors, source_name)
    of_features = {n: each for n, each in selectors.items() if n in resolver.feature_names}
    resolver.require_listed_labels(of_features if streamed else selectors, source_name)
    values = {name: selector.value for name, selector in of_features.items()}
    positional_names = tuple(sorted(resolver.positional_names & values.keys()))
    return indexers, Reading(select=values or None, position_cuts=positional_names)


def _describe_selection(
    selectors: Selectors, inputs: Sequence[InputArray], indexers: Indexers
) -> str:
    row_count = sum(np.count_nonzero(rows.compute_mask()) for rows, _ in indexers.values())
    first, (_, columns) = next(iter(indexers.items()))
    arguments = (shlex.quote(format_selector(name, each.value)) for name, each in selectors.items())
    note = (
        f"Selected {row_count:,} of {sum(each.samples.size for each in inputs):,} samples and "
        f"{np.count_nonzero(columns.compute_mask()):,} of {first.features.size:,} features, by "
        f"{' '.join(arguments)}."
    )
    empty_count = len(inputs) - len(indexers)
    return note + (f" That leaves nothing of {empty_count:,} of the inputs." if empty_count else "")


def index_inputs(
    inputs: Sequence[InputArray], options: Options, reading: Reading | None, model: Axes | None,
    *, streamed: bool = False,
) -> tuple[list[InputArray], Reading]:  # fmt: skip
    """Return the indexed `inputs` and their record. `reading` and `model` describe a model."""
    reading, selectors = reading or Reading(), parse_select(options.select)
    missing_value, align = options.missing_value, options.align or reading.align
    if missing_value is None:
        missing_value = reading.missing_value
    elif not streamed:  # a stream's blocks may differ in dtype
        _require_storable(inputs, missing_value)
    indexers, record = _resolve_selectors(inputs, selectors, reading, model, streamed=streamed)
    names = _list_vector_columns(inputs[0], options, reading, model)
    indexers = {each: (pair[0], _drop_columns(pair[1], names)) for each, pair in indexers.items()}
    notes = [_describe_selection(selectors, inputs, indexers)] if selectors else []
    features = {each: columns for each, (_, columns) in indexers.items()}
    features = alignment.align_features(
        features, align, model, notes, may_drop=bool(reading.select)
    )
    indexed = [
        index_input(i, (pair[0], features[i]), missing_value) for i, pair in indexers.items()
    ]
    return indexed, replace(
        record, vector_columns=names, align=align, missing_value=missing_value, notes=tuple(notes)
    )
