"""Plots of components."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca.plots import loadings
from tests.reference import make_factor_data

X = make_factor_data(120, 8)


@pytest.mark.parametrize("shape", [(20, 20), (30, 8), (2, 6, 50)])
def test_text_is_not_clipped(shape):
    names = ("level", "y", "x")[-len(shape) :]
    labels = {name: 1000.0 * np.arange(size) for name, size in zip(names, shape, strict=True)}
    values = make_factor_data(30, np.prod(shape)).reshape(-1, *shape)
    model = streampca.fit(xr.DataArray(values, labels, ("time", *names)), 3)
    for figure in (
        loadings.components(model),
        next(loadings.draw_component_figures(model, 1)).figure,
    ):
        left, bottom, right, top = figure.get_tightbbox().extents
        assert min(left, bottom) >= 0 and (figure.get_size_inches() >= (right, top)).all()


@pytest.mark.parametrize(
    ("name", "displayed"),
    [
        ("gene_expression_level_{}", "gene_ex…level_{}"),
        ("air_temperature_{}_daily_mean", "…{}_daily_mean"),
    ],
)
def test_truncated_feature_names_stay_distinct(name, displayed):
    model = streampca.fit(pd.DataFrame(X, columns=map(name.format, range(8))), 1)
    texts = next(loadings.draw_component_figures(model, 1)).figure.axes[0].texts
    assert sorted(text.get_text() for text in texts) == [*map(displayed.format, range(8))]


@pytest.mark.parametrize("step", [1, -1])
def test_curvilinear_grid_has_north_at_top(step):
    rows, columns = np.mgrid[:6, :7]
    lat = (10.0 * rows + columns)[::step]
    field = xr.DataArray(X[:, :1, None] * lat, {"lat": (("j", "i"), lat)}, ("time", "j", "i"))
    axes = next(loadings.draw_component_figures(streampca.fit(field, 1), 1)).figure.axes[0]
    (image,) = axes.images
    top_first = image.get_array()[:: 1 if image.origin == "upper" else -1]
    assert top_first[0].sum() < top_first[-1].sum()  # the largest loadings are the darkest
