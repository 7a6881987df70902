"""Encode the distinct labels of a vector, of any dtype, as integer codes."""

import re

import numpy as np

from streampca.basics import Array
from streampca.readers.labels.batches import TEXT
from streampca.readers.labels.times import Attributes, format_labels, is_time

MISSING_TEXTS = ("", "nan", "<NA>", "NaT")
"""The strings that the readers produce for a missing label."""
_INTEGRAL_FLOAT = re.compile(r"(-?\d+)\.0")


def normalize_label(label: object) -> str:
    """Return `label` as text that does not depend on its dtype: 1 and 1.0 are both "1"."""
    if isinstance(label, float | np.floating) and label.is_integer():
        return str(int(label))
    match = _INTEGRAL_FLOAT.fullmatch(text := str(label))
    return match[1] if match else text


def get_natural_sort_key(name: str) -> tuple[float, str]:
    """Return a sort key that orders numbers by value, before any other text."""
    return (float(name) if re.fullmatch(r"-?\d+(\.\d+)?", name) else np.inf), name


class LabelEncoder:
    """Assigns codes to labels in order of first occurrence, and −1 to a missing label."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._codes = dict.fromkeys(MISSING_TEXTS, -1)

    def _assign_code(self, label: object) -> int:
        if (name := normalize_label(label)) not in self._codes:
            self._codes[name] = len(self.names)
            self.names.append(name)
        return self._codes[name]

    def encode(self, labels: Array, attrs: Attributes) -> Array:
        """Return the int32 codes of a batch of `labels`."""
        if labels.dtype == TEXT:
            codes = {label: self._assign_code(label) for label in dict.fromkeys(labels)}
            return np.fromiter(map(codes.__getitem__, labels), np.int32, len(labels))
        distinct, inverse = np.unique(labels, return_inverse=True)
        names = format_labels(distinct, attrs) if is_time(attrs) else distinct
        return np.array(list(map(self._assign_code, names)), np.int32)[inverse]
