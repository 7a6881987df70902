"""What a solver is asked for, and what it returns: a spectrum, or a reason to use another plan."""

import enum
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import numpy as np

from streampca.backends.float64 import FLOAT64_PRECISION
from streampca.backends.precision import Precision
from streampca.basics import Array
from streampca.blocks.rounding import RANK_FLOOR, RoundingSteps, is_resolved
from streampca.solvers.component_count import ComponentTarget

WEAK_FRACTION = 1e-11
"""Below this fraction of λ₁, a standard solver's rounding error, a few ε·λ₁, can exceed tol·λ."""
SCREE_EXTRA_COUNT = 10
"""The maximum number of eigenvalues after the components that the scree plot shows."""
_LOW_PRECISION_SCREE_FRACTION = 1e-4  # of λ₁; below it, they may be rounding error


class FallbackReason(enum.Enum):
    PRECISION = "the precision of the products does not resolve the eigenpairs"
    RANGE = "the eigenvalues are too small for float32"
    SLOW_CONVERGENCE = "the remaining iterations would take longer than the alternative plan"
    BLOCK_TOO_SMALL = "the PVE target needs more components than the plan has memory for"
    FEATURE_SCALE = "a feature with a large variance hides the eigenpairs of small features"


@dataclass(frozen=True)
class Fallback:
    """A solver's result when its plan cannot succeed. `fitting.fallback` chooses the next plan."""

    reason: FallbackReason
    component_count: int = 0
    """For BLOCK_TOO_SMALL, an upper bound on the components that the PVE target needs."""


@dataclass(frozen=True, kw_only=True)
class SolverRequest:
    """The requested eigenpairs (λ, v). Each must satisfy ‖Sv − λv‖ ≤ `tol`·λ."""

    target: ComponentTarget
    tol: float
    seed: int
    precision: Precision = FLOAT64_PRECISION
    thread_count: int = 1
    alternative_seconds: float = math.inf
    """The time of the plan that would replace an iterative one after SLOW_CONVERGENCE."""
    rounding: RoundingSteps | None = None
    """The quantization steps of the products, if `precision` is quantized."""
    use_idle_core: Callable[[], AbstractContextManager[None]] = nullcontext
    """Returns the context of a long LAPACK call, which releases the GIL and may use one core."""

    def tighten_for_sample_basis(self) -> SolverRequest:
        """Return it with a smaller `tol`: mapping vectors of AAᵀ to AᵀA can enlarge a residual."""
        return replace(self, tol=0.8 * self.tol)

    def can_resolve(self, values: Array, vectors: Array, diagonal: Array) -> bool:
        """Return True if products in `precision` give the D×M `vectors` within `tol`."""
        return self.precision.can_resolve(values, vectors, diagonal, self.tol, self.rounding)


@dataclass(frozen=True, eq=False)
class Spectrum:
    """The M leading eigenpairs of AᵀA or AAᵀ, largest first."""

    values: Array
    vectors: Array
    """Orthonormal columns."""
    next_values: Array
    """The following eigenvalues, as far as they are known. The last is an estimate."""
    floors: Array
    """The rounding error of each value. A value below half of it is exactly 0."""
    weak_fraction: float = WEAK_FRACTION
    """Below this fraction of λ₁, an eigenpair of small features may be unresolved."""
    scree: tuple[float, ...] = ()
    """The eigenvalues from λ₁ on, if the solver found more than M. They are only plotted."""

    def with_scree(self, values: Array, precision: Precision) -> Spectrum:
        """Return a copy whose `scree` has those `values` that exceed `precision`'s rounding."""
        values = values[: len(self.values) + SCREE_EXTRA_COUNT]
        fraction = _LOW_PRECISION_SCREE_FRACTION if precision.fallback else WEAK_FRACTION
        return replace(self, scree=tuple(values[values > self.values[0] * fraction].tolist()))


def compute_uniform_floors(values: Array) -> Array:
    """Return `Spectrum.floors` for a solver whose errors are all relative to `values[0]`."""
    return np.full(len(values), RANK_FLOOR * max(float(values[0]), 0.0))


def zero_unresolved(values: Array, floors: Array) -> Array:
    return np.where(is_resolved(values, floors), values, 0.0)


def select_spectrum(
    values: Array,
    vectors: Array,
    target: ComponentTarget,
    trace: float,
    floors: Array | None = None,
) -> Spectrum:
    """Return those of the leading eigenpairs that `target` selects, given the matrix's `trace`."""
    floors = compute_uniform_floors(values) if floors is None else floors
    values = zero_unresolved(values, floors)
    count = target.choose_count(values, trace)
    next_values = values[count : target.count_required(values, trace) + 1]
    return Spectrum(values[:count], vectors[:, :count], next_values, floors[:count])
