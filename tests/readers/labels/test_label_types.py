"""Labels of every dtype round-trip through every output, and times convert between inputs."""

import re

import anndata
import cftime
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import streampca
from tests.reference import make_factor_data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
X = make_factor_data(6, 6)
NAMES = ["a", "bb", "é", "dddd", "e", "f"]
DAYS = pd.date_range("2020-03-27", periods=6)
LOCAL = DAYS.tz_localize("Europe/Paris")  # the clocks change on the third day
# Each index, with what xarray should read in an output.
INDEXES = {
    "dates": (DAYS, DAYS),
    "missing dates": (DAYS.insert(0, pd.NaT)[:6],) * 2,
    "durations": (DAYS - DAYS[2],) * 2,
    "time zone": (LOCAL, LOCAL.tz_convert(None)),
    "periods": (DAYS.to_period(), DAYS.strftime("%Y-%m-%d")),
    "categorical": (pd.CategoricalIndex(NAMES), NAMES),
    "categorical dates": (pd.CategoricalIndex(DAYS), DAYS),
    "nullable": (pd.Index([1, 2, 3, None, 5, 6], "Int64"), [1, 2, 3, np.nan, 5, 6]),
    "nullable text": (pd.Index([*NAMES[:5], None], "string"), [*NAMES[:5], ""]),
    "booleans": (pd.Index([True, False] * 3), [True, False] * 3),
    "bytes": (pd.Index([name.encode() for name in NAMES]), NAMES),
    "levels": (
        pd.MultiIndex.from_product([["a", "b"], [1, 2, 3]]),
        [f"('{letter}', {number})" for letter in "ab" for number in (1, 2, 3)],
    ),
}


def load_output(path, **options):
    engine = "zarr" if path.suffix == ".zarr" else "netcdf4"
    return xr.load_dataset(path, engine=engine, **options)


