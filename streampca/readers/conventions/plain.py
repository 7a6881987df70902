"""The arrays of a container before any convention is applied."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from streampca.basics import COLUMNS, ROWS
from streampca.errors import InputError
from streampca.readers.catalog import Variable
from streampca.readers.container import Container
from streampca.readers.source import Shape, Source

type Variables = dict[str, Variable]
type UnusableReasons = dict[str, str]

_MAJOR_AXES = {"csr": ROWS, "csc": COLUMNS}


def join_path(group: str, name: str) -> str:
    return f"{group}/{name}".lstrip("/")


def mark_internal(variables: Variables, is_internal: Callable[[str], bool]) -> None:
    """Mark as internal the `variables` whose names satisfy `is_internal`."""
    for name in filter(is_internal, variables):
        variables[name] = replace(variables[name], candidate=False, internal=True)


def _open_sparse(
    container: Container, group: str, shape: Shape, major_axis: int, paths: Sequence[str]
) -> Source:
    from streampca.readers.sparse import CompressedSource

    readers = tuple(map(container.open_reader, paths))
    return CompressedSource(container.format_source_name(group), shape, major_axis, readers)


def add_sparse(
    container: Container,
    variables: Variables,
    group: str,
    shape: Sequence[int],
    major_axis: int,
    member_names: Sequence[str] = ("data", "indices", "indptr"),
) -> None:
    """Replace the data, indices and indptr of `group` in `variables` by their sparse matrix."""
    source_name = container.format_source_name(group)
    for name in member_names:
        if variables.pop(join_path(group, name), None) is None:
            raise InputError(f"{source_name} is a sparse matrix that lacks {name}.")
    paths = [join_path(group, name) for name in member_names]
    data, size = container.nodes[paths[0]], (int(shape[0]), int(shape[1]))
    layout = f"{'CSR' if major_axis == ROWS else 'CSC'}, {data.layout}"
    opener = partial(_open_sparse, container, group, size, major_axis, paths)
    variables[group] = Variable(size, data.dtype, opener, layout=layout)


def list_variables(container: Container) -> tuple[Variables, UnusableReasons]:
    """Return the numeric arrays of `container`, and the reason that each other is unusable."""
    variables: Variables = {}
    unusable = {
        name: f"is a link to {target}, which is missing"
        for name, target in container.broken_links.items()
    }
    for name, node in container.nodes.items():
        if node.shape is not None and node.is_numeric:
            variables[name] = Variable(
                node.shape,
                node.dtype,
                partial(container.open_reader, name),
                layout=node.layout,
                dims=node.dims,
                candidate=len(node.shape) > 1,
            )
        elif node.shape is not None:
            unusable[name] = f"holds {node.dtype} values, and PCA needs real numbers"
    for name, node in container.nodes.items():
        sparse_format = str(node.attrs.get("encoding-type", node.attrs.get("h5sparse_format")))[:3]
        if node.shape is None and sparse_format in _MAJOR_AXES:
            shape = node.attrs.get("shape", node.attrs.get("h5sparse_shape"))
            add_sparse(container, variables, name, shape, _MAJOR_AXES[sparse_format])
    return variables, unusable
