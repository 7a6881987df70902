"""One fit command on each field's raw files, compared with that field's standard tool."""

import shlex
import shutil
import subprocess
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scanpy
import xarray as xr
from distributed import Client, LocalCluster
from sklearn.preprocessing import normalize

import streampca
from tests import raw_files
from tests.reference import (
    assert_matches_svd,
    compute_regression_residuals,
    compute_svd_variances,
    make_factor_data,
    preprocess,
)

ANOMALIES = "--center-by time.month --regress-out time --feature-multiplier sqrt-coslat"
CELLS = (
    "'donor_*.h5ad' --align intersect --select obs/n_genes=200: --normalize-total 1e4 --log1p "
    "--highly-variable 80 --scale --clip 4 -k 5"
)


@pytest.fixture
def run_fit(shell):
    def run(arguments):
        shell("fit", *shlex.split(arguments), "--out", "run")
        return streampca.load("run")

    return run


def assert_same_scores(actual, expected, tolerance=1e-4):
    """Assert equality up to each component's sign."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    signs = np.sign((actual * expected).sum(axis=0))
    np.testing.assert_allclose(actual * signs, expected, atol=tolerance * abs(expected).max())


def compute_svd_scores(matrix, count):
    left, values, _ = np.linalg.svd(matrix, full_matrices=False)
    return left[:, :count] * values[:count]


def compute_weighted_anomalies(field):
    days = [(time - field.indexes["time"][0]).days for time in field.indexes["time"]]
    values = compute_regression_residuals(
        field.values.reshape(len(days), -1), field["time.month"].values, [days]
    )
    weights = (
        np.sqrt(np.cos(np.deg2rad(field.lat))).broadcast_like(field[0]).transpose(*field.dims[1:])
    )
    return values * weights.values.ravel()


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_climate_eofs_match_xarray_reference(run_fit, shell, calendar):
    raw_files.write_yearly_files(field := raw_files.make_climate_field(calendar), Path())
    selectors = ["level=500", "lat=-30:30", "lon=-80:40", "time=1980:1984", "time.season=DJF"]
    arguments = " ".join(f"--select {selector}" for selector in selectors)
    model = run_fit(f"'sst_*.nc' {arguments} {ANOMALIES} -k 4 --scores pcs.nc")
    field = field.assign_coords(lon=(field.lon + 180) % 360 - 180).sortby("lon")
    field = field.sel(level=500, lat=slice(30, -30), lon=slice(-80, 40), time=slice("1980", "1984"))
    field = field.sel(time=field["time.season"] == "DJF")
    assert_matches_svd(model, matrix := compute_weighted_anomalies(field))
    with xr.open_dataset("pcs.nc") as written:
        assert_same_scores(written.scores, compute_svd_scores(matrix, 4))
        assert (written.time.values == field.time.values).all()
    # A single year has the same anomalies, although its file has a different time origin.
    shell("transform", "run", "sst_1984.nc", "--select", "time.season=DJF", "--out", "last.npy")
    assert_same_scores(np.load("last.npy"), compute_svd_scores(matrix, 4)[-3:])


def test_curvilinear_eofs_match_xarray_reference(run_fit):
    field = raw_files.make_climate_field().isel(level=0, drop=True)
    lat = (field.lat + field.lon / 30).assign_attrs(units="degrees_north")
    lon = (field.lon + field.lat / 10).T.assign_attrs(units="degrees_east")
    field = field.rename(lat="y", lon="x").drop_vars(["y", "x"])
    field = field.assign_coords(
        lat=(("y", "x"), lat.values, lat.attrs), lon=(("y", "x"), lon.values, lon.attrs)
    )
    raw_files.write_yearly_files(field, Path())
    model = run_fit(f"'sst_*.nc' --select lat=-30:30 {ANOMALIES} -k 4")
    assert_matches_svd(
        model, compute_weighted_anomalies(field.where(abs(field.lat) <= 30, drop=True))
    )


def run_scanpy(donors, batch_means=False):
    cells = anndata.concat(donors, join="inner")
    cells = cells[cells.obs.n_genes >= 200].copy()
    cells.X = cells.X.astype(float)
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells)
    scanpy.pp.highly_variable_genes(cells, n_top_genes=80, flavor="seurat", subset=True)
    cells.X = cells.X.toarray()
    if batch_means:
        cells.X -= pd.DataFrame(cells.X).groupby(cells.obs.batch.values).transform("mean").values
    scanpy.pp.scale(cells, max_value=4)
    offset = cells.X.mean(axis=0)
    scanpy.pp.pca(cells, n_comps=5, svd_solver="full", dtype="float64")
    return cells, offset


@pytest.mark.parametrize("batches", ["", "--center-by obs/batch", "--center-by file"])
def test_single_cell_fit_matches_scanpy(run_fit, batches):
    donors = raw_files.make_donors()
    for index, cells in enumerate(donors):
        cells.write_h5ad(f"donor_{index}.h5ad")
    model = run_fit(f"{CELLS} {batches} --scores pca.h5ad")
    expected, written = run_scanpy(donors, bool(batches))[0], anndata.read_h5ad("pca.h5ad")
    assert 100 < expected.n_obs < 360 and list(written.obs_names) == list(expected.obs_names)
    assert set(model.feature_names[model.kept_features]) == set(expected.var_names)
    np.testing.assert_allclose(model.explained_variance, expected.uns["pca"]["variance"], 1e-6)
    assert_same_scores(written.obsm["X_pca"], expected.obsm["X_pca"])
    assert model.summary()["left_out"]["features_with_gaps"] == 0


def test_transform_aligns_query_genes_to_reference(run_fit):
    *donors, query = raw_files.make_donors()
    for index, cells in enumerate(donors):
        cells.write_h5ad(f"donor_{index}.h5ad")
    model, (reference, offset) = run_fit(CELLS), run_scanpy(donors)
    x = query.to_df().reindex(columns=model.feature_names, fill_value=0).astype(float)
    x = np.log1p(1e4 * x.div(x.sum(axis=1), axis=0))[reference.var_names]
    x = ((x - reference.var["mean"]) / reference.var["std"]).clip(-4, 4) - offset
    assert_same_scores(model.transform(query), x.values @ reference.varm["PCs"])


def test_poisson_scaled_spectrum_image_matches_hyperspy_formula(run_fit, shell):
    values, present = raw_files.make_spectrum_image()
    raw_files.write_spectrum_image(values, "eds.hspy")
    model = run_fit("eds.hspy --scale-by poisson --no-center -k 3 --scores maps.h5")
    x = values.reshape(-1, 96).astype(float)
    # HyperSpy's normalize_poissonian_noise, and then its SVD.
    roots = np.sqrt(np.outer(x.sum(axis=1), x.sum(axis=0)))
    assert_matches_svd(model, x / roots)
    with h5py.File("maps.h5") as file:
        third_map = file["scores"][..., 2]
    unscaled_scores = streampca.fit(x, 6, center=False).transform(x)
    assert abs(np.corrcoef(third_map.ravel(), present.ravel())[0, 1]) > 0.9
    assert abs(np.corrcoef(unscaled_scores.T, present.ravel())[-1, :-1]).max() < 0.5
    shell("reconstruct", "run", "eds.hspy", "--out", "denoised.npy")
    expected = (x / roots) @ model.components.T @ model.components * roots
    np.testing.assert_allclose(np.load("denoised.npy").reshape(x.shape), expected, atol=1e-2)
    assert 4 < np.load("denoised.npy")[present, raw_files.TRACE_CHANNEL].mean() < 6


@pytest.mark.skipif(not shutil.which("plink2"), reason="plink2 is not installed")
def test_genotype_fit_matches_plink2(run_fit):
    raw_files.write_bed(calls := raw_files.make_dosages(), "cohort.bed")
    model = run_fit("cohort.bed --scale-by binomial --missing mean -k 3 --scores pcs.csv")
    command = "plink2 --bfile cohort --pca 3 meanimpute --out peer"
    subprocess.run(command.split(), check=True, stdout=subprocess.DEVNULL)
    (n, d), peer = calls.shape, pd.read_csv("peer.eigenvec", sep="\t")
    expected = np.loadtxt("peer.eigenval") * d / (n - 1)
    np.testing.assert_allclose(model.explained_variance, expected, 1e-5)
    written, columns = pd.read_csv("pcs.csv"), ["PC1", "PC2", "PC3"]
    assert list(written.IID) == list(peer.IID)
    assert_same_scores(written[columns] / model.singular_values, peer[columns])


def test_least_squares_scores_do_not_shrink_with_missing_calls(run_fit, shell):
    cohort, query = np.split(raw_files.make_dosages(160), [120])
    raw_files.write_bed(cohort, "cohort.bed")
    model = run_fit("cohort.bed --scale-by binomial --missing mean -k 3")
    complete_scores = model.transform(query)
    query[np.random.default_rng(1).random(query.shape) < 0.5] = np.nan
    raw_files.write_bed(query, "query.bed")
    for missing, expected in (("least-squares", 1), ("mean", 0.5)):
        shell("transform", "run", "query.bed", "--missing", missing, "--out", f"{missing}.npy")
        slope = np.vdot(np.load(f"{missing}.npy"), complete_scores) / np.vdot(
            complete_scores, complete_scores
        )
        assert slope == pytest.approx(expected, abs=0.05)


def test_normalized_embeddings_match_svd(run_fit):
    raw_files.write_shards(x := make_factor_data(90, 32).astype("f4"), Path("embeddings"))
    arguments = "embeddings/ --dataset emb --sample-labels id --normalize-l2 -k 8"
    model, matrix = (
        run_fit(f"{arguments} --scores small.parquet"),
        preprocess(normalize(x.astype(float))),
    )
    assert_matches_svd(model, matrix)
    written = pd.read_parquet("small.parquet")
    assert list(written.reset_index().id) == [f"doc{row}" for row in range(90)]
    assert_same_scores(written.filter(like="PC"), compute_svd_scores(matrix, 8))


@pytest.mark.usefixtures("large_job")
def test_preprocessing_steps_match_references_on_cluster():
    raw_files.write_yearly_files(
        field := raw_files.make_climate_field().isel(level=0, drop=True), Path()
    )
    for index, cells in enumerate(donors := raw_files.make_donors()):
        cells.write_h5ad(f"donor_{index}.h5ad")
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(processes=False, **settings) as cluster, Client(cluster):
        anomalies = {"center_by": "time.month", "regress_out": "time"}
        model = streampca.fit("sst_*.nc", 4, feature_multiplier="sqrt-coslat", **anomalies)
        assert_matches_svd(model, matrix := compute_weighted_anomalies(field))
        assert_same_scores(
            model.transform("sst_*.nc").compute(), compute_svd_scores(matrix, 4), 1e-3
        )
        options = {"normalize_total": 1e4, "log1p": True, "highly_variable": 80, "clip": 4}
        options |= {"align": "intersect", "select": {"obs/n_genes": slice(200, None)}}
        model = streampca.fit("donor_*.h5ad", 5, scale=True, center_by="file", **options)
    expected = compute_svd_variances(preprocess(run_scanpy(donors, True)[0].X))[:5]
    np.testing.assert_allclose(model.explained_variance, expected, 1e-5)
