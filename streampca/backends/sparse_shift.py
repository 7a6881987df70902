"""Subtract a shift from each column of a sparse matrix accurately, with bounded fill-in.

An implicit shift m, held as a low-rank term, causes a rounding error of about εm in each entry.
That matters only where a stored value is so close to m that the two cancel. An unstored entry
deviates by m itself, so it dominates the error of one entry whose shift is no larger.

For a row or column with c stored values, m is therefore subtracted explicitly from the c entries
where it is largest. The other shifts sum to no more than those of the unstored entries, and can
stay implicit. Each c is rounded up to a power of two. That keeps the rank of the implicit part
below log₂ of the vector's length, and the fill-in below twice the number of stored values.

A *fill pattern* is (columns, fill_counts): row i is shifted explicitly in columns[:fill_counts[i]].
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from streampca.basics import COLUMNS, ROWS, Array
from streampca.blocks.entries import SparseMatrix, get_major_axis, replace_values


class RankOneTerm(NamedTuple):
    """The matrix outer(left, right)."""

    left: Array
    right: Array


def _count_stored_values(matrix: SparseMatrix, axis: int) -> Array:
    """Return the number of stored values in each row, or each column."""
    if axis == get_major_axis(matrix):
        return np.asarray(np.diff(matrix.indptr))
    return np.bincount(matrix.indices, minlength=matrix.shape[axis])


def _round_up_counts(counts: Array, max_count: int) -> Array:
    """Round nonzero `counts` up to a power of two, or to `max_count` if at least half of it."""
    powers = 2 ** np.ceil(np.log2(counts.clip(1))).astype(np.int64)
    return np.where(2 * counts >= max_count, max_count, np.where(counts > 0, powers, 0))


def _choose_fill_pattern(
    matrix: SparseMatrix, shift: Array, weights: Array | None, factor: Array | None
) -> tuple[Array, Array]:
    row_count, columns = matrix.shape[0], np.flatnonzero(shift)
    if row_count * len(columns) <= 2 * matrix.nnz:  # the usual case: all shifts can be explicit
        return columns, np.full(row_count, len(columns))
    column_counts = _count_stored_values(matrix, COLUMNS)[columns]
    if weights is not None:
        # Fill each column in the rows of largest weight, so that its weighted sums are accurate.
        order = np.argsort(-column_counts, kind="stable")
        filled_row_counts = _round_up_counts(column_counts[order], row_count)
        fill_counts = np.empty(row_count, np.int64)
        counts_by_rank = np.searchsorted(-filled_row_counts, -np.arange(row_count))
        fill_counts[np.argsort(-weights, kind="stable")] = counts_by_rank
        return columns[order], fill_counts
    # Fill each row in the columns of largest shift, so that its scores are accurate. A column that
    # is at least half full is filled in every row.
    magnitudes = np.abs(shift if factor is None else shift * factor)
    is_full = 2 * column_counts >= row_count
    others = columns[~is_full]
    others = others[np.argsort(-magnitudes[others], kind="stable")]
    fill_counts = _round_up_counts(_count_stored_values(matrix[:, others], ROWS), len(others))
    return np.append(columns[is_full], others), is_full.sum() + fill_counts


def _build_explicit_shift(
    shift: Array, columns: Array, fill_counts: Array, like: SparseMatrix
) -> SparseMatrix:
    """Return a matrix in the shape and format of `like` that holds `shift` in a fill pattern."""
    index_dtype = np.int32 if max(fill_counts.sum(), *like.shape) < 2**31 else np.int64
    indptr = np.append(0, fill_counts.cumsum()).astype(index_dtype)
    indices_by_count: dict[int, Array] = {
        count: np.sort(columns[:count]).astype(index_dtype) for count in np.unique(fill_counts)
    }
    if len(indices_by_count) == 1:
        (row_indices,) = indices_by_count.values()
        values = np.tile(shift[row_indices], len(fill_counts))
        indices = np.tile(row_indices, len(fill_counts))
    else:
        indices = np.concatenate([indices_by_count[count] for count in fill_counts])
        values = shift[indices]
    return scipy.sparse.csr_array((values, indices, indptr), shape=like.shape).asformat(like.format)


def shift_columns(
    matrix: SparseMatrix, shift: Array, weights: Array | None, factor: Array | None = None
) -> tuple[SparseMatrix, list[RankOneTerm]]:
    """Return a sparse B and rank-one terms Tₖ on disjoint rows, with matrix − shift = B − Σ Tₖ.

    `shift` has a value for each column. The caller will multiply the rows by √`weights` and the
    columns by `factor`, which decides the entries that need an explicit shift.
    """
    if not shift.any():
        return matrix, []
    columns, fill_counts = _choose_fill_pattern(matrix, shift, weights, factor)
    terms = []
    for count in np.unique(fill_counts[fill_counts < len(columns)]):
        implicit_shift = np.zeros_like(shift)
        implicit_shift[columns[count:]] = shift[columns[count:]]
        terms.append(RankOneTerm((fill_counts == count).astype(float), implicit_shift))
    widened = replace_values(matrix, matrix.data.astype(float, copy=False))
    return widened - _build_explicit_shift(shift, columns, fill_counts, matrix), terms
