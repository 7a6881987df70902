"""Opening inputs: the chosen matrix, and the errors for ambiguous or incompatible data."""

import json
import re
import shlex
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import streampca
from tests.reference import assert_matches_svd, make_counts, make_factor_data, preprocess

X = make_factor_data(200, 6)


def create_field(days=30, name="sst", start="2000", **attrs):
    coords = {"time": pd.date_range(start, periods=days), "lat": [0.0, 30, 60], "lon": [0.0, 1]}
    return xr.DataArray(
        make_factor_data(days, 6).reshape(days, 3, 2), coords, name=name, attrs=attrs
    )


@pytest.mark.parametrize("on_disk", [False, True])
def test_other_variable_or_units_are_refused(on_disk):
    def store(array, path):
        return (array.to_netcdf(path), path)[1] if on_disk else array

    sst = store(create_field(units="K"), "sst.nc")
    model = streampca.load(streampca.fit(sst, 2, updatable=True).save("m.zarr"))
    for other, message in (
        (store(create_field(name="slp"), "slp.nc"), "slp"),
        (store(create_field(units="degC"), "celsius.nc"), "degC"),
    ):
        for operation in (lambda x: streampca.fit([sst, x], 2), model.evaluate, model.update):
            with pytest.raises(streampca.InputError, match=message):
                operation(other)
    if on_disk:
        assert model.evaluate("slp.nc", dataset="slp").n_samples == 30


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("K", "kelvin", True),
        ("degC", "degrees_Celsius", True),
        ("m/s", "m s**-1", True),
        ("kg m-2 s-1", "kg/m^2/s", True),
        ("K", "", True),
        ("kg/(m2 s)", "kg m-2 s-1", True),
        ("W/m²", "W m-2", True),
        ("W·m⁻²", "W.m^(-2)", True),
        ("(m/s)^2", "m2 s-2", True),
        ("kg/(m2 s)", "kg m-2 s", False),
        ("W/m²", "W m-3", False),
        ("m", "mm", False),
        ("Pa", "hPa", False),
        ("m s-1", "m s-2", False),
        ("1", "1e-3", False),
    ],
)
def test_units_are_compared_across_spellings(first, second, is_same):
    inputs = [create_field(), create_field(units=first), create_field(units=second)]
    if is_same:
        assert streampca.fit(inputs, 2).n_samples == 90
    else:
        with pytest.raises(streampca.InputError, match="Convert it"):
            streampca.fit(inputs, 2)


def test_mask_that_differs_between_files_is_refused():
    for name, keep in (("a", "TTTFFF"), ("b", "FFFTTT"), ("c", "TTTFFF")):
        var = pd.DataFrame({"keep": [k == "T" for k in keep]}, list("uvwxyz"))
        anndata.AnnData(X, var=var).write_h5ad(f"{name}.h5ad")
    with pytest.raises(streampca.OptionError, match=r"differs .* a\.h5ad:var/keep"):
        streampca.fit("?.h5ad", 1, select_features="var/keep")
    for data, mask in (("[ac].h5ad", "var/keep"), ("?.h5ad", "a.h5ad:var/keep")):
        selected = streampca.fit(data, 1, select_features=mask).kept_features
        assert selected.tolist() == [True] * 3 + [False] * 3


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day"])
def test_range_of_years_or_positions_is_ambiguous(calendar):
    data = create_field(3000).assign_coords(
        time=xr.date_range("2000", periods=3000, calendar=calendar)
    )
    data.to_netcdf("f.nc")
    with pytest.raises(streampca.OptionError, match="years or positions") as error:
        streampca.fit("f.nc", 2, select_samples="2001:2006")
    years, positions = re.findall(r"select_samples='(\S+)':", str(error.value))
    expected = data.sel(time=slice("2001", "2006")).values
    assert_matches_svd(streampca.fit("f.nc", 2, select_samples=years), preprocess(expected))
    assert streampca.fit("f.nc", 2, select_samples=positions).n_samples == 5
    assert streampca.fit("f.nc", 2, select_samples="1000:2500").n_samples == 1500


def test_time_as_second_of_two_axes_is_ambiguous():
    data = xr.DataArray(X.T, dims=("station", "time"))
    with pytest.raises(streampca.OptionError, match=r"'time': N = 200.*\n.*'station': N = 6"):
        streampca.fit(data, 2)
    assert_matches_svd(model := streampca.fit(data, 2, sample_axes="time"), preprocess(X))
    assert model.transform(data).shape == (200, 2)


