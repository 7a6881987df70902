"""Process labels in batches, so that memory does not depend on their count or their length.

A batch is a flat array of consecutive labels, in C order. Text is stored as Python strings,
because NumPy's fixed-width dtype pads every label to the length of the longest.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from streampca.basics import Array, DType, split_range
from streampca.tuning import get_tuning

TEXT: DType = np.dtype(object)
BATCH_BYTES = 2 << 20
MAX_EXACT_INTEGER = 2**53
"""Above it, float64 rounds neighboring integers to the same value."""


def _format_value(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def as_text(values: Array) -> Array:
    """Return `values` of any dtype as Python strings."""
    if values.dtype.kind not in "SUOT":
        return values.astype(str).astype(TEXT)
    items = values.ravel().tolist()
    if not set(map(type, items)) <= {str}:
        items = list(map(_format_value, items))
    elif values.dtype == TEXT:
        return values
    return np.array(items, TEXT).reshape(values.shape)


def _format_cell(cell: object) -> str:
    if not isinstance(cell, bytes):
        return "" if cell is None else str(cell)
    with contextlib.suppress(UnicodeDecodeError):
        if (text := cell.decode()).isprintable():
            return text
    return cell.hex()


def format_cells(cells: Sequence[object]) -> Array:
    """Return a table's `cells` as labels. None becomes "", and unprintable bytes become hex."""
    return np.fromiter(map(_format_cell, cells), TEXT, len(cells))


def exceeds_float64_precision(integers: Array) -> bool:
    """Return True if float64 cannot represent every one of `integers` exactly."""
    max_magnitude = max(-int(integers.min(initial=0)), int(integers.max(initial=0)))
    return max_magnitude > MAX_EXACT_INTEGER


def as_labels(values: Array) -> Array:
    """Return numbers and dates unchanged, and any other `values` as Python strings."""
    if values.dtype == np.float16:  # neither NetCDF nor a pandas index supports it
        return values.astype(np.float32)
    return as_text(values) if values.dtype.kind in "SUOT" else values


def as_dtype(labels: Array, dtype: DType) -> Array:
    return as_text(labels) if dtype == TEXT else labels.astype(dtype, copy=False)


def find_common_dtype(batches: Iterable[Array]) -> DType:
    """Return a dtype that represents all `batches` losslessly. It is text if any batch is."""
    dtypes, has_large_integers = set(), False
    for batch in batches:
        if batch.dtype == TEXT:
            return TEXT
        dtypes.add(batch.dtype)
        has_large_integers |= batch.dtype.kind in "iu" and exceeds_float64_precision(batch)
    kinds = {dtype.kind for dtype in dtypes}
    mixes_times = len(kinds) > 1 and not kinds.isdisjoint("Mm")
    if not dtypes or mixes_times:
        return TEXT
    promoted = np.result_type(*dtypes)
    return TEXT if promoted.kind == "f" and has_large_integers else promoted


def measure_resident_bytes(labels: Array) -> int:
    """Return the memory that `labels` occupy, including their string objects."""
    if labels.dtype != TEXT:
        return labels.nbytes
    allocator_padding = 16
    return labels.nbytes + sum(map(sys.getsizeof, labels.flat)) + allocator_padding * labels.size


def encode_for_checksum(batch: Array) -> bytes:
    """Return the bytes to checksum: the raw values, or each string in UTF-8 and a zero byte."""
    if batch.dtype != TEXT:
        return batch.tobytes()
    return "\0".join([*batch.tolist(), ""]).encode(errors="surrogatepass")


def compute_batch_length(label_count: int, byte_count: int) -> int:
    """Return the batch length for labels of which `label_count` occupy `byte_count` bytes."""
    return max(
        1, min(get_tuning().max_batch_label_count, BATCH_BYTES * label_count // max(1, byte_count))
    )


def estimate_batch_length(values: Array) -> int:
    """Return the batch length, estimated from a sample of `values`, raw or already labels."""
    sample = values[:: max(1, len(values) // get_tuning().sampled_label_count)]
    label_bytes = values.itemsize + measure_resident_bytes(as_labels(sample)) // max(1, len(sample))
    return compute_batch_length(1, label_bytes)


def split_batches(values: Array) -> Iterator[Array]:
    """Split in-memory `values` into batches."""
    flat = values.reshape(-1)
    return (
        flat[index_range] for index_range in split_range(len(flat), estimate_batch_length(flat))
    )


def concatenate_batches(batches: Iterable[Array]) -> Array:
    """Concatenate `batches` into one flat array of their common dtype."""
    arrays = list(batches)
    dtype = find_common_dtype(arrays)
    return np.concatenate([np.empty(0, dtype), *(as_dtype(array, dtype) for array in arrays)])


def rebatch(batches: Iterable[Array], length: int) -> Iterator[Array]:
    """Yield the values of `batches` in batches of `length`. The last may be shorter."""
    pending: list[Array] = []
    pending_count = 0
    for batch in batches:
        while pending_count + len(batch) >= length:
            yield np.concatenate([*pending, batch[: length - pending_count]])
            pending, pending_count, batch = [], 0, batch[length - pending_count :]
        pending.append(batch)
        pending_count += len(batch)
    if pending_count:
        yield np.concatenate(pending)


def zip_batches(first: Iterable[Array], second: Iterable[Array]) -> Iterator[tuple[Array, Array]]:
    """Yield pairs of batches that cover the same indices, until `first` or `second` ends."""
    right_batches, right = iter(second), np.empty(0)
    for left in first:
        while len(left):
            while not len(right):
                if (next_batch := next(right_batches, None)) is None:
                    return
                right = next_batch
            length = min(len(left), len(right))
            yield left[:length], right[:length]
            left, right = left[length:], right[length:]
