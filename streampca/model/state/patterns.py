"""Compute regression and correlation maps, and the sampling error of the variances.

The analyzed values are a = factor × (x − mean). A component (λ, v) of their covariance S has
cov(a, score / √λ) = Sv / √λ = v√λ, so neither map needs the data again.
"""

import numpy as np

from streampca.basics import Array
from streampca.model.state.fit import Fit


def has_input_units(fit: Fit) -> bool:
    """Return True if the centered values are still in the input's units."""
    return fit.projection.pipeline.preserves_units


def _divide_or_nan(values: Array, divisors: Array) -> Array:
    return np.asarray(
        np.divide(values, divisors, np.full(values.shape, np.nan), where=divisors != 0)
    )


def compute_regression(fit: Fit, components: int | slice = slice(None)) -> Array:
    """Return each selected feature's change for one standard deviation of the scores.

    `components` indexes the maps. A feature with a multiplier of 0 is not in the model, and is NaN.
    """
    projection = fit.projection
    maps = projection.components[components] * np.sqrt(projection.variances[components])[..., None]
    if projection.factor is None:
        return np.asarray(maps)
    maps = _divide_or_nan(maps, projection.factor)
    if fit.history.options["center"]:  # scaling gives a constant feature a factor of 0 too
        maps[..., projection.std == 0] = 0
    if fit.multiplier is not None:
        maps[..., fit.multiplier == 0] = np.nan
    return np.asarray(maps)


def compute_correlation(fit: Fit) -> Array:
    """Return each selected feature's correlation with the scores, or NaN if either is constant."""
    projection, options = fit.projection, fit.history.options
    if fit.analyzed_std is not None:
        factor = projection.factor
        std = fit.analyzed_std if factor is None else _divide_or_nan(fit.analyzed_std, factor)
    elif options["center"] and options["clip"] is None:
        std = projection.std
    else:  # unknown, because the fit did not record `analyzed_std`
        std = np.full_like(projection.std, np.nan)
    maps = _divide_or_nan(compute_regression(fit), np.abs(std))
    maps[projection.variances == 0] = np.nan
    return maps.clip(-1, 1, out=maps)


def compute_relative_sampling_error(fit: Fit) -> float:
    """Return √(2/N), by the rule of North et al. (1982), which assumes independent samples."""
    counts = fit.sample_count
    effective_count = counts.weight if counts.whole else counts.weight**2 / counts.weight_squares
    return float(np.sqrt(2 / effective_count))
