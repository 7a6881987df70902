"""Divide each variant's dosages by √(2p(1 − p)), where p is its allele frequency.

This is the scaling of Patterson, Price and Reich (2006), PLoS Genetics 2, e190, up to a factor √2.
"""

from typing import TYPE_CHECKING

import numpy as np

from streampca.basics import Array, Matrix
from streampca.blocks import entries
from streampca.preprocessing.base import (
    FITTED_RESOLUTION,
    FeatureStatistic,
    InvalidEntriesError,
    Step,
)

if TYPE_CHECKING:
    from streampca.preprocessing.fit_state import FitState
    from streampca.preprocessing.job import Job

_MAX_DOSAGE = 2


class _DosageCheck(FeatureStatistic):
    def add_block(self, out: Array, matrix: Matrix, weights: Array) -> None:
        values = entries.get_values(matrix)
        if not 0 <= values.min(initial=0) <= values.max(initial=0) <= _MAX_DOSAGE:
            raise InvalidEntriesError(
                (values < 0) | (values > _MAX_DOSAGE),
                "a value outside 0 to 2",
                "The binomial scaling needs dosages. If it marks a missing call, give it as "
                "missing_value",
            )


class Binomial(Step):
    order = 60
    fit_options = ("scale_by binomial",)
    accepts_codes = True

    @classmethod
    def create_statistic(cls, job: Job) -> FeatureStatistic:
        return _DosageCheck()

    @classmethod
    def fit(cls, state: FitState) -> None:
        frequency = state.residuals.regression.mean / _MAX_DOSAGE
        variance = _MAX_DOSAGE * frequency * (1 - frequency)
        variance[1 - frequency <= FITTED_RESOLUTION] = 0  # a weighted mean of 2s is inexact
        state.divisor = np.sqrt(variance)
