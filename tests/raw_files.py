"""Small raw files of each domain, and the inputs that the manual and the example configs name."""

import anndata
import bed_reader
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
import xarray as xr

from examples.demo import write_patches
from tests import stores
from tests.reference import make_counts, make_factor_data

TRACE_CHANNEL = 70


def make_climate_field(calendar="standard", years=range(1979, 1985)):
    """Return monthly kelvin on two levels: a seasonal cycle, a trend, noise and NaN for land."""
    time = xr.date_range(str(years[0]), periods=12 * len(years), freq="MS", calendar=calendar)
    rng, shape, months = np.random.default_rng(0), (2, 8, 12), np.arange(len(time))
    terms = np.column_stack([50 * np.cos(np.pi * months / 6), months / 30])
    values = 280 + terms @ rng.standard_normal((2, 192)) + make_factor_data(len(time), 192)
    values = values.reshape(-1, *shape).astype("f4")
    values[:, :, 3, :2] = np.nan
    axes = {
        "time": time,
        "level": [500, 850],
        "lat": ("lat", np.linspace(70, -70, 8), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(0, 360, 30.0), {"units": "degrees_east"}),
    }
    return xr.DataArray(values, axes, list(axes), "sst", {"units": "K"})


def write_yearly_files(field, directory):
    for year, yearly_field in field.groupby("time.year"):
        yearly_field.to_netcdf(directory / f"sst_{year}.nc")


def make_donors(cells=120, genes=400):
    """Return the counts of three donors, each with a different subset and order of genes."""
    x, donors = make_counts(3 * cells, genes, depth=0.8), []
    for index, donor_counts in enumerate(np.split(x, 3)):
        order = np.random.default_rng(index).permutation(genes)[10:]
        donor_counts = donor_counts[:, order] * (1 + index * (order % 7 == 0))
        donor_counts[::10, ::2] = 0  # low-quality cells, for the quality filter to remove
        obs = {
            "n_genes": (donor_counts > 0).sum(axis=1),
            "batch": pd.Categorical([f"b{index}"] * cells),
        }
        obs = pd.DataFrame(obs, [f"d{index}c{i}" for i in range(cells)])
        var = pd.DataFrame({"protein_coding": order % 2 == 0}, [f"gene{i}" for i in order])
        donors.append(anndata.AnnData(scipy.sparse.csr_matrix(donor_counts, dtype="f4"), obs, var))
    return donors


def make_spectrum_image(side=24):
    """Return the counts of two major phases and a trace phase, and the trace phase's mask."""
    rng, channels = np.random.default_rng(0), np.arange(96)
    first, second, trace = (np.exp(-0.5 * ((channels - c) / 3) ** 2) for c in (15, 40, 70))
    mix = np.linspace(0, 1, side)[:, None, None] * np.ones((side, side, 1))
    trace_mask = np.zeros((side, side), bool)
    trace_mask[5:11, 8:14] = True
    rates = 0.2 + 3000 * (mix * first + (1 - mix) * second) + 5 * trace_mask[..., None] * trace
    return rng.poisson(rates).astype("u2"), trace_mask


def write_spectrum_image(values, path):
    with h5py.File(path, "w") as file:
        file.attrs["file_format"] = "HyperSpy"
        signal = file.create_group("Experiments/eds")
        signal["data"] = values
        for index, name in enumerate(("y", "x", "Energy")):
            attrs = {"name": name, "navigate": index < 2, "size": values.shape[index]}
            units = "nm" if index < 2 else "keV"
            signal.create_group(f"axis-{index}").attrs.update(
                attrs, offset=0.0, scale=0.1, units=units
            )


def make_dosages(sample_count=120, variants=1500, missing=0.02):
    """Return the dosages of four populations, with a fraction `missing` set to NaN."""
    rng = np.random.default_rng(0)
    shared = rng.uniform(0.2, 0.8, variants)
    drift = np.array([0.15, 0.1, 0.08, 0.05])[:, None] * rng.standard_normal((4, variants))
    frequencies = (shared + drift).clip(0.05, 0.95)[np.arange(sample_count) % 4]
    calls = rng.binomial(2, frequencies).astype("f4")
    return np.where(rng.random(calls.shape) < missing, np.nan, calls)


def write_bed(calls, path):
    count = calls.shape[1]
    variants = {"chromosome": ["1"] * count, "bp_position": np.arange(count) + 1}
    bed_reader.to_bed(
        path, calls, variants | {"allele_1": ["A"] * count, "allele_2": ["G"] * count}
    )


def write_shards(x, directory):
    """Write the rows of `x` as embeddings with ids, in two Parquet shards."""
    directory.mkdir()
    for index, rows in enumerate(np.array_split(np.arange(len(x)), 2)):
        emb = pa.FixedSizeListArray.from_arrays(x[rows].ravel(), x.shape[1])
        table = pa.table({"id": [f"doc{row}" for row in rows], "emb": emb})
        pq.write_table(table, directory / f"part-{index}.parquet")


def write_examples(directory):
    write_patches(directory / "patches.h5", step=16)
    stores.write_hdf5(make_factor_data(200, 40), directory / "data.h5")
    write_yearly_files(
        make_climate_field(years=range(1980, 1984)).isel(level=0, drop=True), directory
    )
    for year in (2001, 2002):
        stores.write_npy(
            make_factor_data(400, 160, seed=year).astype("f2"), directory / f"embeddings_{year}.npy"
        )
    write_shards(make_factor_data(200, 160).astype("f4"), directory / "embeddings")
    for name, cells in zip(("donor_1", "donor_2", "query"), make_donors(160), strict=True):
        cells.write_h5ad(directory / f"{name}.h5ad")
    write_spectrum_image(make_spectrum_image()[0], directory / "eds.hspy")
    write_bed(make_dosages(), directory / "cohort.bed")
    write_bed(make_dosages(8, missing=0.5), directory / "ancient.bed")
    stores.write_zarr_array(make_factor_data(400, 64).reshape(400, 8, 8), directory / "frames.zarr")
