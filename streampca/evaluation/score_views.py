"""Binned scores for plots: a time series, a map over two sample axes, or a scatter plot.

A pickled `Evaluation` stores these classes by field name, as built-in types and NumPy arrays.
"""

from dataclasses import dataclass
from typing import Any, Self

from streampca.basics import Array

MAX_CATEGORY_COUNT = 20
"""The number of distinguishable colors. Integers with no more values are categories too."""


@dataclass(frozen=True, eq=False)
class Coloring:
    name: str
    values: Array
    """For each point, a number or NaN; or else its index in `categories`, or −1."""
    categories: tuple[str, ...] | None = None
    date_attrs: dict[str, object] | None = None
    """If the numbers are days since 1970, the attributes that name their calendar."""


@dataclass(frozen=True, eq=False)
class Series:
    """Scores in standard deviations, for each interval of time that contains a sample."""

    name: str
    attrs: dict[str, object]
    has_dates: bool
    """If True, times are days since 1970 in the calendar of `attrs`."""
    start_times: Array
    end_times: Array
    counts: Array
    means: Array
    minima: Array
    maxima: Array


@dataclass(frozen=True, eq=False)
class Scan:
    """Mean scores in standard deviations, as components × rows × columns."""

    axis_names: tuple[str, ...]
    is_named: bool
    """True if `axis_names` come from the input, and False if they are generated."""
    coordinates: dict[str, tuple[Array, dict[str, object]]]
    """The cell centers and attributes of each axis that has numeric labels."""
    means: Array
    max_sample_count: int
    """The maximum sample count of a cell."""


@dataclass(frozen=True, eq=False)
class Scatter:
    """One point for each cell of a grid that contains a sample."""

    components: tuple[int, int]
    """The x and y components. With only one component, x is the row index."""
    positions: Array
    rows: Array
    """The input row index of each point's sample."""
    counts: Array
    coloring: Coloring | None


@dataclass(frozen=True, eq=False)
class ScoreViews:
    series: Series | None = None
    scan: Scan | None = None
    scatters: tuple[Scatter, ...] = ()

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Self:
        """Return the views for which `dataclasses.asdict` returned `fields`."""
        series, scan = fields["series"], fields["scan"]
        scatters = tuple(
            Scatter(**each | {"coloring": each["coloring"] and Coloring(**each["coloring"])})
            for each in fields["scatters"]
        )
        return cls(series and Series(**series), scan and Scan(**scan), scatters)
