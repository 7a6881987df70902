"""Every solver and strategy matches a float64 SVD."""

import numpy as np
import pytest
import scipy.sparse

import streampca
from streampca.backends import sparse
from streampca.backends.panel import MAX_PANEL_LENGTH
from tests import stores
from tests.conftest import SOLVERS, STRATEGIES, force_large_job
from tests.hard_cases import HARD_CASES
from tests.reference import (
    assert_matches_svd,
    compute_svd_variances,
    make_counts,
    make_exact_spectrum,
    make_factor_data,
    preprocess,
)

parametrize_solver = pytest.mark.parametrize("solver", SOLVERS)
parametrize_strategy = pytest.mark.parametrize("strategy", STRATEGIES, ids=str)


def make_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


@parametrize_strategy
@pytest.mark.parametrize("source_type", ["array", "hdf5", "zarr", "dask"])
@pytest.mark.parametrize("shape", [(203, 31), (90, 85), (25, 210)], ids=["tall", "square", "wide"])
def test_fit_matches_svd_for_each_source_dtype_and_shape(
    strategy, source_type, shape, tmp_path, monkeypatch
):
    for dtype in ("?", "i1", "u2", "i4", "i8", "f2", "f4", "f8"):
        (directory := tmp_path / np.dtype(dtype).name).mkdir()
        monkeypatch.chdir(directory)
        x = make_factor_data(*shape) * 15
        x = x > x.mean(axis=0) if dtype == "?" else x.astype(dtype)
        with force_large_job(60, 33, [strategy]):
            model = streampca.fit(stores.SOURCES[source_type](x), 4)
        assert_matches_svd(model, expected := preprocess(x))
        np.testing.assert_allclose(
            model.explained_variance, compute_svd_variances(expected)[:4], rtol=1e-5
        )


@parametrize_solver
@pytest.mark.parametrize("case", ["kelvin", "uint8", "huge mean"])
def test_fit_is_accurate_when_mean_exceeds_std(solver, case):
    z = make_noise(2000 if solver == "gram" else 200_000, 20) * np.linspace(1, 3, 20)
    x = {
        "kelvin": (290 + z / 10).astype("f4"),
        "uint8": (128 + 12 * z).clip(0, 255).astype("u1"),
        "huge mean": 1e9 + z,
    }[case]
    with force_large_job(8192, 8192):
        variances = streampca.fit(x, 5, solver=solver).explained_variance
    np.testing.assert_allclose(variances, compute_svd_variances(preprocess(x))[:5], rtol=2e-6)


@parametrize_solver
def test_fit_matches_closed_form_results(solver, large_job):
    model = streampca.fit(np.array([[20001, 20000], [20000, 20001]], "f4"), 2, solver=solver)
    np.testing.assert_allclose(model.components[0], [0.5**0.5, -(0.5**0.5)])
    np.testing.assert_allclose(model.explained_variance, [1, 0], atol=1e-12)
    model = streampca.fit(
        np.array([[120, 0], [-120, 0], [0, 60], [0, -60]], "i1"), 2, solver=solver
    )
    np.testing.assert_allclose(model.explained_variance_ratio, [0.8, 0.2], rtol=1e-6)
    model = streampca.fit(3e5 + make_exact_spectrum(500, 3, [1e-10] * 3), 3, solver=solver)
    np.testing.assert_allclose(model.explained_variance, 1e-10, rtol=1e-5)


@parametrize_strategy
@pytest.mark.parametrize("case", HARD_CASES)
def test_fit_matches_svd_on_hard_cases(strategy, case):
    with force_large_job(53, 53, [strategy]):
        assert_matches_svd(streampca.fit(HARD_CASES[case], 8), preprocess(HARD_CASES[case]))


@parametrize_strategy
@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_dense_csr_and_csc_inputs_match_svd(strategy, scale, compiled, monkeypatch, tune):
    tune(min_compiled_values=1 if compiled else 10**9)
    monkeypatch.setattr(sparse.SparsePanel, "to_dense", None)
    x = make_counts(260, 170)
    x[:, 5], x[:, 6] = 5000 + x[:, 5], 0  # implicit centering would cancel in column 5
    with force_large_job(70, 70, [strategy]):
        for data in (x, scipy.sparse.csr_array(x), scipy.sparse.csc_array(x.astype("i4"))):
            assert_matches_svd(
                model := streampca.fit(data, 30, scale=scale),
                expected := preprocess(x, scale=scale),
            )
            np.testing.assert_allclose(
                model.transform(data), expected @ model.components.T, atol=2e-3
            )


