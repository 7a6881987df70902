"""The parsers of option values.

A parser takes a Python value, or text from the shell or a config, and returns its canonical form.
It rejects a value with one of `PARSE_ERRORS`, or with an OptionError that has a specific message.
The annotation of its `value` parameter is the type that the public signatures show.
"""

import math
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, SupportsFloat

from streampca.errors import OptionError
from streampca.options.credentials import split_list_argument

if TYPE_CHECKING:  # `--help` must not import them
    from distributed import Client
    from numpy.typing import ArrayLike, DTypeLike

type ComponentCount = int | float | str | None
type DType = DTypeLike
type Scheduler = str | os.PathLike[str] | Client
type VectorLike = ArrayLike | os.PathLike[str] | slice
"""One value per sample or feature, or its name or file. A selection may also be a slice."""
type SelectorSpec = str | list[str] | dict[str, str | None]
"""One value of `select` in JSON form: text as typed, a list of labels, or a slice's fields."""

PARSE_ERRORS = (ValueError, TypeError, KeyError, OverflowError, AttributeError)
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True)
_BOOLEANS |= dict.fromkeys(("false", "no", "off", "0"), False)


def _parse_number(value: SupportsFloat | str) -> float:
    if isinstance(value, bool) or not math.isfinite(number := float(value)):
        raise ValueError(value)
    return number


def _parse_integer(value: float | str, minimum: int) -> int:
    if (number := _parse_number(value)) < minimum or not number.is_integer():
        raise ValueError(value)
    return int(value) if isinstance(value, int | numbers.Integral) else int(number)


def parse_count(value: int) -> int:
    return _parse_integer(value, 1)


def parse_seed(value: int) -> int:
    return _parse_integer(value, 0)


def parse_positive(value: float) -> float:
    if (number := _parse_number(value)) <= 0:
        raise ValueError(value)
    return number


def parse_fraction(value: float) -> float:
    if (number := parse_positive(value)) >= 1:
        raise ValueError(value)
    return number


def parse_flag(value: bool) -> bool:
    return _BOOLEANS[str(value).strip().lower()]


def parse_path(value: str | os.PathLike[str]) -> str:
    return os.fspath(value) if isinstance(value, os.PathLike) else str.strip(value)


def parse_text(value: str) -> str:
    return parse_path(value)


def create_choice_parser(choices: Sequence[str]) -> Callable[[str], str]:
    def parse_choice(value: str) -> str:
        return choices[choices.index(parse_text(value).lower().replace("_", "-"))]

    return parse_choice


def parse_array_names(value: str | list[str] | tuple[str, ...]) -> str:
    """Return one name, or several joined by commas."""
    if not isinstance(value, list | tuple):
        return parse_text(value)
    if not value or (len(value) > 1 and any("," in name for name in value)):
        raise ValueError(value)
    return ",".join(map(parse_text, value))


def parse_component_count(value: int | float | str) -> int | float | str:
    """Return a count, a fraction of the variance, "elbow" or "all"."""
    if isinstance(value, str) and value.strip().lower() in ("elbow", "all"):
        return value.strip().lower()
    if isinstance(value, str) and value.strip().endswith("%"):
        return parse_fraction(_parse_number(value.strip()[:-1]) / 100)
    number = parse_positive(_parse_number(value))
    if number == 1 and (isinstance(value, float) or "." in str(value)):
        raise ValueError(value)  # 1.0 could mean one component or all of the variance
    return number if number < 1 else _parse_integer(value, 1)


def _parse_axis(axis: Any) -> int | str:
    return int(axis) if re.fullmatch(r"-?\d+", str(axis)) else parse_text(axis)


def parse_axes(value: int | str | Sequence[int | str]) -> tuple[int | str, ...]:
    if isinstance(value, str):
        value = [item.strip() for item in value.split(",")]
    if not (axes := [value] if isinstance(value, int | numbers.Integral) else list(value)):
        raise ValueError(value)
    return tuple(map(_parse_axis, axes))


def parse_size(value: int | float | str) -> int:
    from dask.utils import parse_bytes

    return parse_count(parse_bytes(value if isinstance(value, str) else _parse_number(value)))


def parse_total(value: float | str) -> float | str:
    is_median = str(value).strip().lower() == "median"
    return "median" if is_median else parse_positive(_parse_number(value))


def parse_stored_number(value: float) -> int | float:
    """Return an integer exactly, since int64 has more digits than float64."""
    number = _parse_number(value)
    is_integer = re.fullmatch(r"[+-]?\d+", str(value).strip()) and abs(number) <= 2**64
    return int(value) if is_integer else number


def parse_scheduler(value: Scheduler) -> Scheduler:
    return value if hasattr(value, "scheduler_info") else parse_path(value)


def parse_dtype(value: DType) -> str:
    import numpy as np

    if (name := np.dtype(value).name) not in ("float16", "float32", "float64"):
        raise ValueError(value)
    return name


def parse_vector(value: VectorLike) -> VectorLike:
    if isinstance(value, numbers.Number | Mapping):
        raise TypeError(value)
    return parse_path(value) if isinstance(value, str | os.PathLike) else value


def parse_vectors(value: VectorLike | Sequence[VectorLike]) -> tuple[VectorLike, ...]:
    """Parse one vector, a list of vectors, or names joined by commas."""
    items: Any = split_list_argument(value) if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or any(isinstance(v, numbers.Number) for v in items):
        items = [items]
    if not items:
        raise ValueError(value)
    return tuple(map(parse_vector, items))


def _parse_label(value: object) -> str:
    if value is None or isinstance(value, Mapping | list | tuple):
        raise TypeError(value)
    return str(getattr(value, "values", value)).strip()  # xarray wraps even a single label


def _parse_selector(name: str, value: object) -> SelectorSpec:
    if isinstance(value, tuple) and [isinstance(v, numbers.Real) for v in value] == [True, True]:
        raise OptionError(
            f"select has {value} for {name}, which could be a range or two labels. "
            f"Give slice{value} for the range, or {list(value)} for the two."
        )
    if isinstance(value, slice):
        value = {"start": value.start, "stop": value.stop, "step": value.step}
    if isinstance(value, Mapping):
        if not value or value.keys() - {"start", "stop", "step"}:
            raise ValueError(value)
        return {key: None if bound is None else _parse_label(bound) for key, bound in value.items()}
    value = getattr(value, "values", value)  # the labels of a DataArray or an Index
    if isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        selector: SelectorSpec = _parse_label(value)
    else:
        selector = list(map(_parse_label, value))
    if not selector or selector == ",":
        raise ValueError(value)
    return selector


def parse_selectors(value: Mapping[str, object] | str | Sequence[str]) -> dict[str, SelectorSpec]:
    """Parse a mapping, or NAME=VALUE alone or in a list."""
    pairs: Iterable[Sequence[object]]
    if isinstance(value, Mapping):
        pairs = value.items()
    else:
        pairs = [text.split("=", 1) for text in ([value] if isinstance(value, str) else value)]
    selectors = {}
    for key, selector in pairs:
        if (name := str(key).strip()) in selectors:
            raise OptionError(f"select names {name} twice. Give one list, as in {name}=A,B.")
        selectors[name] = _parse_selector(name, selector)
    return selectors


def format_selector(name: str, selector: SelectorSpec) -> str:
    """Return `selector` as NAME=VALUE, the form that `--select` takes."""
    if isinstance(selector, dict):
        keys = ("start", "stop", "step") if selector.get("step") else ("start", "stop")
        return f"{name}={':'.join(selector.get(key) or '' for key in keys)}"
    return f"{name}={selector if isinstance(selector, str) else ','.join(selector)}"
