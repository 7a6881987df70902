"""Describe the region of a stored array that a view reads, as JSON that a model can store."""

import base64
import zlib
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from streampca.basics import Array

type ViewRegion = dict[str, Any]

_MAX_OVERLAP_WORK = 1 << 16  # candidate solutions that NumPy tries before it assumes an overlap


def encode_row_region(rows: Array) -> ViewRegion:
    """Return the region of the row indices `rows`, as a compressed bitmap."""
    bits = np.packbits(np.bincount(rows) > 0)
    return {"rows": base64.b64encode(zlib.compress(bits.data)).decode()}


def encode_memmap_region(values: Array, offset: int) -> ViewRegion:
    """Return the region of the memory map `values`, which starts at byte `offset` of its file."""
    return {
        "offset": offset,
        "shape": list(values.shape),
        "strides": list(values.strides),
        "itemsize": values.itemsize,
    }


def _decode_row_bitmap(region: ViewRegion) -> Array:
    return np.frombuffer(zlib.decompress(base64.b64decode(region["rows"])), np.uint8)


def _create_address_view(region: ViewRegion, origin: Array) -> Array:
    """Return an array with the byte layout of `region`. Its values must never be read."""
    first = as_strided(origin, (2, 1), (region["offset"], 1))[1]
    shape, strides = [*region["shape"], region["itemsize"]], [*region["strides"], 1]
    return as_strided(first, shape, strides, writeable=False)


def may_overlap(first: ViewRegion | None, second: ViewRegion | None) -> bool:
    """Return True if two regions of one array may share a value. None is the whole array."""
    if first is None or second is None or first.keys() != second.keys():
        return True
    if "rows" in first:
        left, right = _decode_row_bitmap(first), _decode_row_bitmap(second)
        return bool((left[: len(right)] & right[: len(left)]).any())
    origin = np.zeros(1, np.uint8)
    maps = _create_address_view(first, origin), _create_address_view(second, origin)
    return np.may_share_memory(*maps, max_work=_MAX_OVERLAP_WORK)  # type: ignore[arg-type,unused-ignore]
