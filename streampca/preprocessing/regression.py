"""Regress each feature on group indicators and covariates, from weighted sums.

For the design matrix Z and the sample weights W, each feature x solves ZᵀWZ β = ZᵀWx over its
observed samples. Subtracting each group's mean from the covariates makes them orthogonal to the
indicators (the Frisch-Waugh-Lovell theorem), so only a small system remains for any group count.
"""

from dataclasses import dataclass, replace

import numpy as np

from streampca.basics import Array, split_range
from streampca.blocks.design import DesignMatrix, Terms
from streampca.errors import OptionError
from streampca.options.spelling import format_option

_MIN_INDEPENDENT_FRACTION = 1e-7  # of a covariate's norm, that the earlier terms do not explain
_MIN_OBSERVED_FRACTION = 1e-10  # of a weight; a smaller one is rounding error
_BATCH_VALUE_COUNT = 1 << 18


def _create_collinear_error(terms: Terms, index: int) -> OptionError:
    names = [name or f"vector {number}" for number, name in enumerate(terms.regress_out, 1)]
    earlier_terms = names[:index]
    if terms.center_by is not None:
        option_text = format_option("center_by", *filter(None, [terms.center_by]))
        earlier_terms.insert(0, f"the groups of {option_text}")
    collinear = f", or is collinear with {' and '.join(earlier_terms)}" if earlier_terms else ""
    return OptionError(
        f"In {format_option('regress_out')}, {names[index]} is constant{collinear}, so it has no "
        "effect of its own to subtract. Remove it."
    )


@dataclass(frozen=True, eq=False)
class Basis:
    """A design whose covariates are orthonormal, and sum to zero in each group.

    They are (covariates − `mean` − `group_means`[group]) @ `rotation`.
    """

    design: DesignMatrix
    mean: Array
    group_means: Array
    rotation: Array

    @classmethod
    def from_design(cls, design: DesignMatrix, weights: Array | None) -> Basis:
        """Orthonormalize `design`. Raise `OptionError` if it is saturated or collinear."""
        terms, groups = design.terms, design.groups
        (sample_count, covariate_count), group_count = design.covariates.shape, len(terms.groups)
        if terms.count >= sample_count and terms.count > 1:
            raise OptionError(
                f"{group_count:,} group(s) and {covariate_count} covariate(s) fit all "
                f"{sample_count:,} samples exactly, and leave no variance. Choose fewer, larger "
                f"groups with {format_option('center_by')}, or fewer vectors with "
                f"{format_option('regress_out')}."
            )
        if not covariate_count:
            return cls(design, np.empty(0), np.empty((group_count, 0)), np.empty((0, 0)))
        weights = np.ones(sample_count) if weights is None else weights
        origin = design.covariates[0]
        mean = origin + np.average(design.covariates - origin, axis=0, weights=weights)
        centered = design.covariates - mean
        norms = np.sqrt(weights @ np.square(centered))
        sums = [np.bincount(groups, weights * column, group_count) for column in centered.T]
        group_means = (sums / np.bincount(groups, weights, group_count)).T
        centered -= group_means[groups]
        triangle = np.linalg.qr(centered * np.sqrt(weights)[:, None], mode="r")
        if (is_collinear := np.abs(triangle.diagonal()) <= _MIN_INDEPENDENT_FRACTION * norms).any():
            raise _create_collinear_error(terms, int(is_collinear.argmax()))
        rotation = np.linalg.inv(triangle)
        return cls(replace(design, covariates=centered @ rotation), mean, group_means, rotation)


def add_value_sums(out: Array, design: DesignMatrix, weights: Array, values: Array) -> None:
    """Add ZᵀW `values` to `out`, which has a row for each group, then one for each covariate."""
    design.add_weighted_sums(out, values, weights[:, None], design.covariates * weights[:, None])


def count_products(design: DesignMatrix) -> int:
    """Return the number of entries of ZᵀWZ that `add_products` sums."""
    covariate_count = len(design.terms.regress_out)
    return len(design.terms.groups) * (1 + covariate_count) + covariate_count**2


