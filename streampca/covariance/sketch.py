"""A one-pass sketch B of the centered N×D data A, for streams too wide for a covariance matrix.

New rows are stacked under B, and the stack is truncated to its leading singular directions, as in
an incremental SVD. Each discarded part is positive semidefinite, so 0 ≤ AᵀA − BᵀB ≤ δ I, where δ
is the sum over the steps of the largest discarded eigenvalue.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from streampca.backends.cpu import CPU_DEVICE
from streampca.backends.device import Device
from streampca.basics import Array, BufferPool, split_range
from streampca.blocks.block import require_finite
from streampca.blocks.moments import Moments
from streampca.blocks.rounding import RANK_FLOOR
from streampca.errors import OptionError
from streampca.execution.cost import PassCost
from streampca.preprocessing.centered_pass import FitPass
from streampca.preprocessing.panels import PreparedPanel
from streampca.solvers.base import Spectrum, compute_uniform_floors, select_spectrum
from streampca.solvers.component_count import ComponentTarget
from streampca.solvers.linalg import compute_thin_svd
from streampca.tuning import get_tuning

_MIN_BATCH_ROWS = 128


@dataclass(frozen=True, eq=False)
class SketchState:
    """The rows B, the moments of the data that they summarize, and the bound δ."""

    rows: Array
    moments: Moments
    error_bound: float = 0.0

    def merge(self, other: SketchState, size: int, device: Device = CPU_DEVICE) -> SketchState:
        """Return the sketch of both, in at most `size` rows. All rows are on `device`."""
        xp = device.namespace
        moments, correction = self.moments.merge(other.moments)
        rows, error_bound = self.rows, self.error_bound + other.error_bound
        for batch in split_range(other.rows.shape[0], max(2 * size, _MIN_BATCH_ROWS)):
            corrections = [device.to_device(correction[None])] if batch.start == 0 else []
            rows = xp.concat([rows, other.rows[batch, :], *corrections])
            if rows.shape[0] > size:
                require_finite(device.to_host(gram := rows @ rows.T))
                values, vectors = xp.linalg.eigh(gram)
                rows = vectors[:, -size:].T @ rows
                error_bound += max(0, float(values[-size - 1]))
        return SketchState(rows, moments, error_bound)


@dataclass(frozen=True, eq=False)
class SketchPass(FitPass[SketchState | None]):
    size: int

    label = "sketch"

    def fold(self, items: Iterable[PreparedPanel], buffer_pool: BufferPool) -> SketchState | None:
        device, total = self.preparation.device, None
        for item in items:
            assert item.moments is not None
            rows = item.get_unquantized_panel().to_dense()
            if total is None:
                copy = device.allocate_zeros(rows.shape, item.panel.dtype)
                copy[...] = rows
                total = SketchState(copy, item.moments)
            else:
                total = total.merge(SketchState(rows, item.moments), self.size, device)
        return total and replace(total, rows=device.to_host(total.rows))

    def merge(self, first: SketchState | None, second: SketchState | None) -> SketchState | None:
        return first.merge(second, self.size) if first and second else first or second

    @staticmethod
    def estimate_cost(feature_count: int, size: int) -> PassCost:
        stacked_rows = size + max(2 * size, _MIN_BATCH_ROWS)
        state_bytes = 8 * (feature_count * (stacked_rows + 3 * size) + 6 * stacked_rows**2)
        return PassCost(
            state_bytes=state_bytes,
            result_bytes=state_bytes,
            bytes_per_vector=16 * feature_count,
            flops_per_value=8 * size,
            sparse_seconds=get_tuning().sparse_sketch_seconds,
        )


def decompose_sketch(rows: Array, target: ComponentTarget, trace: float) -> Spectrum:
    """Return the eigenpairs that `target` selects, from the SVD of the L×D sketch `rows`.

    `trace` is tr AᵀA.
    """
    singular_values, vectors = compute_thin_svd(rows.T)
    if target.choose_count(values := singular_values**2, trace) > len(values):
        raise OptionError(
            f"The sketch is too small for n_components {target.n_components}. Raise sketch."
        )
    # The rounding error of an SVD is relative to the first singular value, not to its square.
    floors = RANK_FLOOR * compute_uniform_floors(values)
    return select_spectrum(values, vectors, target, trace, floors)
