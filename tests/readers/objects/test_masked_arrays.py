"""A masked value is missing however it arrives, and a proxy's slices decide its dtype."""

import dask.array as da
import netCDF4
import numpy as np
import pytest

import streampca

STORED = np.random.default_rng(0).integers(0, 100, (40, 6)).astype("i2")
STORED[[17, 30], [1, 4]] = -999
MASKED = np.ma.masked_equal(STORED, -999)


class Proxy:
    """Declares the stored integer dtype, like nibabel. Complete slices have no mask."""

    shape, dtype = STORED.shape, STORED.dtype

    def __init__(self, scale=1):
        self.scale = scale

    def __getitem__(self, region):
        values = MASKED[region] * self.scale
        return values if np.ma.is_masked(values) else values.data


class ForeignProxy(Proxy):
    dtype = "int16 of its own"


class Convertible:
    def __array__(self, dtype=None, copy=None):
        return MASKED


ROUTES = {
    "array": lambda: MASKED,
    "objects": lambda: MASKED.astype(object),
    "list of blocks": lambda: [MASKED[:20], MASKED[20:]],
    "list of rows": lambda: list(MASKED),
    "list of numbers": lambda: [list(row) for row in MASKED],
    "dask": lambda: da.from_array(MASKED, chunks=7),
    "dask masks it": lambda: da.ma.masked_equal(da.from_array(STORED, chunks=7), -999),
    "proxy": Proxy,
    "foreign proxy": ForeignProxy,
    "convertible": Convertible,
}


@pytest.mark.parametrize("route", ROUTES)
def test_masked_values_are_missing(route, large_job):
    model = streampca.fit(ROUTES[route](), 2, missing="mean")
    np.testing.assert_allclose(model.mean, MASKED.mean(0), rtol=1e-6)


@pytest.mark.parametrize("form", [lambda row: row, list, lambda row: row[None]])
def test_masked_values_in_stream_are_missing(form):
    stream = streampca.Accumulator(missing="drop-samples")
    for row in MASKED:
        stream.update(form(row))
    np.testing.assert_allclose(stream.finish(2).mean, np.ma.compress_rows(MASKED).mean(0))


@pytest.mark.parametrize("always_mask", [True, False])
def test_packed_netcdf4_variable_is_decoded(always_mask, large_job):
    with netCDF4.Dataset("x.nc", "w") as file:
        dims = file.createDimension("time", 40), file.createDimension("x", 6)
        variable = file.createVariable("v", "i2", dims, fill_value=-999)
        variable[:] = STORED
        variable.scale_factor, variable.add_offset = 1e-4, 1e6
        variable.set_always_mask(always_mask)
        model = streampca.fit(variable, 2, missing="drop-samples")
        expected = np.ma.compress_rows(variable[:]).std(0, ddof=1)
    np.testing.assert_allclose(model.std, expected, rtol=1e-5)


def test_proxy_dtype_is_inferred_from_slices():
    model = streampca.fit(Proxy(scale=0.1), 2, missing="mean")
    np.testing.assert_allclose(model.mean, MASKED.mean(0) / 10)


def test_dask_blocks_with_undeclared_dtype_are_refused():
    halves = da.from_array(STORED, chunks=7).map_blocks(lambda block: block / 2, meta=STORED[:0])
    with pytest.raises(streampca.InputError, match="gives float64 values"):
        streampca.fit(halves, 2)


@pytest.mark.parametrize("form", [lambda weights: weights, list, da.from_array])
def test_masked_weight_is_refused(form):
    weights = form(np.ma.masked_array(np.ones(40), np.arange(40) == 3))
    with pytest.raises(streampca.InputError, match="nan for sample 3"):
        streampca.fit(STORED, 2, sample_weight=weights)
    with pytest.raises(streampca.InputError, match="nan for sample 3"):
        streampca.Accumulator().update(STORED, weights)
