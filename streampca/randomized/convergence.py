"""Predict the products that block Krylov will need, from the Ritz values of its first steps."""

import math

import numpy as np

from streampca.basics import Array, ceil_div
from streampca.randomized.probes import EXTRA_PROBE_COUNT
from streampca.solvers.component_count import ComponentTarget

# The `planner` benchmark suite calibrated these three.
_CALIBRATED_TOL = 1e-3
_LOG_REDUCTIONS = (10, 8)  # pass count × convergence rate, as seen after two steps and after three
_FLAT_SPECTRUM_PASS_COUNT = 20


def choose_block_size(component_count: int, size: int) -> int:
    """Return the block size. Oversampling speeds convergence, and BLAS favors multiples of 8."""
    oversampling = max(EXTRA_PROBE_COUNT, component_count // 5)
    return min(size, 8 * ceil_div(component_count + oversampling, 8))


def estimate_convergence_rate(values: Array, component_count: int, block_size: int) -> float:
    """Return r such that each pass divides the last component's residual by about exp(r).

    r = 2·asinh √((θ_M − θ_b) / (θ_b − θ_min)) for the Ritz `values` θ. It is the growth at θ_M of
    a Chebyshev polynomial that is bounded on [θ_min, θ_b].
    """
    last, edge, minimum = map(float, values[[component_count - 1, block_size - 1, -1]])
    width = max(edge - minimum, np.finfo(float).eps * last, np.finfo(float).tiny)
    return 2 * math.asinh(math.sqrt(max(last - edge, 0.0) / width))


def estimate_product_count(
    values: Array, block_sizes: list[int], target: ComponentTarget, trace: float, tol: float
) -> float:
    """Return the matrix-vector products of a whole iteration from a random start.

    `values` are the Ritz values after two or more steps with these `block_sizes`, on the data or
    on a subsample, whose matrix has this `trace`.
    """
    known_count = min(block_sizes[-1], len(values) // 2)
    count = target.count_required(values[:known_count], trace)
    if count > known_count:  # a PVE target, which later values reach no sooner than at this rate
        shortfall = float(target.n_components) * trace - float(values[:known_count].sum())
        extra_count = math.ceil(shortfall / max(values[known_count - 1], 1e-300))
        count = min(target.max_count, known_count + extra_count)
    block_size = choose_block_size(max(count, target.initial_count), target.max_count)
    block_size = max(block_sizes[-1], block_size)
    pass_count, known_count = float(_FLAT_SPECTRUM_PASS_COUNT), min(block_size, known_count)
    if count < known_count and (rate := estimate_convergence_rate(values, count, known_count)):
        log_reduction = _LOG_REDUCTIONS[len(block_sizes) > 2] + math.log(_CALIBRATED_TOL / tol)
        pass_count = min(pass_count, log_reduction / rate)
    return pass_count * block_size
