"""GeoTIFF coordinates and CRS, compared with GDAL's through rioxarray."""

import numpy as np
import pyproj
import pytest
import rioxarray
import tifffile
from rasterio.transform import Affine

import streampca
from tests.readers.geotiff import BANDS, UTM_TRANSFORM, write_geotiff
from tests.reference import assert_matches_svd, preprocess


def open_variable(path):
    return streampca.open(path, sample_axes="image,y,x").selected_inputs[0].variable


@pytest.mark.parametrize("raster_type", ["Area", "Point"])
@pytest.mark.parametrize(
    ("transform", "crs", "names"),
    [
        (UTM_TRANSFORM, "EPSG:32633", {"x", "y"}),
        (Affine(0.25, 0, -10, 0, 0.5, 40), "EPSG:4326", {"x", "y"}),
        (Affine(30, 5, 500_000, 4, -20, 4e6), "EPSG:32633", {"xc", "yc"}),
    ],
)
def test_coordinates_and_crs_match_gdal(transform, crs, names, raster_type):
    variable = open_variable(write_geotiff("scene.tif", transform, crs, raster_type))
    assert set(variable.coordinates) == names
    with rioxarray.open_rasterio("scene.tif") as expected:
        for name, coordinate in variable.coordinates.items():
            assert coordinate.dims == expected[name].dims
            np.testing.assert_allclose(coordinate.values, expected[name], rtol=1e-14)
    description = variable.description()
    grid_mapping = description.grid_mappings[description.attrs["grid_mapping"]]
    assert pyproj.CRS.from_cf(dict(grid_mapping.attrs)) == pyproj.CRS(crs)


def test_user_defined_crs_keeps_its_geo_keys():
    variable = open_variable(write_geotiff("scene.tif", crs="+proj=sinu +lon_0=15 +datum=WGS84"))
    attrs = variable.description().grid_mappings["spatial_ref"].attrs
    assert "crs_wkt" not in attrs
    assert attrs["ProjCenterLongGeoKey"] == 15


def test_model_without_coordinates_applies_to_geotiff():
    pixels = BANDS.transpose(1, 2, 0)
    tifffile.imwrite("plain.tif", pixels, photometric="minisblack", planarconfig="contig")
    model = streampca.fit("plain.tif", 2, sample_axes="image,color")
    actual = model.transform(write_geotiff("scene.tif"))
    np.testing.assert_allclose(actual, model.transform("plain.tif"), atol=1e-5)


def test_transparency_mask_is_not_a_candidate_and_selects_samples():
    mask = BANDS[0] > -1
    path = write_geotiff("scene.tif", mask=mask)
    model = streampca.fit(path, 2, sample_axes="image,y,x")
    assert model.n_samples == mask.size
    assert "mask series/1 is not applied" in model.summary()["reading_notes"][0]
    model = streampca.fit(path, 2, sample_axes="image,y,x", select_samples="series/1")
    assert_matches_svd(model, preprocess(BANDS[:, mask].T))


def test_transparency_mask_selects_features():
    mask = BANDS[0] > -1
    path = write_geotiff("scene.tif", mask=mask)
    model = streampca.fit(path, 2, sample_axes="image,color", select_features="series/1")
    expected = streampca.fit(BANDS[:, mask], 2).explained_variance
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-5)
