"""Recognize the samples that a model was fitted on, without trusting the model's results."""

import itertools
import math
import os
import zlib
from typing import Any

import numpy as np

from streampca.basics import Array, ceil_div
from streampca.dataset.dataset import Dataset
from streampca.dataset.fingerprint import Fingerprint
from streampca.dataset.input_array import InputArray
from streampca.model.state.fit import History
from streampca.preprocessing.pipeline import Samples
from streampca.readers.filesystems.layout_hashes import hash_text
from streampca.readers.objects.arrays import is_from_package

_MAX_HASHED_VALUES = 1 << 16
_MODULUS = 1 << 64


def _compute_checksum(values: Array | None) -> int | None:
    return None if values is None else zlib.crc32(np.ascontiguousarray(values).data)


def _compute_strided_checksum(values: Array) -> int | None:
    """Return a CRC-32 of at most `_MAX_HASHED_VALUES` evenly spaced elements of `values`."""
    steps = itertools.count(ceil_div(values.size, _MAX_HASHED_VALUES))
    # A step that is coprime to the size visits every column.
    step = next(step for step in steps if math.gcd(step, values.size) == 1)
    flat = values.reshape(-1) if values.flags.c_contiguous else values.flat  # a view is faster
    return _compute_checksum(np.asarray(flat[::step], float))


def _describe_values(input_array: InputArray, fingerprint: Fingerprint) -> object | None:
    """Return a value whose repr identifies the data of `input_array`, or None."""
    content = input_array.source.content
    if fingerprint.has_files:
        return fingerprint.digest if fingerprint.is_reliable else None
    if is_from_package(content, "dask"):
        selection = filter(None, [input_array.source.selection])
        return content.name, input_array.name, input_array.sample_axes, *selection
    if is_from_package(content, "scipy.sparse"):
        arrays = [content.data, content.indices, content.indptr]
    elif is_from_package(content, "pandas"):
        rows = content.iloc[:: ceil_div(content.size, _MAX_HASHED_VALUES)]
        arrays = [rows.to_numpy(float, na_value=np.nan)]
    elif isinstance(content, np.ndarray):
        arrays = [np.asarray(content)]
    else:
        return None
    source, checksums = input_array.source, list(map(_compute_strided_checksum, arrays))
    return source.shape, input_array.sample_axes, source.selection, checksums


def compute_samples_identity(
    dataset: Dataset, samples: Samples, previous_hash: int | None = 0
) -> int | None:
    """Return a hash of `samples` and their weights, or None if an input cannot be recognized.

    It is a sum over the inputs, so their order does not matter, and an update adds to
    `previous_hash`.
    """
    total, start = previous_hash, 0
    # Groups are identified by name, since their order depends on the files.
    group_names = samples.design.terms.groups if samples.design else ()
    name_checksums = np.array([zlib.crc32(name.encode()) for name in group_names])
    for input_array, fingerprint in zip(dataset.selected_inputs, dataset.fingerprints, strict=True):
        rows = slice(start, start + input_array.source.shape[0])
        start, selected_range = rows.stop, samples.selected.map_range(rows)
        if selected_range.start == selected_range.stop:
            continue
        if total is None or (values_key := _describe_values(input_array, fingerprint)) is None:
            return None
        weights = None if samples.weights is None else samples.weights[selected_range]
        mask_checksum = _compute_checksum(samples.selected.find_indices_in_range(rows))
        description = repr((values_key, mask_checksum, _compute_checksum(weights)))
        if design := samples.design and samples.design[selected_range]:
            vectors = name_checksums[design.groups], design.covariates.ravel()
            description += repr(tuple(map(_compute_checksum, vectors)))
        total = (total + hash_text(description)) % _MODULUS
    return total


def _list_names_and_sizes(files: list[dict[str, Any]]) -> list[tuple[str, str, int]]:
    return sorted(
        (os.path.basename(entry["file"].rstrip("/")), entry["dataset"], entry["rows"])
        for entry in files
    )


def are_fitted_samples(
    history: History, dataset: Dataset, samples: Samples, *, same_total: bool
) -> bool:
    """Return True if `samples` of `dataset` are those that `history` records.

    Unchanged files are sufficient. A matching in-memory object, or files with the same names and
    row counts, also need `same_total`: a total variance equal to the model's.
    """
    expected = history.samples_identity
    has_same_hash = expected is not None and expected == compute_samples_identity(dataset, samples)
    if not all(fingerprint.has_files for fingerprint in dataset.fingerprints):
        return has_same_hash and same_total
    names = _list_names_and_sizes(dataset.describe_inputs())
    return has_same_hash or (same_total and names == _list_names_and_sizes(history.files))
