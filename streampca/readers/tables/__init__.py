"""Classify a table's columns as features or sample labels, by the same rules for every format."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from streampca.basics import DType
from streampca.errors import InputError, OptionError
from streampca.options import format_suggestion, spelling
from streampca.readers.arrays.base import Reader
from streampca.readers.catalog import Catalog, Variable
from streampca.readers.labels import Axes, Coordinate, format_names
from streampca.readers.labels.batches import TEXT
from streampca.readers.source import Source

SAMPLE = "sample"
COLUMN = "column"
"""The names of a table's two axes."""
FEATURE_COLUMNS = "columns"
"""The `dataset` name of the numeric columns, excluding identifiers."""
ALL_COLUMNS = "all"
"""The `dataset` name of the numeric columns, including identifiers."""
_NO_ROWS = "is empty: it has no rows"

INDEX_HEADERS = ("", "Unnamed: 0")
"""The header cell that R and pandas write above row names, and pandas' name for it on reading."""
FIRST_INDEX_NAMES = (*INDEX_HEADERS, "index", "__index_level_0__")
"""The names that the first level of an unnamed pandas index has in a saved table."""
_SAVED_INDEX = re.compile(r"index|__index_level_\d+__|Unnamed: [\d.]+")
_IDENTIFIER = re.compile(rf"id|.*_id|{_SAVED_INDEX.pattern}", re.IGNORECASE)
_MIN_EQUAL_LENGTH_FRACTION = 0.9


def is_saved_index_name(name: str) -> bool:
    """Return True if pandas generates `name` for a level of an unnamed index that it saves."""
    return _SAVED_INDEX.fullmatch(name) is not None


def is_identifier_name(name: str) -> bool:
    return _IDENTIFIER.fullmatch(name) is not None


def is_ragged(lengths: Sequence[int]) -> bool:
    """Return True if list `lengths` vary too much for an embedding with a few invalid rows."""
    return max(Counter(lengths).values(), default=0) < _MIN_EQUAL_LENGTH_FRACTION * len(lengths)


@dataclass(frozen=True)
class Column:
    column_index: int
    name: str
    stored_type: object
    """The type as the table's library names it."""
    dtype: DType | None = None
    """None for a non-numeric column."""
    shape: tuple[int, ...] = ()
    """The shape of one cell. It is empty except for an embedding."""
    is_index: bool = False
    """Whether pandas saved the column from a frame's index."""

    @property
    def is_scalar(self) -> bool:
        return self.dtype is not None and not self.shape

    @property
    def is_identifier(self) -> bool:
        is_integer = self.dtype is not None and self.dtype.kind in "iu" and not self.shape
        return self.is_index or (is_integer and is_identifier_name(self.name))


class Table(ABC):
    """Column access for one table representation. `build_table_catalog` classifies the columns."""

    source_name: str
    row_count: int
    columns: Sequence[Column]
    in_memory = True

    @abstractmethod
    def open_columns(self, columns: Sequence[Column]) -> Reader | Source:
        """Open numeric `columns`, or one embedding column, with one row for each sample."""

    @abstractmethod
    def open_vector(self, column: Column) -> Reader:
        """Open one numeric `column`, such as weights or a mask."""

    @abstractmethod
    def get_labels(self, column: Column) -> Coordinate:
        """Return a `column` of any type as a lazy sample coordinate."""

    def check_features(self, labels: Column | None) -> None:  # noqa: B027
        """Raise InputError if a non-numeric column, other than `labels`, is mostly numbers."""

    def get_notes(self, labels: Column | None) -> tuple[str, ...]:
        """Return the reading notes, given the column `labels` that `sample_labels` names."""
        return ()

    def get_numeric_columns(self) -> list[Column]:
        return [column for column in self.columns if column.is_scalar]

    def get_index(self) -> Coordinate | None:
        """Return the labels of the pandas index, or of its first saved level."""
        return next((self.get_labels(column) for column in self.columns if column.is_index), None)

    def get_index_levels(self) -> dict[str, Coordinate]:
        """Return the MultiIndex levels that are not among `columns`."""
        return {}

    def get_column_labels(self, columns: Sequence[Column]) -> Coordinate | None:
        return Coordinate.from_values([COLUMN], np.array([column.name for column in columns], TEXT))


