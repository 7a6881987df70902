"""Run a command, print its result, and turn failures into one message and an exit status."""

import argparse
import gc
import json
import os
import signal
import sys
from typing import TYPE_CHECKING, NoReturn, TextIO

from streampca.cli.command_table import COMMANDS
from streampca.cli.parser import parse_arguments
from streampca.errors import OptionError, StreamPCAError, redact, redact_url
from streampca.options import COMMAND_OPTIONS, parse_options, spelling
from streampca.options.spelling import format_count

if TYPE_CHECKING:
    from streampca.cli.commands.run_directory import Summary


def _format_summary(summary: Summary, out: str | None) -> list[str]:
    from streampca.basics import format_bytes
    from streampca.evaluation.result import format_evaluation, format_notes
    from streampca.model.text import format_model

    command, lines = summary["command"], []
    if counted := summary.get("already_counted"):
        names = [*counted[:5], "…"] if len(counted) > 5 else counted
        lines += [f"Already counted: {', '.join(names)}.", ""]
        if summary.get("skipped"):
            return [lines[0], "Nothing is new, so the run is unchanged."]
    if summary.get("only_scores"):
        return [f"{out} was finished already. Wrote the scores to {summary['scores']}."]
    if command in ("fit", "update"):
        lines += [*format_model(summary), ""]
    if summary.get("evaluation"):
        lines += [*format_evaluation(summary["evaluation"]), ""]
    if COMMANDS[command].writes_file:
        lines += format_notes(summary["notes"])
    lines.append(
        f"Took {sum(summary['timings'].values()):.2f} s and {format_bytes(summary['peak_memory'])} "
        "of memory."
    )
    if summary.get("scores"):
        lines.append(f"Wrote the scores to {summary['scores']}.")
    if command == "export":
        lines.append(f"Wrote {format_count(summary['n_components'], 'component')} to {out}.")
    elif COMMANDS[command].writes_file:
        lines.append(f"Wrote {format_count(summary['n_samples'], 'sample')} to {out}.")
    elif out and command == "evaluate":
        lines.append(f"Saved in {out}.")
    elif out:
        lines.append(f"Saved in {out}. Open {os.path.join(out, 'report.html')} to see it.")
    elif command == "fit":
        saved = "Nothing else" if summary.get("scores") else "Nothing"
        lines.append(f"{saved} was saved: --out keeps the model.")
    return lines


def _resume_garbage_collection() -> None:
    """Enable the collector that `run` disabled for the imports. It then skips their objects."""
    if not gc.isenabled():
        gc.freeze()
        gc.enable()


def _execute(command: str, arguments: argparse.Namespace) -> tuple[object, list[str], int]:
    """Run `command`. Return its result in JSON form and as lines of text, and the exit status."""
    if command == "run":
        from streampca.cli.batch.runner import run_config

        _resume_garbage_collection()
        with spelling.use_interface("config"):
            return run_config(arguments.config, arguments.job, dry=arguments.dry_run)
    values = {name: getattr(arguments, name) for name in COMMAND_OPTIONS[command]}
    if "progress" in values:
        values["progress"] = values["progress"] is not False
    options = parse_options(command, values)
    if command == "inspect":
        from streampca.cli.commands.inspection import format_inspection, inspect_inputs

        _resume_garbage_collection()
        inspection = inspect_inputs(arguments.inputs, options)
        is_usable = inspection["arrays"] or not all(c["problem"] for c in inspection["choices"])
        return inspection, format_inspection(inspection), 0 if is_usable else 2
    from streampca.cli.commands.dispatch import RUNNERS, Command, describe_accuracy_failure

    _resume_garbage_collection()
    inputs, model = getattr(arguments, "inputs", ()), getattr(arguments, "model", "")
    job = Command(command, inputs, options, model, getattr(arguments, "out", None))
    if options.overwrite and job.out is None and options.scores is None:
        raise OptionError("--overwrite has nothing to replace. Give --out too.")
    summary = RUNNERS[command](job)
    if failure := describe_accuracy_failure(summary):
        _print_escaped(f"streampca: {failure}", sys.stderr)
    out = job.model if command == "update" else job.out
    return summary, _format_summary(summary, out and redact_url(out)), 1 if failure else 0


def _print_escaped(text: str, stream: TextIO) -> None:
    """Print `text` with control characters escaped, since it may contain names from files."""
    escaped = "".join(
        char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text
    )
    print(escaped, file=stream, flush=True)


def main(arguments: list[str]) -> int:
    """Run the command line `arguments`, and return the exit status."""
    try:
        with spelling.use_interface("shell"):
            command, parsed = parse_arguments(arguments)
            result, lines, status = _execute(command, parsed)
        _print_escaped(
            json.dumps(result, indent=1) if parsed.json else "\n".join(lines), sys.stdout
        )
    except StreamPCAError as error:
        _print_escaped(f"streampca: {error}", sys.stderr)
        return error.exit_status
    except MemoryError:
        _print_escaped(
            "streampca: The machine ran out of memory. Give a smaller --memory.", sys.stderr
        )
        return 1
    except KeyboardInterrupt as interrupt:
        _print_escaped(
            "streampca: Stopped. With an output or a checkpoint, the same command continues.",
            sys.stderr,
        )
        return 128 + int(interrupt.args[0] if interrupt.args else signal.SIGINT)
    return status


def _raise_interrupt(signal_number: int, frame: object) -> NoReturn:
    raise KeyboardInterrupt(signal_number)


def run() -> NoReturn:
    """Run `sys.argv` and exit. This is the entry point of the `streampca` script."""
    gc.disable()  # imports leave little garbage, and are 15% faster without it
    signal.signal(signal.SIGTERM, _raise_interrupt)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        sys.exit(main(sys.argv[1:]))
    except BrokenPipeError:  # as after `| head`
        os._exit(128 + signal.SIGPIPE)
    except Exception:  # a bug in streampca, whose traceback may quote a URL
        import traceback

        sys.exit(redact(traceback.format_exc()))
    finally:
        gc.freeze()  # the interpreter's last collection would traverse every imported module
