"""Property-based tests of `fit`. `make test-long` runs over 10,000 examples."""

import contextlib
import copy
from types import SimpleNamespace

import numpy as np
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import streampca
from tests import stores
from tests.conftest import STRATEGIES, force_large_job
from tests.property_testing import enter_temporary_directory, limit_examples
from tests.reference import (
    assert_matches_svd,
    compute_graded_variances,
    compute_svd_variances,
    make_exact_spectrum,
    make_factor_data,
    preprocess,
)

SPECTRA = {
    "flat": np.ones(60),
    "slow": 1 / np.arange(1, 61),
    "steep": 30.0 ** -np.arange(60),
    "rank two": np.array([2.0, 1.0]),
    "stairs": np.repeat([100.0, 1.0, 0.01], 4),
}


@st.composite
def problems(draw, one_pass=False):
    n, d, seed = draw(st.integers(3, 150)), draw(st.integers(1, 70)), draw(st.integers(0, 999))
    rng, dtype = np.random.default_rng(seed), np.dtype(draw(st.sampled_from("fdeBhiq")))
    spectrum = SPECTRA[draw(st.sampled_from(list(SPECTRA)))][: min(n, d)]
    x = make_factor_data(
        n, d, spectrum, seed=seed, offset=0, noise=draw(st.sampled_from([0, 1e-3]))
    )
    x *= 10 ** rng.uniform(
        -draw(st.sampled_from([0, 3])), 0, d
    )  # a different unit for each feature
    x += draw(st.sampled_from([0, 5, 1e3, 1e9])) * rng.uniform(0.5, 1, d)
    x += draw(st.sampled_from([0, 0, 1, 1e3])) * np.arange(n)[:, None] / n
    x *= 10.0 ** draw(st.integers(-22, 17)) if dtype.char in "fd" else 20
    x *= rng.random(x.shape) < draw(st.sampled_from([1, 1, 0.9, 0.1]))
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    x = x.clip(float(limits.min), float(limits.max)).astype(dtype)
    options = {"center": draw(st.sampled_from([True, True, False])), "scale": draw(st.booleans())}
    if draw(st.booleans()):
        options["select_features"] = (rng.random(d) < 0.7) | (np.arange(d) == 0)
    if draw(st.booleans()):
        options["feature_multiplier"] = rng.uniform(0.1, 2, d)
    options["log1p"] = bool(x.min() >= 0) and draw(st.booleans())
    if not one_pass and options["scale"]:
        options["clip"] = draw(st.sampled_from([None, 1.5]))
    feature_count = np.count_nonzero(options.get("select_features", np.ones(d)))
    return SimpleNamespace(
        x=x, k=draw(st.integers(1, min(n, feature_count))), options=options, rng=rng
    )


@st.composite
def layouts(draw):
    layout_index = draw(st.integers(0, 4))
    chunks = (draw(st.integers(8, 90)), draw(st.integers(8, 50)))

    def store_matrix(x):
        if layout_index < 2 and x.dtype != np.float16:
            return (scipy.sparse.csr_array, scipy.sparse.csc_array)[layout_index](x)
        if layout_index == 2:
            return stores.write_hdf5(
                x, chunks=tuple(map(min, chunks, x.shape, strict=True)), compression="lzf"
            )
        return stores.write_npy(np.asfortranarray(x)) if layout_index == 3 else x

    return store_matrix


@st.composite
def execution_settings(draw):
    """Draw (context factory, fit options): a solver and budget, or a forced strategy."""
    if draw(st.booleans()):
        solver = draw(st.sampled_from(["auto", "covariance", "gram", "randomized"]))
        memory = draw(st.sampled_from([None, "20MB", "100MB"]))
        return contextlib.nullcontext, {"solver": solver, "memory": memory}
    block_length = draw(st.integers(9, 80))
    panel_length = draw(st.integers(5, 80))
    strategy = draw(st.sampled_from(STRATEGIES))
    integer = draw(st.booleans())
    return lambda: force_large_job(block_length, panel_length, [strategy], integer=integer), {
        "threads": draw(st.integers(1, 3))
    }


def are_large_columns_collinear(matrix):
    """Return whether the large columns are collinear, the only case that covariance rejects."""
    scales = np.linalg.norm(matrix, axis=0)
    is_large = scales > 1e-3 * scales.max()
    values = np.linalg.svd(matrix[:, is_large] / scales[is_large], compute_uv=False)
    return values[-1] < 1e-6 or len(values) < is_large.sum()


def fit_if_resolvable(data, problem, matrix, run_options):
    """Return the model, or None if the solver correctly rejects variances below its rounding."""
    try:
        return streampca.fit(data, problem.k, **problem.options, **run_options)
    except streampca.InputError as error:
        assert "cannot resolve" in str(error)
        assert run_options.get("solver") not in (
            "auto",
            "covariance",
        ) or are_large_columns_collinear(matrix)
        expected, scales = compute_svd_variances(matrix), np.abs(matrix).max(axis=0)
        assert expected[problem.k - 1] < 1e-9 * expected[0]
        assert scales[scales > 0].min() < 0.1 * scales.max()
        return None


