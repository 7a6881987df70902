"""Files of 1.25 times the machine's memory, read from disk under a budget of 1 GB."""

import mmap
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import imagecodecs
import numpy as np
import psutil

import streampca
from benchmarks.contenders import fit_onedal
from benchmarks.harness import (
    CORE_COUNT,
    Measurement,
    Settings,
    compute_eigenvalue_error,
    list_files,
    measure_best_time,
    measure_blas_flops,
    print_header,
    print_row,
    run_in_subprocess,
    time_call,
)
from benchmarks.synthetic import generate_factor_blocks
from streampca.basics import split_range
from streampca.execution.resources import get_peak_memory

D, K, CHUNK, TILE = 128, 16, 16384, 1 << 18
FILES = {"hdf5": "data.h5", "zarr": "data.zarr", "zarr-zstd": "data.zarr"}
_REQUEST_BYTES = 8 << 20


def generate_files(directory: Path, format_name: str, rows: int, tile_count: int) -> None:
    """Write `tile_count` copies of one tile of `rows` rows, and their eigenvalues."""
    import h5py
    import zarr

    tile = np.concatenate(list(generate_factor_blocks(rows, D)))
    path = directory / FILES[format_name]
    if format_name == "hdf5":
        with h5py.File(path, "w") as file:
            x = file.create_dataset("X", (tile_count * rows, D), "f4")
            for index in range(tile_count):
                x[index * rows : (index + 1) * rows] = tile
    else:
        codec = "auto" if format_name == "zarr-zstd" else None
        shape, chunks = (tile_count * rows, D), (CHUNK, D)
        x = zarr.create_array(path, shape=shape, dtype="f4", chunks=chunks, compressors=codec)
        x[:rows] = tile
        for index in range(rows // CHUNK, tile_count * rows // CHUNK):
            shutil.copytree(path / f"c/{index % (rows // CHUNK)}", path / f"c/{index}")
    eigenvalues = np.linalg.eigvalsh(np.cov(tile.T.astype(float), ddof=0))[::-1][:K]
    np.save(directory / "reference.npy", eigenvalues / (1 - 1 / (tile_count * rows)))


def evict_page_cache(path: Path) -> None:
    for file_path in list_files(path):
        with file_path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_raw_read(path: Path, streams: int, flags: int) -> float:
    """Return the seconds to read every byte of `path` with `streams` threads."""
    requests = [
        (p, offset)
        for p in list_files(path)
        for offset in range(0, p.stat().st_size, _REQUEST_BYTES)
    ]

    def read_requests(request_range: slice) -> None:
        buffer = mmap.mmap(-1, _REQUEST_BYTES, mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for file, offset in requests[request_range]:
            descriptor = os.open(file, os.O_RDONLY | flags)
            os.preadv(descriptor, [buffer], offset)
            os.close(descriptor)

    evict_page_cache(path)
    with ThreadPoolExecutor(streams) as pool:
        request_ranges = split_range(len(requests), len(requests) // streams + 1)
        return time_call(lambda: list(pool.map(read_requests, request_ranges)))[0]


def time_decompression(path: Path, value_count: int) -> float:
    """Return the seconds to decompress `value_count` values on all cores."""
    chunk, out = (path / "c/0/0").read_bytes(), bytearray(4 * CHUNK * D)
    chunk_seconds = measure_best_time(9, imagecodecs.zstd_decode, chunk, out=out)
    return chunk_seconds * value_count / (CHUNK * D) / CORE_COUNT


def measure_streampca(path: Path) -> tuple[Measurement, float, str]:
    """Return the fit's measurement, the evaluation's seconds, and the fit's CPU utilization."""
    evict_page_cache(path)
    psutil.cpu_times_percent()
    seconds, model = time_call(streampca.fit, path, K, memory="1GB")
    cores = psutil.cpu_times_percent()
    evict_page_cache(path)
    evaluation_seconds, _ = time_call(model.evaluate, path, memory="1GB")
    utilization = f"{100 - cores.idle - cores.iowait:.0f}%, of which {cores.steal:.0f} stolen"
    fit = Measurement(seconds, model.explained_variance, get_peak_memory())
    return fit, evaluation_seconds, utilization


def measure_onedal(path: Path) -> Measurement:
    import sklearnex.preview.decomposition  # noqa: F401

    evict_page_cache(path)
    seconds, variances = time_call(fit_onedal, path, K)
    return Measurement(seconds, variances, get_peak_memory())


def run_suite(settings: Settings) -> None:
    size = 1.25 * settings.rows * psutil.virtual_memory().total
    rows = min(TILE, CHUNK * (int(size / (4 * CHUNK * D)) + 1))  # a small file has a small tile
    tile_count = int(size / (4 * rows * D)) + 1
    rate = run_in_subprocess(measure_blas_flops, "f4", settings.get_run_count(4))
    settings.data_directory.mkdir(parents=True, exist_ok=True)
    print_header(
        "file", "step", "seconds", "peak MB", "eigenvalue error", "efficiency", "CPU utilization"
    )
    for format_name in settings.names or FILES:
        # zstd compresses this data by about 10%.
        count = int(tile_count * 1.1) if format_name == "zarr-zstd" else tile_count
        exists = (settings.data_directory / f"cold-{format_name}").exists()
        if not exists and shutil.disk_usage(settings.data_directory).free < 1.2 * size:
            raise SystemExit(f"{settings.data_directory} needs {1.2 * size / 1e9:.0f} GB free.")
        with settings.prepare_directory(
            f"cold-{format_name}", generate_files, format_name, rows, count
        ) as directory:
            path, value_count = directory / FILES[format_name], count * rows * D
            name = f"{format_name}, {sum(p.stat().st_size for p in list_files(path)) / 1e9:.0f} GB"
            disk_seconds = min(time_raw_read(path, 16, os.O_DIRECT), time_raw_read(path, 2, 0))
            print_row(name, "disk only", disk_seconds, "", "", "", "")
            if format_name == "zarr-zstd":
                print_row(name, "zstd only", time_decompression(path, value_count), "", "", "", "")
            fit, evaluation_seconds, utilization = run_in_subprocess(measure_streampca, path)
            peak = round(fit.peak_bytes / 1e6)
            error = f"{compute_eigenvalue_error(fit.result, directory):.0e}"
            efficiency = max(disk_seconds, value_count * D / rate) / fit.seconds
            print_row(name, "fit", fit.seconds, peak, error, f"{efficiency:.0%}", utilization)
            efficiency = max(disk_seconds, value_count * 6 * K / rate) / evaluation_seconds
            print_row(name, "evaluation", evaluation_seconds, peak, "", f"{efficiency:.0%}", "")
            if settings.includes_contender("onedal"):
                fit = run_in_subprocess(measure_onedal, path)
                error = f"{compute_eigenvalue_error(fit.result, directory):.0e}"
                print_row(name, "onedal", fit.seconds, round(fit.peak_bytes / 1e6), error, "", "")
