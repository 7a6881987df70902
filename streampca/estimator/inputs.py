"""Validate the estimator's inputs with scikit-learn, or pass them on for the engine to open."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array, validate_data

from streampca import api
from streampca.basics import Array
from streampca.dataset.dataset import Dataset
from streampca.errors import InputError, OptionError
from streampca.options import parse_option
from streampca.readers.objects import create_object_catalog
from streampca.readers.objects.arrays import is_from_package
from streampca.readers.objects.frames import has_embedding_column

if TYPE_CHECKING:
    from streampca.estimator.pca import PCA

_ENGINE_PACKAGES = ("dask", "h5py", "zarr", "xarray", "anndata", "hyperspy", "netCDF4")


def _is_arrow_table(data: object) -> bool:
    return is_from_package(data, "pyarrow") and hasattr(data, "column_names")


def is_table(data: object) -> bool:
    return isinstance(data, pd.DataFrame) or _is_arrow_table(data)


def _has_embedding(data: object) -> bool:
    if isinstance(data, pd.DataFrame | pd.Series):
        return has_embedding_column(data)
    # Only a table with no embedding has an unnamed matrix.
    return _is_arrow_table(data) and "" not in create_object_catalog(data).variables


def has_samples_in_columns(estimator: PCA) -> bool:
    """Return True if `sample_axes` transposes a matrix, so that its columns are the samples."""
    axes = estimator.sample_axes
    return axes is not None and tuple(parse_option("sample_axes", axes)) in ((1,), (-1,))


def _bypasses_validation(data: object) -> bool:
    """Return True if scikit-learn's validation would load all of `data`, or reject its type."""
    return (
        isinstance(data, str | os.PathLike | Dataset | np.memmap)
        or type(data).__module__.startswith(_ENGINE_PACKAGES)
        or getattr(data, "ndim", 2) > 2
        or _has_embedding(data)
    )


def _is_list_of_inputs(data: object) -> bool:
    """Return True if `data` is a list of paths or matrices, not the rows of one matrix."""
    if not isinstance(data, list | tuple) or not data:
        return False
    return isinstance(data[0], str | os.PathLike) or getattr(data[0], "ndim", 0) > 1


def peek_stream[T](stream: Iterable[T]) -> tuple[T, Iterator[T]]:
    """Return the first block of `stream`, and an iterator over all of its blocks."""
    blocks = iter(stream)
    if (first := next(blocks, None)) is None:
        raise InputError("The stream has no samples. If it was read before, recreate it.")
    return first, itertools.chain([first], blocks)


def _validate_block(estimator: PCA, block: Any, *, reset: bool) -> Any:
    """Validate a stream's `block`, which may be empty or one 1-D sample."""
    if not _bypasses_validation(block) and not _is_list_of_inputs(block) and np.ndim(block) == 1:
        block = block.reshape(1, -1) if hasattr(block, "reshape") else [block]
    return validate_input(estimator, block, reset=reset, min_samples=0)


def _validate_blocks(estimator: PCA, blocks: Iterable[object], *, reset: bool) -> Iterator[object]:
    for index, block in enumerate(blocks):
        yield _validate_block(estimator, block, reset=reset and index == 0)


def _validate_matrix(estimator: PCA, data: Any, *, reset: bool, min_samples: int) -> Any:
    if isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data)):
        data = np.ma.stack(data)
    validation_options = {
        "accept_sparse": ("csr", "csc"),
        "ensure_all_finite": False,  # The passes detect and locate missing values.
    }
    if has_samples_in_columns(estimator):
        values = check_array(data, ensure_min_features=min_samples, **validation_options)
    else:
        values = validate_data(
            estimator, data, reset=reset, ensure_min_samples=min_samples, **validation_options
        )
    return np.ma.MaskedArray(values, data.mask) if np.ma.is_masked(data) else values


def _needs_table_labels(estimator: PCA) -> bool:
    """Return True if its options need a table's columns or index, which validation removes."""
    covariates = (
        () if estimator.regress_out is None else parse_option("regress_out", estimator.regress_out)
    )
    has_labels = any(
        isinstance(vector, str | pd.Series) or is_table(vector) or is_from_package(vector, "xarray")
        for vector in (estimator.center_by, *covariates)
    )
    return bool(has_labels or estimator.select or estimator.align)


