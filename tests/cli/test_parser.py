"""The shell's help and argument parsing."""

import shlex

import pytest

from streampca.cli.parser import COMMANDS, parse_arguments
from tests.conftest import run_python


@pytest.mark.parametrize("command", COMMANDS)
def test_help_examples_parse(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_arguments([command, "--help"])
    examples = capsys.readouterr().out.partition("examples:")[2].strip().splitlines()
    assert examples and all(
        parse_arguments(shlex.split(example)[1:])[0] == command for example in examples
    )


def test_main_imports_no_array_library():
    modules = run_python("import sys, streampca.cli.main; print(*sys.modules)").split()
    assert not {"numpy", "dask", "h5py"} & set(modules)
