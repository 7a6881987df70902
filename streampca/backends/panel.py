"""The interface of a panel: a block that is centered, scaled and ready for matrix products.

Below, P is the n×d matrix that a panel represents, and r holds the square roots of its row weights.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Self

import numpy as np

from streampca.basics import FLOAT64, Array, BufferPool, DType
from streampca.blocks.rounding import RoundingSteps

if TYPE_CHECKING:
    from streampca.backends.device import Device

type DeviceArray = Array
"""An array in a device's memory. Outside the CPU's kernels, only the array API applies to it."""

COMPACT_SUM_BYTES = 4 << 20
MAX_SUM_LENGTH = 16384
"""The maximum length of a sequential float32 sum. At four times this, binary data errs by 1e-4."""
MAX_PANEL_LENGTH = 4 * MAX_SUM_LENGTH
_FLUSH_ROW_COUNT = 8192


class FitPanel(ABC):
    """The operations that a solver's passes use. A product never modifies a frozen panel."""

    shape: tuple[int, int]
    dtype: DType
    """The dtype of the sums that it adds to."""
    prefers_column_major = False
    """Whether its products are fastest with a column-major `out`."""
    host_values: Array | None = None
    """P, if the panel may have been formed in the memory of its block."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of the arrays that it holds when it is frozen."""

    def freeze(self) -> None:  # noqa: B027 (most panels own their values from the start)
        """Release the source block. `subtract` and `scale` must not be called afterwards."""

    @abstractmethod
    def transpose(self) -> Self:
        """Return Pᵀ as a view, for products only."""

    @abstractmethod
    def subtract(self, vector: Array) -> None:
        """Set P to P − r `vector`ᵀ. `vector` is in the units that result from any `scale`."""

    @abstractmethod
    def scale(self, row_factors: Array | None, column_factors: Array | None) -> None:
        """Set P to diag(`row_factors`) P diag(`column_factors`). None stands for ones."""

    @abstractmethod
    def multiply(self, matrix: DeviceArray) -> DeviceArray:
        """Return the n×k product P @ `matrix`."""

    @abstractmethod
    def add_transposed_product(self, matrix: DeviceArray, out: DeviceArray) -> RoundingSteps | None:
        """Add Pᵀ @ `matrix` to the d×k `out`. Return the quantization steps, if any."""

    @abstractmethod
    def add_scatter(self, out: DeviceArray) -> RoundingSteps | None:
        """Add PᵀP to the lower triangle of the column-major `out`. Return any steps too."""


class Panel(FitPanel):
    """A panel whose values are not quantized, so that evaluation and transform may use it."""

    @abstractmethod
    def copy_shifted(self, vector: Array, buffer_pool: BufferPool) -> Self:
        """Return P − r `vector`ᵀ as a new panel, which may be stored in `buffer_pool`."""

    @abstractmethod
    def to_dense(self) -> DeviceArray:
        """Return P, which may share the panel's memory."""

    @abstractmethod
    def sum_row_squares(self) -> Array:
        """Return the squared norm of each row, in float64 on the host."""

    @abstractmethod
    def sum_squares(self) -> float:
        """Return the squared Frobenius norm of P."""

    def sum_residual_squares(
        self, left: DeviceArray, right: DeviceArray, product: DeviceArray
    ) -> float:
        """Return ‖P − `left` @ `right`ᵀ‖², where `product` is P @ `right`. P may be overwritten.

        The default expands the square in float64, for a panel on the host that is not dense.
        """
        left, right = left.astype(float, copy=False), right.astype(float, copy=False)
        fitted_squares = np.vdot(left.T @ left, right.T @ right)
        return self.sum_squares() - 2 * float(np.vdot(left, product)) + float(fitted_squares)


class RunningSum:
    """A sum on a device, in the dtype of its panels, that is flushed to float64 at intervals.

    A `compact` sum above `COMPACT_SUM_BYTES` is never flushed: it is that large only when the axis
    that is summed over is the short one.
    """

    def __init__(
        self, device: Device, panel: FitPanel, width: int | None, *, compact: bool = False
    ) -> None:
        """Allocate d×`width` zeros, or d×d if `width` is None, for panels like `panel`."""
        size, is_square = panel.shape[1], width is None
        shape = size, width or size
        self._device, self._is_column_major = device, is_square or panel.prefers_column_major
        self._partial = device.allocate_zeros(shape, panel.dtype, fortran=self._is_column_major)
        is_large = compact and shape[0] * shape[1] * panel.dtype.itemsize > COMPACT_SUM_BYTES
        self._flushes = panel.dtype != FLOAT64 and not is_large
        # BLAS adds a few hundred rows to a square sum at a time, so it rounds far less often.
        self._flush_row_count = _FLUSH_ROW_COUNT * (4 if is_square else 1)
        self._total: DeviceArray | None = None
        self._row_count = 0

    def _flush(self) -> DeviceArray:
        if self._total is None:
            self._total = self._device.cast(self._partial, FLOAT64)
        else:
            self._total += self._partial
        return self._total

    def get_target(self, row_count: int) -> DeviceArray:
        """Return the array to which to add the term of a panel with `row_count` rows."""
        if self._flushes and self._row_count >= self._flush_row_count:
            self._flush()
            self._partial[...], self._row_count = 0, 0
        self._row_count += row_count
        return self._partial

    def finalize(self) -> Array:
        """Return the sum on the host. Nothing may be added afterwards."""
        total = self._device.to_host(self._flush() if self._flushes else self._partial)
        return np.asfortranarray(total) if self._is_column_major else total
