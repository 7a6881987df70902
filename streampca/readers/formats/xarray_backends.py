"""Files that an installed xarray backend reads, such as GRIB through cfgrib."""

import hashlib
import math
import shutil
import threading
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import numpy as np
import xarray as xr

from streampca.basics import Array, BufferPool, ceil_div, intersect_ranges, shift_range, split_range
from streampca.errors import InputError, OptionError
from streampca.options import spelling
from streampca.options.read_options import ReadOptions
from streampca.readers.array_source import split_into_regions
from streampca.readers.arrays.base import Extent, Reader, Region, count_overlapped_chunks
from streampca.readers.arrays.library import SlicedReader
from streampca.readers.arrays.raw import Layout
from streampca.readers.catalog import Catalog, Variable
from streampca.readers.conventions import cf_values
from streampca.readers.filesystems.base import Location
from streampca.readers.filesystems.local import LocalFiles
from streampca.readers.filesystems.temporary import (
    MappedFile,
    get_temporary_directory,
    open_temporary_file,
)
from streampca.readers.labels import Coordinate
from streampca.readers.objects.xarrays import create_xarray_catalog

_MAX_REQUEST_BYTES = 4 << 20
_REQUEST_COPY_COUNT = 8  # decoded in float64, masked, scaled, and in the library's cache
_DECODED_BYTE_SECONDS = 7e-9
_MAX_DISCARDED_RATIO = 2  # times the array's size, so two passes over a selection make no copy
_CACHED_DATASET_COUNT = 16
_READ_LOCK = threading.RLock()  # a file must not be closed while another thread reads it


@dataclass(frozen=True)
class _OpenArguments:
    """The arguments of one `xarray.open_dataset` call, which a worker repeats."""

    path: str
    keywords: Mapping[str, object] = field(compare=False)
    token: uuid.UUID = field(default_factory=uuid.uuid4)


class _DatasetHandle:
    """A lazy Dataset whose file is closed between reads, which frees the library's caches.

    GDAL's block cache would otherwise grow to 5% of the machine's memory.
    """

    def __init__(self, arguments: _OpenArguments) -> None:
        self._arguments = arguments
        self.dataset = self._open_dataset()
        self._close = self.dataset._close  # `Dataset.close` only works once
        try:
            self._close_file()
            for name, array in list(self.dataset.data_vars.items())[:1]:
                self.read_region(name, (slice(0, 1),) * array.ndim)
        except Exception:  # the backend does not reopen its file on demand
            self.dataset, self._close = self._open_dataset(), None

    def _open_dataset(self) -> xr.Dataset:
        return xr.open_dataset(self._arguments.path, **self._arguments.keywords)

    def _close_file(self) -> None:
        if self._close:
            self._close()

    def read_region(self, name: str, region: Region) -> Array:
        with _READ_LOCK:
            try:
                return np.asarray(self.dataset.variables[name][region].values)
            finally:
                self._close_file()

    def __reduce__(self) -> tuple[object, ...]:
        return _get_cached_handle, (self._arguments,)


@lru_cache(_CACHED_DATASET_COUNT)
def _get_cached_handle(arguments: _OpenArguments) -> _DatasetHandle:
    return _DatasetHandle(arguments)


def _infer_chunks(variable: xr.Variable) -> tuple[int, ...]:
    """Return the shape that the backend decodes at once. If it declares none, assume a map."""
    if preferred := variable.encoding.get("preferred_chunks"):
        sizes = variable.sizes.items()
        return tuple(int(np.max(preferred.get(dim, size))) or 1 for dim, size in sizes)
    leading_count = max(variable.ndim - 2, 1)
    return tuple(1 if axis < leading_count else n or 1 for axis, n in enumerate(variable.shape))


