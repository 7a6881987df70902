"""`select` and `missing_value`, against xarray, anndata and NumPy."""

import itertools
import json
import shlex
from pathlib import Path

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr

import streampca
from streampca.basics import BufferPool
from streampca.errors import InputError, OptionError
from streampca.readers.arrays.chunked import ChunkReader
from tests import reference
from tests.conftest import STRATEGIES, force_large_job


def create_climate(calendar="standard"):
    time = xr.date_range("1979-01-01", periods=48, freq="MS", calendar=calendar, use_cftime=True)
    coordinates = {
        "time": time,
        "level": [850, 500],
        "lat": np.arange(60, -61, -20, dtype="f4") + np.float32(0.1),
        "lon": np.arange(0, 360, 40.0),
    }
    values = reference.make_factor_data(48, 2 * 7 * 9).reshape(48, 2, 7, 9)
    return xr.DataArray(values, coordinates, list(coordinates), "z")


def read_matrix(dataset):
    n, d = dataset.shape
    with BufferPool() as buffer_pool:
        block = dataset.source.read(slice(0, n), slice(0, d), buffer_pool)
        return block.toarray() if dataset.source.sparse else block.copy()


def flatten(data):
    return data.values.reshape(len(data), -1)


def shift_longitudes(data):
    return data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon")


SELECTIONS = [
    ({"lat": "-19.9:20.1"}, lambda z: z.isel(lat=[2, 3, 4])),
    ({"lat": slice(30, -30), "level": 500}, lambda z: z.sel(lat=slice(30, -30), level=500)),
    ({"level": [500]}, lambda z: z.sel(level=[500])),
    ({"lon": "-80:40"}, lambda z: shift_longitudes(z).sel(lon=slice(-80, 40))),
    ({"lon": "-180:180"}, shift_longitudes),
    ({"time": "1980:1981-06"}, lambda z: z.sel(time=slice("1980", "1981-06"))),
    ({"time": "1981"}, lambda z: z.sel(time="1981")),
    ({"time": "1980-03-01T00:00:1981-12-31"}, lambda z: z.isel(time=slice(14, 36))),
    ({"time.season": "DJF"}, lambda z: z[z.time.dt.season == "DJF"]),
    ({"time.month": "11:2"}, lambda z: z[z.time.dt.month.isin([11, 12, 1, 2])]),
    ({"time.year": "1979,1982", "lon": 320}, lambda z: z[np.r_[:12, 36:48]].sel(lon=320)),
]


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_select_matches_xarray(calendar, tune):
    tune(selection_window_bytes=2000)
    z = create_climate(calendar)
    for index in range(3):
        encoding = {"z": {"chunksizes": (5, 1, 3, 4), "zlib": True}} if index else {}
        z[16 * index : 16 * index + 16].to_netcdf(f"z{index}.nc", encoding=encoding)
    for select, select_reference in SELECTIONS[5:9] if calendar == "360_day" else SELECTIONS:
        expected = select_reference(z)
        for data in (z, "z?.nc"):
            dataset = streampca.open(data, select=select)
            np.testing.assert_array_equal(read_matrix(dataset), flatten(expected), str(select))
            assert dataset.features.names == expected.dims[1:]
            for name in expected.dims[1:]:
                labels = dataset.features.coordinates[name].load()
                np.testing.assert_array_equal(labels, expected[name])
            assert len(dataset.samples.coordinates["time"].load()) == len(expected)
    assert len(streampca.open("z?.nc", select={"time": 1979}).selected_inputs) == 1


def test_longitude_range_wraps_on_signed_grid():
    z = create_climate()
    for select in ("lon=120:280", "lon=120:-80"):
        dataset = streampca.open(shift_longitudes(z), select=select)
        np.testing.assert_array_equal(read_matrix(dataset), flatten(z.sel(lon=slice(120, 280))))
        assert dataset.features.coordinates["lon"].load().tolist() == [120, 160, 200, 240, 280]


SELECT = {"level": 500, "lon": "-80:80", "lat": "-45:45", "time.season": ["DJF", "JJA"]}


def select_region(z):
    return shift_longitudes(z).sel(level=500, lon=slice(-80, 80), lat=slice(45, -45))


def select_seasons(z):
    return z[z.time.dt.season.isin(["DJF", "JJA"])]


@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_every_solver_fits_selection_of_file_and_dask(strategy):
    z = create_climate()
    z.to_netcdf("z.nc", encoding={"z": {"chunksizes": (5, 1, 3, 4)}})
    expected = reference.center_columns(flatten(select_seasons(select_region(z))))
    for data in ("z.nc", z.chunk(time=(3, 1, 24, 20), lon=4, level=1)):
        with force_large_job(strategies=[strategy]):
            reference.assert_matches_svd(streampca.fit(data, 3, select=SELECT), expected)


