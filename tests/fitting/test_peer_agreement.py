"""Complete workflows match scanpy and xeofs. These tests need the `peers` extra."""

import anndata
import numpy as np
import pytest

import streampca


@pytest.mark.filterwarnings("ignore")
def test_single_cell_workflow_matches_scanpy(public_data):
    scanpy = pytest.importorskip("scanpy")
    path = public_data / "singlecell/10x_v3_filtered_feature_bc_matrix.h5"
    cells = scanpy.read_10x_h5(path)
    cells = anndata.AnnData(cells.X.toarray().astype(float))
    gene_mask = (cells.X > 0).sum(axis=0) >= 10
    scanpy.pp.normalize_total(cells)
    scanpy.pp.log1p(cells)
    scanpy.pp.scale(cells, max_value=10)
    scanpy.pp.pca(cells, 5, mask_var=gene_mask, dtype="float64")
    model = streampca.fit(
        path,
        5,
        normalize_total="median",
        log1p=True,
        select_features=gene_mask,
        scale=True,
        clip=10,
    )
    np.testing.assert_allclose(model.explained_variance, cells.uns["pca"]["variance"], rtol=1e-6)
    np.testing.assert_allclose(abs(model.transform(path)), abs(cells.obsm["X_pca"]), atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_area_weighted_fit_matches_xeofs(public_data):
    xeofs, xarray = pytest.importorskip("xeofs"), pytest.importorskip("xarray")
    path = public_data / "climate/sst_ndjfm_anom.nc"
    expected = xeofs.single.EOF(5, use_coslat=True, solver="full").fit(
        xarray.open_dataset(path).sst, "time"
    )
    model = streampca.fit(path, 5, feature_multiplier="sqrt-coslat")
    np.testing.assert_allclose(model.explained_variance, expected.explained_variance(), rtol=1e-6)
    np.testing.assert_allclose(
        abs(model.to_xarray().components), abs(expected.components()), atol=1e-6
    )
