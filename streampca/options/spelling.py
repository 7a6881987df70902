"""Format options for messages, in the syntax of Python, the shell or a config."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal

Interface = Literal["python", "shell", "config"]

_interface = ContextVar[Interface]("interface", default="python")


@contextlib.contextmanager
def use_interface(interface: Interface) -> Iterator[None]:
    """Format options in the syntax of `interface` within this context."""
    with _interface.set(interface):
        yield


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _format_value(value: object) -> str:
    if isinstance(value, tuple) and len(value) == 1:
        (value,) = value
    if _interface.get() == "python":
        return repr(value)
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return "true" if value is True else str(value)


def format_option(name: str, *values: object) -> str:
    """Return the option `name`, set to any one of `values` if there are any. A tuple lists axes."""
    interface, texts = _interface.get(), list(map(_format_value, values))
    if not values or (interface == "shell" and values[0] is True):
        return format_flag(name) if interface == "shell" else name
    prefixes = {"python": f"{name}=", "shell": f"{format_flag(name)} ", "config": f"{name}: "}
    return prefixes[interface] + " or ".join(filter(None, [", ".join(texts[:-1]), texts[-1]]))


def format_count(count: float, noun: str) -> str:
    plural = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{plural}"
