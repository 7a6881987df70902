"""Names from the data are escaped in report.html and in a model's HTML repr."""

import base64
import re
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd

import streampca
from tests.reference import make_factor_data

X = make_factor_data(120, 12)


def test_report_escapes_feature_and_file_names(shell):
    names = ["<script>alert(1)</script>", r"$\frac{$", "基因\x07", *map(str, range(9))]
    frame = pd.DataFrame(X * [9, 9, 9, *[1] * 9], columns=names).assign(**{"<b>constant": 1.0})
    frame.to_parquet(path := "<img src=x>.parquet")
    shell("fit", path, "-k", 3, "--out", "run")
    page = Path("run/report.html").read_text()
    assert "<script" not in page and "<img src=x" not in page and "&lt;b&gt;constant" in page
    assert not re.search(r"(src|href)=\"(?!data:)", page)
    figures = [base64.b64decode(data) for data in re.findall(r"base64,([^\"]*)", page)]
    texts = {word for svg in figures for word in ElementTree.fromstring(svg).itertext()}
    assert len(figures) == 8 and {r"$\frac{$", "基因 "} <= texts
    assert "&lt;b&gt;constant" in streampca.load("run")._repr_html_()
