"""The report's section on the leading components and their scores."""

import itertools
from collections.abc import Iterator
from html import escape

from streampca.evaluation.binning import PLOTTED_COMPONENT_COUNT
from streampca.evaluation.score_views import ScoreViews
from streampca.model.state.fit import Fit
from streampca.model.state.variables import split_variables
from streampca.plots import score_plots
from streampca.plots.color_scales import Legend
from streampca.plots.loadings import draw_component_figures, format_component_title
from streampca.report.markup import escape_name, render_figure, render_legend, render_row

_MAX_VARIABLE_COUNT = 5


def _render_loadings(model: Fit, variables: dict[str, Fit], count: int) -> list[list[str]]:
    """Return, for each of the first `count` components, a figure for each variable."""
    figures = [list[str]() for _ in range(count)]
    for name, variable in itertools.islice(variables.items(), _MAX_VARIABLE_COUNT):
        suffix = f": {escape(name)}" if len(variables) > 1 else ""
        if not variable.kept_features.any():
            continue
        for index, captioned in enumerate(draw_component_figures(variable, count)):
            figures[index].append(
                render_figure(captioned, f"<b>{format_component_title(model, index)}{suffix}</b> ")
            )
    return figures


def _arrange_in_rows(figures: list[str]) -> str:
    column_count = 2 if len(figures) in (2, 4) else 3
    return "".join(
        render_row(*row) for row in itertools.batched(figures, column_count, strict=False)
    )


def _render_scatters(views: ScoreViews) -> tuple[list[str], str]:
    """Return the figures and their legend, which spans a whole row to fit long names."""
    if not views.scatters:
        return [], ""
    palette = score_plots.Palette(views.scatters)
    figures = [
        render_figure(score_plots.draw_scatter(scatter, palette)) for scatter in views.scatters
    ]
    return figures, render_legend(palette.key) if isinstance(palette.key, Legend) else ""


def render_component_rows(model: Fit, views: ScoreViews) -> Iterator[str]:
    """Yield HTML rows: each component with its series or map, or each pair with its scatter."""
    count = min(PLOTTED_COMPONENT_COUNT, model.n_components)
    variables = split_variables(model)
    if len(variables) > _MAX_VARIABLE_COUNT:
        omitted_names = ", ".join(list(variables)[_MAX_VARIABLE_COUNT:])
        yield (
            f'<p class="hint">The figures show the first {_MAX_VARIABLE_COUNT} of '
            f"{len(variables):,} variables. Not shown: {escape_name(omitted_names)}. "
            "<code>model.to_xarray(variable=name)</code> returns any variable's components.</p>"
        )
    loadings = _render_loadings(model, variables, count)
    scatters, legend = _render_scatters(views)
    if series := views.series:
        scores = [render_figure(score_plots.draw_series(series, index)) for index in range(count)]
    elif scan := views.scan:
        scores = [render_figure(score_plots.draw_scan(scan, index)) for index in range(count)]
    else:
        for pair, first in enumerate(range(0, count, 2)):
            figures = list(itertools.chain.from_iterable(loadings[first : first + 2]))
            yield _arrange_in_rows([*figures, *scatters[pair : pair + 1]]) + legend
        return
    for figures, score in zip(loadings, scores, strict=True):
        yield _arrange_in_rows([*figures, score])
    if scatters:
        yield render_row(*scatters) + legend
