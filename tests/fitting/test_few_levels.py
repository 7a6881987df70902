"""Jobs on data with at most four levels use coded panels, and match the float64 reference."""

import bed_reader
import numpy as np
import pytest

import streampca
from streampca.backends.coded.panel import CodedPanel
from streampca.basics import COLUMNS, ROWS
from streampca.solvers.data_matrix import DataMatrix
from tests import stores
from tests.conftest import STRATEGIES, force_large_job, run_python
from tests.local_cluster import start_local_cluster
from tests.raw_files import write_bed
from tests.reference import assert_matches_svd, center_columns, preprocess
from tests.sources import open_counting, open_failing

N, D, K = 203, 331, 3
ITERATIVE = [strategy for strategy in STRATEGIES if strategy.solver == "randomized"]
GENOTYPE_OPTIONS = {"scale_by": "binomial", "missing": "mean", "solver": "randomized"}


def make_calls(missing_fraction=0.02, n=N, d=D):
    rng = np.random.default_rng(0)
    frequencies = rng.uniform(0.05, 0.95, (K + 1, d))[rng.choice(K + 1, n, p=[0.1, 0.2, 0.3, 0.4])]
    calls = rng.binomial(2, frequencies).astype("f4")
    calls[rng.random(calls.shape) < missing_fraction] = np.nan
    return calls


def fill_with_means(calls, weights=None):
    means = np.ma.average(np.ma.masked_invalid(calls.astype(float)), 0, weights).data
    return np.where(np.isnan(calls), means, calls)


def standardize(calls, weights=None):
    """Return the matrix of a binomial fit. Integer `weights` repeat rows."""
    filled = fill_with_means(calls if weights is None else calls.repeat(weights, axis=0))
    frequencies = filled.mean(axis=0) / 2
    return center_columns(filled) / np.sqrt(2 * frequencies * (1 - frequencies))


@pytest.fixture(autouse=True)
def coded_shapes(tune, monkeypatch):
    """Read small data as codes, and return the shapes of the coded panels that are multiplied."""
    tune(min_coded_values=0, min_coded_length=1)
    shapes, multiply = [], CodedPanel.multiply

    def record_product(panel, matrix):
        shapes.append(panel.shape)
        return multiply(panel, matrix)

    monkeypatch.setattr(CodedPanel, "multiply", record_product)
    return shapes


@pytest.fixture
def calls():
    write_bed(values := make_calls(), "x.bed")
    return values


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
@pytest.mark.parametrize("is_selected", [False, True])
@pytest.mark.parametrize("tol", [1e-3, 1e-8])
def test_genotype_fit_matches_svd(calls, strategy, is_selected, tol, coded_shapes):
    rng, options = np.random.default_rng(1), GENOTYPE_OPTIONS | {"solver": strategy.solver}
    weights, features = None, np.ones(D, bool)
    if is_selected:
        weights, features = rng.integers(0, 4, N), rng.random(D) < 0.8
        options |= {"sample_weight": weights, "select_features": features}
    with force_large_job(50, 23, [strategy], integer=True):
        model = streampca.fit("x.bed", K, tol=tol, **options)
    assert_matches_svd(model, standardize(calls, weights) * features, tol)
    assert coded_shapes or strategy not in ITERATIVE
    is_counted = np.outer(np.ones(N) if weights is None else weights, features) > 0
    assert model.history.filled_value_count == np.isnan(calls[is_counted]).sum()


@pytest.mark.parametrize("strategy", ITERATIVE, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"center": False},
        {"scale": True},
        {"log1p": True, "scale": True, "clip": 1.2},
        {"feature_multiplier": np.linspace(0, 2, D)},
    ],
    ids=lambda options: ",".join(options),
)
def test_integer_array_fit_matches_svd(strategy, options, coded_shapes):
    values = make_calls(0).astype("u1") ** 2
    values[:, 5], values[7, 9] = 1, 3
    with force_large_job(50, 23, [strategy]):
        model = streampca.fit(values, K, solver="randomized", **options)
    assert_matches_svd(model, preprocess(values, **options))
    assert coded_shapes


@pytest.mark.parametrize("strategy", ITERATIVE, ids=str)
@pytest.mark.parametrize("integer", [False, True])
@pytest.mark.parametrize("index", [0, 150])
def test_panel_with_a_fifth_level_stays_dense(strategy, integer, index, coded_shapes):
    values = make_calls(0).astype("i1")
    values[index, index : index + 2] = 3, 4
    np.save("x.npy", values)
    with force_large_job(100, 40, [strategy], integer=integer):
        model = streampca.fit("x.npy", K, solver="randomized")
    assert_matches_svd(model, preprocess(values))
    assert coded_shapes


