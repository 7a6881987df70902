"""`sqrt-area` agrees with `cdo gridarea`, and `sqrt-coslat` is refused where it does not."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import streampca
from tests.reference import assert_matches_svd, make_factor_data, preprocess

requires_cdo = pytest.mark.skipif(not shutil.which("cdo"), reason="cdo is not installed")
ROTATED_GRID = """gridtype = projection
xsize = 30
ysize = 24
xname = rlon
xunits = degrees
yname = rlat
yunits = degrees
xfirst = -28
xinc = 1.5
yfirst = -23
yinc = 2
grid_mapping = rotated_pole
grid_mapping_name = rotated_latitude_longitude
grid_north_pole_latitude = 39.25
grid_north_pole_longitude = -162
"""
IRREGULAR_GRID = """gridtype = lonlat
xsize = 6
ysize = 8
xvals = 10 11 12.5 14.5 17 20
yvals = 60 56 53 51 50 49 47 44
"""
GRIDS = {
    "regular": "r144x72",
    "regular_with_poles": "r144x73",
    "gaussian": "n32",
    "irregular": IRREGULAR_GRID,
    "rotated": ROTATED_GRID,
}


def run_cdo(arguments):
    subprocess.run(["cdo", "-s", "-f", "nc4", "-b", "F64", *arguments.split()], check=True)


def write_field(grid, operators=""):
    """Write 12 maps on `grid` to field.nc, and return their values and CDO's cell areas."""
    if "\n" in grid:
        Path("grid.txt").write_text(grid)
        grid = "grid.txt"
    run_cdo(f"settaxis,2000-01-01,12:00:00,1day -duplicate,12 {operators} -const,1,{grid} grid.nc")
    dataset = xr.load_dataset("grid.nc")
    field = dataset["const"]
    field.values[...] = make_factor_data(12, field[0].size).reshape(field.shape)
    dataset.to_netcdf("field.nc")
    run_cdo("gridarea field.nc areas.nc")
    return field.values, xr.load_dataset("areas.nc").cell_area


def fit_area_weighted(data, **options):
    return streampca.fit(data, 2, feature_multiplier="sqrt-area", **options)


def assert_weights(model, areas, origin, rtol=1e-3):
    expected = np.asarray(areas).ravel() / np.mean(np.asarray(areas))
    np.testing.assert_allclose(model.multiplier**2, expected[model.kept_features], rtol=rtol)
    assert f"cell areas from the {origin}" in " ".join(model.summary()["reading_notes"])


def make_field(latitudes, longitudes):
    values = make_factor_data(12, len(latitudes) * len(longitudes)).reshape(12, len(latitudes), -1)
    coordinates = {"lat": latitudes, "lon": longitudes}
    return xr.DataArray(values, coordinates, ("time", "lat", "lon"), name="tas")


@requires_cdo
@pytest.mark.parametrize("grid_name", GRIDS)
def test_sqrt_area_from_rectilinear_coordinates_matches_cdo(grid_name):
    values, areas = write_field(GRIDS[grid_name])
    model = fit_area_weighted("field.nc")
    assert_weights(model, areas, "coordinates")
    assert_matches_svd(model, preprocess(values, feature_multiplier=model.multiplier))


@requires_cdo
@pytest.mark.parametrize("grid_type", ["curvilinear", "unstructured"])
@pytest.mark.parametrize("open_input", [str, xr.load_dataset])
def test_sqrt_area_from_vertices_matches_cdo(grid_type, open_input):
    _, areas = write_field(ROTATED_GRID, f"-setgridtype,{grid_type}")
    assert_weights(fit_area_weighted(open_input("field.nc")), areas, "cell bounds", rtol=1e-6)


@requires_cdo
def test_sqrt_area_on_icosahedral_grid_matches_cdo():
    _, areas = write_field("gme4", "-setgridtype,unstructured")
    assert_weights(fit_area_weighted("field.nc"), areas, "cell bounds", rtol=1e-6)


@requires_cdo
def test_sqrt_area_from_curvilinear_centers_matches_cdo(monkeypatch):
    monkeypatch.setattr("streampca.readers.conventions.sphere.CELLS_PER_BATCH", 40)
    _, areas = write_field(ROTATED_GRID, "-setgridtype,curvilinear")
    field = xr.load_dataset("field.nc")["const"].drop_vars(["rlat", "rlon"], errors="ignore")
    assert_weights(fit_area_weighted(field), areas, "coordinates lat and lon", rtol=2e-3)


