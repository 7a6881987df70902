"""Seeded combinations of options, solvers and storage formats, against a float64 reference.

A failure names its seed, and its captured output lists the options that were drawn.
"""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr

import streampca
from streampca.basics import COLUMNS, ROWS
from streampca.tuning import override_tuning
from tests import stores
from tests.conftest import RUN_LONG_TESTS, SOLVERS, STRATEGIES, force_large_job
from tests.preprocessing.reference import ReferencePreprocessor, Samples

pytestmark = pytest.mark.filterwarnings("ignore::streampca.StreamPCAWarning")

SEED_COUNT = 1200 if RUN_LONG_TESTS else 120
FLOAT32_TOLERANCE, FLOAT64_TOLERANCE = 2e-5, 1e-7
MIN_OBSERVED_SINGULAR_VALUE = 1e-2


def write_partitions(values, stem):
    first, second, third = np.array_split(values, 3)
    return [
        stores.write_npy(first, f"{stem}-0.npy"),
        stores.write_hdf5(second, f"{stem}-1.h5"),
        stores.write_npy(np.asfortranarray(third), f"{stem}-2.npy"),
    ]


def write_sparse(matrix, stem):
    scipy.sparse.save_npz(f"{stem}.npz", matrix, compressed=False)
    return f"{stem}.npz"


STORAGE_FORMATS = {
    "C order": lambda values, stem: values.copy(),
    "F order": lambda values, stem: np.array(values, order="F"),
    "CSR": lambda values, stem: scipy.sparse.csr_array(values),
    "CSC": lambda values, stem: scipy.sparse.csc_array(values),
    "CSR file": lambda values, stem: write_sparse(scipy.sparse.csr_array(values), stem),
    "CSC file": lambda values, stem: write_sparse(scipy.sparse.csc_array(values), stem),
    "HDF5": lambda values, stem: stores.write_hdf5(values, f"{stem}.h5", chunks=(7, 5)),
    "Zarr": lambda values, stem: stores.write_zarr_array(values, f"{stem}.zarr", chunks=(32, 16)),
    "dask": lambda values, stem: da.from_array(values.copy(), chunks=(37, 19)),
    "several files": write_partitions,
}


def choose(rng, *choices):
    return choices[rng.integers(len(choices))]


def drop_none(options):
    return {name: value for name, value in options.items() if value is not None}


