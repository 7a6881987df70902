"""Convert labels to canonical keys: numbers that are equal if the labels mean the same.

Text is compared by its 64-bit hash, so memory does not depend on the length of the labels.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from streampca.basics import FLOAT64, Array, DType
from streampca.dataset.named_vectors import as_dates
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import TEXT, find_common_dtype
from streampca.readers.labels.dates import contains_dates
from streampca.readers.labels.groups import MISSING_TEXTS, normalize_label
from streampca.readers.labels.times import format_labels, is_time, make_comparable

LONGITUDE, LATITUDE, TIME = "longitude", "latitude", "time"
CHROMOSOME, VARIANT = "chromosome", "variant"
ALLELES = ("counted_allele", "other_allele")
GEOGRAPHIC_NAMES = {"lon": LONGITUDE, "nav_lon": LONGITUDE, "lat": LATITUDE, "nav_lat": LATITUDE}
_UNIT_PATTERNS = {LONGITUDE: r"degrees?[_ ]?e(ast)?", LATITUDE: r"degrees?[_ ]?n(orth)?"}
_HUMAN_CHROMOSOME_CODES = {"23": "X", "24": "Y", "25": "XY", "26": "MT"}
_MAX_HUMAN_CHROMOSOME_CODE = 28
_UNKNOWN_ALLELES = ("0", ".")
_PADDED_INTEGER = re.compile(r"(-?)0*(\d+)(?:\.0*)?")
_NULL_HASHES = list(map(hash, MISSING_TEXTS))


@dataclass(frozen=True, eq=False)
class KeyPair:
    """Two coordinates to compare: `labels` are looked up among `keys`."""

    name: str
    labels: Coordinate
    keys: Coordinate
    standard_name: str = ""
    """What the labels are, such as `LONGITUDE`. It selects the equivalences."""

    @property
    def is_longitude(self) -> bool:
        is_radians = str(self.labels.attrs.get("units", "")).startswith("rad")
        return self.standard_name == LONGITUDE and not is_radians


@dataclass(frozen=True, eq=False)
class KeyEncoder:
    """The canonical keys of one coordinate, which are computed in batches on each use."""

    coordinate: Coordinate
    dtype: DType
    """The common dtype of the compared labels. `TEXT` gives int64 hashes."""
    normalize: Callable[[str], str] | None = None

    def _encode_batch(self, batch: Array) -> Array:
        if self.dtype != TEXT:
            return batch.astype(self.dtype, copy=False)
        is_number = batch.dtype.kind in "fiub" and not is_time(self.coordinate.attrs)
        texts = batch.tolist() if is_number else format_labels(batch, self.coordinate.attrs)
        if self.normalize:
            texts = map(self.normalize, texts)
        return np.fromiter(map(hash, texts), np.int64, len(batch))

    def iterate_keys(self) -> Iterator[Array]:
        return map(self._encode_batch, self.coordinate.iterate_batches())

    def read_keys(self) -> Array:
        empty = np.empty(0, np.int64 if self.dtype == TEXT else self.dtype)
        return np.concatenate([empty, *self.iterate_keys()])

    def mask_nulls(self, keys: Array) -> Array:
        """Return a mask of the `keys` that stand for a missing label."""
        return np.isin(keys, _NULL_HASHES) if self.dtype == TEXT else np.isnan(keys)


def _get_declared_name(name: str, labels: Coordinate | None) -> str:
    """Return the standard name that the units or `name` imply. It reads no label."""
    units = "" if labels is None else str(labels.attrs.get("units", ""))
    for standard_name, pattern in _UNIT_PATTERNS.items():
        if re.fullmatch(pattern, units, re.IGNORECASE):
            return standard_name
    return GEOGRAPHIC_NAMES.get(name.lower(), name.lower())


def get_standard_name(name: str, labels: Coordinate | None) -> str:
    """Return one name for the spellings of an axis, such as lat and latitude."""
    return (
        TIME if labels is not None and contains_dates(labels) else _get_declared_name(name, labels)
    )


def create_pair(name: str, labels: Coordinate, keys: Coordinate, labels_name: str) -> KeyPair:
    """Pair `keys`, called `name`, with `labels`, whose name `labels_name` says what they are."""
    return KeyPair(name or "index", labels, keys, _get_declared_name(labels_name, labels))


def has_numbers(labels: Coordinate) -> bool:
    """Return True if `labels` are plain numbers, not text or times."""
    first_batch = next(labels.iterate_batches(), np.empty(0))
    return first_batch.dtype.kind in "fiub" and not is_time(labels.attrs)


def is_default_range(labels: Coordinate) -> bool:
    """Return True if `labels` are 0, 1, 2, …, as pandas and anndata number unlabeled rows."""
    start = 0
    for batch in labels.iterate_batches():
        expected = np.arange(start, start := start + len(batch))
        expected_labels = expected.astype(str) if batch.dtype == TEXT else expected
        if batch.dtype.kind not in "iuO" or not np.array_equal(batch, expected_labels):
            return False
    return not is_time(labels.attrs)


def make_names_unique(names: Array) -> Array:
    """Return `names` as anndata's `var_names_make_unique` renames them: A, A-1, A-2."""
    used_names = set(names)
    if len(used_names) == len(names):
        return names
    unique_names, seen_names, suffixes = names.copy(), set[str](), Counter[str]()
    for index, name in enumerate(names):
        if name in seen_names:
            while unique_names[index] in used_names:
                suffixes[name] += 1
                unique_names[index] = f"{name}-{suffixes[name]}"
            used_names.add(unique_names[index])
        seen_names.add(name)
    return unique_names