INDEXES = {
    "default": pd.RangeIndex(200),
    "numbers": pd.Index(1000 + 3 * np.arange(200)),
    "text": pd.Index([f"s{i}" for i in range(200)]),
    "dates": pd.date_range("2001", periods=200, freq="6h"),
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_index_and_series_are_joined_by_label(index):
    frame = pd.DataFrame(X, index).sort_values(0)
    subset_model = streampca.fit(frame, 2, select_samples=frame.index[:100])
    assert_matches_svd(subset_model, preprocess(frame.to_numpy()[:100]))
    weights = pd.Series(np.arange(200) % 3, index)
    expected = preprocess(X.repeat(np.arange(200) % 3, 0))
    assert_matches_svd(streampca.fit(frame, 2, sample_weight=weights), expected)
    selected = streampca.fit(frame[:150], 2, select_samples=weights > 0)
    assert_matches_svd(
        selected, preprocess(frame[:150][weights.loc[frame.index[:150]] > 0].to_numpy())
    )
    noun = "dates" if isinstance(index, pd.DatetimeIndex) else "labels"
    with pytest.raises(streampca.OptionError, match=f"lacks 50 of the data's {noun}"):
        streampca.fit(frame, 2, sample_weight=weights[50:])


def test_series_is_joined_by_index_or_identifier_column():
    ids = np.random.default_rng(0).permutation(200)
    frame = pd.DataFrame(X).assign(id=ids, number=ids[::-1]).sort_values(0)
    weights = pd.Series(np.arange(200) % 3)
    expected = preprocess(X.repeat(weights, 0))
    for series in (weights, weights.set_axis(pd.Index(ids, name="id"))):
        assert_matches_svd(
            streampca.fit(frame, 2, sample_labels="number", sample_weight=series), expected
        )


def test_missing_nexus_signal_is_refused():
    with h5py.File("x.nxs", "w") as file:
        file["entry/data/counts"] = h5py.ExternalLink("gone.h5", "/x")
        file["entry/data"].attrs["signal"] = "counts"
        file["entry/mask"] = X
    with pytest.raises(streampca.InputError, match=r"gone\.h5"):
        streampca.fit("x.nxs", 2)


def test_series_is_joined_to_a_file_by_label_or_by_default_index():
    (data := create_field(200)).to_netcdf("f.nc")
    weights, x = 1 + np.arange(200) % 3, data.values
    for series in (pd.Series(weights, data.time.values)[::-1], pd.Series(weights)):
        assert_matches_svd(
            streampca.fit("f.nc", 2, sample_weight=series), preprocess(x.repeat(weights, 0))
        )
    frame = pd.DataFrame(X, columns=list("abcdef"))
    factor = pd.Series(np.arange(1.0, 7), frame.columns)
    model = streampca.fit(frame, 2, feature_multiplier=factor[::-1])
    assert_matches_svd(model, preprocess(X, feature_multiplier=factor.to_numpy()))


@pytest.mark.parametrize(("yaml_list", "selected"), [('["4", "5"]', [0, 1]), ("[4, 5]", [4, 5])])
def test_quoted_labels_in_a_config_stay_labels(yaml_list, selected, shell):
    pd.DataFrame(X, columns=list("543210")).to_parquet("t.parquet")
    operation = f"input: t.parquet, n_components: 1, select_features: {yaml_list}, out: run"
    Path("jobs.yaml").write_text(f"jobs: [{{{operation}}}]")
    shell("run", "jobs.yaml")
    assert np.flatnonzero(streampca.load("run").kept_features).tolist() == selected


def test_reversed_or_shifted_axis_is_detected_at_a_large_offset():
    frequency = 1.42e9 + 10.0 * np.arange(6)
    data = xr.DataArray(X, dims=("sample", "frequency"), coords={"frequency": frequency})
    model = streampca.fit(data, 2)
    flipped = model.transform(data.assign_coords(frequency=frequency[::-1]))
    np.testing.assert_allclose(flipped, model.transform(X[:, ::-1]))
    with pytest.raises(streampca.InputError, match="other feature labels"):
        model.transform(data.assign_coords(frequency=frequency + 10))
    rounded = data.assign_coords(frequency=np.linspace(0.1, 0.7, 6))
    single = rounded.assign_coords(frequency=rounded.frequency.astype("f4"))
    assert streampca.fit([rounded, single], 2).n_samples == 400


@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.csr_array, scipy.sparse.csc_array])
@pytest.mark.parametrize("total", [10, "median"])
def test_normalize_total_refuses_negative_values(store, total):
    x = make_counts(40, 12)
    x[7, 3] = -1
    with pytest.raises(streampca.InputError, match="negative value at row 7, column 3"):
        streampca.fit(store(x), 2, normalize_total=total)
    assert streampca.fit(store(x), 2, normalize_total=total, select_samples="8:").n_samples == 32


