"""Open one array of a catalog as an input, or bring a handle's input up to date."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from streampca.dataset.comparison import GENE_IDS
from streampca.dataset.indexing.selectors import parse_select
from streampca.dataset.input_array import InputArray
from streampca.dataset.reading import Reading
from streampca.dataset.sample_axes import resolve_sample_axes
from streampca.errors import OptionError
from streampca.options import Options
from streampca.readers.array_source import ArraySource
from streampca.readers.catalog import Catalog, Variable
from streampca.readers.filesystems.layout_hashes import is_layout_unchanged
from streampca.readers.formats import FileCatalog, translate_read_errors
from streampca.readers.labels import Axes
from streampca.readers.source import Source
from streampca.readers.tables import FEATURE_COLUMNS, SAMPLE, has_columns_of_shape


def _choose_array_name(catalog: Catalog, options: Options, reading: Reading | None) -> str:
    if options.dataset is not None or reading is None:
        return catalog.choose_name(options.dataset)
    if reading.dataset and "" not in catalog.variables:
        # An open h5py or Zarr array names itself, whatever the model was fitted on.
        is_pinned = any(v.default and not v.candidate for v in catalog.variables.values())
        if not is_pinned and (reading.dataset in catalog.variables or reading.dataset_given):
            return catalog.choose_name(reading.dataset)
    # A model of a frame's numeric columns, which have no name, reads them beside an embedding too.
    is_frame_model = (reading.dataset, reading.sample_names) == ("", (SAMPLE,))
    if is_frame_model and has_columns_of_shape(catalog, reading.feature_shape):
        return FEATURE_COLUMNS
    return catalog.choose_name(None)


def _apply_sample_labels(
    source_name: str, variable: Variable, options: Options, reading: Reading | None
) -> Variable:
    """Return a table with `sample_labels` applied. New data may lack a model's label column."""
    if options.sample_labels is not None:
        if variable.with_sample_labels is None:
            raise OptionError(
                f"sample_labels names a table's column, but {source_name} is not a table."
            )
        return variable.with_sample_labels(options.sample_labels)
    if reading and reading.sample_labels and variable.with_sample_labels:
        with contextlib.suppress(OptionError):
            return variable.with_sample_labels(reading.sample_labels)
    return variable


def _choose_array(
    catalog: Catalog, options: Options, reading: Reading | None
) -> tuple[str, Variable]:
    """Return the array that `options` name, else the model's, else the format's default."""
    name = _choose_array_name(catalog, options, reading)
    source_name = catalog.format_source_name(name)
    variable = _apply_sample_labels(source_name, catalog.variables[name], options, reading)
    # A selection by feature type chooses among all the types, not only the format's usual one.
    selectors = {**(options.select or {}), **((reading and reading.select) or {})}
    full_name = variable.full_variable_name
    if full_name and any(key.startswith("var/feature_type") for key in selectors):
        return name, catalog.variables[full_name]
    if reading is None:
        return name, variable
    # A model that was fitted on features which are excluded by default still reads them.
    if full_name and variable.shape[1:] != reading.feature_shape:
        whole = _apply_sample_labels(source_name, catalog.variables[full_name], options, reading)
        # It may use only some of a table's identifiers. `index_inputs` drops the others.
        uses_some = variable.shape[1:] < reading.feature_shape < whole.shape[1:]
        if whole.shape[1:] == reading.feature_shape or (uses_some and variable.with_sample_labels):
            return name, whole
    if variable.open_with_sentinels and name == reading.dataset and not reading.sentinels_are_gaps:
        return name, replace(
            variable, open=variable.open_with_sentinels, open_with_sentinels=None, sentinel_note=""
        )
    return name, variable


def _get_requested_sample_axes(
    variable: Variable, options: Options, reading: Reading | None
) -> Sequence[int | str] | None:
    """Return `options.sample_axes`, else the axes that leave a model's features, else None."""
    if options.sample_axes or reading is None:
        return options.sample_axes or None
    ndim, dims = len(variable.shape), variable.dims or ()
    if reading.sample_names and set(reading.sample_names) <= set(dims):
        return reading.sample_names
    shapes = [reading.feature_shape, *filter(None, [reading.cropped_shape])]
    if variable.shape in shapes:  # one sample, as a single map is
        return ()
    feature_shape = tuple(n for i, n in enumerate(variable.shape) if i not in reading.sample_axes)
    for shape in shapes:
        if max(reading.sample_axes) < ndim and feature_shape == shape:
            return reading.sample_axes
        if 0 < len(shape) < ndim and variable.shape[-len(shape) :] == shape:
            return range(ndim - len(shape))
    if ndim > 2 and ndim == len(reading.sample_axes) + len(reading.feature_shape):
        return reading.sample_axes
    return None


