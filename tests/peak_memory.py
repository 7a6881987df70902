"""Measure peak resident memory in a subprocess."""

import json

from tests.conftest import run_python

IMPORT_PEAK_MEMORY = "from streampca.execution.resources import get_peak_memory as peak;"


def measure_command(*arguments, setup=""):
    """Run the Python code `setup`, then a command. Return its summary and peak RSS in bytes."""
    code = f"""{IMPORT_PEAK_MEMORY} import atexit, sys, streampca.cli.main
atexit.register(lambda: print(peak()))
{setup}
sys.argv[1:] = {[*map(str, arguments), "--json"]!r}
streampca.cli.main.run()"""
    summary, _, peak_bytes = run_python(code).strip().rpartition("\n")
    return json.loads(summary), int(peak_bytes)
