"""The contents of report.html, and the rules for replacing it."""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca.plots import score_plots
from tests import raw_files
from tests.reference import make_factor_data

X = make_factor_data(120, 8)


def extract_svg_text(page):
    images = [base64.b64decode(data) for data in re.findall(r"base64,([^\"]*)", page)]
    return {text for svg in images for text in ElementTree.fromstring(svg).itertext()}


def test_page_shows_dates_and_breaks_of_seasonal_selection(shell):
    raw_files.write_yearly_files(raw_files.make_climate_field("360_day"), Path())
    files = sorted(Path().glob("sst_*.nc"), reverse=True)
    shell("fit", *files, "--select", "time.season=JJA", "-k", 1, "--out", "run")
    page = Path("run/report.html").read_text()
    assert "Period: 1979-06-01 to 1984-08-01 (360_day calendar). Selection: time.season=JJA" in page
    assert "188 features (out of 2×8×12)" in page and "K per standard deviation of PC1" in page
    assert {"1980", "1984"} <= extract_svg_text(page)
    series = streampca.load("run").evaluate(files, select="time.season=JJA").views.series
    days = score_plots.draw_series(series, 0).figure.axes[0].lines[1].get_xdata()
    expected = (360 * np.arange(9, 15)[:, None] + [150, 180, 210, np.nan]).ravel()[:-1]
    np.testing.assert_array_equal(days, expected)


@pytest.mark.parametrize(
    ("units", "times", "period"),
    [
        ("days since 0001-01-01", -400.0 * np.arange(120), "Period: -0131-"),
        ("years since 1950-01-01", -1e4 * np.arange(120), "Period: time -1.19e+06 to"),
        ("months since 2000-01", np.r_[np.nan, np.arange(119)], "2000-01-01 to 2009-11-01"),
        ("months since 2000-01", np.r_[9.97e36, np.arange(119)], "PC1 by sample"),
    ],
)
def test_page_handles_extreme_and_missing_times(units, times, period):
    field = xr.DataArray(X, {"time": ("time", times, {"units": units})}, ("time", "x"))
    model = streampca.fit(field, 1)
    assert period in model.report("page.html", model.evaluate(field)).read_text()


def test_report_overwrites_only_its_unedited_page():
    model = streampca.fit(X, 1)
    path = model.report("page.html")
    with pytest.raises(streampca.OutputError, match="overwrite=True"):
        model.report(path)
    page = model.report(path, model.evaluate(X[:30]), overwrite=True).read_text()
    assert "those of the 30 samples evaluated" in page and "Accuracy check" not in page
    path.write_text(page.replace("<h1>", "<h1>My "))
    with pytest.raises(streampca.OutputError, match="did not write"):
        model.report(path, overwrite=True)
    with pytest.raises(streampca.OptionError, match="evaluation is of 1 component"):
        streampca.fit(X, 2).report("other.html", model.evaluate(X))
    with pytest.raises(streampca.OptionError, match="of another model"):
        streampca.fit(X, 1, scale=True).report("other.html", model.evaluate(X))
    model.save("model.zarr")
    assert streampca.load("model.zarr").report("other.html", model.evaluate(X)).exists()


@pytest.mark.parametrize("scale", [0, 1e-120, 1e120])
def test_page_handles_extreme_values(scale):
    cube = scale * X.reshape(10, 12, 2, 4)
    model = streampca.fit(cube, 1, sample_axes=(0, 1), feature_multiplier=np.ones(8))
    page = model.report("page.html", model.evaluate(cube, color_by=X[:, 0])).read_text()
    assert "Accuracy check passed" in page
    assert page.count("<figure>") == 3 and not re.search(r">[^<]*\b(nan|inf)\b", page)


def test_page_describes_preprocessing():
    pd.DataFrame(abs(X)).add_prefix("x").to_csv("t.csv", index=False)
    page = streampca.fit("t.csv", 1, log1p=True, scale=True, clip=3).report("a.html").read_text()
    assert "<h1>PCA of t.csv</h1>" in page and "Not centered" not in page
    assert "Preprocessing: log(1 + x), scaled to unit variance, clipped at 3." in page
    assert "Not centered" in streampca.fit(X, 1, center=False).report("b.html").read_text()


@pytest.mark.parametrize("variable_count", [5, 7])
def test_page_names_variables_that_it_does_not_draw(variable_count):
    names = [*"abcdef", "<g>"][:variable_count]
    dataset = xr.Dataset({name: (("time", "x"), X * (1 + i)) for i, name in enumerate(names)})
    page = streampca.fit(dataset, 1, dataset=names).report("page.html").read_text()
    assert page.count("<figure>") == 5
    assert ("Not shown" in page) == (variable_count == 7)
    assert ("first 5 of 7 variables. Not shown: f, &lt;g&gt;." in page) == (variable_count == 7)
