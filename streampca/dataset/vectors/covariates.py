"""Read a vector of the samples as categories or as numbers."""

import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath

import numpy as np

from streampca.basics import FLOAT64, Array
from streampca.dataset.dataset import Dataset
from streampca.dataset.named_vectors import as_dates, find_vector
from streampca.dataset.vectors.vectors import VectorResolver
from streampca.errors import OptionError
from streampca.options import spelling
from streampca.readers.filesystems.base import is_url
from streampca.readers.labels import Coordinate, dates
from streampca.readers.labels.batches import TEXT
from streampca.readers.labels.groups import MISSING_TEXTS, LabelEncoder, get_natural_sort_key
from streampca.readers.labels.time_units import NAT_INTEGER

FILE = "file"


@dataclass(frozen=True, eq=False)
class Groups:
    codes: Array
    """An int32 for each row of the source: its index in `names`, or −1 if it has no label."""
    names: tuple[str, ...]
    """The labels that occur. A label has the same text in any file and dtype."""


def _split_path(path: str) -> tuple[str, ...]:
    return tuple(name for name in PurePath(path).parts if name not in (os.sep, ".."))


def _match_fitted_names(paths: Collection[str], fitted_names: Collection[str]) -> dict[str, str]:
    """Map each path to the longest of `fitted_names` that ends it, unless two paths share one."""
    names_by_suffix = {_split_path(name): name for name in fitted_names}
    matches = {}
    for path in paths:
        components = _split_path(path if is_url(path) else os.path.abspath(path))
        names = (names_by_suffix.get(components[start:]) for start in range(len(components)))
        if name := path if path in fitted_names else next(filter(None, names), None):
            matches[path] = name
    counts = Counter(matches.values())
    return {path: name for path, name in matches.items() if counts[name] == 1}


def list_input_names(dataset: Dataset, fitted_names: Collection[str] = ()) -> list[str]:
    """Return each input's base name, else its path, else its numbered path, whichever is unique.

    An input that is one of a model's `fitted_names` gets that name, however its path is spelled.
    """
    paths = [input_array.catalog.source_name.rstrip("/") for input_array in dataset.selected_inputs]
    path_counts, base_name_counts = Counter(paths), Counter(map(os.path.basename, paths))
    matches, names = _match_fitted_names(path_counts, set(fitted_names)), []
    for number, path in enumerate(paths, 1):
        base_name = os.path.basename(path)
        name = matches.get(path, base_name if base_name_counts[base_name] == 1 else path)
        names.append(name if path_counts[path] == 1 else f"{path} (input {number})")
    return names


def _sort_groups(codes: Array, names: list[str]) -> Groups:
    """Keep only the `names` in use, and sort them so that the order of the files is irrelevant."""
    is_used = np.zeros(len(names) + 1, bool)
    is_used[codes] = True
    used_codes = np.flatnonzero(is_used[:-1]).tolist()
    order = sorted(used_codes, key=lambda code: get_natural_sort_key(names[code]))
    new_codes = np.full(len(names) + 1, -1, np.int32)
    new_codes[order] = np.arange(len(order))
    return Groups(new_codes[codes], tuple(names[code] for code in order))


def _is_input_file_keyword(dataset: Dataset, value: object) -> bool:
    """Return True if `value` is "file" and the data has no vector of that name."""
    is_keyword = isinstance(value, str) and value == FILE
    return is_keyword and find_vector(dataset.selected_inputs[0].stored, FILE) is None


def read_groups(
    dataset: Dataset,
    option: str,
    value: object,
    *,
    max_count: float = np.inf,
    required: Array | None = None,
    fitted_names: Collection[str] = (),
) -> Groups:
    """Return each sample's group, from a vector or its name. "file" gives each input its own.

    More than `max_count` labels are refused, before they fill the memory. Only the samples in the
    mask `required` need a key in a labeled vector. `fitted_names` are a model's groups.
    """
    if _is_input_file_keyword(dataset, value):
        row_counts = [input_array.source.shape[0] for input_array in dataset.selected_inputs]
        codes = np.arange(len(row_counts), dtype=np.int32).repeat(row_counts)
        return _sort_groups(codes, list_input_names(dataset, fitted_names))
    encoder = LabelEncoder()

    def encode_labels(labels: Coordinate) -> list[Array]:
        code_batches = []
        for batch in labels.iterate_batches():
            code_batches.append(encoder.encode(batch, labels.attrs))
            if len(encoder.names) > max_count:
                raise OptionError(
                    f"{option} has over {max_count:,} different labels. Give a vector of a few "
                    "categories, or of numbers."
                )
        return code_batches

    resolver = VectorResolver(
        dataset, option, encode_labels, samples=True, required=required, fill_value=-1
    )
    return _sort_groups(resolver.resolve(value), encoder.names)


def _create_non_numeric_error(option: str, value: object) -> OptionError:
    name = value if isinstance(value, str) else "the vector given"
    alternative = spelling.format_option("center_by", *([value] if isinstance(value, str) else []))
    return OptionError(
        f"{option} needs numbers, but {name} holds text or categories. "
        f"To subtract each group's mean, give {alternative}."
    )


def _convert_to_numbers(option: str, value: object, vector: Coordinate) -> list[Array]:
    if (time := as_dates(vector)) is not None:
        return [dates.to_standard_days(batch, time.attrs) for batch in time.iterate_batches()]
    if vector.is_categorical:
        raise _create_non_numeric_error(option, value)
    number_batches = []
    for batch in vector.iterate_batches():
        is_text = batch.dtype == TEXT
        is_missing = np.isin(batch, (*MISSING_TEXTS, "NA")) if is_text else batch == NAT_INTEGER
        try:
            number_batches.append(np.where(is_missing, np.nan, batch).astype(FLOAT64))
        except ValueError:
            raise _create_non_numeric_error(option, value) from None
    return number_batches


def read_numbers(
    dataset: Dataset, option: str, value: object, required: Array | None = None
) -> Array:
    """Return a float64 for each sample, or NaN. Dates use `dates.to_standard_days`."""
    if _is_input_file_keyword(dataset, value):
        raise _create_non_numeric_error(option, value)
    convert = partial(_convert_to_numbers, option, value)
    return VectorResolver(dataset, option, convert, samples=True, required=required).resolve(value)
