"""Products in float32, at twice the rate. docs/mathematics.md calibrates the precision check."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.backends.precision import Precision
from streampca.basics import FLOAT32, Array, DType
from streampca.blocks.rounding import RoundingSteps
from streampca.tuning import get_tuning

CALIBRATED_TOL = 1e-3
"""The `tol` at which the precision checks were calibrated. A larger one does not relax them."""
MIN_FLOAT32_TOL = 1e-5
_MAX_SPREAD_RATIO = 8.0
_MAX_CONDITION_PER_TOL = 1.5e5
_MIN_MEAN_SQUARE = 1e-18  # a product of three values must not be subnormal
_MAX_PAIR_FRACTION = 1 / 8
_MIN_PROBED_VECTORS_PER_PAIR = 256


@dataclass(frozen=True)
class Float32Precision(Precision):
    name = "float32"
    dtype = scatter_dtype = cache_dtype = FLOAT32
    matrix_tol = 1e-6
    max_stalled_passes = 10
    fallback: ClassVar[Precision] = FLOAT64_PRECISION

    @property
    def relative_speed(self) -> float:
        return 2.0

    def is_suitable(self, stored: DType, *, sparse: bool, flops: float, tol: float) -> bool:
        """Require values that fit in float32, and enough `flops` for a gain in time."""
        is_sparse_integer = sparse and stored.kind in "iu"
        fits = stored.itemsize <= 2 or stored == FLOAT32 or is_sparse_integer
        return fits and tol >= MIN_FLOAT32_TOL and flops > get_tuning().min_float32_flops

    def select_for_matrix(
        self, size: int, streamed_size: int, pair_count: int, *, sparse: bool
    ) -> Precision:
        if sparse:  # products of stored values are summed sequentially, so their error would grow
            return FLOAT64_PRECISION
        is_likely_to_fail = pair_count > _MAX_PAIR_FRACTION * size
        can_probe = streamed_size >= _MIN_PROBED_VECTORS_PER_PAIR * pair_count
        return FLOAT64_PRECISION if is_likely_to_fail and not can_probe else self

    def can_resolve(
        self,
        values: Array,
        vectors: Array,
        diagonal: Array,
        tol: float,
        rounding: RoundingSteps | None,
    ) -> bool:
        """Estimate the error from the size of the terms, which a float32 residual would not show.

        With the spread s = Σⱼ Sⱼⱼ vⱼ² of an eigenvector v, rounding changes its eigenvalue by about
        ε·s, and leaves a residual of about ε·√(s · tr S).
        """
        values = values[: vectors.shape[1]]
        spread = np.einsum("j,ji,ji->i", diagonal, vectors, vectors)
        condition = np.sqrt(diagonal.sum()) * np.sqrt(spread.clip(0))
        limit = _MAX_CONDITION_PER_TOL * min(tol, CALIBRATED_TOL)
        return bool(((spread < _MAX_SPREAD_RATIO * values) & (condition < limit * values)).all())

    def has_range(self, squares: Array, count: int) -> bool:
        return not (squares < _MIN_MEAN_SQUARE * count).any()


FLOAT32_PRECISION = Float32Precision()
