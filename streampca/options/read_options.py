"""The settings for an input's reader."""

import codecs
import contextlib
import difflib
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

from streampca.errors import OptionError
from streampca.options import spelling
from streampca.options.storage_options import parse_setting_value, parse_settings

READ_OPTIONS_FORM = "NAME=VALUE, such as sep=';', header=[0,1], na_values=? or engine=cfgrib"
_TEXT_SETTINGS = ("sep", "decimal", "thousands", "comment", "encoding", "engine")
WHITESPACE = r"\s+"
_SEPARATOR = r'\\s\+|\\t|(?!["\r\n])[\0-\x7f]'
_NA_VALUES = frozenset((
    "", "#N/A", "#N/A N/A", "#NA", "-1.#IND", "-1.#QNAN", "-NaN", "-nan", "1.#IND", "1.#QNAN",
    "<NA>", "N/A", "NA", "NULL", "NaN", "None", "n/a", "nan", "null", "NAN", "#NV", ".",
))  # fmt: skip
"""pandas' defaults, then NAN, German Excel's #N/A, and the dot of SAS and Stata."""

type ReadOptions = Mapping[str, Any]


@dataclass(frozen=True)
class TextOptions:
    """Validated settings for a text table. `sep`, `decimal` and `header` are inferred if None."""

    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    header: tuple[int, ...] | None = None
    """The indices of the header's rows. It is empty if there is no header."""
    skiprows: range | frozenset[int] = range(0)
    comment: str | None = None
    encoding: str = "utf-8"
    na_values: frozenset[str] = _NA_VALUES

    def compute_digest(self) -> str:
        """Return a digest that is the same in every process. It is empty for the defaults."""
        values = [sorted(each) if isinstance(each, frozenset) else each for each in astuple(self)]
        return "" if self == TextOptions() else hashlib.sha256(repr(values).encode()).hexdigest()

    def list_numeric_na_values(self, decimal: str) -> list[float]:
        """Return the numbers in `na_values`. As in pandas, -999 also matches -999.0."""
        numbers = []
        for text in self.na_values - _NA_VALUES:
            with contextlib.suppress(ValueError):
                numbers.append(float(text.replace(decimal, ".")))
        return numbers


def _parse_items(value: object, *types: type) -> list[object]:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, types) for item in items):
        raise TypeError
    return items


def _parse_match(pattern: str, value: str) -> str:
    if not re.fullmatch(pattern, value):
        raise ValueError
    return "\t" if value == r"\t" else str(value)


def _parse_indices(value: object) -> list[int]:
    return [int(_parse_match(r"\d+", str(index))) for index in _parse_items(value, int)]


def _parse_header(value: object) -> tuple[int, ...] | None:
    if value == "infer":
        return None
    return () if value in (None, "none") else tuple(_parse_indices(value))


def _parse_skiprows(value: object) -> range | frozenset[int]:
    indices = _parse_indices(value)
    return range(value) if isinstance(value, int) else frozenset(indices)


def _parse_na_values(value: object) -> frozenset[str]:
    return _NA_VALUES | {str(item).strip() for item in _parse_items(value, str, int, float)}


_TEXT_PARSERS: dict[str, tuple[Callable[[Any], object], str]] = {
    "sep": (partial(_parse_match, _SEPARATOR), r"one ASCII character, \t or \s+"),
    "decimal": (partial(_parse_match, "[.,]"), "a point or a comma"),
    "thousands": (
        partial(_parse_match, "[.,'’_ \u00a0\u202f]"),
        "a point, a comma, an apostrophe, an underscore or a space",
    ),
    "header": (_parse_header, "a row index from 0, a list of them, or none"),
    "skiprows": (_parse_skiprows, "a count of lines, or a list of line indices from 0"),
    "comment": (partial(_parse_match, '[^"\r\n]'), "one character"),
    "encoding": (lambda name: codecs.lookup(name).name, "the name of a codec, such as cp1252"),
    "na_values": (_parse_na_values, "a string, a number or a list of them"),
}
"""For each field of `TextOptions`, its parser and a description of the valid values."""


def parse_text_options(settings: ReadOptions) -> TextOptions:
    """Validate `settings` for a text table. Raise OptionError for an unknown key or a bad value."""
    fields: dict[str, Any] = {}
    for name, value in settings.items():
        if name not in _TEXT_PARSERS:
            matches = difflib.get_close_matches(name, [*_TEXT_PARSERS, "engine"], n=1)
            raise OptionError(
                f"read_options has the unknown key {name}. "
                + "".join(f"Did you mean {match}? " for match in matches if match != name)
                + f"Text tables take {', '.join(_TEXT_PARSERS)}. Other keys need engine."
            )
        parse_value, description = _TEXT_PARSERS[name]
        try:
            if value is not None or name == "header":
                fields[name] = parse_value(value)
        except LookupError, TypeError, ValueError:
            raise OptionError(
                f"{name} in read_options must be {description}, not {value!r}."
            ) from None
    if thousands := fields.get("thousands"):
        if thousands in ".,":
            fields.setdefault("decimal", "," if thousands == "." else ".")
        if thousands == fields.get("decimal"):
            raise OptionError(f"decimal and thousands in read_options are both {thousands!r}.")
    return TextOptions(**fields)


def parse_read_option(name: str, text: str) -> object:
    """Return the value of a setting that was typed in a shell or a config."""
    if name in _TEXT_SETTINGS:
        return text
    if (text := text.strip()).startswith("[") and text.endswith("]"):
        return [parse_read_option(name, item) for item in text[1:-1].split(",") if item.strip()]
    if name == "na_values":
        return text
    return None if text.lower() == "none" else parse_setting_value("", text)


def parse_read_options(value: Mapping[str, object] | str | Sequence[str]) -> dict[str, object]:
    """Parse a mapping, or NAME=VALUE alone or in a list. A backend validates its own keys."""
    if not isinstance(value, Mapping):
        value = parse_settings("read_options", READ_OPTIONS_FORM, value, parse_read_option)
    if not all(isinstance(name, str) for name in value):
        raise OptionError(f"read_options must be a mapping, or {READ_OPTIONS_FORM}.")
    if "engine" not in value:
        parse_text_options(value)
    return dict(value)


def format_read_options(settings: ReadOptions, prefix: str = "") -> Iterator[str]:
    """Yield each setting as NAME=VALUE, as `parse_read_options` takes it."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from format_read_options(value, f"{prefix}{name}.")
        elif isinstance(value, list | tuple):
            yield f"{prefix}{name}=[{','.join(map(str, value))}]"
        else:
            yield f"{prefix}{name}={'none' if value is None else value}"


def format_hint(name: str, *values: object) -> str:
    """Return the option that sets `name` to any one of `values`, as the user would type it."""
    if not values:
        return f"{name} in {spelling.format_option('read_options')}"
    settings = (text for value in values for text in format_read_options({name: value}))
    return spelling.format_option("read_options", *settings)
