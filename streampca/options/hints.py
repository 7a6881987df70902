"""Hints for a misspelled option, another tool's option, or an option of another command."""

import difflib
from collections.abc import Iterable

from streampca.options import spelling
from streampca.options.declarations import list_option_names

_MAX_LISTED_NAMES = 40
_EQUIVALENTS: dict[str, dict[str, object]] = {
    "detrend detrended remove_trend": {"regress_out": "time"},
    "anomalies anomaly deseasonalize deseasonalise climatology": {"center_by": "time.month"},
    "hvg hvgs n_top_genes highly_variable_genes": {"highly_variable": 2000},
    "normalize normalise norm l2": {"normalize_l2": True, "normalize_total": 10000},
    "fill_value nodata": {"missing_value": -9999},
    "na_values": {"read_options": "na_values=?", "missing_value": -9999},
    "sel isel": {"select": "lat=-30:30"},
    "join": {"align": "intersect"},
}
"""For the option names of other tools, the equivalent options, each with a typical value."""
_UNSUPPORTED_REASONS = {
    **dict.fromkeys(list_option_names("model", "solver"), "It is chosen when the model is fitted."),
    "sample_weight": "A weight does not change a sample's own result.",
    "overwrite": "Only a call that writes to an out can replace one.",
    "scores": "The shell's fit and evaluate write them. Elsewhere, give transform an out.",
    "color_by": "It colors the report of a fit, and that of Model.evaluate in Python.",
    "checkpoint": "To keep a stream's progress, pickle its Accumulator.",
}


def format_suggestion(name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence with the closest match to `name` in `valid_names`, or else a list."""
    if not (names := list(dict.fromkeys(valid_names))):
        return "It has none to choose from."
    if matches := difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean {matches[0]}?"
    ellipsis = ", …" if len(names) > _MAX_LISTED_NAMES else ""
    return f"Choose from: {', '.join(names[:_MAX_LISTED_NAMES])}{ellipsis}."


def suggest_equivalent_option(name: str) -> str | None:
    """Return a sentence with the options that replace another tool's option `name`, if any."""
    for synonyms, equivalents in _EQUIVALENTS.items():
        if name.lower() in synonyms.split():
            choices = (spelling.format_option(*item) for item in equivalents.items())
            return f"Give {' or '.join(choices)} instead."
    return None


def explain_unsupported_option(name: str) -> str | None:
    """Return the reason why only some commands take the option `name`, if there is one."""
    return _UNSUPPORTED_REASONS.get(name)


def explain_invalid_option(name: str) -> str | None:
    """Return a hint for an option `name` of another tool or of another command."""
    return suggest_equivalent_option(name) or explain_unsupported_option(name)
