"""An array's metadata other than its shape, dtype and labels."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from streampca.basics import Array
from streampca.readers.labels import Coordinate


class Bounds(NamedTuple):
    """The vertices of the cells that a coordinate labels."""

    key: str
    """The coordinate's attribute that refers to them: `bounds` or `climatology`."""
    name: str
    vertex_dim: str
    vertex_count: int
    read: Callable[[], Iterable[Array]]
    """Yields batches in C order, with the vertex axis last."""


@dataclass(frozen=True, eq=False)
class VariableMetadata:
    attrs: Mapping[str, object] = field(default_factory=dict)
    bounds: Mapping[str, Bounds] = field(default_factory=dict)
    """Keyed by coordinate name."""
    scalars: Mapping[str, Coordinate] = field(default_factory=dict)
    """Zero-dimensional coordinates, such as a height of 2 m."""
    grid_mappings: Mapping[str, Coordinate] = field(default_factory=dict)
    cell_areas: Mapping[str, Coordinate] = field(default_factory=dict)
    """The variable that `cell_measures` names as the area, if the input has it."""
    time_bounds: Mapping[str, Coordinate | None] = field(default_factory=dict)
    """By coordinate, the start and end dates of the intervals that the values represent.

    An entry is None if the coordinate names bounds that the input lacks.
    """