@pytest.mark.parametrize("strategy", ITERATIVE[:2], ids=str)
@pytest.mark.parametrize("has_fifth_level", [False, True])
def test_integers_with_few_levels_get_a_coded_plan(strategy, has_fifth_level, monkeypatch):
    values = np.array([-7, 0, 300], "i2")[make_calls(0, 340, 331).astype(int)]
    values[30, 30:32] = 1, 2 * has_fifth_level  # in no tested block
    dataset, reads = open_counting(stores.write_npy(values))
    layouts, release_cache = [], DataMatrix.release_cache

    def record_layout(data):
        layouts.append(data.runner.cache_layout)
        release_cache(data)

    monkeypatch.setattr(DataMatrix, "release_cache", record_layout)
    with force_large_job(20, 20, [strategy], integer=True):
        model = streampca.fit(dataset, K, solver="randomized")
    assert_matches_svd(model, preprocess(values))
    assert layouts[0].schedule.is_coded
    starts = [region[strategy.axis].start for region in reads]
    assert (starts.count(20) > 1) == has_fifth_level  # its dense panels exceed the reservation
    assert starts.count(40) == 1


def test_steps_that_need_whole_rows_read_dense_blocks(coded_shapes):
    write_bed(values := make_calls(0), "x.bed")
    model = streampca.fit("x.bed", K, solver="randomized", normalize_total=100)
    assert_matches_svd(model, preprocess(values, normalize_total=100))
    groups = np.arange(N) % 2
    model = streampca.fit("x.bed", K, solver="randomized", center_by=groups)
    means = np.array([values[groups == group].mean(axis=0, dtype=float) for group in (0, 1)])
    assert_matches_svd(model, values - means[groups])
    assert not coded_shapes


@pytest.mark.parametrize("strategy", ITERATIVE[:2], ids=str)
@pytest.mark.parametrize("missing", ["drop-samples", "drop-features", "mean"])
def test_missing_policy_matches_svd(strategy, missing, coded_shapes):
    values = make_calls(0.0005)
    values[11] = values[:, 30] = np.nan
    write_bed(values, "x.bed")
    with force_large_job(50, 23, [strategy]):
        model = streampca.fit("x.bed", K, solver="randomized", missing=missing)
    values = np.delete(values, 11, axis=0)
    values[:, 30] = 0
    if missing == "drop-samples":
        values = values[~np.isnan(values).any(axis=1)]
    elif missing == "drop-features":
        values[:, np.isnan(values).any(axis=0)] = 0
    assert_matches_svd(model, preprocess(fill_with_means(values)))
    assert coded_shapes


@pytest.mark.parametrize("options", [{"log1p": True}, {"scale_by": "binomial"}])
def test_invalid_level_is_located_unless_it_is_unselected(options):
    values = make_calls(0).astype("i1")
    values[101, 77] = -9
    with pytest.raises(streampca.InputError, match=r"101\D+77"):
        streampca.fit(values, K, solver="randomized", **options)
    streampca.fit(values, K, solver="randomized", select_samples=np.arange(N) != 101, **options)


@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
def test_transform_and_evaluation_match_dense_products(calls, axis, tune, coded_shapes):
    model, expected = streampca.fit("x.bed", K, **GENOTYPE_OPTIONS), standardize(calls)
    scores = expected @ model.components.T
    tune(forced_projection_axis=axis)
    with force_large_job(50, 23):
        coded_shapes.clear()
        np.testing.assert_allclose(model.transform("x.bed").compute(), scores, atol=1e-4)
        assert coded_shapes
        coded_shapes.clear()
        evaluation = model.evaluate("x.bed")
    assert coded_shapes
    assert evaluation.total_variance == pytest.approx(np.square(expected).sum() / N)
    error = np.square(expected - scores @ model.components).sum() / N
    assert evaluation.reconstruction_error == pytest.approx(error)


@pytest.mark.parametrize("axis", [ROWS, COLUMNS])
def test_transform_applies_the_missing_policy(axis, tune):
    model = streampca.fit(values := make_calls(0), K)
    expected, values[101, 77] = center_columns(values) @ model.components.T, np.nan
    write_bed(values, "x.bed")
    tune(forced_projection_axis=axis)
    with pytest.raises(streampca.InputError, match="a missing value"):
        model.transform("x.bed").compute()
    expected[101] = np.nan
    scores = model.transform("x.bed", missing="drop-samples").compute()
    np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize("strategy", ITERATIVE[:2], ids=str)
def test_concatenated_and_selected_filesets_match_svd(strategy, coded_shapes):
    values = make_calls()
    for chromosome, columns in enumerate(np.split(np.arange(D), [125, 250]), 1):
        labels = {"chromosome": [str(chromosome)] * len(columns), "sid": columns.astype(str)}
        labels["bp_position"] = columns
        bed_reader.to_bed(f"chr{chromosome}.bed", values[:, columns], labels)
    with force_large_job(50, 23, [strategy]):
        model = streampca.fit(
            "chr*.bed", K, concat="features", select="position=7:300", **GENOTYPE_OPTIONS
        )
    assert_matches_svd(model, standardize(values[:, 7:301]))
    assert coded_shapes


