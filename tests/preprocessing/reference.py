"""Every preprocessing option in dense float64 NumPy, as docs/preprocessing.md defines it.

It shares no code with the package. Missing values are NaN.
"""

from dataclasses import dataclass, replace

import numpy as np

DISPERSION_BIN_COUNT = 20
TIE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Samples:
    """A matrix of `values`, with a weight, a group and covariates for each row."""

    values: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    covariates: np.ndarray

    def __getitem__(self, rows):
        return Samples(*(array[rows] for array in vars(self).values()))


def divide_or_zero(numerator, denominator):
    return numerator / np.where(denominator == 0, np.inf, denominator)


def compute_degrees_of_freedom(weights):
    is_integer = (weights == weights.round()).all()
    return weights.sum() - (1 if is_integer else weights @ weights / weights.sum())


def compute_observed_mean(values, weights):
    return weights @ np.nan_to_num(values) / (weights @ ~np.isnan(values))


def compute_weighted_median(values, weights):
    """Return the mean of the lower and upper medians."""
    order = values.argsort()
    cumulative = weights[order].cumsum()
    indices = [cumulative.searchsorted(cumulative[-1] / 2, side) for side in ("left", "right")]
    return values[order][indices].mean()


def compute_dispersion_scores(log_values, weights, tie_breaker):
    """Return scanpy's `dispersions_norm` for `flavor="seurat"`, with -inf for a constant column.

    A feature that is alone in its bin scores dispersion / dispersion. Where that is 0 / 0 up to
    rounding, the mask `tie_breaker` decides.
    """
    values = np.expm1(log_values)
    mean = compute_observed_mean(values, weights)
    variance = compute_observed_mean((values - mean) ** 2, weights)
    variance *= weights.sum() / compute_degrees_of_freedom(weights)
    varies = np.nanmax(values, axis=0) > np.nanmin(values, axis=0)
    log_mean = np.log1p(mean)
    edges = np.linspace(log_mean.min(), log_mean.max(), DISPERSION_BIN_COUNT + 1)
    bins = np.digitize(log_mean, edges[1:-1], right=True)
    scores = np.full(len(mean), -np.inf)
    for index in np.unique(bins[varies]):
        members = varies & (bins == index)
        dispersions = np.log(variance[members] / mean[members])
        if members.sum() > 1:
            scores[members] = (dispersions - dispersions.mean()) / dispersions.std(ddof=1)
        elif abs(dispersions[0]) > TIE_TOLERANCE or tie_breaker[members][0]:
            scores[members] = 1
    return scores


def select_variable_features(scores, count, tie_breaker):
    """Mask the `count` highest `scores`. The mask `tie_breaker` decides ties with the last one.

    Every bin of two features has the scores ±√½, so rounding decides such ties in scanpy too.
    """
    threshold = np.sort(scores[np.isfinite(scores)])[::-1][:count][-1]
    is_tied = abs(scores - threshold) <= TIE_TOLERANCE
    selected = np.where(is_tied, tie_breaker, scores > threshold)
    assert selected.sum() >= min(count, np.isfinite(scores).sum())
    return selected