def _format_names(columns: Sequence[Column]) -> str:
    return format_names([column.name for column in columns])


def _make_unique(name: str, existing_names: Collection[str]) -> str:
    while name in existing_names:
        name += "_"
    return name


class _VariableBuilder:
    """Builds the variables that present one table as samples by features."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self.numeric = table.get_numeric_columns()
        self.identifiers = [column for column in table.columns if column.is_identifier]
        self.features = [column for column in self.numeric if not column.is_identifier]
        self.embeddings = [column for column in table.columns if column.shape]
        self.all_name = _make_unique(ALL_COLUMNS, {column.name for column in table.columns})
        self.index = (index := table.get_index()) and replace(index, is_index=True)

    def _get_label_column(self, name: str | None) -> Column | None:
        if name is None:
            return None
        columns = {column.name: column for column in self.table.columns}
        if name not in columns:
            raise OptionError(
                f"{self.table.source_name} has no column {name} for sample_labels. "
                + format_suggestion(name, columns)
            )
        if columns[name].shape:
            raise OptionError(
                f"sample_labels needs one value per sample, but column {name} of "
                f"{self.table.source_name} has cells of shape {columns[name].shape}."
            )
        return columns[name]

    def _build_sample_coordinates(self, labels: Column | None) -> dict[str, Coordinate]:
        """Identifiers keep their names, so that pandas objects still align with the index."""
        index_column = next((column for column in self.identifiers if column.is_index), None)
        # A null converts one partition's identifiers to floats, which still label its samples.
        floats = [column for column in self.features if is_identifier_name(column.name)]
        coordinates = self.table.get_index_levels() | {
            column.name: replace(self.table.get_labels(column), is_index=column.is_index)
            for column in [*self.identifiers, *floats]
            if labels is not None or column is not index_column
        }
        if labels is not None and index_column is None and self.index:
            coordinates[_make_unique("index", coordinates)] = self.index
        primary = self.index if labels is None else self.table.get_labels(labels)
        return coordinates if primary is None else coordinates | {SAMPLE: primary}

    def _open_scalars(self, columns: Sequence[Column], labels: Column | None) -> Reader | Source:
        self.table.check_features(labels)
        if columns:
            return self.table.open_columns(columns)
        if not self.numeric:
            raise InputError(
                f"{self.table.source_name} has no numeric column. Convert some to numbers."
            )
        raise InputError(
            f"The only numeric columns of {self.table.source_name} label its samples: "
            f"{_format_names(self.numeric)}. To analyze identifiers, give "
            f"{spelling.format_option('dataset', self.all_name)}."
        )

    def build_scalars(self, sample_labels: str | None = None, *, is_all: bool = False) -> Variable:
        """Build the matrix of numeric columns, which includes the identifiers if `is_all`."""
        labels = self._get_label_column(sample_labels)
        columns = [c for c in (self.numeric if is_all else self.features) if c is not labels]
        indices = {column.column_index for column in columns}
        coordinates = self._build_sample_coordinates(labels)
        if (names := self.table.get_column_labels(columns)) is not None:
            coordinates[COLUMN] = names
        notes = list(self.table.get_notes(labels))
        excluded = [c for c in self.identifiers if c.column_index not in indices and c != labels]
        if excluded:
            notes.append(f"Read as sample labels, not as features: {_format_names(excluded)}.")
        if not all(column.is_index for column in excluded):
            option = spelling.format_option("dataset", self.all_name)
            notes[-1] += f" To analyze every numeric column, give {option}."
        has_identifiers = len(self.features) < len(self.numeric)
        mask = np.array([column.column_index in indices for column in self.numeric], bool)
        # One numeric column beside an embedding is a class or a score. Several are ambiguous.
        is_candidate = not is_all and (not self.embeddings or len(self.features) > 1)
        return Variable(
            shape=(self.table.row_count, len(columns)),
            dtype=np.result_type(*{column.dtype for column in columns}) if columns else None,
            open=partial(self._open_scalars, columns, labels),
            layout="numeric columns, with identifiers" if is_all else "numeric columns",
            dims=(SAMPLE, COLUMN),
            coordinates=coordinates,
            candidate=is_candidate,
            default=is_candidate and not self.embeddings,
            internal=not has_identifiers if is_all else not columns,
            notes=tuple(notes),
            full_variable_name=self.all_name if has_identifiers and not is_all else None,
            feature_mask=None if mask.all() else mask,
            with_sample_labels=partial(self.build_scalars, is_all=is_all),
        )

    def build_embedding(self, column: Column, sample_labels: str | None = None) -> Variable:
        labels = self._get_label_column(sample_labels)
        notes = []
        if self.identifiers:
            notes.append(f"Read as sample labels: {_format_names(self.identifiers)}.")
        if excluded := _format_names([other for other in self.features if other is not labels]):
            notes.append(f"The features are those of {column.name}. Excluded: {excluded}.")
        return Variable(
            shape=(self.table.row_count, *column.shape),
            dtype=column.dtype,
            open=partial(self.table.open_columns, [column]),
            layout="list column" if len(column.shape) == 1 else "tensor column",
            dims=(SAMPLE, *Axes.create_unnamed("feature", column.shape).names),
            coordinates=self._build_sample_coordinates(labels),
            sample_axes=(0,),
            notes=tuple(notes),
            with_sample_labels=partial(self.build_embedding, column),
        )


@dataclass(frozen=True)
class _TextColumns:
    """The `text_vectors` function of a table's catalog."""

    table: Table

    def __call__(self) -> dict[str, Coordinate]:
        return {c.name: self.table.get_labels(c) for c in self.table.columns if c.dtype is None}