def draw_model_options(rng, feature_count):
    """Return a valid combination of the options that do not depend on the samples."""

    def draw_optional(probability, *choices):
        return choose(rng, *choices) if rng.random() < probability else None

    options = {
        "updatable": draw_optional(0.15, True),
        "center": draw_optional(0.25, False),
        "scale": draw_optional(0.4, True),
        "whiten": draw_optional(0.3, True),
        "log1p": draw_optional(0.4, True),
        "select_features": draw_optional(0.3, rng.permutation(feature_count) >= feature_count / 4),
        "feature_multiplier": draw_optional(0.3, rng.uniform(0.3, 2, feature_count)),
        "n_components": choose(rng, None, 1, 2, 3, 5, 0.5, "80%", "elbow", "all"),
        "tol": draw_optional(0.3, 1e-6),
    }
    if options["updatable"]:
        options["missing"] = draw_optional(0.6, "drop-samples", "drop-features")
        options["scale_by"] = draw_optional(0.2, "std")
        options |= choose(rng, {}, {}, {"normalize_total": 50}, {"normalize_l2": True})
        return drop_none(options)
    options["missing"] = draw_optional(0.75, "mean", "mean", "drop-samples", "drop-features")
    options["clip"] = draw_optional(0.45, 0.8, 1.5, 3)
    if options["clip"] and options["center"] is False and options["whiten"]:
        options["n_components"] = "all"  # clipping can reduce the rank below any fixed count
    options["scale_by"] = draw_optional(0.45, "std", "poisson", "poisson", "binomial", "binomial")
    if options["scale_by"] == "binomial":
        return drop_none(options | {"center": None, "scale": None})
    totals = {"normalize_total": choose(rng, 50, "median")}
    options |= choose(rng, {}, {}, totals, {"normalize_l2": True})
    if options["log1p"]:
        options["highly_variable"] = draw_optional(0.5, feature_count // 2)
    return drop_none(options)


def draw_samples(rng, shape, options):
    """Return counts or dosages with a few latent factors, group effects and covariate effects."""
    row_count, feature_count = shape
    has_effects = options.get("center", True) and not options.get("updatable")
    group_count = choose(rng, 1, 1, 2, 3) if has_effects else 1
    covariate_count = choose(rng, 0, 0, 1, 2) if has_effects else 0
    groups = rng.permutation(row_count) % group_count
    covariates = rng.normal(3, 1, (row_count, covariate_count))
    latent = np.column_stack([rng.standard_normal((row_count, 3)), groups, covariates - 3])
    log_rates = 0.3 * latent @ rng.standard_normal((latent.shape[1], feature_count))
    log_rates += rng.normal(0, 0.6, feature_count)
    if options.get("scale_by") == "binomial":
        values = rng.binomial(2, 1 / (1 + np.exp(-log_rates))).astype(float)
    else:
        values = rng.poisson(choose(rng, 0.5, 4, 30) * np.exp(log_rates)).astype(float)
    if rng.random() < 0.25:
        values[:, rng.integers(feature_count)] = choose(rng, 0, 2)
    if rng.random() < 0.2:
        values[rng.integers(row_count)] = 0
    needs_counts = "normalize_total" in options or options.get("scale_by", "std") != "std"
    if not needs_counts and not options.get("log1p") and options.get("center", True):
        values += choose(rng, 0, -3, 10_000) * rng.integers(2, size=feature_count)
    weights = choose(
        rng,
        *[np.ones(row_count)] * 3,
        rng.choice([0.0, 1, 2, 3], row_count, p=[0.1, 0.3, 0.3, 0.3]),
        rng.uniform(0.2, 2, row_count),
    )
    return Samples(values, weights, groups, covariates)


def insert_missing_values(rng, samples, policy):
    """Return `samples` with as many missing values as `policy` accepts, or with none."""
    values = samples.values.copy()
    row_count, feature_count = values.shape
    if policy not in (None, "error") and rng.random() < 0.75:
        rows = rng.choice(row_count, row_count // 5, replace=False)
        columns = rng.choice(feature_count, feature_count // 4, replace=False)
        values[np.ix_(rows, columns)] *= rng.choice([1, np.nan], (len(rows), len(columns)))
        if policy == "mean" and samples.groups.any() and rng.random() < 0.3:
            values[samples.groups == 0, columns[0]] = np.nan
    if rng.random() < 0.2:
        values[rng.integers(row_count)] = np.nan
    return replace(samples, values=values)


@dataclass(frozen=True)
class StoredSamples:
    """The `data` and options that give streampca the selected `samples`."""

    samples: Samples
    data: object
    options: dict
    weight_options: dict
    tolerance: float


def store_samples(rng, samples, stem):
    storage_format, row_count = choose(rng, *STORAGE_FORMATS), len(samples.values)
    dtype = choose(rng, "float64", "float32", "int32")
    dtype = "float32" if dtype == "int32" and np.isnan(samples.values).any() else dtype
    selected = rng.permutation(row_count) >= choose(rng, 0, 0, row_count // 6)
    options = {
        "select_samples": None if selected.all() else choose(rng, selected, *selected.nonzero()),
        "center_by": samples.groups if samples.groups.any() else None,
        "regress_out": list(samples.covariates.T) or None,
    }
    weight_options = {} if (samples.weights == 1).all() else {"sample_weight": samples.weights}
    print(stem, storage_format, dtype, samples.values.shape, [*drop_none(options), *weight_options])
    return StoredSamples(
        samples=samples[selected],
        data=STORAGE_FORMATS[storage_format](samples.values.astype(dtype), stem),
        options=drop_none(options),
        weight_options=weight_options,
        tolerance=FLOAT64_TOLERANCE if dtype == "float64" else FLOAT32_TOLERANCE,
    )


@contextlib.contextmanager
def draw_execution(rng, options):
    """Yield the options of a fit, with a planned or forced schedule for every pass."""
    if rng.random() < 0.3:
        solver = "auto" if options.get("updatable") else choose(rng, "auto", *SOLVERS)
        print("solver", solver)
        yield {"solver": solver}
        return
    strategies = [] if options.get("updatable") else [choose(rng, *STRATEGIES)]
    block, panel = int(rng.integers(7, 40)), int(rng.integers(5, 40))
    model_pass_axis = choose(rng, ROWS, COLUMNS)
    integer = choose(rng, False, False, True)
    print(f"{strategies=} {block=} {panel=} {model_pass_axis=} {integer=}")
    with (
        force_large_job(block, panel, strategies, integer=integer),
        override_tuning(forced_projection_axis=model_pass_axis),
    ):
        yield {"threads": choose(rng, 1, 2)}


def assert_close(actual, expected, tolerance):
    """Compare relative to the largest value of `expected`. NaN must match NaN."""
    assert np.shape(actual) == np.shape(expected)
    scale = np.nanmax(np.abs(expected))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def compute_component_count(request, reference, variances):
    row_count, feature_count = reference.matrix.shape
    if request is None:
        return min(20, feature_count, row_count - reference.options.get("center", True))
    if request == "all":
        return min(row_count, feature_count)
    if request == "elbow":  # the rule has its own tests; no option or solver may change its result
        matrix = np.sqrt(reference.weights)[:, None] * reference.matrix
        if reference.options.get("center", True) and row_count <= feature_count:
            matrix = np.linalg.svd(matrix)[0].T[: row_count - 1] @ matrix
        return streampca.fit(matrix, "elbow", center=False).n_components
    if isinstance(request, int):
        return request
    target = float(request[:-1]) / 100 if isinstance(request, str) else request
    return 1 + np.argmax(variances.cumsum() >= target * variances.sum())


def check_fit(model, reference):
    options, matrix = reference.options, reference.matrix
    covariance = (matrix.T * reference.weights) @ matrix / reference.degrees_of_freedom
    variances = np.linalg.eigvalsh(covariance)[::-1]
    tol, floor = options.get("tol", 1e-3), 1e-11 * variances[0]
    count = compute_component_count(options.get("n_components"), reference, variances)
    if options.get("whiten"):
        count = min(count, np.count_nonzero(variances > floor))
    np.testing.assert_array_equal(model.kept_features, reference.features)
    assert (model.n_samples, model.n_components) == (len(matrix), count)
    np.testing.assert_allclose(
        model.explained_variance, variances[:count], rtol=min(tol, 1e-5), atol=floor
    )
    assert_close(model.explained_variance_ratio, variances[:count] / variances.sum(), 1e-5)
    assert_close(model.std[reference.features], reference.std, 1e-5)
    np.testing.assert_array_equal(
        model.constant_features, np.flatnonzero(reference.features)[reference.std == 0]
    )
    assert not model.components[:, ~reference.features].any()
    vectors = model.components[:, reference.features].T
    assert_close(vectors.T @ vectors, np.eye(count), 1e-6)
    residuals = np.linalg.norm(covariance @ vectors - vectors * model.explained_variance, axis=0)
    np.testing.assert_array_less(residuals, tol * model.explained_variance + floor)


def compute_rows(rng, method, data, options):
    """Return the result of `transform` or `reconstruct`: eager, lazy, or read from its output."""
    suffix = choose(rng, None, None, None, None, ".npy", ".h5", ".zarr")
    print(method.__name__, suffix)
    if suffix is None:
        return np.asarray(method(data, **options))
    path = Path(method(data, f"output-{rng.integers(1 << 60)}{suffix}", **options))
    if suffix == ".npy":
        return np.load(path)
    names = ["scores" if method.__name__ == "transform" else "reconstruction"]
    names += ["reconstruction_error", "hotelling_t2"] if options.get("diagnostics") else []
    if suffix == ".zarr":
        return np.column_stack([zarr.open_array(path / name, mode="r")[:] for name in names])
    with h5py.File(path) as file:
        return np.column_stack([file[name][:] for name in names])


def check_evaluation(evaluation, samples, scores, errors, tolerance):
    rows = ~np.isnan(errors) & (samples.weights > 0)
    component_variance = np.average(scores[rows] ** 2, axis=0, weights=samples.weights[rows])
    error = np.average(errors[rows], weights=samples.weights[rows])
    total = component_variance.sum() + error
    assert evaluation.n_samples == rows.sum()
    assert_close(
        [evaluation.total_variance, evaluation.reconstruction_error], [total, error], tolerance
    )
    assert_close(evaluation.component_variance, component_variance, tolerance)
    assert_close(evaluation.pve_curve, component_variance.cumsum() / total, tolerance)
    assert evaluation.identity_gap < tolerance


def is_well_conditioned(components, values):
    """Whether the observed entries of each row of `values` determine its least-squares scores."""
    masks = [mask for mask in np.unique(~np.isnan(values), axis=0) if mask.any()]
    return all(
        np.linalg.eigvalsh(components[:, mask] @ components[:, mask].T)[0]
        > MIN_OBSERVED_SINGULAR_VALUE**2
        for mask in masks
    )


def check_model_methods(rng, model, reference, stored, missing):
    """Compare transform, reconstruct and evaluate with `reference`, and return the evaluation."""
    samples, tolerance = stored.samples, stored.tolerance
    policy = missing or reference.options.get("missing")
    count = choose(rng, None, None, int(rng.integers(1, model.n_components + 1)))
    components = model.components[:count, reference.features]
    while policy == "least-squares" and not is_well_conditioned(
        components, samples.values[:, reference.features]
    ):
        if (count := len(components) // 2) == 0:
            return None
        components = components[:count]
    options = drop_none(stored.options | {"missing": missing, "n_components": count})
    print(f"{missing=} n_components={count}")
    variances = model.explained_variance[:count]
    scores, errors = reference.project(samples, components, policy)
    expected_scores = scores / np.sqrt(variances) if reference.options.get("whiten") else scores

    output_options = drop_none({"dtype": choose(rng, None, None, "float64")})
    diagnostics = drop_none({"diagnostics": choose(rng, None, None, True)})
    actual = compute_rows(rng, model.transform, stored.data, options | output_options | diagnostics)
    assert_close(actual[:, : len(components)], expected_scores, tolerance)
    if diagnostics:
        squared_norms = (scores**2).sum(axis=1)
        assert_close(actual[:, -2] + squared_norms, errors + squared_norms, tolerance)
        t_squared = (scores[:, variances > 0] ** 2 / variances[variances > 0]).sum(axis=1)
        assert_close(actual[:, -1], t_squared, tolerance)

    actual = compute_rows(rng, model.reconstruct, stored.data, options | output_options)
    expected = reference.reconstruct(samples, scores, components, policy)
    assert_close(actual, expected, tolerance)
    is_invertible = not stored.options.keys() & {"center_by", "regress_out"}
    if is_invertible and reference.options.get("scale_by") != "poisson":
        assert_close(model.truncate(count).inverse_transform(expected_scores), expected, tolerance)

    scores_path = choose(rng, None, f"scores-{rng.integers(1 << 60)}.npy")
    print("evaluate", scores_path)
    evaluation = model.evaluate(stored.data, scores=scores_path, **options, **stored.weight_options)
    check_evaluation(evaluation, samples, scores, errors, tolerance)
    if scores_path:
        assert_close(np.load(scores_path), expected_scores, tolerance)
    return evaluation


def fit_model(rng, stored, options):
    """Fit to `stored`. An updatable model may get its second half through `update`."""
    if not options.get("updatable") or rng.random() < 0.4:
        return streampca.fit(stored.data, **options, **stored.options, **stored.weight_options)
    halves = [stored.samples[rows] for rows in np.array_split(range(len(stored.samples.values)), 2)]
    weights = [half.weights if stored.weight_options else None for half in halves]
    print("update")
    model = streampca.fit(halves[0].values, sample_weight=weights[0], **options)
    if rng.random() < 0.5:
        model = streampca.load(model.save("first-half.zarr"))
    return model.update(halves[1].values, sample_weight=weights[1])


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_option_combination_matches_reference(seed):
    rng = np.random.default_rng(seed)
    row_count, feature_count = int(rng.integers(40, 100)), int(rng.integers(16, 60))
    options = draw_model_options(rng, feature_count)
    print({name: "array" if np.ndim(value) else value for name, value in options.items()})
    samples = draw_samples(rng, (row_count + 30, feature_count), options)
    training = insert_missing_values(rng, samples[:row_count], options.get("missing"))
    if rng.random() < 0.2:
        training.values[:, rng.integers(feature_count)] = np.nan
    stored = store_samples(rng, training, "training")

    with draw_execution(rng, options) as execution_options:
        model = fit_model(rng, stored, options | execution_options)
        reference = ReferencePreprocessor(stored.samples, options, model.kept_features)
        check_fit(model, reference)
        if rng.random() < 0.3:
            original, model = model, streampca.load(model.save("model.zarr"))
            print("loaded")
            assert model.summary() == original.summary()
            np.testing.assert_array_equal(model.components, original.components)
        evaluation = check_model_methods(rng, model, reference, stored, None)
        if evaluation.n_samples == model.n_samples:
            assert evaluation.within_tol
        else:  # the fit also drops samples that only lack a gene that is not variable
            assert options["missing"] == "drop-samples" and options["highly_variable"]

        policies = [None, "drop-samples", "least-squares"]
        missing = choose(rng, *policies, "mean" if options.get("center", True) else None)
        policy = missing or options.get("missing")
        new_samples = insert_missing_values(
            rng, samples[row_count:], "error" if policy == "drop-features" else policy
        )
        if policy in ("mean", "least-squares") and rng.random() < 0.3:
            new_samples.values[:, rng.integers(feature_count)] = np.nan
        new = store_samples(rng, new_samples, "new")
        new = replace(new, tolerance=max(new.tolerance, stored.tolerance))
        check_model_methods(rng, model, reference, new, missing)
