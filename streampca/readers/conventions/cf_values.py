"""Mask and unpack a CF variable's values, as netCDF4 does. xarray ignores valid ranges.

Missing values are identified before unpacking. There are three differences from netCDF4: a fill
value of the wrong dtype is applied, `_Unsigned = "false"` is supported as xarray writes it, and
integers are unpacked in floating point, where they cannot overflow.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streampca.basics import FLOAT32, FLOAT64, Array, BufferPool, DType, split_range
from streampca.readers.arrays.base import Extent, Reader, ReaderWrapper, Region
from streampca.readers.labels.batches import MAX_EXACT_INTEGER

RANGE_ATTRIBUTES = ("valid_range", "valid_min", "valid_max")
_PACKING_ATTRIBUTES = ("scale_factor", "add_offset")
_NCZARR_TYPES = ("_nczarr_attr", "_NCZARR_ATTR")
# NetCDF's default fill values, for cells that were never written. Bytes have none.
_DEFAULT_FILLS = {"f4": 9.969209968386869e36, "f8": 9.969209968386869e36, "i2": -32767, "u2": 65535}
_DEFAULT_FILLS |= {"i4": -2147483647, "u4": 4294967295, "i8": -(2**63) + 2, "u8": 2**64 - 2}
_BAND_VALUE_COUNT = 1 << 18  # to stay in a core's cache
_MASK_SECONDS = 0.6e-9
_UNPACK_SECONDS = 3e-9


def _get_numbers(attrs: Mapping[str, Any], name: str) -> Array:
    """Return the attribute `name` as a flat array. It is empty if absent or not numeric."""
    values = np.ravel(attrs.get(name, ()))
    # JSON has no float32 and no NaN, so NCZarr lists each attribute's type beside it.
    types: Mapping[str, str] = next(
        (attrs[key]["types"] for key in _NCZARR_TYPES if key in attrs), {}
    )
    if str(types.get(name, "")).lstrip("<>").startswith("f"):
        return values.astype(types[name])
    if values.dtype.kind in "fiu":
        return values
    try:
        return values.astype(FLOAT64)
    except ValueError, TypeError:
        return np.empty(0)


def _cast_silently(values: Array, dtype: DType) -> Array:
    with np.errstate(all="ignore"):
        return values.astype(dtype)


def _cast_losslessly(values: Array, dtype: DType) -> Array:
    """Return `values` as `dtype`, or an empty array if the cast would change any of them."""
    if not values.size:  # most attributes are absent
        return np.empty(0, dtype)
    cast = _cast_silently(values, dtype)
    return cast if np.array_equal(cast, values, equal_nan=True) else cast[:0]


def _get_logical_dtype(attrs: Mapping[str, object], stored_dtype: DType) -> DType:
    """Apply `_Unsigned`. Classic NetCDF has no unsigned types, and DAP has no signed bytes."""
    unsigned = str(attrs.get("_Unsigned"))
    if stored_dtype.kind == "i" and unsigned in ("true", "True"):
        return np.dtype(f"u{stored_dtype.itemsize}")
    if stored_dtype.kind == "u" and unsigned == "false":
        return np.dtype(f"i{stored_dtype.itemsize}")
    return stored_dtype


def _iterate_fill_values(
    attrs: Mapping[str, object], stored_dtype: DType, logical_dtype: DType, netcdf: bool
) -> Iterator[Any]:
    """Yield the fill values cast to `stored_dtype`: a float64 1e20 equals no float32 value."""
    fill_values = _get_numbers(attrs, "_FillValue")
    for value in (*fill_values, *_get_numbers(attrs, "missing_value")):
        cast = _cast_silently(np.asarray(value), stored_dtype)
        is_representable = stored_dtype.kind == "f" or value in (cast, cast.view(logical_dtype))
        if is_representable and not np.isnan(value):
            yield cast[()]
    declared = _cast_losslessly(fill_values, stored_dtype)
    if netcdf and not declared.size and stored_dtype.str[1:] in _DEFAULT_FILLS:
        yield stored_dtype.type(_DEFAULT_FILLS[stored_dtype.str[1:]])


def _get_packing(attrs: Mapping[str, object]) -> dict[str, Any]:
    """Return `scale_factor` and `add_offset` as floats, or neither unless both are scalars."""
    packing = {name: _get_numbers(attrs, name) for name in _PACKING_ATTRIBUTES if name in attrs}
    if any(values.size != 1 for values in packing.values()):
        return {}
    return {
        name: values[0] if values.dtype.kind == "f" else np.float64(values[0])
        for name, values in packing.items()
    }


@dataclass(frozen=True)
class Encoding:
    """A variable's storage dtype, fill values, valid range and packing."""

    stored_dtype: DType
    logical_dtype: DType
    """The dtype after `_Unsigned` is applied. The fill values and the valid range have it."""
    fill_values: tuple[Any, ...]
    range_checks: tuple[tuple[np.ufunc, Any], ...]
    """A comparison and its operand for each valid limit that `stored_dtype` represents."""
    scale_factor: Any = None
    add_offset: Any = None

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, object], dtype: DType, *, netcdf: bool) -> Encoding:
        """Parse `attrs`. If `netcdf` is True, NetCDF's default fill values are missing too."""
        stored_dtype = dtype.newbyteorder("=")
        logical_dtype = _get_logical_dtype(attrs, stored_dtype)
        stored_fills = _iterate_fill_values(attrs, stored_dtype, logical_dtype, netcdf)
        fills = tuple(dict.fromkeys(fill.view(logical_dtype) for fill in stored_fills))
        valid_range, *limits = (
            _cast_losslessly(_get_numbers(attrs, name), stored_dtype).view(logical_dtype)
            for name in RANGE_ATTRIBUTES
        )
        limits = np.split(valid_range, 2) if valid_range.size == 2 else limits
        pairs = zip((np.less, np.greater), limits, strict=True)
        range_checks = tuple((compare, limit[0]) for compare, limit in pairs if limit.size == 1)
        return cls(stored_dtype, logical_dtype, fills, range_checks, **_get_packing(attrs))

    @property
    def packing_terms(self) -> list[Any]:
        return [factor for factor in (self.scale_factor, self.add_offset) if factor is not None]

    @property
    def dtype(self) -> DType:
        """The dtype of the decoded values."""
        if self.packing_terms or self.fill_values or self.range_checks:
            return np.result_type(self.logical_dtype, FLOAT32, *self.packing_terms)
        return self.logical_dtype

    def find_missing(self, raw: Array) -> Array | None:
        """Return the mask of the missing values in `raw`, or None if there are none."""
        fill_checks = [(np.equal, fill) for fill in self.fill_values]
        values, is_missing = raw.view(self.logical_dtype), None
        for compare, operand in (*fill_checks, *self.range_checks):
            matches = compare(values, operand)
            is_missing = matches if is_missing is None else is_missing | matches
        return is_missing if is_missing is not None and is_missing.any() else None

    def decode_into(self, raw: Array, out: Array) -> None:
        """Decode `raw` into `out`, which has the decoded dtype and may be `raw` itself."""
        is_missing = self.find_missing(raw)
        if out is not raw:
            out[...] = raw.view(self.logical_dtype)
        if is_missing is not None:
            np.copyto(out, np.nan, where=is_missing)
        if self.scale_factor is not None:
            out *= self.scale_factor
        if self.add_offset is not None:
            out += self.add_offset


