"""The settings for fsspec. Any may be a credential, so no message quotes a value."""

import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from streampca.errors import OptionError

_FLAGS = {"true": True, "false": False}
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?")
_ALWAYS_TEXT = re.compile(r"key|secret|token|pass|user|name|profile|project|id$", re.IGNORECASE)
"""Settings that are text even where they happen to be all digits."""
SETTINGS_FORM = "NAME=VALUE, such as endpoint_url=https://host, anon=true or s3.profile=work"


class StorageOptions(dict[str, Any]):
    def __repr__(self) -> str:
        return f"<storage options: {', '.join(self)}>"


class _SecretSetting(str):
    def __repr__(self) -> str:
        return "<storage option>"


def mask_storage_options(value: object) -> object:
    """Return an equal value whose repr has no setting's value: `value` itself if it is masked."""
    if isinstance(value, StorageOptions | _SecretSetting):
        return value
    if isinstance(value, Mapping):
        return StorageOptions(value)
    if isinstance(value, list | tuple):
        items = list(map(mask_storage_options, value))
        if any(map(operator.is_not, items, value, strict=True)):
            return items if isinstance(value, list) else tuple(items)
    return _SecretSetting(value) if isinstance(value, str) else value


def parse_setting_value(name: str, text: str) -> object:
    """Return the value of the setting `name`, given its `text` in the shell or a config."""
    if _ALWAYS_TEXT.search(name):
        return text
    if _NUMBER.fullmatch(text):
        return float(text) if "." in text else int(text)
    return _FLAGS.get(text.lower(), text)


def _has_unsplit_setting(settings: Mapping[str, object]) -> bool:
    """Return True if a key holds its value, as YAML's {secret:VALUE} does without a space."""
    return any(
        _has_unsplit_setting(value)
        if isinstance(value, Mapping)
        else value is None and re.search(r"[=:\s]", str(name))
        for name, value in settings.items()
    )


def parse_storage_options(value: Mapping[str, object] | str | Sequence[str]) -> StorageOptions:
    """Parse a mapping, or NAME=VALUE alone or in a list. A dot in NAME nests the setting."""
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        if _has_unsplit_setting(value):
            raise OptionError(
                "storage_options has a key that contains =, : or a space, and has no value. "
                "In YAML, write NAME: VALUE, with a space after the colon."
            )
        return StorageOptions(value)
    return StorageOptions(
        parse_settings("storage_options", SETTINGS_FORM, value, parse_setting_value)
    )


def parse_settings(
    option: str, form: str, value: object, parse_value: Callable[[str, str], object]
) -> dict[str, object]:
    """Parse NAME=VALUE, alone or in a list, into a mapping that is nested at each dot in NAME."""
    settings: dict[str, object] = {}
    for setting in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(setting, str) or not re.match(r"\s*[\w-]+(\.[\w-]+)*\s*=", setting):
            raise OptionError(f"{option} must be a mapping, or {form}.")
        path, _, text = setting.partition("=")
        *groups, name = path.strip().split(".")
        parent: object = settings
        for group in groups:
            parent = parent.setdefault(group, {}) if isinstance(parent, dict) else None
        if not isinstance(parent, dict) or name in parent:
            raise OptionError(f"{option} names {path} twice. Keep one.")
        parent[name] = parse_value(name, text.strip() or text)
    return settings
