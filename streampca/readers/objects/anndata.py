"""Catalogs of AnnData objects."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from streampca.basics import ROWS, Array, Matrix
from streampca.readers.array_source import ArraySource
from streampca.readers.arrays.base import Reader
from streampca.readers.catalog import Catalog, Variable
from streampca.readers.indexing.indexed_source import IndexedSource
from streampca.readers.labels import Coordinate
from streampca.readers.objects import create_object_catalog
from streampca.readers.objects.arrays import create_array_catalog, is_from_package
from streampca.readers.objects.coordinates import create_coordinate
from streampca.readers.objects.frames import build_column_variables
from streampca.readers.source import Source

if TYPE_CHECKING:
    import anndata
    import pandas as pd

_ALL = slice(None)


def _open_matrix(matrix: Matrix) -> Reader | Source:
    return create_object_catalog(matrix).choose_variable().open()


def _open_selection(
    load: Callable[[], Matrix], rows: slice | Array, columns: slice | Array
) -> Reader | Source:
    """Open `rows` and `columns` of the matrix `load()`. Each is a slice, a mask or indexes."""
    matrix = load()
    if rows is _ALL and columns is _ALL:
        return _open_matrix(matrix)
    has_only_slices = isinstance(rows, slice) and isinstance(columns, slice)
    is_numpy_view = has_only_slices and isinstance(matrix, np.ndarray)
    if is_numpy_view or is_from_package(matrix, "dask.array"):
        return _open_matrix(matrix[rows][:, columns])  # neither copies a value
    if len(matrix.shape) != 2:  # only obsm may have other shapes
        return _open_matrix(matrix[rows])
    opened = _open_matrix(matrix)
    source = opened if isinstance(opened, Source) else ArraySource(opened, (ROWS,))
    row_count, column_count = source.shape
    return IndexedSource(source, np.arange(row_count)[rows], np.arange(column_count)[columns])


def _is_nullable(series: pd.Series) -> bool:
    import pandas as pd

    is_masked = isinstance(series.array, pd.arrays.IntegerArray | pd.arrays.BooleanArray)
    return is_masked or isinstance(series.dtype, pd.StringDtype)


def _list_text_columns(adata: anndata.AnnData) -> dict[str, Coordinate]:
    tables = {"obs": adata.obs, "var": adata.var}
    if adata.raw is not None:
        tables["raw/var"] = adata.raw.var
    columns = {}
    for table, frame in tables.items():
        dims = [table.removeprefix("raw/")]
        for name, series in frame.items():
            path, is_text = f"{table}/{name}", series.dtype.kind not in "fiub"
            if is_text:
                columns[path] = create_coordinate(dims, series.array)
            if _is_nullable(series):  # a writer restores the nullable dtype from these
                values = series.array if is_text else series.to_numpy(series.dtype.type, na_value=0)
                columns[f"{path}/values"] = create_coordinate(dims, values)
                columns[f"{path}/mask"] = create_coordinate(dims, series.isna().to_numpy())
    return columns


def create_anndata_catalog(adata: anndata.AnnData) -> Catalog:
    if hasattr(adata, "group"):  # one of its sparse matrices, still in its file
        return create_object_catalog(adata.group)
    if not hasattr(adata, "obs"):  # a view of one of its matrices
        return create_array_catalog(adata)
    variables = build_column_variables(adata.obs, "obs/", "obs")
    variables |= build_column_variables(adata.var, "var/", "var")
    obs = {"obs": create_coordinate(["obs"], adata.obs_names)}

    def add_matrix(
        name: str,
        load: Callable[[], Matrix],
        view: Sequence[slice | Array],
        columns: pd.Index | int,
    ) -> None:
        """`columns` is their names, or their count if they have none."""
        var = {} if isinstance(columns, int) else {"var": create_coordinate(["var"], columns)}
        variables[name] = Variable(
            shape=(adata.n_obs, columns if isinstance(columns, int) else len(columns)),
            dtype=None,
            open=partial(_open_selection, load, *view),
            dims=("obs", "var" if var else "feature"),
            coordinates=obs | var,
            default=name == "X",
            log_scaled=name in ("X", "raw/X") and "log1p" in adata.uns,
            log_base=adata.uns.get("log1p", {}).get("base"),
        )

    # A view copies a matrix whenever it is asked for one, so its parent's are read instead.
    # anndata has no public way to tell what a view selects.
    rows: slice | Array = _ALL
    columns: slice | Array = _ALL
    parent = adata
    if adata.is_view:
        parent, indexers = adata._adata_ref, (adata._oidx, adata._vidx)
        # It wraps positions and masks in a type of its own, which dask cannot index by.
        rows, columns = (
            indexer if isinstance(indexer, slice) else np.asarray(indexer) for indexer in indexers
        )
    view, var_names = (rows, columns), adata.var_names
    if parent.isbacked or parent.X is not None:
        add_matrix("X", partial(getattr, parent, "X"), view, var_names)
    for name in filter(None, parent.layers):
        add_matrix(f"layers/{name}", partial(parent.layers.get, name), view, var_names)
    for name, values in parent.obsm.items():
        column_count = int(values.shape[-1])
        add_matrix(f"obsm/{name}", partial(parent.obsm.get, name), (rows, _ALL), column_count)
    if adata.raw is not None:
        variables |= build_column_variables(adata.raw.var, "raw/var/", "var")
        # In memory, its rows were copied when the view was made.
        raw, rows = (parent.raw, rows) if parent.isbacked else (adata.raw, _ALL)
        add_matrix("raw/X", partial(getattr, raw, "X"), (rows, _ALL), raw.var_names)
    return Catalog("The AnnData", variables, text_vectors=partial(_list_text_columns, adata))
