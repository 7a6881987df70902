"""Reference PCA by a dense SVD in float64 or better. It shares no code with the package."""

import numpy as np
import scipy.linalg
import scipy.sparse


def center_columns(x, weights=None):
    x = np.array(x, np.longdouble)
    x -= x[0].copy()
    x -= np.average(x, axis=0, weights=weights)
    return np.asarray(x, float)


def preprocess(
    x, *, center=True, scale=False, clip=None, normalize_total=None, log1p=False,
    normalize_l2=False, select_features=None, feature_multiplier=None, **_,
):  # fmt: skip
    """Return the matrix whose SVD is the PCA of `x`. Unselected features become zeros."""
    x = np.asarray(x.toarray() if scipy.sparse.issparse(x) else x, float).reshape(x.shape[0], -1)
    if normalize_total is not None:
        totals = x.sum(axis=1, keepdims=True)
        target_total = (
            np.median(totals[totals > 0]) if normalize_total == "median" else normalize_total
        )
        x = x * (target_total / np.where(totals, totals, target_total))
    if normalize_l2:
        norms = np.hypot.reduce(x, axis=1, keepdims=True, initial=0)
        x = x / np.where(norms, norms, 1)
    if log1p:
        x = np.log1p(x)
    if select_features is not None:
        x = np.where(select_features, x, 0)
    deviations = center_columns(x)
    x = deviations if center else x
    if scale:
        std = deviations.std(axis=0, ddof=1)
        x = np.divide(x, std, np.zeros_like(x), where=std > 0)
    if clip is not None:
        x = center_columns(x.clip(-clip, clip)) if center else x.clip(-clip, clip)
    return x if feature_multiplier is None else x * feature_multiplier


def compute_regression_residuals(x, center_by=None, regress_out=(), weights=None):
    """Return each feature's least-squares residuals on its observed values, and 0 where NaN."""
    groups = np.zeros(len(x)) if center_by is None else np.asarray(center_by)
    covariates = [np.asarray(c, float) - np.mean(c) for c in regress_out]
    design = np.column_stack([groups[:, None] == np.unique(groups), *covariates]).astype(float)
    sqrt_weights, residuals = (
        np.sqrt(np.ones(len(x)) if weights is None else weights),
        np.zeros(x.shape),
    )
    for values, out in zip(np.asarray(x, float).T, residuals.T, strict=True):
        is_observed = ~np.isnan(values)
        values, observed_design = values[is_observed] - values[is_observed][:1], design[is_observed]
        coefficients = np.linalg.lstsq(
            observed_design * sqrt_weights[is_observed, None], values * sqrt_weights[is_observed]
        )[0]
        if abs(residual := values - observed_design @ coefficients).max(initial=0) > 1e-13 * abs(
            values
        ).max(initial=0):
            out[is_observed] = residual
    return residuals


def compute_svd_variances(a):
    a = np.asarray(a)
    tall = a if len(a) >= a.shape[1] else a.T
    if (block_count := len(tall) // max(2000, 10 * tall.shape[1])) > 1:
        # The blocks' R factors have the same singular values, and each block fits in the cache.
        tall = np.vstack([np.linalg.qr(block, "r") for block in np.array_split(tall, block_count)])
    return np.linalg.svd(tall, compute_uv=False) ** 2 / (len(a) - 1)


def compute_graded_variances(a):
    """Return the variances of `a` by Jacobi SVD, whose accuracy ignores column scaling."""
    tall = (
        a if len(a) >= a.shape[1] else np.vstack([a, np.zeros((a.shape[1] - len(a), a.shape[1]))])
    )
    values, _, _, work, *_ = scipy.linalg.lapack.dgejsv(tall, joba=0, jobu=3, jobv=3, jobr=0)
    return (values * work[0] / work[1]) ** 2 / (len(a) - 1)


def assert_matches_svd(model, a, tol=1e-3, values_tol=1e-5):
    """Check the residuals, variances, orthonormality and signs of `model` against matrix `a`."""
    values, vectors, expected = (
        model.explained_variance,
        model.components.T,
        compute_svd_variances(a),
    )
    floor = 1e-12 * expected[0]
    residuals = np.hypot.reduce(a.T @ (a @ vectors) / (len(a) - 1) - vectors * values, initial=0)
    assert (residuals <= tol * values + floor).all(), residuals / (tol * values + floor)
    np.testing.assert_allclose(
        values, expected[: len(values)], rtol=min(tol, values_tol), atol=floor
    )
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-6)
    if expected[0] > 0:
        np.testing.assert_allclose(
            model.explained_variance_ratio, values / expected.sum(), rtol=1e-5
        )
    magnitudes = np.abs(vectors)
    first_largest = (magnitudes >= 0.999 * magnitudes.max(axis=0)).argmax(axis=0)
    assert (vectors[first_largest, np.arange(len(values))] > 0).all()


def make_factor_data(n, d, spectrum=None, *, seed=0, offset=3.0, noise=0.01):
    """Return (n, d) samples with variances `spectrum` (default 1/i) along random directions."""
    rng = np.random.default_rng(seed)
    spectrum = 1 / np.arange(1, min(n, d, 40) + 1) if spectrum is None else np.asarray(spectrum)
    basis = np.linalg.qr(rng.standard_normal((d, len(spectrum))))[0]
    signal = rng.standard_normal((n, len(spectrum))) * np.sqrt(spectrum) @ basis.T
    return signal + noise * rng.standard_normal((n, d)) + offset * rng.uniform(0.5, 1, d)


def make_exact_spectrum(n, d, spectrum, seed=0):
    """Return (n, d) samples whose principal variances are exactly `spectrum`."""
    rng = np.random.default_rng(seed)
    left = np.linalg.qr(center_columns(rng.standard_normal((n, len(spectrum)))))[0]
    right = np.linalg.qr(rng.standard_normal((d, len(spectrum))))[0]
    return left * np.sqrt(np.multiply(spectrum, n - 1)) @ right.T


def make_counts(n, d, seed=0, depth=0.3):
    rng = np.random.default_rng(seed)
    rates = np.exp(0.5 * rng.standard_normal((n, 4)) @ rng.standard_normal((4, d)) * [0.7])
    return rng.poisson(depth * rates * rng.lognormal(0, 1, d)).astype("f4")
