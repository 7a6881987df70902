"""Fits with one sample or feature, with zero or low rank, and with over 2³¹ values."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import streampca
from tests import stores
from tests.conftest import SOLVERS
from tests.reference import assert_matches_svd, make_exact_spectrum, make_factor_data, preprocess

X = make_factor_data(150, 30).astype("f4")
parametrize_solver = pytest.mark.parametrize("solver", SOLVERS)


def test_single_sample_is_rejected_by_fit_but_accepted_by_evaluate():
    with pytest.raises(streampca.InputError, match="at least 2"):
        streampca.fit(X[:1])
    evaluation = streampca.fit(X, 3).evaluate(X[:1])
    assert evaluation.total_variance == pytest.approx(np.square(preprocess(X)[0]).sum())


@parametrize_solver
@pytest.mark.parametrize("n_components", [None, 1, 0.5, "elbow"])
def test_fit_accepts_single_feature(solver, n_components, large_job):
    assert_matches_svd(streampca.fit(X[:, :1], n_components, solver=solver), preprocess(X[:, :1]))


@parametrize_solver
@pytest.mark.parametrize("scale", [False, True])
def test_constant_input_has_zero_variance(solver, scale, large_job, shell):
    stores.write_npy(np.full((50, 6), 0.1, "f4"))
    flags = ["--solver", solver, "--out", "run", "--json", *["--scale"] * scale]
    summary = json.loads(shell("fit", "x.npy", "-k", 2, *flags).out)
    assert summary["explained_variance"] == summary["explained_variance_ratio"] == [0, 0]
    assert summary["constant_features"]["count"] == 6 and summary["evaluation"]["pve"] == 0


@parametrize_solver
def test_constant_sparse_input_has_zero_variance(solver):
    x = scipy.sparse.csr_array(np.full((136, 9), np.pi))
    assert not streampca.fit(x, 2, solver=solver).explained_variance.any()


@parametrize_solver
def test_fit_reconstructs_exactly_when_n_components_equals_rank(solver, large_job):
    x = make_exact_spectrum(80, 40, [5, 4, 3, 2, 1]) + 7
    model = streampca.fit(x, 5, solver=solver, whiten=True)
    assert_matches_svd(model, preprocess(x))
    np.testing.assert_allclose(model.reconstruct(x), x)


def test_fit_accepts_sparse_shape_beyond_int32():
    n, d = 70_000, 40_000
    corners = ([300, -300, 100, -100], ([0, 1, n - 2, n - 1], [d - 1, d - 1, 0, 0]))
    model = streampca.fit(scipy.sparse.csr_array(corners, (n, d), "i2"), 2)
    np.testing.assert_allclose(model.explained_variance * (n - 1), [180_000, 20_000], rtol=1e-5)
    assert model.components.argmax(axis=1).tolist() == [d - 1, 0]


def test_fit_accepts_file_with_value_count_beyond_int32():
    n, d = 2**26 + 2, 32
    values = np.lib.format.open_memmap("x.npy", "w+", "i1", (n, d))  # a sparse file
    values[[0, -1], -1] = 120, -120
    model = streampca.fit("x.npy", 1)
    Path("x.npy").unlink()
    np.testing.assert_allclose(model.explained_variance * (n - 1), [28_800], rtol=1e-5)
