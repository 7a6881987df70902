"""Save and load a model as a Zarr group that xarray opens. See docs/model-format.md."""

import json
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import streampca
from streampca.basics import FLOAT64, Array, BufferPool, split_range
from streampca.blocks.subset import Subset
from streampca.errors import InputError, OutputError, StreamPCAError
from streampca.model.outputs.output_names import OutputNamespace
from streampca.model.state.fit import Fit
from streampca.model.storage import encoding
from streampca.model.storage.encoding import FEATURE_MASK, FORMAT_VERSION, StoredArray
from streampca.options.storage_options import StorageOptions
from streampca.readers.filesystems.base import Location
from streampca.readers.filesystems.locations import locate
from streampca.readers.formats import translate_read_errors
from streampca.readers.labels import Axes, Coordinate
from streampca.readers.labels.batches import as_labels, concatenate_batches, encode_for_checksum
from streampca.readers.stored_batches import split_by_bytes
from streampca.writers.additions import RECORD, compute_summary_checksum
from streampca.writers.base import ArraySpec, OutputContents, Record, read_record_of_kind
from streampca.writers.formats import get_writer
from streampca.writers.object_paths import OutputPath
from streampca.writers.output_paths import get_public_path, is_writable_url, resolve_output_path
from streampca.writers.outputs import Output, get_directory_workspace, get_file_workspace

if TYPE_CHECKING:
    from streampca.readers.formats.zarr import ZarrContainer

MODEL_NAME = "model.zarr"
_BLOCK_VALUE_COUNT = 1 << 20
_DIMENSIONS = ("component", "kept_feature", "kept_feature_2", "moment", "group", "covariate")