def validate_input(estimator: PCA, data: Any, *, reset: bool, min_samples: int = 1) -> Any:
    """Return `data` in the form that the engine accepts. A stream is validated lazily.

    With `reset`, `estimator` records the features of an array or frame. Otherwise they must match
    the recorded ones.
    """
    if api.is_stream(data) and not _bypasses_validation(data):
        return _validate_blocks(estimator, peek_stream(data)[1], reset=reset)
    if _is_list_of_inputs(data):
        if estimator.concat and parse_option("concat", estimator.concat) == "features":
            return data
        if reset and _needs_table_labels(estimator) and all(map(is_table, data)):
            return data
        return list(_validate_blocks(estimator, data, reset=reset))
    # After a fit on a file's table, the engine selects the same columns from a table in memory.
    selects_by_name = _needs_table_labels(estimator) if reset else estimator._engine_read_table
    if is_table(data) and (selects_by_name or _has_embedding(data)):
        return data
    is_dask_frame = is_from_package(data, "dask.dataframe") and data.ndim == 2
    if (is_dask_frame or isinstance(data, pd.DataFrame)) and estimator.sample_labels is not None:
        # New data need not have the column of labels.
        data = data.drop(columns=estimator.sample_labels, errors="raise" if reset else "ignore")
    elif _is_arrow_table(data) and estimator.sample_labels in data.column_names:
        data = data.select([name for name in data.column_names if name != estimator.sample_labels])
    elif (
        reset
        and estimator.sample_labels is not None
        and (is_table(data) or is_unlabeled_matrix(data))
    ):
        raise OptionError(
            f"sample_labels names a column of a frame, an Arrow table or a file, but the "
            f"{type(data).__name__} has no column {estimator.sample_labels}. Omit sample_labels."
        )
    if is_dask_frame:
        names = pd.DataFrame(columns=data.columns)
        validate_data(estimator, names, reset=reset, skip_check_array=True)
        return data.to_dask_array(lengths=True)
    if _bypasses_validation(data):
        return data
    return _validate_matrix(estimator, data, reset=reset, min_samples=min_samples)


def restore_column_names(data: object, names: Array | None) -> Any:
    """Return validated `data` as frames with the column `names` that validation removed."""
    if isinstance(data, Iterator):
        return (restore_column_names(block, names) for block in data)
    if isinstance(data, list):
        return [restore_column_names(block, names) for block in data]
    if names is None or type(data) is not np.ndarray or data.ndim != 2:
        return data
    # A float column is never classified as an identifier.
    floats = data if data.dtype.kind == "f" else data.astype(float)
    return pd.DataFrame(floats, columns=names, copy=False)


def are_frames(original: object) -> bool:
    """Return True if `original` is a pandas frame or a list of frames."""
    items = original if isinstance(original, list | tuple) else [original]
    return all(isinstance(item, pd.DataFrame) for item in items)


def restore_sample_labels(data: object, original: Any, column: str | None) -> Any:
    """Return validated `data` as frames with the index and label `column` of `original`."""
    if isinstance(data, list):
        return [restore_sample_labels(*pair, column) for pair in zip(data, original, strict=True)]
    frame = pd.DataFrame(data, copy=False)
    frame.index = original.index
    if column is not None:
        frame[column] = original[column].array
    return frame


def is_in_memory(data: object) -> bool:
    """Return True if validated `data` is one in-memory matrix."""
    return not (
        _bypasses_validation(data) or _is_list_of_inputs(data) or isinstance(data, Iterator)
    )


def is_unlabeled_matrix(data: object) -> bool:
    """Return True if validated `data` has values but no labels, like a validated frame."""
    first = data[0] if isinstance(data, list) else data
    return (is_in_memory(first) and not is_table(first)) or is_from_package(first, "dask.array")


def _find_weight_indices(original: Any, index: pd.Index, label_column: str | None) -> Array | None:
    """Return the offset in `index` of each row of the frames `original`, or None if unmatched."""
    frames = original if isinstance(original, list | tuple) else [original]
    if not frames or not are_frames(frames):
        return None
    candidates = []
    if label_column is not None and all(label_column in frame for frame in frames):
        candidates.append([pd.Index(frame[label_column]) for frame in frames])
    # Row numbers that restart in each frame are not labels.
    if len(frames) == 1 or not all(f.index.equals(pd.RangeIndex(len(f))) for f in frames):
        is_column_first = label_column is not None and index.name == label_column
        candidates.insert(len(candidates) if is_column_first else 0, [f.index for f in frames])
    for first, *others in candidates:
        labels = first.append(others)
        if labels.equals(index):
            return None
        if labels.nlevels == index.nlevels and labels.isin(index).all():
            if not index.is_unique:
                raise OptionError(
                    f"sample_weight has the label {index[index.duplicated()][0]} more than once. "
                    "To match by position instead, give sample_weight.to_numpy()."
                )
            return np.asarray(index.get_indexer(labels))
    return None


def align_weights(estimator: PCA, original: object, weights: object) -> Any:
    """Return `weights` in the row order of `original`. A Series is joined by label if possible."""
    if isinstance(weights, pd.Series) and not has_samples_in_columns(estimator):
        indices = _find_weight_indices(original, weights.index, estimator.sample_labels)
        weights = weights if indices is None else weights.iloc[indices]
    if hasattr(weights, "__array__") and not _bypasses_validation(weights):
        return np.asanyarray(weights)
    return weights
