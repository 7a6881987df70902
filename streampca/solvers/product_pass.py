"""Products of the data with a thin matrix. P is a panel whose rows are the streamed axis."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from streampca.backends.coded.matrix import MAX_VECTOR_BYTES
from streampca.backends.dense import DensePanel
from streampca.backends.device import Device
from streampca.backends.panel import COMPACT_SUM_BYTES, DeviceArray, FitPanel, RunningSum
from streampca.basics import Array, DType, ceil_div, get_length
from streampca.blocks.block import require_finite
from streampca.blocks.moments import Mean
from streampca.execution.cost import PassCost
from streampca.preprocessing.centered_pass import CenteredPass, PassSums
from streampca.preprocessing.panels import PreparedPanel
from streampca.tuning import get_tuning

_READ_FLOPS = 28  # the cost to a thin product of reading one value of a panel


def estimate_product_cost(
    resident_size: int, width: int, dtype: DType, product_count: int = 2, *, compact: bool = False
) -> PassCost:
    """Return the cost of `product_count` products of each panel with `width` vectors.

    `compact` is as in `RunningSum`.
    """
    tuning, thin_bytes = get_tuning(), resident_size * width * dtype.itemsize
    float64_bytes = 0 if compact and thin_bytes > COMPACT_SUM_BYTES else resident_size * width * 8
    operand_fraction = width * dtype.itemsize / tuning.sparse_operand_bytes
    sweep_count = ceil_div(width * dtype.itemsize, MAX_VECTOR_BYTES)
    return PassCost(
        operand_bytes=thin_bytes,
        state_bytes=thin_bytes + float64_bytes,
        result_bytes=float64_bytes or thin_bytes,
        bytes_per_vector=3 * width * 8,
        flops_per_value=product_count * (2 * width + _READ_FLOPS),
        sparse_seconds=product_count * tuning.sparse_product_seconds * (1 + operand_fraction),
        coded_seconds=product_count * sweep_count * tuning.coded_product_seconds,
        panel_bytes=2 * product_count * thin_bytes,
    )


@dataclass(frozen=True, eq=False)
class ProductPass(CenteredPass):
    """Z = A W + C and AᵀZ, for the n×d data A whose rows are the streamed axis.

    W is the d×k `resident`, and C the n×k `streamed`. Without W the pass computes only AᵀC, and
    without C only A W. Blocks of rows are centered on the final `mean` implicitly, as
    A = P − r sᵀ with r = √w, so that a cached panel P is neither modified nor copied.
    """

    mean: Mean | None
    resident: Array | None
    streamed: Array | None
    label: str = "iteration"
    merges_moments: bool = False
    measures_sample_squares: bool = False
    """Whether to compute `PassSums.sample_squares`, from panels of whole columns."""

    def transfer_operands(self) -> Self:
        if self.resident is None:
            return self
        return replace(self, resident=self.preparation.device.to_device(self.resident))

    def create_running_sum(self, panel: FitPanel) -> RunningSum | None:
        if self.streamed is None:
            return None
        return RunningSum(self.preparation.device, panel, self.streamed.shape[1], compact=True)

    def _create_shift_factors(self, item: PreparedPanel, mean: Mean) -> tuple[DensePanel, ...]:
        """Return rᵀ and sᵀ as panels of one row."""
        weights = self.preparation.preprocessor.samples.weights
        roots = np.ones(get_length(item.rows)) if weights is None else np.sqrt(weights[item.rows])
        return tuple(
            self.preparation.device.create_dense_panel(vector.astype(item.panel.dtype)[None])
            for vector in (roots, item.compute_shift(mean))
        )

    def add_panel(self, item: PreparedPanel, total: RunningSum | None, sums: PassSums) -> None:
        device, panel = self.preparation.device, item.streamed_panel
        if self.measures_sample_squares:
            sums.sample_squares += item.get_unquantized_panel().sum_row_squares()
        if self.mean is not None:
            roots, shift = self._create_shift_factors(item, self.mean)
        product = None
        if self.streamed is not None:
            product = device.to_device(self.streamed[item.index_range])
        if self.resident is not None:
            offset, product = product, panel.multiply(self.resident)
            if self.mean is not None:
                shift_product = shift.multiply(self.resident)
                device.subtract_outer(product, roots.values[0, :], shift_product[0, :])
            if offset is not None:
                product += offset
            require_finite(host_product := device.to_host(product))
            dtype = self.preparation.precision.dtype
            sums.streamed.add(item.index_range, host_product.astype(dtype, copy=False))
        if total is not None and product is not None:
            panel.add_transposed_product(product, total.get_target(panel.shape[0]))
            if self.mean is not None:
                vectors = shift.values[0, :], -roots.multiply(product)[0, :]
                sums.corrections.append(np.concatenate([device.to_host(each) for each in vectors]))

    def add_corrections(self, device: Device, corrections: list[Array], out: DeviceArray) -> None:
        """Add Σ s (−rᵀZ) to `out`. Each of `corrections` has those two vectors, joined."""
        shifts, product_sums = np.hsplit(np.array(corrections), [out.shape[0]])
        device.create_dense_panel(shifts).add_transposed_product(
            device.to_device(product_sums), out
        )
