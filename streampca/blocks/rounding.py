"""Rounding error: the float64 resolution of an eigenvalue, and the steps of int16 quantization."""

from dataclasses import dataclass

import numpy as np

from streampca.basics import Array

RANK_FLOOR = 1e-12
"""An eigenvalue's rounding error, relative to the variance of the features that it loads on."""


def is_resolved(eigenvalues: Array, floors: Array) -> Array:
    """Return a mask of the `eigenvalues` that float64 can distinguish from 0.

    `floors` bounds the rounding error of each eigenpair. Half of it is reserved for the vector.
    """
    return eigenvalues > floors / 2


@dataclass(frozen=True, eq=False)
class RoundingSteps:
    """The quantization steps of the factors of PᵀP or Pᵀ(PQ), for data P and a thin matrix Q."""

    data_steps: Array
    """The largest step in each column of P, which is a row of the product."""
    product_step_squares: Array | float = 0.0
    """The largest squared step of Pq, for each column q of Q or for each eigenvector q."""


def merge_rounding_steps(
    first: RoundingSteps | None, second: RoundingSteps | None
) -> RoundingSteps | None:
    """Return the elementwise maximum of the steps. None means that nothing was quantized."""
    if first is None or second is None:
        return first or second
    return RoundingSteps(
        np.maximum(first.data_steps, second.data_steps),
        np.maximum(first.product_step_squares, second.product_step_squares),
    )
