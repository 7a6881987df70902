"""AnnData in HDF5 or Zarr, in the current layout and in those before 0.7."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.basics import Array
from streampca.readers.arrays.library import MemoryReader
from streampca.readers.catalog import Variable
from streampca.readers.container import Container, Node
from streampca.readers.conventions.plain import UnusableReasons, Variables, mark_internal
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import TEXT, as_labels, concatenate_batches, zip_batches

_INTERNAL_GROUPS = ("obsp/", "varp/", "uns/")
_ENCODED_COLUMNS = ("categorical", "nullable")
_LEGACY_CATEGORIES = "__categories"
_LOG_BASE = "uns/log1p/base"


def _fill_missing(values: Array, is_missing: Array, missing_text: str) -> Array:
    """Return `values` with NaN, or `missing_text` in text, where `is_missing` is True."""
    if not is_missing.any():
        return values
    if values.dtype.kind in "fiub":
        return np.where(is_missing, np.nan, values)
    return np.where(is_missing, np.array(missing_text, TEXT), as_labels(values))


def _decode_categories(
    container: Container, code_batches: Iterator[Array], categories_path: str
) -> Iterator[Array]:
    categories = concatenate_batches(map(as_labels, container.read_batches(categories_path)))
    if not len(categories):  # every value is missing
        categories = np.array([np.nan])
    for codes in code_batches:
        yield _fill_missing(categories[codes], codes < 0, "nan")


def _read_column(container: Container, table: str, name: str) -> Iterator[Array]:
    """Yield the column `name` of `table` in batches."""
    path = f"{table}/{name}"
    if container.nodes[table].shape is not None:  # one compound array
        for records in container.read_batches(table):
            yield records[name].copy()  # a view would keep the other columns in memory
    elif f"{path}/codes" in container.nodes:
        codes = container.read_batches(f"{path}/codes")
        yield from _decode_categories(container, codes, f"{path}/categories")
    elif f"{path}/mask" in container.nodes:
        members = container.read_batches(f"{path}/values"), container.read_batches(f"{path}/mask")
        for values, is_missing in zip_batches(*members):
            yield _fill_missing(values, is_missing, "<NA>")
    else:
        yield from container.read_batches(path)


def _open_column(container: Container, table: str, name: str) -> MemoryReader:
    values = concatenate_batches(_read_column(container, table, name))
    return MemoryReader(container.format_source_name(f"{table}/{name}"), values)


def _add_table(
    container: Container, variables: Variables, table: str, dim: str
) -> dict[str, Coordinate]:
    """Add the numeric columns of `table` to `variables`, and return its index by `dim`."""
    node = container.nodes.get(table)
    if node is None:
        return {}
    if node.dtype is not None and node.dtype.names and node.shape:
        index = node.dtype.names[0]
        columns = {name: (node.shape, node.dtype[name]) for name in node.dtype.names}
    else:
        index = str(node.attrs.get("_index", "_index"))
        names = [name for name in variables if name.startswith(f"{table}/")]
        entries = {name: variables.pop(name) for name in names}
        columns = {
            name.removeprefix(f"{table}/").removesuffix("/values"): (variable.shape, variable.dtype)
            for name, variable in entries.items()
            if not name.endswith(("/codes", "/categories")) and f"{name[:-5]}/values" not in entries
        }
    read = partial(_read_column, container, table, index)
    labels = {dim: Coordinate.from_batches([dim], read, origin=node)}
    for name, (shape, dtype) in columns.items():
        if dtype.kind in "fiub":
            opener = partial(_open_column, container, table, name)
            variables[f"{table}/{name}"] = Variable(
                shape, dtype, opener, dims=(dim,), coordinates=labels, candidate=False
            )
    return labels


def _find_categories(container: Container, table: str, name: str) -> str | None:
    """Return the path of a categorical column's categories, also before anndata 0.8."""
    legacy_paths = f"{table}/{_LEGACY_CATEGORIES}/{name}", f"uns/{name}_categories"
    paths = f"{table}/{name}/categories", *legacy_paths
    return next((path for path in paths if path in container.nodes), None)


