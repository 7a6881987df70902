"""Σ PᵀP over the streamed axis: the scatter matrix from rows, or the Gram matrix from columns."""

from dataclasses import dataclass, replace
from typing import Self

from streampca.backends.panel import DeviceArray, FitPanel, RunningSum
from streampca.backends.precision import Precision
from streampca.basics import FLOAT64, Array
from streampca.blocks.block import require_finite
from streampca.blocks.moments import Moments
from streampca.blocks.rounding import RoundingSteps
from streampca.execution.cost import PassCost
from streampca.preprocessing.centered_pass import CenteredPass, PassSums
from streampca.preprocessing.panels import PreparedPanel
from streampca.tuning import get_tuning

_PACKING_FLOPS = 24  # the cost to BLAS of packing one value


@dataclass(frozen=True, eq=False)
class CovariancePass(CenteredPass):
    """The D×D scatter matrix Σ w (x − m)(x − m)ᵀ. Only its lower triangle is valid."""

    label = "covariance"
    is_quadratic = True
    idle_blas = "numpy"

    def adapt_to_cache(self, preparation: object) -> Self | None:
        # Uncached one-byte values are summed exactly, but cached ones have been quantized.
        if self.preparation.precision.is_quantized:
            return None
        return super().adapt_to_cache(preparation)

    def create_running_sum(self, panel: FitPanel) -> RunningSum:
        return RunningSum(self.preparation.device, panel, None)

    def add_term(self, panel: FitPanel, out: DeviceArray) -> RoundingSteps | None:
        return panel.add_scatter(out)

    def add_panel(self, item: PreparedPanel, total: RunningSum | None, sums: PassSums) -> None:
        if total is None or item.search_for_outliers is None:
            super().add_panel(item, total, sums)
            return
        xp, out = self.preparation.device.namespace, total.get_target(item.panel.shape[0])
        previous_trace = float(xp.linalg.trace(out, dtype=xp.float64))
        item.panel.add_scatter(out)  # only unquantized blocks of rows defer their search
        item.search_for_outliers(float(xp.linalg.trace(out, dtype=xp.float64)) - previous_trace)

    def get_scatter_and_moments(self, sums: PassSums) -> tuple[Array, Moments]:
        """Return the scatter matrix and the features' moments from the `sums` of all rows."""
        if sums.resident is None or sums.row_moments is None:
            raise RuntimeError("The covariance pass received no rows.")
        require_finite(diagonal := sums.resident.diagonal().copy())
        if self.preparation.measures_squares:
            return sums.resident, sums.row_moments
        return sums.resident, replace(sums.row_moments, squares=diagonal)

    @staticmethod
    def estimate_cost(size: int, precision: Precision, density: float) -> PassCost:
        """Return the cost for a `size`×`size` matrix, from data of the given `density`."""
        tuning, entry_count, dtype = get_tuning(), size * size, precision.scatter_dtype
        pairs_per_value = density * size / 2
        pair_seconds = tuning.sparse_pair_seconds * pairs_per_value
        return PassCost(
            state_bytes=entry_count * (8 if dtype == FLOAT64 else 8 + dtype.itemsize),
            result_bytes=8 * entry_count,
            flops_per_value=size + _PACKING_FLOPS,
            sparse_seconds=tuning.sparse_scatter_seconds + pair_seconds,
            panel_bytes=entry_count * dtype.itemsize,
        )


@dataclass(frozen=True, eq=False)
class GramPass(CovariancePass):
    """The N×N Gram matrix A Aᵀ of the centered data A, from blocks of whole columns."""

    label = "Gram matrix"
