"""Read a YAML file into lists, dicts and text, so that each option's parser interprets its text.

A loader's type inference would turn `10:20` into 620, or a dataset named `010` into 10.
"""

import itertools
import os
import re
from collections.abc import Iterable, Iterator

from ruamel.yaml import YAML, YAMLError, resolver, tag
from ruamel.yaml.nodes import Node, ScalarNode, SequenceNode

from streampca.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_ITEM_COUNT = 200_000
_NULLS = ("", "~", "null", "Null", "NULL")
_VERBATIM_KEY_OPTIONS = ("select", "storage_options")
"""The options whose keys are names in the data or in fsspec, and so keep their hyphens."""
_UNTAGGED = "?"
_TAGS = (_UNTAGGED, ":str", ":int", ":float", ":bool")
_DEPTH_MESSAGE = f"it is nested more than {MAX_DEPTH} deep"
_HINTS = {
    "'\\t'": "Indent with spaces, not tabs.",
    "mapping values are not allowed": "Put a value that ends in a colon in quotes.",
    "escape": "Put text with backslashes in single quotes.",
    "but got '{'": "Inside [ ] or { }, put a value that holds ${NAME} in quotes.",
    "undefined alias": "Put a pattern that starts with * in quotes.",
}


class QuotedText(str):
    """A quoted scalar, which is never converted to a number."""


class Section(dict[str, object]):
    """A YAML mapping, with the line number of each key and its duplicate keys."""

    def __init__(self, line: int = 0) -> None:
        super().__init__()
        self.line = line
        self.lines: dict[str, int] = {}
        self.duplicate_keys: list[tuple[str, int]] = []

    def select_keys(self, keys: Iterable[str]) -> Section:
        """Return a copy with only the entries for `keys`."""
        copy = Section(self.line)
        copy.lines, copy.duplicate_keys = self.lines, self.duplicate_keys
        copy.update({key: self[key] for key in keys if key in self})
        return copy


class _UntypedResolver(resolver.VersionedResolver):  # type: ignore[misc]
    def resolve(self, *_: object) -> object:
        return tag.Tag(suffix=_UNTAGGED)


def _convert_node(
    node: Node, counter: Iterator[int], depth: int = 0, *, keeps_hyphens: bool = False
) -> object:
    """Return the value of `node`. `counter` limits the nodes, which aliases can multiply."""
    line = node.start_mark.line + 1
    if next(counter) >= MAX_ITEM_COUNT:
        raise ValueError(f"line {line}: it expands to more than {MAX_ITEM_COUNT:,} items")
    if not str(node.tag).endswith(_TAGS):
        raise ValueError(
            f"line {line}: tags are not supported. Put a value that starts with ! in quotes"
        )
    if isinstance(node, ScalarNode):
        if node.style or str(node.tag).endswith(":str"):
            return QuotedText(node.value)
        return None if node.value in _NULLS else str(node.value)
    if depth > MAX_DEPTH:
        raise ValueError(f"line {line}: {_DEPTH_MESSAGE}")
    if isinstance(node, SequenceNode):
        return [_convert_node(item, counter, depth + 1) for item in node.value]
    return _convert_mapping(node, counter, depth + 1, keeps_hyphens=keeps_hyphens)


def _convert_mapping(
    node: Node, counter: Iterator[int], depth: int, *, keeps_hyphens: bool
) -> Section:
    """Return a mapping's Section. Hyphens in keys become underscores, unless `keeps_hyphens`."""
    section, bases = Section(node.start_mark.line + 1), list[object]()
    for key_node, value_node in node.value:
        key = str(_convert_node(key_node, counter, depth)).strip()
        key = key if keeps_hyphens else key.replace("-", "_")
        value = _convert_node(
            value_node, counter, depth, keeps_hyphens=keeps_hyphens or key in _VERBATIM_KEY_OPTIONS
        )
        line = key_node.start_mark.line + 1
        if key == "<<":
            bases += value if isinstance(value, list) else [value]
            continue
        if key in section:
            section.duplicate_keys.append((key, line))
        section[key], section.lines[key] = value, line
    for base in bases:
        if not isinstance(base, Section):
            raise ValueError(f"line {section.line}: << takes a mapping")
        for key in base.keys() - section.keys():
            section[key], section.lines[key] = base[key], base.lines[key]
    return section


def read_document(path: str) -> object:
    """Return the one YAML document in the file `path`, or raise InputError."""
    try:
        if os.path.getsize(path) > MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
        yaml, counter = YAML(typ="safe", pure=True), itertools.count()
        yaml.Resolver = _UntypedResolver
        yaml.composer.warn_double_anchors = False  # YAML lets a later anchor replace an earlier
        with open(path, "rb") as file:
            documents = [_convert_node(node, counter) for node in yaml.compose_all(file)]
    except AssertionError:  # ruamel asserts that the version is supported
        raise InputError(f"{path} names a YAML version after 1.2. Remove its %YAML line.") from None
    except RecursionError:
        raise InputError(f"Cannot use {path}: {_DEPTH_MESSAGE}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        if mark is None:
            raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        # An unquoted secret that starts with * or ! is parsed as an alias or a tag handle.
        problem = re.sub(r"(undefined alias|tag handle) .*", r"\1", str(problem))
        hint = "".join(f" {hint}" for substring, hint in _HINTS.items() if substring in problem)
        raise InputError(
            f"{path} is not valid YAML: line {mark.line + 1}, column {mark.column + 1}: "
            f"{problem}.{hint}"
        ) from None
    except ValueError as error:
        raise InputError(f"Cannot use {path}: {error}.") from None
    if len(documents := [document for document in documents if document is not None]) > 1:
        raise InputError(f"{path} holds {len(documents)} YAML documents. Put all the jobs in one.")
    return documents[0] if documents else None
