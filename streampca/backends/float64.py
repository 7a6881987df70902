"""Products in float64, the last fallback. What they cannot resolve is reported as zero."""

from dataclasses import dataclass

from streampca.backends.precision import Precision
from streampca.basics import FLOAT64, DType


@dataclass(frozen=True)
class Float64Precision(Precision):
    name = "float64"
    dtype = scatter_dtype = cache_dtype = FLOAT64
    matrix_tol = 1e-8
    max_stalled_passes = 100

    @property
    def relative_speed(self) -> float:
        return 1.0

    def is_suitable(self, stored: DType, *, sparse: bool, flops: float, tol: float) -> bool:
        return True


FLOAT64_PRECISION = Float64Precision()
