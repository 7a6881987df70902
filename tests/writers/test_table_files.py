"""Tables, AnnData files and exports, as other tools read them."""

import json
import os
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr

import streampca
from tests.reference import make_factor_data

X = make_factor_data(60, 12)
MODEL = streampca.fit(X, 3)
SCORES = (X - X.mean(0)) @ MODEL.components.T
PCS = ["PC1", "PC2", "PC3"]
parametrize_table_suffix = pytest.mark.parametrize("suffix", [".csv", ".parquet"])


def read_table(path):
    return pd.read_csv(path) if str(path).endswith(".csv") else pd.read_parquet(path)


def make_field(calendar="standard"):
    times = xr.date_range("2001-01-01", periods=60, freq="MS", calendar=calendar)
    labels = {"time": times, "lat": [-10.0, 0, 10], "lon": [0.0, 5, 10, 15]}
    return xr.DataArray(X.reshape(60, 3, 4), labels, tuple(labels), name="sst")


@parametrize_table_suffix
def test_score_table_has_ids_and_file_names(suffix, shell, large_job, tune):
    tune(max_batch_label_count=7)
    ids = [f"doc {i}" for i in range(60)]
    frame = pd.DataFrame({"key": ids, "emb": list(X)})
    frame[:25].to_parquet("a.parquet"), frame[25:].to_parquet("b.parquet", index=False)
    shell("fit", "?.parquet", "--sample-labels", "key", "-k", 3, "--scores", f"out{suffix}")
    actual = read_table(f"out{suffix}")
    assert list(actual) == ["key", "file", *PCS] and list(actual.key) == ids
    assert list(actual.file) == ["a.parquet"] * 25 + ["b.parquet"] * 35
    np.testing.assert_allclose(actual[PCS], SCORES)


@parametrize_table_suffix
def test_score_table_has_indices_for_unlabeled_samples(suffix):
    x = X.copy()
    x[5] = np.nan
    actual = read_table(MODEL.transform(x, out=f"s{suffix}", select_samples="4:", diagnostics=True))
    assert list(actual) == ["input_row", *PCS, "reconstruction_error", "hotelling_t2"]
    assert list(actual.input_row) == list(range(4, 60)) and actual.iloc[1, 1:].isna().all()
    np.testing.assert_allclose(
        actual.hotelling_t2[2:], (SCORES[6:] ** 2 / SCORES.var(0, ddof=1)).sum(1)
    )
    scan = xr.DataArray(X.reshape(6, 10, 12), {"x": np.arange(10) / 2}, ("y", "x", "energy"))
    actual = read_table(
        MODEL.transform(scan, out=f"scan{suffix}", sample_axes="y,x", dtype="float16")
    )
    assert list(actual) == ["y", "x", *PCS] and list(actual.iloc[13, :2]) == [1, 1.5]


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_score_table_decodes_dates(calendar):
    make_field(calendar).to_netcdf("sst.nc")
    model = streampca.fit("sst.nc", 3)
    assert read_table(model.transform("sst.nc", out="s.csv")).time[14] == "2002-03-01 00:00:00"
    times = read_table(model.transform("sst.nc", out="s.parquet")).time
    assert str(times[14]) == "2002-03-01 00:00:00"
    assert (times.dtype.kind == "M") == (calendar == "standard")


def test_csv_escapes_spreadsheet_formulas():
    labels = ["=1+1", "+cmd|x", "@SUM(A1)", "-2+3", "\t=x", "-7", "-1.5e3", "-", 'a,"b"\nc', "é-1"]
    frame = pd.DataFrame(X[:10], pd.Index(labels, dtype=object))
    actual = pd.read_csv(MODEL.transform(frame, out="s.csv"), dtype={"sample": str})
    assert list(actual["sample"]) == [f"'{label}" for label in labels[:5]] + labels[5:]
    np.testing.assert_allclose(actual[PCS], SCORES[:10])
    assert list(read_table(MODEL.transform(frame, out="s.parquet"))["sample"]) == labels


def _add_line(path):
    path.write_text(path.read_text() + "added\n")


def _add_column(path):
    pq.write_table(pq.read_table(path).append_column("added", pa.array(range(5))), path)


def _add_clusters(path):
    with h5py.File(path, "a") as file:
        file["obs/added"] = np.arange(5)


