"""A block of the data matrix, and the errors that a pass raises for unusable values."""

from dataclasses import dataclass

from streampca.basics import ROWS, Array, Matrix
from streampca.blocks.design import DesignMatrix, Effect
from streampca.blocks.entries import is_all_finite


class NonFiniteError(Exception):
    """A pass found a missing value, an infinity or an overflow. A statistics pass tells which."""


class BadValueError(Exception):
    """An invalid value. `args` is (stored row index, stored column index, description, advice)."""


def require_finite(values: Array) -> None:
    if not is_all_finite(values):
        raise NonFiniteError


@dataclass(frozen=True, eq=False)
class SampleMetadata:
    """The per-sample inputs of fitted preprocessing steps."""

    design: DesignMatrix | None = None
    totals: Array | None = None
    """Each sample's sum over the selected features."""

    def __getitem__(self, rows: slice | Array) -> SampleMetadata:
        totals = None if self.totals is None else self.totals[rows]
        return SampleMetadata(self.design and self.design[rows], totals)


@dataclass(frozen=True, eq=False)
class Block:
    """Samples by features: an index range of the streamed `axis`, and all of the resident axis."""

    values: Matrix
    axis: int
    rows: slice
    columns: slice
    weights: Array | None = None
    baseline: Array | None = None
    """The offset that preprocessing steps have subtracted from each column."""
    effect: Effect | None = None
    """A low-rank term still to be subtracted. Subtracting it would make sparse `values` dense."""
    metadata: SampleMetadata = SampleMetadata()

    @property
    def index_range(self) -> slice:
        return self.rows if self.axis == ROWS else self.columns
