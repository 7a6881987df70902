"""TIFF stacks, with the axes that tifffile reads from ImageJ, OME or tifffile metadata."""

import re
import struct
from collections.abc import Sequence
from dataclasses import replace

import tifffile

from streampca.options import spelling
from streampca.readers.catalog import Catalog, Constant, Variable
from streampca.readers.container import describe_layout
from streampca.readers.filesystems.base import (
    Location,
    create_damaged_error,
    create_truncated_error,
)
from streampca.readers.formats.tiff.georeferencing import add_georeferencing
from streampca.readers.formats.tiff.nodata import mask_nodata
from streampca.readers.formats.tiff.pages import (
    WholePageReader,
    create_stack_reader,
    squeeze_shape,
    supports_direct_reading,
)
from streampca.readers.labels import Coordinate

_IMAGE, _TIME = "image", "time"
_AXIS_NAMES = {"X": "x", "Y": "y", "Z": "z", "S": "color", "I": "page", "Q": "page"}
"""By tifffile's axis code. Other axes have tifffile's names."""
_SINGLE_IMAGE_CODES = set("CSYX")
_CALIBRATED_KINDS = ("ome", "imagej")  # in other kinds, the resolution is for printing
_OME_FILE_NAME = re.compile(r'<(?:\w+:)?UUID[^>]*\sFileName="([^"]*)"')
_MULTIFILE_NOTE = (
    "The file is one of a set, and only its own pages are read. For them all, give a pattern."
)


def _check_page_chain(tiff: tifffile.TiffFile, source_name: str) -> None:
    """Raise InputError if the chain of IFDs is truncated. tifffile only logs that."""
    if not tiff.pages:
        raise create_truncated_error(source_name)
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != struct.pack(tiff.tiff.offsetformat, 0):
        raise create_truncated_error(source_name)


def _is_multifile(tiff: tifffile.TiffFile) -> bool:
    # Check the file names first: `tiff.series` opens every file of the set.
    if len(set(_OME_FILE_NAME.findall(tiff.ome_metadata or ""))) > 1:
        return True
    return any(s.is_multifile or s.keyframe.parent is not tiff for s in tiff.series(squeeze=True))


def _group_series(
    all_series: Sequence[tifffile.TiffPageSeries],
) -> list[Sequence[tifffile.TiffPageSeries]]:
    """Return the stacks. Images that were appended one by one are series of a single stack."""
    is_uniform = len({(series.shape, series.keyframe.hash) for series in all_series}) == 1
    if is_uniform and all_series[0].kind == "shaped":
        return [all_series]
    return [[series] for series in all_series]


def _get_dim_names(codes: str) -> list[str]:
    names = [_AXIS_NAMES.get(code) or tifffile.TIFF.AXES_NAMES.get(code, code) for code in codes]
    return [name if names.count(name) == 1 else f"axis_{i}" for i, name in enumerate(names)]


def _read_calibration(
    series: tifffile.TiffPageSeries, dims: Sequence[str]
) -> dict[str, Coordinate]:
    """Return channel names, and physical coordinates relative to the first pixel or frame."""
    if series.kind not in _CALIBRATED_KINDS:
        return {}
    coordinates = {}
    for code, dim, size in zip(series.axes, dims, series.shape, strict=True):
        if len(values := series.coords.get(code, ())) != size:
            continue
        if values.dtype.kind in "UOT":
            coordinates[dim] = Coordinate.from_values([dim], values)
        elif units := series.coord_units.get(code):
            coordinates[dim] = Coordinate.from_values([dim], values - values[0], {"units": units})
    return coordinates


def _get_shape_and_codes(series: tifffile.TiffPageSeries) -> tuple[tuple[int, ...], str]:
    """Return the shape and axes of `series`, or of its pages if the metadata reshapes them."""
    page = series.keyframe
    page_shape = squeeze_shape(page.shape)
    if not page_shape or squeeze_shape(series.shape)[-len(page_shape) :] == page_shape:
        return series.shape, series.axes
    return (len(series), *page.shape), f"I{page.axes}"


def _create_variable(
    source_name: str,
    location: Location,
    stack: Sequence[tifffile.TiffPageSeries],
    series_kind: str | None,
    stack_index: int,
) -> Variable:
    series, page = stack[0], stack[0].keyframe
    if series.dataoffset is None and any(member is None for member in series):
        raise create_damaged_error(
            source_name, "it lacks some of the images that its metadata lists"
        )
    shape, codes = _get_shape_and_codes(series)
    dims = _get_dim_names(codes)
    coordinates = _read_calibration(series, dims) if codes == series.axes else {}
    if len(stack) > 1 or set(codes) <= _SINGLE_IMAGE_CODES:
        shape, dims = (len(stack), *shape), [_IMAGE, *dims]
    if all(map(supports_direct_reading, stack)):
        reader = create_stack_reader(source_name, location, shape, stack)
    else:  # a file has one stack of all its series, or one stack for each
        reader = WholePageReader(source_name, location, shape, stack, series_kind, stack_index)
    compressions = [] if page.compression == 1 else [page.compression.name.lower()]
    chunks = page.chunks if compressions or page.is_tiled else None
    variable = Variable(
        shape,
        reader.dtype,
        Constant(reader),
        layout=describe_layout(chunks, compressions),
        dims=tuple(dims),
        coordinates=coordinates,
        sample_axes=tuple(axis for axis, dim in enumerate(dims) if dim in (_IMAGE, _TIME)) or None,
        candidate=not (page.is_reduced or page.is_mask),
    )
    return mask_nodata(add_georeferencing(variable, page), reader, stack)


def _describe_mask(name: str) -> str:
    return (
        f"The transparency mask {name} is not applied. If pixels are the samples, give "
        f"{spelling.format_option('select_samples', name)}; otherwise "
        f"{spelling.format_option('select_features', name)}."
    )


def open_catalog(location: Location) -> Catalog:
    files, path, file_name = location
    with files.open(path) as file, tifffile.TiffFile(file) as tiff:
        _check_page_chain(tiff, file_name)
        series_kind = "generic" if _is_multifile(tiff) else None
        stacks = _group_series(list(tiff.series(kind=series_kind, squeeze=True)))
        names = [f"series/{index}" for index in range(len(stacks))] if len(stacks) > 1 else [""]
        notes = [_MULTIFILE_NOTE] if series_kind else []
        variables = {}
        for index, (name, stack) in enumerate(zip(names, stacks, strict=True)):
            source_name = f"{file_name}:/{name}" if name else file_name
            variables[name] = _create_variable(source_name, location, stack, series_kind, index)
            if name and stack[0].keyframe.is_mask and not stack[0].keyframe.is_reduced:
                notes.append(_describe_mask(name))
    variables = {name: replace(each, notes=tuple(notes)) for name, each in variables.items()}
    return Catalog(file_name, variables)
