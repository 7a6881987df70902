"""Figures with fixed margins, because automatic layout takes longer than drawing.

All lengths are in inches.
"""

import io

from matplotlib.axes import Axes as PlotAxes
from matplotlib.figure import Figure

BLUE, ORANGE, GRAY = "#2563a8", "#d9711c", "#8a9099"
_MAX_LABEL_LENGTH = 40
_SINGLE_AXES_WIDTH = 4.2  # scaled to a phone's width, the text is still about 11 pixels high


class Plot(Figure):  # type: ignore[misc]
    """A figure that displays in a notebook without pyplot."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=110)
        return buffer.getvalue()


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length`, keeping both ends, since names often share a prefix."""
    if len(text) <= max_length:
        return text
    return f"{text[: max_length // 2]}…{text[-((max_length - 1) // 2) :]}"


def sanitize_label(value: object, max_length: int = _MAX_LABEL_LENGTH) -> str:
    """Return `value` as printable, truncated text that matplotlib will not parse as mathtext."""
    text = "".join(char if char.isprintable() else " " for char in str(value))
    return truncate_middle(text, max_length).replace("$", r"\$")


def add_axes(figure: Plot, left: float, bottom: float, width: float, height: float) -> PlotAxes:
    figure_width, figure_height = figure.get_size_inches()
    axes = figure.add_axes(
        (left / figure_width, bottom / figure_height, width / figure_width, height / figure_height)
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9, length=3, color=GRAY)
    axes.locator_params(nbins=5)
    axes.ticklabel_format(scilimits=(-3, 4))  # longer labels would overflow the margins
    for axis in (axes.xaxis, axes.yaxis):
        axis.get_offset_text().set_size(8.5)
    return axes


def set_title(axes: PlotAxes, text: str) -> None:
    axes.set_title(text, loc="left", fontsize=10.5, y=1.02)  # an explicit y skips text measurement


def set_axis_labels(
    axes: PlotAxes, x_label: str, y_label: str, y_label_offset: float = 0.56
) -> None:
    width, height = axes.get_position().size * axes.figure.get_size_inches()
    axes.set_xlabel(x_label, fontsize=9.5)
    axes.set_ylabel(y_label, fontsize=9.5)
    axes.xaxis.set_label_coords(0.5, -0.28 / height)
    axes.yaxis.set_label_coords(-y_label_offset / width, 0.5)


def create_chart(title: str, x_label: str, y_label: str) -> tuple[Plot, PlotAxes]:
    figure = Plot(figsize=(4.4, 3.0))
    axes = add_axes(figure, 0.85, 0.5, 3.4, 2.15)
    set_title(axes, title)
    set_axis_labels(axes, x_label, y_label, y_label_offset=0.62)
    return figure, axes


def create_single_axes(
    aspect_ratio: float,
    *,
    left: float = 0.72,
    right: float = 0.15,
    bottom: float = 0.48,
    max_height: float = 2.9,
) -> PlotAxes:
    """Return the only axes of a new untitled figure, with height / width = `aspect_ratio`."""
    available_width = _SINGLE_AXES_WIDTH - left - right
    width = min(available_width, max_height / aspect_ratio)
    height = width * aspect_ratio
    figure = Plot(figsize=(_SINGLE_AXES_WIDTH, bottom + height + 0.17))
    return add_axes(figure, left + (available_width - width) / 2, bottom, width, height)
