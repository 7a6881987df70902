"""Products of 16-bit integers. docs/mathematics.md derives the precision check."""

from dataclasses import dataclass, replace

import numpy as np

from streampca.backends.float32 import CALIBRATED_TOL, FLOAT32_PRECISION, Float32Precision
from streampca.backends.precision import Precision
from streampca.basics import FLOAT32, FLOAT64, ROWS, Array, DType
from streampca.blocks.rounding import RoundingSteps
from streampca.jit.instruction_sets import (
    MAX_SEGMENT_LENGTH,
    InstructionSet,
    list_usable_instruction_sets,
)
from streampca.tuning import get_tuning

_SEGMENT_LENGTHS = [MAX_SEGMENT_LENGTH, 256, 128]
_SAMPLE_BASIS_DIVISOR = 4  # without it, most of the `planner` suite failed the check
_ERROR_VARIANCE = 1 / 6  # of one dithered rounding, in squared steps
_MIN_ERROR_STDS = 4.0
_TIE_RADIUS_STDS = 16.0  # quantization separates equal eigenvalues by less than this
_MIN_CLUSTER_SIZE = 4  # this many known eigenvalues within that radius may belong to a larger tie
_MAX_BIAS = 8.4e-8  # the relative increase of a sum of squares by quantization: 512/6/32000²
_VALUE_ERROR_PER_TOL = 1e-2
_RESIDUAL_PER_TOL = 0.25


def _bound_tie_counts(values: Array, error_stds: Array, diagonal: Array) -> Array:
    """Return a bound on the multiplicity of each of the first len(`error_stds`) eigenvalues.

    Only the leading `values` are known, so a cluster among them is assumed to fill the trace.
    """
    leading, radius = values[: len(error_stds)], _TIE_RADIUS_STDS * error_stds
    ascending = np.sort(values)
    cluster_sizes = ascending.searchsorted(leading + radius, "right")
    cluster_sizes -= ascending.searchsorted(leading - radius)
    max_counts = np.minimum(diagonal.sum() / leading.clip(np.finfo(FLOAT32).tiny), len(diagonal))
    return np.where(cluster_sizes >= min(_MIN_CLUSTER_SIZE, len(values)), max_counts, 1.0)


@dataclass(frozen=True)
class Int16Precision(Float32Precision):
    """Panels are quantized to int16. Thin operands and the range are those of float32."""

    name = "int16"
    scatter_dtype = FLOAT64
    cache_dtype = np.dtype(np.int16)
    matrix_tol = 3e-5
    fallback = FLOAT32_PRECISION
    uses_blas_threads = False
    compiler_bytes = 135_000_000

    segment_length: int = MAX_SEGMENT_LENGTH
    """The maximum number of rows that share their quantization steps."""

    @property
    def instructions(self) -> InstructionSet:
        return get_tuning().forced_instructions or list_usable_instruction_sets()[0]

    @property
    def relative_speed(self) -> float:
        return self.instructions.speed

    @property
    def unquantized(self) -> Precision:
        return FLOAT32_PRECISION

    @property
    def vector_batch_size(self) -> int:
        return self.instructions.tile_width

    @property
    def min_panel_length(self) -> int:
        return MAX_SEGMENT_LENGTH

    def may_be_suitable(self, stored: DType, *, sparse: bool, flops: float, tol: float) -> bool:
        """Require dense values, a device with integer kernels, and `flops` that repay compiling."""
        tuning = get_tuning()
        return (
            flops >= tuning.min_integer_flops
            and not sparse
            and (tuning.device is None or tuning.device.supports_quantization)
            and FLOAT32_PRECISION.is_suitable(stored, sparse=sparse, flops=flops, tol=tol)
        )

    def is_suitable(self, stored: DType, *, sparse: bool, flops: float, tol: float) -> bool:
        may_be_suitable = self.may_be_suitable(stored, sparse=sparse, flops=flops, tol=tol)
        return may_be_suitable and bool(list_usable_instruction_sets())

    def select_for_iteration(self, shape: tuple[int, int], basis_axis: int) -> Precision:
        """Require vectors long enough to repay packing, and enough terms to pass the check.

        Fewer terms need shorter segments, in which the same norm allows finer steps. Those gain too
        little for a basis of samples, whose components cannot come from the quantized cache.
        """
        tuning, size, term_count = get_tuning(), shape[basis_axis], shape[1 - basis_axis]
        lengths = _SEGMENT_LENGTHS
        if basis_axis == ROWS:
            lengths, term_count = lengths[:1], term_count // _SAMPLE_BASIS_DIVISOR
        for length in lengths if size >= tuning.min_integer_vector_length else ():
            # η of docs/mathematics.md is proportional to this, where c² is 2·512/length.
            noise_factor = length / MAX_SEGMENT_LENGTH + 2 * MAX_SEGMENT_LENGTH / size
            if term_count >= noise_factor * tuning.min_integer_vector_count:
                return replace(self, segment_length=length)
        return FLOAT32_PRECISION

    def select_for_matrix(
        self, size: int, streamed_size: int, pair_count: int, *, sparse: bool
    ) -> Precision:
        if size < get_tuning().min_integer_size:
            return FLOAT32_PRECISION.select_for_matrix(
                size, streamed_size, pair_count, sparse=sparse
            )
        return self

    def can_resolve(
        self,
        values: Array,
        vectors: Array,
        diagonal: Array,
        tol: float,
        rounding: RoundingSteps | None,
    ) -> bool:
        """Bound the effect of dithered quantization errors, which are independent.

        With the noise ν = Σⱼ stepⱼ² vⱼ² / 6 of an eigenpair (λ, v), and η from its thin products,
        λ has the variance λ(4ν + η). The mean square of the residual is
        λ·Σⱼ stepⱼ² / 6 + (ν + η)·tr S.
        """
        if rounding is None:
            return super().can_resolve(values, vectors, diagonal, tol, rounding)
        known_values, values = values, values[: vectors.shape[1]]
        tol, variances = min(tol, CALIBRATED_TOL), _ERROR_VARIANCE * rounding.data_steps**2
        noise = np.einsum("j,ji,ji->i", variances, vectors, vectors)
        spread = np.einsum("j,ji,ji->i", diagonal, vectors, vectors)
        product_noise = _ERROR_VARIANCE * rounding.product_step_squares
        error_stds = np.sqrt(values * (4 * noise + product_noise))
        # For m tied eigenvalues, a solver finds the largest of an m×m error matrix: √(2m) stds.
        tie_counts = _bound_tie_counts(known_values, error_stds, diagonal)
        errors = np.sqrt(2 * tie_counts).clip(_MIN_ERROR_STDS) * error_stds + _MAX_BIAS * spread
        residuals = np.sqrt(values * variances.sum() + (noise + product_noise) * diagonal.sum())
        has_accurate_value = errors < _VALUE_ERROR_PER_TOL * tol * values
        return bool((has_accurate_value & (residuals < _RESIDUAL_PER_TOL * tol * values)).all())


INT16_PRECISION = Int16Precision()
