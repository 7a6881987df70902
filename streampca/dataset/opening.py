"""Open any inputs as one `Dataset`."""

import os
from collections.abc import Sequence
from dataclasses import replace

from streampca.dataset.assembly import join_variables, stack_inputs
from streampca.dataset.dataset import Dataset
from streampca.dataset.feature_concatenation import (
    describe_band_order,
    drop_unmatched_band_names,
    group_by_variable,
)
from streampca.dataset.feature_layout import list_variables
from streampca.dataset.input_array import InputArray
from streampca.dataset.input_opening import open_input_array, refresh_input
from streampca.dataset.named_vectors import find_vector
from streampca.dataset.reading import Reading
from streampca.dataset.sample_join import find_key_column
from streampca.errors import InputError, OptionError
from streampca.options import DataOptions, Options, list_option_names, spelling
from streampca.readers.catalog import Catalog
from streampca.readers.formats import DefaultReadOptions, FileCatalog, open_location
from streampca.readers.labels import Axes
from streampca.readers.objects import create_object_catalog
from streampca.readers.objects.arrays import is_from_package
from streampca.readers.objects.open_files import cache_zarr_stores
from streampca.readers.patterns import expand_pattern
from streampca.readers.tables import has_no_rows

_ARRAY_OPTIONS = ("dataset", "sample_axes", "sample_labels")


def open_catalogs(data: object, options: DataOptions) -> list[Catalog]:
    """Return a catalog for each file or object in `data`."""
    if isinstance(data, str | os.PathLike):
        locations = expand_pattern(os.fspath(data), options.storage_options)
        return [open_location(location, options.read_options) for location in locations]
    if isinstance(data, list | tuple):
        if not data:
            raise InputError("The list of inputs is empty.")
        first = data[0].data if is_from_package(data[0], "hyperspy") else data[0]
        if isinstance(first, str | os.PathLike) or len(getattr(first, "shape", ())) > 1:
            return [catalog for item in data for catalog in open_catalogs(item, options)]
    if isinstance(data, dict) or data is None:
        raise InputError(f"Cannot read {type(data).__name__} as samples. Give a path or an array.")
    return [create_object_catalog(data)]


def _list_array_names(
    catalogs: Sequence[Catalog], options: Options, reading: Reading | None
) -> list[str]:
    """Return the arrays that `dataset` or a model lists, if there are several."""
    if options.dataset is not None:
        is_one_name = options.dataset.strip("/") in catalogs[0].variables
        names = [] if is_one_name else [name.strip() for name in options.dataset.split(",")]
        if len(set(names)) < len(names):
            raise OptionError(f"dataset lists {max(names, key=names.count)} twice.")
    else:
        names = [variable.dataset for variable in reading.variables] if reading else []
        is_present = (any(name in c.variables for c in catalogs) for name in names if name)
        if len(set(names)) < len(names) or not any(is_present):
            names = []
    return names if len(names) > 1 else []


def _resolve_concat(options: Options, reading: Reading | None) -> str | None:
    """Return `options.concat`, or else that of a model's `reading`."""
    return options.concat or (reading.concat if reading else None)


def _open_variables(
    catalogs: Sequence[Catalog], options: Options, reading: Reading | None, features: Axes | None
) -> dict[str, list[InputArray]]:
    """Return, by variable name, the inputs to stack along the samples."""
    readings: Sequence[Reading | None] = (reading.variables if reading else ()) or [reading]
    concat = _resolve_concat(options, reading)
    if names := _list_array_names(catalogs, options, reading):
        by_name = {variable.dataset: variable for variable in readings if variable}
        inputs = {}
        for name in names:
            containing = [catalog for catalog in catalogs if name.strip("/") in catalog.variables]
            named_options = options.replace(dataset=name)
            inputs[name] = [
                open_input_array(catalog, named_options, by_name.get(name, readings[0]))
                for catalog in (containing if containing and concat == "features" else catalogs)
            ]
        return group_by_variable(inputs.values()) if concat == "features" else inputs
    if concat != "features" or len(catalogs) == 1:
        return {"": [open_input_array(catalog, options, reading) for catalog in catalogs]}
    arrays = [open_input_array(catalog, options, readings[0]) for catalog in catalogs]
    if features is None:
        return group_by_variable([arrays])
    if arrays[0].features.size == features.size and not options.concat:
        return {"": arrays}
    return {
        name: [drop_unmatched_band_names(input_array, features) for input_array in members]
        for name, members in group_by_variable([arrays]).items()
    }


def _match_model_variables(names: list[str], features: Axes) -> list[str]:
    """Return `names` in the order of the model's variables: by name, and the rest in order."""
    expected = [variable.name for variable in list_variables(features)]
    if len(names) != len(expected):
        raise InputError(
            f"The inputs hold {len(names)} variables ({', '.join(names)}), but the model has "
            f"{len(expected)}{f' ({", ".join(expected)})' if len(expected) > 1 else ''}. Check "
            f"{spelling.format_option('dataset')} and {spelling.format_option('concat')}."
        )
    other_names = (name for name in names if name not in expected)
    return [name if name in names else next(other_names) for name in expected]


def _split_selectors(inputs: dict[str, list[InputArray]], options: Options) -> dict[str, Options]:
    """Give each variable the `select` entries that name its own axes or vectors.

    So level=500 skips a surface field. An entry that none has goes to all, and is refused.
    """

    def has_name(input_array: InputArray, name: str) -> bool:
        if name in input_array.samples.names + input_array.features.names:
            return True
        is_foreign_axis = any(name in arrays[0].features.names for arrays in inputs.values())
        return not is_foreign_axis and find_vector(input_array, name) is not None

    selectors: dict[str, dict[str, object]] = {variable: {} for variable in inputs}
    for name, selector in (options.select or {}).items():
        for variable in [v for v, arrays in inputs.items() if has_name(arrays[0], name)] or inputs:
            selectors[variable][name] = selector
    return {name: options.replace(select=select or None) for name, select in selectors.items()}


