"""Build a `Dataset` from opened inputs: stack each variable's samples, then join the variables."""

from collections.abc import Sequence
from dataclasses import replace

from streampca.basics import ROWS
from streampca.dataset import input_comparison
from streampca.dataset.concatenated_axes import concatenate_axes
from streampca.dataset.concatenated_source import ConcatenatedSource
from streampca.dataset.dataset import Dataset
from streampca.dataset.feature_concatenation import (
    require_unambiguous_stacking,
)
from streampca.dataset.feature_layout import FeatureLayout
from streampca.dataset.indexing.indexer import OuterIndexer
from streampca.dataset.indexing.resolution import index_inputs
from streampca.dataset.input_array import InputArray
from streampca.dataset.reading import Reading
from streampca.dataset.sample_join import concatenate_sources
from streampca.errors import InputError
from streampca.options import DataOptions, Options, list_option_names
from streampca.readers.catalog import format_shape
from streampca.readers.labels import Axes
from streampca.readers.source import Source, TableSource


def _reorder_columns(input_array: InputArray, template: InputArray) -> InputArray:
    """Return a table with its columns in the order of `template`'s."""
    source = input_array.source
    if isinstance(source, TableSource):
        source = source.reorder_columns_like(template.source)
    if source is input_array.source:
        return input_array
    return replace(input_array, source=source, features=template.features)


def _extract_data_options(options: Options) -> DataOptions:
    return DataOptions(**{name: getattr(options, name) for name in list_option_names("data")})


def _require_nonempty(source: Source) -> None:
    if 0 in source.shape:
        shape = format_shape(source.shape)
        raise InputError(f"{source.source_name} is empty: it has shape {shape}.")


def _stack_sources(inputs: Sequence[InputArray]) -> Source:
    sources = [input_array.source for input_array in inputs]
    return sources[0] if len(sources) == 1 else ConcatenatedSource(sources, ROWS)


def stack_inputs(
    inputs: Sequence[InputArray],
    options: Options,
    reading: Reading | None,
    features: Axes | None,
    *,
    streamed: bool,
    handle: Dataset | None = None,
) -> Dataset:
    """Select from the `inputs` of one variable, and concatenate them along the samples."""
    if reading and not reading.time_midpoints:
        inputs = [replace(input_array, uses_time_midpoints=False) for input_array in inputs]
    # An input whose embeddings are all null has no features.
    template = next((input_array for input_array in inputs if input_array.features.size), inputs[0])
    inputs = [_reorder_columns(input_array, template) for input_array in inputs]
    if len(inputs) == 1:
        _require_nonempty(inputs[0].source)
    if options.concat is None:
        require_unambiguous_stacking(inputs)
    selected, record = index_inputs(inputs, options, reading, features, streamed=streamed)
    data_options, by_name = _extract_data_options(options), input_comparison.name_inputs(selected)
    if not handle or selected != list(handle.selected_inputs):
        input_comparison.require_same_features_in_inputs(by_name, features)
        input_comparison.require_same_variable(by_name)
        _require_nonempty(source := _stack_sources(selected))
        samples = concatenate_axes([input_array.samples for input_array in selected])
        handle = Dataset(selected, source, samples, data_options, inputs)
    input_comparison.require_same_normalization(by_name, options)
    record = input_comparison.record_differences(record, by_name, options, reading)
    return replace(handle, options=data_options, record=record)


def join_variables(datasets: dict[str, Dataset], options: Options) -> Dataset:
    """Put the variables side by side. The first supplies the sample labels and vectors."""
    counts = {name: len(dataset.selected_inputs) for name, dataset in datasets.items()}
    if len(set(counts.values())) > 1:
        raise InputError(
            "Variables that are joined side by side must split their samples into the same inputs, "
            f"but {', '.join(f'{name} is in {count}' for name, count in counts.items())}."
        )
    layout = FeatureLayout.from_variables({name: d.features for name, d in datasets.items()})
    inputs = [
        replace(
            members[0],
            name=",".join(datasets),
            source=concatenate_sources(members, can_select=True),
            features=layout,
            unindexed=members[0].stored,
            indexers=(members[0].get_indexer(samples=True), OuterIndexer(layout)),
            members=members,
        )
        for members in zip(*(dataset.selected_inputs for dataset in datasets.values()), strict=True)
    ]
    return replace(
        next(iter(datasets.values())),
        selected_inputs=inputs,
        source=_stack_sources(inputs),
        options=_extract_data_options(options),
        variable_datasets=tuple(datasets.values()),
    )