def _choose_sample_axes(
    source_name: str, variable: Variable, options: Options, reading: Reading | None
) -> tuple[int, ...]:
    requested = _get_requested_sample_axes(variable, options, reading)
    dropped_dims = [name for name, each in parse_select(options.select).items() if each.is_scalar]
    return resolve_sample_axes(source_name, variable, requested, dropped_dims)


def _create_axes(variable: Variable, axis_indices: Sequence[int], default_name: str) -> Axes:
    dims, shape = variable.dims, tuple(variable.shape[axis] for axis in axis_indices)
    if dims is None or not axis_indices or len(set(dims)) < len(dims):
        return Axes.create_unnamed(default_name, shape or (1,))
    names = tuple(dims[axis] for axis in axis_indices)
    coordinates = {n: c for n, c in variable.coordinates.items() if set(c.dims) <= set(names)}
    return Axes(names, shape, coordinates)


def _add_gene_ids(features: Axes, catalog: Catalog, array_name: str) -> Axes:
    """Make an AnnData's `gene_ids` column a coordinate, as it is in Cell Ranger's files."""
    if features.names != ("var",) or GENE_IDS in features.coordinates:
        return features
    table = "raw/var" if array_name in ("raw/X", "raw.X") else "var"
    if (gene_ids := catalog.text_vectors().get(f"{table}/{GENE_IDS}")) is None:
        return features
    return replace(features, coordinates={**features.coordinates, GENE_IDS: gene_ids})


def open_input_array(
    catalog: Catalog, options: Options, reading: Reading | None = None
) -> InputArray:
    """Open the array of `catalog` that `options`, or else a model's `reading`, choose."""
    name, variable = _choose_array(catalog, options, reading)
    source_name = catalog.format_source_name(name)
    with translate_read_errors(source_name):
        reader = variable.open()
    # A source's rows are flat, but those of a tensor column stand for the tensors' own axes.
    holds_tensors = isinstance(reader, Source) and len(variable.shape) > 2
    variable = replace(variable, shape=variable.shape if holds_tensors else reader.shape)
    sample_axes = _choose_sample_axes(source_name, variable, options, reading)
    if holds_tensors and sample_axes != (0,):
        raise OptionError(f"Each tensor in {source_name} is one sample. Leave out sample_axes.")
    if not isinstance(reader, Source):
        source: Source = ArraySource(reader, sample_axes)
    else:
        source = reader if sample_axes == (0,) else reader.transpose()
    feature_axes = [axis for axis in range(len(variable.shape)) if axis not in sample_axes]
    return InputArray(
        catalog=catalog,
        name=name,
        source=source,
        samples=_create_axes(variable, sample_axes, "sample"),
        features=_add_gene_ids(_create_axes(variable, feature_axes, "feature"), catalog, name),
        sample_axes=sample_axes,
        variable=variable,
    )


def _is_opened_as_requested(
    input_array: InputArray, options: Options, reading: Reading | None
) -> bool:
    """Return True if reopening would give the same array with the same sample axes."""
    name, variable = _choose_array(input_array.catalog, options, reading)
    if name != input_array.name or variable.open is not input_array.variable.open:
        return False
    source_name, variable = input_array.source.source_name, input_array.variable
    return input_array.sample_axes == _choose_sample_axes(source_name, variable, options, reading)


def refresh_input(
    input_array: InputArray, options: Options, reading: Reading | None, *, choose_again: bool
) -> InputArray:
    """Return a handle's input as it is now. With `choose_again`, `options` pick array and axes."""
    catalog, is_reusable = input_array.catalog, not input_array.locations
    if isinstance(catalog, FileCatalog):  # its cached shapes, offsets and labels may be stale
        locations = [catalog.location, *input_array.locations]
        is_reusable = catalog.reusable and is_layout_unchanged(locations)
        catalog = catalog if is_reusable else catalog.reopen()
    if choose_again:
        return open_input_array(catalog, options, reading)
    # A model's defaults replace the format's if the input has the model's array, or other features.
    shape = input_array.features.shape
    if reading and (reading.dataset in catalog.variables or shape != reading.feature_shape):
        is_current = is_reusable and _is_opened_as_requested(input_array, options, reading)
        return input_array if is_current else open_input_array(catalog, options, reading)
    if is_reusable:
        return input_array
    samples = input_array.samples
    axes = options.sample_axes or (samples.names if samples.named else input_array.sample_axes)
    return open_input_array(catalog, options.replace(dataset=input_array.name, sample_axes=axes))
