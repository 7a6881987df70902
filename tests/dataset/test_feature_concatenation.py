"""Several variables, chromosomes or bands side by side, against their concatenated matrix."""

import pickle

import anndata
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import tifffile
import xarray as xr

import streampca
from tests import stores
from tests.conftest import STRATEGIES, force_large_job
from tests.dataset.fields import (
    FIELDS,
    LATITUDES,
    MATRIX,
    X,
    write_by_period,
    write_by_variable,
    write_by_variable_and_period,
)
from tests.reference import assert_matches_svd, make_counts, preprocess

LAYOUTS = {
    "periods": write_by_period,
    "variables": write_by_variable,
    "both": write_by_variable_and_period,
    "dataset": lambda: (FIELDS, {"dataset": "u,t"}),
    "dask": lambda: (FIELDS.chunk(time=10), {"dataset": "u,t"}),
    "arrays": lambda: ([FIELDS.u, FIELDS.t], {"concat": "features"}),
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_variables_fit_as_their_concatenated_matrix(layout, strategy):
    data, options = LAYOUTS[layout]()
    with force_large_job(strategies=[strategy]):
        model = streampca.fit(data, 3, **options)
        scores = np.asarray(model.transform(data))
    assert_matches_svd(model, preprocess(MATRIX))
    np.testing.assert_allclose(scores, preprocess(MATRIX) @ model.components.T, atol=1e-9)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stored_model_keeps_each_grid_and_projects_any_layout(layout):
    data, options = LAYOUTS[layout]()
    fitted = streampca.fit(streampca.open(data, **options), 3)
    expected = preprocess(MATRIX) @ fitted.components.T
    for model in (streampca.load(fitted.save("m.zarr")), pickle.loads(pickle.dumps(fitted))):
        maps = model.to_xarray(variable="t")
        xr.testing.assert_allclose(maps["mean"], FIELDS.t.mean("time"))
        assert maps["mean"].units == "K"
        np.testing.assert_array_equal(
            maps.components.values.reshape(3, -1), model.components[:, 20:]
        )
        assert model.evaluate(data).within_tol
        np.testing.assert_allclose(model.transform(MATRIX), expected, atol=1e-9)
        actual = model.transform(FIELDS, dataset="t,u")
        np.testing.assert_allclose(actual, expected, atol=1e-9)
    with pytest.raises(streampca.OptionError, match="no variable v"):
        fitted.to_xarray(variable="v")


def test_each_variable_has_its_own_selection_mask_and_weights():
    fields = FIELDS.where((FIELDS.lon > 0) | (FIELDS.lat < 0)).assign(t=FIELDS.t)
    select = {"level": 500, "lat": "-30:30", "time": "2001:2003"}
    model = streampca.fit(
        fields, 2, dataset="u,t", select=select, feature_multiplier="sqrt-coslat",
        center_by="time.month",
    )  # fmt: skip
    subset = fields.sel(level=500, lat=slice(-30, 30), time=slice("2001", "2003"))
    anomalies = subset.groupby("time.month") - subset.groupby("time.month").mean()
    weighted = (anomalies * np.sqrt(np.cos(np.deg2rad(subset.lat)))).fillna(0)
    expected = np.hstack([weighted[name].values.reshape(36, -1) for name in "ut"])
    assert_matches_svd(model, expected)
    assert "select of level does not apply to u" in str(model.summary())
    np.testing.assert_allclose(
        model.transform(fields)[12:], expected @ model.components.T, atol=1e-9
    )


def test_update_adds_a_period_of_all_variables():
    write_by_period()
    model = streampca.fit("ut_1.nc", 3, dataset="u,t", updatable=True)
    assert_matches_svd(model.update("ut_*.nc"), preprocess(MATRIX))


def test_other_samples_are_refused_by_label():
    with pytest.raises(streampca.InputError, match=r"lacks 1 sample\(s\), such as .*"):
        streampca.fit([FIELDS.u, FIELDS.t[1:]], concat="features")
    model = streampca.fit(FIELDS, 2, dataset="u,t")
    with pytest.raises(streampca.InputError, match="no array named t"):
        model.transform(FIELDS[["u"]])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_chromosome_filesets_fit_as_one(strategy):
    dosages = np.random.default_rng(0).binomial(2, 0.4, (30, 45)).astype("f4")
    sample_ids, order = np.array([f"p{index}" for index in range(30)]), np.arange(30)
    labels = {"sid": [f"v{i}" for i in range(45)], "chromosome": np.repeat(["1", "2", "X"], 15)}
    merged = stores.write_plink(dosages, "all", iid=sample_ids, **labels)
    for index in range(3):
        columns = slice(15 * index, 15 * index + 15)
        properties = {name: values[columns] for name, values in labels.items()}
        stores.write_plink(
            dosages[order, columns], f"chr{index}", iid=sample_ids[order], **properties
        )
        order = np.roll(order, 7)
    options = {"scale_by": "binomial", "missing": "mean"}
    with force_large_job(strategies=[strategy]):
        model = streampca.fit("chr*.bed", 2, concat="features", **options)
    frequencies = dosages[:, :30].mean(axis=0, dtype=float) / 2
    expected = preprocess(dosages[:, :30]) / np.sqrt(2 * frequencies * (1 - frequencies))
    assert_matches_svd(model, np.pad(expected, ((0, 0), (0, 15))))
    assert list(model.feature_names) == labels["sid"]
    np.testing.assert_allclose(model.transform("chr*.bed"), model.transform(merged), atol=1e-4)


def test_band_files_need_concat():
    bands = np.random.default_rng(0).integers(0, 4000, (4, 10, 12), np.uint16)
    for index, band in enumerate(bands):
        tifffile.imwrite(f"B{index}.tif", band)
    with pytest.raises(streampca.OptionError, match=r"(?s)N = 120, D = 4.*N = 480, D = 1"):
        streampca.fit("B*.tif", sample_axes="y,x")
    model = streampca.fit("B*.tif", 2, sample_axes="y,x", concat="features")
    assert_matches_svd(model, preprocess(bands.reshape(4, -1).T))
    assert model.transform("B*.tif", labelled=True).shape == (10, 12, 2)
    assert streampca.fit("B*.tif", sample_axes="y,x", concat="samples").n_samples == 480


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array, da.from_array])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_unlabeled_blocks_join_by_position(convert, strategy):
    values = make_counts(40, 30, depth=2)
    blocks = [convert(values[:, :11]), convert(values[:, 11:])]
    with force_large_job(strategies=[strategy]):
        model = streampca.fit(blocks, 2, concat="features", normalize_total=10, log1p=True)
    assert_matches_svd(model, preprocess(values, normalize_total=10, log1p=True))


