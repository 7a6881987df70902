"""Accumulators, one-shot iterators and sketches."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from sklearn.decomposition import IncrementalPCA

import streampca
from tests.reference import (
    assert_matches_svd,
    compute_svd_variances,
    make_counts,
    make_factor_data,
    preprocess,
)

X = make_factor_data(103, 12, offset=1e7)


@pytest.mark.parametrize("block_length", [1, 10, 60])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_matrix])
def test_result_is_independent_of_block_length_and_order(block_length, convert):
    blocks = [convert(X[start : start + block_length]) for start in range(0, 103, block_length)][
        ::-1
    ]
    first, second = streampca.Accumulator(), streampca.Accumulator()
    for index, block in enumerate(blocks):
        (first, second)[index % 2].update(block)
    first.merge(pickle.loads(pickle.dumps(second))).merge(streampca.Accumulator())
    assert first.n_samples == 103
    assert_matches_svd(first.finish(4), preprocess(X), tol=1e-9)
    assert_matches_svd(first.finish(4, scale=True), preprocess(X, scale=True), tol=1e-9)
    assert_matches_svd(streampca.fit(iter(blocks), 4), preprocess(X), tol=1e-9)


def test_update_copies_weighted_rows_from_a_reused_buffer():
    x, buffer = make_counts(50, 9), np.empty(9)
    accumulator = streampca.Accumulator(log1p=True, normalize_total=10)
    for index, row in enumerate(x):
        buffer[:] = row
        accumulator.update(buffer, sample_weight=index % 3).update(x[:0])
    assert_matches_svd(
        accumulator.finish(3),
        preprocess(np.repeat(x, np.arange(50) % 3, 0), log1p=True, normalize_total=10),
    )


def test_rejected_block_leaves_accumulator_unchanged():
    accumulator, with_nan = streampca.Accumulator().update(X[:50]).update(X[50:]), X[:4].copy()
    with_nan[2, 5] = np.nan
    for block, message in [
        (with_nan, "row 2, column 5"),
        (with_nan[2:3], "column 5"),
        (X[:, :5], "shape"),
        ([["a"] * 12], "a"),
    ]:
        with pytest.raises(streampca.InputError, match=message):
            accumulator.update(block)
    assert_matches_svd(accumulator.finish(4), preprocess(X))
    with pytest.raises(streampca.OptionError, match="differently"):
        accumulator.merge(streampca.Accumulator(log1p=True).update(X))
    with pytest.raises(streampca.OptionError, match="clip"):
        streampca.Accumulator(clip=3)
    with pytest.raises(streampca.InputError, match="no samples"):
        streampca.fit(iter([]))


@pytest.mark.parametrize("missing", ["drop-samples", "drop-features"])
@pytest.mark.parametrize("block_count", [103, 7])
def test_missing_values_are_dropped_as_in_one_fit(missing, block_count):
    x = X.copy()
    x[:, 1] = x[40] = x[0, 3] = x[77, 8] = np.nan
    actual, expected = (
        streampca.fit(d, 3, missing=missing) for d in (iter(np.array_split(x, block_count)), x)
    )
    np.testing.assert_allclose(actual.components, expected.components, atol=1e-8)
    assert actual.summary()["left_out"] == expected.summary()["left_out"]


def test_sketch_error_is_bounded_and_below_incremental_pca():
    x = make_factor_data(3000, 800, 1 / np.arange(1, 201))
    blocks, exact = np.array_split(x, 15), compute_svd_variances(preprocess(x))[:10]
    model = streampca.fit(iter(blocks), 10, sketch=60)
    deficit = exact - model.explained_variance
    assert (deficit > -1e-12).all() and deficit.max() <= model.error_bound < exact[0] / 10
    reference = IncrementalPCA(10)
    for block in blocks:
        reference.partial_fit(block)
    assert deficit.max() < np.abs(exact - reference.explained_variance_).max() / 5
    assert_matches_svd(
        streampca.fit(scipy.sparse.csr_array(X), 4, sketch=12, center=False),
        preprocess(X, center=False),
    )


def test_covariance_above_the_budget_is_rejected():
    with pytest.raises(streampca.BudgetError, match="sketch"):
        streampca.Accumulator(memory="1GB").update(np.ones((2, 100_000)))
