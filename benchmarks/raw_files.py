"""Seeded climate, single-cell and genotype files with realistic structure."""

from pathlib import Path

import numpy as np
import scipy.sparse

from streampca.basics import Array

FIRST_YEAR, DAYS_IN_YEAR = 1991, 365
_WEATHER_PATTERNS = 100
_WEATHER_PERSISTENCE = 0.95  # from one day to the next
_CELL_TYPES, _GENE_PROGRAMS = 30, 50
_COUNT_DENSITY = 0.0497
_GENE_QUANTILES = 1 << 17
_CELLS_PER_BATCH = 4000
_POPULATIONS = 16
_MISSING_CALLS = 0.01
_CALLS_PER_BATCH = 1 << 22


def _generate_smooth_patterns(rng: np.random.Generator, shape: tuple[int, int]) -> Array:
    """Return smooth maps of `shape`, flattened to rows. Map i has variance 1/i."""
    from scipy.ndimage import gaussian_filter

    noise = rng.standard_normal((_WEATHER_PATTERNS, *shape), dtype="f4")
    maps = gaussian_filter(noise, shape[0] / 40, mode=("reflect", "wrap"), axes=(1, 2))
    maps = maps.reshape(_WEATHER_PATTERNS, -1) / maps.std()
    return np.asarray((maps / np.sqrt(np.arange(1, _WEATHER_PATTERNS + 1))[:, None]).astype("f4"))


def write_sst(directory: Path, n: int, d: int) -> None:
    """Write yearly gzip files of daily temperatures: a seasonal cycle, a trend and red noise."""
    import xarray
    from scipy.signal import lfilter

    rng, latitude_count = np.random.default_rng(0), round((d / 2) ** 0.5)
    lat = (np.arange(latitude_count) + 0.5) * 180 / latitude_count - 90
    lon = (np.arange(2 * latitude_count) + 0.5) * 180 / latitude_count
    land = np.sin(lat / 20)[:, None] * np.cos(lon / 30) > 0.2
    north = np.sin(np.deg2rad(lat)).repeat(len(lon))
    mean = np.where(land.ravel(), np.nan, 301 - 28 * north**2)
    cycle, trend = 5 * north, rng.normal(0.03, 0.01, land.size)
    patterns = np.vstack(
        [mean, cycle, trend, 0.4 * _generate_smooth_patterns(rng, land.shape)], dtype="f4"
    )
    shocks = rng.standard_normal((n, _WEATHER_PATTERNS)) * np.sqrt(1 - _WEATHER_PERSISTENCE**2)
    weather = lfilter([1], [1, -_WEATHER_PERSISTENCE], shocks, axis=0)
    years = np.arange(n) / DAYS_IN_YEAR
    coefficients = np.column_stack([np.ones(n), -np.cos(2 * np.pi * years), years, weather])
    time = {"units": f"days since {FIRST_YEAR}-01-01", "calendar": "noleap"}
    encoding = {"zlib": True, "complevel": 1, "chunksizes": (1, *land.shape), "_FillValue": 1e20}
    for year, start in enumerate(range(0, n, DAYS_IN_YEAR), FIRST_YEAR):
        days = np.arange(start, min(n, start + DAYS_IN_YEAR))
        values = coefficients[days].astype("f4") @ patterns
        values += 0.1 * rng.standard_normal(values.shape, dtype="f4")
        xarray.Dataset(
            {"sst": (("time", "lat", "lon"), values.reshape(-1, *land.shape), {"units": "K"})},
            {
                "time": ("time", days, time),
                "lat": ("lat", lat, {"units": "degrees_north"}),
                "lon": ("lon", lon, {"units": "degrees_east"}),
            },
        ).to_netcdf(directory / f"sst_{year}.nc", encoding={"sst": encoding})


def _generate_gene_quantiles(rng: np.random.Generator, d: int) -> Array:
    """Return the inverse CDF over `d` genes for each cell type and each gene program."""
    shape = _CELL_TYPES + _GENE_PROGRAMS, d
    markers = np.where(rng.random(shape) < 0.01, rng.lognormal(3, 0.7, shape), 1)
    cumulative_abundance = (rng.lognormal(0, 1.7, d) * markers).cumsum(axis=1)
    levels = (np.arange(_GENE_QUANTILES) + 0.5) / _GENE_QUANTILES
    return np.array([row.searchsorted(levels * row[-1]) for row in cumulative_abundance], "i4")