@requires_cdo
@pytest.mark.parametrize(
    ("grid_name", "select", "indexers"),
    [
        ("gaussian", {"lat": "30:90", "lon": "-20:20"}, {"lat": range(21), "lon": range(-7, 8)}),
        ("irregular", {"lat": "60,50,44", "lon": "11:15"}, {"lat": [0, 4, 7], "lon": [1, 2, 3]}),
        ("rotated", {"rlat": "0:30"}, {"rlat": range(12, 24)}),
    ],
)
def test_sqrt_area_after_select_keeps_stored_cell_sizes(grid_name, select, indexers):
    _, areas = write_field(GRIDS[grid_name])
    assert_weights(fit_area_weighted("field.nc", select=select), areas.isel(indexers), "coord")


@requires_cdo
def test_sqrt_area_after_select_on_curvilinear_grid_matches_cdo():
    write_field(ROTATED_GRID, "-setgridtype,curvilinear")
    model = fit_area_weighted("field.nc", select={"lat": "45:60", "lon": "0:30"})
    areas = xr.load_dataset("areas.nc").cell_area
    is_inside = (abs(areas.lat - 52.5) <= 7.5) & (abs(areas.lon - 15) <= 15)
    region = {dim: np.flatnonzero(is_inside.any(set(areas.dims) - {dim})) for dim in areas.dims}
    assert np.count_nonzero(model.kept_features) == is_inside.sum()
    assert_weights(model, areas.isel(region), "cell bounds", rtol=1e-6)


@requires_cdo
@pytest.mark.parametrize("grid_name", ["regular", "regular_with_poles", "gaussian"])
@pytest.mark.parametrize("select", [None, {"lat": "70:90"}])
def test_sqrt_coslat_is_accepted_on_regular_and_gaussian_grids(grid_name, select):
    write_field(GRIDS[grid_name])
    model = streampca.fit("field.nc", 2, feature_multiplier="sqrt-coslat", select=select)
    expected = np.sqrt(np.cos(np.deg2rad(model.features.coordinates["lat"].values)))
    np.testing.assert_allclose(model.multiplier.reshape(model.feature_shape)[:, 0], expected)


@requires_cdo
@pytest.mark.parametrize(
    ("grid", "operators"),
    [(IRREGULAR_GRID, ""), (ROTATED_GRID, "-setgridtype,curvilinear")],
    ids=["irregular", "curvilinear"],
)
def test_sqrt_coslat_is_refused_where_not_proportional_to_area(grid, operators):
    write_field(grid, operators)
    with pytest.raises(streampca.OptionError, match=r"not an area weight.*sqrt-area"):
        streampca.fit("field.nc", 2, feature_multiplier="sqrt-coslat")


@pytest.mark.parametrize("decode_coords", [None, True, "all"])
def test_cell_measures_take_precedence_and_may_be_missing_over_land(decode_coords):
    field = make_field([0.0, 10, 20], [0.0, 10]).assign_attrs(cell_measures="area: areacello")
    areas = np.array([[1.0, 2], [3, np.nan], [5, 9]])
    field[:, 1, 1] = np.nan
    xr.Dataset({"tas": field, "areacello": (("lon", "lat"), areas.T)}).to_netcdf("field.nc")
    data = xr.load_dataset("field.nc", decode_coords=decode_coords) if decode_coords else "field.nc"
    model = fit_area_weighted(data)
    np.testing.assert_allclose(model.multiplier**2, np.array([1, 2, 3, 5, 9]) / 4)


def test_axis_bounds_are_used_when_cell_measures_are_external():
    dataset = make_field([5.0, 20, 60], [0.0, 15, 30]).to_dataset()
    dataset.tas.attrs["cell_measures"] = "area: areacella"
    dataset["lat_bnds"] = ("lat", "bnds"), [[0.0, 10], [10, 30], [30, 90]]
    dataset["lon_bnds"] = ("lon", "bnds"), [[355.0, 5], [5, 25], [25, 35]]
    dataset.lat.attrs["bounds"], dataset.lon.attrs["bounds"] = "lat_bnds", "lon_bnds"
    areas = np.outer(np.diff(np.sin(np.deg2rad([0, 10, 30, 90]))), [10, 20, 10])
    assert_weights(fit_area_weighted(dataset), areas, "cell bounds lat_bnds", rtol=1e-12)


