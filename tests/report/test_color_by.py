"""The `color_by` option."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import streampca
from streampca.plots import score_plots
from tests import stores
from tests.reference import make_factor_data
from tests.sources import count_command_reads

X = make_factor_data(120, 8)


@pytest.mark.parametrize("interface", ["python", "shell", "config"])
def test_color_by_column_is_excluded_from_features(interface, shell):
    pd.DataFrame(X).rename(columns=str).assign(kind=7 + np.arange(120) % 3).to_parquet("x.parquet")
    if interface == "python":
        model = streampca.fit("x.parquet", 1, color_by="kind")
        model.report("run/report.html", model.evaluate("x.parquet"))
    elif interface == "shell":
        shell("fit", "x.parquet", "-k", 1, "--color-by", "kind", "--out", "run")
    else:
        job = "{input: x.parquet, n_components: 1, color_by: kind, out: run}"
        Path("jobs.yaml").write_text(f"jobs: [{job}]")
        shell("run", "jobs.yaml")
    page = Path("run/report.html").read_text()
    assert "120 samples of 8 features." in page
    assert re.findall(r"</i>(.*?)</span>", page) == ["7", "8", "9"]


def test_points_are_colored_by_file_or_label():
    files = [stores.write_npy(rows, f"{name}.npy") for name, rows in (("b", X[:50]), ("a", X[50:]))]
    model = streampca.fit(files, 2)
    labels = np.array([f"<b>{n % 30}" if n % 30 < 25 else "" for n in range(120)])
    for color_by, expected in ((None, np.repeat(["b.npy", "a.npy"], [50, 70])), (labels, labels)):
        evaluation = model.evaluate(files, color_by=color_by)
        (scatter,) = evaluation.views.scatters
        palette = score_plots.Palette(evaluation.views.scatters)
        labels_by_color = dict(palette.key.entries)
        displayed = [labels_by_color[f"#{bytes(color).hex()}"] for color in palette.to_rgb(scatter)]
        legend_labels = [
            n if n in labels_by_color.values() else "5 others, or no value" for n in expected
        ]
        assert displayed == [legend_labels[row] for row in scatter.rows] and len(
            labels_by_color
        ) in (2, 21)
    assert "</i>&lt;b&gt;1" in model.report("page.html", evaluation).read_text()


def test_invalid_color_by_is_rejected_before_reading(shell):
    ids = [f"n{row}" for row in range(20_000)]
    pd.DataFrame({"a": 1.0, "b": np.arange(20_000.0), "name": ids}).to_parquet("x.parquet")
    with count_command_reads() as reads:
        for name, message in (("nme", "Did you mean name"), ("name", "over 10,000 different")):
            assert message in shell("fit", "x.parquet", "--color-by", name, status=2).err
    assert not reads
    with pytest.raises(streampca.OptionError, match="separate file to evaluate"):
        streampca.fit(X, color_by=stores.write_npy(X[:, 0]))


def test_color_by_exceeding_budget_is_rejected():
    x = np.broadcast_to(X[0], (10**8, 8))
    with pytest.raises(streampca.BudgetError, match="color_by is read whole"):
        streampca.fit(x, 2, color_by="file", memory="1GB")
