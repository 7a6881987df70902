"""Peak memory stays within the budget. It is measured in subprocesses."""

import os
import re
import subprocess

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse

import streampca
from streampca.execution import resources
from streampca.jit.instruction_sets import list_usable_instruction_sets
from tests import stores
from tests.conftest import build_command, run_python
from tests.peak_memory import IMPORT_PEAK_MEMORY, measure_command
from tests.reference import make_counts


@pytest.fixture(autouse=True)
def delete_hdf5_files(tmp_path):
    yield
    for path in tmp_path.glob("*.h5*"):
        path.unlink()


def write_large_hdf5(n, d, **layout):
    """Write x.h5 from one tile with factor variances 1/i, rescaled at each repetition."""
    rng, tile_length = np.random.default_rng(0), min(n, max(100, 20_000_000 // d))
    scores = rng.standard_normal((tile_length, 60), "f4") / np.arange(1, 61, dtype="f4") ** 0.5
    tile = scores @ rng.standard_normal((60, d), "f4")
    with h5py.File("x.h5", "w") as file:
        x = file.create_dataset("x", (n, d), "f4", **layout)
        for start in range(0, n, tile_length):
            x[start : start + tile_length] = tile[: n - start] * np.float32(1 + start / n)
    return "x.h5"


@pytest.mark.parametrize(
    ("n", "d", "layout"),
    [(2_000_000, 128, {}), (16_000, 16_000, {}), (500, 512_000, {"chunks": (1, 512_000)})],
    ids=["tall", "square", "wide"],
)
def test_gigabyte_input_stays_within_512_megabytes(n, d, layout):
    assert os.path.getsize(write_large_hdf5(n, d, **layout)) > 1e9
    summary, peak = measure_command("fit", "x.h5", "-k", 20, "--memory", "512MB", "--out", "run")
    assert peak < 512e6 and summary["evaluation"]["within_tol"]
    assert (
        measure_command("reconstruct", "run", "x.h5", "--memory", "512MB", "--out", "r.h5")[1]
        < 512e6
    )


def test_peak_memory_is_independent_of_row_count():
    fit = ("-k", 10, "--memory", "512MB", "--out", "run", "--overwrite")
    small_peak, large_peak = (
        measure_command("fit", write_large_hdf5(n, 64), *fit)[1] for n in (400_000, 4_000_000)
    )
    assert large_peak < small_peak + 10e6


@pytest.mark.parametrize(
    "options",
    [
        "--solver covariance --scale --clip 5",
        "--solver gram",
        "--solver randomized --threads 16",
        "--updatable --threads 16",
    ],
)
def test_fit_stays_within_reported_min_budget(options):
    fit = ("fit", write_large_hdf5(3000, 2500), "-k", 30, "--out", "run", *options.split())
    min_megabytes = find_min_megabytes(*fit)
    assert measure_command(*fit, "--memory", f"{min_megabytes}MB")[1] < min_megabytes * 1e6


def find_min_megabytes(*arguments):
    """Return the minimum budget that the command's error message states."""
    command = build_command(*arguments, "--memory", "50MB")
    process = subprocess.run(command, capture_output=True, text=True)
    return int(re.search(r"--memory (\d+)MB", process.stderr)[1])


def make_noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4")


def write_embeddings():
    column = pa.FixedSizeListArray.from_arrays(make_noise(8_000_000), 32)
    pq.write_table(pa.table({"e": column}), "x.parquet")
    return "x.parquet"


@pytest.mark.parametrize(
    ("write_input", "options"),
    [
        (write_embeddings, "-k 5"),
        (lambda: stores.write_npy(make_noise(14, 360, 360, 3)), "-k 12 --sample-axes 0"),
        (lambda: stores.write_npy(make_noise(8, 1_000_000)), "-k 6"),
        (
            lambda: stores.write_npy(make_noise(512, 512, 8)),
            "-k 6 --sample-axes 0,1 --color-by file",
        ),
    ],
    ids=["parquet", "images", "wide", "scan"],
)
def test_report_stays_within_reported_min_budget(write_input, options):
    fit = ("fit", write_input(), "--out", "run", *options.split())
    min_megabytes = find_min_megabytes(*fit)
    assert measure_command(*fit, "--memory", f"{min_megabytes}MB")[1] < min_megabytes * 1e6


@pytest.mark.parametrize("loaded_megabytes", [80, 95, 127])
def test_reported_min_budget_tolerates_slightly_larger_process(
    loaded_megabytes, shell, monkeypatch
):
    fit = ("fit", stores.write_npy(make_noise(300, 20)), "-k", 2, "--memory")
    monkeypatch.setattr(resources, "_get_rss", lambda: loaded_megabytes * 10**6)
    min_budget = re.search(r"--memory (\d+MB)", shell(*fit, "50MB", status=2).err)[1]
    monkeypatch.setattr(resources, "_get_rss", lambda: (loaded_megabytes + 2) * 10**6)
    shell(*fit, min_budget)


@pytest.mark.parametrize("threads", [2, 64])
def test_read_ahead_stays_within_budget(threads):
    fit = (
        "fit",
        write_large_hdf5(2_000_000, 64),
        "--memory",
        "400MB",
        "--threads",
        threads,
        "--out",
        "run",
    )
    disable_page_cache = "from streampca.tuning import override_tuning;"
    disable_page_cache += "(context := override_tuning(page_cache_fraction=0)).__enter__()"
    summary, peak = measure_command(*fit, setup=disable_page_cache)
    assert peak < 400e6 and summary["evaluation"]["within_tol"]


def test_update_counts_loaded_sums_once():
    fit = ("fit", stores.write_npy(make_counts(60, 4500)), "-k", 2, "--updatable", "--out", "run")
    fit_megabytes = find_min_megabytes(*fit)
    measure_command(*fit)
    update_megabytes = find_min_megabytes(
        "update", "run", stores.write_npy(make_counts(70, 4500), "more.npy")
    )
    assert update_megabytes < fit_megabytes + 100  # the sums take 162 MB
    assert (
        measure_command("update", "run", "more.npy", "--memory", f"{update_megabytes}MB")[1]
        < update_megabytes * 1e6
    )


def test_sparse_input_is_not_densified():
    tile = scipy.sparse.csr_matrix(make_counts(500, 20_000, depth=0.01))
    stores.make_anndata(scipy.sparse.vstack([tile] * 30)).write_h5ad("x.h5ad")  # 1.2 GB if dense
    options = ("--normalize-total", "1e4", "--log1p", "--scale", "--clip", 10, "--out", "run")
    assert measure_command("fit", "x.h5ad", "-k", 3, *options, "--memory", "512MB")[1] < 512e6


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_mostly_empty_columns_with_large_mean_are_not_filled_in(layout):
    sparse_rows = scipy.sparse.random(
        40_000, 2000, 0.002, dtype="f4", random_state=np.random.default_rng(0)
    )
    dense_row = scipy.sparse.csr_matrix(1 + abs(make_noise(1, 2000)))
    stores.make_anndata(scipy.sparse.vstack([dense_row, sparse_rows], format=layout)).write_h5ad(
        "x.h5ad"
    )
    np.save("w.npy", np.r_[1e6, np.ones(40_000)])
    streampca.fit(5 + make_noise(50, 2000), 3).save("dense.zarr")
    for arguments in (
        ("fit", "x.h5ad", "-k", 3, "--sample-weight", "w.npy"),
        ("transform", "dense.zarr", "x.h5ad", "--out", "s.npy"),
    ):
        assert measure_command(*arguments, "--memory", "450MB")[1] < 450e6  # 960 MB with fill-in


def test_backed_anndata_view_is_not_loaded():
    stores.make_anndata(np.tile(make_noise(1000, 500), (120, 1))).write_h5ad("x.h5ad")  # 240 MB
    code = f"""{IMPORT_PEAK_MEMORY} import anndata, numpy as np, streampca
view = anndata.read_h5ad("x.h5ad", backed="r")[np.arange(120_000) % 20 > 0, ::-1]
before = peak()
streampca.fit(view, 5, memory="150MB")
print(peak() - before)"""
    assert int(run_python(code)) < 150e6


@pytest.mark.parametrize("solver", ["covariance", "gram", "randomized"])
def test_memory_growth_is_bounded_by_plan(solver):
    write_large_hdf5(4000, 3000, chunks=(500, 500), compression="lzf")
    code = f"""{IMPORT_PEAK_MEMORY} import streampca
before, options = peak(), dict(n_components=20, solver={solver!r}, memory="400MB")
streampca.fit("x.h5", **options)
print(peak() - before, streampca.plan("x.h5", **options).memory)"""
    growth, planned_bytes = map(int, run_python(code).split())
    assert growth <= planned_bytes <= 400e6


@pytest.mark.parametrize(("budget", "should_compile"), [(260, False), (500, True)])
def test_compiler_is_loaded_only_if_budget_allows(budget, should_compile):
    fit = (
        "fit",
        write_large_hdf5(200_000, 640),
        "-k",
        40,
        "--solver",
        "covariance",
        "--out",
        "run",
    )
    summary, peak = measure_command(*fit, "--memory", f"{budget}MB")
    assert peak < budget * 1e6 and summary["evaluation"]["within_tol"]
    assert (summary["precision"] == "int16") == (
        should_compile and bool(list_usable_instruction_sets())
    )
