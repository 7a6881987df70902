"""Labels and coordinates stay within the memory budget, measured in subprocesses."""

import json
import re
import shutil
import subprocess

import h5py
import netCDF4
import numpy as np
import pytest

import streampca
from tests import stores
from tests.conftest import build_command, run_python
from tests.peak_memory import IMPORT_PEAK_MEMORY, measure_command
from tests.reference import make_factor_data

LONG_LABEL = "long" * 2500


@pytest.fixture(autouse=True)
def remove_large_files(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def measure_rss_growth(setup, workload):
    """Return the peak RSS increase during `workload`, after `setup` has run."""
    code = f"""{IMPORT_PEAK_MEMORY} import streampca, numpy as np, pandas as pd, pathlib
{setup}
pathlib.Path("/proc/self/clear_refs").write_text("5")  # reset the peak RSS
before = peak()
{workload}
print(peak() - before)"""
    return int(run_python(code))


def create_labels(count):
    """Return `count` labels that would occupy 40 kB each if padded to the longest."""
    return [LONG_LABEL, *(f"name {i}" for i in range(1, count))]


def test_long_label_does_not_pad_other_labels():
    # The writers of 10x and NetCDF-3 pad text themselves, and tables are not this wide.
    tall = [
        format_name
        for format_name in stores.LABELED_SOURCES
        if format_name not in ("10x", "netcdf3")
    ]
    wide = [format_name for format_name in tall if format_name not in ("frame", "parquet")]
    setup = f"""from tests.reference import make_factor_data
from tests.readers.labels.test_label_memory import create_labels, stores
x, labels = make_factor_data(6000, 3), create_labels(6000)
tall = [stores.LABELED_SOURCES[k](x, labels, list("abc"), "tall" + k) for k in {tall}]
wide = [stores.LABELED_SOURCES[k](x.T, list("abc"), labels, "wide" + k) for k in {wide}]"""
    workload = """for data in tall:
    model = streampca.fit(data, 1, select_samples=labels[:5000])
    for out in ("s.h5", "s.zarr"):
        model.transform([data, data], out=out, select_samples="1:", overwrite=True)
for data in wide:
    model = streampca.load(streampca.fit([data, data], 1).save("m.zarr", overwrite=True))
    model.reconstruct(data, out="r.nc", overwrite=True), model.to_xarray(), model.summary()"""
    assert measure_rss_growth(setup, workload) < 100e6  # one padded copy takes 240 MB


def test_long_column_name_does_not_pad_other_names():
    setup = """from tests.reference import make_factor_data
from tests.readers.labels.test_label_memory import create_labels
frame = pd.DataFrame(make_factor_data(3, 6000), columns=create_labels(6000))"""
    assert measure_rss_growth(setup, "streampca.fit(frame, 1)") < 100e6


def test_feature_labels_count_against_the_budget():
    columns = [f"{'ACGT' * 1000}-{i}" for i in range(50_000)]  # 200 MB, which the model holds
    data = stores.LABELED_SOURCES["h5ad"](
        make_factor_data(4, len(columns)), list("abcd"), columns, "x"
    )
    with pytest.raises(streampca.BudgetError):
        streampca.fit(data, 1, memory="150MB")
    with pytest.raises(streampca.BudgetError):
        streampca.Accumulator(n_components=1, sketch=2, memory="150MB").update(data)
    fit = ("fit", data, "-k", 1, "--out", "run")
    refused_process = subprocess.run(
        build_command(*fit, "--memory", "250MB"), capture_output=True, text=True
    )
    min_megabytes = int(re.search(r"--memory (\d+)MB", refused_process.stderr)[1])
    assert measure_command(*fit, "--memory", f"{min_megabytes}MB")[1] < min_megabytes * 1e6


def test_fixed_width_text_is_read_in_batches():
    with h5py.File(stores.write_tenx(make_factor_data(20_000, 3)), "a") as file:
        del file["matrix/barcodes"]
        padded = np.array(create_labels(20_000), "S")  # 200 MB
        file.create_dataset("matrix/barcodes", data=padded, compression="lzf", chunks=(100,))
    assert (
        measure_rss_growth("", 'streampca.fit("x.h5", 1).transform("x.h5", out="s.zarr")') < 100e6
    )


@pytest.mark.parametrize(
    ("store", "out"), [("h5ad", "s.zarr"), ("parquet", "s.h5"), ("xarray zarr", "s.nc")]
)
def test_transform_of_millions_of_labeled_samples_stays_within_budget(store, out):
    x, copy_count = make_factor_data(150_000, 2).astype("f4"), 10
    rows = [f"{'ACGT' * 36}-{i}" for i in range(len(x))]  # as strings, 316 MB in all
    files = [stores.LABELED_SOURCES[store](x, rows, ["a", "b"], "x")] * copy_count
    streampca.fit(x, 1).save("m.zarr")
    options = ("--select-samples", "1:", "--out", out, "--memory", "320MB")
    assert measure_command("transform", "m.zarr", *files, *options)[1] < 320e6
    written = streampca.open(out).samples
    assert written.size == copy_count * len(x) - 1
    *_, last = written.get_item_coordinate().iterate_batches()
    assert last[-1] == rows[-1]


def test_selection_by_label_or_mask_does_not_load_all_labels():
    rows = [f"{'ACGT' * 100}-{i}" for i in range(400_000)]  # as strings, 190 MB
    cells = stores.make_labeled_anndata(
        make_factor_data(len(rows), 2).astype("f4"), rows, ["a", "b"]
    )
    cells.obs["keep"] = True
    cells.write_h5ad("x.h5ad")
    cases = json.dumps([("obs/keep", len(rows)), (rows[::99_999], 5)])
    workload = f"""for selector, count in {cases}:
    model = streampca.fit("x.h5ad", 1, select_samples=selector, memory="100MB")
    assert model.n_samples == count"""
    assert measure_rss_growth("", workload) < 100e6


def test_large_index_is_not_copied():
    setup = """x = np.random.default_rng(0).standard_normal((8_000_000, 2), "f4")
frames = [pd.DataFrame(x), pd.DataFrame(x, pd.date_range("2000", periods=len(x), freq="s"))]
streampca.fit(frames[1][:100], 1)"""
    assert (
        measure_rss_growth(setup, 'for frame in frames: streampca.fit(frame, 1, memory="50MB")')
        < 50e6
    )


def test_many_files_share_one_copy_of_their_grid():
    with netCDF4.Dataset("d0.nc", "w") as file:
        for name, size in (("time", 1), ("y", 400), ("x", 500)):
            file.createDimension(name, size)
        for name, values in zip(("lat", "lon"), np.mgrid[:400, :500] / 5, strict=True):
            file.createVariable(name, "f8", ("y", "x"), zlib=True)[:] = values
        file.createVariable("sst", "f4", ("time", "y", "x"), zlib=True).coordinates = "lat lon"
        file["sst"][:] = 0
    for index in range(1, 30):
        shutil.copy("d0.nc", f"d{index}.nc")
    assert (
        measure_rss_growth('streampca.open("d0.nc")', 'streampca.open("d*.nc")') < 40e6
    )  # each is 3.2 MB


def test_stacking_and_selecting_millions_of_time_steps_is_batched():
    count = 2_000_000  # as cftime objects, 240 MB for each file
    for year in (2000, 2001):
        with netCDF4.Dataset(f"{year}.nc", "w") as file:
            file.createDimension("time", count), file.createDimension("station", 2)
            time = file.createVariable("time", "i4", ("time",))
            time.units, time.calendar = f"seconds since {year}-01-01", "noleap"
            time[:] = np.arange(count) * 15
            file.createVariable("x", "f4", ("time", "station"))[:] = make_factor_data(count, 2)
    workload = """model = streampca.fit("200?.nc", 1, select={"time.month": 2}, memory="100MB")
assert model.n_samples == 2 * 28 * 86_400 // 15
model.transform("200?.nc", out="s.nc", memory="100MB")"""
    assert measure_rss_growth("streampca.fit(np.eye(3), 1)", workload) < 100e6
