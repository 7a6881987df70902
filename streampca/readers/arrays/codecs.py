"""Decode stored chunks into reused buffers, with libraries that release the GIL."""

import itertools
import struct
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import imagecodecs
import numpy as np

from streampca.basics import BufferPool, get_length, split_range

type Step = Callable[..., Any]
"""A function that decodes bytes. It may write to its keyword argument `out`."""

_CHECKSUM_BYTES = 4
_BLOSC_HEADER = struct.Struct("<4B5I")
_MAX_SHUFFLE_BYTES = (4 << 20) + 64


def _require_size(data: memoryview, size: int) -> None:
    if len(data) != size:
        raise ValueError(f"it holds {len(data)} bytes instead of {size}")


def _decode_blosc(data: memoryview, out: memoryview) -> Any:
    # Blosc trusts the length in its header and would read past a short chunk.
    if len(data) < 16 or struct.unpack_from("<I", data, 12)[0] > len(data):
        raise ValueError("the chunk is truncated")
    return imagecodecs.blosc_decode(data, numthreads=1, out=out)


def _decode_gzip(data: memoryview, out: memoryview) -> Any:
    decoded = imagecodecs.gzip_decode(data, out=out)
    if int.from_bytes(data[-4:], "little") != len(decoded) % 2**32:
        raise ValueError("other bytes follow its end")
    return decoded


def _verify_checksum(
    checksum: Callable[[memoryview], int], data: memoryview, out: memoryview
) -> memoryview:
    body, stored = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if len(stored) < _CHECKSUM_BYTES or checksum(body) != int.from_bytes(stored, "little"):
        raise ValueError("its checksum does not match")
    return body


def _compute_fletcher32(data: memoryview) -> int:
    return int(imagecodecs.h5checksum_fletcher32(data))


def _compute_crc32c(data: memoryview) -> int:
    import google_crc32c

    return int(google_crc32c.value(data.tobytes()))


class _Unshuffle:
    """Unshuffles bytes by framing them as a Blosc chunk. Blosc has the only SIMD unshuffle here."""

    def __init__(self, width: int, size: int, name: Hashable, buffer_pool: BufferPool) -> None:
        self._width, self._size = width, size
        self._memory = buffer_pool.get_buffer(
            name, _BLOSC_HEADER.size + min(size, _MAX_SHUFFLE_BYTES)
        )
        self._full_frame = self._build_frame(size) if size <= _MAX_SHUFFLE_BYTES else None
        self.input_buffer = self._full_frame and self._full_frame[_BLOSC_HEADER.size :]
        """A buffer that the previous step can decode into, which avoids a copy."""

    def _build_frame(self, size: int) -> memoryview:
        """Return a Blosc frame of one shuffled, unsplit, uncompressed block of `size` bytes."""
        frame, block = self._memory[: _BLOSC_HEADER.size + size], _BLOSC_HEADER.size - 4
        _BLOSC_HEADER.pack_into(
            frame, 0, 2, 1, 0x11, self._width, size, size, len(frame), block, size
        )
        return frame

    def __call__(self, data: memoryview, out: memoryview) -> Any:
        _require_size(data, self._size)
        if self._full_frame and data.obj is self._full_frame.obj:
            return imagecodecs.blosc_decode(self._full_frame, numthreads=1, out=out)
        width, count = self._width, self._size // self._width
        planes = np.asarray(data[: count * width]).reshape(width, count)
        for item_range in split_range(count, _MAX_SHUFFLE_BYTES // width):
            frame = self._build_frame(get_length(item_range) * width)
            np.asarray(frame[_BLOSC_HEADER.size :]).reshape(width, -1)[...] = planes[:, item_range]
            _decode_blosc(frame, out[item_range.start * width : item_range.stop * width])
        out[count * width :] = data[count * width :]
        return out


class Codec(NamedTuple):
    category: Literal["compressor", "checksum", "shuffle"]
    byte_seconds: float
    """The typical time per decoded byte, for planning."""
    step: Step | str = ""
    """A string names a function of imagecodecs, which loads each library on first use."""


CODECS = {
    "zlib": Codec("compressor", 0.9e-9, "deflate_decode"),
    "gzip": Codec("compressor", 0.9e-9, _decode_gzip),
    "zstd": Codec("compressor", 0.8e-9, "zstd_decode"),
    "lzf": Codec("compressor", 1.2e-9, "lzf_decode"),
    "lz4h5": Codec("compressor", 0.4e-9, "lz4h5_decode"),
    "blosc": Codec("compressor", 0.4e-9, _decode_blosc),
    "fletcher32": Codec("checksum", 0.4e-9, partial(_verify_checksum, _compute_fletcher32)),
    "crc32c": Codec("checksum", 0.2e-9, partial(_verify_checksum, _compute_crc32c)),
    **{f"shuffle{width}": Codec("shuffle", 0.1e-9) for width in (1, 2, 4, 8)},
}


def has_compressor(names: Sequence[str]) -> bool:
    """Return True if any of the codecs `names` is a compressor."""
    return any(CODECS[name].category == "compressor" for name in names)


def can_decode(names: Sequence[str]) -> bool:
    """Return True if `Decoder` supports `names`. Buffers are preallocated, so only checksums may
    follow a compressor.
    """
    if not all(name in CODECS for name in names):
        return False
    categories = itertools.dropwhile("compressor".__ne__, (CODECS[name].category for name in names))
    return set(list(categories)[1:]) <= {"checksum"}


def estimate_working_bytes(names: Sequence[str], size: int) -> int:
    """Return the buffer bytes for a chunk of `size`: one between steps, and three per shuffle."""
    shuffle_count = sum(CODECS[name].category == "shuffle" for name in names)
    return max(0, len(names) - 1) * size + 3 * shuffle_count * min(size, _MAX_SHUFFLE_BYTES)


class Decoder:
    """Decodes chunks of `size` bytes. `names` lists the codecs in encoding order.

    Each step evicts the CPU caches, so the Python code after it, which holds the GIL, runs several
    times slower. All setup is therefore done in the constructor.
    """

    def __init__(self, names: Sequence[str], size: int, buffer_pool: BufferPool) -> None:
        self.names, self._size = names, size
        self._steps: list[tuple[Step, memoryview | None]] = []
        input_buffer = None
        for index, name in enumerate(names):
            category, _, step = CODECS[name]
            target = None
            if index and category != "checksum":
                target = input_buffer or buffer_pool.get_buffer(("decoded", index), size)
            if category == "shuffle":
                width = int(name.removeprefix("shuffle"))
                step = _Unshuffle(width, size, ("frame", index), buffer_pool)
            input_buffer = step.input_buffer if isinstance(step, _Unshuffle) else None
            decode = getattr(imagecodecs, step) if isinstance(step, str) else step
            self._steps.append((decode, target))
            if category == "checksum":
                size += _CHECKSUM_BYTES
        self._steps.reverse()

    def __call__(self, data: memoryview, out: memoryview) -> None:
        for step, target in self._steps:
            data = memoryview(step(data, out=target or out))
        _require_size(data, self._size)
        if data.obj is not out.obj:
            np.asarray(out)[:] = data
