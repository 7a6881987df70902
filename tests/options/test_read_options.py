"""Parsing, validation and formatting of read_options."""

import pytest

from streampca import OptionError
from streampca.options.read_options import (
    format_read_options,
    parse_read_options,
    parse_text_options,
)


def test_shell_form_round_trips():
    settings = {"sep": "\t", "decimal": ",", "header": None, "skiprows": [1, 2], "na_values": "?"}
    assert parse_read_options(list(format_read_options(settings))) == settings


def test_backend_keys_are_not_validated():
    assert parse_read_options(["engine=cfgrib", "indexpath="])["indexpath"] == ""


def test_escaped_tab_is_a_tab():
    assert parse_text_options(parse_read_options(r"sep=\t")).sep == "\t"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("skip_rows=2", "unknown key skip_rows. Did you mean skiprows"),
        ("sep=::", "sep in read_options must be one ASCII character"),
        ("decimal=;", "decimal in read_options must be"),
        ("header=true", "header in read_options must be a row index"),
        ("skiprows=-1", "skiprows in read_options must be"),
        ("encoding=absent", "encoding in read_options must be"),
        ({"na_values": {"x": "?"}}, "na_values in read_options must be"),
        (["decimal=,", "thousands=,"], "are both ','"),
    ],
)
def test_parse_rejects_unknown_key_or_invalid_value(settings, message):
    with pytest.raises(OptionError, match=message):
        parse_read_options(settings)