def test_ensemble_axis_needs_sample_axes():
    ensemble = FIELDS.t.rename(level="member")
    with pytest.raises(streampca.OptionError, match=r"(?s)N = 96, D = 12.*N = 48, D = 24"):
        streampca.fit(ensemble)
    model = streampca.fit(ensemble, 2, sample_axes="time")
    assert model.transform(ensemble).shape == (48, 2)


def test_files_of_two_levels_and_periods_are_grouped_by_level():
    for level in (500, 850):
        for start in (0, 24):
            field = FIELDS.t.sel(level=level).isel(time=slice(start, start + 24))
            field.level.attrs["units"] = "hPa"
            field.to_netcdf(f"t{level}_{start}.nc")
    model = streampca.fit("t*.nc", 2, concat="features")
    assert_matches_svd(model, preprocess(FIELDS.t.sel(level=[500, 850]).values.reshape(48, -1)))


def test_single_cell_files_are_variables_that_keep_their_var_columns():
    values, obs = make_counts(40, 9, depth=2), pd.DataFrame(index=[f"cell{i}" for i in range(40)])
    genes = pd.DataFrame({"biotype": list("aabbcc")}, index=list("ABCDEF"))
    proteins = pd.DataFrame({"clone": [7, 8, 9]}, index=list("XYZ"))
    anndata.AnnData(values[:, :6], obs, genes).write_h5ad("rna.h5ad")
    anndata.AnnData(values[::-1, 6:].copy(), obs[::-1], proteins).write_h5ad("protein.h5ad")
    paths = ["rna.h5ad", "protein.h5ad"]
    model = streampca.fit(paths, 2, concat="features")
    assert_matches_svd(model, preprocess(values))
    assert model.to_xarray(variable="protein").components.shape == (2, 3)
    model.transform(paths, out="scores.h5ad")
    var = anndata.read_h5ad("scores.h5ad").var
    assert list(var.index) == list("ABCDEFXYZ")
    assert list(var["variable"]) == ["rna"] * 6 + ["protein"] * 3
    assert list(var["biotype"][:6]) == list("aabbcc")
    assert list(var["clone"][6:]) == [7, 8, 9]
    anndata.AnnData(values, obs, var[[]]).write_h5ad("merged.h5ad")
    expected = preprocess(values) @ model.components.T
    np.testing.assert_allclose(model.transform("merged.h5ad"), expected, atol=1e-5)


