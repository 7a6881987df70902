"""Parse `select`, `select_samples` and `select_features` into typed selectors, without data."""

import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca.basics import Array
from streampca.dataset.vectors.label_files import is_label_file
from streampca.dataset.vectors.vector_files import split_reference
from streampca.errors import OptionError
from streampca.options import SelectorSpec, spelling
from streampca.readers.labels.batches import TEXT
from streampca.readers.objects.arrays import is_from_package

if TYPE_CHECKING:
    import pandas as pd

_CLOCK = r"(?:[T ](\d\d?)(?::(\d\d)(?!\d)(?::(\d\d(?:\.\d+)?)(?!\d))?)?)?"
DATE = rf"(\d{{1,4}})(?:-(\d\d?)(?:-(\d\d?){_CLOCK})?)?"
"""A date that may be partial. Its groups are the year, month, day, hour, minute and second."""
_INTEGER = re.compile(r"-?\d+")
_INTEGER_RANGE = re.compile(r"(-?\d*):(-?\d*)(?::(-?\d*))?")
_DATE_RANGE = re.compile(rf"(?P<start>{DATE})?\s*:\s*(?P<stop>{DATE})?")


@dataclass(frozen=True)
class Labels:
    """A list of labels. Their type is that of the coordinate which they are matched with."""

    labels: Collection[str]
    value: SelectorSpec = ""
    """The option's value. Text is first tried as one label, which may contain "," or ":"."""

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.value, str) and not re.search("[,:]", self.value)


@dataclass(frozen=True)
class Range:
    """A range of labels with both ends, or a Python slice on an axis without a coordinate."""

    start: str | None
    stop: str | None
    step: str | None
    value: SelectorSpec
    as_labels: Labels | None = None
    """The same text as a list, for labels that contain a colon."""

    is_scalar = False


@dataclass(frozen=True)
class LabelFile:
    path: str


@dataclass(frozen=True)
class PandasIndex:
    index: pd.Index


@dataclass(frozen=True)
class Vector:
    """A mask, the name of one in the input, or a reference to a file."""

    value: object


type LabelSelector = Labels | Range
type Indices = slice | Array
type ItemSelector = Labels | Indices | LabelFile | PandasIndex | Vector


def _parse_value(value: SelectorSpec) -> LabelSelector:
    if isinstance(value, dict):
        return Range(value.get("start"), value.get("stop"), value.get("step"), value)
    return _parse_text(value) if isinstance(value, str) else Labels(value, value)


def _parse_text(text: str) -> LabelSelector:
    labels = Labels([label for each in text.split(",") if (label := each.strip())], text)
    if ":" not in text or re.fullmatch(DATE, text):
        return labels
    if match := _INTEGER_RANGE.fullmatch(text.replace(" ", "")):
        start, stop, step = match.groups()
    elif match := _DATE_RANGE.fullmatch(text):
        start, stop, step = match["start"], match["stop"], None
    else:
        (start, stop), step = map(str.strip, text.split(":", 1)), None
    return Range(start or None, stop or None, step or None, text, labels)


def parse_select(select: Mapping[str, SelectorSpec] | None) -> dict[str, LabelSelector]:
    """Return the selector of each name in the `select` option."""
    return {name: _parse_value(value) for name, value in (select or {}).items()}


def convert_to_indices(selector: LabelSelector) -> Indices | None:
    """Return `selector` as indices, or None if any of its labels is not an integer."""
    if isinstance(selector, Labels):
        if not all(map(_INTEGER.fullmatch, selector.labels)):
            return None
        return np.array(list(map(int, selector.labels)), np.intp)
    ends = selector.start, selector.stop, selector.step
    if not all(_INTEGER.fullmatch(end) for end in ends if end):
        return None
    return slice(*(int(end) if end else None for end in ends))


def parse_sequence(value: Any) -> ItemSelector:
    """Parse a list or an array as labels, indices or a mask."""
    has_text = isinstance(value, list | tuple) and any(isinstance(item, str) for item in value)
    items = np.array(value, TEXT) if has_text else np.asarray(value)  # TEXT is not padded
    if items.ndim == 1 and items.dtype.kind in "UOT":
        return Labels(frozenset(map(str, items)))
    is_integer = items.ndim == 1 and (items.dtype.kind in "iu" or not items.size)
    # Three or more integers that are all 0 or 1 repeat, so they can only be a mask.
    if is_integer and not (items.size > 2 and np.isin(items, (0, 1)).all()):
        return items.astype(np.intp)
    return Vector(value)


def _create_label_range_error(option: str, start: object, stop: object) -> OptionError:
    return OptionError(
        f"A range in {option} counts positions, so it cannot run from {start!r} to {stop!r}. "
        "Give integers, a mask, or a pandas Index of the labels, such as "
        f"data.sel(time=slice({start!r}, {stop!r})).indexes['time']. "
        f"To select by label, give {spelling.format_option('select')}."
    )


def _parse_item_text(option: str, text: str) -> ItemSelector:
    if is_label_file(text):
        return LabelFile(text)
    if split_reference(text) or (selector := _parse_text(text)).is_scalar:
        return Vector(text)
    indices = convert_to_indices(selector)
    if isinstance(selector, Labels):
        return selector if indices is None else parse_sequence(indices)
    if indices is None:
        raise _create_label_range_error(option, selector.start, selector.stop)
    return indices


def parse_item_selector(option: str, value: object) -> ItemSelector:
    """Return the selector for the `value` of `option`: `select_samples` or `select_features`."""
    if isinstance(value, str):
        return _parse_item_text(option, value)
    if isinstance(value, slice):
        if all(isinstance(end, Integral | None) for end in (value.start, value.stop, value.step)):
            return value
        raise _create_label_range_error(option, value.start, value.stop)
    if is_from_package(value, "pandas") and isinstance(value, sys.modules["pandas"].Index):
        return Vector(value) if value.dtype == bool else PandasIndex(value)
    is_sequence = isinstance(value, list | tuple | range | np.ndarray)
    return parse_sequence(value) if is_sequence else Vector(value)
