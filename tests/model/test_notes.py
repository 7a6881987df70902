"""The notes that describe what was done to the data, in Python, the shell, JSON and the report."""

import json
import pickle
import shutil
import warnings
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

import streampca
from streampca import StreamPCAWarning
from tests import stores
from tests.conftest import STRATEGIES, force_large_job
from tests.reference import make_counts, make_factor_data, preprocess

pytestmark = pytest.mark.filterwarnings("error::streampca.StreamPCAWarning")
X = make_factor_data(120, 30)
COUNT_OPTIONS = {"normalize_total": 1e4, "log1p": True}


def get_notes(result):
    return {note["code"]: note["message"] for note in result.summary()["notes"]}


def fit_without_warnings(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=StreamPCAWarning):
        return streampca.fit(*arguments, **options)


def add_missing_values(values, fraction):
    return np.where(np.random.default_rng(1).random(values.shape) < fraction, np.nan, values)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_fit_counts_each_filled_value_once(strategy):
    values = add_missing_values(X, 0.4)
    values[7], values[:, 3] = np.nan, np.nan  # these are left out, and not filled
    expected = np.isnan(np.delete(np.delete(values, 7, 0), 3, 1))
    message = (
        f"Filled {expected.sum():,} missing values with the mean: {100 * expected.mean():.3g}%"
    )
    with (
        force_large_job(strategies=[strategy]),
        pytest.warns(StreamPCAWarning, match=message) as caught,
    ):
        model = streampca.fit(stores.write_hdf5(values), 2, missing="mean")
    assert [warning.filename for warning in caught] == [__file__]
    assert message in get_notes(streampca.load(model.save("model.zarr")))["filled_values"]


def test_few_filled_values_give_a_note_without_warning():
    values = X.copy()
    values[0, :3] = np.nan
    assert "Filled 3 missing values" in repr(streampca.fit(values, 2, missing="mean"))


@pytest.mark.parametrize("convert", [np.asarray, np.asfortranarray, scipy.sparse.csc_array])
@pytest.mark.parametrize("fitted_fraction", [0, 0.01])
def test_new_data_counts_filled_values(convert, fitted_fraction, large_job):
    model = streampca.fit(add_missing_values(X, fitted_fraction), 2, missing="mean")
    values = add_missing_values(X, 0.3)
    message = f"Filled {np.isnan(values).sum():,} missing values"
    for apply in (model.transform, model.reconstruct, model.evaluate):
        with pytest.warns(StreamPCAWarning, match=message):
            apply(convert(values))
    with pytest.warns(StreamPCAWarning, match=message):
        model.evaluate(convert(values), scores="scores.npy")
    evaluation = model.evaluate(convert(values), missing="least-squares")
    assert f"{message} by least squares" in get_notes(evaluation)["filled_values"]


def test_absent_chunks_warn_in_fit_evaluate_and_update():
    zarr.create_array("x.zarr", data=X, chunks=(10, 30))
    shutil.rmtree("x.zarr/c/3")
    model = streampca.fit(X, 2, updatable=True)
    for call in (streampca.fit, model.evaluate, model.update):
        with pytest.warns(StreamPCAWarning) as caught:
            call("x.zarr")
        assert any("absent chunks, read as the fill value: 1" in str(w.message) for w in caught)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "options", [COUNT_OPTIONS, {"normalize_l2": True}, {"scale_by": "poisson"}]
)
def test_fit_counts_samples_with_a_zero_total(strategy, options):
    values = make_counts(90, 40, depth=3)
    values[[4, 50, 89]], values[20] = 0, np.nan
    with (
        force_large_job(strategies=[strategy]),
        pytest.warns(StreamPCAWarning, match="total of zero: 3"),
    ):
        streampca.fit(scipy.sparse.csr_array(values), 2, **options)


def test_count_steps_warn_only_of_values_that_are_not_integers():
    values = make_counts(90, 40, depth=3)
    model, logarithms = streampca.fit(values, 2, **COUNT_OPTIONS), np.log1p(values)
    for call in (lambda x: streampca.fit(x, 2, **COUNT_OPTIONS), model.transform, model.evaluate):
        with pytest.warns(StreamPCAWarning, match="not integers"):
            call(logarithms)
    assert "not_counts" not in get_notes(streampca.fit(logarithms, 2, normalize_total=1))