def assert_labels(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    if expected.dtype.kind in "UO":
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.dtype.kind == expected.dtype.kind
        np.testing.assert_array_equal(actual, expected)


def assert_labels_round_trip(data, expected):
    """Check the `expected` labels, by name, in the outputs of a saved and reloaded model."""
    model = streampca.load(streampca.fit(data, 2, sample_axes=0).save("m.zarr"))
    for suffix in (".zarr", ".nc"):
        output = load_output(model.reconstruct(data, out=f"r{suffix}"))
        for name, labels in expected.items():
            assert_labels(output[name], labels)
    exported = model.to_xarray()
    for name in expected.keys() & model.features.coordinates.keys():
        assert_labels(exported[name], expected[name])


@pytest.mark.parametrize("case_name", INDEXES)
def test_pandas_index_round_trips(case_name):
    index, expected = INDEXES[case_name]
    assert_labels_round_trip(
        pd.DataFrame(X, index, index), {"sample": expected, "column": expected}
    )


@pytest.mark.parametrize(
    "case_name", ["durations", "time zone", "categorical", "nullable", "levels"]
)
def test_xarray_index_round_trips(case_name):
    index, expected = INDEXES[case_name]
    field = xr.DataArray(pd.DataFrame(X, columns=index), dims=("row", "label"))
    assert_labels_round_trip(field, {"label": expected})


@pytest.mark.parametrize("case_name", ["NETCDF3_64BIT", "NETCDF4", "zarr"])
def test_stored_coordinates_round_trip(case_name):
    stored = {
        "station": np.array([name.encode() for name in NAMES]),
        "name": ("station", NAMES),
        "day": ("station", DAYS),
        "lead": ("station", DAYS - DAYS[0]),
        "coastal": ("station", [True, False] * 3),
        "height": ("station", [1, 2, np.nan, 4, 5, 6], {}, {"dtype": "i2", "_FillValue": -1}),
    }
    field = xr.Dataset({"x": (("row", "station"), X)}, stored)
    field.to_zarr("x", zarr_format=2) if case_name == "zarr" else field.to_netcdf(
        "x", format=case_name
    )
    expected = {name: field[name].values for name in stored} | {"station": NAMES}
    assert_labels_round_trip("x", expected)


@pytest.mark.parametrize("case_name", ["dates", "missing dates", "durations", "time zone"])
def test_parquet_times_round_trip(case_name):
    index, expected = INDEXES[case_name]
    frame = pd.DataFrame(X, index, NAMES)
    frame[:2].to_parquet("p0.parquet"), frame[2:].to_parquet("p1.parquet")
    assert_labels_round_trip("p?.parquet", {"sample": expected})


def test_each_level_of_a_multiindex_labels_the_samples():
    frame = pd.DataFrame(X, pd.MultiIndex.from_arrays([NAMES, DAYS], names=["site", None]))
    assert_labels_round_trip(frame, {"site": NAMES, "sample_level_1": DAYS})


def test_character_labels_use_encoding_attribute():
    field = xr.Dataset({"x": (("row", "station"), X)}, {"station": NAMES})
    field.to_netcdf("x.nc", encoding={"station": {"dtype": "S1"}})
    with netCDF4.Dataset("x.nc", "a") as file:
        file["station"]._Encoding = "latin-1"
        expected = file["station"][:].tolist()
    assert streampca.fit("x.nc", 2).feature_names.tolist() == expected != NAMES


def test_zarr_datetime64_and_float16_labels_round_trip():
    group = zarr.create_group("x.zarr", zarr_format=2)
    arrays = {"x": (X, ["day", "band"]), "day": (DAYS.values, ["day"])}
    arrays["band"] = (np.arange(6, dtype="f2"), ["band"])
    for name, (values, dims) in arrays.items():
        attrs = {"_ARRAY_DIMENSIONS": dims}
        group.create_array(name, data=values, fill_value=None, attributes=attrs)
    assert_labels_round_trip("x.zarr", {"day": DAYS, "band": np.arange(6.0)})


def test_missing_category_code_decodes_as_nan():
    cells = anndata.AnnData(X, pd.DataFrame({"kind": pd.Categorical([*NAMES[:5], None])}, NAMES))
    cells.write_zarr("x.zarr")
    zarr.open_group("x.zarr/obs", use_consolidated=False).attrs["_index"] = "kind"
    assert_labels_round_trip("x.zarr", {"obs": [*NAMES[:5], "nan"]})


def concatenate_times(*inputs, **options):
    """Return the scores' time axis for files, each specified as (numbers, units, calendar)."""
    for file_index, (numbers, units, calendar) in enumerate(inputs):
        time = ("time", numbers, {"units": units, "calendar": calendar})
        field = xr.Dataset({"x": (("time", "station"), X[: len(numbers)])}, {"time": time})
        field.to_netcdf(f"p{file_index}.nc")
    return load_output(streampca.fit(X, 2).transform("p?.nc", out="s.nc"), **options).time


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "julian"])
def test_concatenated_times_match_cftime(calendar):
    inputs = [
        ([0, 1, 400], "days since 1500-02-28", calendar),
        ([0, 7], "hours since 2001-1-1 06:30:00 +02:00", calendar),
        ([0.5, 90.25], "Minutes since 1999-12-30T12:00:00Z", calendar),
    ]
    time = concatenate_times(*inputs, decode_times=False)
    expected = np.concatenate([cftime.num2date(*spec) for spec in inputs])
    assert cftime.num2date(time.values, time.units, calendar).tolist() == expected.tolist()


def test_months_since_count_calendar_months():
    epochs = ["months since 2000-01-01", "months since 2001-03", "years since 2002"]
    time = concatenate_times(*[([0, 1], units, "standard") for units in epochs], decode_times=False)
    assert (time.units, time.values.tolist()) == (epochs[0], [0, 1, 14, 15, 24, 36])


