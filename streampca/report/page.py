"""Render a run's summary and plots as one page. All names from input files are escaped."""

import re
import warnings
from html import escape
from importlib.resources import files
from typing import Any

import matplotlib

import streampca
from streampca import plots
from streampca.basics import format_bytes
from streampca.evaluation.result import Evaluation, build_evaluation_rows, format_notes
from streampca.evaluation.score_views import ScoreViews, Series
from streampca.execution.resources import get_peak_memory
from streampca.model import text
from streampca.model.state.fit import Fit
from streampca.options import FIELDS, format_selector, list_option_names
from streampca.options.spelling import format_count
from streampca.plots.calendar_ticks import format_date
from streampca.preprocessing.steps import STEP_DESCRIPTIONS
from streampca.readers.labels.dates import EARLY_YEAR_WARNING
from streampca.readers.tables import FEATURE_COLUMNS
from streampca.report import markup
from streampca.report.components import render_component_rows

_MAX_LISTED_INPUTS = 10
_MAX_DAYS_WITH_TIME = 3  # a shorter period includes the time of day
_GREGORIAN_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_PLOTS_DISABLED_HTML = (
    '<p class="hint">The option <code>plots</code> was off, as it is by default in a large '
    "sweep. <code>model.report(path, model.evaluate(data))</code> draws the plots.</p>"
)
_PREPROCESSING_DESCRIPTIONS = {
    **STEP_DESCRIPTIONS,
    "scale": "scaled to unit variance",
    "scale_by": "{} scaling",
    "clip": "clipped at {:g}",
    "feature_multiplier": "weighted features",
    "sample_weight": "weighted samples",
}
_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def _format_input_name(entry: dict[str, Any]) -> str:
    is_named = entry["dataset"] and entry["dataset"] != FEATURE_COLUMNS
    return f"{entry['file']}:/{entry['dataset']}" if is_named else str(entry["file"])


def _list_inputs(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """Return an entry for each array, with those that were joined along the features."""
    return [
        {**member, "rows": entry["rows"]}
        for entry in summary["inputs"]
        for member in entry.get("joined", [entry])
    ]


def _build_run_rows(summary: dict[str, Any]) -> list[list[str]]:
    inputs = _list_inputs(summary)
    rows = [
        ["input", f"{_format_input_name(entry)} ({format_count(entry['rows'], 'row')})"]
        for entry in inputs[:_MAX_LISTED_INPUTS]
    ]
    if len(inputs) > _MAX_LISTED_INPUTS:
        rows.append(["", f"and {len(inputs) - _MAX_LISTED_INPUTS:,} more"])
    options = {
        name: value
        for name, value in summary["options"].items()
        if name not in list_option_names("run")
    }
    non_defaults = [
        f"{name}: {_format_option(name, value)}"
        for name, value in options.items()
        if name in FIELDS and value != FIELDS[name].default
    ]
    rows += [
        ["options", "; ".join(non_defaults) or "defaults"],
        ["method", text.format_method(summary)],
    ]
    if timings := summary.get("timings"):  # only commands record timings
        peak = format_bytes(max(summary["peak_memory"], get_peak_memory()))  # including the plots
        budget = format_bytes(summary["memory_budget"])
        rows += [
            ["time", ", ".join(f"{name} {seconds:.2f} s" for name, seconds in timings.items())],
            ["memory", f"peak {peak}, budget {budget}"],
        ]
    versions = summary.get("versions", {"streampca": streampca.__version__})
    return [*rows, ["versions", ", ".join(map(" ".join, versions.items()))]]


def _format_option(name: str, value: object) -> str:
    if name == "select" and isinstance(value, dict):
        return ", ".join(format_selector(*selector) for selector in value.items())
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)


def _format_period(series: Series) -> str:
    ends = series.start_times[0], series.end_times[-1]
    if not series.has_dates:
        return f"{series.name} {ends[0]:g} to {ends[1]:g}"
    with_time = ends[1] - ends[0] < _MAX_DAYS_WITH_TIME
    period = " to ".join(format_date(end, series.attrs, with_time=with_time) for end in ends)
    calendar = str(series.attrs.get("calendar", "standard")).lower()
    return period if calendar in _GREGORIAN_CALENDARS else f"{period} ({calendar} calendar)"


def _describe_data(model: Fit, evaluation: Evaluation | None, summary: dict[str, Any]) -> str:
    """Return sentences that state the period, the selection and the preprocessing."""
    options, sentences = model.history.options, []
    series = evaluation.views.series if evaluation else None
    if evaluation and evaluation.residuals is None and model.error_bound is None:
        period = f", {_format_period(series)}" if series else ""
        sample_count = format_count(evaluation.n_samples, "sample")
        sentences.append(
            f"The metrics and scores are those of the {sample_count} evaluated{period}."
        )
    elif series:
        sentences.append(f"Period: {_format_period(series)}.")
    selections = [_format_option("select", options["select"])] if options.get("select") else []
    selections += [
        f"{axis_name} {'by an array' if selection.startswith('<') else selection}"
        for axis_name in ("samples", "features")
        if (selection := options.get(f"select_{axis_name}"))
    ]
    if selections:
        sentences.append(f"Selection: {', '.join(selections)}.")
    if summary["subtracted"]:
        sentences.append(f"Subtracted {' and '.join(summary['subtracted'])}.")
    steps = [
        template.format(options[name])
        for name, template in _PREPROCESSING_DESCRIPTIONS.items()
        if options.get(name)
    ]
    if steps:
        sentences.append(f"Preprocessing: {', '.join(steps)}.")
    if not options["center"]:
        sentences.append(
            "Not centered: each variance is a mean square about zero, and includes the mean."
        )
    return " ".join(sentences)