@pytest.mark.parametrize(
    ("suffix", "modify_file"),
    [(".csv", _add_line), (".parquet", _add_column), (".h5ad", _add_clusters)],
)
def test_overwrite_rejects_modified_or_foreign_table(suffix, modify_file):
    path = MODEL.transform(X, out=f"s{suffix}")
    with pytest.raises(streampca.OutputError, match="overwrite"):
        MODEL.transform(X[:5], out=path)
    modify_file(MODEL.transform(X[:5], out=path, overwrite=True))
    Path(f"foreign{suffix}").write_text("a,b\n1,2\n")
    for out in (path, f"foreign{suffix}"):
        with pytest.raises(streampca.OutputError, match="did not write"):
            MODEL.transform(X, out=out, overwrite=True)
    with pytest.raises(streampca.OutputError, match="reconstruct does not write"):
        MODEL.reconstruct(X, out=f"r{suffix}")
    assert set(os.listdir()) - {".s.csv.json"} == {path.name, f"foreign{suffix}"}


def make_anndata(x):
    obs = pd.DataFrame(index=[f"cell{i}" for i in range(len(x))])
    return anndata.AnnData(x.copy(), obs, pd.DataFrame(index=[f"gene{i}" for i in range(12)]))


def test_h5ad_has_pca_and_annotations_without_x(shell, large_job):
    cells = make_anndata(X)
    cells.obs["type"] = pd.Categorical(["T", "B", None] * 20)
    cells.obs["depth"], cells.obs["good"] = np.arange(60), np.arange(60) % 2 == 0
    cells.obs["lane"], cells.var["id"] = pd.Categorical([1, 2] * 30), list("abcdefghijkl")
    first = cells[:25].copy()
    first.obs["age"] = 30
    first.write_h5ad("a.h5ad"), cells[25:].copy().write_h5ad("b.h5ad")
    shell("fit", "?.h5ad", "-k", 3, "--select-features", "2:", "-o", "run", "--scores", "pca.h5ad")
    actual, model = anndata.read_h5ad("pca.h5ad"), streampca.load("run")
    assert actual.X is None and list(actual.obs_names) == list(cells.obs_names)
    assert list(actual.var_names) == list(cells.var_names)
    for name in ("type", "depth", "good"):
        np.testing.assert_array_equal(actual.obs[name].tolist(), cells.obs[name].tolist())
    assert actual.obs.type.dtype == actual.obs.lane.dtype.name == "category"
    assert actual.obs.age.sum() == 25 * 30 and list(actual.var["id"]) == list("abcdefghijkl")
    assert actual.obs.file.value_counts().to_dict() == {"a.h5ad": 25, "b.h5ad": 35}
    np.testing.assert_allclose(actual.obsm["X_pca"], (X - X.mean(0)) @ actual.varm["PCs"])
    np.testing.assert_array_equal(actual.varm["PCs"], model.components.T)
    np.testing.assert_allclose(actual.uns["pca"]["variance"], actual.obsm["X_pca"].var(0, ddof=1))
    plain = anndata.read_h5ad(MODEL.transform(X, out="plain.h5ad", diagnostics=True))
    assert plain.obs_names[7] == "7" and (plain.obs.reconstruction_error > 0).all()


@pytest.mark.filterwarnings("ignore:The argument use_rep:FutureWarning")
def test_scanpy_computes_neighbors_from_h5ad():
    import scanpy

    cells = anndata.read_h5ad(MODEL.transform(X, out="pca.h5ad"))
    # The default method would first spend seconds on compiling.
    scanpy.pp.neighbors(cells, 4, use_rep="X_pca", method="gauss", transformer="sklearn")
    distances = np.linalg.norm(SCORES[:, None] - SCORES, axis=2)
    actual = np.sort(cells.obsp["distances"].toarray())[:, -3:]
    np.testing.assert_allclose(actual, np.sort(distances)[:, 1:4], rtol=1e-5)


def test_h5ad_annotations_follow_selection_and_alignment(shell):
    cells = make_anndata(X)
    cells.obs["depth"], cells.var["id"] = np.arange(60), list("abcdefghijkl")
    cells[:25, ::-1].copy().write_h5ad("a.h5ad"), cells[25:, 2:].copy().write_h5ad("b.h5ad")
    arguments = "-k 3 --align intersect --select obs/depth=20:40 --scores pca.h5ad"
    shell("fit", "?.h5ad", *arguments.split())
    actual = anndata.read_h5ad("pca.h5ad")
    assert actual.shape == (21, 10) and actual.obs.depth.equals(cells.obs.depth[20:41])
    assert list(actual.var["id"]) == list(cells.var["id"][actual.var_names])


