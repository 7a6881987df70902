"""Convert a fit to an xarray Dataset, to AnnData entries or to an affine map."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from streampca.basics import FLOAT64, Array
from streampca.dataset.alignment import reorder_like
from streampca.dataset.feature_layout import list_variables
from streampca.dataset.indexing.indexer import ABSENT, OuterIndexer
from streampca.errors import InputError, OptionError
from streampca.model.outputs.anndata_columns import build_pca_entry
from streampca.model.outputs.output_contents import COMPONENT, build_component_axes
from streampca.model.outputs.output_names import OutputNamespace
from streampca.model.outputs.row_outputs import build_xarray_dataset, compute_rows
from streampca.model.state import patterns
from streampca.model.state.fit import Fit
from streampca.model.state.variables import split_variables
from streampca.options import Options
from streampca.readers.labels import Axes
from streampca.readers.objects.coordinates import create_coordinate
from streampca.writers.base import COMPONENT_NAMES, ArraySpec, OutputContents

if TYPE_CHECKING:
    import anndata
    import xarray

_LONG_NAMES = {
    "components": "loadings of unit length",
    "regression": "change for one standard deviation of the scores",
    "correlation": "correlation with the scores",
    "mean": "mean",
    "std": "standard deviation",
    "explained_variance": "variance along the component",
    "explained_variance_ratio": "fraction of the total variance",
    "singular_values": "singular value",
    "sampling_error": "sampling error of the variance, by North's rule",
}
_MEAN_TOLERANCE = 1e-4  # relative to PC1's standard deviation, and above float32 rounding


_MAPS: dict[str, Callable[[Fit], Array]] = {
    "components": lambda fit: fit.projection.components.copy(),
    "regression": patterns.compute_regression,
    "correlation": patterns.compute_correlation,
    "mean": lambda fit: fit.projection.mean.origin.copy(),
    "std": lambda fit: fit.projection.std.copy(),
}


def _get_units(fit: Fit) -> dict[str, str]:
    """Return the known units of each array, in UDUNITS syntax. Multipliers are dimensionless."""
    options, units_by_name = fit.history.options, dict[str, str]()
    input_units = {reading.units for reading in fit.reading.variables or (fit.reading,)}
    units = input_units.pop() if len(input_units) == 1 and patterns.has_input_units(fit) else ""
    variances = ("explained_variance", "sampling_error")
    if units:
        units_by_name |= dict.fromkeys(("regression", "mean", "std"), units)
    if options["scale"]:
        units_by_name |= dict.fromkeys(("singular_values", *variances), "1")
    elif units and options.get("scale_by") is None:
        squared = f"{units}^2" if units.isalpha() else f"({units})^2"
        units_by_name |= {"singular_values": units, **dict.fromkeys(variances, squared)}
    dimensionless = ("components", "correlation", "explained_variance_ratio")
    return units_by_name | dict.fromkeys(dimensionless, "1")


def _build_attrs(fit: Fit, name: str) -> dict[str, str]:
    units = _get_units(fit).get(name)
    return {"long_name": _LONG_NAMES[name]} | ({"units": units} if units else {})


def _compute_map(fit: Fit, name: str, shape: tuple[int, ...]) -> Array:
    return fit.projection.pipeline.features.expand(_MAPS[name](fit), np.nan).reshape(shape)


def build_maps(fit: Fit) -> tuple[OutputContents, Iterator[Array]]:
    """Return the contents of `to_xarray`, and an iterator that computes one array at a time.

    With several variables, each has its own maps, such as `components_u`, on its own grid.
    """
    fits, components = split_variables(fit), build_component_axes(fit.n_components)
    namespace = OutputNamespace([COMPONENT, COMPONENT_NAMES, *_LONG_NAMES])
    specs, labels, functions = {}, dict(components.coordinates), list[Callable[[], Array]]()
    for variable_name, variable_fit in fits.items():
        features, _ = namespace.add_axes(variable_fit.features, variable_name)
        labels |= features.coordinates
        for name in _MAPS:
            dims, shape = features.names, features.shape
            if name not in ("mean", "std"):
                dims, shape = components.names + dims, components.shape + shape
            key = namespace.reserve_name(f"{name}_{variable_name}") if len(fits) > 1 else name
            coordinate_names = (COMPONENT_NAMES, *features.coordinates)
            attrs = _build_attrs(variable_fit, name)
            specs[key] = ArraySpec(dims, shape, FLOAT64, attrs, coordinate_names)
            functions.append(partial(_compute_map, variable_fit, name, shape))
    for name, values in {
        "explained_variance": fit.explained_variance,
        "explained_variance_ratio": fit.explained_variance_ratio,
        "singular_values": fit.singular_values,
        "sampling_error": patterns.compute_relative_sampling_error(fit) * fit.explained_variance,
    }.items():
        attrs = _build_attrs(fit, name)
        specs[name] = ArraySpec(components.names, components.shape, FLOAT64, attrs)
        functions.append(values.copy)
    # CDO skips an array of more than three dimensions unless its first is a record dimension.
    has_levels = any(len(spec.dims) > 3 for spec in specs.values())
    unlimited_dim = COMPONENT if has_levels else None
    contents = OutputContents(
        specs, labels, has_main_array=len(fits) == 1, unlimited_dim=unlimited_dim
    )
    return contents, (compute() for compute in functions)


def to_xarray(fit: Fit) -> xarray.Dataset:
    return build_xarray_dataset(*build_maps(fit)).assign_attrs(n_samples=fit.n_samples)


def _can_scanpy_project(fit: Fit, scores: Array, options: Options) -> bool:
    """Return True if `scores` are (X − its mean) @ PCs, as those of scanpy's own PCA are."""
    projection = fit.projection
    if projection.pipeline.changes_values or projection.factor is not None or projection.whiten:
        return False
    if (options.dataset or fit.reading.dataset) not in ("", "X"):
        return False
    offsets = np.abs(scores.mean(axis=0, dtype=float)) if fit.history.options["center"] else 0
    return bool(np.all(offsets <= _MEAN_TOLERANCE * np.sqrt(projection.variances[0])))


