"""Editors and help() show the keywords that each function takes."""

import inspect
import pydoc
import re

import pytest

import streampca
from streampca.options import COMMAND_OPTIONS
from tests.options.keyword_stub import STUB_PATH, generate_stub


@pytest.mark.parametrize(
    ("function", "command"),
    [
        (streampca.open, "open"),
        (streampca.fit, "streampca.fit"),
        (streampca.plan, "inspect"),
        (streampca.Accumulator, "Accumulator"),
        (streampca.Accumulator.finish, "Accumulator.finish"),
        (streampca.Model.evaluate, "Model.evaluate"),
        (streampca.Model.transform, "Model.transform"),
        (streampca.Model.reconstruct, "Model.reconstruct"),
        (streampca.Model.update, "Model.update"),
    ],
)
def test_signature_lists_command_options(function, command):
    names = set(inspect.signature(function).parameters) - {"self", "data", "out"}
    assert names == set(COMMAND_OPTIONS[command])


def test_estimator_docstring_names_fit_options_that_are_not_parameters():
    names = set(COMMAND_OPTIONS["streampca.fit"]) - set(streampca.PCA().get_params())
    introduction = streampca.PCA.__doc__.partition("\nParameters\n")[0]
    assert names <= set(re.findall(r"`(\w+)`", introduction))


def test_help_shows_keyword_type_default_and_description():
    text = pydoc.render_doc(streampca.fit, renderer=pydoc.plaintext)
    assert "tol: float = 0.001" in text
    assert "tol : float, default 0.001" in text
    assert "Each component's residual bound. Give a number between 0 and 1." in text


def test_keywords_are_documented_between_parameters_and_returns():
    headings = re.findall(r"(?m)^(.+)\n-+$", streampca.fit.__doc__)
    assert headings[:3] == ["Parameters", "Other Parameters", "Returns"]


def test_stub_matches_declarations():
    assert STUB_PATH.read_text() == generate_stub(), "Run `python -m tests.options.keyword_stub`."
