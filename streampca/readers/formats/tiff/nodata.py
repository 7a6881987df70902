"""The GDAL_NODATA tag of a GeoTIFF, which declares a missing value."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from streampca.readers.arrays.base import Reader
from streampca.readers.catalog import Constant, Variable, raise_input_error
from streampca.readers.conventions.cf_values import (
    create_missing_value_encoding,
    mask_missing_value,
)

if TYPE_CHECKING:
    import tifffile

_KINDS_WITHOUT_METADATA = ("generic", "uniform")
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_ROUNDING_TOLERANCE = 1e-3  # relative; it includes "3.4e+38"


def parse_nodata(page: tifffile.TiffPage) -> tuple[float, ...]:
    """Return the values that GDAL_NODATA declares missing and that the page's dtype can hold.

    A tag such as "-3.40282e+38" also declares the float32 limit that it is rounded from.
    `page.nodata` is 0 for a tag that tifffile rejects, such as "-9999.0" on integers.
    """
    try:
        nodata = float(str(page.tags.valueof("GDAL_NODATA")).replace(",", "."))
    except ValueError:
        return ()
    if page.dtype is None or page.dtype.kind not in "fiu":
        return ()
    if math.isnan(nodata):
        return (math.nan,) if page.dtype.kind == "f" else ()
    values = [nodata]
    if math.isclose(abs(nodata), _FLOAT32_MAX, rel_tol=_ROUNDING_TOLERANCE):
        values.append(math.copysign(_FLOAT32_MAX, nodata))
    encode = partial(create_missing_value_encoding, stored_dtype=page.dtype)
    return tuple(value for value in dict.fromkeys(values) if encode(value).fill_values)


def _has_uniform_nodata(stack: Sequence[tifffile.TiffPageSeries]) -> bool:
    """Return True if all pages of `stack` declare the same nodata.

    A series that metadata describes was written as one array, so its keyframe represents it.
    """
    pages = (
        page.aspage()
        for series in stack
        for page in (series if series.kind in _KINDS_WITHOUT_METADATA else [series.keyframe])
        if not page.is_virtual
    )
    return len(set(map(parse_nodata, pages))) <= 1


def mask_nodata(
    variable: Variable, reader: Reader, stack: Sequence[tifffile.TiffPageSeries]
) -> Variable:
    """Return `variable`, whose values `reader` reads, with NaN for the nodata of `stack`."""
    if not _has_uniform_nodata(stack):
        raise_error = partial(
            raise_input_error,
            f"The pages of {reader.source_name} have different GDAL_NODATA tags. "
            "Write each page to its own file, or give all pages the same nodata value.",
        )
        return replace(variable, open=raise_error, open_with_sentinels=variable.open)
    nodata, masked_reader = parse_nodata(stack[0].keyframe), reader
    for value in nodata:
        masked_reader = mask_missing_value(masked_reader, value) or masked_reader
    if masked_reader is reader:
        return variable
    return replace(
        variable,
        open=Constant(masked_reader),
        open_with_sentinels=variable.open,
        sentinel_note=f"The file's nodata value, {nodata[0]:g}, is read as a missing value.",
    )