def _find_model_indices(fit: Fit, adata: anndata.AnnData) -> Array:
    """Return the index of each gene of `adata` among the model's features, or `ABSENT`."""
    coordinates = {"var": create_coordinate(["var"], adata.var_names)}
    if "gene_ids" in adata.var:  # They distinguish repeated symbols, as they do in `transform`.
        coordinates["gene_ids"] = create_coordinate(["var"], adata.var["gene_ids"].array)
    genes = Axes(("var",), (adata.n_vars,), coordinates)
    indices = reorder_like(genes, OuterIndexer(fit.features)).compute_flat_indices()
    if len(indices) != adata.n_vars or (indices == ABSENT).all():
        raise InputError(
            "The model's features do not match this AnnData's var, so varm cannot hold the "
            "loadings. Use transform for the scores."
        )
    if len(list_variables(fit.features)) > 1 and (names := fit.feature_names) is not None:
        unmatched_names = np.delete(names, indices[indices != ABSENT])
        if adata.var_names.isin(unmatched_names).any():
            raise InputError(
                "Several of the model's variables have loadings for the same gene, so varm cannot "
                "hold them. Use transform for the scores, and to_xarray for the loadings."
            )
    return indices


def to_anndata(fit: Fit, adata: anndata.AnnData, options: Options) -> None:
    if options.select_samples is not None or options.diagnostics or options.labelled:
        raise OptionError(
            "X_pca has one row of scores for each cell. Use transform for anything else."
        )
    scores = compute_rows(fit, "transform", adata, options, eager=True)
    indices = _find_model_indices(fit, adata)
    loadings = fit.components.T[indices]
    loadings[indices == ABSENT] = 0
    adata.obsm["X_pca"], adata.varm["PCs"] = scores, loadings
    has_model_genes = np.array_equal(indices, np.arange(fit.n_features))
    can_project = has_model_genes and _can_scanpy_project(fit, scores, options)
    adata.uns["pca"] = build_pca_entry(fit, scanpy_can_project=can_project)
    if adata.isbacked:
        warnings.warn(
            f"The PCA is only in memory: nothing was written to {adata.filename}. To keep it, "
            "call the object's write method, or give transform an out that ends in .h5ad.",
            stacklevel=3,
        )


def to_affine(fit: Fit) -> tuple[Array, Array]:
    projection, pipeline = fit.projection, fit.projection.pipeline
    nonlinear_options = [step.option for step in pipeline.steps]
    nonlinear_options += filter(None, (step.nonlinear_option for step in pipeline.fitted_steps))
    if nonlinear_options:
        names = " and ".join(nonlinear_options)
        raise OptionError(f"With {names}, scores are not x @ matrix + offset. Use transform.")
    matrix = projection.components * (1 if projection.factor is None else projection.factor)
    if projection.whiten:
        matrix /= np.sqrt(projection.variances)[:, None]
    return pipeline.features.expand(matrix, 0).T.copy(), -(matrix @ projection.mean.origin)