def test_normalized_query_is_refused_by_a_model_of_counts():
    cells = anndata.AnnData(scipy.sparse.csr_matrix(x := make_counts(60, 20)))
    model = streampca.fit(cells, 3, normalize_total=100, log1p=True)
    cells.layers["counts"], cells.uns["log1p"] = cells.X.copy(), {"base": None}
    model.to_anndata(cells)  # its X still holds the counts
    cells.X = scipy.sparse.csr_matrix(preprocess(x, center=False, normalize_total=100, log1p=True))
    cells.write_h5ad("logged.h5ad")
    for operation, data in ((model.to_anndata, cells), (model.transform, "logged.h5ad")):
        with pytest.raises(streampca.InputError, match="already normalized"):
            operation(data)
    model.to_anndata(cells, dataset="layers/counts")
    np.testing.assert_allclose(cells.obsm["X_pca"], model.transform(x), atol=1e-5)


def test_continued_accumulator_keeps_its_preprocessing():
    model = streampca.fit((x := make_counts(60, 5))[:30], 2, log1p=True, updatable=True)
    with pytest.raises(streampca.OptionError, match="prepares its samples differently"):
        streampca.Accumulator.from_model(model).merge(streampca.Accumulator().update(x[30:]))
    remainder = streampca.Accumulator(log1p=True).update(x[30:])
    merged = streampca.Accumulator.from_model(model).merge(remainder)
    assert_matches_svd(merged.finish(2), preprocess(x, log1p=True))


def test_dominant_feature_is_named():
    frame = pd.DataFrame(X * [1, 1, 1e3, 1, 1, 1], columns=list("abcdef"))
    assert "One feature, c, holds 100.00%" in repr(streampca.fit(frame, 2))
    assert streampca.fit(frame, 2, scale=True).summary()["dominant_feature"] is None


def test_latitude_is_found_by_its_units_before_its_name():
    latitudes = np.array([[50.0, 50], [60, 60], [70, 70]])
    data = create_field().assign_coords(
        lat=[0, 1, 2], y=(("lat", "lon"), latitudes, {"units": "degrees_N"})
    )
    model = streampca.fit(data, 2, feature_multiplier="sqrt-coslat")
    area = np.sqrt(np.cos(np.deg2rad(latitudes))).ravel()
    assert_matches_svd(model, preprocess(data.values, feature_multiplier=area))


def run_inspect(shell, path):
    result = json.loads(shell("inspect", path, "-k", 1, "--json").out)
    return result, [shlex.split(choice["command"])[1:] for choice in result["choices"]]


def test_inspect_lists_named_axes_first_and_handles_missing_values(shell):
    x = make_factor_data(5, 24).reshape(5, 4, 6).transpose(1, 0, 2).copy()
    x[1, 2, 3] = np.nan
    xr.DataArray(x, dims=("y", "member", "x"), name="v").to_netcdf("g.nc")
    _, commands = run_inspect(shell, "g.nc")
    axes = [command[command.index("--sample-axes") + 1] for command in commands]
    assert axes == ["member", "y", "x", "y,member", "member,x"]
    for command in commands:
        assert "--missing" in command
        shell(*command, "--overwrite")
    land = create_field()
    land[:, 0, 0] = np.nan
    land.to_netcdf("land.nc")
    assert "--missing" not in run_inspect(shell, "land.nc")[1][0]


def test_inspect_omits_internal_arrays(shell):
    obs = pd.DataFrame({"type": pd.Categorical(["a", "b"] * 100), "depth": 1.0}, INDEXES["text"])
    cells = anndata.AnnData(scipy.sparse.csr_matrix(X), obs, uns={"colors": np.eye(3)})
    cells.obsp["distances"] = scipy.sparse.eye(200, format="csr")
    cells.write_h5ad("c.h5ad")
    assert {a["name"] for a in run_inspect(shell, "c.h5ad")[0]["arrays"]} == {"X", "obs/depth"}


@pytest.mark.parametrize(
    ("other", "message"), [(create_field(name="slp"), "slp"), (create_field(units="degC"), "degC")]
)
def test_streams_refuse_other_variables_and_units(other, message):
    sst, unnamed = create_field(units="K"), create_field(name=None)

    def accumulate(*blocks):
        accumulator = streampca.Accumulator()
        for block in blocks:
            accumulator.update(block)
        return accumulator

    for operation in (
        lambda: streampca.fit(iter([sst, other])),
        lambda: accumulate(unnamed, sst, other),
        lambda: accumulate(sst).merge(accumulate(other)),
        lambda: accumulate(unnamed).merge(accumulate(sst)).update(other),
        lambda: streampca.Accumulator.from_model(streampca.fit(sst, updatable=True)).update(other),
        lambda: streampca.fit([unnamed, sst], 2).transform(other),
        lambda: streampca.PCA(2).partial_fit(sst).partial_fit(other),
    ):
        with pytest.raises(streampca.InputError, match=message):
            operation()
    assert accumulate(sst, unnamed).merge(accumulate(create_field(units="kelvin"))).n_samples == 90


