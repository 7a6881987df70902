"""The contract that every source must satisfy."""

import pickle
import resource

import anndata
import cloudpickle
import h5py
import netCDF4
import numpy as np
import pytest
import scipy.sparse
import xarray as xr
import zarr

import streampca
from streampca.basics import BufferPool
from tests import stores
from tests.conftest import SOLVERS, force_large_job, run_python
from tests.reference import assert_matches_svd, make_counts, make_factor_data, preprocess

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:anndata", "ignore::UserWarning:zarr")
X = make_counts(150, 120)


def check_contract(data, x):
    source = streampca.open(data).source
    assert source.shape == x.shape
    assert streampca.open(data).fingerprint == streampca.open(data).fingerprint
    if not source.graph:
        copy = pickle.loads(cloudpickle.dumps(source))
        with BufferPool() as buffer_pool:
            for rows, columns in [np.s_[0:150, 0:120], np.s_[77:131, 5:66], np.s_[3:4, 119:120]]:
                block = copy.read(rows, columns, buffer_pool)
                np.testing.assert_array_equal(
                    block.toarray() if source.sparse else block, x[rows, columns]
                )
    expected = preprocess(x)
    with force_large_job(block_length=41, panel_length=25):
        for solver in SOLVERS:
            assert_matches_svd(model := streampca.fit(data, 3, solver=solver), expected)
        evaluation = model.evaluate(data)
        scores = np.asarray(model.transform(data))
    np.testing.assert_allclose(scores, expected @ model.components.T, atol=1e-3)
    assert evaluation.total_variance == pytest.approx(
        np.square(expected).sum() / len(expected), rel=1e-5
    )
    assert evaluation.within_tol


@pytest.mark.parametrize("source_type", stores.SOURCES)
def test_source_reads_match_reference(source_type):
    check_contract(stores.SOURCES[source_type](X), X)


@pytest.mark.parametrize("source_type", stores.DOSAGE_SOURCES)
def test_dosage_source_reads_match_reference(source_type):
    check_contract(stores.DOSAGE_SOURCES[source_type](dosages := X.clip(max=2)), dosages)


@pytest.mark.parametrize("write", [stores.write_hdf5, stores.write_zarr_array])
@pytest.mark.parametrize("axes", [(0,), (0, 1), (2,), (0, 2)])
def test_array_chunked_along_every_axis(write, axes, large_job):
    x = make_factor_data(20, 18 * 24).reshape(20, 18, 24)
    rows = np.moveaxis(x, axes, range(len(axes))).reshape(
        np.prod([x.shape[expected] for expected in axes]), -1
    )
    model = streampca.fit(write(x, chunks=(11, 10, 13)), 4, sample_axes=axes)
    assert_matches_svd(model, preprocess(rows))
    assert model.feature_shape == tuple(n for axis, n in enumerate(x.shape) if axis not in axes)


def test_ambiguous_axes_or_dataset_raise():
    with pytest.raises(streampca.InputError, match=r"(?s)0: N = 4, D = 30.*0, 1\): N = 20, D = 6"):
        streampca.fit(np.ones((4, 5, 6)))
    with h5py.File("two.h5", "w") as file:
        file["train"], file["test"] = X, X[:9]
    with pytest.raises(streampca.InputError, match=r"(?s)test.*train"):
        streampca.fit("two.h5")
    model = streampca.fit("two.h5", 2, dataset="train")
    assert model.evaluate("two.h5").n_samples == 150
    assert model.evaluate("two.h5", dataset="test").n_samples == 9


def test_virtual_dataset_lists_each_file_once():
    layout = h5py.VirtualLayout(X.shape, X.dtype)
    with h5py.File("parts.h5", "w") as file:
        for name, rows in (("a", slice(0, 70)), ("b", slice(70, 150))):
            layout[rows] = h5py.VirtualSource(file.create_dataset(name, data=X[rows]))
    with h5py.File("x.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert len(streampca.open("x.h5").source.locations) == 2


def test_anndata_layers_and_raw_are_readable():
    cells = anndata.AnnData(X[:, :50], layers={"counts": scipy.sparse.csc_matrix(2 * X[:, :50])})
    cells.raw = anndata.AnnData(scipy.sparse.csr_matrix(X))
    cells.write_h5ad("x.h5ad")
    for data in (cells, "x.h5ad"):
        assert_matches_svd(streampca.fit(data, 3), preprocess(X[:, :50]))
        assert_matches_svd(
            streampca.fit(data, 3, dataset="layers/counts"), preprocess(2 * X[:, :50])
        )
        assert_matches_svd(streampca.fit(data, 3, dataset="raw/X"), preprocess(X))


@pytest.mark.parametrize("file_format", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        ("i2", {"scale_factor": -0.01, "add_offset": 280.0, "missing_value": np.int16(-999)}),
        ("f4", {"missing_value": np.float32(1e20)}),
        ("i1", {"_Unsigned": "true", "missing_value": np.int8(-1)}),
        ("f4", {}),
    ],
)
def test_cf_attributes_are_decoded(file_format, dtype, attrs):
    raw = (make_factor_data(30, 12, offset=0) * 40).astype(dtype)
    raw[raw == -1] = 0
    with netCDF4.Dataset("x.nc", "w", format=file_format) as file:
        file.createDimension("time", 30), file.createDimension("station", 12)
        variable = file.createVariable("x", dtype, ("time", "station"))
        variable.set_auto_maskandscale(False)
        variable.setncatts(attrs)
        variable[:, 1:] = raw[:, 1:]
        if attrs:  # otherwise the first station is never written
            variable[:, 0] = attrs["missing_value"]
    model = streampca.fit("x.nc", 3)
    decoded = xr.open_dataset("x.nc").x.values
    assert model.kept_features.tolist() == [False] + [True] * 11
    assert_matches_svd(model, preprocess(decoded, select_features=model.kept_features))


