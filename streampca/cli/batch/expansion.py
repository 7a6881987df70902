"""Expand `${NAME}` and `for_each`, which repeat a config's job over lists and files.

Expansion works on the parsed document, so a value is never parsed as YAML or expanded again.
"""

import glob
import itertools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from streampca.cli.batch.document import Section
from streampca.errors import InputError, OptionError, redact_url
from streampca.options import format_suggestion
from streampca.options.credentials import redact_argument
from streampca.options.storage_options import StorageOptions
from streampca.readers.filesystems.base import is_url
from streampca.readers.filesystems.locations import locate
from streampca.readers.patterns import match_pattern

MAX_JOB_COUNT = 10_000
MAX_CHARACTER_COUNT = 50_000_000
_ITEM_OVERHEAD = 10  # added to the character count for each value
_REFERENCE = re.compile(r"\$(\$?)\{([^{}]*)(\}?)")
_NAME = re.compile(r"[A-Za-z_]\w*")


class TooLargeError(InputError):
    """A config expands past a limit."""


@dataclass(frozen=True)
class _File:
    """A file that matches a pattern. In a URL, `prefix` and `suffix` surround its path."""

    path: str
    prefix: str = ""
    suffix: str = ""

    def __str__(self) -> str:
        return self.prefix + self.path + self.suffix

    def get_attributes(self) -> dict[str, str]:
        path = PurePosixPath(self.path)
        parent = self.prefix + os.path.dirname(self.path) + self.suffix
        return {"name": path.name, "stem": path.stem, "parent": parent or "."}


def _list_remote_files(url: str, storage_options: StorageOptions | None) -> list[_File]:
    """Return the matches of `url`, with its host, user and archive, which a listing omits."""
    matches = match_pattern(url, storage_options)
    prefix, path, suffix = url.partition(locate(url, storage_options).path)
    return [_File(each.path, prefix, suffix) if path else _File(each.name) for each in matches]


type Variables = dict[str, object]


def may_list_object_store(for_each: object) -> bool:
    """Return True if a value of `for_each` may be a URL pattern."""
    values = for_each.values() if isinstance(for_each, Section) else ()
    return any(isinstance(v, str) and (is_url(v) or has_references(v)) for v in values)


def has_references(value: object) -> bool:
    if isinstance(value, Section):
        return any(map(has_references, (*value, *value.values())))
    if isinstance(value, list):
        return any(map(has_references, value))
    return isinstance(value, str) and "${" in value


def _resolve_reference(reference: str, variables: Variables) -> object:
    name, dot, attribute = reference.strip().partition(".")
    if not _NAME.fullmatch(name):
        raise OptionError("${…} names no variable. Write $${ for a plain ${.")
    if name not in variables:
        if dot or not os.environ.get(name):
            state = "is empty" if not dot and name in os.environ else "is not set"
            keys = f" ({', '.join(variables)})" if variables else ""
            raise OptionError(
                f"${{{reference}}} {state}. Set it in the environment, or make it a key of the "
                f"job's for_each{keys}."
            )
        return os.environ[name]
    value = variables[name]
    if not dot:
        return str(value) if isinstance(value, _File) else value
    attributes = value.get_attributes() if isinstance(value, _File) else value
    if not isinstance(attributes, dict):
        raise OptionError(f"{name} is neither a file nor a mapping, so it has no {attribute}.")
    if attribute not in attributes:
        raise OptionError(f"{name} has no {attribute}. {format_suggestion(attribute, attributes)}")
    return attributes[attribute]


