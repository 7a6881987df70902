"""What the arrays in a container mean, by the conventions of each field."""

from functools import partial

from streampca.readers.catalog import Catalog
from streampca.readers.container import Container
from streampca.readers.conventions import (
    anndata,
    cf,
    hyperspy,
    loom,
    matlab,
    nexus,
    ome_zarr,
    plain,
    tenx,
    vcf_zarr,
)
from streampca.readers.labels import Coordinate

# Each updates the variables in place, and ignores a file of another convention.
CONVENTIONS = (
    cf.refine,
    nexus.apply_convention,
    anndata.apply_convention,
    tenx.apply_convention,
    loom.apply_convention,
    vcf_zarr.apply_convention,
    matlab.apply_convention,
    hyperspy.apply_convention,
    ome_zarr.apply_convention,
)


def _list_text_vectors(container: Container) -> dict[str, Coordinate]:
    """Return the text and categorical vectors by name. An unnamed axis gives empty `dims`."""
    stored = {
        name: container.create_coordinate(name, *node.dims or ())
        for name, node in container.nodes.items()
        if len(node.shape or ()) == 1 and node.dtype is not None and node.dtype.kind in "SUOT"
    }
    return stored | tenx.list_annotations(container) | anndata.list_annotations(container)


def create_catalog(container: Container) -> Catalog:
    """Return the catalog of `container`, with every convention applied."""
    variables, unusable = plain.list_variables(container)
    for apply_convention in CONVENTIONS:
        apply_convention(container, variables, unusable)
    text_vectors = partial(_list_text_vectors, container)
    return Catalog(container.location.name, variables, unusable, text_vectors)
