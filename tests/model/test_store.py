"""Stored models of format 3 load with the same metadata, and give the same results.

`python -m tests.model.test_store` writes the fixtures. Do not rewrite them for a later format.
"""

import json

import numpy as np
import pytest
import xarray as xr

import streampca
from tests.conftest import REPO_ROOT
from tests.reference import assert_matches_svd, compute_regression_residuals, preprocess

MODEL_DIRECTORY = REPO_ROOT / "tests" / "models"
VALUES = np.arange(24.0 * 17).reshape(24, 17) ** 2 % 23
MONTHS = np.arange(24) % 12 + 1


def create_dataset():
    """Return monthly means of two variables on different grids, dated at the end of each month."""
    edges = 30.0 * np.arange(25)
    time_attrs = {"units": "days since 2000-01-01", "calendar": "360_day", "bounds": "time_bnds"}
    variables = {
        "sst": (("time", "lat", "lon"), VALUES[:, :12].reshape(24, 3, 4), {"units": "K"}),
        "flow": (("time", "station"), VALUES[:, 12:], {"units": "m3 s-1"}),
        "time_bnds": (("time", "nbnd"), np.column_stack([edges[:-1], edges[1:]])),
    }
    coordinates = {
        "time": ("time", edges[1:], time_attrs),
        "lat": [-30.0, 0, 30],
        "lon": [0.0, 90, 180, 270],
        "station": list("abcdé"),
    }
    return xr.Dataset(variables, coordinates)


def write_fixtures():
    dataset = create_dataset()
    models = {
        "format-3": streampca.fit(dataset, 3, dataset="sst", center_by="time.month", scale=True),
        "format-3-variables": streampca.fit(
            dataset.isel(time=slice(16)), 3, dataset=["sst", "flow"], updatable=True
        ),
    }
    scores = {}
    for name, model in models.items():
        model.save(MODEL_DIRECTORY / f"{name}.zarr", overwrite=True)
        scores[name] = np.asarray(model.transform(dataset)).tolist()
    (MODEL_DIRECTORY / "format-3.json").write_text(json.dumps({"scores": scores}) + "\n")


def load_fixture(name):
    return streampca.load(MODEL_DIRECTORY / f"{name}.zarr")


@pytest.mark.parametrize("name", ["format-3", "format-3-variables"])
def test_transform_matches_stored_scores(name):
    attrs = json.loads((MODEL_DIRECTORY / f"{name}.zarr" / ".zattrs").read_text())
    assert json.loads(attrs["streampca"])["format"] == 3
    expected = json.loads((MODEL_DIRECTORY / "format-3.json").read_text())["scores"][name]
    model = load_fixture(name)
    for each in (model, streampca.load(model.save("copy.zarr"))):
        np.testing.assert_allclose(each.transform(create_dataset()), expected, atol=1e-10)


def test_single_variable_model_matches_reference():
    model = load_fixture("format-3")
    assert_matches_svd(
        model, preprocess(compute_regression_residuals(VALUES[:, :12], MONTHS), scale=True)
    )
    assert "midpoints" in " ".join(model.summary()["reading_notes"])


def test_each_variable_has_its_own_grid():
    model, dataset = load_fixture("format-3-variables"), create_dataset()
    assert_matches_svd(model, preprocess(VALUES[:16]))
    for name, columns in (("sst", slice(12)), ("flow", slice(12, None))):
        components = model.to_xarray(variable=name).components
        assert components.dims[1:] == dataset[name].dims[1:]
        for dim in components.dims[1:]:
            assert components[dim].values.tolist() == dataset[dim].values.tolist()
        np.testing.assert_array_equal(
            components.values.reshape(3, -1), model.components[:, columns]
        )


def test_model_with_several_variables_is_updatable():
    updated = load_fixture("format-3-variables").update(create_dataset().isel(time=slice(16, None)))
    assert_matches_svd(updated, preprocess(VALUES))


if __name__ == "__main__":
    write_fixtures()
