"""The shell's arguments and help. It imports no heavy library, so that `--help` is instant."""

import argparse
import glob
import itertools
import os
import re
from collections.abc import Iterable
from typing import Any, NoReturn

import streampca
from streampca.cli.command_table import COMMANDS
from streampca.errors import OptionError
from streampca.options import COMMAND_OPTIONS, FIELDS, format_suggestion, hints, spelling
from streampca.options.credentials import redact_argument, split_list_argument

_GROUP_TITLES = {
    "data": "data options", "model": "model options", "solver": "solver options",
    **dict.fromkeys(("run", "resume", "replace", "finish"), "run options"),
    **dict.fromkeys(("output", "scores"), "output options"),
}  # fmt: skip


class _Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, usage: str, description: str, examples: Iterable[str]) -> None:
        super().__init__(
            prog,
            f"{prog} {usage}",
            description,
            "\n  streampca ".join(["examples:", *examples]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"(?s)ignored explicit argument .*", "takes no value", message)
        raise OptionError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")


class _JoinAction(argparse.Action):
    """Collect the comma-separated values of every use of a flag."""

    def __call__(self, _: object, namespace: object, value: Any, flag: str | None = None) -> None:
        previous = getattr(namespace, self.dest) or []
        setattr(namespace, self.dest, [*previous, *split_list_argument(value)])


class _StoreOnceAction(argparse.Action):
    """Reject a second value, for a flag whose values users may expect to accumulate."""

    def __call__(self, _: object, namespace: object, value: Any, flag: str | None = None) -> None:
        if (previous := getattr(namespace, self.dest)) not in (None, value):
            values = " and ".join(map(redact_argument, [previous, value]))
            raise OptionError(f"{flag} takes one value, but has {values}. Choose one.")
        setattr(namespace, self.dest, value)


_REPEAT_ACTIONS: dict[str, str | type[argparse.Action]] = {
    "replace": "store", "append": "append", "join": _JoinAction, "error": _StoreOnceAction,
}  # fmt: skip


def _add_option(group: argparse._ArgumentGroup, name: str, command: str) -> None:
    declaration, flags = FIELDS[name], [spelling.format_flag(name)]
    help_text, metavar = declaration.help, name.rpartition("_")[2].upper()
    if isinstance(declaration.default, bool):
        if declaration.default or name == "progress":
            help_text += " (default: yes)"
        group.add_argument(*flags, action=argparse.BooleanOptionalAction, help=help_text)
        return
    if name == "n_components":
        flags, metavar = ["-k", *flags], "M"
        if COMMANDS[command].takes_model:
            help_text = "how many of the model's components to use"
    help_text += f": {declaration.form}"
    if declaration.default is not None:
        help_text += f" (default: {declaration.default})"
    if declaration.on_repeat == "append":
        help_text, metavar = f"{help_text}. Repeat it for more", "NAME=VALUE"
    action = _REPEAT_ACTIONS[declaration.on_repeat]
    group.add_argument(*flags, action=action, metavar=metavar, help=help_text)


def _create_parser(command: str) -> _Parser:
    spec = COMMANDS[command]
    usage = ["RUN"] * spec.takes_model + ["INPUT..."] * spec.takes_input
    if spec.output_help and command != "evaluate":
        usage.append("--out PATH")
    parser = _Parser(
        f"streampca {command}",
        f"{'CONFIG' if command == 'run' else ' '.join(usage)} [options]",
        f"{spec.description[0].upper()}{spec.description[1:]}.",
        (f"{command} {example}" for example in spec.examples),
    )
    add_argument = parser.add_argument
    if command == "run":
        add_argument("config", metavar="CONFIG", help="a YAML file")
        add_argument(
            "--job", action="append", metavar="NAME", help="run only this job; may be repeated"
        )
        add_argument("--dry-run", action="store_true", help="print each plan, and run nothing")
    if spec.takes_model:
        add_argument("model", metavar="RUN", help="a run directory, or a saved model")
    if spec.takes_input:
        add_argument(
            "inputs", metavar="INPUT", nargs="+", help="files, patterns or URLs, read as one matrix"
        )
    if spec.output_help:
        add_argument(
            "-o", "--out", metavar="PATH", required=spec.writes_file, help=spec.output_help
        )
    groups = {
        title: parser.add_argument_group(title) for title in dict.fromkeys(_GROUP_TITLES.values())
    }
    for name in COMMAND_OPTIONS.get(command, ()):
        _add_option(groups[_GROUP_TITLES[FIELDS[name].group]], name, command)
    add_argument("--json", action="store_true", help="print the summary as JSON, and nothing else")
    return parser


def _require_no_stray_settings(arguments: list[str], parsed: argparse.Namespace) -> None:
    """Reject a NAME=VALUE that was parsed as a path, since a later error would print its value."""
    paths = {getattr(parsed, "model", ""), *getattr(parsed, "inputs", ())}
    for previous, argument in itertools.pairwise(arguments):
        is_value = previous.endswith("=")
        is_setting = is_value or re.match(r"[^/]*=", argument)
        if argument not in paths or not is_setting or "://" in redact_argument(argument):
            continue
        if not os.path.exists(argument) and not glob.glob(argument, recursive=True):
            name = f"The argument after {previous}" if is_value else argument
            raise OptionError(
                f"{redact_argument(name)} matches no file. If it is a setting, give each "
                "NAME=VALUE its own --storage-options or --select, with no space around the =."
            )


def parse_arguments(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    """Return the command's name and its parsed arguments, or raise OptionError."""
    if not arguments or arguments[0] not in COMMANDS:
        listing = "\n".join(f"  {name:12} {spec.description}" for name, spec in COMMANDS.items())
        parser = _Parser(
            "streampca",
            "COMMAND ...",
            f"PCA of arrays larger than memory.\n\ncommands:\n{listing}",
            (f"{name} {COMMANDS[name].examples[0]}" for name in ("inspect", "fit", "transform")),
        )
        version = f"streampca {streampca.__version__}"
        parser.add_argument("--version", action="version", version=version)
        parser.parse_known_args(arguments or ["--help"])
        name = redact_argument(arguments[0])
        raise OptionError(f"{name} is not a command. {format_suggestion(name, COMMANDS)}")
    command, parser = arguments[0], _create_parser(arguments[0])
    parsed, unknown = parser.parse_known_intermixed_args(arguments[1:])
    if unknown:
        argument = next((each for each in unknown if each.startswith("-")), unknown[0])
        argument = redact_argument(argument).partition("=")[0]
        name = argument.lstrip("-").replace("-", "_")
        hint = None if command == "run" else hints.explain_invalid_option(name)
        hint = hint or format_suggestion(argument, re.findall(r"--[\w-]+", parser.format_help()))
        raise OptionError(f"{command} does not take {argument}. {hint}")
    _require_no_stray_settings(arguments, parsed)
    return command, parsed
