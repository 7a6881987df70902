"""Choose which of a vector's labels are compared with which of the data's."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from streampca.dataset import label_keys, label_lookup
from streampca.dataset.label_keys import KeyPair, create_pair, get_standard_name, has_numbers
from streampca.dataset.label_lookup import Lookup, has_distinct_labels
from streampca.dataset.named_vectors import as_dates
from streampca.dataset.vectors.layouts import Layout
from streampca.dataset.vectors.time_keys import apply_time_bounds, find_midpoints
from streampca.dataset.vectors.vector_readers import LabeledVector
from streampca.errors import OptionError
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import TEXT
from streampca.readers.labels.dates import contains_dates, get_date_component
from streampca.readers.tables import FIRST_INDEX_NAMES, is_identifier_name

_GRID_COLUMNS = {"x": label_keys.LONGITUDE, "y": label_keys.LATITUDE}
_DATE_COMPONENTS = ("year", "month", "day", "hour", "minute")

type Key = list[KeyPair]
"""One pair, or several that form a compound key."""


@dataclass(frozen=True, eq=False)
class KeyMatch:
    key: Key
    lookup: Lookup

    @cached_property
    def score(self) -> tuple[int, bool, bool]:
        """Unique matches count first. It is all zero if no label occurs among the keys."""
        indices = self.lookup.indices
        has_match = bool((indices != label_lookup.MISSING_KEY).any())
        return int(np.count_nonzero(indices >= 0)), self.lookup.is_identical, has_match

    @property
    def name(self) -> str:
        return " and ".join(pair.name for pair in self.key)


def _is_unnamed_integer_index(key: Key) -> bool:
    is_unnamed = len(key) == 1 and key[0].name in FIRST_INDEX_NAMES
    return is_unnamed and has_numbers(key[0].keys)


def _have_same_type(*sides: Coordinate) -> bool:
    """Return True if all `sides` are dates, all are numbers, or all are text."""
    return len({"date" if as_dates(side) else has_numbers(side) for side in sides}) == 1


class _KeyFinder:
    """List the possible keys of a one-dimensional vector for one layout."""

    def __init__(self, option: str, vector: LabeledVector, layout: Layout) -> None:
        self.option, self.vector, self.layout, self.axes = option, vector, layout, layout.axes
        self.dim = vector.dims[0] if vector.dims else ""
        self.index = vector.coordinates.get(self.dim)
        self.item_labels = layout.axes.get_item_coordinate()
        columns = {**vector.columns, **vector.coordinates}  # plink2 starts its header with "#"
        self.named_keys = {name.lstrip("#"): keys for name, keys in columns.items() if name}
        self.has_row_numbers = bool(
            self.index
            and (vector.is_table or not has_numbers(self.index))
            and not (vector.is_table and self.dim in self.axes.coordinates)
            and label_keys.is_default_range(self.index)
        )

    def pair_with_items(self, name: str, keys: Coordinate) -> Iterator[Key]:
        """Pair `keys` with the item labels. A repeated gene may be A-1, as anndata calls it."""
        if (labels := self.item_labels) is None:
            return
        if not self.layout.are_samples and labels.values.dtype == TEXT:
            unique_names = label_keys.make_names_unique(labels.values)
            if unique_names is not labels.values:
                unique_labels = Coordinate.from_values(labels.dims, unique_names)
                yield [KeyPair(name or "index", unique_labels, keys)]
        yield [create_pair(name, labels, keys, self.axes.names[0])]

    def _pair_by_name(self) -> dict[str, KeyPair]:
        """Pair each of the data's coordinates with the key of the same name."""
        pairs = {}
        for name, keys in self.named_keys.items():
            data_name = name if name in self.axes.coordinates else None
            if data_name is None and self.item_labels and self.layout.is_label_alias(name):
                data_name = self.axes.names[0]
            is_geographic = name.lower() in label_keys.GEOGRAPHIC_NAMES
            if data_name is None and (self.item_labels is None or is_geographic):
                data_name = self._find_synonym(name, keys)
            if data_name is not None and (data_name not in pairs or name == data_name):
                labels = self.axes.coordinates[data_name]
                pairs[data_name] = create_pair(name, labels, keys, data_name)
        return pairs

    def _find_synonym(self, name: str, keys: Coordinate) -> str | None:
        standard_name = get_standard_name(name, keys if name == self.dim else None)
        coordinates = self.axes.coordinates
        names = [n for n in coordinates if get_standard_name(n, coordinates[n]) == standard_name]
        return names[0] if len(names) == 1 else None

    def list_declared_keys(self) -> Iterator[Key]:
        """Yield the index, and the columns that are named as the data's labels."""
        pairs = self._pair_by_name()
        index_pairs = [pair for pair in pairs.values() if pair.keys is self.index]
        if len(self.axes.names) > 1:
            dim_pairs = [pairs[dim] for dim in self.axes.names if dim in pairs]
            if key := (not self.vector.is_table and index_pairs) or dim_pairs or [*pairs.values()]:
                yield key
            return
        for name, pair in pairs.items():
            if name == self.axes.names[0]:
                yield from self.pair_with_items(pair.name, pair.keys)
            elif pair.keys is self.index or is_identifier_name(name):
                yield [pair]
        if self.index and not index_pairs and not self.has_row_numbers:
            for labels in self.layout.get_pandas_indexes() if self.vector.is_table else ():
                if labels is not self.item_labels:
                    yield [KeyPair("index", labels, self.index)]
            yield from self.pair_with_items(self.dim, self.index)
        if pairs and (not self.vector.is_table or (len(pairs) > 1 and self.axes.names[0] in pairs)):
            yield list(pairs.values())

    def list_shared_keys(self) -> Iterator[Key]:
        """Pair distinct text with the data's column of the same name, or else its identifiers."""
        identifier_columns = [
            labels
            for name, labels in (self.layout.text_columns if self.vector.is_table else {}).items()
            if name in self.axes.names or is_identifier_name(name)
        ]
        for name, keys in self.named_keys.items():
            if name in self.layout.text_columns:
                columns = [self.layout.text_columns[name]]
            else:
                columns = [labels for labels in identifier_columns if _have_same_type(labels, keys)]
            if columns and has_distinct_labels(keys):
                yield from ([KeyPair(name, labels, keys)] for labels in columns)

    def _list_axis_pairs(self, dim: str) -> Iterator[KeyPair]:
        """Yield the columns that may be the grid axis `dim`, by their name or their content."""
        labels = self.axes.coordinates.get(dim)
        if labels is None or labels.dims != (dim,):
            return
        for name, keys in self.vector.columns.items():
            if not _have_same_type(labels, keys):
                continue
            pair = create_pair(name, labels, keys, dim)
            lookup = label_lookup.look_up_labels(pair, self.vector.values.size, allow_repeats=True)
            has_labels = lookup is not None and np.mean(lookup.indices >= 0) > 0.5
            is_named = _GRID_COLUMNS.get(name.lower()) == get_standard_name(dim, labels)
            if has_labels or is_named or contains_dates(labels):
                yield pair

    def _list_grid_keys(self) -> Iterator[Key]:
        """Yield each combination of one column for every axis, then single text or date columns."""
        pairs_by_axis = [list(self._list_axis_pairs(dim)) for dim in self.axes.names]
        for pairs in itertools.product(*pairs_by_axis):
            if len({pair.name for pair in pairs}) == len(pairs):
                yield list(pairs)
        yield from ([p] for p in itertools.chain(*pairs_by_axis) if not has_numbers(p.keys))

    def list_coordinate_keys(self) -> Iterator[Key]:
        """Yield the columns named as the data's other coordinates, or as its dates' components."""
        pairs = [p for p in self._pair_by_name().values() if p.keys is not self.index]
        times = [labels for labels in self.axes.coordinates.values() if contains_dates(labels)]
        columns = {name.lower(): keys for name, keys in self.named_keys.items()}
        components = list(itertools.takewhile(columns.__contains__, _DATE_COMPONENTS))
        if components and len(times) == 1:
            time = find_midpoints(self.layout, times[0])
            pairs += [KeyPair(n, get_date_component(time, n), columns[n]) for n in components]
        if pairs := list(filter(self._has_data_labels, pairs)):
            yield pairs

    def list_inferred_keys(self) -> Iterator[Key]:
        """Yield the columns that count as a key only if they contain some of the data's labels."""
        index = None if self.has_row_numbers else self.index
        if len(self.axes.names) > 1:
            if index and self.dim not in self.axes.names:
                for dim in self.axes.names:
                    if dim in self.axes.coordinates:
                        yield [create_pair(self.dim, self.axes.coordinates[dim], index, dim)]
            if self.vector.is_table:
                yield from self._list_grid_keys()
            return
        for name, keys in self.named_keys.items():
            if name in self.layout.text_columns:
                yield [KeyPair(name, self.layout.text_columns[name], keys)]
            is_candidate = keys is not self.index and self.layout.has_labels
            if is_candidate and (is_identifier_name(name) or not has_numbers(keys)):
                yield from self.pair_with_items(name, keys)
        if index and not has_numbers(index):
            columns = self.layout.text_columns.values()
            yield from ([KeyPair("index", labels, index)] for labels in columns)

    def list_row_number_keys(self) -> Iterator[Key]:
        """Pair a default index with the data's index from the same library, as pandas would."""
        if not (self.index and self.has_row_numbers and len(self.axes.names) == 1):
            return
        if not has_numbers(self.index):
            yield from self.pair_with_items(self.dim, self.index)
        elif len(self.layout.input_arrays) == 1 or self.layout.has_labels:
            indexes = filter(has_numbers, self.layout.get_pandas_indexes())
            yield from ([KeyPair("index", labels, self.index)] for labels in indexes)

    def _has_data_labels(self, pair: KeyPair) -> bool:
        return pair.labels is not self.item_labels or self.layout.has_labels

    def is_mandatory_key(self, key: Key) -> bool:
        """Return True if `key` applies although it has none of the data's labels."""
        pair = key[0]
        if pair.keys is not self.index or self.dim in self.axes.coordinates or len(key) > 1:
            return self._has_data_labels(pair)
        if has_numbers(pair.keys):  # the integer index of a filtered frame is not an identifier
            return has_numbers(pair.labels)
        return self.layout.has_labels and not self.has_row_numbers

    def is_plausible_key(self, key: Key) -> bool:
        """Return True if the inferred `key` looks like the data's labels, whatever it matches."""
        pair = key[0]
        is_shared = pair.labels is self.layout.text_columns.get(pair.name)
        if len(key) > 1 or (is_shared and pair.name in self.axes.names):
            return True
        if pair.labels not in self.axes.coordinates.values():
            return False
        if pair.keys is self.index and has_numbers(pair.keys):
            return False
        return _have_same_type(pair.labels, pair.keys) and has_distinct_labels(pair.keys)

    def match_best(self, keys: Iterable[Key], *, reject_ties: bool = False) -> KeyMatch | None:
        """Return the match with the highest score. With `reject_ties`, its join must be unique."""
        best, tied = None, None
        for key in keys:
            pairs = [apply_time_bounds(self.option, p, self.vector, self.layout) for p in key]
            lookup = label_lookup.look_up_items(pairs, self.axes, self.vector.values.size)
            if lookup is None:
                continue
            match = KeyMatch(key, lookup)
            if best is None or match.score[0] > best.score[0]:
                best, tied = match, None
            elif reject_ties and match.score[0] == best.score[0] > 0:
                tied = tied if np.array_equal(lookup.indices, best.lookup.indices) else match
            elif match.score > best.score:
                best = match
            if not reject_ties and best.score[0] == lookup.indices.size:
                break
        if best and tied:
            raise OptionError(
                f"{self.option} can be joined to the data in two ways, by {best.name} or by "
                f"{tied.name}. Name the key as the data's axis: {' or '.join(self.axes.names)}."
            )
        return best

    def reject_integer_key(self) -> None:
        """Refuse a position match if a column may hold the data's labels, as integers."""
        item_count = min(self.axes.size, self.vector.values.size)
        for name, keys in self.vector.columns.items():
            if not self.layout.has_labels or not has_numbers(keys):
                continue
            match = self.match_best(self.pair_with_items(name, keys))
            if match and not match.lookup.is_identical and match.score[0] > item_count / 2:
                raise OptionError(
                    f"{self.option} has no key, but its column {name} contains the data's labels "
                    f"in another order. To join by that column, name it {self.axes.names[0]}. To "
                    "match the rows by position, give the values alone."
                )


