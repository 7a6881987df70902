"""The options of each command, and their validation."""

from collections.abc import Mapping
from typing import Any

from streampca.errors import OptionError
from streampca.options import hints
from streampca.options.credentials import format_value
from streampca.options.declarations import FIELDS, Options
from streampca.options.values import PARSE_ERRORS

COMMAND_OPTIONS = {
    command: tuple(name for name, declaration in FIELDS.items() if command in declaration.commands)
    for command in set[str]().union(*(declaration.commands for declaration in FIELDS.values()))
}


def parse_option(name: str, value: object) -> Any:
    """Return `value` as the field `name` of `Options` holds it, or raise OptionError."""
    try:
        return FIELDS[name].parse(value)
    except OptionError:
        raise
    except PARSE_ERRORS:
        message = f"{name} cannot be {format_value(value)}. Give {FIELDS[name].form}."
        raise OptionError(message) from None


def parse_options(command: str, values: Mapping[str, object]) -> Options:
    """Validate the option `values` of `command`. A value of None selects the default."""
    valid_names = COMMAND_OPTIONS[command]
    for name in values:
        if name not in valid_names:
            hint = None if command == "open" else hints.explain_invalid_option(name)
            hint = hint or hints.format_suggestion(
                "n_components" if name == "k" else name, valid_names
            )
            raise OptionError(f"{command} has no option {name}. {hint}")
    parsed = {
        name: parse_option(name, value) for name, value in values.items() if value is not None
    }
    return validate_for_command(command, Options(**parsed))


def validate_for_command(command: str, options: Options) -> Options:
    """Return `options`, or raise OptionError for a value that only other commands accept."""
    if options.missing == "least-squares" and "solver" in COMMAND_OPTIONS[command]:
        raise OptionError(
            "missing least-squares scores samples against components, which a fit does not have "
            "yet. Fit with missing mean, and give least-squares to transform."
        )
    return options
