"""Loom: the matrix and its layers are stored as genes by cells, and the cells are the samples."""

import html
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.basics import COLUMNS, Array
from streampca.readers.container import Container
from streampca.readers.conventions.plain import UnusableReasons, Variables
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import TEXT, as_labels

# Loom's own conventions, and then what anndata writes.
_CELL_NAMES = ("col_attrs/CellID", "col_attrs/obs_names")
_GENE_NAMES = ("row_attrs/Gene", "row_attrs/var_names")
_INTERNAL_GROUPS = ("attrs/", "row_graphs/", "col_graphs/", "row_edges/", "col_edges/")


def _read_labels(container: Container, name: str) -> Iterator[Array]:
    """Yield the labels at `name` in batches. Loom escapes non-ASCII characters as in XML."""
    for batch in map(as_labels, container.read_batches(name)):
        yield np.array(list(map(html.unescape, batch)), TEXT) if batch.dtype == TEXT else batch


def _find_coordinate(container: Container, names: Sequence[str], dim: str) -> dict[str, Coordinate]:
    for name in names:
        if node := container.nodes.get(name):
            read = partial(_read_labels, container, name)
            return {dim: Coordinate.from_batches([dim], read, origin=node)}
    return {}


def apply_convention(container: Container, variables: Variables, unusable: UnusableReasons) -> None:
    matrix = variables.get("matrix")
    has_attributes = {"row_attrs", "col_attrs"} <= container.nodes.keys()
    if matrix is None or len(matrix.shape) != 2 or not has_attributes:
        return
    gene_count, cell_count = matrix.shape
    cells = _find_coordinate(container, _CELL_NAMES, "obs")
    genes = _find_coordinate(container, _GENE_NAMES, "var")
    for name, variable in variables.items():
        shape = variable.shape
        if (name == "matrix" or name.startswith("layers/")) and shape == matrix.shape:
            variables[name] = replace(
                variable,
                dims=("var", "obs"),
                coordinates=cells | genes,
                sample_axes=(COLUMNS,),
                default=name == "matrix",
            )
        elif name.startswith("col_attrs/") and shape[:1] == (cell_count,) and len(shape) <= 2:
            dims = ("obs", "feature")[: len(shape)]  # a vector, or an embedding of the cells
            variables[name] = replace(variable, dims=dims, coordinates=cells)
        elif name.startswith("row_attrs/") and shape == (gene_count,):
            variables[name] = replace(variable, dims=("var",), coordinates=genes)
        else:
            internal = name.startswith(_INTERNAL_GROUPS)
            variables[name] = replace(variable, candidate=False, internal=internal)
    if "layers/spliced" in variables:  # anndata's read_loom would take that one
        note = "This is the main matrix. For the spliced counts, give dataset layers/spliced."
        variables["matrix"] = replace(variables["matrix"], notes=(note,))