def find_key_match(option: str, vector: LabeledVector, layout: Layout) -> KeyMatch | None:
    """Match a one-dimensional `vector` by its best key. Return None if it has no key.

    The result may match no label, if the vector has a key that should have matched.
    """
    if not vector.has_labels:
        return None
    finder = _KeyFinder(option, vector, layout)
    match_best = finder.match_best
    declared_keys = list(finder.list_declared_keys())
    declared = match_best(itertools.filterfalse(_is_unnamed_integer_index, declared_keys))
    if declared and any(declared.score):
        return declared
    # An unnamed integer index may be stale row numbers, so it ranks below a shared identifier.
    shared_keys = list(finder.list_shared_keys())
    indexed = None if shared_keys else match_best(filter(_is_unnamed_integer_index, declared_keys))
    is_identified = declared is not None and has_distinct_labels(declared.key[0].keys)
    if declared and is_identified and declared.key[0].labels is not finder.item_labels:
        indexed = None
    if indexed and any(indexed.score):
        return indexed
    inferred_keys = list(finder.list_inferred_keys())
    inferred = match_best([*shared_keys, *inferred_keys], reject_ties=True)
    if inferred and any(inferred.score):
        return inferred
    if shared_keys:
        return match_best(shared_keys)
    for match in (declared, indexed):
        if match and finder.is_mandatory_key(match.key):
            return match
    finder.reject_integer_key()
    numbered = match_best(finder.list_row_number_keys())
    if numbered and (any(numbered.score) or finder.is_mandatory_key(numbered.key)):
        return numbered
    plausible_keys = filter(finder.is_plausible_key, inferred_keys)
    return match_best(itertools.chain(finder.list_coordinate_keys(), plausible_keys))
