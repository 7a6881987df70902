"""The base of a fit's passes, whose panels are centered on their own means.

That centers a block of whole columns exactly. For blocks of rows, each merge of two means yields a
correction: one more row, which makes any sum that is quadratic in the rows exact about the merged
mean (Chan, Golub and LeVeque, 1979).
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from streampca.backends.cpu import CPU_DEVICE
from streampca.backends.device import Device
from streampca.backends.panel import DeviceArray, FitPanel, RunningSum
from streampca.basics import ROWS, Array, BufferPool
from streampca.blocks.block import Block, require_finite
from streampca.blocks.moments import Moments
from streampca.blocks.rounding import RoundingSteps, merge_rounding_steps
from streampca.execution.passes import Pass, PiecewiseRows, add_optional
from streampca.preprocessing.panels import PanelPreparation, PreparedPanel

_CORRECTION_BATCH_BYTES = 1 << 20
_MIN_CORRECTION_BATCH_SIZE = 8


@dataclass(eq=False)
class PassSums:
    """The state of a `CenteredPass`, on the host."""

    resident: Array | None = None
    """A sum over the streamed axis, with a row for each index of the resident axis."""
    streamed: PiecewiseRows = field(default_factory=PiecewiseRows)
    """A product with a row for each index of the streamed axis."""
    row_moments: Moments | None = None
    column_moments: PiecewiseRows = field(default_factory=PiecewiseRows)
    rounding: RoundingSteps | None = None
    sample_squares: Array | float = 0.0
    """Each sample's squared norm, if a pass over columns measures it."""
    corrections: list[Array] = field(default_factory=list)
    """Rank-one terms that `fold` has yet to add to `resident`. It adds them in batches."""

    def assemble_moments(self, weight: float, feature_count: int) -> Moments:
        if self.row_moments is not None:
            return self.row_moments
        table = self.column_moments.assemble((feature_count, 3), fortran=True)
        return Moments.from_table(weight, table)


@dataclass(frozen=True, eq=False)
class FitPass[State](Pass[State]):
    """A pass over panels that are centered on their own means, or on zero."""

    preparation: PanelPreparation = field()  # no default, unlike in `Pass`

    def should_read_range(self, axis: int, index_range: slice) -> bool:
        return self.preparation.preprocessor.should_read_range(axis, index_range)

    def prepare(self, block: Block, buffer_pool: BufferPool | None) -> PreparedPanel | None:
        return self.preparation.prepare_panel(block, buffer_pool)

    def adapt_to_cache(self, preparation: object) -> Self | None:
        return self if self.preparation.has_same_panels(preparation) else None


@dataclass(frozen=True, eq=False)
class CenteredPass(FitPass[PassSums]):
    """A pass that computes each feature's moments. Subclasses add a sum over the streamed axis."""

    label = "moments"
    is_quadratic = False
    """Whether the sum is quadratic in the rows, so that corrections must be added to it."""
    merges_moments = True

    def transfer_operands(self) -> Self:
        """Return the pass with its operands on the device. Each task calls it once."""
        return self

    def create_running_sum(self, panel: FitPanel) -> RunningSum | None:
        """Return a zero sum for panels like `panel`, whose rows are the streamed axis."""
        return None

    def add_term(self, panel: FitPanel, out: DeviceArray) -> RoundingSteps | None:
        """Add the term of `panel` to the sum `out`. Return the quantization steps, if any."""
        raise NotImplementedError

    def add_panel(self, item: PreparedPanel, total: RunningSum | None, sums: PassSums) -> None:
        """Add everything but the moments of `item` to `total` and `sums`."""
        if total is not None:
            panel = item.streamed_panel
            rounding = self.add_term(panel, total.get_target(panel.shape[0]))
            sums.rounding = merge_rounding_steps(sums.rounding, rounding)

    def add_corrections(self, device: Device, corrections: list[Array], out: DeviceArray) -> None:
        panel = device.create_dense_panel(np.array(corrections))
        panel.scale(None, self.preparation.factor)
        self.add_term(panel, out)

    def fold(self, items: Iterable[PreparedPanel], buffer_pool: BufferPool) -> PassSums:
        device_pass, device = self.transfer_operands(), self.preparation.device
        sums, total = PassSums(), None
        corrections = sums.corrections

        def flush_corrections() -> None:
            if total is not None and corrections:
                out = total.get_target(len(corrections))
                device_pass.add_corrections(device, corrections, out)
                corrections.clear()

        for index, item in enumerate(items):
            if index == 0:
                total = self.create_running_sum(item.streamed_panel)
            has_full_batch = len(corrections) >= _MIN_CORRECTION_BATCH_SIZE
            if (
                has_full_batch
                and len(corrections) * corrections[0].nbytes > _CORRECTION_BATCH_BYTES
            ):
                flush_corrections()
            device_pass.add_panel(item, total, sums)
            if not self.merges_moments or item.moments is None:
                continue
            if item.axis != ROWS:
                sums.column_moments.add(item.index_range, item.moments.to_table())
            elif sums.row_moments is None:
                sums.row_moments = item.moments
            else:
                sums.row_moments, correction = sums.row_moments.merge(item.moments)
                if self.is_quadratic and self.preparation.center:
                    corrections.append(correction)
        if total is not None:
            flush_corrections()
            sums.resident = total.finalize()
            require_finite(sums.resident.sum(axis=0))
        return sums

    def merge(self, first: PassSums, second: PassSums) -> PassSums:
        first.resident = add_optional(first.resident, second.resident)
        if first.row_moments is None or second.row_moments is None:
            first.row_moments = first.row_moments or second.row_moments
        else:
            first.row_moments, correction = first.row_moments.merge(second.row_moments)
            if first.resident is not None and self.is_quadratic and self.preparation.center:
                self.add_corrections(CPU_DEVICE, [correction], first.resident)
        first.rounding = merge_rounding_steps(first.rounding, second.rounding)
        first.sample_squares += second.sample_squares
        first.streamed.merge(second.streamed)
        first.column_moments.merge(second.column_moments)
        return first
