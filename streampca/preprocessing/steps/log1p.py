"""Compute log(1 + x), which stabilizes the variance of counts."""

import numpy as np

from streampca.basics import Array, Matrix
from streampca.preprocessing.base import InvalidEntriesError, SampleStep
from streampca.preprocessing.elementwise import should_compile


class Log1p(SampleStep):
    option = "log1p"
    description = "log(1 + x)"
    order = 20
    accepts_codes = True

    def apply(self, matrix: Matrix, values: Array, totals: Array | None) -> None:
        if (is_invalid := values <= -1).any():
            raise InvalidEntriesError(
                is_invalid, "a value of -1 or less", "log1p needs counts or other values above -1"
            )
        if should_compile(matrix):
            from streampca.backends import csr_kernels

            csr_kernels.apply_log1p(values)
        else:
            np.log1p(values, out=values)

    def invert(self, values: Array) -> None:
        np.expm1(values, out=values)
