"""AnnData outputs: `obs`, `var` and the PCA, as scanpy stores them, without X.

anndata's own writer needs each column in memory, so this one streams the on-disk encoding.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from natsort import natsorted

from streampca.basics import Array, DType, JsonValue, split_range
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import TEXT, as_dtype, find_common_dtype, zip_batches
from streampca.readers.labels.times import format_labels, is_time
from streampca.readers.stored_batches import split_by_bytes, write_batches
from streampca.writers.additions import RECORD, Inventory
from streampca.writers.base import MASK_SUFFIX, OutputContents, OutputLayout
from streampca.writers.formats.hdf5 import HDF5Writer, allocate_dataset, create_file, escape_nul
from streampca.writers.object_paths import OutputPath

INDEX = "_index"
_MAX_CATEGORIES = (1 << 15) - 1
_MAX_CATEGORY_CHARACTERS = 4 << 20
_BATCH_VALUES = 1 << 20
_MISSING_TEXTS = ("nan", "<NA>")  # how readers represent missing text in a column without a mask
_NULLABLE_ENCODINGS = {
    "i": "nullable-integer",
    "u": "nullable-integer",
    "b": "nullable-boolean",
    "O": "nullable-string-array",
}


@dataclass(frozen=True, eq=False, kw_only=True)
class AnnDataContents(OutputContents):
    """`arrays` are named by their HDF5 paths, and `labels` are the columns of `obs`."""

    var_columns: Mapping[str, Coordinate]
    loadings: Array
    """Components by the genes of `gene_mask`. Other genes get loadings of zero."""
    gene_mask: Array
    pca: Mapping[str, object]


def _set_encoding(item: h5py.HLObject, encoding_type: str, version: str = "0.2.0") -> h5py.HLObject:
    item.attrs.update({"encoding-type": encoding_type, "encoding-version": version})
    return item


def _create_dataset(
    parent: h5py.Group, name: str, shape: tuple[int, ...], dtype: DType
) -> h5py.Dataset:
    dataset = parent.create_dataset(name, shape, h5py.string_dtype() if dtype == TEXT else dtype)
    return _set_encoding(dataset, "string-array" if dtype == TEXT else "array")


def _write_dict(parent: h5py.Group, name: str, values: Mapping[str, Any]) -> None:
    group = _set_encoding(parent.create_group(name), "dict", "0.1.0")
    for key, value in values.items():
        if isinstance(value, Mapping):
            _write_dict(group, key, value)
        else:
            scalar_type = "string" if isinstance(value, str) else "numeric-scalar"
            dataset = group.create_dataset(key, data=value)
            _set_encoding(dataset, "array" if np.ndim(value) else scalar_type)


def _iter_texts(column: Coordinate, row_count: int) -> Iterator[Array]:
    batches = split_by_bytes(column.iterate_checked_batches(row_count))
    return (escape_nul(format_labels(batch, column.attrs)) for batch in batches)


def _iter_masked_texts(
    column: Coordinate, mask: Coordinate | None, row_count: int
) -> Iterator[tuple[Array, Array]]:
    """Yield batches of text, each with a mask that is True at its missing values."""
    batches = _iter_texts(column, row_count)
    if mask:
        return zip_batches(batches, mask.iterate_checked_batches(row_count))
    return (
        (batch, np.logical_or(*(batch == text for text in _MISSING_TEXTS))) for batch in batches
    )


def _find_categories(
    column: Coordinate, mask: Coordinate | None, row_count: int
) -> list[str] | None:
    """Return a text column's distinct values if it should be categorical, or else None."""
    categories, missing_count = set[str](), 0
    for batch, is_missing in _iter_masked_texts(column, mask, row_count):
        categories.update(batch[~is_missing].tolist())
        missing_count += int(is_missing.sum())
        character_count = sum(map(len, categories))
        if len(categories) > _MAX_CATEGORIES or character_count > _MAX_CATEGORY_CHARACTERS:
            return None
    # Without a mask, a repeated missing value can only be stored as a category code.
    has_repeats = len(categories) + (missing_count if mask else min(missing_count, 1)) < row_count
    return natsorted(categories) if has_repeats or column.is_categorical else None


def _write_values(
    parent: h5py.Group, name: str, column: Coordinate, row_count: int, dtype: DType
) -> None:
    numbers = (as_dtype(batch, dtype) for batch in column.iterate_checked_batches(row_count))
    batches = _iter_texts(column, row_count) if dtype == TEXT else numbers
    write_batches(_create_dataset(parent, name, (row_count,), dtype), batches)


def _iter_with_nan(column: Coordinate, mask: Coordinate) -> Iterator[Array]:
    pairs = zip_batches(column.iterate_batches(), mask.iterate_batches())
    return (np.where(is_missing, np.nan, batch) for batch, is_missing in pairs)


