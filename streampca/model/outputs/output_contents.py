"""Describe the arrays and coordinates of a score or reconstruction output."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.basics import FLOAT32, Array, DType
from streampca.blocks.subset import Subset
from streampca.dataset.concatenated_axes import concatenate_axes
from streampca.dataset.dataset import Dataset
from streampca.dataset.feature_layout import list_variables
from streampca.errors import OptionError
from streampca.model.outputs import output_grids
from streampca.model.outputs.anndata_columns import (
    annotate_samples,
    build_pca_entry,
    build_var_columns,
)
from streampca.model.outputs.output_grids import GRID_MAPPING
from streampca.model.outputs.output_names import OutputNamespace, make_unique_name
from streampca.model.outputs.row_labels import (
    INPUT_ROW,
    Columns,
    build_columns,
    iter_selected_rows,
    select_samples,
)
from streampca.model.state.fit import Fit
from streampca.projection.score_passes import WritePass
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.labels.batches import TEXT, as_text
from streampca.readers.labels.times import encode_numpy_times
from streampca.readers.tables import SAMPLE
from streampca.writers.base import (
    COMPONENT_NAMES,
    MASK_SUFFIX,
    ArraySpec,
    OutputContents,
    OutputLayout,
    Record,
)
from streampca.writers.formats import get_writer
from streampca.writers.object_paths import OutputPath

DIAGNOSTICS = ("reconstruction_error", "hotelling_t2")
COMPONENT, FILE = "component", "file"
SCORES, RECONSTRUCTION = "scores", "reconstruction"
_RESERVED_NAMES = (SCORES, RECONSTRUCTION, *DIAGNOSTICS)


def build_component_axes(component_count: int, extra_names: Sequence[str] = ()) -> Axes:
    """Return the component axis, indexed from 0 and named PC1, PC2, …, then `extra_names`."""
    names = np.array([*(f"PC{index + 1}" for index in range(component_count)), *extra_names], TEXT)
    labels = {COMPONENT: np.arange(len(names)), COMPONENT_NAMES: names}
    coordinates = {name: Coordinate.from_values([COMPONENT], labels[name]) for name in labels}
    return Axes((COMPONENT,), (len(names),), coordinates)


def _build_score_specs(
    write_pass: WritePass, samples: Axes, components: Axes, dtype: DType, names: Sequence[str]
) -> dict[str, ArraySpec]:
    """Return the scores as `names[0]`, and any diagnostics as arrays under the other `names`."""
    scores = ArraySpec(samples.names + components.names, samples.shape + components.shape, dtype)
    diagnostic = ArraySpec(samples.names, samples.shape, np.result_type(dtype, FLOAT32))
    diagnostic_names = names[1:] if write_pass.scores.diagnostics else ()
    return {names[0]: scores, **dict.fromkeys(diagnostic_names, diagnostic)}


def _build_flat_specs(
    fit: Fit, write_pass: WritePass, dtype: DType, names: Sequence[str]
) -> dict[str, ArraySpec]:
    samples = Axes((SAMPLE,), (write_pass.preprocessor.samples.selected.size,))
    components = Axes((COMPONENT,), (fit.n_components,))
    return _build_score_specs(write_pass, samples, components, dtype, names)


def build_score_contents(
    fit: Fit, write_pass: WritePass, dataset: Dataset, dtype: DType, *, split_diagnostics: bool
) -> OutputContents:
    """Return scores in the shape of the samples, with the input's grid mapping if it is a map.

    With `split_diagnostics`, diagnostics are separate arrays. Otherwise they are extra components.
    """
    namespace = OutputNamespace(_RESERVED_NAMES)
    selection = write_pass.preprocessor.samples.selected
    extra_names = DIAGNOSTICS if write_pass.scores.diagnostics and not split_diagnostics else ()
    components, _ = namespace.add_axes(build_component_axes(fit.n_components, extra_names))
    samples, names = namespace.add_axes(select_samples(dataset.samples, selection))
    labels, attrs = {**samples.coordinates, **components.coordinates}, {}
    if output_grids.has_horizontal_axis(dataset.samples):
        first_variable = dataset.variables[0]
        description = first_variable.selected_inputs[0].stored.variable.description()
        if GRID_MAPPING in description.attrs:
            mappings = output_grids.get_grid_mappings(first_variable, description, selection)
            scalars, scalar_names = namespace.add_axes(Axes((), (), mappings))
            labels |= scalars.coordinates
            attrs = {GRID_MAPPING: description.attrs[GRID_MAPPING]}
            attrs = output_grids.rename_grid_mapping(attrs, names | scalar_names)
    array_names = (SCORES, *DIAGNOSTICS) if split_diagnostics else (SCORES,)
    arrays = _build_score_specs(write_pass, samples, components, dtype, array_names)
    # The grid mapping is listed in `coordinates` too, so that `xarray.open_dataarray` still works.
    return OutputContents({name: arrays[name]._replace(attrs=attrs) for name in arrays}, labels)


def build_reconstruction_contents(
    fit: Fit,
    write_pass: WritePass,
    dataset: Dataset,
    dtype: DType,
    *,
    copy_metadata: bool = True,
    copy_bounds: bool = True,
) -> OutputContents:
    """Return one array for each of the model's variables, in the order of its columns.

    With `copy_metadata`, each has its input's name, attributes, scalar coordinates and grid
    mapping, and with `copy_bounds` also its cell bounds.
    """
    namespace = OutputNamespace(_RESERVED_NAMES)
    selection = write_pass.preprocessor.samples.selected
    variables = list_variables(fit.features)
    grids = [namespace.add_axes(variable.axes, variable.name) for variable in variables]
    samples, sample_names = namespace.add_axes(select_samples(dataset.samples, selection))
    namespace.used_names -= set(_RESERVED_NAMES)
    has_inputs = copy_metadata and len(dataset.variables) == len(variables)  # not a flat matrix
    readings = fit.reading.variables or (fit.reading,)
    arrays, labels = {}, dict(samples.coordinates)
    for index, (variable, (features, names)) in enumerate(zip(variables, grids, strict=True)):
        array_name, coordinates = variable.name, dict(features.coordinates)
        attrs = {"units": units} if variable.name and (units := readings[index].units) else {}
        mapping_names = []
        if has_inputs:
            source, input_names = dataset.variables[index], names | sample_names
            descriptions = output_grids.read_descriptions(source)
            mappings = output_grids.get_grid_mappings(source, descriptions[0], selection)
            scalars = output_grids.get_scalar_coordinates(source, descriptions) | mappings
            scalars = {name: each for name, each in scalars.items() if name not in input_names}
            scalar_axes, scalar_names = namespace.add_axes(Axes((), (), scalars), variable.name)
            coordinates |= scalar_axes.coordinates
            mapping_names = [scalar_names[name] for name in mappings if name in scalars]
            array_name = array_name or source.selected_inputs[0].variable.quantity
            attrs = output_grids.rename_grid_mapping(
                descriptions[0].attrs, input_names | scalar_names
            )
        if fit.projection.pipeline.sample_scaling:  # Per-sample scaling is not inverted.
            attrs.pop("units", None)
        labels |= coordinates
        arrays[namespace.reserve_name(array_name or RECONSTRUCTION)] = ArraySpec(
            samples.names + features.names,
            samples.shape + features.shape,
            dtype,
            attrs,
            tuple(n for n in (*samples.coordinates, *coordinates) if n not in mapping_names),
        )
    contents = OutputContents(arrays, labels, has_main_array=len(arrays) == 1)
    if has_inputs and copy_bounds:
        first_variable = dataset.variables[0]
        contents = output_grids.add_sample_bounds(contents, first_variable, selection, sample_names)
        for source, (_, names) in zip(dataset.variables, grids, strict=True):
            contents = output_grids.add_feature_bounds(contents, source, names)
    return contents


def _build_unlabeled_contents(
    fit: Fit, write_pass: WritePass, dataset: Dataset, dtype: DType
) -> OutputContents:
    """Return a single array, in which several variables stay one flat feature axis."""
    samples = select_samples(dataset.samples, write_pass.preprocessor.samples.selected)
    shape = samples.shape + (fit.feature_shape if write_pass.reconstructs else (write_pass.width,))
    name = RECONSTRUCTION if write_pass.reconstructs else SCORES
    dims = Axes.create_unnamed("axis", shape).names
    return OutputContents({name: ArraySpec(dims, shape, dtype)}, {})


def _iter_file_names(dataset: Dataset, selection: Subset) -> Iterator[Array]:
    files = dataset.describe_inputs()
    names, starts = np.array([f["file"] for f in files], TEXT), [f["first_row"] for f in files]
    return (
        names[np.searchsorted(starts, rows, "right") - 1] for rows in iter_selected_rows(selection)
    )


def _find_label_column(fit: Fit, dataset: Dataset) -> str | None:
    """Return the name of the input table's column that labels the samples, if there is one."""
    name = dataset.options.sample_labels or fit.reading.sample_labels
    if name and (label_by_column := dataset.selected_inputs[0].variable.with_sample_labels):
        with contextlib.suppress(OptionError):  # New data may lack the model's column.
            label_by_column(name)
            return name
    return None


