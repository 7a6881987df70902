"""One input of a dataset."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streampca.basics import Array
from streampca.dataset import counts
from streampca.dataset.indexing.indexer import OuterIndexer
from streampca.dataset.quantities import Quantity
from streampca.readers.catalog import Catalog, Variable
from streampca.readers.filesystems.base import Location
from streampca.readers.formats import FileCatalog
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.source import Source
from streampca.readers.tables import COLUMN


@dataclass(frozen=True, eq=False)
class InputArray:
    """One array of a file or an object, as a matrix of samples by features."""

    catalog: Catalog
    name: str
    source: Source
    samples: Axes
    features: Axes
    sample_axes: tuple[int, ...]
    variable: Variable
    unindexed: InputArray | None = None
    """The stored array, if a selection or an alignment was applied to it."""
    indexers: tuple[OuterIndexer, OuterIndexer] | None = None
    """The indexers of the samples and the features into `unindexed`."""
    uses_time_midpoints: bool = True
    """Whether the name of a time coordinate with bounds refers to its intervals' midpoints."""
    members: tuple[InputArray, ...] = ()
    """If it is several inputs joined along the features, those inputs, in order."""

    @property
    def stored(self) -> InputArray:
        """The array before selection and alignment. Its catalog's vectors follow these axes."""
        return self.unindexed or self

    @property
    def is_table(self) -> bool:
        """Whether its features are a table's columns."""
        return bool(self.variable.with_sample_labels) and COLUMN in self.stored.features.coordinates

    @property
    def is_normalized(self) -> bool:
        return counts.is_normalized(self.variable, self.stored.source)

    @property
    def feature_mask(self) -> Array | None:
        """A mask of the stored columns that are features, if positions count other columns too."""
        is_feature, indexer = self.variable.feature_mask, self.get_indexer(samples=False)
        if not indexer.indices:
            return is_feature
        if not self.is_table or indexer.has_absent:
            return None
        if (np.diff(indices := indexer.compute_flat_indices()) < 0).any():
            return None
        is_feature = np.ones(indexer.stored.size, bool) if is_feature is None else is_feature
        return np.isin(np.arange(len(is_feature)), np.flatnonzero(is_feature)[indices])

    def get_indexer(self, *, samples: bool) -> OuterIndexer:
        """Return the indexer of the samples, or of the features, into the stored array."""
        if self.indexers:
            return self.indexers[0 if samples else 1]
        return OuterIndexer(self.samples if samples else self.features)

    @cached_property
    def time_bounds(self) -> Mapping[str, Coordinate | None]:
        """The bounds that `find_vector` applies, as in `VariableMetadata.time_bounds`."""
        is_applicable = self.uses_time_midpoints and self.unindexed is None
        return self.variable.description().time_bounds if is_applicable else {}

    @property
    def quantity(self) -> Quantity:
        return Quantity(self.variable.quantity, self.variable.units)

    @property
    def locations(self) -> list[Location]:
        """The files that hold its values, and any other file that links to them."""
        locations, catalog = list(self.source.locations), self.catalog
        if locations and isinstance(catalog, FileCatalog):
            openings = {location.files.open_record for location in locations}
            if catalog.location.files.open_record not in openings:
                locations.append(catalog.location)
        return locations