def test_transform_reapplies_only_feature_selectors():
    z = create_climate()
    streampca.fit(z, 3, select=SELECT).save("m.zarr")
    model = streampca.load("m.zarr")
    assert model.to_xarray().lon.values.tolist() == [-80, -40, 0, 40, 80]
    scores = (flatten(select_region(z)) - model.mean) @ model.components.T
    variants = (
        z,
        shift_longitudes(z),
        select_region(z),
        select_region(z).values,
        z.sel(level=500),
        z[:, :, ::-1],
    )
    for data in variants:
        np.testing.assert_allclose(model.transform(data), scores, atol=1e-9)
    np.testing.assert_allclose(model.transform(z, select={"time": 1980}), scores[12:24], atol=1e-9)
    with pytest.raises(InputError, match=r"level=500 selects nothing.*from 850 to 850"):
        model.transform(z.sel(level=[850]))
    with pytest.raises(InputError, match="level=500 selects nothing"):
        model.transform(select_region(z).assign_coords(level=850))


def test_unlabeled_axis_indices_continue_across_inputs():
    x = reference.make_factor_data(30, 8)
    select = {"sample": "5:25:2", "feature": slice(2, -1)}
    model = streampca.fit([x[:10], x[10:]], 2, select=select)
    reference.assert_matches_svd(model, reference.center_columns(x[5:25:2, 2:-1]))
    np.testing.assert_allclose(model.transform(x), model.transform(x[:, 2:-1]))
    with pytest.raises(InputError, match="features of shape"):  # its positions are other features
        streampca.fit(x, 2, select="feature=2:5").transform(x[:, 1:])
    estimator = streampca.PCA(2, select=select).fit(x)
    np.testing.assert_allclose(estimator.transform(x), model.transform(x), atol=1e-9)


def test_saved_indices_apply_to_labeled_axis_of_same_size():
    unlabeled = xr.DataArray(
        reference.make_factor_data(20, 18).reshape(20, 2, 9), dims=("time", "y", "x")
    )
    model = streampca.fit(unlabeled, 2, select="x=2:7")
    labeled = unlabeled.assign_coords(x=np.arange(9) + 2.0)
    np.testing.assert_allclose(model.transform(labeled), model.transform(unlabeled))


def test_curvilinear_selection_masks_bounding_box():
    y, x = np.mgrid[:8, :9]
    grid = {
        "lat": (("y", "x"), 10.0 * y + 3 * x - 40),
        "lon": (("y", "x"), (10.0 * x - y - 40) % 360),
    }
    values = reference.make_factor_data(20, 72).reshape(20, 8, 9)
    z = xr.DataArray(values, grid, ("time", "y", "x"))
    inside = (abs(z.lat) <= 15) & ((z.lon >= 340) | (z.lon <= 20))
    model = streampca.fit(z, 2, select={"lat": "-15:15", "lon": "-20:20"})
    assert model.feature_shape == z.where(inside, drop=True).shape[1:]
    reference.assert_matches_svd(
        streampca.fit(values[:, inside.values], 2),
        reference.center_columns(values[:, inside.values]),
    )
    expected = streampca.fit(values[:, inside.values], 2).transform(values[:, inside.values])
    np.testing.assert_allclose(model.transform(z), expected, atol=1e-9)


def test_vectors_are_indexed_with_selection():
    z, rng = create_climate(), np.random.default_rng(0)
    data = z.to_dataset().assign(
        weight=("time", rng.integers(1, 4, 48)), factor=(("lat", "lon"), rng.uniform(1, 2, (7, 9)))
    )
    for index in range(2):
        data.isel(time=slice(24 * index, 24 * index + 24)).to_netcdf(f"z{index}.nc")
    data.factor.to_netcdf("factor.nc")
    selected = select_region(data).sel(time=slice("1981-04", None))
    expected = reference.center_columns(
        flatten(selected.z * selected.factor).repeat(selected.weight.values, axis=0)
    )
    options = {
        "dataset": "z",
        "select": SELECT | {"time.season": "DJF,MAM,JJA,SON", "time": "1981-04:"},
    }
    for weight, factor in [
        ("weight", "factor"),
        (data.weight.values, "factor.nc:factor"),
        (selected.weight.values, selected.factor.values),
    ]:
        model = streampca.fit(
            "z?.nc", 2, sample_weight=weight, feature_multiplier=factor, **options
        )
        reference.assert_matches_svd(model, expected)


