"""Comparing feature labels, scalar coordinates and sample labels between inputs and models."""

import pickle
import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from rasterio import Affine

import streampca
from tests.readers.geotiff import UTM_TRANSFORM, write_geotiff
from tests.reference import assert_matches_svd, make_factor_data, preprocess

VALUES = make_factor_data(24, 24)
FIELD = xr.DataArray(
    VALUES.reshape(24, 3, 8),
    {
        "time": pd.date_range("2000", periods=24, freq="MS"),
        "lat": [-10.0, 0, 10],
        "lon": np.arange(8) * 45 + 0.1,
    },
    name="z",
)

pytestmark = pytest.mark.filterwarnings("ignore:Variable names are not unique")


def assign_level(field, level, units="hPa"):
    return field.assign_coords(level=((), level, {"units": units} if units else {}))


def list_warnings(operation, *arguments, **options):
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        operation(*arguments, **options)
    return [str(r.message) for r in records if r.category is streampca.StreamPCAWarning]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("align", [None, "intersect", "union"])
def test_longitudes_match_modulo_360(align, is_sorted, dtype):
    shifted = FIELD.assign_coords(lon=((FIELD.lon + 180) % 360 - 180).astype(dtype))
    shifted = shifted.sortby("lon") if is_sorted else shifted
    model = streampca.fit([FIELD[:12], shifted[12:]], 2, align=align)
    assert_matches_svd(model, preprocess(VALUES))
    np.testing.assert_array_equal(model.to_xarray().lon, FIELD.lon)
    expected = preprocess(VALUES) @ model.components.T
    np.testing.assert_allclose(model.transform(shifted), expected, atol=1e-9)


def test_axis_that_is_not_longitude_is_not_cyclic():
    field = FIELD.rename(lon="wavelength")
    with pytest.raises(streampca.InputError, match=r"is 360\.1 instead of 0\.1"):
        streampca.fit(field, 2).transform(field.assign_coords(wavelength=field.wavelength + 360))


@pytest.mark.parametrize("align", [None, "intersect"])
def test_other_grid_is_refused_with_advice_to_regrid(align):
    model = streampca.fit(FIELD, 2)
    for query in (FIELD.assign_coords(lat=FIELD.lat + 1), FIELD.interp(lat=[-5, 5])):
        with pytest.raises(streampca.InputError, match=r"lat from -10 to 10 \(3 values.*Regrid"):
            model.transform(query, align=align)


def create_cells(values, symbols, gene_ids):
    var = pd.DataFrame({"gene_ids": gene_ids}, symbols)
    return anndata.AnnData(scipy.sparse.csr_array(values), var=var)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("columns", [[0, 2, 3], [0, 2, 1, 3]])
def test_repeated_symbols_are_matched_by_gene_id(columns, on_disk):
    values, symbols = VALUES[:, :4], np.array(["A", "TBCE", "TBCE", "B"])
    gene_ids = np.array(["E1", "E2", "E3", "E4"])
    cells = create_cells(values, symbols, gene_ids)
    query = create_cells(values[:, columns], symbols[columns], gene_ids[columns])
    if on_disk:
        query.write_h5ad(query := "query.h5ad")
    padded, model = values * np.isin(range(4), columns), streampca.fit(cells, 2)
    expected = (padded - model.mean) @ model.components.T
    np.testing.assert_allclose(model.transform(query, align="intersect"), expected, atol=1e-9)
    union = streampca.fit([query, cells], 2, align="union")
    order = pd.Index(gene_ids).get_indexer(union.features.coordinates["gene_ids"].values)
    assert_matches_svd(union, preprocess(np.vstack([padded, values])[:, order]))


def test_names_made_unique_match_the_repeated_names():
    cells = anndata.AnnData(VALUES[:, :3], var=pd.DataFrame(index=["A", "nan", "A"]))
    model = streampca.fit(cells, 2)
    cells.var_names_make_unique()
    model.to_anndata(cells)
    expected = preprocess(VALUES[:, :3]) @ model.components.T
    np.testing.assert_allclose(cells.obsm["X_pca"], expected, atol=1e-5)


def test_stacking_other_levels_needs_an_option():
    inputs = [assign_level(FIELD[:12], 500), assign_level(FIELD[12:], 850)]
    for data in (inputs, iter(inputs)):
        with pytest.raises(streampca.InputError, match=r"level=850 hPa.*level=500 hPa.*concat"):
            streampca.fit(data, 2)
    first, second = (streampca.Accumulator().update(field) for field in inputs)
    with pytest.raises(streampca.InputError, match=r"level=850 hPa.*level=500 hPa"):
        first.merge(second)
    assert not list_warnings(streampca.fit(iter(inputs), 2, concat="samples").transform, inputs)
    for options in ({"concat": "samples"}, {"select": {"level": [500, 850]}}):
        model = streampca.fit(inputs, 2, **options)
        assert_matches_svd(model, preprocess(VALUES))
        assert not list_warnings(model.transform, inputs)


