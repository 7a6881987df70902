"""Scale each sample to unit length, as scikit-learn's `normalize` does."""

import numpy as np

from streampca.basics import FLOAT64, Array
from streampca.preprocessing.base import SampleScaling

_MIN_SQUARE = np.finfo(FLOAT64).smallest_normal
_MIN_TOTAL = 1e-280  # above it, squares that underflowed are negligible


class NormalizeL2(SampleScaling):
    """Compute x / √Σx². A sample of zeros is unchanged."""

    option = "normalize_l2"
    description = "scaled to unit length"
    order = 11

    def compute_terms(self, values: Array) -> Array:
        with np.errstate(over="ignore", under="ignore"):
            squares: Array = np.square(values, dtype=FLOAT64)
        if values.dtype.kind == "f" and values.dtype.itemsize >= FLOAT64.itemsize:
            # Only a sample of zeros may have a total of zero.
            np.maximum(squares, _MIN_SQUARE, out=squares, where=values != 0)
        return squares

    def compute_factors(self, totals: Array) -> Array:
        totals = np.where(totals, totals, 1)
        return np.where(np.isfinite(totals) & (totals > _MIN_TOTAL), totals**-0.5, np.nan)