class Expander:
    """Expands one config, and limits its total job count and character count."""

    def __init__(self, directory: str) -> None:
        self._directory, self._character_count, self._job_count = directory, 0, 0

    def _count_characters(self, text: str = "") -> str:
        self._character_count += len(text) + _ITEM_OVERHEAD
        if self._character_count > MAX_CHARACTER_COUNT:
            raise TooLargeError(f"It expands to more than {MAX_CHARACTER_COUNT:,} characters.")
        return text

    def _expand_match(self, match: re.Match[str], variables: Variables) -> str:
        escaped, reference, closed = match.groups()
        if escaped:
            return match[0][1:]
        if not closed:
            raise OptionError("${… lacks its }. Write $${ for a plain ${.")
        if not isinstance(value := _resolve_reference(reference, variables), str):
            raise OptionError(
                f"{match[0]} is not text here, so it must be a whole value by itself."
            )
        return self._count_characters(value)

    def expand_references(self, value: object, variables: Variables | None) -> object:
        """Return a copy of `value` with its references expanded, unless `variables` is None."""
        self._count_characters(value if isinstance(value, str) else "")
        if isinstance(value, list):
            return [self.expand_references(item, variables) for item in value]
        if isinstance(value, Section):
            copy = value.select_keys(())
            for key, item in value.items():
                expanded_key = str(self.expand_references(key, variables))
                copy[expanded_key] = self.expand_references(item, variables)
            return copy
        if variables is None or not isinstance(value, str):
            return value
        if (match := _REFERENCE.fullmatch(value)) and not match[1] and match[3]:
            return self.expand_references(_resolve_reference(match[2], variables), None)
        return type(value)(
            _REFERENCE.sub(lambda match: self._expand_match(match, variables), value)
        )

    def _list_files(
        self, key: str, pattern: str, storage_options: StorageOptions | None
    ) -> list[_File]:
        if not glob.has_magic(pattern):
            raise OptionError(
                f"for_each's {key} must be a list, such as [{redact_argument(pattern)}], or a "
                "pattern of files."
            )
        if is_url(pattern):
            return _list_remote_files(pattern, storage_options)
        pattern = os.path.expanduser(pattern)
        matches = match_pattern(os.path.join(glob.escape(self._directory), pattern), None)
        if os.path.isabs(pattern):
            return [_File(each.path) for each in matches]
        return [_File(os.path.relpath(each.path, self._directory or ".")) for each in matches]

    def _list_values(
        self, key: str, value: object, storage_options: StorageOptions | None
    ) -> Sequence[object]:
        if not _NAME.fullmatch(key):
            raise OptionError(f"for_each's key {key} must be letters, digits and underscores.")
        value = self.expand_references(value, {})
        if isinstance(value, str):
            return self._list_files(key, value, storage_options)
        if not isinstance(value, list) or not value:
            raise OptionError(f"for_each's {key} must be a list of values, or a pattern of files.")
        return value

    def list_combinations(
        self, for_each: object, storage_options: StorageOptions | None
    ) -> list[Variables]:
        """Return the variables of each combination in `for_each`. The last key varies fastest."""
        if for_each is not None and not isinstance(for_each, Section):
            raise OptionError("for_each needs a name for its values, as in `k: [5, 10]`.")
        if for_each and for_each.duplicate_keys:
            raise OptionError(
                f"for_each names {for_each.duplicate_keys[0][0]} twice. Give one list."
            )
        lists = {k: self._list_values(k, v, storage_options) for k, v in (for_each or {}).items()}
        self._job_count += math.prod(map(len, lists.values()))
        if self._job_count > MAX_JOB_COUNT:
            raise TooLargeError(
                f"It has {self._job_count:,} jobs or more, and the limit is {MAX_JOB_COUNT:,}."
            )
        return [dict(zip(lists, each, strict=True)) for each in itertools.product(*lists.values())]


def format_repeat_label(variables: Variables, number: int) -> str:
    """Return the name suffix of one repeat of a job: its `variables`, or else its `number`."""
    values = [str(value) if isinstance(value, _File) else value for value in variables.values()]
    # A name is printed, so it must not contain a URL's password or signature.
    if not all(isinstance(value, str) and value == redact_url(value) for value in values):
        return f"[{number}]"
    pairs = zip(variables, values, strict=True)
    return f"[{','.join(f'{key}={value}' for key, value in pairs)}]"
