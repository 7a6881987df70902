"""Name the input, sample and feature of a value, for messages."""

from collections.abc import Sequence
from dataclasses import dataclass

from streampca.readers.labels import Axes


@dataclass(frozen=True, eq=False)
class ValueLocator:
    """Describes a value by its labels. A pickled copy, as on a worker, has only the indices."""

    inputs: Sequence[tuple[str, Axes]]
    """The source name and the sample axes of each input."""
    features: Axes

    def drop_coordinates(self) -> ValueLocator:
        """Return a locator that describes a value by its indices."""
        inputs = [(source_name, samples.drop_coordinates()) for source_name, samples in self.inputs]
        return ValueLocator(inputs, self.features.drop_coordinates())

    def __getstate__(self) -> dict[str, object]:
        return vars(self.drop_coordinates())

    def locate(self, row: int, column: int | None) -> tuple[str, str]:
        """Return the name of the input that contains `row`, and the value's location in it."""
        for source_name, samples in self.inputs:  # noqa: B007
            if row < samples.size:
                break
            row -= samples.size
        feature = "" if column is None else f", {self.features.describe_item(column, 'column')}"
        return source_name, samples.describe_item(row, "row") + feature
