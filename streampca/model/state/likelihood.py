"""Probabilistic PCA (Tipping and Bishop, 1999): the components, plus isotropic noise."""

import math
from dataclasses import replace

import numpy as np

from streampca.basics import Array
from streampca.errors import OptionError
from streampca.model.state.fit import Fit


def compute_noise_variance(fit: Fit) -> float:
    """Return σ², the mean of the min(N, D) − M discarded variances, as scikit-learn does."""
    discarded_count = min(fit.n_samples, fit.projection.pipeline.features.size) - fit.n_components
    discarded_variance = max(0.0, fit.variance_sum - float(fit.explained_variance.sum()))
    return discarded_variance / discarded_count if discarded_count > 0 else 0.0


def _compute_signal_variances(fit: Fit, noise_variance: float) -> Array:
    """Return max(λ − σ², 0) for each component."""
    return (fit.explained_variance - noise_variance).clip(0)


def compute_covariance(fit: Fit, noise_variance: float) -> Array:
    """Return the D×D covariance Vᵀ diag(λ − σ²) V + σ²I."""
    components = fit.components
    return np.asarray(
        (components.T * _compute_signal_variances(fit, noise_variance)) @ components
        + noise_variance * np.eye(fit.n_features)
    )


def rotate_to_principal_axes(fit: Fit, noise_variance: float) -> Fit:
    """Return a fit with the same covariance and orthonormal components, for the likelihood."""
    signal_stds = np.sqrt(_compute_signal_variances(fit, noise_variance))
    loadings = fit.projection.components * signal_stds[:, None]
    _, singular_values, axes = np.linalg.svd(loadings, full_matrices=False)
    projection = replace(
        fit.projection,
        components=axes,
        variances=singular_values**2 + noise_variance,
        floors=np.zeros(len(axes)),
    )
    return replace(fit, projection=projection)


def compute_log_likelihood(fit: Fit, noise_variance: float, diagnostics: Array) -> Array:
    """Return each sample's log-likelihood: −(T² + e/σ² + log det(2πC)) / 2.

    The last two columns of `diagnostics` are the reconstruction error e and Hotelling's T².
    """
    feature_count = fit.projection.pipeline.features.size
    noise_rank = feature_count - fit.n_components
    if (noise_rank and noise_variance == 0) or not fit.explained_variance.all():
        return np.full(len(diagnostics), -np.inf)  # the covariance is singular
    residual_term = 0
    if noise_rank:
        residual_term = diagnostics[:, -2] / noise_variance + noise_rank * np.log(noise_variance)
    log_normalizer = feature_count * np.log(2 * np.pi) + np.log(fit.explained_variance).sum()
    return np.asarray(-(diagnostics[:, -1] + residual_term + log_normalizer) / 2)


def _sum_logs(differences: Array) -> float:
    """Return Σ log(`differences`), with an exact tie as the smallest normal float64."""
    return float(np.log(np.maximum(differences, np.finfo(float).tiny)).sum())


def choose_mle_count(fit: Fit) -> int:
    """Return the M in 1, …, D − 1 with the greatest evidence. `fit` must have all components.

    The evidence is Laplace's approximation: equation 30 of Minka, "Automatic choice of
    dimensionality for PCA" (MIT Media Lab report 514, 2000).
    """
    d = fit.projection.pipeline.features.size
    if fit.n_samples < d:
        raise OptionError(
            f"n_components mle needs at least as many samples as features, but there are "
            f"{fit.n_samples} samples of {d} features. Choose elbow, a count or a fraction."
        )
    rank = int(np.count_nonzero(fit.explained_variance))
    if rank < d or d == 1:  # without residual noise, the evidence is unbounded
        return max(rank, 1)
    n = fit.sample_count.weight if fit.sample_count.whole else fit.n_samples
    values = fit.explained_variance / fit.explained_variance[0]
    evidence, log_prior, log_differences = [], 0.0, 0.0
    for count in range(1, d):
        leading, trailing = values[:count], values[count:]
        noise_variance, parameters = trailing.mean(), d * count - count * (count + 1) / 2
        half_dimension = (d - count + 1) / 2
        log_prior += math.lgamma(half_dimension) - half_dimension * math.log(math.pi) - math.log(2)
        # The terms of the Hessian's determinant that do not depend on the noise accumulate.
        log_differences += _sum_logs(leading[-1] - trailing)
        log_differences += _sum_logs(1 / leading[-1] - 1 / leading[:-1])
        log_hessian = (
            log_differences
            + len(trailing) * _sum_logs(1 / noise_variance - 1 / leading)
            + parameters * math.log(n)
        )
        log_peak = -n / 2 * (_sum_logs(leading) + len(trailing) * math.log(noise_variance))
        log_width = (parameters + count) * math.log(2 * math.pi) - log_hessian - count * math.log(n)
        evidence.append(log_prior + log_peak + log_width / 2)
    return int(np.argmax(evidence)) + 1