def test_select_reads_only_selected_chunks(monkeypatch):
    z = create_climate()
    z.to_zarr("z.zarr", encoding={"z": {"chunks": (1, 1, 7, 3)}}, zarr_format=2)
    dataset, read = streampca.open("z.zarr", select=SELECT), []
    read_into = ChunkReader.read_into

    def record_read(reader, region, out, buffer_pool):
        pairs = zip(region, reader.chunks, strict=True)
        read.extend(itertools.product(*(np.unique(np.r_[each] // size) for each, size in pairs)))
        read_into(reader, region, out, buffer_pool)

    monkeypatch.setattr(ChunkReader, "read_into", record_read)
    read_matrix(dataset)
    months = np.flatnonzero(z.time.dt.season.isin(["DJF", "JJA"]))
    assert sorted(read) == [(month, 1, 0, lon) for month in months for lon in (0, 2)]

    computed = set()

    def record_block(block, block_id):
        computed.add(block_id)
        return block

    lazy = z.copy(
        data=da.from_array(z.values, (1, 1, 7, 3)).map_blocks(record_block, meta=z.values[:0])
    )
    streampca.fit(lazy, 2, select=SELECT)
    assert computed == set(read)


def create_cells():
    counts = scipy.sparse.csr_array(reference.make_counts(60, 12).astype("f4"))
    obs = {"n_genes": np.arange(60) * 10, "type": pd.Categorical(["B", "T", "CD4+, naive"] * 20)}
    var = {"feature_type": ["Gene Expression", "Gene Expression", "Antibody Capture"] * 4}
    return anndata.AnnData(
        counts,
        pd.DataFrame(obs, [f"c{n}" for n in range(60)]),
        pd.DataFrame(var, [f"g{n}" for n in range(12)]),
    )


def test_select_by_obs_and_var_annotations():
    data = create_cells()
    data.write_h5ad("c.h5ad")
    lazy = data.copy()
    lazy.X = da.from_array(data.X, (7, 5), asarray=False)
    genes = data.var.feature_type == "Gene Expression"
    for cell_types, text in [(["B", "T"], "B,T"), (["CD4+, naive"], "CD4+, naive")]:
        selected = data[
            (data.obs.n_genes >= 200) & data.obs.type.isin(cell_types), genes
        ].X.toarray()
        select = ["obs/n_genes=200:", f"obs/type={text}", "var/feature_type=Gene Expression"]
        for source in (data, "c.h5ad", lazy):
            model = streampca.fit(source, 2, select=select)
            reference.assert_matches_svd(model, reference.center_columns(selected.astype(float)))
    # The query's annotation does not exclude the model's genes.
    query = data.copy()
    query.var["feature_type"] = data.var.feature_type.to_numpy()[::-1]
    np.testing.assert_allclose(model.transform(query), model.transform(data[:, genes]), atol=1e-5)


def test_selector_column_is_excluded_from_features():
    x = reference.make_factor_data(20, 3)
    frame = pd.DataFrame(x, columns=list("abc")).assign(year=np.arange(2000, 2020), site="x")
    frame.to_parquet("t.parquet")
    select = {"year": "2005:", "site": "x"}
    for data in (frame, "t.parquet"):
        model = streampca.fit(data, 2, select=select)
        reference.assert_matches_svd(model, reference.center_columns(x[5:]))
        scores = (x - model.mean) @ model.components.T
        np.testing.assert_allclose(model.transform(frame), scores)
        np.testing.assert_allclose(model.transform(frame[list("cab")]), scores)
        actual = model.transform(frame, select={"a": slice(x[0, 0], None)})
        np.testing.assert_allclose(actual, scores[x[:, 0] >= x[0, 0]])
    np.testing.assert_allclose(streampca.PCA(2, select=select).fit_transform(frame), scores)


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("time=2001:2010", "selects nothing.*runs from 1979-01-01 00:00:00 to 1982-12-01"),
        ("lat=70:80", "selects nothing.*runs from -59.9 to 60.1"),
        ("time.season=DFJ", "Did you mean DJF"),
        ("level=500,700", "lists 700 for level"),
        ("levl=500", "Did you mean level"),
        ("lat=north", "north is not a number"),
        ("time=1980-13", "not a date"),
        (["time=1980-06", "time.season=DJF"], "together select nothing"),
        (["level=500", "level=850"], "names level twice"),
        ("level", "NAME=VALUE"),
    ],
)
def test_invalid_selector_error_names_cause(select, message):
    with pytest.raises(OptionError, match=message):
        streampca.open(create_climate(), select=select)


def test_update_and_stream_count_selected_samples_once():
    z = create_climate()
    z.to_netcdf("z.nc")
    region = {name: value for name, value in SELECT.items() if name != "time.season"}
    model = streampca.fit("z.nc", 3, select=region | {"time": ":1980"}, updatable=True)
    assert model.update("z.nc", select={"time": "1979:1980"}).n_samples == 24
    with pytest.raises(InputError, match="counted already"):
        model.update("z.nc", select={"time": "1980:"})
    model = model.update("z.nc", select={"time": "1981:"})
    reference.assert_matches_svd(model, reference.center_columns(flatten(select_region(z))))
    streamed = streampca.fit((z[n : n + 2] for n in range(0, 48, 2)), 3, select=SELECT)
    reference.assert_matches_svd(
        streamed, reference.center_columns(flatten(select_seasons(select_region(z))))
    )


def test_select_in_cli_and_config(shell):
    z = create_climate()
    z.to_netcdf("z.nc")
    arguments = "--select lat=-30:30 --select level=500 --select time=1980:"
    selected = z.sel(lat=slice(30, -30), level=500, time=slice("1980", None))
    variances = reference.compute_svd_variances(reference.center_columns(flatten(selected)))[:2]
    assert arguments in shell("inspect", "z.nc", *shlex.split(arguments)).out
    result = shell("fit", "z.nc", *shlex.split(arguments), "-k", 2, "--out", "run")
    assert "36 of 48 samples and 27 of 126 features, by lat=-30:30 level=500" in result.out
    shell("reconstruct", "run", "z.nc", "--select", "time=1979", "--out", "reconstructed.nc")
    with xr.open_dataset("reconstructed.nc") as reconstructed:
        assert dict(reconstructed.sizes) == {"time": 12, "lat": 3, "lon": 9}
    config = "jobs:\n- input: z.nc\n  out: job\n  n_components: 2\n  select:\n"
    Path("c.yaml").write_text(config + "    lat: -30:30\n    level: 500\n    time: '1980:'\n")
    shell("run", "c.yaml")
    for run in ("run", "job"):
        np.testing.assert_allclose(streampca.load(run).explained_variance, variances)
    assert json.loads(Path("job/summary.json").read_text())["options"]["select"]["lat"] == "-30:30"
    Path("c.yaml").write_text(config + "    lat: -30:50\n")
    shell("run", "c.yaml", status=1)


def test_foreign_option_name_error_suggests_equivalent(shell):
    for arguments, expected in [
        (["--detrend"], "--regress-out time"),
        (["--anomalies"], "--center-by time.month"),
        (["--hvg", 2000], "--highly-variable"),
        (["--normalize", "l2"], "--normalize-l2"),
    ]:
        assert expected in shell("fit", "x.npy", *arguments, status=2).err
    with pytest.raises(OptionError, match="regress_out='time'"):
        streampca.fit(np.eye(3), detrend=True)
    Path("c.yaml").write_text("jobs:\n- {input: x.npy, out: run, anomalies: true}")
    assert "center_by: time.month" in shell("run", "c.yaml", status=2).err


@pytest.mark.parametrize(
    ("dtype", "stored", "text"),
    [
        ("i2", -9999, "-9999"),
        ("f4", 1e20, "1e20"),
        ("f4", 9.969209968386869e36, 9.96921e36),
        ("f8", np.float32(-999.9), -999.9),
        ("i8", 2**62 + 1, 2**62 + 1),
    ],
)
def test_missing_value_is_read_as_nan(dtype, stored, text):
    x = reference.make_counts(30, 6).astype(dtype)
    expected = x.astype(float)
    x[[3, 7], [1, 4]], expected[[3, 7], [1, 4]] = stored, np.nan
    for data in (x, scipy.sparse.csr_array(x), scipy.sparse.csc_array(x)):
        np.testing.assert_array_equal(
            read_matrix(streampca.open(data, missing_value=text)), expected
        )
    model = streampca.fit(x, 2, missing_value=text, missing="mean")
    model.save("m.zarr")
    filled = np.where(np.isnan(expected), np.nanmean(expected, 0), expected)
    reference.assert_matches_svd(model, reference.center_columns(filled))
    scores = streampca.load("m.zarr").transform(x)
    np.testing.assert_allclose(scores, model.transform(filled), atol=1e-5)


def test_missing_value_is_compared_before_unpacking():
    x = np.arange(12, dtype="i2").reshape(4, 3)
    x[1, 1] = -999
    xr.DataArray(x, dims=("time", "x"), attrs={"scale_factor": 0.1}).to_netcdf("p.nc")
    actual = read_matrix(streampca.open("p.nc", missing_value=-999))
    np.testing.assert_array_equal(actual, np.where(x < 0, np.nan, x * 0.1))
    with pytest.raises(OptionError, match="as it is stored"):
        streampca.open("p.nc", missing_value=-99.9)
