"""Validate a batch config file and convert it into jobs."""

import contextlib
import glob
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from streampca.cli.batch.document import QuotedText, Section, read_document
from streampca.cli.batch.expansion import (
    Expander,
    TooLargeError,
    Variables,
    format_repeat_label,
    has_references,
    may_list_object_store,
)
from streampca.cli.command_table import COMMANDS
from streampca.cli.commands.dispatch import RUNNERS, Command
from streampca.dataset.vectors.vector_files import split_reference
from streampca.errors import InputError, OptionError, redact_url
from streampca.options import COMMAND_OPTIONS, FIELDS, Options, format_suggestion, parse_option
from streampca.options.commands import validate_for_command
from streampca.options.credentials import format_value, redact_argument
from streampca.options.hints import explain_unsupported_option, suggest_equivalent_option
from streampca.options.read_options import parse_read_option
from streampca.options.storage_options import parse_setting_value
from streampca.options.values import parse_flag, parse_path, parse_vector, parse_vectors
from streampca.readers.filesystems.base import is_url
from streampca.writers.formats import list_suffixes
from streampca.writers.output_paths import is_writable_url

_OUTPUTS = ("out", "scores")
_OPTION_KEYS = [name for name, option in FIELDS.items() if option.commands & RUNNERS.keys()]
_JOB_KEYS = ("command", "model", "input", *(key for key in _OPTION_KEYS if key not in _OUTPUTS))
_CLUSTER_OPTIONS = {
    "scheduler": "scheduler",
    "workers": "threads",
    "threads_per_worker": "threads",
    "memory_limit": "memory",
}
"""For each key of the cluster section, the option whose parser it uses."""
_SETTING_PARSERS = {"storage_options": parse_setting_value, "read_options": parse_read_option}
_KEY_ALIASES = {"k": "n_components", "output": "out", "verb": "command", "run": "model"}
_MAX_ERROR_COUNT = 20
_MAX_PLOTTED_REPEAT_COUNT = 100  # plotting takes 100 times as long as a small fit

type ClusterConfig = dict[str, str | int]


@dataclass(frozen=True)
class Config:
    jobs: dict[str, Command]
    entry_names: dict[str, str]
    """For each job, the name of its entry in the file. The repeats of a `for_each` share it."""
    cluster: ClusterConfig | None


class _Defaults(NamedTuple):
    values: dict[str, Any]
    pending: Section
    """The defaults that contain ${NAME} references, which are expanded for each job."""


def _convert_list(items: list[Any]) -> list[object]:
    """Return `items` as integers, floats or booleans if all convert, and otherwise as labels."""
    if any(isinstance(item, QuotedText) for item in items):
        return list(map(str, items))
    for convert in (int, float, parse_flag):
        with contextlib.suppress(ValueError, TypeError, KeyError):
            return [convert(item) for item in items]
    return items


def _convert_settings(name: str, value: object, parse_text: Callable[[str, str], object]) -> object:
    """Return `value` with `parse_text(key, text)` applied to each unquoted scalar in it."""
    if isinstance(value, Section):
        return {key: _convert_settings(key, item, parse_text) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_settings(name, item, parse_text) for item in value]
    if isinstance(value, QuotedText):
        return str(value)
    return parse_text(name, value) if isinstance(value, str) else value


