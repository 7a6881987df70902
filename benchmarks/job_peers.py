"""Jobs in each field's standard tools. Each writes a model and scores, and returns k variances.

`python -m benchmarks.job_peers PEER K DIRECTORY OUT` runs one. It imports nothing of streampca.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from streampca.basics import Array

VARIANCES_FILE = "variances.npy"


def run_xeofs(k: int, directory: Path, out: Path) -> Array:
    import xarray
    import xeofs

    def subtract_climatology(values: xarray.DataArray) -> xarray.DataArray:
        months = values.groupby("time.month")
        return (months - months.mean()).drop_vars("month")

    sst = xarray.open_mfdataset(sorted(directory.glob("sst_*.nc")))["sst"].load()
    # With anomalies of time as well, this is one least-squares fit of the months and the trend.
    days = subtract_climatology(
        xarray.DataArray(np.arange(len(sst), dtype="f4"), {"time": sst.time})
    )
    sst = subtract_climatology(sst)
    sst -= days * (xarray.dot(sst, days) / xarray.dot(days, days))
    model = xeofs.single.EOF(n_modes=k, use_coslat=True, random_state=0).fit(sst, dim="time")
    model.components().drop_attrs().to_netcdf(out / "eofs.nc")
    model.scores().drop_attrs().to_netcdf(out / "pcs.nc")
    return np.asarray(model.explained_variance())


def run_scanpy(k: int, directory: Path, out: Path) -> Array:
    import scanpy

    cells = scanpy.read_h5ad(directory / "cells.h5ad")
    scanpy.pp.normalize_total(cells, target_sum=1e4)
    scanpy.pp.log1p(cells)
    scanpy.pp.highly_variable_genes(cells, n_top_genes=2000, flavor="seurat", subset=True)
    scanpy.pp.scale(cells, max_value=10)
    scanpy.pp.pca(cells, n_comps=k)
    del cells.X  # streampca does not write the matrix either
    cells.write_h5ad(out / "pca.h5ad")
    return np.asarray(cells.uns["pca"]["variance"])


def run_crest(k: int, directory: Path, out: Path) -> Array:
    import anndata
    import crest

    # crest.read_h5ad 0.4 fails on the nullable strings that anndata writes.
    cells = crest.BioFrame.from_anndata(anndata.read_h5ad(directory / "cells.h5ad"))
    crest.pp.normalize_total(cells, target_sum=1e4)
    crest.pp.log1p(cells)
    crest.pp.highly_variable_genes(cells, n_top_genes=2000, flavor="seurat")
    crest.pp.scale(cells, max_value=10)
    crest.tl.pca(cells, n_comps=k)
    np.savez(out / "pca.npz", scores=cells.obsm["X_pca"], components=cells.varm["PCs"])
    return np.asarray(cells.uns["pca"]["variance"])


def run_plink2(k: int, directory: Path, out: Path) -> Array:
    command = ["plink2", "--bfile", directory / "cohort", "--pca", k, "approx", "meanimpute"]
    command += ["--threads", os.cpu_count(), "--seed", 0, "--out", out / "pcs"]
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    # Its eigenvalues are those of the relationship matrix, which divides by the variants.
    n, d = ((directory / name).read_bytes().count(b"\n") for name in ("cohort.fam", "cohort.bim"))
    return np.asarray(np.loadtxt(out / "pcs.eigenval") * d / (n - 1))


PEERS = {"xeofs": run_xeofs, "scanpy": run_scanpy, "crest-sc": run_crest, "plink2": run_plink2}

if __name__ == "__main__":
    peer, k, directory, out = sys.argv[1:]
    np.save(Path(out, VARIANCES_FILE), PEERS[peer](int(k), Path(directory), Path(out)))
