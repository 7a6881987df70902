"""The interface of a precision: the arithmetic of a fit's products, and its precision checks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from streampca.basics import Array, DType
from streampca.blocks.rounding import RoundingSteps
from streampca.tuning import get_tuning


@dataclass(frozen=True)
class Precision(ABC):
    """The dtypes and speed of a fit's products, and the checks on what they resolve.

    Each precision is one module in this package, and is listed in `backends.registry`.
    """

    name: ClassVar[str]
    dtype: ClassVar[DType]
    """The dtype of its panels, and of the thin matrices that multiply them."""
    scatter_dtype: ClassVar[DType]
    """The dtype in which it sums a covariance or Gram matrix."""
    cache_dtype: ClassVar[DType]
    """The dtype of its cached dense panels."""
    uses_blas_threads: ClassVar[bool] = True
    compiler_bytes: ClassVar[int] = 0
    """The memory that its compiler holds until the process exits."""
    matrix_tol: ClassVar[float]
    """The tolerance of an iterative eigensolver on a matrix that was summed in this precision."""
    max_stalled_passes: ClassVar[int]
    """The number of passes without progress after which rounding is taken to limit an iteration."""
    fallback: ClassVar[Precision | None] = None
    """The precision to use if a check fails."""

    @property
    @abstractmethod
    def relative_speed(self) -> float:
        """The rate of its products, as a multiple of float64's."""

    @property
    def unquantized(self) -> Precision:
        """The precision for a pass that requires a `Panel`, or is too short to repay packing."""
        return self

    @property
    def is_quantized(self) -> bool:
        """Whether it rounds values to integer multiples of a step."""
        return self.unquantized is not self

    @property
    def vector_batch_size(self) -> int:
        """The multiple to which the width of a dense thin product is padded."""
        return 1

    @property
    def min_panel_length(self) -> int:
        return get_tuning().min_panel_length

    def may_be_suitable(self, stored: DType, *, sparse: bool, flops: float, tol: float) -> bool:
        """Check the conditions of `is_suitable` that do not require loading a compiler."""
        return self.is_suitable(stored, sparse=sparse, flops=flops, tol=tol)

    @abstractmethod
    def is_suitable(self, stored: DType, *, sparse: bool, flops: float, tol: float) -> bool:
        """Return True if it is worth trying on `stored` values, in a job of `flops`."""

    def select_for_iteration(self, shape: tuple[int, int], basis_axis: int) -> Precision:
        """Return the precision for thin products of data of `shape`, with vectors along an axis."""
        return self

    def select_for_matrix(
        self, size: int, streamed_size: int, pair_count: int, *, sparse: bool
    ) -> Precision:
        """Return the precision for `pair_count` eigenpairs of a `size`×`size` scatter matrix."""
        return self

    def can_resolve(
        self,
        values: Array,
        vectors: Array,
        diagonal: Array,
        tol: float,
        rounding: RoundingSteps | None,
    ) -> bool:
        """Return True if its products determine these eigenpairs of a matrix S within `tol`.

        `vectors` is D×M. `values` has the M eigenvalues and any further ones that are known.
        `diagonal` is that of S, and `rounding` has the quantization steps of the panels.
        """
        return True

    def has_range(self, squares: Array, count: int) -> bool:
        """Return False if `squares`, each a sum of `count` terms, may have underflowed."""
        return True