def _read_annotation(container: Container, table: str, name: str) -> Iterator[Array]:
    """Like `_read_column`, but the codes of a legacy categorical column are decoded too."""
    batches, path = _read_column(container, table, name), _find_categories(container, table, name)
    is_legacy = f"{table}/{name}/codes" not in container.nodes
    return _decode_categories(container, batches, path) if path and is_legacy else batches


def _list_column_names(container: Container, table: str) -> list[str]:
    if (dtype := container.nodes.get(table, Node()).dtype) is not None:
        return list(dtype.names or ())
    paths = (path.rpartition("/") for path in container.nodes)
    return [name for group, _, name in paths if group == table and name != _LEGACY_CATEGORIES]


def list_annotations(container: Container) -> dict[str, Coordinate]:
    """Return every column of obs and var, of any dtype, by path."""
    entries = {}
    for table in ("obs", "var", "raw/var") if {"obs", "var"} <= container.nodes.keys() else ():
        for name in _list_column_names(container, table):
            dim, path = table.removeprefix("raw/"), f"{table}/{name}"
            read = partial(_read_annotation, container, table, name)
            is_categorical = _find_categories(container, table, name) is not None
            column = Coordinate.from_batches([dim], read)
            entries[path] = replace(column, is_categorical=is_categorical)
            if f"{path}/mask" in container.nodes:  # a writer restores the nullable dtype
                for member in (f"{path}/values", f"{path}/mask"):
                    entries[member] = container.create_coordinate(member, dim)
    return entries


def _is_internal(container: Container, name: str) -> bool:
    """Return True if `name` is a graph, tool metadata, an alias or a member of a column."""
    group, _, base_name = name.rpartition("/")
    if name.startswith((*_INTERNAL_GROUPS, "raw.")) or group.endswith(_LEGACY_CATEGORIES):
        return True
    # Before anndata 0.8, a categorical column holds its codes, and the categories lie elsewhere.
    if group in ("obs", "var") and _find_categories(container, group, base_name):
        return True
    encoding = container.nodes.get(group, Node()).attrs.get("encoding-type")
    return str(encoding).startswith(_ENCODED_COLUMNS)


def _read_log_base(container: Container) -> float | None:
    """Return `uns/log1p/base`. scanpy omits it, or stores a null, for the natural logarithm."""
    node = container.nodes.get(_LOG_BASE, Node())
    is_number = node.is_numeric and node.shape in ((), (1,))
    is_null = node.attrs.get("encoding-type") == "null"
    return float(container.read_values(_LOG_BASE).item()) if is_number and not is_null else None


def apply_convention(container: Container, variables: Variables, unusable: UnusableReasons) -> None:
    if not {"obs", "var"} <= container.nodes.keys() or {"obs", "var"} & variables.keys():
        return
    cells = _add_table(container, variables, "obs", "obs")
    genes = _add_table(container, variables, "var", "var")
    raw_genes = _add_table(container, variables, "raw/var", "var")
    raw_genes |= _add_table(container, variables, "raw.var", "var")
    log_base = _read_log_base(container)
    for name, variable in list(variables.items()):
        if name.startswith("raw."):
            variables[name] = replace(variable, candidate=False)
            name = name.replace(".", "/", 1)
        if name == "X" or name.startswith("layers/") or name == "raw/X":
            labels = cells | (raw_genes if name == "raw/X" else genes)
            variables[name] = replace(
                variable,
                dims=("obs", "var"),
                coordinates=labels,
                default=name == "X",
                log_scaled=name in ("X", "raw/X") and "uns/log1p" in container.nodes,
                log_base=log_base,
            )
        elif name.startswith("obsm/") and len(variable.shape) == 2:
            variables[name] = replace(variable, dims=("obs", "feature"), coordinates=cells)
        else:
            variables[name] = replace(variable, candidate=False)
    if "raw.X" in variables:  # the old spelling works too
        variables["raw.X"] = replace(variables["raw/X"], candidate=False)
    mark_internal(variables, partial(_is_internal, container))
