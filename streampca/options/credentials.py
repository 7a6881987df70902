"""Keep the credentials in option values out of messages, reprs and pickles."""

import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

from streampca.errors import redact_url

REMOVED_CREDENTIALS = "?credentials=removed"
"""The suffix of a pickled URL that lost its user info or query. Opening such a URL is an error,
because without its query it could name other data."""

_URL_START = r"(?:\w+::)*[\w+.-]+://"
_LIST_ITEM = re.compile(rf"[^,]*://(?:[^/]*@)?[^,?]*(?:\?(?:(?!,\s*{_URL_START}).)*)?|[^,]+")


def split_list_argument(text: str) -> list[str]:
    """Split `text` at commas, except those in a URL's user info or query.

    A query extends to the end of `text`, or to the comma before the next URL.
    """
    return [item for item in _LIST_ITEM.findall(text) if item.strip()]


def redact_argument(text: str) -> str:
    """Return `text` without URL credentials, and without the value of NAME=VALUE or NAME:VALUE."""
    return re.sub(r"(?s)(=|(?<=[A-Za-z_'\"]):(?!//|:)).+", r"\1…", redact_url(text))


def format_value(value: object) -> str:
    """Return a repr of an invalid option value that omits whatever could be a credential."""
    if isinstance(value, str | os.PathLike):
        return repr(redact_argument(os.fsdecode(value)))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(format_value, value))}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{format_value(key)}: …' for key in value)}}}"
    is_plain = value is None or isinstance(value, numbers.Number | slice)
    return repr(value) if is_plain else f"<{type(value).__name__}>"


def _has_credentials(value: object) -> bool:
    return isinstance(value, str) and any(
        redact_url(item) != item for item in split_list_argument(value)
    )


def remove_credentials(value: Any) -> object:
    """Return an option's value for a pickle, with each URL that has credentials invalidated."""
    if type(value) is dict:
        return {key: remove_credentials(item) for key, item in value.items()}
    if type(value) in (list, tuple) and any(map(_has_credentials, value)):
        return type(value)(map(remove_credentials, value))
    if not _has_credentials(value):
        return value
    return ",".join(
        redact_url(item) + REMOVED_CREDENTIALS if _has_credentials(item) else item
        for item in split_list_argument(value)
    )


class _SecretText(str):
    def __repr__(self) -> str:
        return repr(",".join(map(redact_url, split_list_argument(self))))


def _has_visible_credentials(value: object) -> bool:
    return not isinstance(value, _SecretText) and _has_credentials(value)


def mask_credentials(value: Any) -> object:
    """Return an equal value whose repr has no URL credentials: `value` itself if it has none."""
    if type(value) in (list, tuple) and any(map(_has_visible_credentials, value)):
        return type(value)(map(mask_credentials, value))
    return _SecretText(value) if _has_visible_credentials(value) else value