def _add_notes(dataset: Dataset, notes: Sequence[str], *, are_warnings: bool = False) -> Dataset:
    record = dataset.record
    warnings = (*record.warnings, *notes) if are_warnings else record.warnings
    return replace(
        dataset, record=replace(record, notes=(*record.notes, *notes), warnings=warnings)
    )


def _reopen_catalog(catalog: Catalog, options: Options) -> Catalog:
    if not isinstance(catalog, FileCatalog):
        return catalog
    location = catalog.location
    return open_location(location._replace(files=location.files.clone()), options.read_options)


def _apply_default_options(
    options: Options, handle: Dataset | None, reading: Reading | None
) -> Options:
    """Return `options`, with unset data options taken from `handle`, and then from `reading`."""
    if handle:
        unset_names = (name for name in list_option_names("data") if getattr(options, name) is None)
        options = options.replace(**{name: getattr(handle.options, name) for name in unset_names})
    if reading and reading.read_options and options.read_options is None:
        options = options.replace(read_options=DefaultReadOptions(reading.read_options))
    return options


def _require_files_for_read_options(catalogs: Sequence[Catalog], options: Options) -> None:
    is_explicit = options.read_options and not isinstance(options.read_options, DefaultReadOptions)
    if is_explicit and not any(isinstance(catalog, FileCatalog) for catalog in catalogs):
        raise OptionError(
            f"read_options has {', '.join(options.read_options or ())}, but "
            f"{catalogs[0].source_name} is not a file. Omit read_options, or use "
            f"{spelling.format_option('missing_value')}."
        )


def _stack_variables(
    inputs: dict[str, list[InputArray]],
    options: Options,
    reading: Reading | None,
    features: Axes | None,
    *,
    streamed: bool,
) -> dict[str, Dataset]:
    """Return a dataset for each of several variables, in the order of a model's `features`."""
    options_by_name, datasets = _split_selectors(inputs, options), {}
    names = list(inputs) if features is None else _match_model_variables(list(inputs), features)
    for index, name in enumerate(names):
        dataset = stack_inputs(
            inputs[name],
            options_by_name[name],
            reading and reading.variables[index],
            features and list_variables(features)[index].axes,
            streamed=streamed,
        )
        skipped = [key for key in options.select or () if key not in (dataset.options.select or ())]
        notes = [f"select of {key} does not apply to {name}, which lacks it." for key in skipped]
        datasets[name] = _add_notes(dataset, notes)
    return datasets


def _build_dataset(
    catalogs: Sequence[Catalog],
    options: Options,
    reading: Reading | None,
    features: Axes | None,
    *,
    streamed: bool,
) -> Dataset:
    """Open the arrays of `catalogs`, stack each variable's samples, and join the variables."""
    if not streamed:
        _require_files_for_read_options(catalogs, options)
    catalogs = [catalog for catalog in catalogs if not has_no_rows(catalog)] or catalogs
    concat = _resolve_concat(options, reading)
    if concat == "features" and len(catalogs) > 1 and options.sample_labels is None:
        options = options.replace(sample_labels=find_key_column(catalogs, reading))
    inputs = _open_variables(catalogs, options, reading, features)
    if len(inputs) > 1:
        datasets = _stack_variables(inputs, options, reading, features, streamed=streamed)
        return replace(join_variables(datasets, options), catalogs=catalogs)
    (arrays,) = inputs.values()
    dataset = stack_inputs(arrays, options, reading, features, streamed=streamed)
    dataset = _add_notes(dataset, describe_band_order(arrays[0], features), are_warnings=True)
    return replace(dataset, catalogs=catalogs if len(arrays) < len(catalogs) else ())


def _reopen_handle(
    handle: Dataset,
    call_options: Options,
    reading: Reading | None,
    features: Axes | None,
    *,
    streamed: bool,
) -> Dataset:
    """Return the current state of `handle`, reusing each input that is still valid."""
    options = _apply_default_options(call_options, handle, reading)
    catalogs = handle.catalogs or [input_array.catalog for input_array in handle.inputs]
    is_joined = (
        handle.catalogs or _list_array_names(catalogs, options, reading) or call_options.concat
    )
    uses_model_options = handle.options.read_options is None and options.read_options
    if is_joined or call_options.read_options or uses_model_options:
        catalogs = [_reopen_catalog(catalog, options) for catalog in catalogs]
        return _build_dataset(catalogs, options, reading, features, streamed=streamed)
    choose_again = any(getattr(call_options, name) is not None for name in _ARRAY_OPTIONS)
    inputs = [
        refresh_input(input_array, options, reading, choose_again=choose_again)
        for input_array in handle.inputs
    ]
    return stack_inputs(inputs, options, reading, features, streamed=streamed, handle=handle)


@cache_zarr_stores()
def open_dataset(
    data: object,
    options: Options,
    reading: Reading | None = None,
    features: Axes | None = None,
    *,
    streamed: bool = False,
) -> Dataset:
    """Open `data`. `options` replace those of a handle, and those replace a model's defaults.

    `reading` and `features` are those of a model. `streamed` data is one block among many.
    """
    if not isinstance(data, Dataset):
        options = _apply_default_options(options, None, reading)
        catalogs = open_catalogs(data, options)
        return _build_dataset(catalogs, options, reading, features, streamed=streamed)
    dataset = _reopen_handle(data, options, reading, features, streamed=streamed)
    if data.wrap_source is None:
        return dataset
    return replace(dataset, source=data.wrap_source(dataset.source), wrap_source=data.wrap_source)
