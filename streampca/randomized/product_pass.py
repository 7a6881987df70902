"""The pass of a power iteration. P is a panel whose rows are the streamed axis."""

from dataclasses import dataclass, replace
from typing import Self

from streampca.backends.panel import DeviceArray, FitPanel, RunningSum
from streampca.basics import Array, ensure_aligned
from streampca.blocks.rounding import RoundingSteps
from streampca.preprocessing.centered_pass import CenteredPass


@dataclass(frozen=True, eq=False)
class PowerIterationPass(CenteredPass):
    """Σ Pᵀ(P Q), for the d×k `matrix` Q: both products of a power iteration in one read."""

    matrix: Array
    label: str = "iteration"
    merges_moments: bool = True

    is_quadratic = True

    def transfer_operands(self) -> Self:
        # Pickling loses the alignment, without which the sparse kernels copy Q for every panel.
        return replace(self, matrix=self.preparation.device.to_device(ensure_aligned(self.matrix)))

    def create_running_sum(self, panel: FitPanel) -> RunningSum:
        return RunningSum(self.preparation.device, panel, self.matrix.shape[1])

    def add_term(self, panel: FitPanel, out: DeviceArray) -> RoundingSteps | None:
        return panel.add_transposed_product(panel.multiply(self.matrix), out)
