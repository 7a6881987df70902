"""The record of how a model's data was read."""

from dataclasses import dataclass, replace
from typing import Any, TypedDict

from streampca.options import SelectorSpec
from streampca.options.read_options import ReadOptions


class Scalar(TypedDict):
    """A coordinate with one value for a whole input."""

    value: float | str
    units: str


@dataclass(frozen=True)
class Reading:
    """How a model's data was read, which later commands take as their default."""

    dataset: str = ""
    dataset_given: bool = False
    sample_axes: tuple[int, ...] = (0,)
    sample_names: tuple[str, ...] = ()
    feature_shape: tuple[int, ...] = ()
    sample_labels: str = ""
    quantity: str = ""
    units: str = ""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    """The subset of `notes` that are issued as warnings."""
    log_scaled: bool = False
    """Whether the model normalizes, and its data was normalized already."""
    sentinels_are_gaps: bool = False
    """Whether a format's codes for missing values, such as VCF's −1 or a GeoTIFF's nodata, are
    read as NaN. It is False only in models of earlier releases."""
    missing_value: float | None = None
    select: dict[str, SelectorSpec] | None = None
    """The selectors along the features."""
    position_cuts: tuple[str, ...] = ()
    """The names in `select` that index by position."""
    align: str | None = None
    vector_columns: tuple[str, ...] = ()
    """A table's columns that options name, and that are therefore no features."""
    cropped_shape: tuple[int, ...] = ()
    """The feature shape after any selection or alignment. `feature_shape` is the stored one."""
    time_midpoints: bool = False
    """Whether times with bounds are selected and grouped by their intervals' midpoints. It is
    False only in models of earlier releases, which use the stored timestamps."""
    concat: str | None = None
    read_options: ReadOptions | None = None
    variables: tuple[Reading, ...] = ()
    """For several variables side by side, how each was read."""
    scalar_coordinates: dict[str, Scalar] | None = None
    """The coordinates that new data must match, such as a level. Earlier releases recorded none."""

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Reading:
        """Return the reading that `dataclasses.asdict` and JSON turned into `record`."""
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in record.items()
        }
        fields["variables"] = tuple(map(cls.from_json, record.get("variables", ())))
        return cls(**fields)

    def merge_later(self, later: Reading) -> Reading:
        """Return this reading, combined with that of the `later` samples of a stream.

        It gains their warnings, and any quantity or units that it lacks. It loses the scalar
        coordinates on which they differ.
        """
        later_scalars = later.scalar_coordinates or {}
        scalars = {
            name: scalar
            for name, scalar in (self.scalar_coordinates or {}).items()
            if later_scalars.get(name, scalar) == scalar
        }
        variables = map(Reading.merge_later, self.variables, later.variables, strict=False)
        new_warnings = [warning for warning in later.warnings if warning not in self.warnings]
        return replace(
            self,
            quantity=self.quantity or later.quantity,
            units=self.units or later.units,
            notes=(*self.notes, *new_warnings),
            warnings=(*self.warnings, *new_warnings),
            scalar_coordinates=scalars or None,
            variables=tuple(variables) or self.variables,
        )
