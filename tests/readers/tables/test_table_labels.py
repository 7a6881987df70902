"""A table's labels stay distinct, and are the same from a frame, an Arrow table and Parquet."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

import streampca
from tests.reference import make_factor_data

FRAME = pd.DataFrame(make_factor_data(4, 3), columns=list("abc"))
LARGE = [2**60 + 1, 2**60 + 2, None, 2**60 + 3]
LARGE_TEXT = [str(number or "") for number in LARGE]
KEYS = [bytes([0xFF, 0xC8]), bytes([0xFF, 0xC9]), b"a\0b", b"text"]
INDEXES = {
    "large integers": (pd.Index(pd.array(LARGE, "Int64")), LARGE_TEXT),
    "binary": (pd.Index(KEYS), ["ffc8", "ffc9", "610062", "text"]),
    "NUL": (pd.Index(["a\0b", "a\0c", "a", "b"]), [r"a\x00b", r"a\x00c", "a", "b"]),
    "null object": (pd.Index(["a", None, "b", "c"], object), ["a", "", "b", "c"]),
    "null text": (pd.Index(["a", None, "b", "c"], "string"), ["a", "", "b", "c"]),
    "null category": (pd.CategoricalIndex(["a", None, "b", "c"]), ["a", "", "b", "c"]),
    "periods": (
        pd.PeriodIndex(["2020-01", None, "2020-03", "2020-04"], freq="M"),
        ["2020-01", "", "2020-03", "2020-04"],
    ),
    "range": (pd.RangeIndex(106, 98, -2), [106, 104, 102, 100]),
}


def write_parquet(frame, path="t.parquet"):
    frame.to_parquet(path)
    return path


def read_output_labels(data):
    streampca.fit(data, 2).transform(data, out="scores.nc")
    return xr.load_dataset("scores.nc")["sample"].values.tolist()


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, write_parquet])
@pytest.mark.parametrize("index_type", INDEXES)
def test_index_labels_match_in_every_table_form(index_type, convert):
    index, expected = INDEXES[index_type]
    assert read_output_labels(convert(FRAME.set_axis(index))) == expected


def test_large_integer_labels_stay_exact_when_concatenated_with_floats():
    large = np.arange(4) + 2**60
    labels = read_output_labels([FRAME.set_axis(large), FRAME.set_axis([1, np.nan, 2, 3])])
    assert labels[:4] == list(map(str, large))


def test_period_labels_are_read_before_pandas_is_imported():
    index, expected = INDEXES["periods"]
    write_parquet(FRAME.assign(month=index))
    script = (
        "import streampca; data = streampca.open('t.parquet', sample_labels='month');"
        "print(data.samples.load_item_labels().tolist())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{expected}\n"