def test_scanpy_ingest_matches_transform_or_raises():
    from scanpy.tools import Ingest

    def project_with_ingest(fitted, **options):
        reference, query = make_anndata(X[:40]), make_anndata(X[40:])
        (model := streampca.fit(make_anndata(fitted), 3, **options)).to_anndata(reference)
        projector = Ingest.__new__(Ingest)  # Skip the neighbor index, which is slow to compile.
        projector._init_pca(reference)
        projector._adata_new = query
        return projector._pca(), model.transform(query)

    np.testing.assert_allclose(*project_with_ingest(X[:40]))
    for fitted, options in [(X[:40], {"scale": True}), (X, {})]:
        with pytest.raises(ValueError, match=r"model\.to_anndata\(query\)"):
            project_with_ingest(fitted, **options)


def test_export_writes_maps_and_tables(shell):
    data = make_field().copy()
    data[:, 0, 0] = np.nan
    data.to_netcdf("sst.nc")
    shell("fit", "sst.nc", "-k", 3, "-o", "run")
    expected = streampca.load("run").to_xarray()
    assert "3 components" in shell("export", "run", "--out", "eofs.nc").out
    xr.testing.assert_equal(xr.load_dataset("eofs.nc"), expected)
    assert list(expected.component_name) == PCS and list(expected.component) == [0, 1, 2]
    Path("jobs.yaml").write_text(
        "defaults: {input: sst.nc}\njobs:\n"
        "- {command: export, model: run, out: eofs.csv, n_components: 2}\n"
        "- {command: export, model: run, out: eofs.parquet}\n"
    )
    assert "2 components to write" in shell("run", "jobs.yaml", "--dry-run").out
    for status in ("done", "skipped"):
        jobs = json.loads(shell("run", "jobs.yaml", "--json").out)["jobs"]
        assert [job["status"] for job in jobs] == [status] * 2
    for name, count in (("eofs.csv", 2), ("eofs.parquet", 3)):
        actual = read_table(name).set_index(["lat", "lon"]).to_xarray().to_dataarray()
        np.testing.assert_allclose(actual, expected.components[:count])
    assert "--overwrite" in shell("export", "run", "--out", "eofs.nc", status=2).err
    assert "change the input" in shell("export", "run", "-o", "run/model.zarr/a.nc", status=2).err


def test_labelled_option_returns_data_arrays():
    (data := make_field()).to_netcdf("sst.nc")
    model = streampca.fit("sst.nc", 12)
    for source in (data, "sst.nc"):
        xr.testing.assert_allclose(model.reconstruct(source, labelled=True), data)
        scores = model.transform(source, labelled=True, n_components=3, diagnostics=True)
        assert (scores.chunks is None) == (source is data)
        assert list(scores.component_name.values[2:4]) == ["PC3", "reconstruction_error"]
        np.testing.assert_allclose(scores.sel(time="2002-03-01")[:3], SCORES[14])
    with pytest.raises(streampca.OptionError, match="labelled"):
        model.transform(data, out="s.nc", labelled=True)


@parametrize_table_suffix
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_score_table_has_dates_of_single_maps(suffix, calendar):
    model, maps = streampca.fit(data := make_field(calendar), 3), [data[2], data[14]]
    for index, single_map in enumerate(maps):
        single_map.drop_encoding().to_netcdf(f"{index}.nc")
    for source in ("?.nc", maps):
        actual = read_table(model.transform(source, out=f"s{suffix}", overwrite=True))
        assert [str(time)[:10] for time in actual.time] == ["2001-03-01", "2002-03-01"]
        np.testing.assert_allclose(actual[PCS], SCORES[[2, 14]])


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_to_anndata_matches_repeated_symbols_by_gene_id():
    cells = make_anndata(X)
    cells.var_names, cells.var["gene_ids"] = list("aabcdefghijk"), [f"ID{i}" for i in range(12)]
    model, reordered = streampca.fit(cells, 3), cells[:, ::-1].copy()
    model.to_anndata(reordered)
    np.testing.assert_array_equal(reordered.varm["PCs"], model.components.T[::-1])
    np.testing.assert_allclose(reordered.obsm["X_pca"], SCORES, atol=1e-9)
