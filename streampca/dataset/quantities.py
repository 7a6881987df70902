"""Refuse to stack or project data that measures another quantity, or is in other units."""

import re
import unicodedata
from collections import Counter
from typing import NamedTuple

from streampca.errors import InputError

_SPELLINGS = {
    "K": "k kelvin degk degreek degreeskelvin degreesk degreekelvin",
    "degC": "degc °c celsius degreec degreesc degreecelsius degreescelsius",
    "m": "meter meters metre metres",
    "s": "sec second seconds",
    "d": "day days",
    "Pa": "pa pascal pascals",
    "hPa": "hpa mb mbar millibar millibars",
    "%": "percent",
}
_SYMBOLS = {word: symbol for symbol, words in _SPELLINGS.items() for word in words.split()}
# A symbol, a number or a bracket, with the slash before it and the power after it.
_FACTOR = re.compile(
    r"(/?)\s*(?:(\()|(\)|[^\s\d*/.·⋅^()-]+|\d*\.?\d+(?:e-?\d+)?)(?:\*\*|\^)?(-?\d+)?)"
)
_BRACKETED_POWER = re.compile(r"(\*\*|\^)[({](-?\d+)[)}]")


class Quantity(NamedTuple):
    """What some values measure. An unknown name or unit is empty."""

    name: str
    units: str


def _parse_units(units: str) -> dict[str, int]:
    """Return the exponent of each symbol in `units`, so that "m/s" equals "m s-1"."""
    text = unicodedata.normalize("NFKC", units).replace("−", "-")  # superscripts become digits
    text = re.sub(r"(?i)\b(deg|degrees?)[ _]+", r"\1", _BRACKETED_POWER.sub(r"\1\2", text))
    powers = Counter[str]()
    enclosing: list[tuple[Counter[str], int]] = []  # the powers before each bracket, and its sign
    for slash, opening_bracket, word, exponent_text in _FACTOR.findall(text):
        sign, power = -1 if slash else 1, int(exponent_text or 1)
        if opening_bracket:
            enclosing.append((powers, sign))
            powers = Counter()
        elif word == ")" and enclosing:
            inner_powers, (powers, sign) = powers, enclosing.pop()
            powers.update(
                {symbol: sign * power * inner_power for symbol, inner_power in inner_powers.items()}
            )
        else:
            powers[_SYMBOLS.get(word.lower(), word)] += sign * power
    if enclosing:  # a bracket is never closed, so only the same text is the same units
        return {units: 1}
    return {symbol: power for symbol, power in powers.items() if power and symbol != "1"}


def are_same_units(first: str, second: str) -> bool:
    return _parse_units(first) == _parse_units(second)


def require_same_name(
    expected: str, actual: str, owner: str, source_name: str, advice: str
) -> None:
    """Raise `InputError` if both variable names are known and differ."""
    if expected and actual and expected != actual:
        raise InputError(
            f"{source_name} holds {actual}, but {owner} {expected}. "
            f"They are different variables. {advice}"
        )


def require_same_quantity(
    expected: Quantity, actual: Quantity, owner: str, source_name: str, advice: str
) -> None:
    """Raise `InputError` if the names or units differ. `owner` is a phrase, as "a.nc holds"."""
    require_same_name(expected.name, actual.name, owner, source_name, advice)
    if expected.units and actual.units and not are_same_units(expected.units, actual.units):
        raise InputError(
            f"{source_name} is in {actual.units}, but {owner} values in {expected.units}. "
            "Convert it or, if the units are the same, give it the same units attribute."
        )
