"""The options of Python, the shell and configs. `declarations.py` declares each one once."""

from streampca.options.commands import COMMAND_OPTIONS, parse_option, parse_options
from streampca.options.declarations import (
    COUNT_STEPS,
    DEFAULT_COMPONENT_COUNT,
    FIELDS,
    FILLING_POLICIES,
    SOLVERS,
    DataOptions,
    Options,
    list_option_names,
)
from streampca.options.hints import explain_unsupported_option, format_suggestion
from streampca.options.values import SelectorSpec, format_selector

__all__ = [
    "COMMAND_OPTIONS", "COUNT_STEPS", "DEFAULT_COMPONENT_COUNT", "FIELDS", "FILLING_POLICIES",
    "SOLVERS", "DataOptions", "Options", "SelectorSpec", "explain_unsupported_option",
    "format_selector", "format_suggestion", "list_option_names", "parse_option", "parse_options",
]  # fmt: skip