@pytest.mark.parametrize("strategy", ITERATIVE[:2], ids=str)
@pytest.mark.parametrize("layout", ["stacked", "sample-major", "every third"])
def test_other_fileset_layouts_match_svd(strategy, layout, coded_shapes):
    values, options = make_calls(), GENOTYPE_OPTIONS
    if layout == "stacked":
        for index, rows in enumerate(np.split(np.arange(N), [77])):
            bed_reader.to_bed(f"x{index}.bed", values[rows], {"iid": rows.astype(str)})
    elif layout == "sample-major":
        bed_reader.to_bed("x.bed", values, major="individual")
    else:
        bed_reader.to_bed("x.bed", values, {"fid": (np.arange(N) % 3).astype(str)})
        values, options = values[::3], options | {"select": "FID=0"}
    with force_large_job(50, 23, [strategy]):
        model = streampca.fit("x*.bed", K, **options)
    assert_matches_svd(model, standardize(values))
    assert coded_shapes


@pytest.mark.parametrize("strategy", ITERATIVE[:2], ids=str)
def test_cached_panels_take_at_most_their_planned_size(calls, strategy, monkeypatch):
    sizes, release_cache = [], DataMatrix.release_cache

    def record_sizes(data):
        if cache := data.runner._executor.cache:
            for key, entry in cache.entries.items():
                sizes.append((sum(item.nbytes for item in entry.items), cache.planned_bytes[key]))
        release_cache(data)

    monkeypatch.setattr(DataMatrix, "release_cache", record_sizes)
    write_bed(make_calls(n=2001, d=1203), "x.bed")
    with force_large_job(601, 601, [strategy]):
        streampca.fit("x.bed", K, sample_weight=np.linspace(1, 2, 2001), **GENOTYPE_OPTIONS)
    actual, planned = np.transpose(sizes)
    assert (actual <= planned).all()
    assert planned.sum() < 2001 * 1203


@pytest.mark.parametrize("strategy", ITERATIVE[:2], ids=str)
def test_boolean_fit_is_planned_without_quantization(strategy, coded_shapes):
    values = make_calls(0) > 0
    with force_large_job(100, 50, [strategy], integer=True):
        model = streampca.fit(values, K, solver="randomized")
    assert_matches_svd(model, preprocess(values))
    assert coded_shapes
    assert model.history.precision == "float32"


def test_interrupted_fit_resumes_to_the_same_bits(calls):
    with force_large_job(50, 23):
        handle, reads = open_counting("x.bed")
        expected = streampca.fit(handle, K, **GENOTYPE_OPTIONS)
        options = GENOTYPE_OPTIONS | {"checkpoint": "checkpoint"}
        with pytest.raises(KeyboardInterrupt):
            streampca.fit(open_failing("x.bed", len(reads) - 1), K, **options)
        model = streampca.fit(open_counting("x.bed")[0], K, **options)
    np.testing.assert_array_equal(model.components, expected.components)
    assert_matches_svd(model, standardize(calls))


def test_cluster_fit_matches_svd(calls, coded_shapes):
    with start_local_cluster(processes=False, protocol="tcp://") as client:
        for strategy in ITERATIVE[:2]:
            with force_large_job(50, 23, [strategy]):
                model = streampca.fit("x.bed", K, scheduler=client, **GENOTYPE_OPTIONS)
            assert_matches_svd(model, standardize(calls))
    assert coded_shapes


def test_command_writes_scores_and_evaluates(calls, shell, coded_shapes):
    with force_large_job(50, 23, ITERATIVE[1:2]):
        shell(
            *("fit", "x.bed", "-k", K, "--scale-by", "binomial", "--missing", "mean"),
            *("--out", "run", "--scores", "scores.npy"),
        )
    expected = standardize(calls) @ streampca.load("run").components.T
    np.testing.assert_allclose(np.load("scores.npy"), expected, atol=1e-4)
    assert coded_shapes


def test_small_job_loads_no_compiler(calls):
    run_python(
        f"import sys, streampca; streampca.fit('x.bed', 3, **{GENOTYPE_OPTIONS}).transform('x.bed')"
        "\nassert not {'numba', 'llvmlite'} & set(sys.modules)"
    )


def test_every_nonzero_byte_of_boolean_array_is_true(coded_shapes):
    x = make_calls(0) > 0
    true_bytes = np.random.default_rng(1).integers(1, 256, x.shape)
    model = streampca.fit((x * true_bytes).astype("u1").view(bool), K, solver="randomized")
    assert coded_shapes
    assert_matches_svd(model, preprocess(x.astype(float)))


@pytest.mark.parametrize("shape", [(3000, 600), (200, 3000)])
def test_small_reconstruction_error_is_accurate_in_float32(shape, coded_shapes, tune):
    tune(min_float32_flops=0)
    rng = np.random.default_rng(0)
    x = rng.integers(0, 3, (K + 1, shape[1]), "i1")[rng.integers(0, K + 1, shape[0])]
    x[0, 0] = (x[0, 0] + 1) % 3
    weights = rng.integers(1, 4, len(x))
    model = streampca.fit(x, K, solver="randomized", sample_weight=weights)
    coded_shapes.clear()
    error = model.evaluate(x, sample_weight=weights).reconstruction_error
    centered = center_columns(x.repeat(weights, axis=0).astype(float))
    residuals = centered - centered @ model.components.T @ model.components
    assert coded_shapes
    assert error == pytest.approx(np.square(residuals).sum() / len(centered), rel=1e-4)