@pytest.mark.parametrize("version", [2, 3])
def test_xarray_zarr_fill_values_are_decoded(version):
    x = make_factor_data(30, 12)
    x[:, 4] = np.nan
    encoding = {"x": {"_FillValue": -9999.0}}
    stores.make_data_array(x).to_zarr(
        "x.zarr", zarr_format=version, encoding=encoding, consolidated=False
    )
    assert_matches_svd(streampca.fit("x.zarr", 3), preprocess(np.nan_to_num(x)))


def test_absent_chunks_are_fill_values_and_are_reported():
    x = make_factor_data(400, 64)
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", x.shape, "f8", chunks=(100, 64), fillvalue=7)[:300] = x[:300]
    zarr.create_array("x.zarr", shape=x.shape, dtype="f8", chunks=(100, 64), fill_value=7)[:300] = (
        x[:300]
    )
    x[300:] = 7
    for path in ("x.h5", "x.zarr"):
        assert_matches_svd(model := streampca.fit(path, 3), preprocess(x))
        assert model.summary()["absent_chunks"] == 1


def test_globs_sort_naturally_and_record_offsets():
    model = streampca.fit(stores.write_npy_files(X), 2)
    inputs = model.summary()["inputs"]
    assert [entry["file"] for entry in inputs] == [f"part{index}.npy" for index in range(12)]
    assert [entry["first_row"] for entry in inputs[:3]] == [0, 13, 26]


def test_thousands_of_files_fit_under_low_descriptor_limit():
    x = make_factor_data(4000, 6)
    for index, block in enumerate(np.split(x, 2000)):
        np.save(f"p{index}.npy", block)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    output = run_python(
        f"import resource, streampca; resource.setrlimit(resource.RLIMIT_NOFILE, (64, {limit}));"
        "print(streampca.fit('p*.npy', 1).explained_variance[0])"
    )
    assert float(output) == pytest.approx(np.linalg.eigvalsh(np.cov(x.T))[-1])


def test_feature_labels_are_compared():
    field = xr.DataArray(
        make_factor_data(20, 12).reshape(20, 3, 4), dims=("time", "lat", "lon"), name="t"
    )
    field = field.assign_coords(lat=[-10.0, 0, 10])
    field.to_netcdf("a.nc"), field.assign_coords(lat=[-20.0, 0, 10]).to_netcdf("b.nc")
    with pytest.raises(streampca.InputError, match=r"b\.nc.*lat\[0\] is -20 instead of -10"):
        streampca.fit(["a.nc", "b.nc"])
    with pytest.raises(streampca.InputError, match=r"lat\[0\]"):
        streampca.fit("a.nc", 2).transform("b.nc")
    model = streampca.fit(table := stores.make_frame(X[:, :5]), 2)
    with pytest.raises(streampca.InputError, match="other instead of c0"):
        model.transform(table.rename(columns={"c0": "other"}))
    np.testing.assert_allclose(model.transform(table.iloc[:, ::-1]), model.transform(table), 1e-5)


def test_more_than_two_billion_elements():
    """Most chunks are unwritten, so the file is small; the samples past 2³¹ values are not."""
    n, d = 2**22 + 1000, 512
    x = (make_factor_data(1000, d) * 20).astype("u1")
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", (n, d), "u1", chunks=(4096, d))[-1000:] = x
    assert_matches_svd(streampca.fit("x.h5", 2, select_samples=f"{2**22}:"), preprocess(x))


def test_more_than_two_billion_stored_values():
    small, start = scipy.sparse.csr_array(X), 2**31 + 5
    with h5py.File("x.h5", "w") as file:
        group = file.create_group("X")
        group.attrs.update({"encoding-type": "csr_matrix", "shape": X.shape})
        for name in ("data", "indices"):
            values = getattr(small, name)
            group.create_dataset(name, (start + small.nnz,), values.dtype, chunks=(1 << 20,))[
                start:
            ] = values
        group["indptr"] = small.indptr.astype("i8") + start
    assert_matches_svd(streampca.fit("x.h5", 2), preprocess(X))