@pytest.mark.parametrize("ids", [[f"s{i}" for i in range(48)], np.arange(48) + 100])
def test_tables_are_joined_by_their_id_column(ids):
    frame = pd.DataFrame(X[:, :6], columns=list("abcdef")).assign(id=ids)
    frame[["id", *"abc"]].to_csv("a.csv", index=False)
    frame[["id", *"def"]][::-1].to_csv("b.csv", index=False)
    for data in ("?.csv", [pd.read_csv("a.csv"), pd.read_csv("b.csv")]):
        model = streampca.fit(data, 2, concat="features")
        assert_matches_svd(model, preprocess(X[:, :6]))
        np.testing.assert_allclose(model.transform(data), model.transform(X[:, :6]), atol=1e-9)


def test_tables_with_a_text_column_in_another_order_need_sample_labels():
    frame = pd.DataFrame(X[:, :6], columns=list("abcdef"))
    frame["name"] = [f"s{index}" for index in range(48)]
    frame[["name", *"abc"]].to_csv("a.csv", index=False)
    frame[["name", *"def"]][::-1].to_csv("b.csv", index=False)
    for data in ("?.csv", [pd.read_csv("a.csv"), pd.read_csv("b.csv")]):
        with pytest.raises(streampca.InputError, match=r"name in the first.*sample_labels"):
            streampca.fit(data, 2, concat="features")
        model = streampca.fit(data, 2, concat="features", sample_labels="name")
        assert_matches_svd(model, preprocess(X[:, :6]))
        np.testing.assert_allclose(model.transform(data), model.transform(X[:, :6]), atol=1e-9)


def test_id_columns_with_other_names_and_orders_are_refused():
    frame = pd.DataFrame(X[:, :4], columns=list("abcd")).assign(id=np.arange(48) + 100)
    frame[["id", *"ab"]].to_csv("a.csv", index=False)
    frame[["id", *"cd"]][::-1].rename(columns={"id": "sample_id"}).to_csv("b.csv", index=False)
    with pytest.raises(streampca.InputError, match="id in the first differs from sample_id"):
        streampca.fit("?.csv", 2, concat="features")


def test_repeated_identifier_is_not_the_join_key():
    frame = pd.DataFrame(X[:, :4], columns=list("abcd")).assign(study_id="S1", id=range(48))
    frame[["study_id", "id", *"ab"]].to_csv("a.csv", index=False)
    frame[["study_id", "id", *"cd"]][::-1].to_csv("b.csv", index=False)
    assert_matches_svd(streampca.fit("?.csv", 2, concat="features"), preprocess(X[:, :4]))


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (("", "patient"), [f"p{index}" for index in range(48)]),
        (("patient", "Patient"), [f"p{index}" for index in range(48)]),
        (("index", "index"), np.arange(48) + 100),
        (("visit", "visit"), ["before", "after"] * 24),
    ],
)
def test_label_columns_must_agree_where_tables_are_joined_by_position(names, labels):
    frame = pd.DataFrame(X[:, :4], labels, list("abcd"))
    frame[["a", "b"]].to_csv("a.csv", index_label=names[0])
    frame[["c", "d"]].to_csv("b.csv", index_label=names[1])
    assert_matches_svd(streampca.fit("?.csv", 2, concat="features"), preprocess(X[:, :4]))
    frame[["c", "d"]][::-1].to_csv("b.csv", index_label=names[1])
    for data in ("?.csv", [pd.read_csv("a.csv"), pd.read_csv("b.csv")]):
        with pytest.raises(streampca.InputError, match=r"in another order|other sample coord"):
            streampca.fit(data, 2, concat="features")


def test_period_matching_two_variables_is_refused():
    periods = [FIELDS.u[:24], FIELDS.u[24:]]
    with pytest.raises(streampca.InputError, match="could hold more samples of"):
        streampca.fit(periods * 2, concat="features")


