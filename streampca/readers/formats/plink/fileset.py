"""The .fam and the .bim of a PLINK fileset, which label its samples and its variants."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from streampca.basics import Array
from streampca.errors import InputError
from streampca.readers.filesystems.base import Location
from streampca.readers.filesystems.layout_hashes import record_layout
from streampca.readers.labels import Coordinate
from streampca.readers.labels.batches import TEXT

SAMPLE_DIM, VARIANT = "IID", "variant"
_BATCH_CHARACTERS = 1 << 17
_MISSING_ID = "."
_MISSING_PHENOTYPES = ("-9", "NA", "na")
_CENTIMORGANS, _POSITION = "centimorgans", "position"


def _split_address(location: Location, address: str) -> tuple[str, str, str]:
    """Return the prefix, the suffix and the query of `address`, a path or name of `location`."""
    base, separator, query = address.partition("?") if location.files.remote else (address, "", "")
    return *os.path.splitext(base), separator + query


def _replace_suffix(location: Location, suffix: str) -> Location:
    addresses = (_split_address(location, address) for address in (location.path, location.name))
    path, name = (prefix + suffix + query for prefix, _, query in addresses)
    return Location(location.files.clone(), path, name)


def resolve_bed(location: Location) -> Location:
    """Return the .bed of a .bim, a .fam or a local prefix. Return any other `location` as it is."""
    files, path, name = location
    if _split_address(location, path)[1] in (BimFile.suffix, FamFile.suffix):
        return _replace_suffix(location, ".bed")
    if not files.remote and not os.path.exists(path) and files.is_file(f"{path}.bed"):
        return Location(files, f"{path}.bed", f"{name}.bed")
    return location


def _pack_column(values: Array) -> str | Array:
    return " ".join(values.tolist()) if values.dtype == object else values.copy()


def _unpack_text(packed: str) -> Array:
    return np.array(packed.split(" "), TEXT)


def _unpack_phenotypes(packed: str) -> Array:
    """Return numbers with NaN for missing values, or else the names of categories."""
    try:
        fields = ["nan" if field in _MISSING_PHENOTYPES else field for field in packed.split(" ")]
        return np.array(fields, float)
    except ValueError:
        return _unpack_text(packed)


class _LabelFile:
    """A whitespace-delimited file. It is parsed once, and held in about its own size."""

    suffix: ClassVar[str]
    dim: ClassVar[str]
    columns: ClassVar[dict[str, Callable[..., Array] | None]]
    """For each column, the function that unpacks a batch of it, or None if it is ignored."""

    def __init__(self, bed: Location) -> None:
        self.location = _replace_suffix(bed, self.suffix)
        self.count = 0
        self._batches: list[dict[str, str | Array]] = []
        """For each batch of lines, each column: integers, or text joined by spaces."""
        try:
            for records in self._read_records():
                self._fill_missing(records)
                names = filter(self.columns.get, self.columns)
                self._batches.append({name: _pack_column(records[name]) for name in names})
                self.count += len(records)
        except FileNotFoundError:
            raise InputError(
                f"{bed.name} needs {self.location.name} beside it, which does not exist. "
                "A PLINK fileset is a .bed, a .bim and a .fam with the same prefix."
            ) from None

    def _choose_columns(self, field_count: int) -> list[str]:
        """Return the columns of a file whose first line has `field_count` fields."""
        return list(self.columns)

    def _parse_lines(self, lines: Sequence[str], names: Sequence[str]) -> Array:
        """Return a record for each nonblank line. Extra fields may only follow all `columns`."""
        dtype = [(name, np.int64 if name == _POSITION else object) for name in names]
        indexes = range(len(names)) if len(names) == len(self.columns) else None
        return np.loadtxt(lines, dtype, comments=None, usecols=indexes, ndmin=1)

    def _check_line(self, line: str, line_number: int, names: Sequence[str]) -> None:
        try:
            self._parse_lines([line], names)
        except ValueError:
            fields = line.split()
            has_all_fields = len(fields) == len(names) or len(fields) > len(names) > 5
            problem = (
                f"the position {fields[names.index(_POSITION)]} is not a whole number"
                if has_all_fields
                else f"it has {len(fields)} fields"
            )
            raise InputError(
                f"Cannot read line {line_number:,} of {self.location.name}: {problem}. A "
                f"{self.suffix} has no header, and each line gives {', '.join(names)}."
            ) from None

    def _read_records(self) -> Iterator[Array]:
        files, path, _ = record_layout(self.location)
        names: list[str] = []
        line_count = 0
        with io.TextIOWrapper(files.open(path), "utf-8-sig", "replace") as file:
            while lines := file.readlines(_BATCH_CHARACTERS):
                if first_line := next(filter(str.strip, lines), None):
                    names = names or self._choose_columns(len(first_line.split()))
                    try:
                        yield self._parse_lines(lines, names)
                    except ValueError:
                        for line_number, line in enumerate(lines, line_count + 1):
                            if line.strip():
                                self._check_line(line, line_number, names)
                        raise
                line_count += len(lines)

    def _fill_missing(self, records: Array) -> None:
        """Replace the missing fields of `records` in place."""

    def _read_column(self, name: str, unpack: Callable[..., Array]) -> Iterator[Array]:
        return (unpack(batch[name]) for batch in self._batches)

    def get_coordinates(self) -> dict[str, Coordinate]:
        """Return a coordinate for each column, starting with the one that labels `dim`."""
        return {
            name: Coordinate.from_batches([self.dim], partial(self._read_column, name, unpack))
            for name in dict.fromkeys([self.dim, *self.columns])
            if (unpack := self.columns[name])
        }


class FamFile(_LabelFile):
    suffix, dim = ".fam", SAMPLE_DIM
    columns: ClassVar = {
        "FID": _unpack_text,
        SAMPLE_DIM: _unpack_text,
        "father": _unpack_text,
        "mother": _unpack_text,
        "sex": _unpack_text,
        "phenotype": _unpack_phenotypes,
    }


class BimFile(_LabelFile):
    suffix, dim = ".bim", VARIANT
    columns: ClassVar = {
        "chromosome": _unpack_text,
        VARIANT: _unpack_text,
        _CENTIMORGANS: None,  # often 0, so equal variants would differ in it
        _POSITION: np.copy,
        "counted_allele": _unpack_text,
        "other_allele": _unpack_text,
    }

    def _choose_columns(self, field_count: int) -> list[str]:
        """As in plink2, a first line of five fields means that there is no centimorgan column."""
        return [name for name in self.columns if name != _CENTIMORGANS or field_count != 5]

    def _fill_missing(self, records: Array) -> None:
        unnamed = records[is_missing := records[VARIANT] == _MISSING_ID].tolist()
        # Sorted alleles give a variant the same name if its alleles are swapped.
        records[VARIANT][is_missing] = [
            ":".join([chromosome, str(position), *sorted([counted_allele, other_allele])])
            for chromosome, *_, position, counted_allele, other_allele in unnamed
        ]