def _normalize_number(label: object) -> str:
    """Return the same text for 7, 7.0 and "007"."""
    text = normalize_label(label)
    return match[1] + match[2] if (match := _PADDED_INTEGER.fullmatch(text)) else text


def _normalize_allele(label: str) -> str:
    return "" if (allele := str(label).upper()) in _UNKNOWN_ALLELES else allele


def _normalize_chromosome(label: object) -> str:
    name = _normalize_number(str(label).upper().removeprefix("CHR"))
    return "MT" if name == "M" else name


def _normalize_variant(label: str) -> str:
    """Normalize the chromosome of an identifier such as chr1:1234:A:G."""
    prefix, colon, suffix = label.partition(":")
    if not colon:
        return label
    chromosome = _normalize_chromosome(prefix)
    return f"{_HUMAN_CHROMOSOME_CODES.get(chromosome, chromosome)}:{suffix}"


def _create_chromosome_normalizer(sides: Sequence[Coordinate]) -> Callable[[str], str]:
    """PLINK's codes for humans apply unless `sides` show that 23 is another species' autosome."""
    labels = [
        {label for batch in side.iterate_batches() for label in batch.tolist()} for side in sides
    ]
    names = {label: _normalize_chromosome(label) for label in set().union(*labels)}
    max_code = max((int(name) for name in names.values() if name.isdecimal()), default=0)
    has_both = any({"23", "X"} <= {names[label] for label in side} for side in labels)
    if max_code <= _MAX_HUMAN_CHROMOSOME_CODE and not has_both:
        names = {label: _HUMAN_CHROMOSOME_CODES.get(name, name) for label, name in names.items()}
    return lambda label: names.get(label, label)


def _choose_normalizer(pair: KeyPair, sides: Sequence[Coordinate]) -> Callable[[str], str] | None:
    if pair.standard_name == CHROMOSOME:
        return _create_chromosome_normalizer(sides)
    if pair.standard_name in ALLELES:
        return _normalize_allele
    if any(map(has_numbers, sides)):
        return _normalize_number
    return _normalize_variant if pair.standard_name == VARIANT else None


def get_scale_attributes(labels: Coordinate) -> tuple[object, object]:
    return labels.attrs.get("units"), labels.attrs.get("calendar")


def create_encoders(pair: KeyPair) -> tuple[KeyEncoder, KeyEncoder]:
    """Return the encoders of `pair.labels` and `pair.keys`, whose keys are comparable."""
    sides: Sequence[Coordinate] = pair.labels, pair.keys
    if any(map(contains_dates, sides)):
        sides = [as_dates(side) or side for side in sides]
    has_numpy_times = any(
        next(side.iterate_batches(), np.empty(0)).dtype.kind in "Mm" for side in sides
    )
    if has_numpy_times or len(set(map(get_scale_attributes, sides))) > 1:
        sides = make_comparable(*sides)
    dtype = find_common_dtype(batch for side in sides for batch in side.iterate_batches())
    normalize = _choose_normalizer(pair, sides) if dtype == TEXT else None
    if dtype != TEXT and (dtype.kind == "f" or pair.is_longitude):
        dtype = FLOAT64
    return KeyEncoder(sides[0], dtype, normalize), KeyEncoder(sides[1], dtype, normalize)
