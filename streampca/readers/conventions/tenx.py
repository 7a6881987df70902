"""10x Genomics count matrices: CSC by gene, which is CSR by cell.

Before Cell Ranger 3, each genome has a matrix of its own. Since then one matrix holds every genome
and feature type, and each of those is offered here as a selection of its columns.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import methodcaller

import numpy as np

from streampca.basics import ROWS, Array
from streampca.errors import InputError
from streampca.readers.catalog import Variable
from streampca.readers.container import Container
from streampca.readers.conventions.plain import (
    UnusableReasons,
    Variables,
    add_sparse,
    join_path,
    mark_internal,
)
from streampca.readers.indexing.indexed_source import IndexedSource
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import as_text, zip_batches
from streampca.readers.source import Source

_GENE_EXPRESSION = "Gene Expression"
_ALL = "all"
_MATRIX_MEMBERS = ("barcodes", "indptr", "shape")
_ANNOTATIONS = {
    "var/feature_type": "matrix/features/feature_type",
    "var/feature_types": "matrix/features/feature_type",
    "var/genome": "matrix/features/genome",
}
_GENE_LABELS = {"var": ("features/name", "gene_names"), "gene_ids": ("features/id", "genes")}


def _create_coordinates(container: Container, group: str) -> dict[str, Coordinate]:
    labels = {"obs": container.create_coordinate(join_path(group, "barcodes"), "obs")}
    for label, names in _GENE_LABELS.items():
        for name in names:
            if join_path(group, name) in container.nodes:
                labels[label] = container.create_coordinate(join_path(group, name), "var")
    return labels


def list_annotations(container: Container) -> dict[str, Coordinate]:
    """Return Cell Ranger's feature annotations, under its names and under scanpy's."""
    return {
        name: container.create_coordinate(path, "var")
        for name, path in _ANNOTATIONS.items()
        if path in container.nodes
    }


def _compute_value_masks(container: Container, name: str, feature_count: int) -> dict[str, Array]:
    """Return a mask of the features for each distinct value of the annotation `name`."""
    if name not in container.nodes:
        return {}
    values = container.read_values(name)
    if values.shape != (feature_count,):
        raise InputError(
            f"{container.format_source_name(name)} has {values.size} values for {feature_count} "
            "features. It is damaged: restore it from a good copy."
        )
    distinct = np.unique(values)
    pairs = zip(as_text(distinct), distinct, strict=True)
    return {text: values == value for text, value in pairs if text}


def _read_selected_labels(labels: Coordinate, feature_mask: Array) -> Iterator[Array]:
    pairs = zip_batches(labels.iterate_checked_batches(len(feature_mask)), [feature_mask])
    return (batch[mask] for batch, mask in pairs if mask.any())


def _open_features(full_matrix: Variable, feature_mask: Array) -> Source:
    source = full_matrix.open()
    assert isinstance(source, Source)
    return IndexedSource(source, np.arange(source.shape[0]), np.flatnonzero(feature_mask))


def _select_features(
    full_matrix: Variable, feature_mask: Array, types: dict[str, Array]
) -> Variable:
    """Return `full_matrix` restricted to `feature_mask`, with a note on the other features."""
    if feature_mask.all():
        return full_matrix
    labels = {
        name: Coordinate.from_batches(["var"], partial(_read_selected_labels, labels, feature_mask))
        for name, labels in full_matrix.coordinates.items()
        if labels.dims == ("var",)
    }
    counts = {name: np.count_nonzero(mask & ~feature_mask) for name, mask in types.items()}
    excluded = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    note = (
        f"Left out {excluded or np.count_nonzero(~feature_mask)} features. "
        f"Give dataset a feature type, a genome or {_ALL} to choose others."
    )
    return replace(
        full_matrix,
        shape=(full_matrix.shape[0], int(np.count_nonzero(feature_mask))),
        open=partial(_open_features, full_matrix, feature_mask),
        coordinates={**full_matrix.coordinates, **labels},
        notes=(note,),
        feature_mask=feature_mask,
    )


def _add_feature_subsets(container: Container, variables: Variables, group: str) -> None:
    """Add a variable for each feature type and genome. The default matches read_10x_h5."""
    full_matrix, parent = variables[group], group.rpartition("/")[0]
    all_mask = np.ones(full_matrix.shape[1], bool)
    types, genomes = (
        _compute_value_masks(container, f"{group}/features/{name}", len(all_mask))
        for name in ("feature_type", "genome")
    )
    default_mask = types.get(_GENE_EXPRESSION, all_mask)
    genomes = {name: mask & default_mask for name, mask in genomes.items()}
    # Several types, and none of them gene expression, leave the choice to the user.
    has_default = _GENE_EXPRESSION in types or len(types) <= 1
    for name, feature_mask in (types | genomes | {_ALL: all_mask}).items():
        if feature_mask.any() and join_path(parent, name) not in container.nodes:
            is_duplicate = has_default and np.array_equal(feature_mask, default_mask)
            variables[join_path(parent, name)] = replace(
                _select_features(full_matrix, feature_mask, types),
                candidate=not is_duplicate,
                internal=is_duplicate,
            )
    variables[group] = replace(
        _select_features(full_matrix, default_mask, types),
        candidate=has_default,
        default=has_default,
        full_variable_name=None if default_mask.all() else join_path(parent, _ALL),
    )


def apply_convention(container: Container, variables: Variables, unusable: UnusableReasons) -> None:
    for group in container.nodes:
        if not all(join_path(group, member) in container.nodes for member in _MATRIX_MEMBERS):
            continue
        shape = container.read_values(join_path(group, "shape"))[::-1].tolist()
        add_sparse(container, variables, group, shape, ROWS)
        labels = _create_coordinates(container, group)
        variables[group] = replace(variables[group], dims=("obs", "var"), coordinates=labels)
        prefixes = join_path(group, "shape"), join_path(group, "features/target_sets/")
        mark_internal(variables, methodcaller("startswith", prefixes))
        if group and join_path(group, "features") in container.nodes:
            _add_feature_subsets(container, variables, group)