def test_absent_features_are_counted_among_those_that_the_model_uses():
    cells = anndata.AnnData(scipy.sparse.csr_matrix(make_counts(80, 60, depth=3)))
    model = streampca.fit(cells, 2, log1p=True, highly_variable=10)
    is_used = model.kept_features
    actual = model.transform(cells[:, is_used].copy(), align="intersect")
    np.testing.assert_allclose(actual, model.transform(cells), atol=1e-5)
    absent = np.flatnonzero(is_used)[:2]
    count = is_used.sum()
    message = f"only {count - 2} of the model's {count} used.*zeros: {absent[0]}, {absent[1]}"
    with pytest.warns(StreamPCAWarning, match=message):
        model.transform(cells[:, np.delete(np.arange(60), absent)].copy(), align="intersect")
    with pytest.raises(streampca.InputError, match=f"none of the {is_used.sum()} features"):
        model.transform(cells[:, ~is_used].copy(), align="intersect")


def compute_dominant_fraction(values, row, weights, **options):
    """Return the fraction of the analyzed sum of squares that is due to the sample in `row`."""
    rows = np.repeat(np.arange(len(values)), weights)
    analyzed = preprocess(values[rows], **options)
    remaining = analyzed[rows != row]
    remaining = remaining - remaining.mean(axis=0) * options.get("center", True)
    return 1 - np.square(remaining).sum() / np.square(analyzed).sum()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("data_type", ["dense", "sparse", "integer", "weighted"])
