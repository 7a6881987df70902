"""The input files of each workload, and their reference eigenvalues in float64."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.harness import Settings
from benchmarks.synthetic import (
    DEFAULT_SPECTRUM,
    Spectrum,
    generate_count_matrix,
    generate_factor_blocks,
)
from streampca.basics import Array, Matrix

if TYPE_CHECKING:
    import h5py
    import zarr

_REFERENCE_ROWS = 4096
_WARMUP_ROWS = 6000


@dataclass(frozen=True)
class Workload:
    n: int
    d: int
    k: int
    suffix: str
    write: Callable[[Path, int, int], None]
    peers: tuple[str, ...]
    options: dict[str, Any] = field(default_factory=dict)


def _fill_array(
    array: h5py.Dataset | zarr.Array, multiple: int = 1, spectrum: Spectrum = DEFAULT_SPECTRUM
) -> None:
    start = 0
    for block in generate_factor_blocks(array.shape[0], array.shape[1], multiple, spectrum):
        array[start : start + len(block)] = block
        start += len(block)


def write_hdf5(
    path: Path, n: int, d: int, chunk_rows: int | None = None, **filters: object
) -> None:
    import h5py

    chunks = (min(chunk_rows, n), d) if chunk_rows else None
    with h5py.File(path, "w") as file:
        _fill_array(
            file.create_dataset("X", (n, d), "f4", chunks=chunks, **filters), chunk_rows or 1
        )


def write_spectrum(path: Path, n: int, d: int, decay: float) -> None:
    """Write a matrix with one factor for each feature, and no noise floor."""
    import h5py

    with h5py.File(path, "w") as file:
        _fill_array(file.create_dataset("X", (n, d), "f4"), spectrum=Spectrum(d, decay, noise=0))


def write_bytes(path: Path, n: int, d: int) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        x, start = file.create_dataset("X", (n, d), "u1"), 0
        for block in generate_factor_blocks(n, d):
            x[start : (start := start + len(block))] = (100 + 300 * block).clip(0, 255)


def write_zarr(
    path: Path, n: int, d: int, chunk_rows: int, chunk_columns: int | None = None
) -> None:
    import zarr

    chunks = (min(chunk_rows, n), min(chunk_columns or d, d))
    _fill_array(zarr.create_array(path, shape=(n, d), dtype="f4", chunks=chunks), chunk_rows)


def write_counts(path: Path, n: int, d: int, density: float) -> None:
    import anndata

    anndata.AnnData(generate_count_matrix(n, d, density)).write_h5ad(path)


def _get_grid_shape(d: int) -> tuple[int, int]:
    latitude_count = round((d / 2) ** 0.5)
    return latitude_count, 2 * latitude_count


def write_field(path: Path, n: int, d: int) -> None:
    """Write a (time, lat, lon) field in kelvin, one third land, with one time step per chunk."""
    import netCDF4

    shape, start = _get_grid_shape(d), 0
    lat, lon = np.linspace(-89, 89, shape[0]), np.linspace(0, 359, shape[1])
    land = np.sin(lat / 20)[:, None] * np.cos(lon / 30) > 0.2
    with netCDF4.Dataset(path, "w") as file:
        for name, values in (("time", np.arange(n)), ("lat", lat), ("lon", lon)):
            file.createDimension(name, len(values))
            file.createVariable(name, "f8", (name,))[:] = values
        x = file.createVariable(
            "X", "f4", ("time", "lat", "lon"), chunksizes=(1, *shape), fill_value=1e20
        )
        for block in generate_factor_blocks(n, land.size):
            x[start : (start := start + len(block))] = np.where(
                land, 1e20, 290 + 30 * block.reshape(-1, *shape)
            )


def write_shards(path: Path, n: int, d: int) -> None:
    """Write float16 embeddings as a directory of .npy or Parquet files."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    path.mkdir()
    for index, block in enumerate(generate_factor_blocks(n, d)):
        values, name = block.astype("f2"), path / f"{index:03}{path.suffix}"
        if path.suffix == ".npy":
            np.save(name, values)
        else:
            lists = pa.FixedSizeListArray.from_arrays(values.ravel(), d)
            pq.write_table(pa.table({"embedding": lists}), name)


def write_stack(path: Path, n: int, d: int) -> None:
    """Write uint16 frames, one per chunk."""
    import h5py

    shape, start = _get_grid_shape(d), 0
    with h5py.File(path, "w") as file:
        x = file.create_dataset("X", (n, *shape), "u2", chunks=(1, *shape))
        for block in generate_factor_blocks(n, shape[0] * shape[1]):
            x[start : (start := start + len(block))] = (2000 + 3000 * block).reshape(-1, *shape)