def test_gap_between_regions_does_not_widen_cells():
    field = make_field([-40.0, -30, 30, 40], [0.0, 10, 20, 330, 340, 350])
    cosines = np.cos(np.deg2rad(field.lat)).broadcast_like(field[0])
    assert_weights(fit_area_weighted(field), cosines, "coordinates", rtol=1e-12)
    streampca.fit(field, 2, feature_multiplier="sqrt-coslat")


def test_wide_cells_on_gaussian_grid_match_quadrature_weights():
    # CDO joins the corners by great circles, and is 4% off for cells that are 30° wide.
    sines, weights = np.polynomial.legendre.leggauss(32)
    field = make_field(np.rad2deg(np.arcsin(sines)), np.arange(0.0, 360, 30))
    areas = fit_area_weighted(field).multiplier.reshape(32, 12)[1:-1, 0] ** 2
    np.testing.assert_allclose(areas, weights[1:-1] / weights.mean(), rtol=2e-3)


def test_stacked_regular_grid_has_areas_only_if_complete():
    stacked = make_field([0.0, 30, 60], [0.0, 10, 20]).stack(cell=("lat", "lon"))
    stacked = stacked.reset_index("cell")
    assert_weights(fit_area_weighted(stacked), np.cos(np.deg2rad(stacked.lat)), "coordinates")
    streampca.fit(stacked[:, 1:], 2, feature_multiplier="sqrt-coslat")
    with pytest.raises(streampca.OptionError, match="cannot determine the cell areas"):
        fit_area_weighted(stacked[:, 1:])


def test_scattered_points_without_bounds_are_refused():
    latitudes, longitudes = np.random.default_rng(0).uniform(0, 80, (2, 20))
    coordinates = {"lat": ("cell", latitudes), "lon": ("cell", longitudes)}
    field = xr.DataArray(make_factor_data(12, 20), coordinates, ("time", "cell"))
    with pytest.raises(streampca.OptionError, match=r"only on a regular grid.*sqrt-area"):
        streampca.fit(field, 2, feature_multiplier="sqrt-coslat")
    with pytest.raises(streampca.OptionError, match="cannot determine the cell areas"):
        fit_area_weighted(field.values)


def test_sqrt_area_covers_the_union_of_aligned_inputs():
    field = make_field([0.0, 20, 40, 60], [0.0, 10])
    model = fit_area_weighted([field[:6, :3], field[6:, 1:]], align="union", missing="mean")
    assert_weights(model, np.cos(np.deg2rad(field.lat)).broadcast_like(field[0]), "coordinates")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("latitudes", "longitudes"),
    [
        (np.round(40 + np.arange(30) / 12, 2), np.round(300 + np.arange(7) / 12, 2)),
        (np.round(np.arange(30) / 24, 2), np.round(np.r_[0:9, 10:15, 8000:8009] / 24, 2)),
        ([-30, -20, -10, 10, 20, 30], [0, 30, 60]),
        ([0, 10, 20], [0, 30, 60, 90, 150, 180, 210]),
    ],
    ids=["rounded", "rounded_with_gaps", "row_removed", "column_removed"],
)
def test_cells_on_uniform_lattice_are_one_step_wide(latitudes, longitudes, dtype):
    field = make_field(np.array(latitudes, dtype), np.array(longitudes, dtype))
    cosines = np.cos(np.deg2rad(field.lat.astype(float))).broadcast_like(field[0])
    assert_weights(fit_area_weighted(field), cosines, "coordinates", rtol=1e-6)
    stacked = field.stack(cell=("lat", "lon")).reset_index("cell")
    for data, expected in (
        (field, cosines.values.ravel()),
        (stacked[:, 1:], cosines.values.flat[1:]),
    ):
        model = streampca.fit(data, 2, feature_multiplier="sqrt-coslat")
        np.testing.assert_allclose(model.multiplier**2, expected, rtol=1e-6)


@pytest.mark.parametrize("steps", [[1, 1, 1, 1, 2, 2], [0.5] * 6 + [0.6] * 6, [3, 4, 4, 4, 3]])
def test_variable_resolution_is_not_a_uniform_lattice(steps):
    field = make_field([0.0], np.cumsum([0.0, *steps]))
    assert_weights(fit_area_weighted(field), np.gradient(field.lon), "coordinates", rtol=1e-9)
