"""The compiled sparse kernels agree with NumPy for each dtype, format and operand width."""

import numpy as np
import pytest
import scipy.sparse

from streampca.backends import csr_kernels, sparse_kernels
from streampca.backends.panel import MAX_SUM_LENGTH
from streampca.jit.sparse_take import take_csr


def make_counts(shape, dtype, index_dtype=np.int32):
    """Return CSR counts whose first row is empty, and whose other rows have 0 to 60% values."""
    rng = np.random.default_rng(0)
    is_stored = rng.random(shape) < np.linspace(0, 0.6, shape[0])[:, None]
    csr = scipy.sparse.csr_array((rng.integers(1, 9, shape) * is_stored).astype(dtype))
    csr.indices, csr.indptr = csr.indices.astype(index_dtype), csr.indptr.astype(index_dtype)
    return csr


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("width", [3, 16, 20, 70, 130])
@pytest.mark.parametrize("sparse_format", ["csr", "csc"])
@pytest.mark.parametrize("shape", [(40, MAX_SUM_LENGTH + 5), (5000, 30)])
def test_add_product_is_exact_for_integers(shape, sparse_format, width, dtype):
    sparse = make_counts(shape, dtype).asformat(sparse_format)
    dense = np.random.default_rng(1).integers(-3, 4, (shape[1], width)).astype(dtype)
    sparse_kernels.add_product(out := np.ones((shape[0], width), dtype), sparse, dense)
    np.testing.assert_array_equal(out, 1 + sparse @ dense)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_add_scatter_is_exact_for_integers(dtype, index_dtype):
    csr = make_counts((20_000, 70), dtype, index_dtype)
    factor = np.arange(140).reshape(2, 70)
    sparse_kernels.add_scatter(out := np.ones((70, 70), dtype, order="F"), csr, factor, -factor)
    np.testing.assert_array_equal(out, 1 + np.tril((csr.T @ csr).toarray() - factor.T @ factor))


@pytest.mark.parametrize("sparse_format", ["csr", "csc"])
def test_compute_column_sums_accepts_strided_weights(sparse_format):
    matrix, weights = make_counts((50, 40), "f4").asformat(sparse_format), np.arange(100.0)[::2]
    expected = weights @ matrix, weights @ matrix.power(2)
    np.testing.assert_array_equal(sparse_kernels.compute_column_sums(matrix, weights), expected)


@pytest.mark.parametrize("dtype", "fdhHiIlL")
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_row_sums_and_column_selection_keep_extreme_values(dtype, index_dtype):
    csr, columns = make_counts((50, 40), dtype, index_dtype), np.arange(1, 40, 3)
    if csr.dtype.kind != "f":
        csr.data[::7] = np.iinfo(dtype).min or np.iinfo(dtype).max
    dense = csr.toarray()
    sums = csr_kernels.compute_row_sums(csr, csr.data)
    np.testing.assert_allclose(sums, dense.sum(axis=1, dtype=float), rtol=1e-14)
    selected = take_csr(csr, np.arange(50), columns)
    np.testing.assert_array_equal(selected.toarray(), dense[:, columns], strict=True)


def test_apply_log1p_matches_numpy_despite_hash_collisions():
    values = np.random.default_rng(0).choice([0, np.nan, np.inf, *np.arange(999) / 7], 10_000)
    expected = np.log1p(values)
    csr_kernels.apply_log1p(values)
    np.testing.assert_allclose(values, expected, rtol=1e-15)


def test_kernel_rejects_strided_array():
    with pytest.raises(ValueError, match="C-contiguous"):
        csr_kernels.apply_log1p(np.ones(8)[::2])