def _format_variance(value: float) -> str:
    return f"{value:,.0f}" if 1e4 <= value < 1e9 else f"{value:.5g}"


def _render_metrics(evaluation: Evaluation | None) -> str:
    if evaluation is None:
        return (
            '<p class="hint">Without an evaluation, this page has no scores and no measured '
            "error. <code>model.report(path, model.evaluate(data))</code> adds them.</p>"
        )
    metrics = [
        ("total variance", "", _format_variance(evaluation.total_variance)),
        ("projected variance", "projected", _format_variance(evaluation.projected_variance)),
        ("reconstruction error", "error", _format_variance(evaluation.reconstruction_error)),
        ("PVE", "projected", f"{evaluation.pve:.2%}"),
    ]
    entries = "".join(
        f'<div><dt>{name}</dt><dd class="{css_class}">{value}</dd></div>'
        for name, css_class, value in metrics
    )
    return (
        f'<dl class="figures">{entries}</dl>'
        f'<div class="split"><div style="width: {evaluation.pve:.2%}"></div></div>'
        '<p class="hint">Measured in a separate pass over '
        f"{format_count(evaluation.n_samples, 'sample')}, as means (1/N).</p>"
    )


def _render_accuracy_check(evaluation: Evaluation, *, include_plots: bool) -> str:
    """Return a <details> element, which is expanded only if the check failed."""
    details = text.format_html_table(build_evaluation_rows(evaluation.summary()))
    if evaluation.residuals is None:
        return f"<details><summary>All evaluation metrics</summary>{details}</details>"
    opening_html = (
        "<details><summary>Accuracy check passed."
        if evaluation.within_tol
        else '<details open><summary class="failed">Accuracy check FAILED: do not use this model.'
    )
    image = (
        markup.render_image(plots.accuracy(evaluation), "Each component's residual")
        if include_plots
        else ""
    )
    scope = "It tests numerical accuracy, not the choice of data."
    return f"{opening_html} {scope}</summary>{image}{details}</details>"


def _render_plots(model: Fit, evaluation: Evaluation | None) -> list[str]:
    return [
        "<h2>Leading components</h2>",
        *render_component_rows(model, evaluation.views if evaluation else ScoreViews()),
        '<p class="hint">Each plot has its own scale. Gray in a map marks excluded values. The '
        "sign of a component is arbitrary, and its scores share it.</p>",
        "<h2>Number of components</h2>",
        markup.render_row(
            markup.render_image(plots.pve(model), "PVE against M"),
            markup.render_image(plots.scree(model), "Scree plot"),
        ),
        '<p class="hint">Where error bars overlap, another sample of data may mix those '
        "components. North's rule, λ√(2/N), assumes independent samples: with correlation in time "
        "or space, the errors are larger.</p>",
    ]


def _render_sections(
    model: Fit, evaluation: Evaluation | None, summary: dict[str, Any], *, include_plots: bool
) -> list[str]:
    table = text.format_html_table(
        text.build_component_rows(summary, model.n_components), header=True
    )
    notes = [*summary["notes"]]
    notes += [note for note in (evaluation.notes if evaluation else ()) if note not in notes]
    messages = [note["message"] for note in notes if not note["warning"]]
    warning_lines = format_notes([note for note in notes if note["warning"]])
    messages = messages or ["Every sample and feature was used, and none is constant."]
    description = _describe_data(model, evaluation, summary)
    return [
        f"<p>{escape(description)}</p>" if description else "",
        *(f'<p class="warning">{escape(line)}</p>' for line in warning_lines),
        _render_metrics(evaluation),
        _render_accuracy_check(evaluation, include_plots=include_plots) if evaluation else "",
        *(_render_plots(model, evaluation) if include_plots else [_PLOTS_DISABLED_HTML]),
        f'<details class="numbers"><summary>Variance by component</summary>{table}</details>',
        "<h2>Exclusions and notes</h2>",
        f"<ul>{''.join(f'<li>{escape(note)}</li>' for note in messages)}</ul>",
        "<h2>Run details</h2>",
        text.format_html_table(_build_run_rows(summary)),
    ]


def render_page(
    model: Fit,
    evaluation: Evaluation | None,
    summary: dict[str, Any],
    *,
    include_plots: bool = True,
) -> bytes:
    """Return the page as UTF-8. If `include_plots` is False, it has no plots."""
    inputs = _list_inputs(summary)
    name = (
        _format_input_name({**inputs[0], "file": inputs[0]["file"].rstrip("/").rpartition("/")[2]})
        if inputs
        else "a stream"
    )
    suffix = f" and {len(inputs) - 1:,} more" if len(inputs) > 1 else ""
    title = escape(f"PCA of {re.sub('^The ', 'the ', name)}{suffix}")
    # The user's rcParams may enable LaTeX or externally linked images.
    rc_params = {
        name: value for name, value in matplotlib.rcParamsDefault.items() if name != "backend"
    }
    with matplotlib.rc_context({**rc_params, "svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser's fonts draw the text
        warnings.filterwarnings("ignore", EARLY_YEAR_WARNING)
        sections = _render_sections(model, evaluation, summary, include_plots=include_plots)
    head = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="streampca">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{files(__package__).joinpath("page.css").read_text()}</style></head>
<body><h1>{title}</h1><p class="lead">{text.format_headline(summary)}.</p>"""
    # In a joined str, one non-Latin-1 character would double the memory of every image.
    fragments = [head, *sections, "</body></html>\n"]
    return b"\n".join(fragment.encode("utf-8", "replace") for fragment in fragments)
