"""MATLAB 7.3, oriented as MATLAB shows it: HDF5 holds every axis reversed."""

from dataclasses import replace
from functools import partial

from streampca.basics import COLUMNS
from streampca.readers.arrays.base import Reader, ReversedReader
from streampca.readers.container import Container
from streampca.readers.conventions.plain import UnusableReasons, Variables, add_sparse

_NUMERIC_CLASSES = ("double", "single", "logical", "int", "uint")


def _open_reversed(container: Container, name: str) -> Reader:
    return ReversedReader(container.open_reader(name))


def apply_convention(container: Container, variables: Variables, unusable: UnusableReasons) -> None:
    if not any("MATLAB_class" in node.attrs for node in container.nodes.values()):
        return
    for name, node in container.nodes.items():
        matlab_class = str(node.attrs.get("MATLAB_class", ""))
        if name.startswith("#"):  # MATLAB's internal groups
            variables.pop(name, None)
        elif "MATLAB_sparse" in node.attrs and f"{name}/data" in variables:
            shape = (node.attrs["MATLAB_sparse"], variables[f"{name}/jc"].shape[0] - 1)
            add_sparse(container, variables, name, shape, COLUMNS, ("data", "ir", "jc"))
        elif name in variables and (
            not matlab_class.startswith(_NUMERIC_CLASSES) or "MATLAB_empty" in node.attrs
        ):
            del variables[name]
            unusable[name] = f"is an empty or non-numeric MATLAB array ({matlab_class})"
        elif variable := variables.get(name):
            sizes, opener = variable.shape[::-1], partial(_open_reversed, container, name)
            # MATLAB has no true vectors or scalars, and its logical arrays are masks.
            is_matrix = sum(size > 1 for size in sizes) > 1 and matlab_class != "logical"
            variables[name] = replace(variable, shape=sizes, open=opener, candidate=is_matrix)
