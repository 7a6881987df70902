"""Wrap a source so that it reads only what an indexer selects."""

import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from streampca.basics import COLUMNS, ROWS, Array
from streampca.dataset.concatenated_source import ConcatenatedSource
from streampca.dataset.indexing.indexer import OuterIndexer
from streampca.dataset.input_array import InputArray
from streampca.readers.array_source import ArraySource
from streampca.readers.arrays.regions import encode_row_region
from streampca.readers.conventions.cf_values import (
    create_missing_value_encoding,
    mask_missing_value,
)
from streampca.readers.indexing.indexed_reader import IndexedReader
from streampca.readers.indexing.indexed_source import IndexedSource
from streampca.readers.source import Source, TableSource

type IndexerPair = tuple[OuterIndexer, OuterIndexer]
"""The indexers of an input's samples and of its features."""


def can_store(source: Source, missing_value: float) -> bool:
    """Return True if the stored dtype of `source` can hold `missing_value`."""
    if isinstance(source, ArraySource):
        return mask_missing_value(source.reader, missing_value) is not None
    return bool(create_missing_value_encoding(missing_value, source.dtype).fill_values)


def _index_array(
    source: ArraySource, rows: Iterator[Array | None], columns: Iterator[Array | None]
) -> ArraySource:
    """`rows` yields the indices along each sample axis, and `columns` along each feature axis."""
    axes, sample_axes = range(len(source.reader.shape)), source.sample_axes
    indices = [next(rows if axis in sample_axes else columns) for axis in axes]
    return ArraySource(IndexedReader(source.reader, indices), sample_axes)


def _apply_indexers(source: Source, indexers: IndexerPair, missing_value: float | None) -> Source:
    rows = columns = encoding = None
    if isinstance(source, ArraySource):
        if missing_value is not None and (new := mask_missing_value(source.reader, missing_value)):
            source = ArraySource(new, source.sample_axes)
        if any(each.indices for each in indexers):
            source = _index_array(source, *(map(i.indices.get, i.stored.names) for i in indexers))
    else:
        rows, columns = (each.compute_flat_indices() if each.indices else None for each in indexers)
        if missing_value is not None and can_store(source, missing_value):
            encoding = create_missing_value_encoding(missing_value, source.dtype)
    arguments = rows, columns, encoding, indexers[COLUMNS].is_flipped
    return source if all(each is None for each in arguments) else IndexedSource(source, *arguments)


def _hash_selection(stored: Source, indexers: IndexerPair, missing_value: float | None) -> str:
    """Return a digest of which values are read, whatever selectors chose them. Models store it."""
    digest = hashlib.sha256(repr((stored.selection, missing_value)).encode())
    for side, indexer in enumerate(indexers):
        for axis, name in enumerate(indexer.stored.names):
            if (indices := indexer.indices.get(name)) is not None:
                digest.update(repr((side, axis, len(indices))).encode())
                digest.update(indices.astype(np.int64).data)
        if indexer.is_flipped is not None:
            digest.update(np.packbits(indexer.is_flipped).data)
    return digest.hexdigest()


def index_source(stored: Source, indexers: IndexerPair, missing_value: float | None) -> Source:
    """Return `stored` under `indexers`, with NaN for `missing_value`."""
    source = _apply_indexers(stored, indexers, missing_value)
    if source is not stored:
        source.selection = _hash_selection(stored, indexers, missing_value)
        source.view_region = stored.view_region
        if indexers[ROWS].indices and not stored.selection:
            source.view_region = encode_row_region(indexers[ROWS].compute_flat_indices())
    return source


def index_input(
    input_array: InputArray, indexers: IndexerPair, missing_value: float | None
) -> InputArray:
    source, (rows, columns) = index_source(input_array.source, indexers, missing_value), indexers
    if source is input_array.source and rows.is_whole and columns.is_whole:
        return input_array
    indexed = replace(input_array, source=source, samples=rows.axes, features=columns.axes)
    return replace(indexed, unindexed=input_array, indexers=indexers)


def take_columns(source: Source, mask: Array) -> Source:
    """Return the columns of `source` that `mask` marks, indexing each concatenated source."""
    if mask.all():
        return source
    if isinstance(source, ConcatenatedSource):
        masks = [mask] * len(source.sources)
        if source.axis == COLUMNS:
            masks = np.split(mask, [*itertools.accumulate(s.shape[1] for s in source.sources)][:-1])
        pairs = zip(source.sources, masks, strict=True)
        members = [take_columns(member, each) for member, each in pairs if each.any()]
        concatenated = ConcatenatedSource(members, source.axis)
        concatenated.source_name = source.source_name
        return concatenated
    columns = np.flatnonzero(mask)
    if isinstance(source, TableSource) and (taken := source.take_columns(columns)):
        return taken
    if isinstance(source, ArraySource):
        shape, sample_axes = source.reader.shape, source.sample_axes
        feature_shape = [size for axis, size in enumerate(shape) if axis not in sample_axes]
        indices = list(map(np.unique, np.unravel_index(columns, feature_shape)))
        if math.prod(map(len, indices)) == len(columns):  # the mask is an outer product
            return _index_array(source, itertools.repeat(None), iter(indices))
    return IndexedSource(source, None, columns)