class DecodingReader(ReaderWrapper):
    """A reader that unpacks the values of `inner`, with NaN for the missing ones."""

    def __init__(self, inner: Reader, encoding: Encoding) -> None:
        super().__init__(inner, encoding.dtype)
        self.encoding = encoding

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        # Always unpack in `self.dtype`, so that a value does not depend on the dtype of `out`.
        values = (
            out
            if out.dtype == self.dtype
            else buffer_pool.get_array("decoded", out.shape, self.dtype)
        )
        in_place = self.inner.dtype == self.dtype
        raw = values if in_place else buffer_pool.get_array("packed", out.shape, self.inner.dtype)
        self.inner.read_into(region, raw, buffer_pool)
        packed, decoded = np.atleast_1d(
            *((raw, values) if self.fastest_axis else (raw.T, values.T))
        )
        for band in split_range(len(packed), _BAND_VALUE_COUNT * len(packed) // max(1, raw.size)):
            packed_band = packed[band]
            self.encoding.decode_into(packed_band, packed_band if in_place else decoded[band])
        if values is not out:
            out[...] = values

    @property
    def _is_mask_only(self) -> bool:
        return self.inner.dtype == self.dtype and not self.encoding.packing_terms

    def estimate_read_seconds(self, extent: Extent) -> float:
        seconds_per_value = _MASK_SECONDS if self._is_mask_only else _UNPACK_SECONDS
        return super().estimate_read_seconds(extent) + math.prod(extent) * seconds_per_value

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        value_count, inner_extent = (
            math.prod(extent),
            extent[1:] if self.fastest_axis else extent[:-1],
        )
        mask_bytes = 3 * min(value_count, max(_BAND_VALUE_COUNT, math.prod(inner_extent)))
        copy_bytes = 0 if self._is_mask_only else self.inner.dtype.itemsize + self.dtype.itemsize
        return super().estimate_buffer_bytes(extent) + mask_bytes + value_count * copy_bytes


def apply_decoding(reader: Reader, attrs: Mapping[str, object], *, netcdf: bool) -> Reader:
    """Wrap `reader` to decode as `attrs` specify. Return `reader` if no decoding is needed."""
    if reader.dtype.kind == "b" or not (attrs or netcdf):
        return reader
    encoding = Encoding.from_attrs(attrs, reader.dtype, netcdf=netcdf)
    has_mask = encoding.fill_values or encoding.range_checks
    is_cast = encoding.logical_dtype != encoding.stored_dtype
    needs_decoding = has_mask or is_cast or encoding.packing_terms
    return DecodingReader(reader, encoding) if needs_decoding else reader


def create_missing_value_encoding(missing_value: float, stored_dtype: DType) -> Encoding:
    """Return an encoding that masks `missing_value`, if `stored_dtype` can represent it."""
    fill_values = [missing_value] if stored_dtype.kind != "b" else []
    # Such as 1e20 or −999.9, in float64 data that once was float32.
    is_rounded = missing_value % 1 or abs(missing_value) > MAX_EXACT_INTEGER
    fits_float32 = abs(missing_value) <= float(np.finfo(FLOAT32).max)
    if stored_dtype == FLOAT64 and is_rounded and fits_float32:
        fill_values = [float(missing_value), float(np.float32(missing_value))]
    return Encoding.from_attrs({"missing_value": fill_values}, stored_dtype, netcdf=False)


def mask_missing_value(reader: Reader, missing_value: float) -> Reader | None:
    """Return `reader` with `missing_value` masked too, or None if its dtype cannot store it."""
    if not isinstance(reader, DecodingReader):
        encoding = create_missing_value_encoding(missing_value, reader.dtype)
        return DecodingReader(reader, encoding) if encoding.fill_values else None
    encoding = reader.encoding
    fills = create_missing_value_encoding(missing_value, encoding.logical_dtype).fill_values
    encoding = replace(encoding, fill_values=encoding.fill_values + fills)
    return DecodingReader(reader.inner, encoding) if fills else None


def drop_valid_range(attrs: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in attrs.items() if name not in RANGE_ATTRIBUTES}


def get_decoding_notes(
    name: str, attrs: Mapping[str, object], stored_dtype: DType
) -> tuple[str, ...]:
    """Return notes on `attrs` that netCDF4 may interpret differently from the file's author."""
    packing = _get_packing(attrs)
    if not packing and any(key in attrs for key in _PACKING_ATTRIBUTES):
        return (f"{name} is not unpacked: its scale_factor or add_offset is not one number.",)
    if packing and stored_dtype.kind in "iu":
        limits = [_get_numbers(attrs, key) for key in RANGE_ATTRIBUTES]
        float_limits = (limit for limit in limits if limit.dtype.kind == "f")
        if any(_cast_losslessly(limit, stored_dtype).size for limit in float_limits):
            return (
                f"The valid range of {name} is applied before unpacking, as netCDF4 does. "
                "If it is in unpacked units, open the file with xarray and pass that.",
            )
    return ()