def _build_sample_columns(fit: Fit, dataset: Dataset, samples: Axes, selection: Subset) -> Columns:
    """Return each sample's labels or input index, and its file if there are several inputs."""
    columns = build_columns(samples, selection, SAMPLE, INPUT_ROW)
    if (name := _find_label_column(fit, dataset)) and SAMPLE in columns:
        columns = {name: columns.pop(SAMPLE)} | {n: c for n, c in columns.items() if n != name}
    if len(dataset.selected_inputs) > 1:
        read = partial(_iter_file_names, dataset, selection)
        columns[make_unique_name(FILE, columns)] = Coordinate.from_batches([SAMPLE], read)
    return columns


def build_table_contents(arrays: dict[str, ArraySpec], columns: Columns) -> OutputContents:
    """Return a table of label `columns` and `arrays`, the first with a column per component."""
    main_spec = next(iter(arrays.values()))
    component_names = build_component_axes(main_spec.shape[1]).coordinates[COMPONENT_NAMES]
    labels: Columns = {}
    reserved_names = {COMPONENT_NAMES, *component_names.values, *list(arrays)[1:]}
    for name, column in columns.items():
        labels[make_unique_name(name, {*reserved_names, *labels})] = column
    return OutputContents(arrays, labels | {COMPONENT_NAMES: component_names})