def find_table(catalog: Catalog) -> Table | None:
    """Return the table that `catalog` describes, or None if it describes something else."""
    return catalog.text_vectors.table if isinstance(catalog.text_vectors, _TextColumns) else None


def build_table_catalog(table: Table) -> Catalog:
    """Build the catalog of each numeric column, each embedding and the numeric matrix."""
    builder = _VariableBuilder(table)
    variables, unusable = {}, {} if table.row_count or table.in_memory else {"": _NO_ROWS}
    for column in table.columns:
        if column.is_scalar:
            variables[column.name] = Variable(
                shape=(table.row_count,),
                dtype=column.dtype,
                open=partial(table.open_vector, column),
                dims=(SAMPLE,),
                coordinates={} if builder.index is None else {SAMPLE: builder.index},
                candidate=False,
            )
        elif column.shape:
            variables[column.name] = builder.build_embedding(column)
        else:
            unusable[column.name] = f"holds {column.stored_type} values, and PCA needs real numbers"
    # The only matrix of an in-memory table has no name, like an array.
    is_unnamed = table.in_memory and not builder.embeddings
    if builder.numeric or is_unnamed:
        embedding_names = [column.name for column in builder.embeddings]
        name = "" if is_unnamed else _make_unique(FEATURE_COLUMNS, embedding_names)
        variables[name] = builder.build_scalars()
        variables[builder.all_name] = builder.build_scalars(is_all=True)
        unusable.pop(name, None)
    return Catalog(table.source_name, variables, unusable, _TextColumns(table))


def has_no_rows(catalog: Catalog) -> bool:
    """Return True for an empty partition, whose columns need not match the other partitions'."""
    return catalog.unusable.get("") == _NO_ROWS


def has_columns_of_shape(catalog: Catalog, feature_shape: tuple[int, ...]) -> bool:
    """Return True if the numeric columns, with or without identifiers, have `feature_shape`."""
    features = catalog.variables.get(FEATURE_COLUMNS)
    if features is None or features.with_sample_labels is None:
        return False
    all_columns = catalog.variables[features.full_variable_name or FEATURE_COLUMNS]
    return feature_shape in (features.shape[1:], all_columns.shape[1:])