def test_stored_model_refuses_another_level():
    assign_level(FIELD, 500).to_netcdf("z500.nc")
    fitted = streampca.fit("z500.nc", 2)
    for model in (streampca.load(fitted.save("m.zarr")), pickle.loads(pickle.dumps(fitted))):
        with pytest.raises(streampca.InputError, match=r"level=850 hPa.*level=500 hPa"):
            model.transform(assign_level(FIELD, 850))
        for query in (FIELD, assign_level(FIELD, np.float32(500), "mbar")):
            assert not list_warnings(model.transform, query)
        assert not list_warnings(model.transform, assign_level(FIELD, 850), concat="samples")


def test_each_variable_is_compared_with_its_own_level():
    fields = [assign_level(FIELD, 500), assign_level(FIELD[::-1].rename("t"), 850)]
    model = streampca.fit(fields, 2, concat="features")
    assert not list_warnings(model.transform, fields)
    with pytest.raises(streampca.InputError, match=r"level=500 hPa.*level=850 hPa"):
        model.transform([fields[0], assign_level(fields[1], 500)])


def test_scalar_without_units_gives_a_warning_and_a_scalar_date_does_not():
    model = streampca.fit(assign_level(FIELD, 1, units=None), 2)
    (message,) = list_warnings(model.transform, assign_level(FIELD, 2, units=None))
    assert "level=2" in message
    blocks = (assign_level(FIELD, level, units=None) for level in range(3))
    (message,) = list_warnings(streampca.fit, blocks, 2)
    assert "level=1" in message
    forecasts = [
        FIELD[start : start + 12].assign_coords(issued=FIELD.time.values[start], step=step)
        for start, step in ((0, np.timedelta64(6, "h")), (12, np.timedelta64(12, "h")))
    ]
    assert not list_warnings(streampca.fit, forecasts, 2)


def test_repeated_time_steps_give_a_warning():
    FIELD[:15].to_netcdf("a.nc")
    FIELD[12:].to_netcdf("b.nc", encoding={"time": {"units": "hours since 1990-01-01"}})
    (message,) = list_warnings(streampca.fit, ["a.nc", "b.nc"], 2)
    assert message.startswith("3 time step(s) repeat")
    assert "time=2001-01-01 in a.nc:/z and b.nc:/z" in message
    assert not list_warnings(streampca.fit, ["a.nc", "b.nc"], 2, select={"time": "2000"})
    members = [FIELD.expand_dims(member=[member], axis=1) for member in (1, 2)]
    assert not list_warnings(streampca.fit, members, 2, sample_axes="time,member")


def test_overlap_at_the_end_of_a_long_input_gives_a_warning():
    times = pd.date_range("2000", periods=200_000, freq="h")
    series = xr.DataArray(np.ones((len(times), 2)), {"time": times}, ("time", "x"))
    dataset = streampca.open([series[:100_005], series[100_000:]], sample_axes="time")
    (message,) = dataset.describe_reading().warnings
    assert message.startswith("At least 5 time step(s) repeat")


def test_repeated_text_labels_give_a_note_and_row_numbers_do_not():
    frame = pd.DataFrame(VALUES[:, :4], [f"s{index}" for index in range(24)])
    (note,) = streampca.open([frame[:13], frame[11:]]).describe_reading().notes
    assert note.startswith("2 sample label(s) repeat")
    assert "s11" in note
    assert not list_warnings(streampca.fit, [frame[:13], frame[11:]], 2)
    assert not streampca.open([anndata.AnnData(VALUES)] * 2).describe_reading().notes


def test_geotiffs_are_compared_by_extent_and_projection():
    first = write_geotiff("a.tif")
    shifted = write_geotiff("b.tif", UTM_TRANSFORM @ Affine.translation(0.5, 0))
    with pytest.raises(streampca.InputError, match=r"x\[0\] is .*Regrid"):
        streampca.fit([first, shifted], 2, sample_axes=0)
    other_zone = write_geotiff("c.tif", crs="EPSG:32634")
    (message,) = list_warnings(streampca.fit, [first, other_zone], 2, sample_axes=0)
    assert "UTM zone 34N" in message
