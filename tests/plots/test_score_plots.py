"""Plots of binned scores, and their date ticks."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca.plots import score_plots
from streampca.plots.calendar_ticks import compute_date_ticks
from streampca.readers.labels.dates import compute_day_offset
from tests.reference import make_factor_data

X = make_factor_data(120, 8)


@pytest.mark.parametrize(
    ("calendar", "start", "days", "labels"),
    [
        ("360_day", (2000, 2, 29), 2.5, ["2000-02-29", "2000-02-30", "2000-03-01"]),
        ("noleap", (1, 1, 15), 300, ["0001-04", "0001-07", "0001-10"]),
        ("standard", (850, 1, 1), 420_000, ["1000", "1200", "1400", "1600", "1800"]),
        ("julian", (2020, 1, 1), 0.1, [f"2020-01-01\n0{hour}:00" for hour in range(3)]),
    ],
)
def test_date_ticks_are_round_in_each_calendar(calendar, start, days, labels):
    first = compute_day_offset(*start, attrs := {"calendar": calendar})
    assert list(compute_date_ticks(first, first + days, attrs).values()) == labels


def test_irregular_series_breaks_only_at_long_interval():
    days = np.random.default_rng(0).exponential(5, len(X)).clip(2, 25)
    days[70] = 200
    time = pd.Timestamp("2001") + pd.to_timedelta(days.cumsum(), "D")
    field = xr.DataArray(X, {"time": time}, ("time", "x"))
    series = streampca.fit(field, 1).evaluate(field).views.series
    line = score_plots.draw_series(series, 0).figure.axes[0].lines[1].get_xdata()
    assert np.flatnonzero(np.isnan(line)).tolist() == [70]


def test_unlabeled_points_are_drawn_below_labeled_points():
    x, model = np.vstack([X, X + 1e-9]), streampca.fit(X, 2)
    (scatter,) = model.evaluate(x, color_by=np.repeat(["a", ""], len(X))).views.scatters
    image = (
        score_plots.draw_scatter(scatter, score_plots.Palette((scatter,))).figure.axes[0].images[0]
    )
    colors = np.unique(np.asarray(image.get_array()).reshape(-1, 3), axis=0)
    assert [bytes(color).hex() for color in colors] == ["1f77b4", "ffffff"]


def test_last_date_label_is_not_clipped():
    field = xr.DataArray(X[:20], {"time": pd.date_range("2000", periods=20)}, ("time", "x"))
    figure = score_plots.draw_series(streampca.fit(field, 1).evaluate(field).views.series, 0).figure
    assert figure.axes[0].get_xticklabels()[-1].get_text() == "2000-01-20"
    assert figure.get_tightbbox().x1 <= figure.get_size_inches()[0]
