"""Find the offset and the row count of each record batch, from the IPC message headers alone.

pyarrow reads and decompresses a batch to give its row count, and it cannot seek in a stream.
"""

import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from streampca.readers.filesystems.base import create_truncated_error

if TYPE_CHECKING:
    import pyarrow as pa

FILE_MAGIC = b"ARROW1"
_CONTINUATION, _END_OF_STREAM = -1, 0
_RECORD_BATCH = 3
# The field indices of Message and RecordBatch, from Arrow's Message.fbs.
_HEADER_TYPE, _HEADER, _BODY_LENGTH = 1, 2, 3
_LENGTH, _COMPRESSION = 0, 3
# The field index of Footer.recordBatches and the layout of a Block, from File.fbs.
_RECORD_BATCHES, _BLOCK = 3, "<qi4xq"


class BatchHeader(NamedTuple):
    offset: int
    row_count: int
    body_bytes: int
    is_compressed: bool = False


def _unpack_integer(layout: str, data: bytes, offset: int = 0) -> int:
    return int(struct.unpack_from(layout, data, offset)[0])


def _find_field(data: bytes, pointer: int, field: int) -> int:
    """Return the offset of `field` in the FlatBuffers table that `pointer` refers to, or 0."""
    table = pointer + _unpack_integer("<I", data, pointer)
    vtable, entry = table - _unpack_integer("<i", data, table), 4 + 2 * field
    is_listed = entry < _unpack_integer("<H", data, vtable)
    offset = _unpack_integer("<H", data, vtable + entry) if is_listed else 0
    return offset and table + offset


def _read_field(layout: str, data: bytes, pointer: int, field: int) -> int:
    return (offset := _find_field(data, pointer, field)) and _unpack_integer(layout, data, offset)


def _read_message(
    file: pa.NativeFile, offset: int, source_name: str
) -> tuple[BatchHeader | None, int]:
    """Return the header at `offset` if it is a record batch's, and the next message's offset."""
    file.seek(offset)
    if (size := _unpack_integer("<i", file.read(4))) == _CONTINUATION:
        size = _unpack_integer("<i", file.read(4))
    if size == _END_OF_STREAM:
        return None, file.size()
    if not 0 < size <= file.size() - file.tell():
        raise create_truncated_error(source_name)
    body_bytes = _read_field("<Q", data := file.read(size), 0, _BODY_LENGTH)
    if (end := file.tell() + body_bytes) > file.size():
        raise create_truncated_error(source_name)
    if _read_field("<B", data, 0, _HEADER_TYPE) != _RECORD_BATCH:
        return None, end
    header = _find_field(data, 0, _HEADER)
    row_count = _read_field("<Q", data, header, _LENGTH)
    is_compressed = bool(_find_field(data, header, _COMPRESSION))
    return BatchHeader(offset, row_count, body_bytes, is_compressed), end


def scan_headers(
    file: pa.NativeFile, source_name: str, has_footer: bool
) -> Iterator[BatchHeader | None]:
    """Yield the header of each message of a stream, or of each that the footer lists."""
    if not has_footer:
        offset = 0
        while offset < file.size():
            header, offset = _read_message(file, offset, source_name)
            yield header
        return
    # The footer's size and `FILE_MAGIC` follow it.
    file.seek(end := file.size() - len(FILE_MAGIC) - 4)
    file.seek(end - (size := _unpack_integer("<i", file.read(4))))
    if pointer := _find_field(data := file.read(size), 0, _RECORD_BATCHES):
        vector = pointer + _unpack_integer("<I", data, pointer)
        size = _unpack_integer("<I", data, vector) * struct.calcsize(_BLOCK)
        for offset, *_ in struct.iter_unpack(_BLOCK, data[vector + 4 :][:size]):
            yield _read_message(file, offset, source_name)[0]