class _BackendReader(SlicedReader):
    """It requests a bounded number of chunks at once, since a backend may hold them all whole.

    A read of part of a chunk discards the rest. Once the discarded bytes exceed
    `_MAX_DISCARDED_RATIO` times the array's size, later reads use a decoded temporary copy.
    """

    _copy: MappedFile | None = None
    _discarded_bytes = 0

    def __init__(self, location: Location, handle: _DatasetHandle, name: str, shape: Extent):
        """`shape` is that of the variable `name`, or has one more leading axis of length 1."""
        variable = handle.dataset.variables[name]
        self._added_axis_count = len(shape) - variable.ndim
        chunks = (1,) * self._added_axis_count + _infer_chunks(variable)
        template = np.broadcast_to(np.zeros((), variable.dtype), shape)
        super().__init__(f"{location.name}:/{name}", template, chunks)
        self.content, self.locations = None, (location,)
        self._handle, self._name = handle, name
        self._chunk_bytes = math.prod(self.chunks) * self.dtype.itemsize
        self._chunks_per_request = max(1, _MAX_REQUEST_BYTES // self._chunk_bytes)
        self._total_bytes = count_overlapped_chunks(self.shape, self.chunks) * self._chunk_bytes
        self._can_copy = 2 * self._total_bytes < shutil.disk_usage(get_temporary_directory()).free

    def _get_chunk_ranges(self, region: Region) -> list[range]:
        pairs = zip(region, self.chunks, strict=True)
        return [range(each.start // size, ceil_div(each.stop, size)) for each, size in pairs]

    def _iterate_requests(self, region: Region) -> Iterator[Region]:
        """Split `region` into regions that overlap at most `_chunks_per_request` chunks."""
        chunk_ranges = self._get_chunk_ranges(region)
        grid_shape = list(map(len, chunk_ranges))
        for chunk_range in split_range(math.prod(grid_shape), self._chunks_per_request):
            for grid_region in split_into_regions(grid_shape, chunk_range):
                selected = (a[b] for a, b in zip(chunk_ranges, grid_region, strict=True))
                yield tuple(
                    intersect_ranges(axis_slice, slice(chunks.start * size, chunks.stop * size))
                    for axis_slice, chunks, size in zip(region, selected, self.chunks, strict=True)
                )

    def _write_copy(self, buffer_pool: BufferPool) -> MappedFile:
        layout = Layout(self.shape, self.dtype)
        with open_temporary_file(self.source_name) as file:
            for request in self._iterate_requests(tuple(slice(0, size) for size in self.shape)):
                values = np.empty([each.stop - each.start for each in request], self.dtype)
                super().read_into(request, values, buffer_pool)
                offsets, _ = layout.locate_runs(request, 0)
                for offset, run in zip(offsets, values.reshape(len(offsets), -1), strict=True):
                    file.seek(offset)
                    file.write(run)
            return MappedFile(file)

    def slice(self, region: Region) -> Array:
        return self._handle.read_region(self._name, region[self._added_axis_count :])

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        decoded_bytes = math.prod(map(len, self._get_chunk_ranges(region))) * self._chunk_bytes
        with _READ_LOCK:
            self._discarded_bytes += decoded_bytes - out.size * self.dtype.itemsize
            should_copy = self._discarded_bytes > _MAX_DISCARDED_RATIO * self._total_bytes
            if should_copy and self._can_copy and self._copy is None:
                self._copy = self._write_copy(buffer_pool)
        for request in self._iterate_requests(region):
            pairs = zip(request, region, strict=True)
            key = tuple(shift_range(inner, -outer.start) for inner, outer in pairs)
            target = out[key] if key else out
            if self._copy is None:
                super().read_into(request, target, buffer_pool)
            else:
                target[...] = np.ndarray(self.shape, self.dtype, self._copy.data)[request]
                self._copy.release()

    def estimate_read_seconds(self, extent: Extent) -> float:
        byte_count = count_overlapped_chunks(extent, self.chunks) * self._chunk_bytes
        if self._can_copy:  # the decoding before and for the copy is shared by a pass's reads
            requested_bytes = math.prod(extent) * self.dtype.itemsize
            byte_count = min(byte_count, (_MAX_DISCARDED_RATIO + 1) * requested_bytes)
        return 1e-3 + byte_count * _DECODED_BYTE_SECONDS

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        """A read of any `extent` may write the copy, with requests of the full size."""
        request_bytes = min(self._total_bytes, self._chunks_per_request * self._chunk_bytes)
        return _REQUEST_COPY_COUNT * request_bytes

    def __getstate__(self) -> dict[str, object]:
        """Omit the copy. A worker writes its own."""
        return vars(self) | {"_copy": None, "_discarded_bytes": 0}


def _open_variable(
    location: Location, handle: _DatasetHandle, name: str, shape: Extent, read_options: ReadOptions
) -> Reader:
    variable, reader = handle.dataset.variables[name], _BackendReader(location, handle, name, shape)
    attrs = cf_values.drop_valid_range(variable.attrs)
    decoded = cf_values.apply_decoding(reader, attrs, netcdf=False)
    # The fingerprint covers this metadata too, which may come from a sidecar such as ENVI's .hdr.
    encoding = {key: value for key, value in variable.encoding.items() if key != "source"}
    metadata = sorted(read_options.items()), variable.attrs, encoding
    decoded.selection = hashlib.sha256(repr(metadata).encode()).hexdigest()
    return decoded


def _restore_time_axis(variable: Variable) -> Variable:
    """Make a scalar `time` the sample axis. cfgrib squeezes it in a file of one time step.

    Beside an axis of forecast steps it is only their reference time, and stays a scalar.
    """
    scalars = dict(variable.scalar_coordinates)
    axis_labels = [labels for labels in variable.coordinates.values() if labels.dims]
    if any(labels.attrs.get("standard_name") == "forecast_period" for labels in axis_labels):
        return variable
    if not variable.candidate or variable.sample_axes or not (time := scalars.pop("time", None)):
        return variable
    labels = Coordinate.from_values(["time"], time.values.reshape(1), time.attrs)
    return replace(
        variable,
        shape=(1, *variable.shape),
        dims=("time", *(variable.dims or ())),
        coordinates={"time": labels, **variable.coordinates},
        scalar_coordinates=scalars,
        sample_axes=(0,),
    )


def list_claiming_engines(location: Location) -> list[str]:
    """Return the installed backends that claim `location`, usually by its suffix.

    xarray's own are excluded: their formats are built in, and were ruled out by signature.
    """
    return [
        name
        for name, backend in xr.backends.list_engines().items()
        if not type(backend).__module__.startswith("xarray.")
        and backend.guess_can_open(location.path)
    ]


def _build_keywords(read_options: ReadOptions) -> dict[str, object]:
    """Return the keywords of `xarray.open_dataset` for `read_options`, which has `engine`."""
    engine, engines = read_options["engine"], xr.backends.list_engines()
    if engine not in engines:
        raise OptionError(
            f"read_options has engine={engine}, but the installed xarray backends are "
            f"{', '.join(engines)}. Install the package that provides it."
        )
    parameters = engines[engine].open_dataset_parameters or ()
    no_index_file = {"indexpath": ""} if "indexpath" in parameters else {}
    return {**no_index_file, **read_options, "cache": False, "chunks": None}


def open_catalog(location: Location, read_options: ReadOptions) -> Catalog:
    """Open `location` with the backend that `read_options["engine"]` names."""
    files, path, file_name = location
    keywords, engine = _build_keywords(read_options), read_options["engine"]
    if not isinstance(files, LocalFiles):
        raise InputError(
            f"{file_name} needs the xarray backend {engine}, which is only used for local files. "
            "Copy the file to a local disk."
        )
    try:
        handle = _DatasetHandle(_OpenArguments(path, keywords))
    except MemoryError:
        raise
    except Exception as error:  # backends raise errors of any type
        raise InputError(
            f"The xarray backend {engine} cannot open {file_name}: {str(error).rstrip('.')}. "
            f"Its arguments go in {spelling.format_option('read_options')}, with engine={engine}."
        ) from None
    catalog, variables = create_xarray_catalog(handle.dataset), {}
    for name, variable in catalog.variables.items():
        note = f"Read by the xarray backend {engine}"
        if handle.dataset.variables[name]._in_memory:
            note += ", which loaded the whole array into memory"
        variable = _restore_time_axis(variable)
        variables[name] = replace(
            variable,
            open=partial(_open_variable, location, handle, name, variable.shape, read_options),
            layout=f"engine {engine}",
            notes=(f"{note}.",),
        )
    return Catalog(file_name, variables)
