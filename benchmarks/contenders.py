"""Each contender fits the file at `path` and returns the top `k` variances."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.workloads import load_matrix, open_array, read_batches
from streampca.basics import Array, Matrix

if TYPE_CHECKING:
    import dask.array as da
    from dask.delayed import Delayed

BATCH_ROWS = 65_536
DASK_BLOCK_VALUES = 1 << 24


def fit_streampca(path: Path, k: int, **options: Any) -> Array:
    import streampca

    data = path / "*.npy" if path.suffix == ".npy" else path
    return streampca.fit(data, n_components=k, **options).explained_variance


def fit_onedal(path: Path, k: int) -> Array:
    from sklearnex.preview.decomposition import IncrementalPCA

    pca = IncrementalPCA(n_components=k)
    for batch in read_batches(path, BATCH_ROWS):
        pca.partial_fit(batch)
    return np.asarray(pca.explained_variance_)


def open_dask_array(path: Path) -> da.Array:
    import dask.array as da

    if path.suffix == ".h5ad":
        import anndata.experimental
        import h5py

        group = h5py.File(path, "r")["X"]
        return anndata.experimental.read_elem_lazy(group, chunks=(5_000, -1))
    x = open_array(path)
    chunk_rows = x.chunks[0] if x.chunks else 1
    block_rows = max(1, DASK_BLOCK_VALUES // x.shape[1] // chunk_rows) * chunk_rows
    return da.from_array(x, chunks=(block_rows, -1))


def _fit_scanpy(x: Matrix | da.Array, k: int, **options: str) -> Array:
    import anndata
    import scanpy

    cells = anndata.AnnData(x)
    scanpy.pp.pca(cells, n_comps=k, **options)
    return np.asarray(cells.uns["pca"]["variance"])


def fit_scanpy_dask(path: Path, k: int) -> Array:
    return _fit_scanpy(open_dask_array(path), k, svd_solver="covariance_eigh")


def fit_scanpy_in_memory(path: Path, k: int) -> Array:
    return _fit_scanpy(load_matrix(path), k)


def fit_crest(path: Path, k: int) -> Array:
    import anndata
    import crest

    cells = crest.BioFrame.from_anndata(anndata.read_h5ad(path))
    return np.asarray(crest.tl.pca(cells, n_comps=k).uns["pca"]["variance"])


def fit_sklearn_randomized(path: Path, k: int, iterations: int) -> Array:
    from sklearn.decomposition import PCA

    pca = PCA(k, svd_solver="randomized", iterated_power=iterations, random_state=0, copy=False)
    return np.asarray(pca.fit(load_matrix(path)).explained_variance_)


def fit_arpack(path: Path, k: int) -> Array:
    from sklearn.decomposition import PCA

    pca = PCA(k, svd_solver="arpack", random_state=0, copy=False)
    return np.asarray(pca.fit(load_matrix(path)).explained_variance_)


def fit_numpy_gram(path: Path, k: int) -> Array:
    """Form the float32 Gram matrix in memory. The components are computed only for timing."""
    import scipy.linalg

    x = load_matrix(path)
    x -= x.mean(axis=0)
    values, vectors = scipy.linalg.eigh(x @ x.T, subset_by_index=(len(x) - k, len(x) - 1))
    (vectors / np.sqrt(values)).T @ x
    return np.asarray(values[::-1] / (len(x) - 1))


def fit_xeofs(path: Path, k: int) -> Array:
    import xarray
    import xeofs

    model = xeofs.single.EOF(n_modes=k, use_coslat=True, random_state=0)
    return np.asarray(
        model.fit(xarray.open_dataset(path)["X"].load(), dim="time").explained_variance()
    )


def fit_svd_compressed(path: Path, k: int) -> Array:
    import dask.array as da

    x = open_dask_array(path)
    x = x - x.mean(axis=0).compute()
    _, s, vt = da.linalg.svd_compressed(x, k, iterator="QR", n_power_iter=12, seed=0, compute=True)
    return np.asarray(da.compute(s, vt)[0] ** 2 / (x.shape[0] - 1))


def fit_dask_gram(path: Path, k: int) -> Array:
    import dask.array as da
    import scipy.linalg

    stored = open_array(path)
    n = stored.shape[0]
    x = da.from_array(stored, chunks=(-1, DASK_BLOCK_VALUES // n))
    x = x.map_blocks(lambda block: block - block.mean(axis=0))
    partial_grams = [
        da.from_delayed(_delay_gram(block), (n, n), "f4") for block in x.to_delayed().ravel()
    ]
    gram = da.stack(partial_grams).sum(axis=0, dtype="f8").compute()
    values, vectors = scipy.linalg.eigh(gram, subset_by_index=(n - k, n - 1))
    ((vectors / np.sqrt(values)).T.astype("f4") @ x).compute()
    return np.asarray(values[::-1] / (n - 1))


def _delay_gram(block: Delayed) -> Delayed:
    import dask

    return dask.delayed(lambda values: values @ values.T)(block)


CONTENDERS: dict[str, Callable[..., Array]] = {
    "streampca": fit_streampca,
    "onedal": fit_onedal,
    "scanpy-dask": fit_scanpy_dask,
    "scanpy-ram": fit_scanpy_in_memory,
    "crest-sc": fit_crest,
    "sklearn-12": partial(fit_sklearn_randomized, iterations=12),
    "sklearn-30": partial(fit_sklearn_randomized, iterations=30),
    "svd-compressed": fit_svd_compressed,
    "xeofs": fit_xeofs,
    "arpack": fit_arpack,
    "numpy-gram": fit_numpy_gram,
    "dask-gram": fit_dask_gram,
}
