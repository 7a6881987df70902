"""The figures that the public plot functions return."""

import numpy as np
import pytest
import xarray as xr

import streampca
from tests.reference import make_factor_data

X = make_factor_data(120, 12)


@pytest.mark.parametrize(
    ("shape", "labels", "artist_type"),
    [
        ((12,), {}, "patches"),
        ((12,), {"a": np.arange(12.0)}, "lines"),
        ((3, 4), {}, "images"),
        ((3, 4), {"a": [9.0, 3, 1], "b": [0, 1, 2, 3]}, "images"),
        ((2, 2, 3), {}, "images"),
        ((3, 2, 2), {}, "images"),
        ((1, 12, 1), {}, "patches"),
    ],
)
def test_components_plot_type_follows_feature_shape(shape, labels, artist_type):
    model = streampca.fit(
        xr.DataArray(X.reshape(-1, *shape), labels, ("time", *"abc"[: len(shape)])), 2
    )
    figure = streampca.plots.components(model)
    assert len(figure.axes) == 2 and getattr(figure.axes[0], artist_type)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_pve_and_scree_plots_show_model_values():
    model = streampca.fit(X, 4)
    np.testing.assert_allclose(
        streampca.plots.pve(model).axes[0].lines[0].get_ydata(), model.evaluate(X).pve_curve
    )
    np.testing.assert_allclose(
        streampca.plots.scree(model).axes[0].lines[0].get_ydata(), model.explained_variance
    )