class _ConfigParser:
    def __init__(self, path: str) -> None:
        self.directory, self.errors = os.path.dirname(path), list[tuple[int, str]]()
        self.expander = Expander(self.directory)
        self._job_by_output: dict[str, str] = {}
        """For each normalized output path, the name of the job that writes it."""

    def add_error(self, section: Section, key: str, context: str, message: object) -> None:
        self.errors.append((section.lines.get(key, section.line), f"{context}: {message}"))

    def parse_section(
        self, value: object, context: str, valid_keys: Sequence[str], line: int
    ) -> Section:
        if not isinstance(value, Section):
            if value is not None:
                self.errors.append((line, f"{context}: it must be a set of `key: value` lines."))
            return Section(line)
        self.errors += [
            (key_line, f"{context}: {redact_argument(key)} is given twice. Keep one.")
            for key, key_line in value.duplicate_keys
        ]
        for key in value.keys() - set(valid_keys):
            alias = _KEY_ALIASES.get(key, key)
            hint = (
                "Put a space after the colon."
                if ":" in key
                else format_suggestion(alias, valid_keys)
            )
            message = (
                f"unknown key {redact_argument(key)}. {suggest_equivalent_option(key) or hint}"
            )
            self.add_error(value, key, context, message)
        return value

    def resolve_path(self, value: object, *, pattern: bool = False) -> str:
        if not isinstance(value, str) or not value.strip():
            raise OptionError(f"{format_value(value)} is not a path.")
        if is_url(text := value.strip()):
            return text
        literal_path = os.path.join(self.directory, text := os.path.expanduser(text))
        if pattern and glob.has_magic(text) and not os.path.exists(literal_path):
            return os.path.join(glob.escape(self.directory), text)
        return literal_path

    def resolve_vector(self, value: object) -> object:
        """Resolve the path in a PATH:NAME vector relative to the config's directory."""
        if isinstance(value, str) and (reference := split_reference(value)):
            return ":".join(filter(None, [self.resolve_path(reference[0]), reference[1]]))
        return value

    def parse_value(self, key: str, value: Any) -> Any:
        if key == "input":
            if not (items := value if isinstance(value, list) else [value]):
                raise OptionError("input lists no file.")
            return [self.resolve_path(item, pattern=True) for item in items]
        parser = FIELDS[key].parse if key in FIELDS else None
        if key in ("model", "out") or parser is parse_path:
            return self.resolve_path(value)
        if key == "command":
            if (command := str(value).strip().lower()) not in RUNNERS:
                hint = format_suggestion(command, RUNNERS)
                raise OptionError(f"command cannot be {format_value(value)}. {hint}")
            return command
        if parser is parse_vector and isinstance(value, list):
            value = _convert_list(value)
        if key == "select" and isinstance(value, Section) and value.duplicate_keys:
            raise OptionError(f"select names {value.duplicate_keys[0][0]} twice. Give one list.")
        if key in _SETTING_PARSERS and isinstance(value, Section):
            value = _convert_settings(key, value, _SETTING_PARSERS[key])
        value = parse_option(key, value)
        if parser is parse_vector:
            return self.resolve_vector(value)
        if parser is parse_vectors:
            return tuple(map(self.resolve_vector, value))
        is_scheduler_file = key == "scheduler" and value != "threads" and ":" not in value
        return self.resolve_path(value) if is_scheduler_file else value

    def parse_values(self, section: Section, context: str, keys: Sequence[str]) -> dict[str, Any]:
        values = {}
        for key in (key for key in keys if key in section):
            try:
                values[key] = None if section[key] is None else self.parse_value(key, section[key])
            except OptionError as error:
                self.add_error(section, key, context, error)
        return values

    def _expand_section(self, section: Section, context: str, variables: Variables) -> Section:
        """Return `section` with its references expanded. A key whose value fails is omitted."""
        expanded = section.select_keys(section.keys() & {"for_each"})
        for key in (key for key in section if key != "for_each"):
            try:
                expanded[key] = self.expander.expand_references(section[key], variables)
            except OptionError as error:
                self.add_error(section, key, context, error)
        return expanded

    def _resolve_storage_options(self, section: Section, defaults: _Defaults) -> Any:
        """Return the storage_options with which the job's `for_each` lists an object store."""
        if not (settings := (defaults.pending | section).get("storage_options")):
            return defaults.values.get("storage_options")
        return self.parse_value("storage_options", self.expander.expand_references(settings, {}))

    def parse_jobs(
        self, entry: object, job_number: int, line: int, defaults: _Defaults
    ) -> Iterator[tuple[str, str, Command | None]]:
        """Yield (entry name, job name, command or None on an error) for each repeat of `entry`."""
        raw_name = entry.get("name") if isinstance(entry, Section) else None
        entry_name = raw_name.strip() if isinstance(raw_name, str) else str(job_number)
        error_count = len(self.errors)
        valid_keys = ("name", "for_each", *_OUTPUTS, *_JOB_KEYS)
        section = self.parse_section(entry, context := f"job {entry_name}", valid_keys, line)
        try:
            is_remote = may_list_object_store(for_each := section.get("for_each"))
            settings = self._resolve_storage_options(section, defaults) if is_remote else None
            combinations = self.expander.list_combinations(for_each, settings)
        except TooLargeError:
            raise
        except InputError as error:
            self.add_error(section, "for_each", context, error)
            return
        if len(combinations) > _MAX_PLOTTED_REPEAT_COUNT:
            defaults = defaults._replace(values={"plots": False} | defaults.values)
        for repeat, variables in enumerate(combinations, 1):
            expanded = self._expand_section(section, context, variables)
            name = redact_url(str(expanded.get("name") or entry_name).strip())
            if variables and name == entry_name:
                name += format_repeat_label(variables, repeat)
            job = None
            if len(expanded) == len(section):
                job = self.parse_job(expanded, context, defaults, variables)
            else:  # an expansion failed, but the other keys may have errors too
                self.parse_values(expanded, context, (*_OUTPUTS, *_JOB_KEYS))
            yield entry_name, name, job if len(self.errors) == error_count else None
            if len(self.errors) > error_count:  # the other repeats have the same errors
                return

    def parse_job(
        self, section: Section, context: str, defaults: _Defaults, variables: Variables
    ) -> Command | None:
        """Return the job, or None on an error."""
        error_count = len(self.errors)
        job_values = self.parse_values(section, context, (*_OUTPUTS, *_JOB_KEYS))
        if "command" in section and "command" not in job_values:
            return None

        def inherit_defaults(keys: Iterable[str]) -> dict[str, Any]:
            """Return the defaults for `keys`. Only the references in those are expanded."""
            keys = [key for key in keys if key not in section]
            expanded = self._expand_section(defaults.pending.select_keys(keys), context, variables)
            literal_values = {key: defaults.values[key] for key in keys if key in defaults.values}
            return literal_values | self.parse_values(expanded, context, keys)

        command = job_values.get("command") or inherit_defaults(["command"]).get("command") or "fit"
        allowed = ("command", *COMMANDS[command].path_keys, *COMMAND_OPTIONS[command])
        for key in job_values.keys() - set(allowed):
            reason = explain_unsupported_option(key) or "Check the command."
            self.add_error(section, key, context, f"{command} has no option {key}. {reason}")
        # A default n_components applies only to fit. Other commands use all of the model's.
        default_keys = (key for key in allowed[1:] if key != "n_components" or command == "fit")
        values: dict[str, Any] = {"progress": True, **inherit_defaults(default_keys), **job_values}
        values = {key: values[key] for key in allowed if values.get(key) is not None}
        has_output = not values.keys().isdisjoint(_OUTPUTS)
        if job_values.get("overwrite") and command == "evaluate" and not has_output:
            message = "overwrite has nothing to replace. Give out."
            self.add_error(section, "overwrite", context, message)
        for key in COMMANDS[command].path_keys:
            is_optional = (key, command) == ("out", "evaluate")
            if key not in values and section.get(key) is None and not is_optional:
                self.add_error(section, key, context, f"{command} needs {key}.")
        for key in ("out", "scores") if COMMANDS[command].writes_file else ("scores",):
            suffixes = list_suffixes(command if key == "out" else "transform")
            if key in values and Path(values[key]).suffix.lower() not in suffixes:
                self.add_error(section, key, context, f"{key} must end in {', '.join(suffixes)}.")
        if len(self.errors) > error_count:
            return None
        try:
            option_values = {key: values[key] for key in values if key in COMMAND_OPTIONS[command]}
            options = validate_for_command(command, Options(**option_values))
        except OptionError as error:  # two options conflict
            self.errors.append((section.line, f"{context}: {error}"))
            return None
        inputs, model = values.get("input", ()), values.get("model", "")
        return Command(command, inputs, options, model, values.get("out"), skip_finished=True)

    def parse_cluster(self, value: object, line: int) -> ClusterConfig:
        section, values = self.parse_section(value, "cluster", list(_CLUSTER_OPTIONS), line), {}
        section = self._expand_section(section, "cluster", {})
        for key in section.keys() & _CLUSTER_OPTIONS:
            try:
                values[key] = self.parse_value(_CLUSTER_OPTIONS[key], section[key])
            except OptionError as error:
                message = str(error).replace(_CLUSTER_OPTIONS[key], key, 1)
                self.add_error(section, key, "cluster", message)
        if "scheduler" in section and len(section) > 1:
            message = "give either a scheduler to attach to, or workers to start."
            self.add_error(section, "scheduler", "cluster", message)
        return values

    def parse_config(self, document: object) -> Config:
        root = self.parse_section(document, "the file", ("defaults", "cluster", "jobs"), 1)
        defaults = self.parse_defaults(root.get("defaults"), root.lines.get("defaults", 1))
        if not isinstance(entries := root.get("jobs"), list) or not entries:
            message = "jobs must be a list, with a `- ` before each job."
            self.add_error(root, "jobs", "the file", message)
            entries = []
        jobs: dict[str, Command | None] = {}
        entry_names: dict[str, str] = {}
        for job_number, entry in enumerate(entries, 1):
            line = getattr(entry, "line", root.lines["jobs"])
            for entry_name, name, job in self.parse_jobs(entry, job_number, line, defaults):
                if name in jobs:
                    self.errors.append((line, f"job {name}: another job has that name."))
                if job:
                    self._validate_outputs(name, job, line, is_repeat=name != entry_name)
                jobs[name], entry_names[name] = job, entry_name
        cluster = None
        if root.get("cluster") is not None:
            cluster = self.parse_cluster(root["cluster"], root.lines["cluster"])
        return Config({name: job for name, job in jobs.items() if job}, entry_names, cluster)

    def parse_defaults(self, value: object, line: int) -> _Defaults:
        section = self.parse_section(value, "defaults", _JOB_KEYS, line)
        pending = section.select_keys(
            key for key, value in section.items() if has_references(value)
        )
        literal_keys = [key for key in _JOB_KEYS if key not in pending]
        return _Defaults(self.parse_values(section, "defaults", literal_keys), pending)

    def _validate_outputs(self, name: str, job: Command, line: int, *, is_repeat: bool) -> None:
        for key, path in (("out", job.out), ("scores", job.options.scores)):
            if not path:
                continue
            canonical_path = path.rstrip("/") if is_url(path) else os.path.realpath(path)
            if not is_writable_url(path):
                message = (
                    f"{key} must be on a disk, or in a store such as s3://bucket/name, with no "
                    "doubled / in it."
                )
            elif (other_name := self._job_by_output.setdefault(canonical_path, name)) != name:
                hint = " Put each key of for_each in it, as ${NAME}." if is_repeat else ""
                message = f"job {other_name} has the same {key}.{hint}"
            else:
                continue
            self.errors.append((line, f"job {name}: {message}"))


def read_config(path: str) -> Config:
    parser = _ConfigParser(path)
    try:
        config = parser.parse_config(read_document(path))
    except TooLargeError as error:
        raise InputError(f"Cannot use {path}. {error} Split it into several.") from None
    if parser.errors:
        errors = sorted(parser.errors)[:_MAX_ERROR_COUNT]
        lines = [f"  line {line}, {message}" for line, message in errors]
        if "\xa0".encode() in Path(path).read_bytes():
            lines.append("It has no-break spaces, as text from a web page does. Retype them.")
        raise InputError("\n".join([f"Nothing was run, because of what is in {path}:", *lines]))
    return config
