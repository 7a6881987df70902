"""A CF variable's coordinates: those of its dimensions, and those that `coordinates` lists."""

import codecs
import posixpath
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from streampca.basics import Array
from streampca.readers.container import Container
from streampca.readers.conventions.cf_values import Encoding, drop_valid_range
from streampca.readers.conventions.plain import join_path
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import BATCH_BYTES, TEXT, rebatch, split_batches
from streampca.readers.labels.times import TIME_ZONE, encode_times

_LABEL_ATTRIBUTES = ("units", "calendar", "standard_name", "long_name", "axis", "positive")
# NetCDF-4 stores a variable under this prefix if a dimension has taken its name.
_NAME_CLASH_PREFIX = "_nc4_non_coord_"


def select_label_attributes(attrs: Mapping[str, object]) -> dict[str, str]:
    """Return the `attrs` that define the meaning of labels. They are copied to every output."""
    selected = {name: str(attrs[name]) for name in (*_LABEL_ATTRIBUTES, TIME_ZONE) if name in attrs}
    if str(attrs.get("dtype")).startswith("timedelta64"):  # how xarray marks durations
        selected["dtype"] = str(attrs["dtype"])
    return selected


def is_placeholder(container: Container, name: str) -> bool:
    """Return True if `name` is the empty array of a NetCDF-4 dimension with no coordinate."""
    return "not a netCDF variable" in str(container.nodes[name].attrs.get("NAME", ""))


def resolve_reference(container: Container, name: str, reference: str) -> str | None:
    """Resolve `reference` relative to the variable `name`, as in CF section 2.7."""
    if "/" in reference:
        paths = [posixpath.normpath(posixpath.join("/", posixpath.dirname(name), reference))[1:]]
    else:
        groups = [name.rsplit("/", level)[0] for level in range(1, name.count("/") + 1)]
        spellings = (_NAME_CLASH_PREFIX + reference, reference)
        paths = [join_path(group, spelling) for group in (*groups, "") for spelling in spellings]
    return next((path for path in paths if path in container.nodes), None)


def _get_dimensions(container: Container, name: str) -> tuple[str, ...]:
    node, basename = container.nodes[name], posixpath.basename(name)
    if node.dims:
        return node.dims
    # HDF5 cannot attach scales to a scale, so rows of characters name only their first dimension.
    if node.dtype == "S1" and len(node.shape or ()) == 2:
        return basename, "characters"
    return (basename,)


def _iterate_decoded_batches(container: Container, name: str) -> Iterator[Array]:
    """Yield the decoded labels of `name`. The valid range is not applied to labels."""
    attrs = drop_valid_range(container.nodes[name].attrs)
    for values in container.read_batches(name):
        if values.dtype.kind not in "fiu":
            yield values
        elif str(attrs.get("dtype")) == "bool":  # how xarray stores booleans in NetCDF
            yield values.astype(bool)
        else:
            encoding = Encoding.from_attrs(attrs, values.dtype, netcdf=False)
            raw = values.astype(encoding.stored_dtype, copy=False)
            if not encoding.packing_terms and encoding.find_missing(raw) is None:
                yield raw.view(encoding.logical_dtype)  # integers stay exact
            else:
                encoding.decode_into(raw, labels := np.empty(raw.shape, encoding.dtype))
                yield labels


def _iterate_character_batches(container: Container, name: str, width: int) -> Iterator[Array]:
    """Yield batches of the text that `name` stores as rows of `width` characters."""
    try:
        encoding = codecs.lookup(str(container.nodes[name].attrs.get("_Encoding", "utf-8"))).name
    except LookupError:  # netCDF4 writes "none" or "bytes" for text that has no encoding
        encoding = "utf-8"
    for characters in rebatch(container.read_batches(name), max(1, BATCH_BYTES // width) * width):
        for rows in split_batches(characters.view(f"S{width}")):
            yield np.array([row.decode(encoding, "replace") for row in rows.tolist()], TEXT)


def read_coordinate(container: Container, path: str, defaults: Mapping[str, object]) -> Coordinate:
    """Return the variable at `path` as flat, lazy labels. Its attributes override `defaults`."""
    node, read = container.nodes[path], partial(_iterate_decoded_batches, container, path)
    attrs = select_label_attributes({**defaults, **node.attrs})
    return Coordinate.from_batches(node.dims or (), read, attrs)


def find_coordinate_paths(container: Container, name: str) -> dict[str, str]:
    """Return the path of each variable that `name` has as a dimension or lists in `coordinates`."""
    node = container.nodes[name]
    return {
        posixpath.basename(reference): path
        for reference in (*(node.dims or ()), *str(node.attrs.get("coordinates", "")).split())
        if (path := resolve_reference(container, name, reference))
        and not is_placeholder(container, path)
    }


def find_coordinates(container: Container, name: str) -> dict[str, Coordinate]:
    """Return the coordinates of the variable `name`, by name. Scalar ones have no `dims`."""
    variable, coordinates = container.nodes[name], {}
    sizes = dict(zip(variable.dims or (), variable.shape or (), strict=False))
    for label, path in find_coordinate_paths(container, name).items():
        if (node := container.nodes[path]).shape == ():
            coordinates[label] = read_coordinate(container, path, {})
            continue
        dims, shape = _get_dimensions(container, path), node.shape or ()
        read = partial(_iterate_decoded_batches, container, path)
        if node.dtype == "S1" and len(dims) > 1:
            read = partial(_iterate_character_batches, container, path, shape[-1])
            dims, shape = dims[:-1], shape[:-1]
        is_aligned = shape and shape == tuple(sizes.get(dim) for dim in dims)
        if path == name or not is_aligned or (label in sizes and dims != (label,)):
            continue
        attrs = select_label_attributes(node.attrs)
        coordinates[label] = Coordinate.from_batches(dims, read, attrs, shape=shape, origin=node)
        if node.dtype is not None and node.dtype.kind in "Mm":  # Zarr can store datetime64
            coordinates[label] = encode_times(coordinates[label], read)
    return coordinates