def add_products(out: Array, design: DesignMatrix, weights: Array, mask: Array) -> None:
    """Add the entries of ZᵀWZ that can be nonzero, over the samples in each column of `mask`."""
    weighted = design.covariates * weights[:, None]
    pairs = weighted[:, :, None] * design.covariates[:, None, :]
    pairs = pairs.reshape(len(weights), weighted.shape[1] ** 2)
    design.add_weighted_sums(out, mask, np.column_stack([weights, weighted]), pairs)


def sum_all_products(design: DesignMatrix, weights: Array | None) -> Array:
    """Return the column that `add_products` gives for a mask of all samples."""
    out = np.zeros((count_products(design), 1))
    batch_size = _BATCH_VALUE_COUNT // (1 + design.covariates.shape[1]) ** 2
    for rows in split_range(len(design.groups), batch_size):
        ones = np.ones(rows.stop - rows.start)
        add_products(out, design[rows], ones if weights is None else weights[rows], ones[:, None])
    return out


def _solve_coefficients(sums: Array, products: Array, is_observed: Array) -> Array:
    """Solve the normal equations for the features in the columns of `sums`.

    `products` and `is_observed` (a row for each group) have a column for each, or one for all.
    """
    group_count, covariate_count = len(is_observed), len(sums) - len(is_observed)
    inverse = np.divide(1, products[:group_count], np.zeros(is_observed.shape), where=is_observed)
    means = sums[:group_count] * inverse
    if not covariate_count:
        return means
    scatter_start = group_count * (1 + covariate_count)
    covariate_sums = products[group_count:scatter_start].reshape(covariate_count, group_count, -1)
    scatter = products[scatter_start:].reshape(covariate_count, covariate_count, -1)
    scatter = scatter - np.einsum("pgd,qgd,gd->pqd", covariate_sums, covariate_sums, inverse)
    moments = sums[group_count:] - (covariate_sums * means).sum(axis=1)
    # The covariates are orthonormal over all samples, so the eigenvalues are observed fractions.
    eigenvalues, eigenvectors = np.linalg.eigh(scatter.transpose(2, 0, 1))
    coordinates = np.vecmat(moments.T, eigenvectors)
    coordinates /= np.where(eigenvalues > _MIN_OBSERVED_FRACTION, eigenvalues, np.inf)
    slopes = np.matvec(eigenvectors, coordinates).T
    means -= (covariate_sums * slopes[:, None]).sum(axis=0) * inverse
    return np.vstack([means, slopes])


@dataclass(frozen=True, eq=False)
class Regression:
    """The result of `fit_regression`. The last axis of each array has the features."""

    coefficients: Array
    """Each group's intercept, then the slope along each covariate of the `Basis`."""
    mean: Array
    """The weighted mean of the observed values."""
    explained_squares: Array
    """The weighted sum of squares of the fitted values, about zero."""


def fit_regression(
    design: DesignMatrix, sums: Array, all_products: Array, missing_products: Array | None
) -> Regression:
    """Regress each feature, given ZᵀWX in `sums` (terms × features).

    `missing_products` is the part of `all_products` from each feature's missing samples.
    """
    groups = slice(len(design.terms.groups))
    coefficients, mean = np.empty(sums.shape), np.empty(sums.shape[1])
    for batch in split_range(sums.shape[1], _BATCH_VALUE_COUNT // len(all_products)):
        products = all_products
        if missing_products is not None:
            products = all_products - missing_products[:, batch]
        mean[batch] = sums[groups, batch].sum(axis=0) / products[groups].sum(axis=0)
        is_observed = products[groups] > _MIN_OBSERVED_FRACTION * all_products[groups]
        solution = _solve_coefficients(sums[:, batch], products, is_observed)
        # A group in which a feature was never observed gets the feature's mean.
        solution[groups] = np.where(is_observed, solution[groups], mean[batch])
        coefficients[:, batch] = solution
    return Regression(coefficients, mean, np.einsum("kd,kd->d", coefficients, sums))
