"""The features of one or several variables, side by side in one matrix."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from streampca.basics import Array
from streampca.readers.labels import Axes, Coordinate

FEATURE = "feature"


class FeatureVariable(NamedTuple):
    name: str
    axes: Axes
    columns: slice


def _chain_labels(coordinates: Sequence[Coordinate]) -> Iterator[Array]:
    return itertools.chain.from_iterable(coordinate.iterate_batches() for coordinate in coordinates)


@dataclass(frozen=True, eq=False)
class FeatureLayout(Axes):
    """One flat feature axis, in which each variable has a column range and its own axes."""

    variables: tuple[FeatureVariable, ...] = ()

    @classmethod
    def from_variables(cls, axes_by_name: dict[str, Axes]) -> FeatureLayout:
        """Create a layout. Its flat axis has labels only if each variable has one labeled axis."""
        offsets = [0, *itertools.accumulate(axes.size for axes in axes_by_name.values())]
        columns = itertools.starmap(slice, itertools.pairwise(offsets))
        variables = tuple(
            map(FeatureVariable, axes_by_name, axes_by_name.values(), columns, strict=True)
        )
        labels = [each for axes in axes_by_name.values() if (each := axes.get_item_coordinate())]
        coordinates = {}
        if len(labels) == len(variables):
            read = partial(_chain_labels, labels)
            coordinates[FEATURE] = Coordinate.from_batches([FEATURE], read)
        return cls((FEATURE,), (offsets[-1],), coordinates, False, variables)

    @property
    def label_bytes(self) -> int:
        return sum(variable.axes.label_bytes for variable in self.variables)

    def load_coordinates(self) -> Axes:
        return self.from_variables({v.name: v.axes.load_coordinates() for v in self.variables})

    def drop_coordinates(self) -> Axes:
        return self.from_variables({v.name: v.axes.drop_coordinates() for v in self.variables})

    def _locate_column(self, column: int) -> tuple[FeatureVariable, int]:
        variable = next(each for each in self.variables if column < each.columns.stop)
        return variable, column - variable.columns.start

    def get_item_name(self, item_index: int) -> str:
        variable, index = self._locate_column(item_index)
        return f"{variable.axes.get_item_name(index)} of {variable.name}"

    def describe_item(self, item_index: int, axis_noun: str) -> str:
        variable, index = self._locate_column(item_index)
        return f"{variable.axes.describe_item(index, axis_noun)} of {variable.name}"


def list_variables(features: Axes, name: str = "") -> tuple[FeatureVariable, ...]:
    """Return the variables of `features`. Plain axes are one variable with the given `name`."""
    if isinstance(features, FeatureLayout):
        return features.variables
    return (FeatureVariable(name, features, slice(0, features.size)),)