def test_bands_are_named_after_their_files_and_matched_by_name():
    bands = np.random.default_rng(0).integers(0, 4000, (3, 10, 12), np.uint16)
    for index, band in enumerate(bands):
        for name in (f"old_B{index}", f"2020-02_B{index}", f"other{index}"):
            tifffile.imwrite(f"{name}.tif", band)
    model = streampca.fit("old*.tif", 2, sample_axes="y,x", concat="features")
    assert list(model.feature_names) == ["B0", "B1", "B2"]
    expected = preprocess(bands.reshape(3, -1).T) @ model.components.T
    actual = model.transform(["2020-02_B2.tif", "2020-02_B0.tif", "2020-02_B1.tif"])
    np.testing.assert_allclose(actual, expected, atol=1e-2)
    with pytest.warns(streampca.StreamPCAWarning, match="taken in order: other0"):
        np.testing.assert_allclose(model.transform("other*.tif"), expected, atol=1e-2)


def test_periods_are_paired_by_label_in_any_order():
    write_by_variable_and_period()
    model = streampca.fit(["f0_0.nc", "f0_24.nc", "f1_24.nc", "f1_0.nc"], 3, concat="features")
    assert_matches_svd(model, preprocess(MATRIX))


def test_interleaved_grids_are_separate_variables():
    shifted = FIELDS.u.assign_coords(lat=LATITUDES + 5)
    model = streampca.fit([FIELDS.u, shifted], 2, concat="features")
    np.testing.assert_array_equal(model.to_xarray(variable="variable_2").lat, LATITUDES + 5)


def test_filesets_may_differ_in_phenotype_but_not_repeat_variants():
    dosages = np.random.default_rng(0).binomial(2, 0.4, (30, 10)).astype("f4")
    variants = np.array([f"v{index}" for index in range(10)])
    for index, columns in enumerate((slice(5), slice(5, 10), slice(4, 6))):
        positions, phenotypes = np.arange(10)[columns], [str(index)] * 30
        properties = {"sid": variants[columns], "bp_position": positions, "pheno": phenotypes}
        stores.write_plink(dosages[:, columns], f"part{index}", **properties)
    assert_matches_svd(streampca.fit("part[01].bed", 2, concat="features"), preprocess(dosages))
    with pytest.raises(streampca.InputError, match=r"part2\.bed repeats features"):
        streampca.fit("part?.bed", 2, concat="features")


@pytest.mark.parametrize("suffix", ["npy", "csv"])
def test_model_matches_files_with_no_or_shared_feature_labels_by_name(suffix):
    for name, values in (("a", X[:, :5]), ("b", X[:, 5:8])):
        np.save(f"{name}.npy", values)
        pd.DataFrame(values).add_prefix("g").to_csv(f"{name}.csv", index=False)
    paths = [f"a.{suffix}", f"b.{suffix}"]
    model = streampca.load(streampca.fit(paths, 2, concat="features").save("m.zarr"))
    expected = preprocess(X[:, :8]) @ model.components.T
    np.testing.assert_allclose(model.transform(paths[::-1]), expected, atol=1e-5)


def test_shared_variable_names_are_matched_before_the_others():
    np.savez("a.npz", u=X[:, :4], v=X[:, 4:8])
    np.savez("b.npz", u10=X[:, :4], v=X[:, 4:8])
    model = streampca.fit("a.npz", 2, dataset="u,v", concat="features")
    expected = preprocess(X[:, :8]) @ model.components.T
    np.testing.assert_allclose(model.transform("a.npz"), expected, atol=1e-9)
    np.testing.assert_allclose(model.transform("b.npz", dataset="v,u10"), expected, atol=1e-9)


def test_single_maps_are_joined_by_their_scalar_dates():
    for name in "ut":
        for step in range(4):
            FIELDS[name].isel(time=step).to_netcdf(f"{name}{step}.nc")
    paths = [f"{name}{step}.nc" for name in "ut" for step in range(4)]
    model = streampca.fit(FIELDS, 2, dataset="u,t")
    expected = (preprocess(MATRIX) @ model.components.T)[:4]
    options = {"dataset": "u,t", "concat": "features"}
    np.testing.assert_allclose(model.transform(paths, **options), expected, atol=1e-9)
    with pytest.raises(streampca.InputError, match="lacks 1 sample"):
        model.transform(["u0.nc", "t3.nc"], **options)


def test_one_selected_member_needs_no_sample_axes():
    model = streampca.fit(FIELDS.t.rename(level="member"), 2, select={"member": 500})
    assert_matches_svd(model, preprocess(FIELDS.t.sel(level=500).values.reshape(48, -1)))


def test_member_files_with_a_dimensionless_number_are_stacked():
    members = [FIELDS.u.assign_coords(realization=((), n, {"units": "1"})) for n in (1, 2)]
    with pytest.warns(streampca.StreamPCAWarning, match="realization=2, but"):
        assert streampca.fit(members, 2).n_samples == 96
