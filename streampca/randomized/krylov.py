"""Block Krylov iteration with full reorthogonalization and thick restarts.

It stops when the requested pairs meet their measured residuals, and random probes show that no
larger eigenvalue is missing. See docs/mathematics.md.

The method is that of Musco and Musco, Randomized block Krylov methods (NeurIPS 2015), with the
restarts of Wu and Simon, Thick-restart Lanczos method (SIAM J. Matrix Anal. Appl. 22, 2000).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from streampca.backends.blas import multiply_thin
from streampca.basics import Array
from streampca.blocks.rounding import RANK_FLOOR
from streampca.errors import ConvergenceError
from streampca.randomized.convergence import choose_block_size, estimate_product_count
from streampca.randomized.probes import EXTRA_PROBE_COUNT, Probes, Subspace, count_max_ties
from streampca.solvers.base import (
    WEAK_FRACTION,
    Fallback,
    FallbackReason,
    SolverRequest,
    Spectrum,
    select_spectrum,
)
from streampca.solvers.component_count import ComponentTarget
from streampca.solvers.linalg import (
    compute_all_eigenpairs,
    compute_whitening_matrix,
    extend_orthonormal_basis,
    multiply_in_place,
)
from streampca.tuning import get_tuning

type BlockOperator = Callable[[Array, Array, Array], tuple[Array, Array]]
"""Given a block Q, the basis K and S·K, it returns Q or a block of similar span, and S times it."""

MIN_PASS_COUNT = 3
"""Earlier Ritz pairs are too inaccurate for a precision check."""
SUBSAMPLE_PASS_COUNT = 3
_MAX_COST_OVERRUN = 2  # times the cost of the alternative plan
_RESIDUAL_MARGIN = 0.7  # allows for rounding error that the measured residual does not show
_SLACK_PER_TOL = 10  # a missed eigenvalue can exceed the last one found by this many times tol
_MIN_SCALE = 1e-280  # replaces a first eigenvalue of 0 as a divisor
_INACCURATE_RESIDUAL = 1e-3  # relative to the pair's own value
_MAX_PLOTTED_RESIDUAL = 0.05  # the same; the error in the value is about its square
_EXPECTED_ACCELERATION = 1.5  # of the convergence rate, in later passes
_SETTLED_RESIDUAL_RATIO = 30  # below it, the Ritz values will hardly increase further


@dataclass(frozen=True, kw_only=True)
class KrylovLimits:
    """The sizes that an iteration may use, in vectors."""

    max_basis_size: int
    max_block_size: int
    min_block_size: int = 0
    """A smaller block would cost no less."""
    warm_start_size: int = 0
    """The first block, if it comes from a subsample; 0 for a random start."""
    alternative_pass_count: float = math.inf
    """The cost of the alternative plan. The iteration stops if it needs more passes than this."""
    planned_block_size: int = 0
    """The block size of those passes; 0 for the current one."""


@dataclass(frozen=True, eq=False)
class RitzPairs:
    """The approximate eigenpairs in a subspace, largest first."""

    values: Array
    vectors: Array
    """The leading ones: as many as a block has."""
    residual_ratio: float
    """The largest residual of a requested pair, as a multiple of its bound."""
    probe_ratio: float
    """The same for the probes' residual. Above 1, a larger eigenvalue may still be missing."""
    rayleigh_quotients: Array
    """For each vector Σ yₖqₖ, the mean Σ yₖ²·qₖᵀSqₖ over the basis vectors in it.

    The error of a quantized product S·qₖ grows with qₖᵀSqₖ, so the precision check needs this.
    """
    weak_fraction: float
    """The largest requested value whose residual only passes as rounding error, relative to λ₁."""
    settled_values: Array
    """The leading values whose residuals are small enough for a plot, requested or not."""
    is_block_too_small: bool
    """Whether a PVE target needs more pairs than the largest block holds."""

    def to_spectrum(self, target: ComponentTarget, trace: float) -> Spectrum:
        spectrum = select_spectrum(self.values, self.vectors, target, trace)
        return replace(spectrum, weak_fraction=self.weak_fraction)


