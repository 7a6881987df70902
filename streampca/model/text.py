"""Build a model's JSON summary, and format summaries as text and HTML."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from streampca.evaluation.result import format_notes
from streampca.model import notes
from streampca.model.state.fit import Fit
from streampca.options.spelling import format_count

_MAX_ROWS = 25
_MAX_LISTED_FEATURES = 20


def build_summary(fit: Fit) -> dict[str, Any]:
    history = fit.history
    return {
        "n_samples": fit.n_samples,
        "n_features": fit.n_features,
        "n_features_used": fit.projection.pipeline.features.size,
        "feature_shape": list(fit.feature_shape),
        "n_components": fit.n_components,
        "solver": fit.solver,
        "precision": history.precision,
        "passes": fit.passes,
        "explained_variance": fit.explained_variance.tolist(),
        "explained_variance_ratio": fit.explained_variance_ratio.tolist(),
        "near_ties": fit.near_ties,
        "error_bound": fit.error_bound,
        "left_out": notes.count_excluded(fit),
        "constant_features": {
            "count": len(fit.constant_features),
            "first": notes.list_constant_features(fit, _MAX_LISTED_FEATURES),
        },
        "subtracted": notes.list_subtracted_effects(fit),
        "dominant_feature": notes.find_dominant_feature(fit),
        "absent_chunks": history.absent_chunks,
        "reading_notes": list(fit.reading.notes),
        "notes": notes.describe_fit(fit),
        "inputs": history.files,
        "options": history.options,
    }


def format_table(rows: Sequence[Sequence[str]], left_aligned: Sequence[int] = ()) -> list[str]:
    """Return the lines of a table. Columns are right-aligned, except those in `left_aligned`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column in left_aligned else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def format_headline(summary: dict[str, Any]) -> str:
    shape, used_count = summary["feature_shape"], summary["n_features_used"]
    total_size = "×".join(map(str, shape)) if shape[1:] else f"{summary['n_features']:,}"
    features = format_count(used_count, "feature")
    if used_count < summary["n_features"]:
        features += f" (out of {total_size})"
    elif shape[1:]:
        features += f" ({total_size})"
    return (
        f"{format_count(summary['n_components'], 'component')} "
        f"{'explains' if summary['n_components'] == 1 else 'explain'} "
        f"{sum(summary['explained_variance_ratio']):.2%} of the variance in "
        f"{format_count(summary['n_samples'], 'sample')} of {features}"
    )


def build_component_rows(summary: dict[str, Any], max_rows: int = _MAX_ROWS) -> list[list[str]]:
    ratios = summary["explained_variance_ratio"]
    rows = [
        [f"PC{index + 1}", f"{variance:.6g}", f"{ratio:.2%}", f"{cumulative:.2%}"]
        for index, (variance, ratio, cumulative) in enumerate(
            zip(summary["explained_variance"], ratios, np.cumsum(ratios), strict=True)
        )
    ]
    if len(rows) > max_rows:
        rows[max_rows - 3 : -2] = [["…", "", "", ""]]
    return [["", "variance", "share", "cumulative"], *rows]


def format_method(summary: dict[str, Any]) -> str:
    passes = format_count(summary["passes"], "pass")
    return f"{summary['solver']} solver, {summary['precision']} products, {passes}"


def format_model(summary: dict[str, Any]) -> list[str]:
    return [
        f"{format_headline(summary)}.",
        f"Fitted with the {format_method(summary)}.",
        "",
        *format_table(build_component_rows(summary), (0,)),
        *([""] if summary["notes"] else []),
        *format_notes(summary["notes"]),
    ]


def format_html_table(rows: Sequence[Sequence[str]], *, header: bool = False) -> str:
    def format_row(row: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in row)}</tr>"

    html_rows = (format_row(row, "th" if header and not i else "td") for i, row in enumerate(rows))
    return f"<table>{''.join(html_rows)}</table>"