def _generate_cells(
    rng: np.random.Generator, types: Array, depth: float, genes: Array, d: int
) -> scipy.sparse.csr_matrix:
    """Return counts. Half of a cell's molecules come from its type, and half from programs."""
    count = len(types)
    programs = rng.dirichlet(2 / np.arange(2, _GENE_PROGRAMS + 2), count)
    mixture = np.hstack([np.eye(_CELL_TYPES)[types], programs]) / 2
    molecules = rng.poisson(depth * rng.lognormal(0, 0.5, count) * mixture.T)
    flat_indices = np.concatenate(
        [
            np.arange(count, dtype="i4").repeat(molecule_counts) * d
            + rng.choice(quantiles, molecule_counts.sum())
            for quantiles, molecule_counts in zip(genes, molecules, strict=True)
        ]
    )
    flat_indices, counts = np.unique(flat_indices, return_counts=True)
    pointers = flat_indices.searchsorted(np.arange(count + 1) * d)
    return scipy.sparse.csr_matrix((counts.astype("f4"), flat_indices % d, pointers), (count, d))


def write_cells(directory: Path, n: int, d: int) -> None:
    """Write raw counts for cells of different types and sequencing depths."""
    import anndata

    rng = np.random.default_rng(0)
    genes, depth = _generate_gene_quantiles(rng, d), _COUNT_DENSITY * d
    types = rng.choice(_CELL_TYPES, n, p=rng.dirichlet(np.full(_CELL_TYPES, 2)))
    for _ in range(8):
        trial = _generate_cells(rng, types[:2000], depth, genes, d)
        depth *= _COUNT_DENSITY * trial.shape[0] * d / trial.nnz
    groups = np.split(types, range(_CELLS_PER_BATCH, n, _CELLS_PER_BATCH))
    counts = scipy.sparse.vstack(
        [_generate_cells(rng, group, depth, genes, d) for group in groups], "csr"
    )
    cells = anndata.AnnData(counts, {"type": [f"type{index}" for index in types]})
    cells.obs_names = [f"cell{index}" for index in range(n)]
    cells.var_names = [f"gene{index}" for index in range(d)]
    cells.write_h5ad(directory / "cells.h5ad")


def write_cohort(directory: Path, n: int, d: int) -> None:
    """Write a PLINK fileset of diverged populations, using the Balding-Nichols model."""
    rng = np.random.default_rng(0)
    populations = rng.choice(_POPULATIONS, n, p=rng.dirichlet(np.full(_POPULATIONS, 4)))
    fst = np.geomspace(0.05, 0.001, _POPULATIONS)
    ancestral = rng.uniform(0.05, 0.5, (d, 1))
    frequencies = rng.beta(ancestral * (1 - fst) / fst, (1 - ancestral) * (1 - fst) / fst)
    thresholds, step = (255 * frequencies).round().astype("u1"), max(1, _CALLS_PER_BATCH // n)
    code_of_dosage, missing_code = np.array([0b11, 0b10, 0b00], "u1"), 0b01
    with (directory / "cohort.bed").open("wb") as file:
        file.write(b"\x6c\x1b\x01")
        for start in range(0, d, step):
            block_thresholds = thresholds[start : start + step].take(populations, axis=1)
            alleles = (
                rng.integers(256, size=(2, *block_thresholds.shape), dtype="u1") < block_thresholds
            )
            codes = code_of_dosage[alleles.sum(axis=0, dtype="u1")]
            missing = rng.integers(codes.size, size=round(_MISSING_CALLS * codes.size))
            codes.put(missing, missing_code)
            codes = np.pad(codes, [(0, 0), (0, -n % 4)])
            file.write(np.bitwise_or.reduce([codes[:, i::4] << 2 * i for i in range(4)]).tobytes())
    sample_lines = (
        f"pop{population} person{i} 0 0 0 -9\n" for i, population in enumerate(populations)
    )
    variant_lines = (f"{1 + 22 * i // d}\trs{i}\t0\t{1000 * (i + 1)}\tA\tG\n" for i in range(d))
    (directory / "cohort.fam").write_text("".join(sample_lines))
    (directory / "cohort.bim").write_text("".join(variant_lines))
