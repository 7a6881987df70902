"""A probabilistic certificate that an iteration has missed no leading eigenvalue of S.

A small residual shows that (λ, v) is an eigenpair, but not that it is a leading one. Gaussian probe
vectors Ω are therefore added to the Krylov subspace, and (μ − S) X = Ω is solved in that subspace
with the converged pairs deflated. The shift μ is just above the last converged eigenvalue.

That Galerkin solve is the conjugate gradient method, whose residual Z has ‖vᵀZ‖ ≥ ‖vᵀΩ‖ for any
eigenvector v with an eigenvalue above μ. Once ‖Z‖₂ is below every plausible ‖vᵀΩ‖, there is no such
eigenvector. The test needs no further product with S. docs/mathematics.md has the derivation.
"""

import math
from dataclasses import dataclass

import numpy as np

from streampca.backends.blas import multiply_thin
from streampca.basics import Array
from streampca.solvers.linalg import compute_all_eigenpairs

MISS_PROBABILITY = 1e-6
EXTRA_PROBE_COUNT = 8
"""New probes outnumber the tied eigenvalues by this many."""
_MIN_EXTRA_PROBE_COUNT = 4  # with fewer, the detection threshold is too small to reach
_CONVERGED_RESIDUAL_RATIO = 0.5
_SHIFT_TOLERANCE = 0.995  # a PVE target can move the last eigenvalue within a group of near-ties


@dataclass(frozen=True, eq=False)
class Subspace:
    """An orthonormal D×L `basis` K, its `images` SK, and the eigenpairs of KᵀSK.

    The Ritz `values` are in descending order, and the Ritz vectors are K @ `rotation`.
    """

    basis: Array
    images: Array
    values: Array
    rotation: Array


def compute_detection_threshold(probe_count: int, tie_count: int) -> float:
    """Return t such that P(‖vᵀΩ‖ < t) ≤ MISS_PROBABILITY, for a missed eigenvector v.

    If v is tied with `tie_count` converged eigenvectors, ‖vᵀΩ‖ is only bounded below by the
    smallest singular value of a (tie_count + 1)×b Gaussian matrix, where b = `probe_count`. With
    s = b − tie_count, that is below t with probability at most (t √b)ˢ / s!.
    """
    extra_count = probe_count - tie_count
    log_bound = math.log(MISS_PROBABILITY) + math.lgamma(extra_count + 1)
    return math.exp(log_bound / extra_count) / math.sqrt(probe_count)


def count_max_ties(values: Array, shift: float) -> int:
    """Return how many of the descending `values` could tie with one eigenvalue above `shift`.

    It is the largest count in a sliding window. The values that tie with the last are excluded,
    since a missed eigenvalue among those would be below `shift`.
    """
    ascending = values[values > (values[-1] + shift) / 2][::-1]
    if not ascending.size:
        return 0
    # The window extends by the factor shift / values[-1] on either side.
    window_ratio = min(shift / values[-1], 2.0) ** 2 if values[-1] > 0 else 2.0
    window_ends = np.searchsorted(ascending, ascending * window_ratio, "right")
    return int((window_ends - np.arange(len(ascending))).max())


class Probes:
    """The D×b probe `vectors` Ω. After a restart, they are the residuals of the original ones."""

    def __init__(self, vectors: Array) -> None:
        self.vectors = vectors
        self.count = vectors.shape[1]
        self._min_shift = 0.0

    def can_certify(self, shift: float, tie_count: int) -> bool:
        """Return True if there are enough probes, and no restart used a larger `shift`."""
        return self.count >= tie_count + _MIN_EXTRA_PROBE_COUNT and shift >= self._min_shift

    def _compute_residual(self, subspace: Subspace, start: int, shift: float) -> Array:
        """Return Ω − (shift − S) X, for the Galerkin solution X in Ritz vectors [start:]."""
        rotation = subspace.rotation[:, start:]
        coefficients = rotation.T @ (subspace.basis.T @ self.vectors)
        solution = rotation @ (coefficients / (shift - subspace.values[start:, None]))
        residual = multiply_thin(subspace.images, solution)
        residual -= multiply_thin(subspace.basis, shift * solution)
        residual += self.vectors
        return residual

    def compute_residual_ratio(
        self, subspace: Subspace, deflated_count: int, shift: float, tie_count: int
    ) -> tuple[float, Array]:
        """Return ‖Z‖₂ / detection threshold, and the directions of Z that have not converged.

        The first `deflated_count` Ritz vectors are deflated. A ratio below 1 certifies that no
        eigenvalue above `shift` was missed. The directions are in descending order of norm.
        """
        residual = self._compute_residual(subspace, deflated_count, shift)
        residual -= multiply_thin(subspace.basis, subspace.basis.T @ residual)
        squares, rotation = compute_all_eigenpairs(residual.T @ residual)
        ratios = np.sqrt(squares[::-1].clip(0)) / compute_detection_threshold(self.count, tie_count)
        return float(ratios[0]), residual @ rotation[:, ::-1][:, ratios > _CONVERGED_RESIDUAL_RATIO]

    def restart(self, subspace: Subspace, retained_count: int, shift: float) -> None:
        """Replace Ω by its residual in the Ritz vectors that a thick restart will discard."""
        self.vectors = self._compute_residual(subspace, retained_count, shift)
        # The residual certifies nothing about eigenvalues below this shift.
        self._min_shift = max(self._min_shift, shift * _SHIFT_TOLERANCE)