def test_objects_of_one_type_are_numbered_in_errors():
    with pytest.raises(streampca.InputError, match=r"input 3\) is in mm.*input 1\) holds"):
        streampca.fit([create_field(units="m"), create_field(), create_field(units="mm")])


def test_stacking_counts_with_logarithms_is_refused():
    raw = anndata.AnnData(x := make_counts(60, 20))
    restored = anndata.AnnData(x, uns={"log1p": {"base": None}})
    logged = anndata.AnnData(np.log1p(x), uns=restored.uns)
    with pytest.raises(streampca.InputError, match="already normalized"):
        streampca.fit(restored, 2, log1p=True).to_anndata(logged)
    for pair in ([raw, logged], [logged, restored]):
        for data in (pair, iter(pair), streampca.open(pair)):
            with pytest.raises(streampca.InputError, match="already normalized"):
                streampca.fit(data, 2, log1p=True)
        first, second = (streampca.Accumulator(log1p=True).update(cells) for cells in pair)
        with pytest.raises(streampca.InputError, match="already normalized"):
            first.merge(second)
    merged = streampca.fit([raw, restored], 2, log1p=True)
    assert_matches_svd(merged, preprocess(np.vstack([x, x]), log1p=True))
    with pytest.warns(streampca.StreamPCAWarning, match="normalized twice"):
        streampca.fit(logged, 2, log1p=True)


@pytest.mark.parametrize("date_range", [slice("2001", "2002"), "2001-01:2002-12", "2001-01-01:"])
def test_date_range_in_select_samples_is_refused_with_advice(date_range):
    (data := create_field(1200)).to_netcdf("f.nc")
    with pytest.raises(streampca.OptionError, match=r"counts positions.*pandas Index"):
        streampca.fit("f.nc", 2, select_samples=date_range)
    expected = data.sel(time=slice("2001", "2002"))
    model = streampca.fit("f.nc", 2, select_samples=expected.indexes["time"])
    assert_matches_svd(model, preprocess(expected.values))


def test_list_subclass_named_index_selects_by_position():
    class RowIndex(list):
        pass

    assert_matches_svd(
        streampca.fit(X, 2, select_samples=RowIndex(range(5, 50))), preprocess(X[5:50])
    )


@pytest.mark.parametrize("labels", [None, "name"])
def test_parquet_index_is_joined_like_a_frame_index(labels):
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(name=INDEXES["text"]).sort_values("a")
    frame.to_parquet("t.parquet")
    weights = pd.Series(np.arange(200) % 3)
    for data in (frame, "t.parquet"):
        model = streampca.fit(data, 2, sample_weight=weights, sample_labels=labels)
        assert_matches_svd(model, preprocess(X.repeat(weights, 0)))
        model = streampca.fit(data, 2, select_samples=pd.RangeIndex(50), sample_labels=labels)
        assert_matches_svd(model, preprocess(X[:50]))


def test_square_array_handle_uses_the_model_sample_axes():
    model = streampca.fit(square := X[:6], 2, sample_axes=1)
    np.testing.assert_allclose(model.transform(streampca.open(square)), model.transform(square))


def test_handle_takes_the_read_options_of_a_model_and_a_frame_takes_none():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 4)), columns=list("abcd"))
    frame.loc[3, "b"] = -999
    frame.to_csv("a.csv", index=False)
    options = {"read_options": {"na_values": -999}, "missing": "mean"}
    model = streampca.fit("a.csv", 2, **options)
    expected = model.transform(frame.replace(-999, np.nan))
    np.testing.assert_allclose(model.transform(streampca.open("a.csv")), expected, atol=1e-5)
    with pytest.raises(streampca.OptionError, match="is not a file"):
        streampca.fit(frame, 2, **options)


@pytest.mark.parametrize("dtype", [">f8", "<f4", ">i2", "u1"])
@pytest.mark.parametrize("size", [5, 3000])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_hdf5_coordinate_has_its_stored_values_at_any_size(dtype, size, compression):
    expected = (np.arange(size) % 200).astype(dtype)
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("x", data=expected, compression=compression).make_scale()
        file.create_dataset("time", data=np.arange(3)).make_scale()
        values = file.create_dataset("values", data=np.ones((3, size)))
        for axis, name in zip(values.dims, ("time", "x"), strict=True):
            axis.attach_scale(file[name])
    np.testing.assert_array_equal(streampca.open("a.h5").features.load_item_labels(), expected)