@pytest.mark.parametrize(
    ("row", "options"), [(0, {}), (77, {"scale": True}), (119, {"center": False})]
)
def test_fit_reports_dominant_sample(strategy, data_type, row, options):
    values = make_factor_data(120, 80, offset=0.3).astype("f4")
    values[row] += 4
    if options.get("scale"):  # another sample is farther away before scaling
        values[:, 0] *= 1e4
        values[row, 0] = values[0, 0]
    weights = 1 + np.arange(120) % 3 * (data_type == "weighted")
    data = scipy.sparse.csr_array(values) if data_type == "sparse" else values
    sizes = (40, 40) if data_type == "integer" else (10, 7)
    with (
        force_large_job(*sizes, strategies=[strategy], integer=data_type == "integer"),
        pytest.warns(StreamPCAWarning, match=f"One sample, row {row} of"),
    ):
        model = streampca.fit(
            data, 1, sample_weight=weights if data_type == "weighted" else None, **options
        )
    expected = compute_dominant_fraction(values, row, weights, **options)
    assert model.history.dominant_sample["fraction"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("row", [0, 1, 39])
def test_dominant_sample_in_single_row_blocks_is_reported_by_label(row):
    table = pd.DataFrame(X[:40] + 1e9, index=[f"s{index}" for index in range(40)])
    table.iloc[row] += 30
    with force_large_job(1, 1), pytest.warns(StreamPCAWarning, match=rf"One sample, s{row} \("):
        streampca.fit(table, 2)


@pytest.mark.parametrize("block_length", [32, 500, 2000])
@pytest.mark.parametrize("row", [0, 700, 1999])
def test_dominant_sample_near_threshold_is_found_in_long_blocks(block_length, row):
    values = np.random.default_rng(row).normal(50, 1, (2000, 6))
    values[row] = 50 + np.sqrt(1.1 * 2000)
    with force_large_job(block_length, block_length):
        fraction = fit_without_warnings(values, 1).history.dominant_sample["fraction"]
    assert fraction == pytest.approx(compute_dominant_fraction(values, row, 1), rel=1e-3)
    assert fraction < 0.55


@pytest.mark.parametrize("offset", [-90, 0, 90])
@pytest.mark.parametrize("sign", [-1, 1])
def test_dominant_sample_is_found_in_float16_values_of_either_sign(offset, sign):
    values = np.random.default_rng(0).normal(offset, 1, (2000, 32)).astype("f2")
    values[5] = offset + sign * np.sqrt(1.1 * 2000)
    with force_large_job(500, 500, integer=True):
        fraction = fit_without_warnings(values, 1).history.dominant_sample["fraction"]
    assert fraction == pytest.approx(compute_dominant_fraction(values, 5, 1), rel=1e-3)


@pytest.mark.parametrize("sample_count", [3, 5, 10, 30, 100])
def test_dominant_sample_has_low_false_positive_rate(sample_count):
    draws = np.random.default_rng(0).normal(size=(200, sample_count, 1))
    assert (
        sum("dominant_sample" in get_notes(fit_without_warnings(values, 1)) for values in draws)
        <= 1
    )


def test_update_keeps_dominant_sample_until_it_falls_below_threshold():
    values = X.copy()
    values[70] += 10
    first, second = streampca.Accumulator(), streampca.Accumulator()
    for index, row in enumerate(values):
        (first if index < 50 else second).update(row)
    with pytest.warns(StreamPCAWarning, match="sample 70 of the stream"):
        model = pickle.loads(pickle.dumps(first.merge(second))).finish(2, updatable=True)
    with pytest.warns(StreamPCAWarning, match="sample 70 of the stream"):
        model = model.update(X)
    assert "dominant_sample" not in get_notes(model.update(np.tile(X, (30, 1))))


def test_data_far_from_the_fit_warns_in_every_call():
    values = make_counts(200, 40, depth=10)
    model = streampca.fit(np.log1p(values), 3, updatable=True)
    model.transform(np.log1p(make_counts(200, 40, depth=10)))
    path = stores.write_hdf5(values)
    for call in (
        lambda: model.transform(values),
        lambda: model.transform(path).compute(),
        lambda: model.reconstruct(path, "out.npy"),
        lambda: model.evaluate(path),
        lambda: model.update(path),
    ):
        with pytest.warns(StreamPCAWarning) as caught:
            call()
        assert sum("far from the fitted data" in str(each.message) for each in caught) == 1


def test_anomalies_projected_twice_warn():
    groups = np.arange(120) % 12
    model = streampca.fit(X + 27, 2, center_by=groups)
    with pytest.warns(StreamPCAWarning, match="anomalies"):
        model.transform(X - X.mean(axis=0), center_by=groups)


def test_small_component_warns_only_if_whitened():
    values = np.random.default_rng(0).normal(0, 0.2, (500, 16)).astype("f4")
    values[:, 5] = np.random.default_rng(1).normal(2e-8, 4e-10, 500)
    streampca.PCA().fit(values).transform(values.astype("f2"))
    with pytest.warns(StreamPCAWarning, match="PC16.*Whitening"):
        streampca.PCA(whiten=True).fit(values).transform(values.astype("f2"))


def test_every_command_prints_its_notes_and_records_them(shell):
    path = stores.write_npy(add_missing_values(X, 0.3))
    message = f"Filled {np.isnan(np.load(path)).sum():,} missing values"
    for command in (
        f"fit {path} --missing mean -k 2 --no-plots --out run --overwrite",
        f"evaluate run {path}",
        f"transform run {path} --out scores.csv --overwrite",
        f"reconstruct run {path} --out values.npy --overwrite",
        "export run --out components.csv --overwrite",
    ):
        assert shell(*command.split()).out.count(f"Warning: {message}") == 1
        notes = json.loads(shell(*command.split(), "--json").out)["notes"]
        assert [note["code"] for note in notes if note["warning"]] == ["filled_values"]
    assert f'<p class="warning">Warning: {message}' in Path("run/report.html").read_text()
    Path("jobs.yaml").write_text(
        f"jobs:\n  - name: check\n    command: evaluate\n    model: run\n    input: {path}\n"
    )
    assert f"check: Warning: {message}" in shell("run", "jobs.yaml").out


def test_report_includes_evaluation_notes():
    model = fit_without_warnings(X, 2)
    with pytest.warns(StreamPCAWarning):
        evaluation = model.evaluate(X + 100)
    assert "far from the fitted data" in model.report("report.html", evaluation).read_text()


def test_samples_without_results_are_counted():
    model, values = streampca.fit(X, 2, missing="mean"), X.copy()
    values[:30] = np.nan
    for call in (model.transform, model.evaluate):
        with pytest.warns(StreamPCAWarning, match="30 of 120 samples"):
            call(values)


def test_dropped_features_do_not_disable_the_checks():
    values = X.copy()
    values[7], values[100, 0] = -999, np.nan
    with pytest.warns(StreamPCAWarning, match="sample 7 of the stream"):
        streampca.fit(iter([values[:60], values[60:]]), 2, missing="drop-features")
    model = streampca.fit(X, 2, updatable=True, missing="drop-features")
    with pytest.warns(StreamPCAWarning, match="far from the fitted data"):
        model.update(values[60:] + 273)
