"""Scale each sample to the same sum, as scanpy's `normalize_total` does."""

from typing import Self, cast

import numpy as np

from streampca.basics import Array
from streampca.errors import OptionError
from streampca.preprocessing.base import SampleScaling


def _compute_median(values: Array, weights: Array | None) -> float:
    if weights is None:
        return float(np.median(values))
    # The mean of the lower and upper medians, as for repeated rows.
    medians = (
        sign * np.quantile(sign * values, 0.5, weights=weights, method="inverted_cdf")
        for sign in (1, -1)
    )
    return float(sum(medians)) / 2


class NormalizeTotal(SampleScaling):
    """Compute x · `setting` / Σx. A sample of zeros is unchanged."""

    option = "normalize_total"
    description = "scaled to equal totals"
    order = 10
    disabled_setting = None
    fit_options = ("normalize_total median",)
    accepts_negatives = False

    def fit_to_totals(self, totals: Array, weights: Array | None) -> Self:
        if not (is_positive := totals > 0).any():
            raise OptionError("normalize_total is median, but no sample has a positive total.")
        weights = None if weights is None else weights[is_positive]
        return type(self)(_compute_median(totals[is_positive], weights))

    def compute_terms(self, values: Array) -> Array:
        return values

    def compute_factors(self, totals: Array) -> Array:
        target = cast(float, self.setting)
        return np.asarray(target / np.where(totals, totals, target))