def _get_labeled_samples(dataset: Dataset) -> Axes:
    """Return the sample axes. A single map is labeled by its scalar coordinates."""
    if any(input_array.sample_axes for input_array in dataset.selected_inputs):
        return dataset.samples
    input_axes = []
    for input_array in dataset.selected_inputs:
        labels = {
            name: Coordinate.from_values(
                input_array.samples.names, scalar.values.reshape(1), scalar.attrs
            )
            for name, scalar in input_array.stored.variable.scalar_coordinates.items()
        }
        input_axes.append(replace(input_array.samples, coordinates=labels))
    return concatenate_axes(input_axes)


def _build_score_table(
    fit: Fit, write_pass: WritePass, dataset: Dataset, dtype: DType
) -> OutputContents:
    selection = write_pass.preprocessor.samples.selected
    arrays = _build_flat_specs(fit, write_pass, dtype, (SCORES, *DIAGNOSTICS))
    columns = _build_sample_columns(fit, dataset, _get_labeled_samples(dataset), selection)
    return build_table_contents(arrays, columns)


def _iter_index_texts(selection: Subset) -> Iterator[Array]:
    return map(as_text, iter_selected_rows(selection))


def _build_dataframe(
    columns: Columns, index: Coordinate | None, selection: Subset, reserved: Sequence[str] = ()
) -> Columns:
    """Return `columns` under names without slashes, after `index` or else the input indices."""
    from streampca.writers.formats.h5ad import INDEX

    read_indices = partial(_iter_index_texts, selection)
    frame = {INDEX: index or Coordinate.from_batches([SAMPLE], read_indices)}
    mask_names = {name + MASK_SUFFIX for name in columns}
    for name, column in columns.items():
        if name not in mask_names:
            output_name = make_unique_name(name.replace("/", "_"), {"", ".", *frame, *reserved})
            frame[output_name] = column
            if mask := columns.get(name + MASK_SUFFIX):
                frame[output_name + MASK_SUFFIX] = mask
    return frame


def _build_anndata(
    fit: Fit, write_pass: WritePass, dataset: Dataset, dtype: DType
) -> OutputContents:
    from streampca.writers.formats.h5ad import AnnDataContents

    selection, samples = write_pass.preprocessor.samples.selected, annotate_samples(dataset)
    obs = _build_sample_columns(fit, dataset, samples, selection)
    obs_index = obs.pop(_find_label_column(fit, dataset) or " ".join(samples.names), None)
    var, var_index = build_var_columns(fit.features, dataset), fit.features.get_item_coordinate()
    if var_index:
        for variable in list_variables(fit.features):
            var.pop(variable.axes.names[0], None)
    if fit.history.options.get("highly_variable"):
        var.pop(f"highly_variable{MASK_SUFFIX}", None)
        var["highly_variable"] = Coordinate.from_values(["var"], fit.kept_features)
    names = ["obsm/X_pca", *(f"obs/{name}" for name in DIAGNOSTICS)]
    arrays = _build_flat_specs(fit, write_pass, dtype, names)
    return AnnDataContents(
        arrays,
        _build_dataframe(obs, obs_index, selection, [n.removeprefix("obs/") for n in arrays]),
        var_columns=_build_dataframe(
            var, var_index and encode_numpy_times(var_index), Subset(fit.n_features)
        ),
        loadings=fit.projection.components,
        gene_mask=fit.kept_features,
        pca=build_pca_entry(fit, scanpy_can_project=False),
    )


def build_contents(
    fit: Fit,
    write_pass: WritePass,
    dataset: Dataset,
    dtype: DType,
    metadata: Record,
    path: OutputPath,
) -> OutputContents:
    """Return the result of `write_pass` as the format of `path` stores it."""
    layout = get_writer(path.suffix, write_pass.command).layout
    arguments = fit, write_pass, dataset, dtype
    if layout is OutputLayout.TABLE:
        contents = _build_score_table(*arguments)
    elif layout is OutputLayout.ANNDATA:
        contents = _build_anndata(*arguments)
    elif layout is OutputLayout.SINGLE_ARRAY:
        contents = _build_unlabeled_contents(*arguments)
    elif write_pass.reconstructs:
        # In HDF5 and Zarr, a single variable is always named `reconstruction`.
        copy_metadata = path.suffix.lower() == ".nc" or len(list_variables(fit.features)) > 1
        contents = build_reconstruction_contents(*arguments, copy_metadata=copy_metadata)
    else:
        contents = build_score_contents(*arguments, split_diagnostics=True)
    return replace(contents, metadata=metadata)
