"""Parsing of the .bim of a PLINK fileset."""

from pathlib import Path

import pytest

import streampca
from streampca.readers.filesystems.locations import locate
from streampca.readers.formats.plink.fileset import BimFile


def read_bim(text):
    Path("x.bim").write_text(text)
    coordinates = BimFile(locate("x.bed")).get_coordinates()
    return {name: coordinate.values.tolist() for name, coordinate in coordinates.items()}


@pytest.mark.parametrize(
    "text",
    [
        "1 rs#1 0.5 10 A G\nX . 0 -20 T C\n",
        "\n1\trs#1\t10\tA\tG\r\n\n X  . -20 T C",
        "1 rs#1 0.5 10 A G extra\nX . 0 -20 T C\n",
    ],
)
def test_centimorgans_and_whitespace_do_not_change_labels(text):
    assert read_bim(text) == {
        "variant": ["rs#1", "X:-20:C:T"],
        "chromosome": ["1", "X"],
        "position": [10, -20],
        "counted_allele": ["A", "T"],
        "other_allele": ["G", "C"],
    }


@pytest.mark.parametrize(
    ("valid_line", "invalid_line", "problem"),
    [
        ("1 a 0 10 A G", "1 b 20 A G", "it has 5 fields"),
        ("1 a 10 A G", "1 b 0 20 A G", "it has 6 fields"),
        ("1 a 10 A G", "1 b 2.5 A G", "the position 2.5"),
    ],
)
def test_error_names_invalid_line_in_later_batch(valid_line, invalid_line, problem):
    with pytest.raises(streampca.InputError, match=f"line 20,001 of x.bim: {problem}"):
        read_bim(f"{valid_line}\n" * 20_000 + invalid_line)