def _iterate_row_blocks(stored: StoredArray, features: Subset) -> Iterator[tuple[int, Array]]:
    rows = np.atleast_2d(stored.values)
    for row_range in split_range(len(rows), _BLOCK_VALUE_COUNT // features.total):
        block = rows[row_range]
        yield row_range.start, features.expand(block, 0) if stored.per_feature else block


def _compute_checksum(values: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def compute_label_checksum(batches: Iterable[Array]) -> int:
    checksum = 0
    for batch in split_by_bytes(batches):
        checksum = zlib.crc32(encode_for_checksum(batch), checksum)
    return checksum


def require_checksum(metadata: Record, name: str, checksum: int) -> None:
    if checksum != metadata["checksums"][name]:
        raise ValueError(f"the checksum of {name} does not match")


def write_model(fit: Fit, path: Path) -> None:
    """Write `fit` to the local directory `path`, in the current format."""
    arrays, writer = encoding.encode_arrays(fit), get_writer(".zarr")
    namespace, stored_axes = OutputNamespace([*arrays, *_DIMENSIONS]), list[Axes]()

    def add_labels(axes: Axes) -> Mapping[str, Coordinate]:
        stored_axes.append(namespace.add_axes(axes)[0])
        return stored_axes[-1].coordinates

    features_metadata = encoding.encode_axes(fit.features, add_labels)
    features, *variables = stored_axes
    labels = {name: each for axes in stored_axes for name, each in axes.coordinates.items()}
    label_sizes = {d: n for axes in variables for d, n in zip(axes.names, axes.shape, strict=True)}
    checksums = {name: _compute_checksum(stored.values) for name, stored in arrays.items()}
    for name, label in labels.items():
        checksums[name] = compute_label_checksum(label.iterate_batches())
    metadata = {
        "features": features_metadata,
        **encoding.encode_metadata(fit),
        "checksums": checksums,
    }
    specs = {
        name: ArraySpec(dims + features.names, values.shape[:-1] + features.shape, values.dtype)
        if per_feature
        else ArraySpec(dims, values.shape, values.dtype)
        for name, (values, dims, per_feature) in arrays.items()
    }
    header = {"version": streampca.__version__, "kind": "model", "format": FORMAT_VERSION}
    record = {**header, "model": metadata, "checksum": compute_summary_checksum(metadata)}
    contents = OutputContents(specs, labels, record, label_sizes)
    writer.create_output(path, contents)
    for name, stored in arrays.items():
        row_writer = writer.get_row_writer(path, name, contents)
        for row, values in _iterate_row_blocks(stored, fit.projection.pipeline.features):
            row_writer.write_rows(row, values)


def _read_model_record(path: OutputPath) -> Record | None:
    return read_record_of_kind(get_writer(".zarr"), path, kinds=("model",))


def is_model(path: OutputPath) -> bool:
    """Return True if `path` is a saved model."""
    return _read_model_record(path) is not None


def save_model(
    fit: Fit,
    out: str | os.PathLike[str],
    storage_options: StorageOptions | None,
    *,
    overwrite: bool,
) -> Path | str:
    """Write `fit` to the path or URL `out` atomically, and return its location."""
    path = resolve_output_path(out, storage_options)
    if path.suffix.lower() in (".h5", ".hdf5", ".nc", ".npy", ".npz", ".pkl", ".zip"):
        raise OutputError(
            f"A model is saved as a Zarr store, so {path.name} would mislead. End it in .zarr."
        )
    with Output(path, _read_model_record, overwrite=overwrite).acquire_lock() as output:
        output.require_replaceable()
        with output.stage_files("model") as directory:
            write_model(fit, directory / path.name)
    return get_public_path(path, out)


class _ModelReader:
    """Reads a stored model's arrays, and verifies their checksums."""

    def __init__(self, container: ZarrContainer, metadata: Record) -> None:
        self._container, self._metadata = container, metadata
        self._mask = container.read_values(FEATURE_MASK).reshape(-1)
        self._features = Subset(len(self._mask), self._mask)
        self._verify_array(FEATURE_MASK, self._mask[self._mask])

    def _verify_array(self, name: str, values: Array) -> Array:
        require_checksum(self._metadata, name, _compute_checksum(values))
        return values

    def read_labels(self, name: str) -> Array:
        if (node := self._container.nodes[name]).is_numeric:
            return self._verify_array(name, self._container.open_reader(name).read_all())
        batches = list(map(as_labels, self._container.read_batches(name)))
        require_checksum(self._metadata, name, compute_label_checksum(batches))
        return concatenate_batches(batches).reshape(node.shape)

    def _read_components(self) -> Array:
        reader, features = self._container.open_reader("components"), self._features
        components = np.empty((reader.shape[0], features.size), FLOAT64)
        feature_slices = [slice(0, size) for size in reader.shape[1:]]
        with BufferPool() as buffer_pool:
            for row_range in split_range(len(components), _BLOCK_VALUE_COUNT // features.total):
                values = reader.read_region((row_range, *feature_slices), buffer_pool)
                components[row_range] = features.take(values.reshape(-1, features.total))
        return components

    def _read_array(self, name: str) -> Array:
        if name == "components":
            return self._read_components()
        values = self._container.open_reader(name).read_all()
        if name in ("explained_variance", "scatter", "moments"):
            return values
        flat = values.reshape(*values.shape[: -len(self._metadata["features"]["shape"])], -1)
        return np.ascontiguousarray(self._features.take(flat))

    def read_arrays(self) -> dict[str, Array]:
        """Return the arrays that `encoding.decode_fit` takes."""
        features, skipped = self._metadata["features"], {FEATURE_MASK, "explained_variance_ratio"}
        skipped.update(*(axes["labels"] for axes in (features, *features.get("variables", ()))))
        names = [name for name in self._metadata["checksums"] if name not in skipped]
        arrays = {name: self._verify_array(name, self._read_array(name)) for name in names}
        return arrays | {FEATURE_MASK: self._mask}


def locate_model(path_or_url: str, storage_options: StorageOptions | None) -> Location:
    """Return the location of the model at `path_or_url`, a saved model or a run directory."""
    location = locate(path_or_url, storage_options)
    filesystem, path, name = location
    if not is_writable_url(path_or_url):
        model_path = filesystem.join(path, MODEL_NAME)
        is_run = filesystem.is_file(filesystem.join(model_path, ".zattrs"))
        return location._replace(path=model_path) if is_run else location
    with translate_read_errors(name):
        directory = resolve_output_path(path_or_url or os.curdir, storage_options)
        run_workspace = get_directory_workspace(directory)
        candidates = (run_workspace, MODEL_NAME), (get_file_workspace(directory), directory.name)
        for workspace, model_name in candidates:
            if (
                (model_directory := workspace.find_committed_path(model_name)) / ".zattrs"
            ).exists():
                key = (
                    str(model_directory)
                    if isinstance(model_directory, Path)
                    else model_directory.key
                )
                return location._replace(path=key)
        if run_workspace.directory.exists():
            raise InputError(
                f"The fit in {name} has not finished. Run its command again to continue."
            )
        raise InputError(
            f"{name} {'holds no streampca model' if directory.exists() else 'does not exist'}. "
            "Pass a run directory or a saved model."
        )


def load_model[F: Fit](
    model_class: type[F], path_or_url: str, storage_options: StorageOptions | None
) -> F:
    """Load a model of any format up to `FORMAT_VERSION`, as an instance of `model_class`."""
    from streampca.readers.formats.zarr import ZarrContainer

    location = locate_model(path_or_url, storage_options)
    container = ZarrContainer(location)
    try:
        record = json.loads(container.nodes[""].attrs.get(RECORD, "{}"))
        if record.get("kind") != "model":
            raise InputError(
                f"{location.name} holds no streampca model. Pass a run directory or a saved model."
            )
        encoding.require_readable_format(record["format"], record["version"], location.name)
        if compute_summary_checksum(metadata := record["model"]) != record["checksum"]:
            raise ValueError("the checksum of its description does not match")
        reader = _ModelReader(container, metadata)
        arrays = reader.read_arrays()
        if record["format"] < FORMAT_VERSION:
            from streampca.model.migrations import migrate_stored_metadata

            migrate_stored_metadata(metadata, record["format"], arrays, container, location)
        features = encoding.decode_axes(metadata["features"], reader.read_labels)
        return encoding.decode_fit(model_class, metadata, arrays, features)
    except StreamPCAError:
        raise
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, MemoryError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"The model {location.name} is damaged: {reason}. Restore it, or fit again."
        ) from None
