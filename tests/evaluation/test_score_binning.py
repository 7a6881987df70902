"""The evaluation pass bins scores into a series, a scan or scatters."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca.basics import COLUMNS, ROWS
from tests import stores
from tests.reference import make_factor_data
from tests.sources import open_counting, open_failing

X = make_factor_data(120, 8)


def compute_standardized_scores(model, x):
    return model.transform(x) / np.sqrt(model.explained_variance)


@pytest.fixture(params=[ROWS, COLUMNS], ids=["rows", "columns"])
def streamed_axis(request, tune):
    tune(forced_block_length=7 if request.param == COLUMNS else 9000, round_seconds=0)
    tune(forced_projection_axis=request.param)


def test_series_has_mean_and_range_of_every_interval(streamed_axis):
    time = pd.date_range("2001", periods=30_000, freq="h")
    field = xr.DataArray(make_factor_data(len(time), 8), {"time": time}, ("time", "x"))
    is_selected, weights = time.month != 6, 1 + np.arange(len(time)) % 3
    model = streampca.fit(field, 7)
    series = model.evaluate(field, select_samples=is_selected, sample_weight=weights).views.series
    days = (time[is_selected] - pd.Timestamp(0)) / pd.Timedelta(days=1)
    intervals = np.searchsorted(series.end_times, days - 1e-6)
    assert (series.start_times[intervals] <= days + 1e-6).all() and len(series.end_times) <= 2048
    expected = pd.DataFrame(compute_standardized_scores(model, field)[is_selected, :6]).groupby(
        intervals
    )
    assert series.counts.tolist() == expected.size().tolist()
    for actual, name in ((series.means, "mean"), (series.minima, "min"), (series.maxima, "max")):
        np.testing.assert_allclose(actual.T, expected.agg(name), atol=1e-5)


def test_large_scan_is_averaged_in_bins(streamed_axis):
    cube = make_factor_data(2 * 20 * 600, 8).reshape(2, 20, 600, 8)
    is_selected = np.arange(cube[..., 0].size) % 600 >= 4
    model = streampca.fit(cube, 2, sample_axes=(0, 1, 2))
    scan = model.evaluate(cube, select_samples=is_selected).views.scan
    scores = np.ma.masked_array(compute_standardized_scores(model, cube), ~is_selected.repeat(2))
    expected = scores.reshape(2, 20, 200, 3, 2).mean(axis=(0, 3)).filled(np.nan)
    np.testing.assert_allclose(scan.means.transpose(1, 2, 0), expected, atol=1e-5)


@pytest.mark.parametrize("center", [True, False])
def test_scatter_counts_every_sample_and_keeps_outlier(streamed_axis, center):
    x = 1000 + make_factor_data(50_000, 8)
    x[12_345] += 60 * np.arange(-4, 4)
    model, is_selected = streampca.fit(x, 3, center=center), np.arange(len(x)) % 9 > 0
    scatters = model.evaluate(x, select_samples=is_selected, color_by=x[:, 0]).views.scatters
    assert [scatter.components for scatter in scatters] == [(0, 1), (0, 2)]
    for scatter in scatters:
        assert scatter.counts.sum() == is_selected.sum() and 12_345 in scatter.rows
        assert 1000 < len(scatter.rows) < 30_000 and is_selected[scatter.rows].all()
        expected = model.transform(x[scatter.rows])[:, scatter.components]
        np.testing.assert_allclose(scatter.positions.T, expected, rtol=1e-5, atol=1e-9)
        np.testing.assert_array_equal(scatter.coloring.values, x[scatter.rows, 0])


def test_binning_resumes_from_checkpoint(large_job, tune):
    tune(max_unsaved_seconds=0)
    model = streampca.fit(stores.write_hdf5(X, "x.h5"), 2)
    with pytest.raises(KeyboardInterrupt):
        model.evaluate(open_failing("x.h5", 8), checkpoint="saved", threads=1)
    dataset, reads = open_counting("x.h5")
    (scatter,) = model.evaluate(dataset, checkpoint="saved", threads=1).views.scatters
    assert len(reads) < 12 and sorted(scatter.rows) == list(range(120))
    np.testing.assert_allclose(scatter.positions.T, model.transform(X)[scatter.rows], rtol=1e-4)
