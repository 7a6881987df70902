"""Reject an input whose declared size is implausible, before a pass spends hours reading it."""

from streampca.basics import format_bytes
from streampca.errors import InputError
from streampca.readers.source import Source

_MAX_VALUE_COUNT = 1 << 48
_MAX_UNCHECKED_BYTES = 10**12
_MAX_COMPRESSION_RATIO = 10**6


def require_supported_size(source: Source) -> None:
    if (source.stored_values or source.shape[0] * source.shape[1]) > _MAX_VALUE_COUNT:
        raise InputError(
            f"{source.source_name} declares {source.shape[0]}×{source.shape[1]} values. "
            "The limit is 2^48."
        )


def require_written_data(source: Source) -> None:
    """Reject a huge local array whose chunks were never written, and would read as fill values."""
    declared_bytes = source.estimate_block_bytes(source.shape)
    if declared_bytes <= _MAX_UNCHECKED_BYTES or not source.local_files:
        return
    min_bytes = declared_bytes / _MAX_COMPRESSION_RATIO
    if (stored_bytes := source.count_local_bytes(min_bytes)) < min_bytes:
        raise InputError(
            f"{source.source_name} declares {format_bytes(declared_bytes)} but stores "
            f"{format_bytes(stored_bytes)}. Above 1 TB, the maximum compression ratio is 10^6. "
            "Check that its chunks were written."
        )