def _write_column(
    table: h5py.Group, name: str, column: Coordinate, mask: Coordinate | None, row_count: int
) -> None:
    """Write `column` as a categorical, a nullable array if it has a `mask`, or a plain array."""
    is_text = name == INDEX or column.is_categorical or is_time(column.attrs)
    dtype = TEXT if is_text else find_common_dtype(column.iterate_batches())
    may_be_categorical = dtype == TEXT and name != INDEX
    if may_be_categorical and (categories := _find_categories(column, mask, row_count)) is not None:
        group = _set_encoding(table.create_group(name), "categorical")
        group.attrs["ordered"] = False
        texts = np.array(categories, h5py.string_dtype())
        _set_encoding(group.create_dataset("categories", data=texts), "string-array")
        codes_by_text = {text: code for code, text in enumerate(categories)}
        codes = (
            np.where(is_missing, -1, [codes_by_text.get(text, -1) for text in batch])
            for batch, is_missing in _iter_masked_texts(column, mask, row_count)
        )
        write_batches(_create_dataset(group, "codes", (row_count,), np.dtype(np.int16)), codes)
    elif mask is None or (dtype == TEXT and not any(map(np.any, mask.iterate_batches()))):
        _write_values(table, name, column, row_count, dtype)
    elif dtype.kind == "f":  # Another input stores this column as floats.
        column = Coordinate.from_batches(column.dims, partial(_iter_with_nan, column, mask))
        _write_values(table, name, column, row_count, dtype)
    else:
        group = _set_encoding(table.create_group(name), _NULLABLE_ENCODINGS[dtype.kind], "0.1.0")
        _write_values(group, "values", column, row_count, dtype)
        _write_values(group, "mask", mask, row_count, np.dtype(bool))


def _write_dataframe(
    file: h5py.File,
    name: str,
    columns: Mapping[str, Coordinate],
    row_count: int,
    deferred_names: list[str],
) -> None:
    """Write `obs` or `var`. `deferred_names` are the columns that a pass fills later."""
    table = _set_encoding(file.create_group(name), "dataframe")
    names = [each for each in columns if not each.endswith(MASK_SUFFIX)]
    order = [each for each in (*names, *deferred_names) if each != INDEX]
    table.attrs.update({"_index": INDEX, "column-order": np.array(order, h5py.string_dtype())})
    for each in names:
        _write_column(table, each, columns[each], columns.get(each + MASK_SUFFIX), row_count)


def _write_loadings(file: h5py.File, components: Array, gene_mask: Array) -> None:
    component_count, stop = len(components), 0
    dataset = _create_dataset(file, "varm/PCs", (len(gene_mask), component_count), components.dtype)
    for batch in split_range(len(gene_mask), _BATCH_VALUES // component_count):
        start, stop = stop, stop + int(gene_mask[batch].sum())
        values = np.zeros((len(gene_mask[batch]), component_count), components.dtype)
        values[gene_mask[batch]] = components[:, start:stop].T
        dataset[batch] = values


def _list_members(file: h5py.File) -> dict[str, JsonValue]:
    """Return the shape and the attribute names of each group and dataset in `file`."""
    members: dict[str, JsonValue] = {}

    def add_member(path: str, link: object) -> None:
        item = file[path] if isinstance(link, h5py.HardLink) else None
        shape = [*getattr(item, "shape", ())]
        members[path] = None if item is None else [shape, sorted(item.attrs)]

    file.visititems_links(add_member)
    return members


class _AnnDataWriter(HDF5Writer):
    layout = OutputLayout.ANNDATA

    def create_output(self, path: Path, contents: OutputContents) -> None:
        assert isinstance(contents, AnnDataContents)
        main_spec = next(iter(contents.arrays.values()))
        with create_file(path) as file:
            _set_encoding(file, "anndata", "0.1.0")
            deferred_names = [name[4:] for name in contents.arrays if name.startswith("obs/")]
            _write_dataframe(file, "obs", contents.labels, main_spec.shape[0], deferred_names)
            _write_dataframe(file, "var", contents.var_columns, len(contents.gene_mask), [])
            for name in ("obsm", "varm", "obsp", "varp", "layers"):
                _write_dict(file, name, {})
            _write_dict(file, "uns", {"pca": contents.pca})
            _write_loadings(file, contents.loadings, contents.gene_mask)
            for name, spec in contents.arrays.items():
                _set_encoding(allocate_dataset(file, name, spec), "array")
            file.attrs[RECORD] = json.dumps(contents.record | {"members": _list_members(file)})

    def read_inventory(self, path: OutputPath) -> Inventory:
        with path.open("rb") as handle, h5py.File(handle, "r") as file:
            record = json.loads(file.attrs[RECORD])
            attributes = [name for name in file.attrs if not name.startswith("encoding-")]
            members = _list_members(file)
        # An output of another format, which has no `members`, may have been renamed to .h5ad.
        expected = record.get("members", {})
        additions = [name for name in members if members[name] != expected.get(name, False)]
        return Inventory(record, attributes, additions=additions)


WRITER = _AnnDataWriter()