class BlockKrylov:
    """An orthonormal basis K for a symmetric `size`×`size` matrix S, with the images S·K.

    It takes 2·`size`·`limits.max_basis_size` floats. `get_trace` is called after the first
    product, which may be what measures the trace of S.
    """

    def __init__(
        self,
        size: int,
        apply_operator: BlockOperator,
        get_trace: Callable[[], float],
        request: SolverRequest,
        limits: KrylovLimits,
    ) -> None:
        self._size, self._apply_operator, self._get_trace = size, apply_operator, get_trace
        self._request, self._limits = request, limits
        self._rng = np.random.default_rng([request.seed, limits.warm_start_size])
        self._max_basis_size, self._basis_size = min(size, limits.max_basis_size), 0
        self._basis, self._images = (np.empty((size, 0), order="F") for _ in range(2))
        self._projected = np.empty((0, 0))
        """KᵀSK."""
        self._rayleigh_quotients = np.empty(0)
        self._block_sizes: list[int] = []
        """Of each product so far."""
        block_size = choose_block_size(request.target.initial_count, size)
        self._block_size = min(max(block_size, limits.min_block_size), limits.max_block_size)
        self._probes: Probes | None = None
        self._started_from_probes = False
        """If so, the Ritz pairs' residuals advance the probes at no cost."""

    @property
    def _spans_space(self) -> bool:
        return self._basis_size == self._size

    def _append_block(self, directions: Array, block_size: int) -> None:
        start = self._basis_size
        basis, images = self._basis[:, :start], self._images[:, :start]
        block_size = min(block_size, self._size - start)
        requested = extend_orthonormal_basis(directions, basis, block_size, self._rng)
        block, image = self._apply_operator(requested, basis, images)
        if block is not requested:
            for _ in range(2):
                overlap = basis.T @ block
                block, image = block - basis @ overlap, image - images @ overlap
                whitening = compute_whitening_matrix(block.T @ block, 1e-3)
                block, image = block @ whitening, image @ whitening
        if not self._basis.size:  # pages that are never touched take no memory
            shape = self._size, self._max_basis_size
            self._basis, self._images = np.empty(shape, order="F"), np.empty(shape, order="F")
        stop = self._basis_size = start + block.shape[1]
        self._basis[:, start:stop], self._images[:, start:stop] = block, image
        projected = self._projected = np.pad(self._projected, (0, stop - start))
        projected[:, start:] = self._basis[:, :stop].T @ image
        projected[start:, :start] = projected[:start, start:].T
        self._rayleigh_quotients = np.append(self._rayleigh_quotients, projected.diagonal()[start:])
        self._block_sizes.append(stop - start)

    def _solve_projected(self) -> Subspace:
        """Return the subspace with the eigenpairs of KᵀSK (Rayleigh–Ritz)."""
        values, rotation = compute_all_eigenpairs((self._projected + self._projected.T) / 2)
        return Subspace(
            basis=self._basis[:, : self._basis_size],
            images=self._images[:, : self._basis_size],
            values=values[::-1],
            rotation=np.ascontiguousarray(rotation[:, ::-1]),
        )

    def _grow_block(self, required_count: int) -> None:
        """Grow the block for a PVE target, at most twofold, since early Ritz values are too low."""
        if len(self._block_sizes) > 1:
            limit = min(2 * self._block_size, self._limits.max_block_size)
            block_size = min(choose_block_size(required_count, self._size), limit)
            self._block_size = max(self._block_size, block_size)

    def _step(self, directions: Array) -> tuple[RitzPairs, Array]:
        """Multiply one block. Return the Ritz pairs, and the directions of the next block."""
        tol, block_size = self._request.tol, self._block_size
        self._append_block(directions, max(block_size, directions.shape[1]))
        subspace, spans_space = self._solve_projected(), self._spans_space
        required_count = self._request.target.count_required(subspace.values, self._get_trace())
        self._grow_block(required_count)
        count = min(self._basis_size, self._block_size)
        values, rotation = subspace.values[:count], subspace.rotation[:, :count]
        vectors = multiply_thin(subspace.basis, rotation)
        quotients = self._rayleigh_quotients.clip(0) @ rotation**2
        residuals = multiply_thin(subspace.images, rotation) - vectors * values
        scale = max(float(values[0]), _MIN_SCALE)
        norms = np.linalg.norm(residuals / scale, axis=0)
        bounds = np.maximum(tol * values / scale, RANK_FLOOR)
        residual_ratio = float((norms / bounds)[:required_count].max()) / _RESIDUAL_MARGIN
        is_block_too_small = False
        if required_count > count or (required_count > block_size and not spans_space):
            is_largest = self._block_size == block_size == self._limits.max_block_size
            is_block_too_small = is_largest and residual_ratio < _SETTLED_RESIDUAL_RATIO
            residual_ratio = math.inf
        last_value = max(float(values[min(required_count, count) - 1]), 0.0)
        threshold = last_value * (1 + _SLACK_PER_TOL * tol) + RANK_FLOOR * scale
        directions, probe_ratio = residuals[:, :block_size], 0.0
        if self._probes and not spans_space and math.isfinite(residual_ratio):
            probe_ratio = math.inf
            if not self._started_from_probes or residual_ratio <= 1:
                probe_ratio, directions = self._advance_probes(
                    self._probes, subspace, required_count, threshold, directions
                )
        if self._max_basis_size < min(self._size, self._basis_size + self._block_size):
            self._restart(subspace, threshold)
        fractions = values / scale
        is_inaccurate = (norms > max(tol, _INACCURATE_RESIDUAL) * fractions)[:required_count]
        is_settled = np.logical_and.accumulate(norms <= _MAX_PLOTTED_RESIDUAL * fractions)
        pairs = RitzPairs(
            values=subspace.values,
            vectors=vectors,
            residual_ratio=residual_ratio,
            probe_ratio=probe_ratio,
            rayleigh_quotients=quotients,
            weak_fraction=float(
                fractions[:required_count][is_inaccurate].max(initial=WEAK_FRACTION)
            ),
            settled_values=values[is_settled],
            is_block_too_small=is_block_too_small,
        )
        return pairs, directions

    def _advance_probes(
        self, probes: Probes, subspace: Subspace, count: int, threshold: float, residuals: Array
    ) -> tuple[float, Array]:
        """Return the probes' residual ratio, and the next directions, with theirs first."""
        tie_count = count_max_ties(subspace.values[:count], threshold)
        if probes.can_certify(threshold, tie_count):
            ratio, directions = probes.compute_residual_ratio(subspace, count, threshold, tie_count)
        else:
            ratio, directions = math.inf, self._draw_probes(tie_count + EXTRA_PROBE_COUNT)
        if ratio <= 1:
            return ratio, residuals
        return ratio, np.hstack([directions, residuals])[:, : self._block_size]

    def _draw_probes(self, count: int) -> Array:
        vectors = self._rng.standard_normal((self._size, count), np.float32).astype(float)
        self._probes, self._started_from_probes = Probes(vectors), False
        return vectors

    def _restart(self, subspace: Subspace, threshold: float) -> None:
        """Shrink the basis to its leading Ritz vectors, so that another block fits."""
        count = min(self._max_basis_size - self._block_size, self._max_basis_size // 2)
        count = max(count, min(self._basis_size, self._block_size))
        if self._probes:
            self._probes.restart(subspace, count, threshold)
        rotation = subspace.rotation[:, :count]
        multiply_in_place(subspace.basis, rotation)
        multiply_in_place(subspace.images, rotation)
        self._rayleigh_quotients = self._rayleigh_quotients @ rotation**2
        self._projected, self._basis_size = np.diag(subspace.values[:count]), count

    def run_steps(self, step_count: int) -> RitzPairs:
        """Return the Ritz pairs after `step_count` steps from a random start, converged or not."""
        directions = np.empty((self._size, 0))
        for _ in range(step_count):
            pairs, directions = self._step(directions)
        return pairs

    def solve(
        self,
        start: Array | None = None,
        is_resolved: Callable[[RitzPairs], bool] = lambda _: True,
    ) -> RitzPairs | Fallback:
        """Iterate until convergence, from a random block or from the vectors `start`.

        `is_resolved` is the precision check, which is applied after each step from the third.
        """
        if start is None:
            directions = self._draw_probes(self._block_size)
            self._started_from_probes = True
        else:
            directions = np.hstack([start, self._draw_probes(EXTRA_PROBE_COUNT)])
            del start
        ratios: list[float] = []
        while True:
            pairs, directions = self._step(directions)
            if pairs.is_block_too_small:
                values = pairs.values[: pairs.vectors.shape[1]]
                count = self._request.target.bound_required_count(values, self._get_trace())
                return Fallback(FallbackReason.BLOCK_TOO_SMALL, count)
            has_converged = pairs.residual_ratio <= 1
            if self._spans_space or len(self._block_sizes) >= MIN_PASS_COUNT:
                if not is_resolved(pairs):
                    return Fallback(FallbackReason.PRECISION)
                if has_converged and pairs.probe_ratio <= 1:
                    return pairs
            if has_converged and ratios and pairs.probe_ratio > max(1, ratios[-1]):
                ratios.clear()  # from here on, progress is that of the probes
            ratios.append(pairs.probe_ratio if has_converged else pairs.residual_ratio)
            if self._has_stalled(ratios):
                return self._report_stall(ratios[-1])
            if self._is_slower_than_alternative(ratios, pairs.values):
                return Fallback(FallbackReason.SLOW_CONVERGENCE)

    def _has_stalled(self, ratios: list[float]) -> bool:
        window = self._request.precision.max_stalled_passes
        if self._spans_space or len(self._block_sizes) >= get_tuning().max_pass_count:
            return True
        if len(ratios) <= window or not math.isfinite(ratios[-1]):
            return False
        return min(ratios[-window:]) > 0.9 * min(ratios[:-window])

    def _report_stall(self, ratio: float) -> Fallback:
        if self._request.precision.fallback:
            return Fallback(FallbackReason.PRECISION)
        if math.isfinite(self._limits.alternative_pass_count):
            return Fallback(FallbackReason.SLOW_CONVERGENCE)
        raise ConvergenceError(
            f"After {len(self._block_sizes)} passes a residual is still {ratio:.3g} times what tol "
            "allows. Raise memory or tol, or choose the covariance or gram solver."
        )

    def _can_predict(self) -> bool:
        """Return True at the first step with two products of this size since a random start."""
        pass_count, same_count = len(self._block_sizes), self._block_sizes.count(self._block_size)
        is_first = same_count >= 2 if pass_count == MIN_PASS_COUNT else same_count == 2
        is_pure = self._basis_size == sum(self._block_sizes) and not self._limits.warm_start_size
        return pass_count >= MIN_PASS_COUNT and is_first and is_pure

    def _is_slower_than_alternative(self, ratios: list[float], values: Array) -> bool:
        """Compare the remaining cost with the alternative's, both in matrix-vector products."""
        request, limits, ratio = self._request, self._limits, ratios[-1]
        block_size = limits.planned_block_size or self._block_size
        alternative, spent = limits.alternative_pass_count * block_size, sum(self._block_sizes)
        remaining = 0.0
        if self._can_predict():
            remaining = -spent + estimate_product_count(
                values, self._block_sizes, request.target, self._get_trace(), request.tol
            )
        elif len(ratios) >= 4 and math.isfinite(ratios[-3]) and 1 < ratio < math.inf:
            rate = max(np.log(ratios[-3] / ratio) / 2, 0.1)
            rate *= _EXPECTED_ACCELERATION if spent <= alternative else 1
            remaining = self._block_size * np.log(ratio) / rate
        return remaining > alternative or (spent > _MAX_COST_OVERRUN * alternative and ratio > 3)