class ReferencePreprocessor:
    """The steps that `options` request, fitted to `samples`.

    `matrix` is the preprocessed training data, whose rows have `weights`. The mask
    `tie_breaker` is passed to `select_variable_features`.
    """

    def __init__(self, samples, options, tie_breaker):
        self.options = options
        samples = self._drop_missing(samples[samples.weights > 0])
        self.target_total = options.get("normalize_total")
        if self.target_total == "median":
            totals = np.nansum(samples.values, axis=1)
            self.target_total = compute_weighted_median(
                totals[totals > 0], samples.weights[totals > 0]
            )
        samples = self._select_variable_features(samples, tie_breaker)
        values, self.weights = self._normalize(samples.values)[:, self.features], samples.weights
        self.degrees_of_freedom = compute_degrees_of_freedom(self.weights)
        self.feature_totals = self.weights @ np.nan_to_num(values)
        values = divide_or_zero(values, self._compute_poisson_divisor(values))
        self._fit_effects(replace(samples, values=values))
        self._fit_scaling(values - self._predict_effects(samples), values)
        self.matrix = self.preprocess(samples, "mean")

    def _normalize(self, values):
        if self.target_total is not None:
            totals = np.nansum(values, axis=1, keepdims=True)
            values = divide_or_zero(values * self.target_total, totals)
        if self.options.get("normalize_l2"):
            values = divide_or_zero(values, np.sqrt(np.nansum(values**2, axis=1, keepdims=True)))
        return np.log1p(values) if self.options.get("log1p") else values

    def _drop_missing(self, samples):
        """Set the mask `features`, and return the samples that the missing values leave."""
        is_missing, policy = np.isnan(samples.values), self.options.get("missing")
        self.features = self.options.get("select_features", True) & ~is_missing.all(axis=0)
        rows = ~is_missing[:, self.features].all(axis=1)
        if policy == "drop-samples":
            rows = ~is_missing[:, self.features].any(axis=1)
        if policy == "drop-features":
            self.features &= ~is_missing[rows].any(axis=0)
        return samples[rows]

    def _select_variable_features(self, samples, tie_breaker):
        """Restrict the mask `features`, and return the samples that have a value in one of them."""
        if count := self.options.get("highly_variable"):
            values = self._normalize(samples.values)[:, self.features]
            self.features[self.features.copy()] = select_variable_features(
                compute_dispersion_scores(values, samples.weights, tie_breaker[self.features]),
                count,
                tie_breaker[self.features],
            )
        return samples[~np.isnan(samples.values[:, self.features]).all(axis=1)]

    def _compute_poisson_divisor(self, values, policy=None):
        if self.options.get("scale_by") != "poisson":
            return np.ones_like(values)
        totals = np.nansum(values, axis=1)
        if policy == "least-squares":
            observed_fraction = ~np.isnan(values) @ self.feature_totals / self.feature_totals.sum()
            totals = divide_or_zero(totals, observed_fraction)
        return np.sqrt(np.outer(totals, self.feature_totals))

    def _build_design(self, samples):
        """Return group indicators, and covariates that are centered within each group."""
        indicators = samples.groups[:, None] == self.group_labels
        return np.column_stack([indicators, samples.covariates - indicators @ self.covariate_means])

    def _fit_effects(self, samples):
        """Regress each feature's observed values. With no options, the only term is the mean."""
        self.group_labels = np.unique(samples.groups)
        group_weights = (self.group_labels[:, None] == samples.groups) * samples.weights
        self.covariate_means = group_weights @ samples.covariates
        self.covariate_means /= group_weights.sum(axis=1, keepdims=True)
        design, roots = self._build_design(samples), np.sqrt(samples.weights)
        self.coefficients = np.empty((design.shape[1], samples.values.shape[1]))
        for index, column in enumerate(samples.values.T):
            observed = ~np.isnan(column)
            self.coefficients[:, index] = np.linalg.lstsq(
                (design * roots[:, None])[observed], (column * roots)[observed]
            )[0]
            unobserved_groups = np.flatnonzero(group_weights @ observed == 0)
            self.coefficients[unobserved_groups, index] = compute_observed_mean(
                column, samples.weights
            )

    def _predict_effects(self, samples):
        return self._build_design(samples) @ self.coefficients

    def _fit_scaling(self, residuals, values):
        residuals = np.nan_to_num(residuals)
        self.std = np.sqrt(self.weights @ residuals**2 / self.degrees_of_freedom)
        self.std[self.std < 1e-12 * np.nanmax(abs(values), axis=0)] = 0
        self.divisor = np.ones_like(self.std)
        if self.options.get("scale") or self.options.get("scale_by") == "std":
            self.divisor = self.std
        if self.options.get("scale_by") == "binomial":
            frequency = compute_observed_mean(values, self.weights) / 2
            self.divisor = np.sqrt(
                2 * frequency * (1 - frequency) * (np.nanmin(values, axis=0) < 2)
            )
        self.clipped_mean = 0
        if self.options.get("center", True):
            self.clipped_mean = compute_observed_mean(self._scale_and_clip(residuals), self.weights)
        multiplier = self.options.get("feature_multiplier", np.ones(len(self.features)))
        self.multiplier = multiplier[self.features]

    def _scale_and_clip(self, values):
        limit = self.options.get("clip", np.inf)
        return divide_or_zero(values, self.divisor).clip(-limit, limit)

    def preprocess(self, samples, policy):
        """Preprocess the selected features of `samples`. Only `policy="mean"` fills NaN."""
        values = self._normalize(samples.values)[:, self.features]
        values = divide_or_zero(values, self._compute_poisson_divisor(values, policy))
        effects = self._predict_effects(samples)
        if policy == "mean":
            is_missing = np.isnan(values)
            values = np.where(is_missing & ~is_missing.all(axis=1, keepdims=True), effects, values)
        if self.options.get("center", True):
            values = values - effects
        return (self._scale_and_clip(values) - self.clipped_mean) * self.multiplier

    def project(self, samples, components, policy):
        """Return the unwhitened scores of `samples`, and each one's squared error.

        `components` has a column for each selected feature. A row that is left out has NaN.
        """
        values = self.preprocess(samples, policy)
        scores = values @ components.T
        if policy == "least-squares":
            for index, row in enumerate(values):
                if (observed := ~np.isnan(row)).any():
                    scores[index] = np.linalg.lstsq(components.T[observed], row[observed])[0]
        errors = np.nansum((values - scores @ components) ** 2, axis=1)
        return scores, np.where(np.isnan(scores[:, 0]), np.nan, errors)

    def reconstruct(self, samples, scores, components, policy):
        """Return all features for the unwhitened `scores` of `samples`, with NaN if left out."""
        values = (scores @ components / self.multiplier + self.clipped_mean) * self.divisor
        if self.options.get("center", True):
            values += self._predict_effects(samples)
        normalized = self._normalize(samples.values)[:, self.features]
        values *= self._compute_poisson_divisor(normalized, policy)
        result = np.full(samples.values.shape, np.nan)
        result[:, self.features] = np.expm1(values) if self.options.get("log1p") else values
        return result