_TALL_PEERS = ("onedal", "scanpy-dask")
WORKLOADS = {
    "tall": Workload(1_000_000, 512, 32, ".h5", write_hdf5, _TALL_PEERS),
    "gzip": Workload(
        1_000_000, 128, 16, ".h5",
        partial(write_hdf5, chunk_rows=4096, compression="gzip", shuffle=True), _TALL_PEERS,
    ),
    "zarr": Workload(
        2_000_000, 128, 16, ".zarr", partial(write_zarr, chunk_rows=16384), _TALL_PEERS
    ),
    "embed": Workload(600_000, 768, 128, ".h5", partial(write_spectrum, decay=1), ("onedal",)),
    "all": Workload(1_000_000, 384, 384, ".h5", partial(write_spectrum, decay=1), ("onedal",)),
    "steep": Workload(600_000, 768, 64, ".h5", partial(write_spectrum, decay=2), ("onedal",)),
    "bytes": Workload(1_500_000, 768, 32, ".h5", write_bytes, ("onedal",)),
    "square": Workload(
        24_000, 20_000, 20, ".zarr", partial(write_zarr, chunk_rows=500, chunk_columns=5000),
        ("svd-compressed", "sklearn-12", "arpack"),
    ),
    "wide": Workload(1_500, 300_000, 20, ".h5", write_hdf5, ("sklearn-30", "arpack", "dask-gram")),
    "cells": Workload(
        400_000, 2_000, 50, ".h5ad", partial(write_counts, density=0.08),
        ("scanpy-dask", "scanpy-ram", "crest-sc"),
    ),
    "genes": Workload(
        60_000, 20_000, 50, ".h5ad", partial(write_counts, density=0.05), ("scanpy-ram",)
    ),
    "field": Workload(
        2_000, 259_200, 20, ".nc", write_field, ("sklearn-30", "xeofs", "arpack", "numpy-gram"),
        {"feature_multiplier": "sqrt-coslat"},
    ),
    "shards": Workload(1_500_000, 384, 32, ".npy", write_shards, ("onedal",)),
    "parquet": Workload(1_500_000, 384, 32, ".parquet", write_shards, ("onedal",)),
    "stack": Workload(
        10_000, 51_200, 20, ".h5", write_stack, ("sklearn-12", "arpack", "numpy-gram"),
        {"sample_axes": 0},
    ),
}  # fmt: skip


def _compute_streamed_eigenvalues(path: Path, k: int) -> Array:
    """Return the top `k` covariance eigenvalues in float64, reading `path` in batches."""
    count, origin, sums, products = 0, None, 0.0, 0.0
    for batch in read_batches(path, _REFERENCE_ROWS):
        origin = batch.mean(axis=0, dtype="f8") if origin is None else origin
        x = batch - origin
        count, sums, products = count + len(x), sums + x.sum(axis=0), products + x.T @ x
    return np.asarray(
        np.linalg.eigvalsh(products - np.outer(sums, sums) / count)[::-1][:k] / (count - 1)
    )


def _generate_files(directory: Path, name: str, n: int, d: int) -> None:
    workload = WORKLOADS[name]
    workload.write(path := directory / f"data{workload.suffix}", n, d)
    workload.write(directory / f"warmup{workload.suffix}", min(n, _WARMUP_ROWS), min(d, 700))
    if "onedal" in workload.peers:
        values = _compute_streamed_eigenvalues(path, workload.k)
    else:
        values = compute_top_eigenvalues(load_matrix(path, "f8"), workload.k)
    np.save(directory / "reference.npy", values)


def prepare_workload(name: str, settings: Settings) -> AbstractContextManager[Path]:
    """Return a context for a directory of the data, a warm-up file and the eigenvalues."""
    n, d = settings.scale_shape(WORKLOADS[name].n, WORKLOADS[name].d)
    return settings.prepare_directory(f"{name}-{n}x{d}", _generate_files, name, n, d)


def open_array(path: Path) -> h5py.Dataset | zarr.Array:
    import h5py
    import zarr

    return zarr.open_array(path, mode="r") if path.suffix == ".zarr" else h5py.File(path, "r")["X"]


def read_batches(path: Path, batch_rows: int) -> Iterator[Array]:
    """Yield float32 batches, read with the format's standard library."""
    if path.suffix == ".npy":
        yield from (np.load(file_path).astype("f4") for file_path in sorted(path.iterdir()))
    elif path.suffix == ".parquet":
        import pyarrow.parquet as pq

        for file_path in sorted(path.iterdir()):
            lists = pq.read_table(file_path).column(0).combine_chunks()
            yield lists.flatten().to_numpy().reshape(len(lists), -1).astype("f4")
    else:
        x = open_array(path)
        yield from (x[start : start + batch_rows] for start in range(0, x.shape[0], batch_rows))


def load_matrix(path: Path, dtype: str = "f4") -> Matrix:
    """Load all samples. For a field, drop the land cells and apply area weights."""
    if path.suffix == ".h5ad":
        import anndata

        return anndata.read_h5ad(path).X.astype(dtype, copy=False)
    if path.suffix in (".npy", ".parquet"):
        return np.concatenate(list(read_batches(path, 0)), dtype=dtype)
    stored = open_array(path)
    x = stored[:].reshape(stored.shape[0], -1)
    if path.suffix != ".nc":
        return x.astype(dtype, copy=False)
    is_ocean, area = x[0] < 1e19, np.cos(np.deg2rad(stored.file["lat"][:])).repeat(stored.shape[2])
    x = x.compress(is_ocean, axis=1).astype(dtype, copy=False)
    x -= x[0].copy()  # otherwise float32 would round away the variation
    x *= np.sqrt(area[is_ocean]).astype(dtype)
    return x


def compute_top_eigenvalues(x: Matrix, k: int) -> Array:
    """Return the top `k` covariance eigenvalues of `x` in float64. It may overwrite `x`."""
    import scipy.sparse.linalg

    x = x.astype("f8", copy=False)
    n, d = x.shape
    mean = np.asarray(x.mean(axis=0)).ravel()
    if isinstance(x, np.ndarray):
        x -= mean
        mean = np.zeros(d)
        if min(n, d) <= 4096:
            product = x.T @ x if d <= n else x @ x.T
            return np.asarray(np.linalg.eigvalsh(product)[::-1][:k] / (n - 1))
    scatter = scipy.sparse.linalg.LinearOperator(
        (d, d), lambda v: x.T @ (x @ v) - n * mean * (mean @ v), dtype="f8"
    )
    return np.asarray(np.sort(scipy.sparse.linalg.eigsh(scatter, k, tol=1e-8)[0])[::-1] / (n - 1))
