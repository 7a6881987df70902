"""Distinguish raw counts from values that scanpy has normalized."""

import numpy as np

from streampca.basics import BufferPool
from streampca.errors import InputError
from streampca.options import COUNT_STEPS, Options, spelling
from streampca.readers.catalog import Variable
from streampca.readers.source import Source

_INSPECTED_SAMPLE_COUNT = 8


def expects_counts(options: Options) -> bool:
    return any(getattr(options, name) for name in COUNT_STEPS)


def contains_counts(source: Source) -> bool:
    """Return True if the first samples of `source` are integers, which logarithms are not."""
    with BufferPool() as buffer_pool:
        rows = slice(0, min(source.shape[0], _INSPECTED_SAMPLE_COUNT))
        block = source.read(rows, slice(0, source.shape[1]), buffer_pool)
        values = block.data if source.sparse else block
        return bool((np.nan_to_num(values) % 1 == 0).all())


def is_normalized(variable: Variable, source: Source) -> bool:
    """Check the values too, since scanpy's `uns/log1p` remains when counts are restored."""
    return variable.log_scaled and not contains_counts(source)


def create_double_normalization_error(normalized_name: str, counts_name: str) -> InputError:
    """Return the error for normalized values that would be normalized together with counts."""
    return InputError(
        f"{normalized_name} is already normalized (it has uns/log1p), unlike {counts_name}, and "
        "would be normalized a second time. Give counts throughout, such as "
        f"{spelling.format_option('dataset', 'layers/counts')}."
    )
