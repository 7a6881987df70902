"""Long text labels are split and written in bounded memory."""

import tracemalloc

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import streampca
from streampca.readers.labels.batches import BATCH_BYTES
from streampca.readers.stored_batches import choose_text_chunk_length, split_by_bytes


def make_uneven_labels():
    """Return 40 MB of labels, with the long ones between those that a reader samples."""
    is_long = (np.arange(12_800) > 8000) & (np.arange(12_800) % 200 > 0)
    return np.array([f"{i}" + "x" * (8000 * long) for i, long in enumerate(is_long)], object)


def test_split_by_bytes_bounds_every_batch():
    labels = make_uneven_labels()
    batches = list(split_by_bytes([labels]))
    assert max(sum(map(len, batch[1:])) for batch in batches) <= BATCH_BYTES
    assert np.concatenate(batches).tolist() == labels.tolist()


def test_one_long_label_does_not_shorten_text_chunks():
    labels = np.array(["short"] * 50_000 + ["x" * 500_000], object)
    assert choose_text_chunk_length([labels]) >= 8192


LABEL_READERS = {
    "zarr": lambda path: xr.open_zarr(path)["text"].values,
    "h5": lambda path: xr.open_dataset(path)["text"].values,
    "csv": lambda path: pd.read_csv(path, dtype=str)["text"],
    "parquet": lambda path: pd.read_parquet(path)["text"],
    "h5ad": lambda path: anndata.read_h5ad(path).obs_names,
}


@pytest.mark.parametrize("suffix", LABEL_READERS)
def test_long_labels_are_written_in_bounded_memory(suffix):
    labels = make_uneven_labels()
    values = np.random.default_rng(0).normal(size=(len(labels), 3))
    data = xr.DataArray(values, dims=("text", "feature"), coords={"text": labels})
    model = streampca.fit(values, 2)
    model.transform(data[:10], out=f"imports.{suffix}")
    tracemalloc.start()
    try:
        model.transform(data, out=f"scores.{suffix}")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 20e6
    assert list(LABEL_READERS[suffix](f"scores.{suffix}")) == labels.tolist()