@parametrize_solver
@pytest.mark.parametrize("matrix_type", [np.asarray, scipy.sparse.csr_array])
def test_clip_is_accurate_when_mean_exceeds_std(solver, matrix_type, large_job):
    x = make_factor_data(30, 40, offset=0) + 1e6
    model = streampca.fit(matrix_type(x), 30, scale=True, clip=1.5, solver=solver)
    assert_matches_svd(model, preprocess(x, scale=True, clip=1.5), tol=1e-8)


def test_fit_is_deterministic_with_consistent_signs():
    x = make_factor_data(300, 80).astype("f4")
    default_model = streampca.fit(x, 5)
    for solver in SOLVERS:
        for threads, block_length in ((1, 10), (3, 47)):
            with force_large_job(block_length, block_length):
                first_run, second_run = (
                    streampca.fit(x, 5, solver=solver, threads=threads) for _ in range(2)
                )
            np.testing.assert_array_equal(first_run.components, second_run.components)
            np.testing.assert_allclose(first_run.components, default_model.components, atol=2e-3)


@parametrize_solver
def test_fit_meets_tight_tol(solver, large_job):
    x = make_factor_data(200, 90).astype("f4")
    assert_matches_svd(streampca.fit(x, 5, solver=solver, tol=1e-9), preprocess(x), tol=1e-9)


@pytest.mark.parametrize(
    "matrix_type", [np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_array]
)
@pytest.mark.parametrize("width", [2, 40])
def test_float32_sums_are_accurate_at_max_panel_length(matrix_type, width):
    rng, panel_length = np.random.default_rng(0), MAX_PANEL_LENGTH
    x = ((rng.random((2 * panel_length + 77, width)) < 0.3) * 1e-3).astype("f4")
    x[:, 0] = (rng.random(len(x)) < 0.6) * 1.7
    with force_large_job(panel_length, panel_length):
        model = streampca.fit(matrix_type(x), 1, solver="randomized")
    assert model.history.precision == "float32"
    np.testing.assert_allclose(
        model.explained_variance, compute_svd_variances(preprocess(x))[:1], rtol=4e-6
    )
    np.testing.assert_allclose(model.mean, x.mean(axis=0, dtype=float), rtol=1e-6)


@pytest.mark.parametrize("width", [2, 5])
def test_float32_randomized_fit_is_accurate_on_narrow_binary_data(width):
    probabilities = np.linspace(0.6, 0.3, width)
    is_nonzero = np.random.default_rng(0).random((2 * MAX_PANEL_LENGTH, width)) < probabilities
    x = (1.7 * is_nonzero).astype("f4")
    with force_large_job(MAX_PANEL_LENGTH, MAX_PANEL_LENGTH):
        model = streampca.fit(x, 2, solver="randomized")
    assert model.history.precision == "float32"
    np.testing.assert_allclose(
        model.explained_variance, compute_svd_variances(preprocess(x))[:2], rtol=4e-6
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
def test_fit_is_accurate_on_long_panels_of_few_features(order, dtype):
    x = np.asarray(100 + 20 * make_factor_data(70_001, 3, offset=0), dtype, order)
    for options in ({"scale": True}, {"sample_weight": 1 + np.arange(len(x)) % 3}):
        with force_large_job(50_000, 50_000):
            model = streampca.fit(x, 2, **options)
        assert_matches_svd(
            model,
            preprocess(
                x.repeat(options.get("sample_weight", 1), 0), scale=model.history.options["scale"]
            ),
            tol=1e-5,
        )


@pytest.mark.skipif(np.finfo("g").eps > 1e-18, reason="long double is float64 on this platform")
def test_long_double_input_is_centered_before_rounding():
    x = make_factor_data(1000, 7, offset=0).astype("g") + np.longdouble(1e15)
    with force_large_job(100, 100):
        assert_matches_svd(streampca.fit(x, 2), preprocess((x - x[0]).astype(float)), tol=1e-9)
