"""Render figures, color bars and legends as HTML. All names from input files are escaped."""

import base64
import io
from html import escape

from streampca.plots.canvas import Plot, truncate_middle
from streampca.plots.color_scales import CaptionedFigure, ColorBar, Legend

_MAX_NAME_LENGTH = 80


def render_image(figure: Plot, description: str) -> str:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    # A figure has reference cycles, so its data is freed now. `figure.clear()` takes 10 ms.
    for artist in [each for axes in figure.axes for each in (*axes.images, *axes.lines)]:
        artist.remove()
    data = base64.b64encode(buffer.getbuffer()).decode()
    return f'<img alt="{escape(description)}" src="data:image/svg+xml;base64,{data}">'


def escape_name(text: str) -> str:
    return escape(truncate_middle(text, _MAX_NAME_LENGTH))


def _render_color_bar(bar: ColorBar) -> str:
    ticks = "".join(f"<span>{escape(tick)}</span>" for tick in bar.ticks)
    gradient = f"background: linear-gradient(to right, {', '.join(bar.colors)})"
    return (
        f'<div class="bar"><div class="colors" style="{gradient}"></div>'
        f'<div class="ticks">{ticks}</div>{escape_name(bar.label)}</div>'
    )


def render_legend(legend: Legend) -> str:
    entries = (
        f'<span><i style="background: {color}"></i>{escape_name(name)}</span>'
        for color, name in legend.entries
    )
    return f'<div class="legend"><b>{escape_name(legend.label)}</b>{"".join(entries)}</div>'


def render_figure(captioned: CaptionedFigure, title: str = "") -> str:
    """Return a <figure> element. `title` is HTML that precedes the caption."""
    color_bar = _render_color_bar(captioned.color_bar) if captioned.color_bar else ""
    return (
        f"<figure><figcaption>{title}{escape(captioned.caption)}</figcaption>"
        f"{render_image(captioned.figure, captioned.caption)}{color_bar}</figure>"
    )


def render_row(*cells: str) -> str:
    """Return `cells` side by side. On a narrow screen, they are stacked."""
    return f'<div class="row">{"".join(cells)}</div>'