@limit_examples(250, 10_000)
@given(problems(), layouts(), execution_settings())
def test_fit_matches_svd_and_evaluation_identities_hold(problem, store_matrix, execution):
    matrix, (override_plan, run_options) = preprocess(problem.x, **problem.options), execution
    with enter_temporary_directory(), override_plan():
        model = fit_if_resolvable(data := store_matrix(problem.x), problem, matrix, run_options)
        if model is None:
            return
        evaluation = model.evaluate(data)
    assert_matches_svd(model, matrix)
    total = np.square(matrix).sum() / len(matrix)
    projected = np.square(matrix @ model.components.T).sum() / len(matrix)
    actual = (
        evaluation.total_variance,
        evaluation.projected_variance,
        evaluation.reconstruction_error,
    )
    np.testing.assert_allclose(
        actual, [total, projected, total - projected], atol=1e-5 * total, rtol=0
    )
    assert evaluation.identity_gap < 1e-5 and evaluation.within_tol


@limit_examples(60, 2000)
@given(st.integers(0, 9999), layouts(), execution_settings(), st.sampled_from([3, 30, 0.3, 0.6]))
def test_fit_finds_full_multiplicity_of_repeated_eigenvalues(
    seed, store_matrix, execution, n_components
):
    rng = np.random.default_rng(seed)
    repeats = rng.integers(1, 50, 3)
    x = make_exact_spectrum(170, 160, np.repeat([1, rng.uniform(0.3, 0.95), 0.2], repeats), seed)
    with enter_temporary_directory(), execution[0]():
        model = streampca.fit(store_matrix(x), n_components, **execution[1] | {"memory": "100MB"})
    assert_matches_svd(model, matrix := preprocess(x))
    if n_components < 1:
        pve_curve = compute_svd_variances(matrix).cumsum() / compute_svd_variances(matrix).sum()
        assert model.n_components == 1 + np.argmax(pve_curve >= n_components * (1 - 1e-9))


@limit_examples(100, 3000)
@given(st.integers(0, 9999), layouts(), execution_settings())
def test_large_scale_columns_are_resolved_or_named_in_error(seed, store_matrix, execution):
    rng = np.random.default_rng(seed)
    n, d = rng.integers(20, 150), rng.integers(8, 70)
    x = make_factor_data(n, d, seed=seed)
    large_columns = rng.choice(d, rng.integers(1, 4), replace=False)
    x[:, large_columns] *= 10 ** rng.uniform(2, 14, len(large_columns))
    n_components = rng.integers(1, min(n - 1, d))
    with enter_temporary_directory(), execution[0]():
        try:
            model = streampca.fit(data := store_matrix(x), n_components, **execution[1])
        except streampca.InputError as error:
            assert f"={x.std(axis=0).argmax()} " in str(error).replace("column ", "=")
            assert execution[1].get("solver") not in ("auto", "covariance")
            return
        assert model.evaluate(data).within_tol
    expected = compute_graded_variances(preprocess(x))[:n_components]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-3)


@limit_examples(40, 1000)
@given(problems(), execution_settings())
def test_fit_is_invariant_to_row_order(problem, execution):
    with execution[0]():
        shuffled = problem.rng.permutation(problem.x)
        matrix = preprocess(problem.x, **problem.options)
        model = fit_if_resolvable(shuffled, problem, matrix, execution[1])
    if model is not None:
        assert_matches_svd(model, matrix)


@limit_examples(40, 1000)
@given(problems(one_pass=True), st.data())
def test_accumulator_merge_is_associative(problem, data):
    split_indices = sorted(data.draw(st.integers(0, len(problem.x))) for _ in range(2))
    accumulators = [
        streampca.Accumulator(**problem.options).update(block)
        for block in np.split(problem.x, split_indices)
    ]
    a, b, c = copy.deepcopy(accumulators)
    for merged in (
        a.merge(b).merge(c),
        accumulators[2].merge(accumulators[1].merge(accumulators[0])),
    ):
        assert_matches_svd(
            merged.finish(problem.k), preprocess(problem.x, **problem.options), tol=1e-7
        )


@limit_examples(15, 500)
@given(problems())
def test_save_and_load_round_trip(problem):
    model = streampca.fit(problem.x, problem.k, **problem.options)
    with enter_temporary_directory():
        loaded = streampca.load(model.save("model.zarr"))
    assert loaded.summary() == model.summary()
    np.testing.assert_array_equal(loaded.components, model.components)
    scores = [variant.transform(problem.x, dtype="float64") for variant in (loaded, model)]
    np.testing.assert_array_equal(*scores)
