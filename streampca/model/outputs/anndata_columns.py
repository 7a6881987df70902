"""The entries of an AnnData output: the inputs' `obs` and `var` columns, and `uns["pca"]`.

The mask of a nullable column NAME is a further column, `NAME/mask`.
"""

import posixpath
from dataclasses import replace

import numpy as np

from streampca.blocks.subset import Subset
from streampca.dataset.dataset import Dataset
from streampca.dataset.feature_layout import list_variables
from streampca.dataset.input_array import InputArray
from streampca.dataset.named_vectors import find_vector
from streampca.model.outputs.row_labels import (
    Columns,
    build_columns,
    create_constant_column,
    stack_column,
    stack_variable_columns,
)
from streampca.model.state.fit import Fit
from streampca.readers.labels import Axes, Coordinate
from streampca.writers.base import MASK_SUFFIX

_VALUES_SUFFIX = "/values"
# scanpy.tl.ingest looks for the column of var that `mask_var` names, and quotes it when it fails.
_INGEST_ERROR = (
    "scanpy.tl.ingest would give other coordinates than this streampca model does. "
    "Project the query with model.to_anndata(query)."
)


def build_pca_entry(fit: Fit, *, scanpy_can_project: bool) -> dict[str, object]:
    """Return `uns["pca"]`, which makes `scanpy.tl.ingest` fail unless `scanpy_can_project`.

    scanpy projects by (X − the reference's mean) @ PCs, which omits any other preprocessing.
    """
    params = {"zero_center": fit.history.options["center"], "use_highly_variable": False}
    return {
        "params": params if scanpy_can_project else params | {"mask_var": _INGEST_ERROR},
        "variance": fit.explained_variance.copy(),
        "variance_ratio": fit.explained_variance_ratio,
    }


def _read_columns(input_array: InputArray, *, samples: bool) -> Columns:
    """Return the columns of `obs` or `var`, for the selected cells or genes."""
    indexer, stored = input_array.get_indexer(samples=samples), input_array.stored
    table = "obs" if samples else "raw/var" if stored.name.startswith("raw") else "var"
    if indexer.stored.names != ("obs" if samples else "var",) or indexer.dropped_dims:
        return {}
    paths = dict.fromkeys((*input_array.catalog.text_vectors(), *input_array.catalog.variables))
    paths_by_name = {}
    for path in paths:
        directory, name = posixpath.split(path)
        if directory == table and name != "_index":
            paths_by_name[name] = path
            if path + MASK_SUFFIX in paths and path + _VALUES_SUFFIX in paths:
                paths_by_name[name] = path + _VALUES_SUFFIX
                paths_by_name[name + MASK_SUFFIX] = path + MASK_SUFFIX
    vectors = {n: v for n, path in paths_by_name.items() if (v := find_vector(stored, path))}
    selected = indexer.index_coordinates(vectors).coordinates
    return {n: replace(selected[n], is_categorical=v.is_categorical) for n, v in vectors.items()}


def _complete_masks(tables: list[Columns], row_counts: list[int], dim: str) -> None:
    """If a column is nullable in any of `tables`, give it values and a mask in all of them."""
    for mask_name in {name for table in tables for name in table if name.endswith(MASK_SUFFIX)}:
        name = mask_name.removesuffix(MASK_SUFFIX)
        template = next(table[name] for table in tables if mask_name in table)
        dtype = next(template.iterate_batches()).dtype
        placeholder = "" if dtype.hasobject else dtype.type(0)
        for table, count in zip(tables, row_counts, strict=True):
            table.setdefault(mask_name, create_constant_column(dim, name not in table, count))
            table.setdefault(name, create_constant_column(dim, placeholder, count))


def annotate_samples(dataset: Dataset) -> Axes:
    """Return the sample axes, with every `obs` column of any input as a further coordinate."""
    samples = dataset.samples
    tables = [_read_columns(each, samples=True) for each in dataset.selected_inputs]
    row_counts = [each.samples.size for each in dataset.selected_inputs]
    _complete_masks(tables, row_counts, samples.names[0])
    columns: dict[str, Coordinate] = {}
    for name in dict.fromkeys(name for table in tables for name in table):
        column = stack_column([table.get(name) for table in tables], row_counts, np.nan)
        columns[name] = replace(column, dims=samples.names)
    return replace(samples, coordinates={**columns, **samples.coordinates})


def _build_variable_columns(features: Axes, dataset: Dataset) -> Columns:
    inputs = [
        each for each in dataset.selected_inputs if not each.get_indexer(samples=False).has_absent
    ]
    columns = _read_columns(inputs[0], samples=False) if inputs else {}
    columns = {name: replace(column, dims=features.names) for name, column in columns.items()}
    annotated = replace(features, coordinates={**columns, **features.coordinates})
    return build_columns(annotated, Subset(features.size), "var", None)


def build_var_columns(features: Axes, dataset: Dataset) -> Columns:
    """Return the model's feature labels, and `var` of the first input that has every gene."""
    variables = list_variables(features)
    if len(variables) == len(dataset.variables):
        pairs = zip(variables, dataset.variables, strict=True)
        tables = [_build_variable_columns(variable.axes, each) for variable, each in pairs]
    else:  # A flat matrix has no annotations for the model's variables.
        tables = [build_columns(v.axes, Subset(v.axes.size), "var", None) for v in variables]
    _complete_masks(tables, [variable.axes.size for variable in variables], "var")
    by_name = {v.name: (table, v.axes.size) for v, table in zip(variables, tables, strict=True)}
    return stack_variable_columns(by_name, "var", "nan")  # The writer's missing category.
