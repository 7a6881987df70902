"""Public data files, compared with their published reference values."""

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr

import streampca
from tests.conftest import SOLVERS
from tests.reference import assert_matches_svd, preprocess

parametrize_solvers = pytest.mark.parametrize("solver", SOLVERS)


@parametrize_solvers
def test_scaled_fit_matches_published_us_arrests_values(public_data, solver):
    x = np.loadtxt(
        public_data / "reference/USArrests.csv", delimiter=",", skiprows=1, usecols=range(1, 5)
    )
    model = streampca.fit(x, 4, scale=True, solver=solver)
    np.testing.assert_allclose(
        model.explained_variance_ratio, [0.62006039, 0.24744129, 0.0891408, 0.04335752], atol=1e-8
    )
    np.testing.assert_allclose(
        model.explained_variance, [2.4802416, 0.9897652, 0.3565632, 0.1734301], atol=1e-7
    )
    np.testing.assert_allclose(
        model.components[0], [0.53589947, 0.58318363, 0.27819087, 0.54343209], atol=1e-8
    )


EXPECTED_VARIANCES = [
    ("climate/sst_ndjfm_anom.nc", {}, [60.450807, 17.307161, 9.9692439]),
    (
        "climate/sst_ndjfm_anom.nc",
        {"feature_multiplier": "sqrt-coslat"},
        [58.193699, 15.346943, 8.4714519],
    ),
    (
        "singlecell/10x_pbmc68k_reduced.h5ad",
        {"select_features": "var/highly_variable"},
        [30.92805, 21.18243, 14.68632],
    ),
    ("singlecell/10x_pbmc68k_reduced.h5ad", {}, [40.351199, 26.196982, 18.604111]),
    ("singlecell/10x-10k-subset.zarr", {}, [409.37198, 269.31379, 50.576102]),
    ("singlecell/10x_v3_filtered_feature_bc_matrix.h5", {}, [38.584031, 8.3273508, 3.1958933]),
]


@pytest.mark.parametrize("solver", ["auto", "randomized"])
@pytest.mark.parametrize(("name", "options", "expected"), EXPECTED_VARIANCES)
def test_variances_match_reference_values(public_data, solver, name, options, expected):
    model = streampca.fit(public_data / name, 3, solver=solver, **options)
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-5)
    assert model.evaluate(public_data / name).within_tol


def test_excluded_feature_counts_and_ratios_match_reference_values(public_data):
    assert (
        len(streampca.fit(public_data / "singlecell/10x-10k-subset.zarr", 3).constant_features)
        == 285
    )
    assert (
        streampca.fit(public_data / "climate/sst_ndjfm_anom.nc", 3).summary()["left_out"][
            "features_with_gaps"
        ]
        == 90
    )
    spectra = streampca.fit(public_data / "instruments/CuZn_EELS_mapping_tutorial.hspy", 3)
    np.testing.assert_allclose(
        spectra.explained_variance_ratio, [0.89181753, 0.09322909, 0.00076301], atol=1e-8
    )


def test_fit_rejects_ambiguous_genome_and_missing_linked_file(public_data):
    with pytest.raises(streampca.InputError, match=r"(?s)another_genome.*hg19_chr21"):
        streampca.fit(public_data / "singlecell/10x_v1.2_multiple_genomes.h5")
    with pytest.raises(streampca.InputError, match=r"Therm_6_2_000001\.h5.*missing"):
        streampca.fit(
            public_data / "instruments/Therm_6_2.nxs", dataset="/entry/data/data", sample_axes=0
        )


@pytest.mark.parametrize(
    ("name", "dataset", "axes"),
    [("eraint_uvz.nc", "z", "month,level"), ("basin_mask.nc", "basin", "Z")],
)
@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
def test_netcdf_decoding_matches_xarray(public_data, name, dataset, axes):
    model = streampca.fit(
        public_data / "climate" / name,
        2,
        dataset=dataset,
        sample_axes=axes,
        missing="drop-features",
    )
    x = xr.open_dataset(public_data / "climate" / name)[dataset].values.reshape(model.n_samples, -1)
    assert_matches_svd(model, preprocess(x, select_features=~np.isnan(x).any(axis=0)))


def test_hdf5_and_zarr_layouts_are_read_correctly(public_data):
    checked_count = 0
    for path in (public_data / "layouts").glob("*.hdf5"):
        with h5py.File(path) as file:
            file.visit((names := []).append)
            for name in (name for name in names if getattr(file[name], "ndim", 0) == 2):
                assert_matches_svd(streampca.fit(path, 2, dataset=name), preprocess(file[name][()]))
                checked_count += 1
    for path, inner in [
        ("array_blosc_F.zarr", ""),
        ("sharded_array_write_read.zarr", "group/array"),
    ]:
        shape = zarr.open_array(public_data / "layouts" / path / inner, mode="r").shape
        model = streampca.fit(public_data / "layouts" / path, 1)
        np.testing.assert_allclose(
            model.mean, np.arange(np.prod(shape)).reshape(shape).mean(axis=0)
        )
    assert checked_count > 15


@parametrize_solvers
@pytest.mark.parametrize("weighting", ["equal", "latitude"])
def test_fit_matches_eofs_package(public_data, solver, weighting):
    def load_reference(name):
        return np.load(public_data / f"climate/eofs_reference/{name}.npy")

    sst = xr.DataArray(
        load_reference("sst"), {"lat": load_reference("latitude")}, ("time", "lat", "lon")
    )
    multiplier = "sqrt-coslat" if weighting == "latitude" else None
    model = streampca.fit(sst, 5, solver=solver, feature_multiplier=multiplier)
    maps, expected = model.to_xarray().components.values, load_reference(f"eofs.{weighting}")[:5]
    signs = np.sign(np.nansum(maps * expected, axis=(1, 2)))
    np.testing.assert_allclose(
        model.explained_variance, load_reference(f"eigenvalues.{weighting}")[:5], rtol=1e-6
    )
    np.testing.assert_allclose(maps * signs[:, None, None], expected, atol=1e-6)
    np.testing.assert_allclose(
        model.transform(sst) * signs, load_reference(f"pcs.{weighting}")[:, :5], atol=1e-5
    )
