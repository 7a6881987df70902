"""Dask arrays whose blocks share intermediate results, over a source that counts its reads."""

from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import scipy.sparse
import xarray as xr

from tests.reference import make_factor_data


class CountingArray:
    """A dask array that logs each chunk read to a file, so that reads on workers count too."""

    def __init__(self, shape=(400, 12), chunks=(25, 12), sparse=False):
        self._log = log = Path("reads").absolute()
        self.values = values = make_factor_data(*shape)
        convert = scipy.sparse.csr_matrix if sparse else np.array

        def read(block_info):
            with log.open("ab") as file:
                file.write(b".")
            return convert(
                values[tuple(slice(*bounds) for bounds in block_info[None]["array-location"])]
            )

        chunks = da.core.normalize_chunks(chunks, shape)
        self.array = da.map_blocks(read, chunks=chunks, meta=convert(np.empty((0, 0))))
        self.reset()

    def reset(self):
        self._log.write_bytes(b"")

    def count_full_reads(self):
        """Return the number of chunk reads, divided by the number of chunks."""
        return self._log.stat().st_size / self.array.npartitions


def make_large_array():
    """Return 200 MB of uniform noise, in chunks of 4 MB."""
    return da.random.default_rng(0).random((500_000, 50), chunks=(10_000, 50))


def rechunk_all_to_all(x):
    """Rechunk `x` to single columns, negate it, and rechunk it back."""
    options = {"method": "tasks", "block_size_limit": 16e6}
    return x.rechunk((-1, 1), **options).map_blocks(np.negative).rechunk(x.chunks, **options)


def _to_time_series(x):
    time = pd.date_range("2000", periods=len(x), freq="7D")
    return xr.DataArray(x, dims=("time", "location"), coords={"time": time})


def _chain_reductions(x):
    centered = x - x.mean(0)
    scaled = centered / centered.std(0)
    return scaled - scaled.max(0)


def compute_anomalies(x, flox=False):
    with xr.set_options(use_flox=flox):
        months = _to_time_series(x).groupby("time.month")
        return months - months.mean()


def detrend(x, skipna=False):
    series = _to_time_series(x)
    trend = series.polyfit("time", 1, skipna=skipna).polyfit_coefficients
    return series - xr.polyval(series.time, trend)


def _add_previous_row(x):
    return x.map_overlap(lambda block: block + np.roll(block, 1, 0), {0: 1}, boundary="reflect")


# Each function, with its number of reduction levels.
DERIVED_ARRAYS = {
    "plain": (lambda x: x + 1, 0),
    "centered": (lambda x: x - x.mean(0), 1),
    "standardized": (lambda x: (x - x.mean(0)) / x.std(0), 1),
    "rows centered": (lambda x: x - x.mean(1, keepdims=True), 1),
    "chain": (_chain_reductions, 3),
    "groupby": (compute_anomalies, 1),
    "detrended": (detrend, 1),
    "detrended with skipna": (lambda x: detrend(x, skipna=True), 1),
    "all-to-all": (rechunk_all_to_all, 0),
    "overlap": (_add_previous_row, 0),
    "rolling": (lambda x: _to_time_series(x).rolling(time=5, min_periods=1).mean(), 0),
    "cumulative": (lambda x: x.cumsum(0), 0),
}