def test_times_of_two_calendars_are_stacked_as_text():
    time = concatenate_times(*[([59], "days since 2000-01-01", c) for c in ("360_day", "standard")])
    assert time.values.tolist() == ["2000-02-30 00:00:00", "2000-02-29 00:00:00"]


@pytest.mark.parametrize("origin", [pd.Timestamp("2020-01-01"), pd.Timedelta(0)])
def test_concatenated_frames_preserve_nanoseconds(origin):
    steps = (["0D", "1D", None], ["900D 1ns", "900D 5ns"], ["36h"])
    indexes = [origin + pd.to_timedelta(spec) for spec in steps]
    frames = [pd.DataFrame(X[: len(index)], index) for index in indexes]
    scores = load_output(streampca.fit(X, 2).transform(frames, out="s.zarr"))
    assert_labels(scores["sample"], np.concatenate(indexes))


def test_conflicting_coordinate_is_dropped_on_concatenation():
    field = xr.DataArray(X.reshape(3, 2, 6), {"member": [1, 2]}, ("time", "member", "x"))
    for other, is_retained in [([1, 2], True), ([3, 4], False)]:
        data = [field, field.assign_coords(member=other)]
        samples = streampca.open(data, sample_axes=("time", "member")).samples
        assert ("member" in samples.coordinates) == is_retained


def test_netcdf4_appends_to_an_output():
    model, frame = streampca.fit(X, 2), pd.DataFrame(X, NAMES)
    path = model.transform(frame, out="s.nc")
    with netCDF4.Dataset(path, "a") as file:
        file.createVariable("depth", "f8", ("sample",))[:] = np.arange(6)
    assert load_output(path).depth.values.tolist() == list(range(6))
    np.testing.assert_allclose(load_output(path).scores, model.transform(X))
    with pytest.raises(streampca.OutputError, match="depth"):
        model.transform(frame, out="s.nc", overwrite=True)


@pytest.mark.parametrize("index", [DAYS, LOCAL, DAYS - DAYS[0]], ids=["dates", "zone", "durations"])
def test_times_along_the_features_are_compared_as_times(index):
    frame = pd.DataFrame(X, columns=index)
    model = streampca.load(streampca.fit(frame, 2, sample_axes=0).save("m.zarr"))
    hourly = index[0] + (index - index[0]) / 24  # the same numbers, in other units
    for other, position in ((index + pd.Timedelta("365D"), 0), (hourly, 1)):
        label = str(other[position]).removesuffix(" 00:00:00")
        message = re.escape(f"column[{position}] is {label} instead of")
        with pytest.raises(streampca.InputError, match=message):
            model.transform(pd.DataFrame(X, columns=other))
    is_date = index.dtype.kind == "M"
    naive = index.tz_convert(None) if index is LOCAL else index
    units = "minutes since 1900-01-01" if is_date else "minutes"
    field = xr.Dataset({"x": (("row", "column"), X)}, {"column": naive})
    field.to_netcdf("x.nc", encoding={"column": {"units": units}})
    np.testing.assert_allclose(model.transform("x.nc"), model.transform(X))


def test_legacy_label_encodings_match_new_data():
    flags = pd.Index([True, False] * 3)
    for stored, query in [(LOCAL.astype(object).map(str), LOCAL), (flags.astype("i1"), flags)]:
        model = streampca.fit(pd.DataFrame(X, columns=stored), 2)
        scores = model.transform(pd.DataFrame(X, columns=query))
        np.testing.assert_allclose(scores, model.transform(X))


def test_weights_are_aligned_by_duration():
    index = pd.to_timedelta(np.arange(6), "D")
    weights = pd.Series([*range(1, 7), 50], index.append(pd.to_timedelta(["1h"])))
    model = streampca.fit(pd.DataFrame(X, index), 2, sample_weight=weights)
    np.testing.assert_allclose(model.mean, np.average(X, 0, np.arange(1, 7)))
